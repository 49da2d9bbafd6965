"""`generate`: greedy continuations. Keys: prompt, edit (and its layer, direction and dose)."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from lawful_prereg.engine.answers import forced
from lawful_prereg.engine.generation import Start, generate
from lawful_prereg.engine.runner import Engine
from lawful_prereg.engine.softmax import summarise
from lawful_prereg.errors import InvalidInput, show
from lawful_prereg.measure.directions import build_directions
from lawful_prereg.measure.job import BaseJob, Gaps
from lawful_prereg.measure.language.steering import Edits, SteeringPlan
from lawful_prereg.measure.planning import (
    Planning,
    computed_table,
    cut_chunks,
    distinct_prefixes,
    prompt_axis,
)
from lawful_prereg.spec.lock import Axis, Table, pack, unpack
from lawful_prereg.spec.measurements import ColumnType, Generate
from lawful_prereg.store.records import Arrays

VALUES: dict[str, ColumnType] = {
    "text": "string",
    "tokens": "string",
    "length": "integer",
    "ended": "boolean",
}
_CACHED_PER_TOKEN = 16
"""A chunk may hold the keys and values of so many tokens for each that it computes."""


class _Draft(Protocol):
    defaults: int


class _DraftPlanning(Planning, Protocol):
    draft: _Draft


def plan(spec: Generate, planning: _DraftPlanning) -> Table:
    prompts, use = planning.cohort(spec.cohort)
    longest, context = max(prompts, key=lambda p: len(p.ids)), planning.model["context"]
    if context and len(longest.ids) + spec.max_tokens - 1 > context:
        raise InvalidInput(
            f"max_tokens: with the prompt {show(longest.item.id)} it passes the model's {context:,}"
        )
    steering = spec.steer and SteeringPlan(spec.steer, planning, prompts)
    edits = _edit_axis(steering.axes) if steering else Axis(keys={"edit": ["none"]})
    starts = [span.start for span in steering.spans] if steering else [len(p.ids) for p in prompts]
    own = [len(prompt.ids) - start for prompt, start in zip(prompts, starts, strict=True)]
    cached = [(len(prompt.ids) + spec.max_tokens) // _CACHED_PER_TOKEN for prompt in prompts]
    ends = planning.model["ends" if planning.draft.defaults > 1 else "first_named_ends"]
    return computed_table(
        planning,
        [prompt_axis(prompts), edits],
        VALUES,
        use=use,
        chunks=cut_chunks(prompts, len(edits), [max(*c, 1) for c in zip(own, cached, strict=True)]),
        cost=distinct_prefixes(prompts) + len(edits) * (sum(own) + len(prompts) * spec.max_tokens),
        job={"ends": ends} | (steering.job if steering else {}),
        **(steering.fields if steering else {}),
    )


def _edit_axis(axes: list[Axis]) -> Axis:
    cells = list(itertools.product(*(range(len(axis)) for axis in axes)))

    def spread(part: str) -> dict[str, list[Any]]:
        columns = ((n, c) for n, axis in enumerate(axes) for c in getattr(axis, part).items())
        return {name: [values[cell[n]] for cell in cells] for n, (name, values) in columns}

    keys = spread("keys")
    names = [f"{d}@{layer}*{dose:g}" for layer, d, dose in zip(*keys.values(), strict=True)]
    return Axis(keys={"edit": names} | keys, labels=spread("labels"))


class GenerateJob(BaseJob):
    edits: Edits | None = None

    def fit(self, engine: Engine) -> Arrays:
        steer = self.spec.steer
        return build_directions(engine, self.lock, self.table, steer, self.lenses) if steer else {}

    def use(self, arrays: Arrays) -> None:
        self.edits = self.spec.steer and Edits(self.spec.steer, self.table, arrays)
        self.vectors = self.edits.vectors if self.edits else torch.zeros(0, self.model.width)

    def _starts(self, rows: Sequence[int]) -> list[Start]:
        starts: list[Start] = []
        for prompt, edit in self.places(rows):
            made = []
            if self.edits:
                rest, dose = divmod(edit, len(self.edits.spec.doses))
                more = self.spec.max_tokens * (self.edits.spec.position == "all")
                edits = self.edits.at(prompt, *divmod(rest, len(self.edits.directions)), dose)
                made = [e._replace(stop=e.stop + more) for e in edits if e.amount]
            starts.append((self.tokens(self.prompt_ids[prompt]), tuple(made)))
        return starts

    def values(self, engine: Engine, rows: Sequence[int]) -> Arrays:
        ends = set(self.table.job["ends"])
        made = generate(engine, self._starts(rows), self.vectors, self.spec.max_tokens, ends)
        return self._described(engine, made)

    def _described(self, engine: Engine, made: Sequence[tuple[int, ...]]) -> Arrays:
        ended = [tokens[-1] in self.table.job["ends"] for tokens in made]
        said = [list(tokens[: len(tokens) - end]) for tokens, end in zip(made, ended, strict=True)]
        return {
            "text": np.array(engine.model.vocabulary.spell(said), dtype=object),
            "tokens": np.array([pack(list(tokens)) for tokens in made], dtype=object),
            "length": np.array(list(map(len, said))),
            "ended": np.array(ended),
        }

    def recomputed(self, engine: Engine, rows: Sequence[int], claimed: Arrays) -> Arrays:
        """A near tie could send two runs down different texts, so each claimed token is checked
        against the likeliest after the claimed tokens before it, in one pass."""
        logp = np.zeros((len(rows), self.spec.max_tokens))
        shortfall = np.full(len(rows), np.inf)
        if made := self._claimed_tokens(engine, claimed):
            starts = self._starts([rows[at] for at in made])
            pairs = zip(starts, made.values(), strict=True)
            asked = [forced(engine, prompt, said[:-1], edits) for (prompt, edits), said in pairs]
            reading = engine.read(asked, self.vectors)
            wanted = list(itertools.chain.from_iterable(reading.rows))
            targets = list(enumerate(itertools.chain.from_iterable(made.values())))
            summary = summarise(reading.logits(wanted), targets, list(range(len(wanted))))
            first = 0
            for at, tokens in made.items():
                own = slice(first, first := first + len(tokens))
                logp[at, : len(tokens)] = summary.logp[own]
                shortfall[at] = (summary.top_logp[own] - summary.logp[own]).max()
        return {"logp": logp, "shortfall": shortfall}

    def gaps(self, rows: Sequence[int], claimed: Arrays, found: Arrays) -> Gaps:
        """Stored rows hold no number, but two recomputations do, and these give the noise."""
        if "logp" not in claimed:
            return {}
        return {"logp": np.abs(claimed["logp"] - found["logp"]).max(axis=1)}

    def discrete_gaps(
        self, engine: Engine, rows: Sequence[int], claimed: Arrays, found: Arrays
    ) -> NDArray[Any]:
        return found["shortfall"]

    def _claimed_tokens(self, engine: Engine, claimed: Arrays) -> dict[int, tuple[int, ...]]:
        """By place, the tokens of each row that could be a continuation and fits its text."""
        made = {}
        for at, ids in enumerate(claimed["tokens"]):
            with suppress(ValueError):
                if self._possible(tokens := unpack(ids), engine):
                    described = self._described(engine, [tokens])
                    if all(claimed[name][at] == cells[0] for name, cells in described.items()):
                        made[at] = tokens
        return made

    def _possible(self, tokens: tuple[int, ...], engine: Engine) -> bool:
        ends, most = self.table.job["ends"], self.spec.max_tokens
        return (
            0 < len(tokens) <= most
            and all(0 <= token < len(engine.model.head.weight) for token in tokens)
            and not any(token in ends for token in tokens[:-1])
            and (len(tokens) == most or tokens[-1] in ends)
        )
