"""What a model's config says about how it may be run. No weights are needed."""

from typing import Any, Literal

SHARED = frozenset(
    {
        "gemma",
        "gemma2",
        "gemma3_text",
        "gemma4_text",
        "gpt2",
        "gpt_neox",
        "llama",
        "mistral",
        "olmo2",
        "phi3",
        "qwen2",
        "qwen3",
    }
)
"""Text decoders in which tokens meet only through softmax attention. The tests cover each."""


def choose_path(config: Any) -> Literal["shared", "batched", "equal_lengths"]:
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    ropes = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    if any(entry.get("rope_type") in ("dynamic", "longrope") for entry in ropes):
        return "equal_lengths"  # These rescale by the longest sequence in the batch.
    return "shared" if text.model_type in SHARED else "batched"


def is_causal(config: Any) -> bool:
    text = config.get_text_config()
    return (
        getattr(text, "use_bidirectional_attention", None) in (None, False, "vision")
        and getattr(text, "is_causal", True)
        and getattr(text, "is_decoder", True)
        and not getattr(config, "is_encoder_decoder", False)
    ) or text.model_type == "gpt_neox"  # It is causal whatever its unused `is_decoder` says.


def windows(text: Any) -> list[int | None]:
    """Each block's sliding window."""
    size = getattr(text, "sliding_window", None)
    if kinds := getattr(text, "layer_types", None):
        return [size if kind == "sliding_attention" else None for kind in kinds]
    return [size if text.model_type in ("mistral", "phi3") else None] * int(text.num_hidden_layers)
