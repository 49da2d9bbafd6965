"""An endpoint's unit values, cut into the points of its curve."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.matching import among
from lawful_prereg.endpoints.pipeline import run_pipeline
from lawful_prereg.endpoints.sample import Sample, draw_sample
from lawful_prereg.endpoints.sheet import OTHER, Sheet, group_ids, meanings
from lawful_prereg.errors import InvalidInput
from lawful_prereg.spec.endpoints import Endpoint
from lawful_prereg.spec.inference import Kappa, Structured, TwoGroups
from lawful_prereg.spec.steps import listed


@dataclass(frozen=True)
class Curve:
    """An endpoint's unit values, whole (`sheet`) and for each level of its `over` column.

    `levels`, `parts` and `samples` have one entry for each point. With no `over` there is one
    point.
    """

    sheet: Sheet
    keys: list[str]
    """What identifies a row: the curve's column, the unit's, and the rater's."""
    levels: list[Any]
    """[None] where the endpoint is not repeated."""
    parts: list[Sheet]
    samples: list[Sample]


def build_curve(endpoint: Endpoint, context: Context) -> Curve:
    """Run an endpoint's steps, require one value for each unit, and split the units into points."""
    context.apart = (endpoint.over,) if endpoint.over else ()
    if isinstance(endpoint.test, Structured):
        source = context.source(endpoint)
        context.moving = {
            _full_name(source, move.relabel): _full_name(source, move.entity)
            for move in (endpoint.test, *endpoint.test.also)
        }
    sheet = run_pipeline(endpoint, context)
    rater = [endpoint.statistic.rater] if isinstance(endpoint.statistic, Kappa) else []
    keys = sheet.keys([*context.apart, *endpoint.units, *rater])
    if endpoint.over and meanings(endpoint.over, sheet.keys(endpoint.units)):
        raise InvalidInput("`over` cannot be the unit")
    for column in sheet.keys(endpoint.units):
        sheet.complete(column)
    sheet.scalars()  # A vector or a missing value is an error.
    sheet.require_one_each(keys, "unit")
    if context.simulation and isinstance(endpoint.statistic, TwoGroups):
        _require_both_groups(sheet, endpoint.statistic, context)
    sheet = replace(sheet, frame=sheet.frame.sort(keys))
    parts = split(sheet, keys[:1] if endpoint.over else [])
    levels = [part.frame[keys[0]][0] if endpoint.over else None for part in parts]
    return Curve(sheet, keys, levels, parts, [draw_sample(part, endpoint) for part in parts])


def _require_both_groups(sheet: Sheet, groups: TwoGroups, context: Context) -> None:
    """Refuse a compared level that is neither among the planned ones nor declared for the data."""
    column = sheet.column(groups.column)
    known = sheet.frame[column] if column in sheet.planned else context.levels_of(sheet, column)
    if known is not None:
        among(known, listed(groups.high) + listed(groups.low), strict=True)


def _full_name(source: Sheet, name: str) -> str:
    """A column's full name. `other` and its labels stay as given, since a later step adds them."""
    if name.partition(".")[0] == OTHER and not source.find(name):
        return name
    return source.column(name)


def split(sheet: Sheet, columns: list[str]) -> list[Sheet]:
    """One table for each group by `columns`. The rows must be sorted by those columns."""
    sizes = np.bincount(group_ids(sheet.frame, columns))
    spans = zip((np.cumsum(sizes) - sizes).tolist(), sizes.tolist(), strict=True)
    return [replace(sheet, frame=sheet.frame.slice(*span)) for span in spans]
