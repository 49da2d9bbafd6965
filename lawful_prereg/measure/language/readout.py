"""`readout`: states decoded directly or through a lens. Keys: prompt, position, layer, lens, and

- for `terms`, the term: its best rank and logit over its spellings;
- for `top`, the rank: the token at that place;
- for `answers`, nothing more: each answer's first-token logit, plus the log probability of its
  other tokens under the model itself.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lawful_prereg.engine.answers import Question, answer, forced
from lawful_prereg.engine.request import Point
from lawful_prereg.engine.runner import Engine
from lawful_prereg.engine.softmax import summarise
from lawful_prereg.engine.vocabulary import ranks_of, top_tokens
from lawful_prereg.measure.language import score
from lawful_prereg.measure.language.capture import seen_through
from lawful_prereg.measure.language.readout_plan import plan as plan
from lawful_prereg.store.records import Arrays

_LOGITS_AT_ONCE = 7 << 20


class ReadoutJob(score.ScoreJob):
    def size_of(self, column: str, values: Arrays) -> Any:
        return np.maximum(np.abs(values.get("logit", values.get("logit_positive", 0))) / 10, 1)

    def values(self, engine: Engine, rows: Sequence[int]) -> Arrays:
        if self.spec.read == "answers":
            return self._answers(engine, rows)
        states, state_of, values = self._states(engine, rows)
        read = self._terms if self.spec.read == "terms" else self._top
        values |= read(engine, rows, states, state_of)
        following = values["continuation_token"].tolist()
        if self.spec.read == "terms":
            tracked = self.table.job["tracked"]
            pairs = zip(self.prompts_of(rows), following, strict=True)
            values["leaked"] = np.array([token in tracked[prompt] for prompt, token in pairs])
        else:
            values["text"] = _spelt(engine, values["token"])
        return values | {"continuation": _spelt(engine, values["continuation_token"])}

    def _states(self, engine: Engine, rows: Sequence[int]) -> tuple[Tensor, NDArray[Any], Arrays]:
        """The distinct states, which of them each row reads, and the greedy continuation."""
        job, layers, lenses = self.table.job, self.table.levels("layer"), self.table.levels("lens")
        first: dict[tuple[Any, ...], int] = {}
        numbers: dict[tuple[int, Point, str], int] = {}
        state_of = []
        for at, layer, lens, *_ in self.places(rows):  # A prompt's terms read one state.
            at = first.setdefault((self.prompt_ids[at], job["start"][at], job["stop"][at]), at)
            state_of.append(
                numbers.setdefault((at, Point(layers[layer]), lenses[lens]), len(numbers))
            )
        prompts = self.prompts_of(rows)
        asked = (
            {}
            if self.spec.read == "answers"
            else {p: i for i, p in enumerate(dict.fromkeys(prompts))}
        )
        extra = [forced(engine, self.tokens(prompt), (), ()) for prompt in asked]
        states, reading = seen_through(self, engine, list(numbers), extra)
        if not asked:
            return states, np.array(state_of), {}
        last = [reading.rows[number][0] for number in asked.values()]
        summary = summarise(reading.logits(last), [], list(asked.values()))
        owners = [asked[prompt] for prompt in prompts]
        following = {"continuation_token": summary.top, "continuation_logp": summary.top_logp}
        return states, np.array(state_of), {name: v[owners] for name, v in following.items()}

    def _terms(
        self, engine: Engine, rows: Sequence[int], states: Tensor, state_of: NDArray[Any]
    ) -> Arrays:
        terms = self.table.axes[0].keys["term"]
        spellings = [self.model.terms[terms[place[0]]] for place in self.places(rows)]
        most = max(map(len, spellings))
        ids = torch.tensor(
            [sorted(s) + s[:1] * (most - len(s)) for s in spellings], device=states.device
        )
        found = {
            name: np.zeros(len(rows), dtype)
            for name, dtype in (("rank", int), ("token", int), ("logit", float))
        }
        for logits, here, local in _tiles(engine, states, state_of):
            best, which = logits[local[:, None], ids[here]].max(dim=1)
            slot = torch.as_tensor(np.arange(len(local)) - np.searchsorted(local, local))
            wanted = logits[:, :1].repeat(1, int(slot.max()) + 1)
            wanted[local, slot] = best
            found["rank"][here] = ranks_of(logits, wanted)[local, slot].cpu().numpy()
            found["token"][here] = ids[here].gather(1, which[:, None])[:, 0].cpu().numpy()
            found["logit"][here] = best.cpu().numpy()
        return found

    def _top(
        self, engine: Engine, rows: Sequence[int], states: Tensor, state_of: NDArray[Any]
    ) -> Arrays:
        places = np.array(rows) % self.spec.top
        parts: dict[str, list[Any]] = {"token": [], "logit": [], "vocabulary_rank": []}
        for logits, _, _ in _tiles(engine, states, state_of):
            tokens = top_tokens(logits, self.spec.top, self._allowed(engine))
            values = logits.gather(1, tokens)
            for name, part in zip(parts, (tokens, values, ranks_of(logits, values)), strict=True):
                parts[name].append(part.cpu().numpy())
        return {name: np.concatenate(part)[state_of, places] for name, part in parts.items()}

    def _allowed(self, engine: Engine) -> Tensor | None:
        return engine.model.vocabulary.word_like if self.spec.word_like else None

    def _answers(self, engine: Engine, rows: Sequence[int]) -> Arrays:
        (states, state_of, _), questions = self._states(engine, rows), self.questions(rows)
        firsts = sorted({tokens[0] for question in questions for tokens in question.answers})
        logits = engine.model.decode(states, firsts).cpu().numpy()[state_of]
        rests = _later_tokens(engine, list(dict.fromkeys(questions)))
        first, rest = np.full((2, len(rows), max(len(q.answers) for q in questions)), -np.inf)
        for row, question in enumerate(questions):
            count = len(question.answers)
            first[row, :count] = logits[
                row, np.searchsorted(firsts, [t[0] for t in question.answers])
            ]
            rest[row, :count] = rests[question]
        starts, wholes = self.by_side(rows, first), self.by_side(rows, first + rest)
        values = {
            "logit_positive": starts[0],
            "logit_negative": starts[1],
            "score_positive": wholes[0],
            "score_negative": wholes[1],
            "margin": wholes[0] - wholes[1],
        }
        return self.planned(values)

    def discrete_gaps(
        self, engine: Engine, rows: Sequence[int], claimed: Arrays, found: Arrays
    ) -> NDArray[Any]:
        """The least change in the logits that would give each row its claimed ranks and tokens."""
        gaps, unlike = np.zeros(len(rows)), np.zeros(len(rows), dtype=bool)
        for name in (name for name in found if self.table.columns[name].type != "number"):
            unlike |= claimed[name] != found[name]
        for i in np.flatnonzero(unlike).tolist():
            if not self._possible(engine, rows[i], {n: cells[i] for n, cells in claimed.items()}):
                gaps[i], unlike[i] = np.inf, False
        if unlike.any():
            chosen = np.asarray(rows)[unlike].tolist()
            claimed, found = ({n: v[unlike] for n, v in each.items()} for each in (claimed, found))
            questions = [Question(self.tokens(prompt), ()) for prompt in self.prompts_of(chosen)]
            following = claimed["continuation_token"], found["continuation_token"]
            gaps[unlike] = np.maximum(
                self._rank_gaps(engine, chosen, claimed, found),
                score.shortfalls(engine, questions, *following, None),
            )
        return gaps

    @property
    def _rank_column(self) -> str:
        return "rank" if self.spec.read == "terms" else "vocabulary_rank"

    def _possible(self, engine: Engine, row: int, cell: dict[str, Any]) -> bool:
        """Whether a row's tokens, texts and rank could go together under any logits."""
        token, following = int(cell["token"]), int(cell["continuation_token"])
        indices = token, following, int(cell[self._rank_column]) - 1
        if min(indices) < 0 or max(indices) >= len(engine.model.head.weight):
            return False
        text, said = engine.model.vocabulary.spell([[token], [following]])
        if self.spec.read == "terms":
            (prompt,) = self.prompts_of([row])
            term = self.table.axes[0].keys["term"][self.places([row])[0][0]]
            leaked = following in self.table.job["tracked"][prompt]
            fits = token in self.model.terms[term] and cell["leaked"] == leaked
        else:
            allowed = self._allowed(engine)
            fits = cell["text"] == text and (allowed is None or bool(allowed[token]))
        return bool(fits and cell["continuation"] == said)

    def _rank_gaps(
        self, engine: Engine, rows: Sequence[int], claimed: Arrays, found: Arrays
    ) -> NDArray[Any]:
        """How far the logits of the claimed token, and at the claimed rank, are from that found."""
        states, state_of, _ = self._states(engine, rows)
        tokens, ranks = claimed["token"], claimed[self._rank_column]
        rivals = np.zeros((2, len(rows)))
        for tile, here, local in _tiles(engine, states, state_of):
            logits = tile.cpu().numpy()
            rivals[0, here] = logits[local, tokens[here]]
            rivals[1, here] = np.sort(logits, axis=1)[local, -ranks[here]]
        gaps: NDArray[Any] = np.abs(rivals - found["logit"]).max(axis=0)
        gaps /= self.size_of("logit", found)
        return gaps


def _tiles(
    engine: Engine, states: Tensor, state_of: NDArray[Any]
) -> Iterator[tuple[Tensor, NDArray[Any], NDArray[Any]]]:
    """All logits of a few states at a time, the rows that read them, and each one's place there."""
    size, order = (
        max(_LOGITS_AT_ONCE // len(engine.model.head.weight), 128),
        state_of.argsort(kind="stable"),
    )
    for first in range(0, len(states), size):
        here = order[slice(*np.searchsorted(state_of[order], [first, first + size]))]
        yield engine.model.logits(states[first : first + size]), here, state_of[here] - first


def _spelt(engine: Engine, tokens: NDArray[Any]) -> NDArray[Any]:
    distinct, places = np.unique(tokens, return_inverse=True)
    return np.array(engine.model.vocabulary.spell(distinct[:, None].tolist()), dtype=object)[places]


def _later_tokens(engine: Engine, questions: list[Question]) -> dict[Question, NDArray[Any]]:
    """Each answer's log probability given its own first token."""
    rests = {question: np.zeros(len(question.answers)) for question in questions}
    if longer := [q for q in questions if any(len(tokens) > 1 for tokens in q.answers)]:
        asked = [q._replace(answers=q.answers + tuple(t[:1] for t in q.answers)) for q in longer]
        for question, logp in zip(longer, answer(engine, asked).logp, strict=True):
            count = len(question.answers)
            rests[question] = logp[:count] - logp[count : 2 * count]
    return rests
