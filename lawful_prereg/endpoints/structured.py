"""Nulls that redo the steps: for each relabelling of entities, or each shuffle of the values.

Steps before the first that reads the label are done once. The rest are done for many assignments
together, on copies of the table that a hidden column keeps apart.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.curve import Curve, split
from lawful_prereg.endpoints.local_effects import LocalEffects
from lawful_prereg.endpoints.pipeline import run_steps
from lawful_prereg.endpoints.sample import draw_sample
from lawful_prereg.endpoints.sheet import (
    DRAW,
    VALUE,
    Sheet,
    codes,
    first_rows,
    group_ids,
    is_constant,
    meanings,
)
from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.spec.base import Spec
from lawful_prereg.spec.endpoints import Endpoint
from lawful_prereg.spec.inference import Against, Shuffle, Structured
from lawful_prereg.spec.steps import Stack, pipelines_in
from lawful_prereg.stats.arrays import Codes, Floats, Ints, Undefined, group_means, rebatched
from lawful_prereg.stats.permutations import Relabellings
from lawful_prereg.stats.stream import Stream

_ROWS_AT_ONCE = 1 << 19


def structured_null(
    endpoint: Endpoint, test: Structured, curve: Curve, context: Context, stream: Stream
) -> tuple[Floats, bool]:
    """The statistic as [points, assignments], and whether those are all the assignments."""
    reading = [i for i, step in enumerate(endpoint.steps) if _reads(step, context.moving)]
    if not reading and not meanings(endpoint.statistic_column or "", context.moving):
        raise InvalidInput(f"nothing in this endpoint depends on {test.relabel}")
    if any(pipelines_in(endpoint.steps[i]) for i in reading):
        raise InvalidInput(f"a join cannot read {test.relabel}, which the null moves")
    once = min(reading, default=len(endpoint.steps))
    sheet = run_steps(context.source(endpoint), endpoint, range(once), context)

    label, entity = sheet.keys([test.relabel])[0], sheet.keys([test.entity])[0]
    entities = codes(sheet.complete(entity))
    for column in (label, *sheet.keys(test.within)):
        if not is_constant(sheet.complete(column), entities):
            raise InvalidInput(f"{column} varies within one {entity}")
    each = sheet.frame[first_rows(entities)]
    labels = codes(each[label])
    draws = Relabellings(labels, group_ids(each, sheet.keys(test.within)), test.resamples, stream)
    levels = each[label].gather(first_rows(labels))
    places = {
        moved: _places(sheet, moved, by, each, label, entity)
        for moved, by in context.moving.items()
    }
    return _redone(endpoint, curve, context, sheet, once, draws, levels, places)


def shuffled_null(
    endpoint: Endpoint, test: Shuffle, curve: Curve, context: Context, stream: Stream
) -> tuple[Floats, bool]:
    names = [str(step.step) for step in endpoint.steps]
    if test.before not in names:
        raise InvalidInput(f"test.before: no step {show(test.before)}; {hint(test.before, names)}")
    once = names.index(test.before)
    sheet = run_steps(context.source(endpoint), endpoint, range(once), context)
    rows = np.arange(len(sheet.frame))
    draws = Relabellings(rows, context.groups(sheet, test.within)[1], test.resamples, stream)
    return _redone(endpoint, curve, context, sheet, once, draws, sheet.frame[VALUE], {VALUE: rows})


def _redone(
    endpoint: Endpoint,
    curve: Curve,
    context: Context,
    sheet: Sheet,
    once: int,
    draws: Relabellings,
    levels: pl.Series,
    places: dict[str, Ints],
) -> tuple[Floats, bool]:
    """In each draw, a moved column shows the level that the draw gives to each row's place."""
    if any(isinstance(step, Stack) for step in endpoint.steps[once:]):
        raise InvalidInput("a stack must come before the steps that the null redoes")
    named = {name.rpartition(".")[2].lower() for name in _names(endpoint.dump())}
    unread = [c for c in sheet.planned if "." in c and c.split(".")[-1].lower() not in named]
    frame, rows = sheet.frame.drop(*unread, *places), len(sheet.frame)
    apart, most = (DRAW, *context.apart), _ROWS_AT_ONCE // rows

    def redo(batch: Codes) -> Sheet:
        quiet = replace(context, apart=apart, excluded={}, comparisons=[])
        copies = frame[np.tile(np.arange(rows), len(batch))].with_columns(
            pl.Series(DRAW, np.repeat(np.arange(len(batch)), rows)),
            *(levels.gather(batch[:, at].ravel()).alias(moved) for moved, at in places.items()),
        )
        copied = replace(sheet, frame=copies, planned=sheet.planned - {*unread} | {DRAW})
        return run_steps(copied, endpoint, range(once, len(endpoint.steps)), quiet)

    def unit_values(some: Codes) -> Iterator[Floats]:
        for batch in rebatched([some], most):
            yield from redo(batch).numbers().reshape(len(batch), -1)

    def statistics(batch: Codes) -> Floats:
        units = redo(batch)
        values = _statistics(units, endpoint, curve, units.keys(apart))
        if len(values) != len(batch) * len(curve.samples):
            raise Undefined("some relabellings leave no rows")
        return values.reshape(len(batch), -1)

    if local := LocalEffects.find(endpoint, sheet, once, context, places, len(levels)):
        batches = rebatched(draws, _ROWS_AT_ONCE // len(local.sites))
        null = [local.means(batch, unit_values) for batch in batches]
    else:
        null = [statistics(batch) for batch in rebatched(draws, most)]
    return np.vstack(null).T, draws.exact


def _names(value: Any) -> Iterator[str]:
    """All that could name a column. Mistaking a level for a name only costs time."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in (*value, *(value.values() if isinstance(value, dict) else ())):
            yield from _names(part)


def _reads(step: Spec, labels: dict[str, str]) -> bool:
    return any(meanings(name, labels) for name in _names(step.dump()))


def _places(sheet: Sheet, moved: str, by: str, each: pl.DataFrame, label: str, entity: str) -> Ints:
    """For each row, the entity whose label the column `moved` shows."""
    known = {value: place for place, value in enumerate(each[entity])}
    places = np.array([known.get(value, -1) for value in sheet.frame[sheet.column(by)]])
    shown = sheet.frame[sheet.column(moved)]
    if places.min() < 0 or each[label].gather(places).to_list() != shown.to_list():
        raise InvalidInput(f"{moved} of {by} is not {label} of {entity}")
    return places


def _statistics(units: Sheet, endpoint: Endpoint, curve: Curve, apart: list[str]) -> Floats:
    if endpoint.statistic.method in ("mean", "share"):
        values, ids = units.numbers(), group_ids(units.frame, apart)
        if endpoint.clusters:
            clusters = group_ids(units.frame, [*apart, *map(units.column, endpoint.clusters)])
            values, ids = group_means(values, clusters), ids[first_rows(clusters)]
        return group_means(values, ids)
    if isinstance(spec := endpoint.statistic, Against) and spec.method == "accuracy":
        right = units.frame[VALUE] == units.frame[units.column(spec.column)]
        return group_means(right.cast(pl.Float64).to_numpy(), group_ids(units.frame, apart))
    ordered = replace(units, frame=units.frame.sort([DRAW, *curve.keys]))
    return np.array([draw_sample(p, endpoint).statistic.estimate() for p in split(ordered, apart)])
