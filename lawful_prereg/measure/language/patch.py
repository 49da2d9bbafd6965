"""`patch`: the answers after a state is replaced by a donor prompt's.

Keys: prompt, rule, donor, position, layer, site and, for heads, head.
"""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lawful_prereg.engine.answers import Question
from lawful_prereg.engine.request import Donor, Edit
from lawful_prereg.engine.runner import Engine
from lawful_prereg.errors import InvalidInput, Problems, hint, show
from lawful_prereg.measure import planning as shapes
from lawful_prereg.measure.language import score, steer
from lawful_prereg.measure.language.donors import choose_donors
from lawful_prereg.measure.language.spots import (
    Spot,
    find_spots,
    point_at,
    site_axis,
    span_job,
    spot_axis,
)
from lawful_prereg.measure.planning import Planning, Prompt
from lawful_prereg.spec.base import repeated
from lawful_prereg.spec.lock import Axis, Table
from lawful_prereg.spec.measurements import Patch
from lawful_prereg.store.records import Arrays


class _Pair(NamedTuple):
    spot: Spot
    rule: str
    sources: list[Spot]
    """The donor's spot, and then that of the donor whose patch sets the norm."""


def plan(spec: Patch, planning: Planning) -> Table:
    problems, (prompts, use) = Problems(), planning.cohort(spec.cohort)
    with problems.at():
        answers = score.AnswerPlan(spec, planning, prompts)
    with problems.at():
        inner = [planning.layer_axis(spec.layers), site_axis(spec, planning)]
    with problems.at():
        pairs = _pairs(spec, planning, prompts)
    problems.raise_any()
    spots = [pair.spot for pair in pairs]
    donors = shapes.prompt_axis([pair.sources[0].prompt for pair in pairs], "donor")
    own = spot_axis(planning, spots, rule=[pair.rule for pair in pairs], **donors.keys)
    axes = [Axis(keys=own.keys, labels=own.labels | donors.labels), *inner]
    clean = "clean_logp_positive" if answers.alone else "clean_margin"
    values = answers.columns(score.VALUES) | steer.VALUES | {clean: score.VALUES["margin"]}
    table = shapes.computed_table(planning, axes, values, use=use, answers=answers.texts)
    forced = dict(zip((prompt.item.id for prompt in prompts), answers.forced, strict=True))
    costs = [len(s.prompt.ids) - s.span.start + forced[s.prompt.item.id] for s in spots]
    above = sum(1 - (n + 0.5) / planning.model["blocks"] for n in inner[0].keys["layer"])
    job = answers.job | span_job(spots)
    job["sources"] = [[[s.prompt.item.id, s.span.start] for s in pair.sources] for pair in pairs]  # type: ignore[misc]
    return table.model_copy(
        update={
            "chunks": _cut(pairs, costs, len(inner[0]) * len(inner[1])),
            "cost": shapes.distinct_prefixes(prompts) + round(sum(costs) * above * len(inner[1])),
            "job": job,
        }
    )


def _pairs(spec: Patch, planning: Planning, prompts: list[Prompt]) -> list[_Pair]:
    if twice := repeated(rule.id for rule in spec.donors):
        raise InvalidInput(f"donors: more than one rule is named {twice[0]}")
    if "mean" in (spec.position if isinstance(spec.position, list) else [spec.position]):
        raise InvalidInput('position: a mean cannot be patched; use "all" or "each"')
    problems, chosen = Problems(), {}
    single = [rule.id for rule in spec.donors if rule.take == "one"]
    for rule in spec.donors:
        with problems.at(f"donors {rule.id}"):
            if rule.norm_of and rule.norm_of not in single:
                raise InvalidInput(
                    f"norm_of needs a rule with one donor; {hint(rule.norm_of, single)}"
                )
            pool = planning.cohort(rule.cohort)[0] if rule.cohort else prompts
            chosen[rule.id] = choose_donors(rule, prompts, pool)
    problems.raise_any()
    involved = {p.item.id: p for each in ([prompts], *chosen.values()) for ps in each for p in ps}
    found = find_spots(planning, list(involved.values()), spec.position, apart=("each",))
    spots = {
        name: {spot.name: spot for spot in own} for name, own in zip(involved, found, strict=True)
    }

    def aligned(spot: Spot, donor: Prompt) -> Spot:
        own, theirs = spots[spot.prompt.item.id], spots[donor.item.id]
        if own.keys() != theirs.keys() or len(theirs[spot.name].span) != len(spot.span):
            raise InvalidInput(
                f"position: {show(spot.prompt.item.id)} has {len(spot.prompt.ids)} tokens and its "
                f"donor {show(donor.item.id)} has {len(donor.ids)}; every position needs a partner"
            )
        return theirs[spot.name]

    return [
        _Pair(spot, rule.id, [aligned(spot, source) for source in (donor, *reference)])
        for number, prompt in enumerate(prompts)
        for rule in spec.donors
        for reference in [chosen[rule.norm_of][number] if rule.norm_of else []]
        for donor in chosen[rule.id][number]
        for spot in spots[prompt.item.id].values()
    ]


def _cut(pairs: list[_Pair], costs: list[int], rows_each: int) -> list[int]:
    """As `cut_chunks`, but a chunk reads its donors too, and so is given twice the room."""
    ends: list[int] = []
    held: list[tuple[int, ...]] = []
    used = row = 0

    def hold(prompts: list[tuple[int, ...]]) -> int:
        """The tokens that these add to the chunk's tree."""
        added = 0
        for ids in prompts:
            at = bisect.bisect_left(held, ids)
            if held[at : at + 1] != [ids]:
                near = held[max(at - 1, 0) : at + 1]
                added += len(ids) - max((shapes.common(ids, other) for other in near), default=0)
                held.insert(at, ids)
        return added

    for pair, cost in zip(pairs, costs, strict=True):
        prompts = [spot.prompt.ids for spot in (pair.spot, *pair.sources)]
        budget, left = 2 * shapes.budget(sum(map(len, prompts)), cost), rows_each
        used += hold(prompts)
        while left:
            if (fit := min(left, (budget - used) // cost)) < 1:
                ends.append(row)
                held.clear()
                used = hold(prompts)
            else:
                used, row, left = used + fit * cost, row + fit, left - fit
    return [*ends, row]


class PatchJob(steer.EditingJob):
    def _edits(self, rows: Sequence[int]) -> list[Edit]:
        job, places = self.table.job, self.places(rows)
        donors = {
            pair: [Donor(self.tokens(p), at - job["start"][pair]) for p, at in job["sources"][pair]]
            for pair in {place[0] for place in places}
        }
        return [
            Edit(
                point_at(self.table, layer, site),
                job["start"][pair],
                job["stop"][pair],
                "replace",
                donors[pair][0],
                reference=donors[pair][1] if len(donors[pair]) > 1 else None,
            )
            for pair, layer, site in places
        ]

    def questions(self, rows: Sequence[int]) -> list[Question]:
        pairs = zip(super().questions(rows), self._edits(rows), strict=True)
        return [question._replace(edits=(edit,)) for question, edit in pairs]

    def _changes_nothing(self, rows: Sequence[int]) -> NDArray[np.bool_]:
        """Whether each row has a donor with its own tokens, up to the end of the patch."""
        job = self.table.job

        def has_twin(pair: int) -> bool:
            start, stop = job["start"][pair], job["stop"][pair]
            theirs = [self.tokens(p)[: first + stop - start] for p, first in job["sources"][pair]]
            return self.tokens(self.prompt_ids[pair])[:stop] in theirs

        each = self.table.rows // len(self.prompt_ids)
        pairs, pair_of = np.unique(np.asarray(rows) // each, return_inverse=True)
        return np.array([has_twin(pair) for pair in pairs.tolist()])[pair_of]

    def telling(self, rows: range) -> Sequence[int]:
        return np.asarray(rows)[~self._changes_nothing(rows)].tolist() or rows

    def stray_rounding(self, rows: Sequence[int]) -> tuple[Any, Any]:
        """A donor's state is computed apart from the prompt's. Where the two are equal but for
        rounding, as at a shared prefix, the norm says nothing and is given more room."""
        times = np.where(self._changes_nothing(rows), 4, 1)
        return times, times

    def values(self, engine: Engine, rows: Sequence[int]) -> Arrays:
        patched, clean = steer.edited_values(self, engine, rows, self._edits(rows), clean=True)
        return patched | self.planned({f"clean_{name}": column for name, column in clean.items()})
