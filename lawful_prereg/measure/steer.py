"""`steer`: the answers after a direction is added to some states, or ablated from them.

Keys: prompt, layer, direction, dose. The edit stays at its prompt positions while an answer's
later tokens are scored.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lawful_prereg.engine.answers import Question, answer
from lawful_prereg.engine.request import Edit, Request
from lawful_prereg.engine.runner import Engine
from lawful_prereg.errors import Problems
from lawful_prereg.measure import score
from lawful_prereg.measure.directions import build_directions
from lawful_prereg.measure.planning import (
    Planning,
    computed_table,
    cut_chunks,
    distinct_prefixes,
    prompt_axis,
)
from lawful_prereg.measure.steering import Edits, SteeringPlan
from lawful_prereg.spec.lock import Table
from lawful_prereg.spec.measurements import ColumnType, Steer
from lawful_prereg.stats.arrays import group_means
from lawful_prereg.store.records import Arrays

VALUES: dict[str, ColumnType] = {"kl": "number", "state_norm": "number", "edit_norm": "number"}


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


class Job(score.Job):
    def fit(self, engine: Engine) -> Arrays:
        return build_directions(engine, self.lock, self.table, self.spec, self.lenses)

    def use(self, arrays: Arrays) -> None:
        self.edits = Edits(self.spec, self.table, arrays)
        self.vectors = self.edits.vectors

    def telling(self, rows: range) -> Sequence[int]:
        doses = self.spec.doses
        return [row for row in rows if doses[row % len(doses)]] or rows

    def size_of(self, column: str, values: Arrays) -> Any:
        return values["state_norm"] if column.endswith("_norm") else 1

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
    job: score.Job, engine: Engine, rows: Sequence[int], watched: list[Edit], clean: bool = False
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
    return (
        {name: column[: len(rows)] for name, column in values.items()} | norms,
        {name: column[len(rows) :] for name, column in values.items()},
    )
