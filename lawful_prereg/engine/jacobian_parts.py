"""The backward passes of attention and of an MLP, for many cotangents at one forward pass.

Each is a linear map whose coefficients are read once from the model's own computation.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

PROJECTIONS = (nn.Linear, Conv1D)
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
    copies = value.expand(len(inputs[0]), *value.shape[1:])
    return _Pulled.apply(pull, [copies], *inputs)  # type: ignore[no-any-return, no-untyped-call]


def weight_of(projection: Any) -> Tensor:
    """[outputs, inputs]."""
    weight: Tensor = projection.weight
    return weight.T if isinstance(projection, Conv1D) else weight


def multiplier(weight: Tensor, reused: bool = True) -> Callable[[Tensor], Tensor]:
    """x -> x @ weight.T, by oneDNN where that is the faster library."""
    if not (
        weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
    ):
        return lambda x: nn.functional.linear(x, weight)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous()) if reused else weight
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def attention_pull(
    query: Tensor, key: Tensor, value: Tensor, pattern: Tensor, scale: float, cap: float | None
) -> Pull:
    """Arguments are [heads, positions, ...]; the queries stand at the last of the keys' positions.

    The cotangents lie between the position and the feature axes. So each of the four products is
    one wide matrix multiplication for each key head, and the pattern is never copied.
    """
    (heads, live, size), (groups, keys, _) = query.shape, key.shape
    query, pattern = query.reshape(groups, -1, size) * scale, pattern.reshape(groups, -1, keys)
    mixed = (pattern @ value)[:, :, None]
    slope = pattern * (1 - torch.tanh(query @ key.mT / cap) ** 2) if cap else pattern
    key = key * scale

    def pull(cotangent: Tensor) -> Sequence[Tensor]:
        batch = len(cotangent)
        given = cotangent.permute(2, 1, 0, 3).reshape(groups, -1, batch, size).contiguous()
        values = pattern[..., -live:].mT @ given.flatten(2)
        scores = (given.flatten(1, 2) @ value.mT).view(groups, -1, batch, keys)
        scores.sub_((given * mixed).sum(-1, keepdim=True)).mul_(slope[:, :, None])
        return (
            (scores.flatten(1, 2) @ key).view(heads, live, batch, size).permute(2, 0, 1, 3),
            (scores.flatten(2).mT @ query)
            .view(groups, batch, keys, size)[:, :, -live:]
            .transpose(0, 1),
            values.view(groups, live, batch, size).permute(2, 0, 1, 3),
        )

    return pull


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
        self.slopes = torch.cat(slopes, dim=-1)[0].unflatten(-1, (-1, hidden.shape[-1]))
        self.ups, self.down = [weight_of(up) for up, _, _ in ups], weight_of(down)

    def pull_in_place(self, cotangents: Tensor) -> None:
        """Cotangents are [rows, tokens, width]."""
        rows, (width, inner) = len(cotangents), self.down.shape
        formed = width * inner + rows * width < 2 * rows * inner
        down = multiplier(self.down if formed else self.down.T)
        first, *others = (part.T.contiguous() for up in self.ups for part in up.split(inner))
        up = torch.empty_like(first)
        for given, slopes in zip(cotangents.unbind(1), self.slopes, strict=True):
            torch.mul(first, slopes[0], out=up)
            for other, slope in zip(others, slopes[1:], strict=True):
                up.addcmul_(other, slope)
            left, right = (
                (given.contiguous(), down(up)) if formed else (down(given.contiguous()), up)
            )
            given.copy_(multiplier(right, reused=False)(left))
