"""`capture`: states, stored as arrays."""

import itertools

from lawful_prereg.errors import InvalidInput, Problems
from lawful_prereg.measure.language.parts import TablePart, join_parts, with_work
from lawful_prereg.measure.language.plan import LanguageJob, NoEdits, Plan
from lawful_prereg.measure.language.reads.states import StateRead
from lawful_prereg.measure.language.spans import (
    SpanFields,
    find_spans,
    site_axis,
    span_axis,
    whole_prompt_chunks,
)
from lawful_prereg.measure.lenses import RAW, lens_axis
from lawful_prereg.measure.planning import Planning, distinct_prefixes
from lawful_prereg.spec.lock import Column, TablePlan
from lawful_prereg.spec.measurements import Capture

MAX_NUMBERS = 1 << 32


def plan(spec: Capture, planning: Planning) -> TablePlan:
    """The table of a `capture`: one row for each prompt, position, layer, site and lens."""
    prompts, use = planning.cohort(spec.cohort)
    problems = Problems()
    with problems.at():
        layers = planning.layers(spec.layers)
        sites = site_axis(spec, planning)
        lenses, fitted_lenses = lens_axis(planning, spec.lenses, layers)
        if spec.lenses != [RAW] and spec.sites != ["output"]:
            raise InvalidInput('lenses: they apply to the site "output" alone')
    with problems.at():
        by_prompt = find_spans(planning, prompts, spec.position, split=("all", "each"))
    problems.raise_any()

    spans = list(itertools.chain.from_iterable(by_prompt))
    rows_per_span = len(layers) * len(sites) * len(lenses)
    d_model = planning.model["width"]
    if len(spans) * rows_per_span * d_model > MAX_NUMBERS:
        raise InvalidInput(f"it would store more than the limit of {MAX_NUMBERS:,} numbers")
    state = Column(type="vector", width=d_model, half=spec.store == "float16")
    states = TablePart(
        axes=[span_axis(planning, spans), planning.layer_axis(spec.layers), sites, lenses],
        values={"state": state, "norm": "number"},
        job=[SpanFields.from_ranges([span.positions for span in spans])],
        lenses=fitted_lenses,
    )
    return with_work(
        join_parts(planning, use, states),
        chunks=whole_prompt_chunks(by_prompt, rows_per_span, states_per_token=rows_per_span),
        cost=distinct_prefixes(prompts) * (max(layers) + 1) // planning.model["blocks"],
    )


class CaptureJob(LanguageJob):
    """Reads states, with no edits."""

    def build_plan(self) -> Plan:
        return Plan(NoEdits(), StateRead(self, self.spec_as(Capture).store))
