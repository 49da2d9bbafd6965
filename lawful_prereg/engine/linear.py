"""Linear maps of few rows, such as a step of generation, on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_FEW_ROWS = range(16, 384)
"""For which oneDNN's product is up to 1.4 times as fast as the default one."""


_PACKED_BYTES = 1 << 30


def _fits(values: Tensor) -> bool:
    usable = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    return (
        usable and values.is_cpu and values.dtype == torch.float32 and not torch.is_grad_enabled()
    )


def _product(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
    return product


def linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if states.numel() // states.shape[-1] in _FEW_ROWS and _fits(states):
        return _product(states, weight, bias)
    return nn.functional.linear(states, weight, bias)


class _Linear(nn.Linear):
    packed: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is None:
            return linear(input, self.weight, self.bias)
        return _product(input, self.packed, self.bias)


@contextmanager
def packed(network: nn.Module, rows: int) -> Iterator[None]:
    """For many steps of so many rows: keep copies of the weights in oneDNN's own layout, which it
    would otherwise make anew at each step."""
    room, chosen = _PACKED_BYTES, []
    try:
        for module in network.modules():
            if isinstance(module, _Linear) and _fits(module.weight):
                if (room := room - module.weight.nbytes) < 0:
                    break
                module.packed = torch.ops.mkldnn._reorder_linear_weight(module.weight, rows)
                chosen.append(module)
        yield
    finally:
        for module in chosen:
            module.packed = None


def speed_up(block: nn.Module) -> None:
    for module in block.modules():
        if type(module) is nn.Linear:
            module.__class__ = _Linear
