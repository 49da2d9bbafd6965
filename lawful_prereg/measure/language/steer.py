"""`steer`: the answers after a direction is added to some states, or ablated from them.

Keys: prompt, layer, direction, dose. The edit stays at its prompt positions while an answer's
later tokens are scored.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lawful_prereg.engine.answers import Question, answer
from lawful_prereg.engine.request import Edit, Request
from lawful_prereg.engine.rounding import EPSILON
from lawful_prereg.engine.runner import TOLERANCE, Engine
from lawful_prereg.errors import Problems
from lawful_prereg.measure.directions import build_directions
from lawful_prereg.measure.job import Gaps
from lawful_prereg.measure.language import score
from lawful_prereg.measure.language.steering import Edits, SteeringPlan
from lawful_prereg.measure.planning import (
    Planning,
    computed_table,
    cut_chunks,
    distinct_prefixes,
    prompt_axis,
)
from lawful_prereg.spec.lock import Table
from lawful_prereg.spec.measurements import ColumnType, Steer
from lawful_prereg.stats.arrays import group_means
from lawful_prereg.store.records import Arrays

VALUES: dict[str, ColumnType] = {"kl": "number", "state_norm": "number", "edit_norm": "number"}
CHANGE = "change"
"""[rows, width]: what the edit did to its last state. The self-check reads it; it is not stored."""
_SMALL_EDIT = 0.03
"""A smaller edit's norm is compared as a ratio to this share of its state's norm."""
_STATE_NOISE = 8
"""The most that two computations of a state differ, in epsilons of its norm."""


def plan(spec: Steer, planning: Planning) -> Table:
    problems, (prompts, use) = Problems(), planning.cohort(spec.cohort)
    with problems.at():
        steering = SteeringPlan(spec, planning, prompts)
    with problems.at():
        answers = score.AnswerPlan(spec, planning, prompts)
    problems.raise_any()
    costs = [
        len(prompt.ids) - span.start + forced
        for prompt, span, forced in zip(prompts, steering.spans, answers.forced, strict=True)
    ]
    axes = [prompt_axis(prompts), *steering.axes]
    values = answers.columns(score.VALUES) | VALUES
    table = computed_table(planning, axes, values, use=use, **steering.fields)
    return table.model_copy(
        update={
            "chunks": cut_chunks(prompts, steering.edits, costs),
            "cost": distinct_prefixes(prompts) + round(sum(costs) * steering.work),
            "answers": answers.texts,
            "job": answers.job | steering.job,
        }
    )


class EditingJob(score.ScoreJob):
    """Rows that are scored after an edit, and that record its size."""

    def size_of(self, column: str, values: Arrays) -> Any:
        if not column.endswith("_norm"):
            return super().size_of(column, values)
        state = np.maximum(values["state_norm"], 1e-30)
        if column == "state_norm":
            return state
        return np.maximum(values["edit_norm"], _SMALL_EDIT * state)

    def gaps(self, rows: Sequence[int], claimed: Arrays, found: Arrays) -> Gaps:
        """As for any rows, but an edit's norm is allowed the rounding of a state that was computed
        twice, and counts as negative where the edit is known to point backwards."""
        norm = claimed["edit_norm"]
        if CHANGE in claimed:
            norm = np.where((claimed[CHANGE] * found[CHANGE]).sum(axis=1) < 0, -norm, norm)
        square = found["edit_norm"] ** 2
        share = max(_STATE_NOISE * EPSILON[self.model.dtype], TOLERANCE["float32"])
        in_found, in_claimed = (
            (share * found["state_norm"] * times) ** 2 for times in self.stray_rounding(rows)
        )
        least = square - in_found
        lowest = np.sign(least) * np.sqrt(np.abs(least))
        highest = np.sqrt(square + in_claimed)
        beyond = np.abs(norm - np.clip(norm, lowest, highest))
        edit_gaps = {"edit_norm": beyond / self.size_of("edit_norm", found)}
        return super().gaps(rows, claimed, found) | edit_gaps

    @abstractmethod
    def stray_rounding(self, rows: Sequence[int]) -> tuple[Any, Any]:
        """How many times the rounding between two computations of one state may be part of each
        row's edit norm: as the plain path finds it, and as it is claimed."""


class SteerJob(EditingJob):
    def fit(self, engine: Engine) -> Arrays:
        return build_directions(engine, self.lock, self.table, self.spec, self.lenses)

    def use(self, arrays: Arrays) -> None:
        self.edits = Edits(self.spec, self.table, arrays)
        self.vectors = self.edits.vectors

    def telling(self, rows: range) -> Sequence[int]:
        doses = self.spec.doses
        return [row for row in rows if doses[row % len(doses)]] or rows

    def stray_rounding(self, rows: Sequence[int]) -> tuple[Any, Any]:
        """Plain batching may put the unedited pass in another batch than the edited one. The shared
        path falls back on it only for edits of most of a prompt in the lowest layers."""
        if self.model.path != "shared":
            return 0, 1
        lowest = [self.edits.at(*place)[0] for place in self.places(rows)]
        low = np.array([edit.point.layer < self.model.blocks / 4 for edit in lowest])
        return 0, low & np.array([2 * edit.start < edit.stop for edit in lowest])

    def questions(self, rows: Sequence[int]) -> list[Question]:
        return [
            question._replace(edits=edits) if edits[0].amount else question
            for question, place in zip(super().questions(rows), self.places(rows), strict=True)
            for edits in [self.edits.at(*place)]
        ]

    def values(self, engine: Engine, rows: Sequence[int]) -> Arrays:
        lowest = [self.edits.at(*place)[0] for place in self.places(rows)]
        return edited_values(self, engine, rows, lowest)[0]


def edited_values(
    job: score.ScoreJob,
    engine: Engine,
    rows: Sequence[int],
    watched: list[Edit],
    clean: bool = False,
) -> tuple[Arrays, Arrays]:
    """The values of edited rows, with the norms at each row's `watched` edit; and, if asked for,
    the values of the same rows unedited."""
    questions, states = job.questions(rows), []
    for question, edit in zip(questions, watched, strict=True):
        reads = tuple((edit.point, position) for position in range(edit.start, edit.stop))
        states += [Request(question.prompt, edits, reads) for edits in ((), question.edits)]
    asked = questions + [question._replace(edits=()) for question in questions] * clean
    answered = answer(engine, asked, job.vectors, states)
    before, after = (
        answered.states[[row for read in answered.extra[side::2] for row in read]].float()
        for side in (0, 1)
    )
    owners = np.repeat(np.arange(len(rows)), [len(read) for read in answered.extra[::2]])

    def mean_norm(vectors: torch.Tensor) -> Any:
        return group_means(vectors.norm(dim=-1).cpu().numpy(), owners)

    values = job.answer_values([*rows] * (1 + clean), asked, answered) | {"kl": answered.kl}
    norms = {"state_norm": mean_norm(before), "edit_norm": mean_norm(after - before)}
    last = np.cumsum(np.bincount(owners)) - 1
    norms[CHANGE] = (after[last] - before[last]).cpu().numpy()
    return (
        {name: column[: len(rows)] for name, column in values.items()} | norms,
        {name: column[len(rows) :] for name, column in values.items()},
    )
