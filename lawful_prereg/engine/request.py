"""The one shape of work: token ids, edits, and things to read."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

Tokens = tuple[int, ...]


class Point(NamedTuple):
    """A place in the network. States there are [tokens, width]."""

    layer: int
    site: str = "output"
    head: int | None = None

    @property
    def stage(self) -> int:
        """Counts the inside and then the output of each block."""
        return 2 * self.layer + (self.site == "output")


class Donor(NamedTuple):
    """The unedited states of another prompt, `shift` positions later."""

    tokens: Tokens
    shift: int


class Edit(NamedTuple):
    """Change the states h at a point, at the positions from start to stop, with a vector v.

    add: h + amount v. add_share: h + amount |h| v. ablate: h − amount (h·u) u, with u = v / |v|.
    replace: v or, given a reference r, h + |r − h| (v − h) / |v − h|.
    """

    point: Point
    start: int
    stop: int
    op: Literal["add", "add_share", "ablate", "replace"]
    vector: int | Donor
    """A row of the vectors passed with the requests; to replace, the row for `start`."""
    amount: float = 1
    reference: int | Donor | None = None


class Request(NamedTuple):
    tokens: Tokens
    edits: tuple[Edit, ...]
    reads: tuple[tuple[Point, int], ...]
    """The point and position of each state wanted, after the edits there."""


Slabs = Iterator[tuple[int, Tensor]]
"""Float32 logits, a span of the vocabulary at a time, each with its first token id."""


@dataclass(frozen=True)
class Reading:
    states: Tensor
    """[states, width], in the model's dtype; a head's state is padded with zeros. Requests that
    read the same state may share a row."""
    rows: list[list[int]]
    """For each request, the row of each of its reads."""
    logits: Callable[[list[int]], Slabs]
    """The model's output at rows that were read from the last layer."""


def edited(
    states: Tensor, op: str, vectors: Tensor, amounts: Sequence[float], references: Tensor | None
) -> Tensor:
    """Each row of `states` after an edit with its own vector and amount, computed in float32."""
    h = states.float()
    v, amount = vectors[:, : h.shape[1]].to(h), torch.tensor(amounts).to(h)[:, None]
    if op == "replace" and references is None:
        return v.to(states.dtype)
    if references is not None:
        amount = (references[:, : h.shape[1]].to(h) - h).norm(dim=-1, keepdim=True)
        v = normalize(v - h, dim=-1)
    elif op == "ablate":
        v = normalize(v, dim=-1)
        amount = -amount * (h * v).sum(dim=-1, keepdim=True)
    elif op == "add_share":
        amount = amount * h.norm(dim=-1, keepdim=True)
    return (h + amount * v).to(states.dtype)


def apply_edits(states: Tensor, point: Point, edits: Sequence[Edit], vectors: Tensor) -> None:
    """Edit one sequence's states in place. Its donors have been made rows of `vectors`."""
    for edit in edits:
        if edit.point == point and len(span := states[edit.start : edit.stop]):
            steps = torch.arange(len(span)) * (edit.op == "replace")
            given, references = (
                vectors[row + steps] if isinstance(row, int) else None
                for row in (edit.vector, edit.reference)
            )
            assert given is not None
            span.copy_(edited(span, edit.op, given, [edit.amount] * len(span), references))


def without_donors(
    requests: Sequence[Request], vectors: Tensor, read: Callable[[list[Request]], Reading]
) -> tuple[Sequence[Request], Tensor]:
    """The same requests with each donor's states read beforehand, and added to the vectors."""
    wanted: dict[Request, int] = {}

    def source(edit: Edit, donor: Donor) -> Request:
        places = range(edit.start + donor.shift, edit.stop + donor.shift)
        return Request(donor.tokens, (), tuple((edit.point, place) for place in places))

    count = len(vectors)
    for edit in (edit for request in requests for edit in request.edits):
        for donor in (edit.vector, edit.reference):
            if isinstance(donor, Donor) and wanted.setdefault(source(edit, donor), count) == count:
                count += edit.stop - edit.start
    if not wanted:
        return requests, vectors
    reading = read(list(wanted))
    states = reading.states[[row for rows in reading.rows for row in rows]].float().cpu()

    def resolved(edit: Edit) -> Edit:
        given, reference = (
            wanted[source(edit, d)] if isinstance(d, Donor) else d
            for d in (edit.vector, edit.reference)
        )
        assert given is not None
        return edit._replace(vector=given, reference=reference)

    changed = [request._replace(edits=tuple(map(resolved, request.edits))) for request in requests]
    return changed, torch.cat([vectors, states])
