"""`capture`: states as arrays. Keys: prompt, position, layer, site, lens and, for heads, head."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lawful_prereg.engine.request import Point, Reading, Request
from lawful_prereg.engine.runner import Engine
from lawful_prereg.engine.states import span_means
from lawful_prereg.errors import InvalidInput, Problems
from lawful_prereg.measure.job import BaseJob
from lawful_prereg.measure.language.spots import (
    find_spots,
    point_at,
    site_axis,
    span_job,
    spot_axis,
    whole_prompt_chunks,
)
from lawful_prereg.measure.lenses import RAW, lens_axis
from lawful_prereg.measure.planning import Planning, computed_table, distinct_prefixes
from lawful_prereg.spec.lock import Column, Table
from lawful_prereg.spec.measurements import Capture
from lawful_prereg.store.records import Arrays

MAX_NUMBERS = 1 << 32


def plan(spec: Capture, planning: Planning) -> Table:
    problems, (prompts, use) = Problems(), planning.cohort(spec.cohort)
    with problems.at():
        layers, sites = planning.layers(spec.layers), site_axis(spec, planning)
        lenses, fields = lens_axis(planning, spec.lenses, layers)
        if spec.lenses != [RAW] and spec.sites != ["output"]:
            raise InvalidInput('lenses: they apply to the site "output" alone')
    with problems.at():
        by_prompt = find_spots(planning, prompts, spec.position, apart=("all", "each"))
    problems.raise_any()
    spots, each = (
        [spot for own in by_prompt for spot in own],
        len(layers) * len(sites) * len(lenses),
    )
    if len(spots) * each * (width := planning.model["width"]) > MAX_NUMBERS:
        raise InvalidInput(f"it would store more than the limit of {MAX_NUMBERS:,} numbers")
    state = Column(type="vector", width=width, half=spec.store == "float16")
    return computed_table(
        planning,
        [spot_axis(planning, spots), planning.layer_axis(spec.layers), sites, lenses],
        {"state": state, "norm": "number"},
        use=use,
        chunks=whole_prompt_chunks(by_prompt, each, each),
        cost=distinct_prefixes(prompts) * (max(layers) + 1) // planning.model["blocks"],
        job=span_job(spots),
        **fields,
    )


def seen_through(
    job: BaseJob, engine: Engine, cells: list[tuple[int, Point, str]], extra: Sequence[Request] = ()
) -> tuple[Tensor, Reading]:
    """For each (place on the first axis, point, lens): the state, transported but not normed."""
    plan = job.table.job
    where = {
        at: (job.prompt_ids[at], range(plan["start"][at], plan["stop"][at])) for at, _, _ in cells
    }
    spots = {spot: number for number, spot in enumerate(dict.fromkeys(where.values()))}
    points = {point: number for number, point in enumerate(dict.fromkeys(c[1] for c in cells))}
    tokens = {prompt: job.tokens(prompt) for prompt, _ in spots}
    means, reading = span_means(engine, [(tokens[p], span) for p, span in spots], [*points], extra)
    states = means[[spots[where[at]] for at, _, _ in cells], [points[cell[1]] for cell in cells]]
    groups: dict[tuple[str, int], list[int]] = {}
    for row, (_, point, lens) in enumerate(cells):
        groups.setdefault((lens, point.layer), []).append(row)
    for (lens, layer), rows in groups.items():
        if (matrix := job.lenses.matrix(lens, layer, states.device)) is not None:
            states[rows] = states[rows] @ matrix.T
    return states, reading


class CaptureJob(BaseJob):
    def size_of(self, column: str, values: Arrays) -> Any:
        return np.maximum(values["norm"], 1)

    def values(self, engine: Engine, rows: Sequence[int]) -> Arrays:
        lenses = self.table.levels("lens")
        cells = [
            (spot, point_at(self.table, layer, site), lenses[lens])
            for spot, layer, site, lens in self.places(rows)
        ]
        states = seen_through(self, engine, cells)[0]
        normed = [row for row, cell in enumerate(cells) if cell[2] != RAW]
        states[normed] = engine.model.norm(states[normed])
        stored = states.to(getattr(torch, self.spec.store)).cpu().numpy()
        return {"state": stored, "norm": states.norm(dim=-1).cpu().numpy().astype(np.float64)}
