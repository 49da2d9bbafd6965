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

    def quickly(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """`forward`, but small unmasked self-attention on a CPU is done for all heads at once.
        Torch's kernel takes them one by one, and with few channels spends its time on that."""
        attention, masks = self.attention, ("attn_mask", "key_padding_mask")
        if not (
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
        ):
            return Heads.forward(self, query, key, value, **options)
        kernel = _across_sequences if query.shape[1] <= 8 else _batched
        step = max(_SCORES // (attention.num_heads * query.shape[1] ** 2), 1)
        return torch.cat([kernel(attention, part) for part in torch.split(query, step)])


def _across_sequences(attention: nn.MultiheadAttention, tokens: Tensor) -> Tensor:
    """For a few tokens: the sequences lie on the last axis, so each step is one vector loop."""
    (count, length, width), channels = tokens.shape, attention.head_dim
    columns = tokens.permute(2, 1, 0).reshape(width, -1)
    mixed = torch.addmm(attention.in_proj_bias[:, None], attention.in_proj_weight, columns)
    query, key, value = mixed.view(3, -1, channels, length, count)
    scores = query[:, 0, :, None] * key[:, 0, None]
    for channel in range(1, channels):
        scores.addcmul_(query[:, channel, :, None], key[:, channel, None])
    pattern = scores.mul_(channels**-0.5).softmax(2)
    heads = pattern[:, None, :, 0] * value[:, :, None, 0]
    for place in range(1, length):
        heads.addcmul_(pattern[:, None, :, place], value[:, :, None, place])
    return cast(Tensor, heads.reshape(width, length, count).permute(2, 1, 0))


def _batched(attention: nn.MultiheadAttention, tokens: Tensor) -> Tensor:
    (count, length, width), channels = tokens.shape, attention.head_dim
    mixed = attention.in_proj_weight @ tokens.mT + attention.in_proj_bias[:, None]
    query, key, value = mixed.view(count, 3, -1).transpose(0, 1).reshape(3, -1, channels, length)
    scores = torch.bmm(key.mT, query * channels**-0.5)
    scores.sub_(scores.amax(1, keepdim=True)).exp_()
    return (torch.bmm(value, scores) / scores.sum(1, keepdim=True)).view(count, width, length).mT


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
