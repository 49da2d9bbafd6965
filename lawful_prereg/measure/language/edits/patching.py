"""Patching: states are replaced by those of another prompt, which is called the donor.

Keys: rule, donor, position, layer, site and, for heads, head.
"""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lawful_prereg.engine.request import Donor, Edit, Tokens
from lawful_prereg.errors import InvalidInput, Problems, hint, show
from lawful_prereg.measure.job import BaseJob, JobFields, Scale
from lawful_prereg.measure.language.edits.donors import choose_donors
from lawful_prereg.measure.language.parts import TablePart
from lawful_prereg.measure.language.plan import Edits, EditSource, Flags, Rows
from lawful_prereg.measure.language.spans import (
    SpanFields,
    TokenSpan,
    find_spans,
    site_axis,
    span_axis,
)
from lawful_prereg.measure.planning import (
    Planning,
    Prompt,
    chunk_budget,
    common_prefix_length,
    prompt_axis,
)
from lawful_prereg.spec.base import repeated
from lawful_prereg.spec.lock import Axis, unpack
from lawful_prereg.spec.measurements import Patch


class Pair(NamedTuple):
    """A span that is patched, and where its states come from: one entry of the first axis."""

    target: TokenSpan
    rule: str
    """The id of the rule that chose the donor."""
    sources: list[TokenSpan]
    """The donor's span. With `norm_of`, then that of the donor whose patch sets the norm."""


class DonorFields(JobFields):
    """For each pair, the prompt id and first position of each of its `Pair.sources`."""

    sources: list[list[tuple[str, int]]]


@dataclass(frozen=True, kw_only=True)
class PlannedPatching(TablePart):
    """Patching's part of a table. Its three axes hold the pairs, the layers and the sites."""

    pairs: list[Pair]


def plan_patching(spec: Patch, planning: Planning, prompts: list[Prompt]) -> PlannedPatching:
    """Resolve the layers and the sites, and pair each patched span with those of its donors."""
    problems = Problems()
    with problems.at():
        layers = planning.layer_axis(spec.layers)
        sites = site_axis(spec, planning)
    with problems.at():
        pairs = _find_pairs(spec, planning, prompts)
    problems.raise_any()

    targets = [pair.target for pair in pairs]
    donors = prompt_axis([pair.sources[0].prompt for pair in pairs], "donor")
    own = span_axis(planning, targets, rule=[pair.rule for pair in pairs], **donors.keys)
    sources = [[(s.prompt.item.id, s.positions.start) for s in pair.sources] for pair in pairs]
    return PlannedPatching(
        axes=[Axis(keys=own.keys, labels=own.labels | donors.labels), layers, sites],
        job=[SpanFields.from_ranges([t.positions for t in targets]), DonorFields(sources=sources)],
        pairs=pairs,
    )


def _find_pairs(spec: Patch, planning: Planning, prompts: list[Prompt]) -> list[Pair]:
    """A pair for each prompt, rule, donor and patched span, in that order."""
    if twice := repeated(rule.id for rule in spec.donors):
        raise InvalidInput(f"donors: more than one rule is named {twice[0]}")
    if "mean" in (spec.position if isinstance(spec.position, list) else [spec.position]):
        raise InvalidInput('position: a mean cannot be patched; use "all" or "each"')
    by_rule = _donors_by_rule(spec, planning, prompts)
    all_donors = [donor for by_prompt in by_rule.values() for own in by_prompt for donor in own]
    involved = {prompt.item.id: prompt for prompt in prompts + all_donors}
    found = find_spans(planning, list(involved.values()), spec.position, split=("each",))
    spans = {
        prompt: {span.name: span for span in own}
        for prompt, own in zip(involved, found, strict=True)
    }

    def partner(target: TokenSpan, donor: Prompt) -> TokenSpan:
        """The donor's span that has the target's name. It must be as long."""
        prompt = target.prompt
        theirs = spans[donor.item.id]
        same_names = spans[prompt.item.id].keys() == theirs.keys()
        if not same_names or len(theirs[target.name].positions) != len(target.positions):
            raise InvalidInput(
                f"position: {show(prompt.item.id)} has {len(prompt.ids)} tokens and its "
                f"donor {show(donor.item.id)} has {len(donor.ids)}; every position needs a partner"
            )
        return theirs[target.name]

    pairs = []
    for index, prompt in enumerate(prompts):
        for rule in spec.donors:
            norm_donors = by_rule[rule.norm_of][index] if rule.norm_of else []
            for donor in by_rule[rule.id][index]:
                for target in spans[prompt.item.id].values():
                    sources = [partner(target, source) for source in (donor, *norm_donors)]
                    pairs.append(Pair(target, rule.id, sources))
    return pairs


def _donors_by_rule(
    spec: Patch, planning: Planning, prompts: list[Prompt]
) -> dict[str, list[list[Prompt]]]:
    """For each rule's id, the donors of each prompt."""
    problems = Problems()
    single = [rule.id for rule in spec.donors if rule.take == "one"]
    by_rule = {}
    for rule in spec.donors:
        with problems.at(f"donors {rule.id}"):
            if rule.norm_of and rule.norm_of not in single:
                raise InvalidInput(
                    f"norm_of needs a rule with one donor; {hint(rule.norm_of, single)}"
                )
            pool = planning.cohort(rule.cohort)[0] if rule.cohort else prompts
            by_rule[rule.id] = choose_donors(rule, prompts, pool)
    problems.raise_any()
    return by_rule


def cut_pair_chunks(pairs: list[Pair], rows_each: int, row_costs: list[int]) -> list[int]:
    """The rows at which chunks end, where each pair has `rows_each` consecutive rows.

    A chunk's size is the tokens that it computes: the distinct prefixes of its prompts and donors,
    and `row_costs[i]` for each row of pair i. Since it reads donors too, its budget is doubled.
    """
    ends: list[int] = []
    in_chunk: list[Tokens] = []
    used = 0
    row = 0
    for pair, row_cost in zip(pairs, row_costs, strict=True):
        prompts = [span.prompt.ids for span in (pair.target, *pair.sources)]
        budget = 2 * chunk_budget(sum(map(len, prompts)), row_cost)
        used += _add_prompts(in_chunk, prompts)
        last_row = row + rows_each
        while row < last_row:
            fitting = min(last_row - row, (budget - used) // row_cost)
            if fitting > 0:
                used += fitting * row_cost
                row += fitting
            else:
                ends.append(row)
                in_chunk.clear()
                used = _add_prompts(in_chunk, prompts)
    return [*ends, row]


def _add_prompts(in_order: list[Tokens], prompts: list[Tokens]) -> int:
    """Insert prompts into a sorted list, and count their tokens beyond any prefix already there."""
    added = 0
    for tokens in prompts:
        index = bisect.bisect_left(in_order, tokens)
        if in_order[index : index + 1] != [tokens]:
            neighbours = in_order[max(index - 1, 0) : index + 1]
            shared = max((common_prefix_length(tokens, other) for other in neighbours), default=0)
            added += len(tokens) - shared
            in_order.insert(index, tokens)
    return added


class PatchingEdits(EditSource):
    """Each row replaces the states of its span, at its layer and site, by its donor's."""

    def __init__(self, job: BaseJob) -> None:
        self._encodings = job.model.prompts
        self._spans = SpanFields.of(job.table)
        self._sources = DonorFields.of(job.table).sources

    def _donors(self, pair: int) -> list[Donor]:
        """The donor of the pair at this index. With `norm_of`, then the one that sets the norm."""
        return [
            Donor(unpack(self._encodings[prompt].ids), shift=start - self._spans.start[pair])
            for prompt, start in self._sources[pair]
        ]

    def edits(self, rows: Rows) -> list[Edits]:
        """For each row, one edit that replaces the states at a span of tokens by the donor
        prompt's. An entry of `rows` numbers a pair of prompt and donor. If the pair has a second
        donor, the change is scaled to the norm that one would make."""
        donors = {pair: self._donors(pair) for pair in set(rows.entries)}
        found: list[Edits] = []
        for pair, point in zip(rows.entries, rows.points(), strict=True):
            donor, *norm_donors = donors[pair]
            edit = Edit(
                point=point,
                start=self._spans.start[pair],
                stop=self._spans.stop[pair],
                op="replace",
                vector=donor,
                reference=norm_donors[0] if norm_donors else None,
            )
            found.append((edit,))
        return found

    def changes_nothing(self, rows: Rows) -> Flags:
        """Whether each row has a donor with the prompt's own tokens, up to the end of the patch."""
        by_pair = {}
        for pair, prompt in dict(zip(rows.entries, rows.prompts, strict=True)).items():
            stop = self._spans.stop[pair]
            prefixes = [donor.tokens[: stop + donor.shift] for donor in self._donors(pair)]
            by_pair[pair] = rows.tokens[prompt][:stop] in prefixes
        return np.array([by_pair[pair] for pair in rows.entries])

    def rounding_in_norm(self, rows: Rows) -> tuple[Scale, Scale]:
        """A donor's state is always computed apart from the prompt's. Where the two are equal but
        for rounding, as in a shared prefix, the norm is nothing else, and is given more room."""
        units = np.where(self.changes_nothing(rows), 4, 1)
        return units, units
