"""`score`: two answers' log probabilities after each prompt. Key: prompt."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lawful_prereg.engine.answers import Answered, Question, answer
from lawful_prereg.engine.runner import Engine
from lawful_prereg.errors import InvalidInput, show
from lawful_prereg.measure.job import Arrays, BaseJob
from lawful_prereg.measure.planning import (
    Planning,
    Prompt,
    cut_chunks,
    describe_columns,
    distinct_prefixes,
    labelled_axis,
)
from lawful_prereg.spec import measurements
from lawful_prereg.spec.lock import Axis, Table, pack, unpack

VALUES: dict[str, measurements.ColumnType] = {
    "logp_positive": "number",
    "logp_negative": "number",
    "margin": "number",
    "answer_mass": "number",
    "top_token": "integer",
    "top_is_answer": "boolean",
}


class AnswerPlan:
    """The prompts of a measurement, and their answers as tokens."""

    def __init__(self, spec: measurements.Answered, planning: Planning) -> None:
        self.prompts: list[Prompt]
        self.prompts, use = planning.cohort(spec.cohort)
        answers = [pair for p in self.prompts if (pair := p.item.answers or spec.answers)]
        if len(answers) < len(self.prompts):
            lacking = next(p.item.id for p in self.prompts if not p.item.answers)
            raise InvalidInput(
                f"answers: give them here, or on every prompt ({show(lacking)} has none)"
            )
        ids = planning.answer_ids(self.prompts, answers)
        self.forced = [len(positive) + len(negative) - 2 for positive, negative in ids]
        """For each prompt, the answer tokens that must be fed to the model."""
        self.axis: Axis = labelled_axis("prompt", {p.item.id: p.item.labels for p in self.prompts})
        self.job = {"positive": [pack(a) for a, _ in ids], "negative": [pack(b) for _, b in ids]}
        self.fields: dict[str, Any] = {
            "provenance": "computed",
            "model": "model",
            "use": use,
            "answers": sorted(
                {text for pair in answers for text in (pair.positive, pair.negative)}
            ),
        }


def plan(spec: measurements.Score, planning: Planning) -> Table:
    answers = AnswerPlan(spec, planning)
    return Table(
        axes=[answers.axis],
        columns=describe_columns([answers.axis], VALUES),
        design=planning.design,
        chunks=cut_chunks(answers.prompts, 1, [1 + tokens for tokens in answers.forced]),
        cost=distinct_prefixes(answers.prompts) + sum(answers.forced),
        job=answers.job,
        **answers.fields,
    )


class Job(BaseJob):
    vectors: Tensor | None = None

    def questions(self, rows: Sequence[int]) -> list[Question]:
        prompts = [place[0] for place in self.places(rows)]
        sides = self.table.job["positive"], self.table.job["negative"]
        asked = {
            p: Question(self.tokens(p), tuple(unpack(s[p]) for s in sides)) for p in {*prompts}
        }
        return [asked[prompt] for prompt in prompts]

    def values(self, engine: Engine, rows: Sequence[int]) -> Arrays:
        questions = self.questions(rows)
        return answer_values(questions, answer(engine, questions))

    def discrete_gaps(
        self, engine: Engine, rows: Sequence[int], claimed: Arrays, found: Arrays
    ) -> NDArray[Any]:
        gaps = np.zeros(len(rows))
        for i, question in enumerate(self.questions(rows)):
            token, top = int(claimed["top_token"][i]), int(found["top_token"][i])
            begins = any(tokens[0] == token for tokens in question.answers)
            if claimed["top_is_answer"][i] != begins or not 0 <= token < len(
                engine.model.head.weight
            ):
                gaps[i] = np.inf
            elif token != top:
                rivals = question._replace(answers=((top,), (token,)))
                gaps[i] = np.ptp(answer(engine, [rivals], self.vectors).logp)
        return gaps


def answer_values(questions: Sequence[Question], answered: Answered) -> Arrays:
    positive, negative = answered.logp.T
    beginnings = np.array([[tokens[0] for tokens in question.answers] for question in questions])
    return {
        "logp_positive": positive,
        "logp_negative": negative,
        "margin": positive - negative,
        "answer_mass": np.exp(positive) + np.exp(negative),
        "top_token": answered.top,
        "top_is_answer": (beginnings == answered.top[:, None]).any(axis=1),
    }
