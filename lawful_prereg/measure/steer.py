"""`steer`: the answers after h ← h + dose × direction at one layer.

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
from lawful_prereg.measure.directions import build_directions, vector_name
from lawful_prereg.measure.job import Arrays
from lawful_prereg.measure.planning import (
    Planning,
    cut_chunks,
    describe_columns,
    distinct_prefixes,
    labelled_axis,
)
from lawful_prereg.spec.lock import Axis, Table
from lawful_prereg.spec.measurements import Steer
from lawful_prereg.stats.arrays import group_means


def plan(spec: Steer, planning: Planning) -> Table:
    problems = Problems()
    with problems.at():
        layers = planning.layers(spec.layers)
        recipes = planning.directions(spec.directions, layers)
    with problems.at():
        spans = planning.positions(planning.cohort(spec.cohort)[0], spec.position)
    with problems.at():
        answers = score.AnswerPlan(spec, planning)
    problems.raise_any()
    members = {m: r.labels for r, _ in recipes if r.id in spec.directions for m in r.members()}
    axes = [
        answers.axis,
        Axis(keys={"layer": layers}),
        labelled_axis("direction", members),
        Axis(keys={"dose": spec.doses}),
    ]
    numbers = dict.fromkeys(("dose", "kl", "state_norm", "edit_norm"), score.VALUES["margin"])
    columns = describe_columns(axes, score.VALUES | numbers)
    costs = [
        len(prompt.ids) - span.start + forced
        for prompt, span, forced in zip(answers.prompts, spans, answers.forced, strict=True)
    ]
    edits = len(members) * sum(dose != 0 for dose in spec.doses)
    above = sum(1 - (layer + 1) / planning.model["blocks"] for layer in layers)
    return Table(
        axes=axes,
        columns=columns,
        design=planning.design.with_repeats("layer", "dose"),
        chunks=cut_chunks(answers.prompts, len(layers) * len(members) * len(spec.doses), costs),
        cost=distinct_prefixes(answers.prompts) + round(sum(costs) * edits * above),
        directions=[recipe.id for recipe, _ in recipes],
        job=answers.job
        | {
            "start": [span.start for span in spans],
            "stop": [span.stop for span in spans],
            "directions": {recipe.id: resolved for recipe, resolved in recipes},
        },
        **answers.fields,
    )


class Job(score.Job):
    def fit(self, engine: Engine) -> Arrays:
        return build_directions(engine, self.lock, self.table, self.root)

    def use(self, arrays: Arrays) -> None:
        self.layers, self.directions = self.table.levels("layer"), self.table.levels("direction")
        names = [vector_name(name, layer) for layer in self.layers for name in self.directions]
        self.vectors = torch.from_numpy(np.stack([arrays[name] for name in names]))

    def telling(self, rows: range) -> Sequence[int]:
        doses = self.spec.doses
        return [row for row in rows if doses[row % len(doses)]] or rows

    def size_of(self, column: str, values: Arrays) -> Any:
        return values["state_norm"] if column.endswith("_norm") else 1

    def questions(self, rows: Sequence[int]) -> list[Question]:
        return [
            question._replace(edits=(edit,)) if edit.amount else question
            for question, edit in zip(super().questions(rows), self._edits(rows), strict=True)
        ]

    def _edits(self, rows: Sequence[int]) -> list[Edit]:
        relative, job = self.spec.dose_unit == "percent_of_norm", self.table.job
        return [
            Edit(
                self.layers[layer],
                job["start"][prompt],
                job["stop"][prompt],
                layer * len(self.directions) + direction,
                self.spec.doses[dose] / (100 if relative else 1),
                relative,
            )
            for prompt, layer, direction, dose in self.places(rows)
        ]

    def values(self, engine: Engine, rows: Sequence[int]) -> Arrays:
        questions, states = self.questions(rows), []
        for question, edit in zip(questions, self._edits(rows), strict=True):
            reads = tuple((edit.layer, position) for position in range(edit.start, edit.stop))
            states += [Request(question.prompt, edits, reads) for edits in ((), question.edits)]
        answered = answer(engine, questions, self.vectors, states)
        before, after = (
            answered.states[[row for rows in answered.extra[side::2] for row in rows]].float()
            for side in (0, 1)
        )
        owners = np.repeat(np.arange(len(rows)), [len(read) for read in answered.extra[::2]])
        return score.answer_values(questions, answered) | {
            "kl": answered.kl,
            "state_norm": group_means(before.norm(dim=-1).cpu().numpy(), owners),
            "edit_norm": group_means((after - before).norm(dim=-1).cpu().numpy(), owners),
        }
