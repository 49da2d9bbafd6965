"""`nn.MultiheadAttention` with its heads in the open.

Torch applies the output projection inside one function call, where no hook can reach. So the
module is given the identity for a projection, and its real one is applied afterwards.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn


class Heads(nn.Module):
    def __init__(self, attention: nn.MultiheadAttention) -> None:
        super().__init__()
        self.attention, self.pattern, self.values = attention, nn.Identity(), nn.Identity()
        identity = nn.Linear(attention.embed_dim, attention.embed_dim).to(attention.out_proj.weight)
        nn.init.eye_(identity.weight)
        nn.init.zeros_(identity.bias)
        attention.add_module("out_proj", identity.requires_grad_(False))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        attention, watched = self.attention, bool(self.pattern._forward_hooks)
        options |= {"need_weights": watched, "average_attn_weights": False}
        heads, pattern = attention(query, key, value, **options)
        if watched:
            bias, third = attention.in_proj_bias, slice(2 * attention.embed_dim, None)
            values = nn.functional.linear(
                value, attention.in_proj_weight[third], None if bias is None else bias[third]
            )
            self.pattern(pattern)
            self.values(values if attention.batch_first else values.transpose(0, 1))
        return cast(Tensor, heads)


class OpenAttention(nn.Module):
    def __init__(self, attention: nn.MultiheadAttention) -> None:
        super().__init__()
        self.out_proj = attention.out_proj
        self.heads = Heads(attention)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:  # The encoder reads `batch_first` and the like.
            return getattr(self._modules["heads"].attention, name)  # type: ignore[union-attr]

    def forward(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        return self.out_proj(self.heads(query, key, value, **options)), None


def attend(pattern: Tensor, values: Tensor) -> Tensor:
    """[..., heads, queries, keys] on [..., keys, heads × channels]."""
    split = values.unflatten(-1, (pattern.shape[-3], -1))  # type: ignore[no-untyped-call]
    return torch.einsum("...hqk,...khc->...qhc", pattern, split).flatten(-2)
