"""What a model's config and modules say about how it may be run. No weights are needed."""

from typing import Any, Literal, NamedTuple

from torch import nn

from lawful_prereg.errors import InvalidInput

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
_FINAL_NORMS = (
    *("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f", "embedding_norm"),
    *("final_norm", "layer_norm", "ln_out"),
)
_MUST_BE_ONE = {
    "it has several residual streams": ("altup_num_inputs", "hc_mult", "hc_count"),
    "it runs some blocks more than once": ("n_recurrent_loops", "loop_num_passes"),
}
"""Counts in a config, by what it means if they are more than 1."""


class Parts(NamedTuple):
    """The modules that the engine drives: logits = head(norm(the last block's output))."""

    stack: Any
    """The text decoder, which holds the blocks and the norm."""
    blocks: list[nn.Module]
    norm: nn.Module
    head: nn.Linear


def find_parts(network: Any) -> Parts:
    """Refuses a network that is not of that form. It may lie on the meta device."""
    text = network.config.get_text_config()

    def refusal(cause: str) -> InvalidInput:
        return InvalidInput(
            f"the engine cannot drive this {text.model_type}: {cause}. Choose another model, or "
            'run it yourself and attach the rows to a measurement of the kind "table"'
        )

    for cause, names in _MUST_BE_ONE.items():
        if any((getattr(text, name, None) or 1) > 1 for name in names):
            raise refusal(cause)
    count = getattr(text, "num_hidden_layers", None)
    lists = (
        (module, child)
        for module in network.get_decoder().modules()
        for child in module.children()
        if isinstance(child, nn.ModuleList) and len(child) == count
    )
    stack, blocks = next(lists, (None, None))
    if blocks is None:
        raise refusal("it has no single list of blocks")
    norms = (getattr(stack, name, None) for name in _FINAL_NORMS)
    if (norm := next((n for n in norms if n is not None), None)) is None:
        raise refusal("it has no final norm")
    head = network.get_output_embeddings()
    plain = isinstance(head, nn.Linear) and type(head).forward is nn.Linear.forward
    if not plain or head.in_features != text.hidden_size:
        raise refusal("its logits are not one linear map of its normed last state")
    if (getattr(text, "unpadded_vocab_size", None) or head.out_features) < head.out_features:
        raise refusal("it drops some of its unembedding's logits")
    return Parts(stack, list(blocks), norm, head)


def logit_scale_and_cap(text: Any) -> tuple[float, float | None]:
    """The network's logits are cap × tanh(scale × the head's output / cap)."""

    def first(*names: str) -> Any:
        return next(filter(None, (getattr(text, name, None) for name in names)), None)

    scale = first("logit_scale", "lm_head_multiplier", "output_multiplier") or 1
    scaling = first("logits_scaling", "logits_mup_width_multiplier") or 1
    scale = scale * scaling if text.model_type == "hyperclovax" else scale / scaling
    return scale, first("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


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
