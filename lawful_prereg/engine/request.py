"""The one shape of work: token ids, edits, and states to read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from lawful_prereg.spec.edits import Operation
from lawful_prereg.spec.sites import Site

Tokens = tuple[int, ...]


class Point(NamedTuple):
    """A place in the network: a site of one block and, at a per-head site, one query head."""

    layer: int
    site: Site = "output"
    head: int | None = None


class Donor(NamedTuple):
    """Another prompt, whose unedited state at position p + `shift` is the vector for position p."""

    tokens: Tokens
    shift: int


class Edit(NamedTuple):
    """A change to the states at a point, at the positions from `start` up to but not `stop`.

    `edits.edited` gives each operation's formula, in terms of `vector`, `amount` and `reference`.
    """

    point: Point
    start: int
    stop: int
    op: Operation
    vector: int | Donor
    """A donor, or a row of the vectors that are passed with the requests. To `replace`, this is
    the row for `start`, and each later position takes the next row."""
    amount: float = 1
    reference: int | Donor | None = None
    """A second vector, given in the same way, which sets how far `replace` moves the state."""


class Request(NamedTuple):
    """One forward pass. Edits of the same state are applied in the order written."""

    tokens: Tokens
    edits: tuple[Edit, ...]
    reads: tuple[tuple[Point, int], ...]
    """The point and position of each state wanted, after the edits there."""


LogitChunks = Iterator[tuple[int, Tensor]]
"""Consecutive parts of the vocabulary: the first token id, and float32 logits [states, tokens]."""


@dataclass(frozen=True)
class Reading:
    """The states that a list of requests read."""

    states: Tensor
    """[states, width], in the model's dtype. The width is d_model, or that of the widest site read
    if that is more; narrower states are padded with zeros."""
    rows: list[list[int]]
    """For each request, the row of `states` for each of its reads. Requests may share a row."""
    logits: Callable[[list[int]], LogitChunks]
    """Gives the model's logits for rows that were read at the last block's output."""
