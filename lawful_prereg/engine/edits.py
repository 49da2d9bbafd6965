"""What each edit does to a state, and the one applier that every path uses."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, assert_never

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from lawful_prereg.engine.request import Donor, Edit, Point, Reading, Request
from lawful_prereg.spec.edits import Operation


def edited(
    states: Tensor,
    op: Operation,
    vectors: Tensor,
    amounts: Sequence[float],
    references: Tensor | None,
) -> Tensor:
    """The states [rows, width] after an operation, computed in float32.

    Each row h has its own vector v, amount and, to `replace`, perhaps a reference r. Vectors and
    references may be padded beyond the states' width.
    """
    width = states.shape[1]
    h = states.float()
    v = vectors[:, :width].to(h)
    amount = torch.tensor(amounts).to(h)[:, None]
    match op:
        case "add":
            result = h + amount * v
        case "add_share":
            result = h + amount * _norm(h) * v
        case "ablate":
            unit = normalize(v, dim=-1)
            component = (h * unit).sum(dim=-1, keepdim=True)
            result = h - amount * component * unit
        case "replace":
            if references is None:
                result = v
            else:  # Move towards v, but only as far as r is from h.
                r = references[:, :width].to(h)
                result = h + _norm(r - h) * normalize(v - h, dim=-1)
        case _:
            assert_never(op)
    return result.to(states.dtype)


def _norm(rows: Tensor) -> Tensor:
    norms: Tensor = rows.norm(dim=-1, keepdim=True)
    return norms


class _Round(NamedTuple):
    """What edits must have in common to be applied in one call. Rounds sort by `turn` first."""

    turn: int
    """How many edits of the same token are written before this one."""
    op: Operation
    vector_is_donated: bool
    has_reference: bool
    reference_is_donated: bool


@dataclass
class _Targets:
    """Parallel lists, with an entry for each state that a round edits."""

    sequences: list[int] = field(default_factory=list)
    columns: list[int] = field(default_factory=list)
    amounts: list[float] = field(default_factory=list)
    vectors: list[int] = field(default_factory=list)
    """A row of the given vectors or, if donated, the column of the donor's token."""
    references: list[int] = field(default_factory=list)
    """Likewise, if the round has references."""


class EditApplier:
    """Applies the edits of one forward pass; those of one state, in the order written.

    Paths lay out their tokens differently, so each first tells `schedule` where a token lies in
    its states [sequences, columns, width], and then calls `apply` from its hooks. Every token's
    first edit is applied in one round, then every second edit, and so on.
    """

    def __init__(
        self, vectors: Tensor, donor_column: Callable[[Donor, int], int] | None = None
    ) -> None:
        """`vectors` [rows, width] are those that the edits refer to by row.

        A path that computes donors in the same sequence gives `donor_column(donor, position)`:
        the column of the donor's token for that edited position. Others use `without_donors`.
        """
        self._vectors = vectors
        self._donor_column = donor_column
        self._rounds: dict[Point, dict[_Round, _Targets]] = {}

    @property
    def points(self) -> list[Point]:
        """The points at which something is scheduled."""
        return list(self._rounds)

    def schedule(self, edits: Sequence[Edit], position: int, sequence: int, column: int) -> None:
        """Note those edits that cover `position`, whose token lies at [sequence, column]."""
        for turn, edit in enumerate(covering(edits, position)):
            key = _Round(
                turn,
                edit.op,
                vector_is_donated=isinstance(edit.vector, Donor),
                has_reference=edit.reference is not None,
                reference_is_donated=isinstance(edit.reference, Donor),
            )
            targets = self._rounds.setdefault(edit.point, defaultdict(_Targets))[key]
            targets.sequences.append(sequence)
            targets.columns.append(column)
            targets.amounts.append(edit.amount)
            targets.vectors.append(self._locate(edit, edit.vector, position))
            if edit.reference is not None:
                targets.references.append(self._locate(edit, edit.reference, position))

    def apply(self, point: Point, states: Tensor) -> None:
        """Make the edits scheduled at this point, in place in [sequences, columns, width]."""

        def fetch(indices: list[int], donated: bool) -> Tensor:
            return states[0, indices] if donated else self._vectors[indices]

        rounds = self._rounds.get(point, {})
        for key in sorted(rounds):
            targets = rounds[key]
            vectors = fetch(targets.vectors, key.vector_is_donated)
            references = None
            if key.has_reference:
                references = fetch(targets.references, key.reference_is_donated)
            where = torch.tensor(targets.sequences), torch.tensor(targets.columns)
            states[where] = edited(states[where], key.op, vectors, targets.amounts, references)

    def _locate(self, edit: Edit, source: int | Donor, position: int) -> int:
        """The row of the vectors, or the donor's column, that an edit takes at this position."""
        if isinstance(source, Donor):
            assert self._donor_column, "this path needs `without_donors` first"
            return self._donor_column(source, position)
        if edit.op == "replace":
            return source + position - edit.start
        return source


def covering(edits: Sequence[Edit], position: int) -> tuple[Edit, ...]:
    """The edits whose span includes this position, in the order written."""
    return tuple(edit for edit in edits if edit.start <= position < edit.stop)


def without_donors(
    requests: Sequence[Request], vectors: Tensor, read: Callable[[list[Request]], Reading]
) -> tuple[Sequence[Request], Tensor]:
    """Equivalent requests and vectors in which no edit names a donor.

    The donors' states are computed with `read` and appended to `vectors`, and each edit names its
    first row there instead.
    """
    first_rows: dict[Request, int] = {}  # For each request that reads a donor's states.
    next_row = len(vectors)

    def row_for(edit: Edit, source: int | Donor) -> int:
        nonlocal next_row
        if not isinstance(source, Donor):
            return source
        if edit.op != "replace":
            raise ValueError(f"only replace takes a donor, and not {edit.op}")
        positions = range(edit.start + source.shift, edit.stop + source.shift)
        donor_request = Request(source.tokens, (), tuple((edit.point, at) for at in positions))
        if donor_request not in first_rows:
            first_rows[donor_request] = next_row
            next_row += len(positions)
        return first_rows[donor_request]

    def with_rows(edit: Edit) -> Edit:
        vector = row_for(edit, edit.vector)
        reference = None if edit.reference is None else row_for(edit, edit.reference)
        return edit._replace(vector=vector, reference=reference)

    changed = [request._replace(edits=tuple(map(with_rows, request.edits))) for request in requests]
    if not first_rows:
        return requests, vectors
    reading = read(list(first_rows))
    donated = reading.states[[row for rows in reading.rows for row in rows]].float().cpu()
    width = max(vectors.shape[1], donated.shape[1])
    padded = [pad(part, (0, width - part.shape[1])) for part in (vectors, donated)]
    return changed, torch.cat(padded)
