"""The backward passes of a block's parts, for many cotangents at one forward pass.

Each is a linear map whose coefficients are read once from the model's own computation.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lawful_prereg.engine.linear import PROJECTIONS, linear, weight_of

_TILE = {"cpu": 32}
"""Queries in a tile. An accelerator prefers few large calls to little arithmetic."""
Pull = Callable[[Tensor], Sequence[Tensor]]
"""From an output's cotangent to those of the inputs."""


class _Pulled(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, pull: Pull, value: list[Tensor], *_inputs: Tensor) -> Tensor:
        context.pull = pull
        return value[0]

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *context.pull(cotangent)


def with_backward(value: Tensor, pull: Pull, *inputs: Tensor) -> Tensor:
    """A value found for one copy of the record, as a function of every copy's inputs."""
    copies = torch.cat([value] * len(inputs[0]))  # A mere view would split later products.
    return _Pulled.apply(pull, [copies], *inputs)  # type: ignore[no-any-return, no-untyped-call]


def rms_norm(module: Any, forward: Callable[[Tensor], Tensor], copies: Tensor) -> Tensor:
    """The module's gain, however it stores it, is its output for a large constant vector."""
    if copies.ndim < 3:  # A mixture of experts has merged the copies' axis with the tokens'.
        return forward(copies)
    states = copies.detach()[:1]
    output, wide = forward(states), states.float()
    gain = forward(torch.full_like(states, 2.0**12))
    epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
    square = wide.square().mean(-1, keepdim=True) + epsilon
    slope = (gain * square.rsqrt()).to(states.dtype)
    along = (wide / square / -states.shape[-1]).to(states.dtype)

    def pull(cotangent: Tensor) -> Sequence[Tensor]:
        return [(cotangent * slope).addcmul_((cotangent * output).sum(-1, keepdim=True), along)]

    return with_backward(output, pull, copies)


def attention_pull(
    query: Tensor, key: Tensor, value: Tensor, pattern: Tensor, scale: float, cap: float | None
) -> Pull:
    """Arguments are [heads, positions, ...]; the queries stand at the last of the keys' positions.

    The batch lies between the position and the feature axes. So each of the four products is one
    matrix multiplication for each key head, and the pattern is never copied. Queries are taken in
    tiles, which leave out the keys after them.
    """
    (groups, keys, size), live = key.shape, query.shape[1]
    query, pattern = (torch.unflatten(x, 0, (groups, -1)).transpose(1, 2) for x in (query, pattern))
    step, skip, tiles = _TILE.get(key.device.type, live), keys - live, []
    for first in range(0, live, step):
        span, seen = slice(first, first + step), skip + min(first + step, live)
        asking = query[:, span].flatten(1, 2) * scale
        weights = pattern[:, span, :, :seen].flatten(1, 2).contiguous()
        bend = 1 - torch.tanh(asking @ key[:, :seen].mT / cap) ** 2 if cap else None
        tiles.append((span, seen, asking, weights, bend))
    key = key * scale

    def pull(cotangent: Tensor) -> Sequence[Tensor]:
        batch = len(cotangent)
        cotangent = torch.unflatten(cotangent, 2, (groups, -1)).permute(2, 1, 3, 0, 4)
        to_query = cotangent.new_empty(batch, groups, cotangent.shape[2], live, size)
        to_key, to_value = cotangent.new_zeros(2, groups, live, batch, size)
        for span, seen, asking, weights, bend in tiles:
            given = cotangent[:, span].contiguous()
            values = weights[..., skip:].mT @ given.view(groups, -1, batch * size)
            scores = given.view(groups, -1, size) @ value[:, :seen].mT
            apart = scores.view(groups, -1, batch, seen).mul_(weights[:, :, None])
            apart.addcmul_(weights[:, :, None], apart.sum(-1, keepdim=True), value=-1)
            if bend is not None:
                apart.mul_(bend[:, :, None])
            to_query[..., span, :] = (scores @ key[:, :seen]).view_as(given).permute(3, 0, 2, 1, 4)
            by_key = (apart.flatten(2).mT @ asking).view(groups, batch, seen, size)
            to_key[:, : seen - skip] += by_key[:, :, skip:].transpose(1, 2)
            to_value[:, : seen - skip] += values.view(groups, -1, batch, size)
        return to_query.flatten(1, 2), to_key.permute(2, 0, 1, 3), to_value.permute(2, 0, 1, 3)

    return pull


def projection(module: nn.Module, forward: Callable[[Tensor], Tensor], copies: Tensor) -> Tensor:
    if copies.ndim < 3:
        return forward(copies)
    back = weight_of(module).T
    return with_backward(forward(copies.detach()[:1]), lambda given: [linear(given, back)], copies)


class Mlp:
    """An MLP at one record's tokens: projections up, something elementwise, a projection down.

    A token's Jacobian is down @ sum_k diag(slope_k) @ up_k. To form it takes one wide product and
    to apply it a narrow one, where pulling as many cotangents as the model is wide through a gated
    MLP takes three wide ones.
    """

    def __init__(self, module: nn.Module, forward: Callable[[Tensor], Tensor], states: Tensor):
        calls: list[tuple[nn.Module, Tensor, Tensor]] = []
        with ExitStack() as hooks:
            for part in module.modules():
                if isinstance(part, PROJECTIONS):
                    hook = part.register_forward_hook(lambda p, x, y: calls.append((p, x[0], y)))
                    hooks.enter_context(hook)
            self.output = forward(states.detach().requires_grad_()).detach()
        *ups, (down, hidden, _) = calls
        slopes = torch.autograd.grad(hidden.sum(), [output for _, _, output in ups])
        self.slopes = torch.cat(slopes, dim=-1).view(states.shape[1], -1, hidden.shape[-1])
        self.ups, self.down = [weight_of(up) for up, _, _ in ups], weight_of(down)

    def pull_in_place(self, cotangents: Tensor) -> None:
        """Cotangents are [rows, tokens, width]."""
        rows, (width, inner) = len(cotangents), self.down.shape
        formed = width * inner + rows * width < 2 * rows * inner
        first, *others = (part.T.contiguous() for up in self.ups for part in torch.split(up, inner))
        up = torch.empty_like(first)
        for given, slopes in zip(cotangents.unbind(1), self.slopes, strict=True):
            torch.mul(first, slopes[0], out=up)
            for other, slope in zip(others, slopes[1:], strict=True):
                up.addcmul_(other, slope)
            if formed:
                given.copy_(linear(given, linear(up, self.down)))
            else:
                given.copy_(linear(linear(given, self.down.T), up))
