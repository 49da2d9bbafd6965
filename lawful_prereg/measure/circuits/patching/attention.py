"""`nn.MultiheadAttention` with its heads in the open.

Torch applies the output projection inside one function call, where no hook can reach. So the
module is given the identity for a projection, and its real one is applied afterwards.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn

_SCORES = 1 << 18
"""Attention scores at a time, so that they stay in the cache."""


class Heads(nn.Module):
    """An attention up to its output projection. To read the pattern and the values, hook the
    identity modules `pattern` and `values`; they run only while `pattern` has a hook."""

    def __init__(self, attention: nn.MultiheadAttention) -> None:
        super().__init__()
        self.attention = attention
        self.pattern = nn.Identity()  # These two exist only to be hooked.
        self.values = nn.Identity()
        # torch applies the projection inside the attention's call, where no hook reaches it. So an
        # identity takes its place here, and the caller, which keeps the real one, applies that.
        identity = nn.Linear(attention.embed_dim, attention.embed_dim).to(attention.out_proj.weight)
        nn.init.eye_(identity.weight)
        nn.init.zeros_(identity.bias)
        attention.add_module("out_proj", identity.requires_grad_(False))

    def forward(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """All heads' outputs side by side, in the shape of `query`."""
        attention = self.attention
        watched = bool(self.pattern._forward_hooks)
        options |= {"need_weights": watched, "average_attn_weights": False}
        heads, pattern = attention(query, key, value, **options)
        if watched:
            value_rows = slice(2 * attention.embed_dim, None)  # After the queries' and the keys'.
            weight = attention.in_proj_weight[value_rows]
            bias = None if attention.in_proj_bias is None else attention.in_proj_bias[value_rows]
            values = nn.functional.linear(value, weight, bias)
            self.pattern(pattern)
            self.values(values if attention.batch_first else values.transpose(0, 1))
        return cast(Tensor, heads)

    def quickly(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """`forward`, but small unmasked self-attention on a CPU is done for all heads at once.
        Torch's kernel takes them one by one, and with few channels spends its time on that."""
        attention = self.attention
        masks = ("attn_mask", "key_padding_mask")
        is_small_and_plain = (
            query is key is value
            and type(attention) is nn.MultiheadAttention
            and attention.batch_first
            and attention.in_proj_bias is not None
            and attention.bias_k is None
            and not (attention.add_zero_attn or options.get("is_causal"))
            and all(options.get(mask) is None for mask in masks)
            and (query.device.type, query.ndim) == ("cpu", 3)
            and query.shape[1] <= 64
            and attention.head_dim <= 8
        )
        if not is_small_and_plain:
            return Heads.forward(self, query, key, value, **options)
        kernel = _across_sequences if query.shape[1] <= 8 else _batched
        step = max(_SCORES // (attention.num_heads * query.shape[1] ** 2), 1)
        return torch.cat([kernel(attention, part) for part in torch.split(query, step)])


def _across_sequences(attention: nn.MultiheadAttention, tokens: Tensor) -> Tensor:
    """Self-attention's heads for a few tokens, from and to [sequences, tokens, width]. The
    sequences are moved to the last axis, so that each step is one vector loop over them."""
    count, length, width = tokens.shape
    channels = attention.head_dim
    columns = tokens.permute(2, 1, 0).reshape(width, -1)
    projected = torch.addmm(attention.in_proj_bias[:, None], attention.in_proj_weight, columns)
    query, key, value = projected.view(3, -1, channels, length, count)
    scores = query[:, 0, :, None] * key[:, 0, None]  # [heads, queries, keys, sequences]
    for channel in range(1, channels):
        scores.addcmul_(query[:, channel, :, None], key[:, channel, None])
    pattern = scores.mul_(channels**-0.5).softmax(2)
    heads = pattern[:, None, :, 0] * value[:, :, None, 0]  # [heads, channels, queries, ...]
    for place in range(1, length):
        heads.addcmul_(pattern[:, None, :, place], value[:, :, None, place])
    return cast(Tensor, heads.reshape(width, length, count).permute(2, 1, 0))


def _batched(attention: nn.MultiheadAttention, tokens: Tensor) -> Tensor:
    """Self-attention's heads, from and to [sequences, tokens, width], by two batched products. The
    softmax is normalised after the second, where there are fewer numbers to divide."""
    count, length, width = tokens.shape
    channels = attention.head_dim
    projected = attention.in_proj_weight @ tokens.mT + attention.in_proj_bias[:, None]
    by_role = projected.view(count, 3, -1).transpose(0, 1)
    query, key, value = by_role.reshape(3, -1, channels, length)
    scores = torch.bmm(key.mT, query * channels**-0.5)  # [sequences × heads, keys, queries]
    weights = scores.sub_(scores.amax(1, keepdim=True)).exp_()
    heads = torch.bmm(value, weights) / weights.sum(1, keepdim=True)
    return heads.view(count, width, length).mT


class OpenAttention(nn.Module):
    """Stands in for an `nn.MultiheadAttention`, and calls `out_proj` as a module that can be
    hooked."""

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
        """The attention's output, and None in place of its weights."""
        return self.out_proj(self.heads(query, key, value, **options)), None


def attend(pattern: Tensor, values: Tensor) -> Tensor:
    """Apply a pattern, [..., heads, queries, keys], to values, [..., keys, heads × channels]. The
    result is [..., queries, heads × channels]."""
    split = values.unflatten(-1, (pattern.shape[-3], -1))  # type: ignore[no-untyped-call]
    return torch.einsum("...hqk,...khc->...qhc", pattern, split).flatten(-2)
