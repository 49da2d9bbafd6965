"""The log probabilities of each prompt's answers.

A prompt's answers have two *sides*, the positive and the negative. The probability of a side is
the sum over its answers. An edit stays at its prompt positions while later tokens are scored.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from lawful_prereg.engine.answers import Question, answer
from lawful_prereg.engine.runner import Engine
from lawful_prereg.errors import InvalidInput, show
from lawful_prereg.measure.job import Gaps, JobFields, Scale
from lawful_prereg.measure.language.parts import TablePart
from lawful_prereg.measure.language.plan import Read, Rows
from lawful_prereg.measure.language.reads import edit_size
from lawful_prereg.measure.planning import AnswerIds, Planning, Prompt
from lawful_prereg.spec.lock import TablePlan, TokenIds, pack, unpack
from lawful_prereg.spec.measurements import Answered, ColumnType
from lawful_prereg.stats.arrays import Floats, Ints
from lawful_prereg.store.records import Arrays

ANSWER_COLUMNS: dict[str, ColumnType] = {
    "logp_positive": "number",
    "logp_negative": "number",
    "margin": "number",
    "answer_mass": "number",
    "top_token": "integer",
    "top_is_answer": "boolean",
}
EDITED_ANSWER_COLUMNS: dict[str, ColumnType] = {
    **ANSWER_COLUMNS,
    "kl": "number",
    **edit_size.COLUMNS,
}
CLEAN = "clean_"
"""Before a column's name, it asks for that value on the unedited model."""
_NEED_NEGATIVE = {"logp_negative", "logit_negative", "score_negative", "margin"}


class AnswerFields(JobFields):
    """For each prompt's id, the tokens of its positive answers and those of its negative ones."""

    answers: dict[str, tuple[list[TokenIds], list[TokenIds]]]

    def questions(self, rows: Rows) -> list[Question]:
        """Each row's prompt, answers (the positive ones first) and edits."""
        tokens = {}
        for prompt in rows.tokens:
            positive, negative = self.answers[prompt]
            tokens[prompt] = tuple(map(unpack, positive + negative))
        return [
            Question(rows.tokens[prompt], tokens[prompt], edits)
            for prompt, edits in zip(rows.prompts, rows.edits, strict=True)
        ]

    def by_side(self, prompts: Sequence[str], logs: Floats) -> tuple[Floats, Floats]:
        """The log-sum-exp over each row's positive answers, and over its negative ones.

        `logs` is [rows, answers], in the order of `questions`, and `prompts` has each row's id.
        """
        positive_counts = np.array([len(self.answers[prompt][0]) for prompt in prompts])
        is_positive = np.arange(logs.shape[1]) < positive_counts[:, None]
        with np.errstate(invalid="ignore"):
            positive = np.logaddexp.reduce(np.where(is_positive, logs, -np.inf), axis=1)
            negative = np.logaddexp.reduce(np.where(is_positive, -np.inf, logs), axis=1)
        return positive, negative


@dataclass(frozen=True, kw_only=True)
class PlannedAnswers(TablePart):
    """The answers' part of a table."""

    ids: list[AnswerIds]
    """For each prompt, the tokens of its answers."""
    fed_tokens: list[int]
    """For each prompt, the answer tokens that are fed to the model: all but each answer's last."""


def plan_answers(
    spec: Answered, planning: Planning, prompts: list[Prompt], columns: Mapping[str, ColumnType]
) -> PlannedAnswers:
    """Tokenise each prompt's answers. Of the value `columns`, those that need a negative answer
    are left out if there is none."""
    given = [pair for prompt in prompts if (pair := prompt.item.answers or spec.answers)]
    if len(given) < len(prompts):
        lacking = next(prompt.item.id for prompt in prompts if not prompt.item.answers)
        raise InvalidInput(
            f"answers: give them here, or on every prompt ({show(lacking)} has none)"
        )
    one_sided = [p for p, pair in zip(prompts, given, strict=True) if pair.negative is None]
    if 0 < len(one_sided) < len(prompts):
        raise InvalidInput(
            "answers: give a negative answer on every prompt or on none "
            f"({show(one_sided[0].item.id)} has none)"
        )
    if one_sided:
        columns = {name: kind for name, kind in columns.items() if name not in _NEED_NEGATIVE}

    tokenised = planning.answer_ids(spec.id, prompts, given)
    ids = [[_disjoint(side) for side in sides] for sides in tokenised]
    packed = {
        prompt.item.id: (list(map(pack, positive)), list(map(pack, negative)))
        for prompt, (positive, negative) in zip(prompts, ids, strict=True)
    }
    written = [each for pair in given for side in pair.sides for each in side]
    texts = {each if isinstance(each, str) else planning.spell(each.ids) for each in written}
    return PlannedAnswers(
        values=columns,
        job=[AnswerFields(answers=packed)],
        answers=sorted(texts),
        ids=ids,
        fed_tokens=[sum(len(tokens) - 1 for side in sides for tokens in side) for sides in ids],
    )


def _disjoint(answers: list[list[int]]) -> list[list[int]]:
    """Drop repeats, and answers that begin with another, so that the probabilities can be added.

    The probability of "Paris" already holds that of "Paris, France".
    """
    if len(answers) < 2:
        return answers
    distinct = dict.fromkeys(map(tuple, answers))
    return [list(ids) for ids in distinct if not any(ids[:n] in distinct for n in range(len(ids)))]


class AnswerRead(Read):
    """Scores the answers. If the table has columns for them, the same pass gives the size of each
    row's edit, and the scores without it."""

    def __init__(self, table: TablePlan) -> None:
        self._fields = AnswerFields.of(table)
        self._columns = set(table.values)
        self._with_edit_size = "edit_norm" in self._columns
        self._with_clean = any(name.startswith(CLEAN) for name in self._columns)

    def values(self, engine: Engine, rows: Rows) -> Arrays:
        """Score each row's answers under its edits. Where planned, add the unedited scores and the
        edit's size, from the same batch."""
        questions = self._fields.questions(rows)
        baselines = [q._replace(edits=()) for q in questions] if self._with_clean else []
        state_requests = edit_size.requests(rows) if self._with_edit_size else []
        answered = answer(engine, questions + baselines, rows.source.vectors, state_requests)

        count = len(rows)
        top_tokens = answered.top[:count]
        values = self._side_scores(rows, answered.logp[:count])
        values["top_token"] = top_tokens
        values["top_is_answer"] = np.array(_begin_answers(top_tokens, questions))
        values["kl"] = answered.kl[:count]
        if self._with_clean:
            clean = self._side_scores(rows, answered.logp[count:])
            values |= {CLEAN + name: column for name, column in clean.items()}
        values = {name: column for name, column in values.items() if name in self._columns}
        if self._with_edit_size:
            values |= edit_size.values(answered.states, answered.extra)
        return values

    def _side_scores(self, rows: Rows, logp: Floats) -> Arrays:
        """The columns that follow from the answers' log probabilities, given as [rows, answers]."""
        positive, negative = self._fields.by_side(rows.prompts, logp)
        return {
            "logp_positive": positive,
            "logp_negative": negative,
            "margin": positive - negative,
            "answer_mass": np.exp(positive) + np.exp(negative),
        }

    def scale(self, column: str, found: Arrays) -> Scale:
        if column in edit_size.COLUMNS:
            return edit_size.scale(column, found)
        return np.maximum(found[column], 1e-30) if column == "answer_mass" else 1

    def gaps(self, rows: Rows, claimed: Arrays, found: Arrays) -> Gaps:
        return edit_size.gaps(rows, claimed, found) if self._with_edit_size else {}

    def discrete_gaps(self, engine: Engine, rows: Rows, claimed: Arrays, found: Arrays) -> Floats:
        """How far each claimed top token is below the true one. It is infinite where the claimed
        `top_is_answer` does not follow from the claimed token."""
        questions = self._fields.questions(rows)
        tokens = claimed["top_token"]
        gaps = shortfalls(engine, questions, tokens, found["top_token"], rows.source.vectors)
        consistent = claimed["top_is_answer"] == _begin_answers(tokens, questions)
        return np.where(consistent, gaps, np.inf)


def shortfalls(
    engine: Engine, questions: Sequence[Question], claimed: Ints, top: Ints, vectors: Tensor | None
) -> Floats:
    """How far, in nats, each `claimed` token is below the `top` one after its question's prompt.

    It is infinite for an id outside the vocabulary. `vectors` are those that the edits refer to.
    """
    in_vocabulary = (claimed >= 0) & (claimed < len(engine.model.head.weight))
    gaps = np.where(in_vocabulary, 0.0, np.inf)
    disputed = np.flatnonzero(in_vocabulary & (claimed != top)).tolist()
    if disputed:
        both_tokens = [
            questions[row]._replace(answers=((int(top[row]),), (int(claimed[row]),)))
            for row in disputed
        ]
        gaps[disputed] = np.ptp(answer(engine, both_tokens, vectors).logp, axis=1)
    return gaps


def _begin_answers(tokens: Ints, questions: Sequence[Question]) -> list[bool]:
    """Whether each token is the first of any answer to its question."""
    return [
        any(each[0] == token for each in question.answers)
        for token, question in zip(tokens.tolist(), questions, strict=True)
    ]
