"""The positions and points that a measurement reads or patches."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from lawful_prereg.engine.request import Point
from lawful_prereg.errors import InvalidInput, Problems
from lawful_prereg.measure.planning import Planning, Prompt, cut_chunks, prompt_axis
from lawful_prereg.spec.base import repeated
from lawful_prereg.spec.lock import Axis, Table
from lawful_prereg.spec.measurements import AtSites, Marker, Positions


class Spot(NamedTuple):
    prompt: Prompt
    name: int | str
    span: range


def find_spots(
    planning: Planning, prompts: list[Prompt], positions: Positions, apart: tuple[str, ...]
) -> list[list[Spot]]:
    """Each prompt's spots. The words in `apart` give one for each position."""
    positions = positions if isinstance(positions, list) else [positions]
    numbered = all(isinstance(position, int) or position in apart for position in positions)
    found: list[list[Spot]] = [[] for _ in prompts]
    problems = Problems()
    for position in positions:
        with problems.at():
            for spots, prompt, span in zip(
                found, prompts, planning.positions(prompts, position), strict=True
            ):
                name = position.marker if isinstance(position, Marker) else position
                named = (
                    [(at, range(at, at + 1)) for at in span]
                    if position in apart
                    else [(name, span)]
                )
                spots += [Spot(prompt, n if numbered else str(n), s) for n, s in named]
    problems.raise_any()
    if twice := [name for spots in found for name in repeated(spot.name for spot in spots)]:
        raise InvalidInput(f"position: {twice[0]} is given twice")
    return found


def spot_axis(planning: Planning, spots: Sequence[Spot], **keys: list[object]) -> Axis:
    """Prompt, any other keys, and position. A numbered position is labelled with its token."""
    prompts = prompt_axis([spot.prompt for spot in spots])
    labels = dict(prompts.labels)
    if isinstance(spots[0].name, int):
        labels["position.token"] = planning.pieces([s.prompt.ids[s.span.start] for s in spots])
    return Axis(keys=prompts.keys | keys | {"position": [s.name for s in spots]}, labels=labels)


def span_job(spots: Sequence[Spot]) -> dict[str, list[int]]:
    return {"start": [s.span.start for s in spots], "stop": [s.span.stop for s in spots]}


def site_axis(spec: AtSites, planning: Planning) -> Axis:
    heads = planning.heads(spec.sites, spec.heads)
    pairs = [(site, head) for site in spec.sites for head in (heads if site == "head" else [None])]
    sites: dict[str, list[object]] = {"site": [site for site, _ in pairs]}
    return Axis(keys=sites | ({"head": [head for _, head in pairs]} if heads else {}))


def point_at(table: Table, layer: int, site: int) -> Point:
    """The point for places on the table's second and third axes."""
    sites = table.axes[2].keys
    head = sites["head"][site] if "head" in sites else None
    return Point(table.axes[1].keys["layer"][layer], sites["site"][site], head)


def whole_prompt_chunks(by_prompt: list[list[Spot]], rows_each: int, states_each: int) -> list[int]:
    """Chunks of whole prompts, for reads. Holding eight states counts as computing one token."""
    costs = [1 + sum(len(spot.span) for spot in spots) * states_each // 8 for spots in by_prompt]
    rows = list(itertools.accumulate(len(spots) * rows_each for spots in by_prompt))
    return [rows[end - 1] for end in cut_chunks([spots[0].prompt for spots in by_prompt], 1, costs)]
