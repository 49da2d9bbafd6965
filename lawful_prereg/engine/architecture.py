"""What a model's config and modules say about how it may be run. No weights are needed."""

from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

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
PROJECTIONS = (nn.Linear, Conv1D)
"""The modules that multiply by a matrix. GPT-2's `Conv1D` stores its matrix transposed."""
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

    decoder: Any
    """The text decoder, which holds the blocks and the norm."""
    blocks: list[nn.Module]
    norm: nn.Module
    head: nn.Linear


def find_parts(network: Any) -> Parts:
    """Find the decoder, blocks, final norm and unembedding of a transformers language model.

    Refuses a network that is not made of these. It may lie on the meta device.
    """
    text = network.config.get_text_config()

    def refusal(cause: str) -> InvalidInput:
        return InvalidInput(
            f"the engine cannot drive this {text.model_type}: {cause}. Choose another model, or "
            'run it yourself and attach the rows to a measurement of the kind "table"'
        )

    for cause, names in _MUST_BE_ONE.items():
        if any((getattr(text, name, None) or 1) > 1 for name in names):
            raise refusal(cause)
    block_count = getattr(text, "num_hidden_layers", None)
    block_lists = (
        (module, child)
        for module in network.get_decoder().modules()
        for child in module.children()
        if isinstance(child, nn.ModuleList) and len(child) == block_count
    )
    decoder, blocks = next(block_lists, (None, None))
    if blocks is None:
        raise refusal("it has no single list of blocks")
    candidates = (getattr(decoder, name, None) for name in _FINAL_NORMS)
    norm = next((module for module in candidates if module is not None), None)
    if norm is None:
        raise refusal("it has no final norm")
    head = network.get_output_embeddings()
    is_linear = isinstance(head, nn.Linear) and type(head).forward is nn.Linear.forward
    if not is_linear or head.in_features != text.hidden_size:
        raise refusal("its logits are not one linear map of its normed last state")
    logits_kept = getattr(text, "unpadded_vocab_size", None) or head.out_features
    if logits_kept < head.out_features:
        raise refusal("it drops some of its unembedding's logits")
    return Parts(decoder, list(blocks), norm, head)


def weight_of(projection: Any) -> Tensor:
    """The matrix of one of the `PROJECTIONS`, as [outputs, inputs]."""
    weight: Tensor = projection.weight
    return weight.T if isinstance(projection, Conv1D) else weight


def logit_scale_and_cap(text: Any) -> tuple[float, float | None]:
    """From a text config, the scale and soft cap (or None) that the network puts on its logits.

    They are then cap × tanh(scale × the unembedding's output / cap).
    """

    def first_set(*names: str) -> Any:
        return next(filter(None, (getattr(text, name, None) for name in names)), None)

    multiplier = first_set("logit_scale", "lm_head_multiplier", "output_multiplier") or 1
    scaling = first_set("logits_scaling", "logits_mup_width_multiplier") or 1
    cap = first_set("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")
    if text.model_type == "hyperclovax":  # It multiplies by the field that the others divide by.
        return multiplier * scaling, cap
    return multiplier / scaling, cap


def choose_path(config: Any) -> Literal["shared", "batched", "equal_lengths"]:
    """The fastest path that gives this architecture's own results."""
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    ropes = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    if any(entry.get("rope_type") in ("dynamic", "longrope") for entry in ropes):
        return "equal_lengths"  # These rescale by the longest sequence in the batch.
    return "shared" if text.model_type in SHARED else "batched"


def is_causal(config: Any) -> bool:
    """Whether a text token's state depends on no later token."""
    text = config.get_text_config()
    if text.model_type == "gpt_neox":  # It is causal whatever its unused `is_decoder` says.
        return True
    return bool(
        getattr(text, "use_bidirectional_attention", None) in (None, False, "vision")
        and getattr(text, "is_causal", True)
        and getattr(text, "is_decoder", True)
        and not getattr(config, "is_encoder_decoder", False)
    )


def sliding_windows(text: Any) -> list[int | None]:
    """From a text config, how many tokens each block's attention sees, or None for all."""
    size = getattr(text, "sliding_window", None)
    layer_types = getattr(text, "layer_types", None)
    if layer_types:
        return [size if kind == "sliding_attention" else None for kind in layer_types]
    slides_everywhere = text.model_type in ("mistral", "phi3")
    return [size if slides_everywhere else None] * int(text.num_hidden_layers)
