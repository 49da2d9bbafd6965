"""The one shape of work: token ids, edits, and things to read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Edit(NamedTuple):
    """Add `amount` times a vector to a block's output, at the positions from start to stop."""

    layer: int
    start: int
    stop: int
    vector: int
    """A row of the vectors that are passed with the requests."""
    amount: float
    relative: bool
    """Multiply the amount by the norm of each state."""


class Request(NamedTuple):
    tokens: tuple[int, ...]
    edits: tuple[Edit, ...]
    reads: tuple[tuple[int, int], ...]
    """(layer, position) of each state wanted, after that layer's edits."""


Slabs = Iterator[tuple[int, Tensor]]
"""Float32 logits, a span of the vocabulary at a time, each with its first token id."""


@dataclass(frozen=True)
class Reading:
    states: Tensor
    """[states, width], in the model's dtype. Requests that read the same state may share a row."""
    rows: list[list[int]]
    """For each request, the row of each of its reads."""
    logits: Callable[[list[int]], Slabs]
    """The model's output at rows that were read from the last layer."""


def edited(states: Tensor, edits: list[Edit], vectors: Tensor) -> Tensor:
    """Row i of `states` after edit i, computed in float32."""
    wide, device = states.float(), states.device
    amount = torch.tensor([edit.amount for edit in edits], device=device)
    relative = torch.tensor([edit.relative for edit in edits], device=device)
    scale = amount * torch.where(relative, wide.norm(dim=-1), 1.0)
    chosen = vectors[[edit.vector for edit in edits]].to(device)
    return (wide + scale[:, None] * chosen).to(states.dtype)
