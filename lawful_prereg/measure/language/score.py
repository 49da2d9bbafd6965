"""`score`: the answers' log probabilities after each prompt. Key: prompt."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lawful_prereg.engine.answers import Answered, Question, answer
from lawful_prereg.engine.runner import Engine
from lawful_prereg.errors import InvalidInput, show
from lawful_prereg.measure.job import BaseJob
from lawful_prereg.measure.planning import (
    Planning,
    Prompt,
    computed_table,
    cut_chunks,
    distinct_prefixes,
    prompt_axis,
)
from lawful_prereg.spec import measurements
from lawful_prereg.spec.lock import Table, pack, unpack
from lawful_prereg.store.records import Arrays

VALUES: dict[str, measurements.ColumnType] = {
    "logp_positive": "number",
    "logp_negative": "number",
    "margin": "number",
    "answer_mass": "number",
    "top_token": "integer",
    "top_is_answer": "boolean",
}

_NEED_NEGATIVE = {"logp_negative", "logit_negative", "score_negative", "margin"}


class AnswerPlan:
    """Some prompts' answers, as tokens."""

    def __init__(
        self, spec: measurements.Answered, planning: Planning, prompts: list[Prompt]
    ) -> None:
        answers = [pair for p in prompts if (pair := p.item.answers or spec.answers)]
        if len(answers) < len(prompts):
            lacking = next(p.item.id for p in prompts if not p.item.answers)
            raise InvalidInput(
                f"answers: give them here, or on every prompt ({show(lacking)} has none)"
            )
        alone = [p for p, pair in zip(prompts, answers, strict=True) if pair.negative is None]
        if 0 < len(alone) < len(prompts):
            raise InvalidInput(
                "answers: give a negative answer on every prompt or on none "
                f"({show(alone[0].item.id)} has none)"
            )
        self.alone = bool(alone)
        """Whether there are positive answers only."""
        found = planning.answer_ids(spec.id, prompts, answers)
        self.ids = [[_disjoint(side) for side in pair] for pair in found]
        self.forced = [sum(len(t) - 1 for side in pair for t in side) for pair in self.ids]
        """For each prompt, the answer tokens that must be fed to the model."""
        given = (answer for pair in answers for side in pair.sides for answer in side)
        self.texts = sorted({a if isinstance(a, str) else planning.spell(a.ids) for a in given})
        self.job = {
            "answers": {
                prompt.item.id: [list(map(pack, side)) for side in pair]
                for prompt, pair in zip(prompts, self.ids, strict=True)
            }
        }

    def columns(
        self, values: dict[str, measurements.ColumnType]
    ) -> dict[str, measurements.ColumnType]:
        """Those of a measurement's value columns that these answers can give."""
        return {n: kind for n, kind in values.items() if not (self.alone and n in _NEED_NEGATIVE)}


def _disjoint(answers: list[list[int]]) -> list[list[int]]:
    """Answers whose probabilities add up to that of the set. The probability of "Paris" already
    holds that of "Paris, France", which must not be counted again."""
    if len(answers) < 2:
        return answers
    distinct = dict.fromkeys(map(tuple, answers))
    return [list(ids) for ids in distinct if not any(ids[:n] in distinct for n in range(len(ids)))]


def plan(spec: measurements.Score, planning: Planning) -> Table:
    prompts, use = planning.cohort(spec.cohort)
    answers = AnswerPlan(spec, planning, prompts)
    return computed_table(
        planning,
        [prompt_axis(prompts)],
        answers.columns(VALUES),
        use=use,
        chunks=cut_chunks(prompts, 1, [1 + tokens for tokens in answers.forced]),
        cost=distinct_prefixes(prompts) + sum(answers.forced),
        answers=answers.texts,
        job=answers.job,
    )


class ScoreJob(BaseJob):
    vectors: Tensor | None = None

    def sides(self, prompt: str) -> list[list[tuple[int, ...]]]:
        """The tokens of each positive answer, and of each negative one."""
        return [list(map(unpack, side)) for side in self.table.job["answers"][prompt]]

    def prompts_of(self, rows: Sequence[int]) -> list[str]:
        return [self.prompt_ids[place[0]] for place in self.places(rows)]

    def questions(self, rows: Sequence[int]) -> list[Question]:
        prompts = self.prompts_of(rows)
        asked = {p: Question(self.tokens(p), tuple(sum(self.sides(p), []))) for p in {*prompts}}
        return [asked[prompt] for prompt in prompts]

    def values(self, engine: Engine, rows: Sequence[int]) -> Arrays:
        questions = self.questions(rows)
        return self.answer_values(rows, questions, answer(engine, questions))

    def by_side(self, rows: Sequence[int], scores: NDArray[Any]) -> list[NDArray[Any]]:
        """The log of the sum over each side's answers, from [rows, answers] logs."""
        counts = [len(self.table.job["answers"][prompt][0]) for prompt in self.prompts_of(rows)]
        positive = np.arange(scores.shape[1]) < np.array(counts)[:, None]
        with np.errstate(invalid="ignore"):
            sides = (np.where(side, scores, -np.inf) for side in (positive, ~positive))
            return [np.logaddexp.reduce(side, axis=1) for side in sides]

    def answer_values(
        self, rows: Sequence[int], questions: Sequence[Question], answered: Answered
    ) -> Arrays:
        positive, negative = self.by_side(rows, answered.logp)
        tops = zip(questions, answered.top.tolist(), strict=True)
        values = {
            "logp_positive": positive,
            "logp_negative": negative,
            "margin": positive - negative,
            "answer_mass": np.exp(positive) + np.exp(negative),
            "top_token": answered.top,
            "top_is_answer": np.array([_begins(question, top) for question, top in tops]),
        }
        return self.planned(values)

    def planned(self, values: Arrays) -> Arrays:
        """Those of the values that the table has columns for."""
        return {name: column for name, column in values.items() if name in self.table.columns}

    def size_of(self, column: str, values: Arrays) -> Any:
        return np.maximum(values[column], 1e-30) if column == "answer_mass" else 1

    def discrete_gaps(
        self, engine: Engine, rows: Sequence[int], claimed: Arrays, found: Arrays
    ) -> NDArray[Any]:
        questions, tokens = self.questions(rows), claimed["top_token"]
        gaps = shortfalls(engine, questions, tokens, found["top_token"], self.vectors)
        begins = list(map(_begins, questions, tokens.tolist()))
        return np.where(claimed["top_is_answer"] == begins, gaps, np.inf)


def shortfalls(
    engine: Engine,
    questions: Sequence[Question],
    tokens: NDArray[Any],
    tops: NDArray[Any],
    vectors: Tensor | None,
) -> NDArray[Any]:
    """How far each token that is claimed to be the likeliest falls below the one that is."""
    known = (tokens >= 0) & (tokens < len(engine.model.head.weight))
    gaps = np.where(known, 0.0, np.inf)
    if unlike := np.flatnonzero(known & (tokens != tops)).tolist():
        rivals = [
            questions[i]._replace(answers=((int(tops[i]),), (int(tokens[i]),))) for i in unlike
        ]
        gaps[unlike] = np.ptp(answer(engine, rivals, vectors).logp, axis=1)
    return gaps


def _begins(question: Question, token: int) -> bool:
    return any(tokens[0] == token for tokens in question.answers)
