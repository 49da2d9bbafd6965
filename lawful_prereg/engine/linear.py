"""Float32 matrix products on a CPU, through oneDNN where that beats torch's default.

With AVX-512 it is about twice as fast at any size on an AMD processor, where the default library
leaves those instructions unused. Without, it gains only on few rows, as in a step of generation.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

PROJECTIONS = nn.Linear, Conv1D
_ROWS = range(16, 1 << 62 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 384)
"""For fewer, the default library's sums round less."""
_PACKED_BYTES = 1 << 30


def _fits(values: Tensor) -> bool:
    usable = torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
    traced = values.requires_grad and torch.is_grad_enabled()
    return usable and values.is_cpu and values.dtype == torch.float32 and not traced


def _product(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")
    return product


def linear(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if states.numel() // states.shape[-1] in _ROWS and _fits(states):
        return _product(states, weight, bias)
    return nn.functional.linear(states, weight, bias)


class _Quick(nn.Module):
    weight: Tensor
    bias: Tensor | None
    packed: Tensor | None = None

    def forward(self, states: Tensor) -> Tensor:
        if self.packed is None:
            return linear(states, weight_of(self), self.bias)
        return _product(states, self.packed, self.bias)


_QUICK = {kind: type(kind.__name__, (_Quick, kind), {}) for kind in PROJECTIONS}


def weight_of(projection: Any) -> Tensor:
    """[outputs, inputs]."""
    weight: Tensor = projection.weight
    return weight.T if isinstance(projection, Conv1D) else weight


@contextmanager
def packed(network: nn.Module, rows: int) -> Iterator[None]:
    """For many steps of so many rows: keep copies of the weights in oneDNN's own layout, which it
    would otherwise make anew at each step."""
    room, chosen = _PACKED_BYTES, []
    try:
        for module in network.modules():
            if isinstance(module, _Quick) and _fits(module.weight):
                if (room := room - module.weight.nbytes) < 0:
                    break
                weight = weight_of(module).contiguous()
                module.packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
                chosen.append(module)
        yield
    finally:
        for module in chosen:
            module.packed = None


def speed_up(block: nn.Module) -> None:
    for module in block.modules():
        if quick := _QUICK.get(type(module)):
            module.__class__ = quick
