"""Teacher-forced log probabilities of whole answers, under edits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lawful_prereg.engine.request import Edit, Point, Request, Tokens
from lawful_prereg.engine.runner import Engine
from lawful_prereg.engine.softmax import summarise


class Question(NamedTuple):
    prompt: Tokens
    answers: tuple[Tokens, ...]
    edits: tuple[Edit, ...] = ()


@dataclass(frozen=True)
class Answered:
    logp: NDArray[np.float64]
    """[questions, answers], with −∞ beyond a question's last answer."""
    top: NDArray[np.int64]
    kl: NDArray[np.float64]
    """KL(unedited || edited) of the first token."""
    states: Tensor
    extra: list[list[int]]
    """The rows of `states` that each extra request read."""


def forced(engine: Engine, prompt: Tokens, given: Tokens, edits: tuple[Edit, ...]) -> Request:
    """Reads the state that predicts the token after the prompt, and after each given token."""
    last, positions = Point(engine.model.last), range(len(prompt) - 1, len(prompt) + len(given))
    return Request(prompt + given if given else prompt, edits, tuple((last, p) for p in positions))


def answer(
    engine: Engine,
    questions: Sequence[Question],
    vectors: Tensor | None = None,
    extra: Sequence[Request] = (),
) -> Answered:
    """Score every answer. `extra` requests ride along in the same pass."""
    requests = list(extra)
    for prompt, answers, edits in questions:
        requests.append(forced(engine, prompt, (), ()))
        requests += [forced(engine, prompt, tokens[:-1], edits) for tokens in answers]
    reading = engine.read(requests, vectors)

    found, most = iter(reading.rows[len(extra) :]), max(len(q.answers) for q in questions)
    slots: dict[int, int] = {}
    references: dict[int, int] = {}
    targets: list[tuple[int, int]] = []
    owners, firsts = [], []
    for number, question in enumerate(questions):
        (clean,) = (slots.setdefault(row, len(slots)) for row in next(found))
        for side, tokens in enumerate(question.answers):
            rows = [slots.setdefault(row, len(slots)) for row in next(found)]
            targets += zip(rows, tokens, strict=True)
            owners += [number * most + side] * len(tokens)
        firsts.append(rows[0])
        references[rows[0]] = clean if question.edits else rows[0]
    summary = summarise(
        reading.logits(list(slots)), targets, [references.get(s, s) for s in range(len(slots))]
    )
    sums, counts = (np.bincount(owners, w, len(questions) * most) for w in (summary.logp, None))
    return Answered(
        np.where(counts > 0, sums, -np.inf).reshape(len(questions), most),
        summary.top[firsts],
        summary.kl[firsts],
        reading.states,
        reading.rows[: len(extra)],
    )
