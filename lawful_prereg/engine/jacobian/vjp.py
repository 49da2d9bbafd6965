"""Vector-Jacobian products (VJPs) of a block's parts, for many cotangents at one forward pass.

A cotangent is the gradient that arrives at an output. Each VJP is a linear map whose coefficients
are read once from the model's own computation. `copies` are identical copies of a part's input,
[batch, tokens, ...], one for each cotangent of a batch; only the first is computed forwards.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lawful_prereg.engine.architecture import PROJECTIONS, weight_of
from lawful_prereg.engine.cpu import linear

_TILE_QUERIES = {"cpu": 32}
"""Queries in a tile. An accelerator prefers few large calls to little arithmetic."""
VJP = Callable[[Tensor], Sequence[Tensor]]
"""Maps an output's cotangent to those of the inputs."""


class _GivenBackward(torch.autograd.Function):
    """Returns a given output, which is in a list to hide it from autograd, with a given VJP."""

    @staticmethod
    def forward(context: Any, vjp: VJP, output: list[Tensor], *_inputs: Tensor) -> Tensor:
        context.vjp_function = vjp
        return output[0]

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *context.vjp_function(cotangent)


def with_vjp(output: Tensor, vjp: VJP, *inputs: Tensor) -> Tensor:
    """Repeat `output` [1, ...] to the batch size of `inputs`, as a result that autograd takes back
    to those inputs by calling `vjp`."""
    copies = torch.cat([output] * len(inputs[0]))  # A mere view would split later products.
    return _GivenBackward.apply(vjp, [copies], *inputs)  # type: ignore[no-any-return, no-untyped-call]


def rms_norm(module: Any, forward: Callable[[Tensor], Tensor], copies: Tensor) -> Tensor:
    """An RMS norm's `forward` of identical `copies` [batch, tokens, ...], with a cheap backward.

    With m = mean(x²) + eps and y = gain x / √m, the VJP of c is gain c / √m − (c·y) x / (m width).
    """
    if copies.ndim < 3:  # A mixture of experts has merged the copies' axis with the tokens'.
        return forward(copies)
    states = copies.detach()[:1]
    output = forward(states)
    # However the module stores its gain, that is its output for a large constant vector.
    gain = forward(torch.full_like(states, 2.0**12))
    epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
    x = states.float()
    mean_square = x.square().mean(-1, keepdim=True) + epsilon
    diagonal = (gain * mean_square.rsqrt()).to(states.dtype)
    radial = (x / mean_square / -states.shape[-1]).to(states.dtype)

    def vjp(cotangent: Tensor) -> Sequence[Tensor]:
        along_output = (cotangent * output).sum(-1, keepdim=True)
        return [(cotangent * diagonal).addcmul_(along_output, radial)]

    return with_vjp(output, vjp, copies)


def projection(module: nn.Module, forward: Callable[[Tensor], Tensor], copies: Tensor) -> Tensor:
    """A projection's `forward` of identical `copies` [batch, tokens, inputs], computed once."""
    if copies.ndim < 3:  # A mixture of experts has merged the copies' axis with the tokens'.
        return forward(copies)
    transposed = weight_of(module).T
    output = forward(copies.detach()[:1])
    return with_vjp(output, lambda cotangent: [linear(cotangent, transposed)], copies)


class _Tile(NamedTuple):
    """Consecutive queries. In the tensors, a row is one of these at one query head of a group."""

    queries: slice
    keys_seen: int
    """The number of keys up to the last of these queries."""
    scaled_query: Tensor
    """[groups, rows, d_head]."""
    pattern: Tensor
    """[groups, rows, keys seen]."""
    cap_slope: Tensor | None
    """The derivative of the scores' soft cap, shaped like the pattern."""


def attention_vjp(
    query: Tensor, key: Tensor, value: Tensor, pattern: Tensor, scale: float, cap: float | None
) -> VJP:
    """The VJP of causal attention, softmax(soft cap(scale × query keyᵀ)) value.

    `query` is [heads, queries, d_head] and `pattern`, the softmax, [heads, queries, keys]. `key`
    and `value` are [groups, keys, d_head], a group being the query heads that share them. The
    queries stand at the last of the keys' positions.

    The VJP maps [batch, queries, heads, d_head] to the cotangents of the query, key and value at
    the queries' positions, each [batch, heads or groups, queries, d_head]. Inside it the batch
    lies between the position and the feature axes. So each of the four products is one matrix
    multiplication for each group, and the pattern is never copied. Queries are taken in tiles,
    which leave out the keys after them.
    """
    groups, key_count, d_head = key.shape
    query_count = query.shape[1]
    skip = key_count - query_count
    # Both become [groups, queries, heads of a group, ...].
    query = torch.unflatten(query, 0, (groups, -1)).transpose(1, 2)
    pattern = torch.unflatten(pattern, 0, (groups, -1)).transpose(1, 2)
    tile_size = _TILE_QUERIES.get(key.device.type, query_count)
    tiles = []
    for first in range(0, query_count, tile_size):
        queries = slice(first, first + tile_size)
        seen = skip + min(queries.stop, query_count)
        scaled_query = query[:, queries].flatten(1, 2) * scale
        weights = pattern[:, queries, :, :seen].flatten(1, 2).contiguous()
        cap_slope = 1 - torch.tanh(scaled_query @ key[:, :seen].mT / cap) ** 2 if cap else None
        tiles.append(_Tile(queries, seen, scaled_query, weights, cap_slope))
    scaled_key = key * scale

    def vjp(cotangent: Tensor) -> Sequence[Tensor]:
        batch = len(cotangent)
        # It becomes [groups, queries, heads of a group, batch, d_head].
        cotangent = torch.unflatten(cotangent, 2, (groups, -1)).permute(2, 1, 3, 0, 4)
        query_grad = cotangent.new_empty(batch, groups, cotangent.shape[2], query_count, d_head)
        key_grad, value_grad = cotangent.new_zeros(2, groups, query_count, batch, d_head)
        for queries, seen, scaled_query, weights, cap_slope in tiles:
            output_grad = cotangent[:, queries].contiguous()
            to_values = weights[..., skip:].mT @ output_grad.view(groups, -1, batch * d_head)
            value_grad[:, : seen - skip] += to_values.view(groups, -1, batch, d_head)

            # Back through the softmax p, in place: g becomes p g − p sum(p g).
            pattern_grad = output_grad.view(groups, -1, d_head) @ value[:, :seen].mT
            score_grad = pattern_grad.view(groups, -1, batch, seen).mul_(weights[:, :, None])
            score_grad.addcmul_(weights[:, :, None], score_grad.sum(-1, keepdim=True), value=-1)
            if cap_slope is not None:
                score_grad.mul_(cap_slope[:, :, None])

            to_queries = score_grad.view(groups, -1, seen) @ scaled_key[:, :seen]
            query_grad[..., queries, :] = to_queries.view_as(output_grad).permute(3, 0, 2, 1, 4)
            to_keys = (score_grad.flatten(2).mT @ scaled_query).view(groups, batch, seen, d_head)
            key_grad[:, : seen - skip] += to_keys[:, :, skip:].transpose(1, 2)
        return (
            query_grad.flatten(1, 2),
            key_grad.permute(2, 0, 1, 3),
            value_grad.permute(2, 0, 1, 3),
        )

    return vjp


class LinearisedMlp:
    """An MLP at one record's tokens: projections up, something elementwise, a projection down.

    A token's Jacobian is down @ sum_k diag(slope_k) @ up_k, where slope_k is the derivative of the
    neurons' activations by the output of up_k. To form it takes one wide product and to apply it a
    narrow one, where d_model ordinary backward passes through a gated MLP take three wide ones.
    """

    def __init__(self, module: nn.Module, forward: Callable[[Tensor], Tensor], states: Tensor):
        """Run the MLP's `forward` on `states` [1, tokens, d_model], and keep its slopes."""
        calls: list[tuple[nn.Module, Tensor, Tensor]] = []

        def record(part: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            calls.append((part, inputs[0], output))

        with ExitStack() as hooks:
            for part in module.modules():
                if isinstance(part, PROJECTIONS):
                    hooks.enter_context(part.register_forward_hook(record))
            self.output = forward(states.detach().requires_grad_()).detach()
        *up_calls, down_call = calls
        down, activations, _ = down_call
        slopes = torch.autograd.grad(activations.sum(), [output for _, _, output in up_calls])
        self._slopes = torch.cat(slopes, dim=-1).view(states.shape[1], -1, activations.shape[-1])
        """[tokens, k, d_mlp]."""
        self._ups = [weight_of(up) for up, _, _ in up_calls]
        self._down = weight_of(down)

    def vjp_in_place(self, cotangents: Tensor) -> None:
        """Replace cotangents [rows, tokens, d_model] of the MLP's output by those of its input."""
        rows = len(cotangents)
        d_model, d_mlp = self._down.shape
        cheaper_to_form_jacobian = d_model * d_mlp + rows * d_model < 2 * rows * d_mlp
        # Some models fuse their projections up into one matrix, which is split again here.
        ups = [part.T.contiguous() for up in self._ups for part in torch.split(up, d_mlp)]
        sloped_up = torch.empty_like(ups[0])  # sum_k diag(slope_k) @ up_k, transposed.
        for of_token, slopes in zip(cotangents.unbind(1), self._slopes, strict=True):
            torch.mul(ups[0], slopes[0], out=sloped_up)
            for up, slope in zip(ups[1:], slopes[1:], strict=True):
                sloped_up.addcmul_(up, slope)
            if cheaper_to_form_jacobian:
                jacobian_transposed = linear(sloped_up, self._down)
                of_token.copy_(linear(of_token, jacobian_transposed))
            else:
                at_neurons = linear(of_token, self._down.T)
                of_token.copy_(linear(at_neurons, sloped_up))
