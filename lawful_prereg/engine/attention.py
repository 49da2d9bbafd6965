"""Stepping between a model and its attention function, to choose the keys that each query sees."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from lawful_prereg.engine.model import LanguageModel

_NAME = "lawful_tree"
"""The attention implementation that we register with transformers."""
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


@contextmanager
def replacing_attention(model: LanguageModel, attend: Callable[..., Tensor]) -> Iterator[None]:
    """Within this context, the model's attention is `attend(module, query, key, value, **options)`.

    It gets [batch, heads, tokens, d_head] and no mask, and returns [batch, tokens, heads, d_head].
    """
    own_implementation = model.config._attn_implementation
    previous = _attend.set(attend)
    model.config._attn_implementation = _NAME
    try:
        yield
    finally:
        model.config._attn_implementation = own_implementation
        _attend.reset(previous)


def attention_function(module: nn.Module, implementation: str) -> Callable[..., tuple[Tensor, Any]]:
    """The function that an attention module calls under an implementation, such as "sdpa".

    It takes (module, query, key, value, mask, **options), and its first result is the output.
    """
    function: Callable[..., tuple[Tensor, Any]]
    if implementation == "eager":  # Each architecture defines its own, beside its modules.
        function = sys.modules[type(module).__module__].eager_attention_forward
    else:
        function = AttentionInterface()[implementation]
    return function


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """The mask to add to attention scores: 0 where `visible`, else the dtype's lowest number."""
    lowest = torch.tensor(torch.finfo(dtype).min, dtype=dtype, device=visible.device)
    return torch.where(visible, 0, lowest)


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """What transformers calls: pass all but the mask to the function of `replacing_attention`."""
    options.pop("attention_mask", None)
    return _attend.get()(module, query, key, value, **options), None


AttentionInterface.register(_NAME, _dispatch)
