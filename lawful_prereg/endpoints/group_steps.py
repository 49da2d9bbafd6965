"""Steps that work on groups of rows. Sums run in row order, on one thread."""

from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.matching import among
from lawful_prereg.endpoints.row_steps import selected
from lawful_prereg.endpoints.sheet import Sheet, first_rows
from lawful_prereg.spec import steps
from lawful_prereg.stats.arrays import (
    TIE,
    Floats,
    Ints,
    Undefined,
    group_means,
    group_medians,
    snapped,
)
from lawful_prereg.stats.vectors import mean_vectors

MAD_TO_SD = 1.4826


def aggregate(sheet: Sheet, step: steps.Aggregate, context: Context) -> Sheet:
    columns, ids = context.groups(sheet, step.by)
    if step.step == "mean" and sheet.holds_vectors:
        return context.collapse(sheet, columns, ids, mean_vectors(sheet.vectors(), ids))
    if step.step == "sd":
        require(sheet, columns, ids, np.bincount(ids) > 1, "has one row, and sd needs two")
    values = np.ones(len(ids)) if step.step == "count" else sheet.numbers()
    return context.collapse(sheet, columns, ids, _reduce(step.step, values, ids))


def _reduce(how: str, values: Floats, ids: Ints) -> Floats:
    sizes = np.bincount(ids)
    if how in ("sum", "count"):
        return snapped(np.bincount(ids, values).astype(np.float64), _size(values, ids) * sizes)
    if how in ("min", "max"):
        extreme = np.full(len(sizes), np.inf if how == "min" else -np.inf)
        (np.minimum if how == "min" else np.maximum).at(extreme, ids, values)
        return extreme
    if how in ("sd", "population_sd"):
        squares = np.bincount(ids, _centred(values, ids) ** 2)
        return np.asarray(np.sqrt(squares / (sizes - (how == "sd"))))
    if how == "median":
        return group_medians(values, ids)
    return snapped(group_means(values, ids), _size(values, ids))


def _size(values: Floats, ids: Ints) -> Floats:
    return group_means(np.abs(values), ids)


def _centred(values: Floats, ids: Ints) -> Floats:
    """Exactly zero in a constant group, however long."""
    shifted = snapped(values - values[first_rows(ids)][ids], np.abs(values))
    return shifted - group_means(shifted, ids)[ids]


def contrast(sheet: Sheet, step: steps.Contrast, context: Context) -> Sheet:
    (column,), (columns, ids) = sheet.keys([step.column]), context.groups(sheet, step.by)
    values, means, used = sheet.numbers(), [], np.zeros(len(ids), dtype=bool)
    for side in (step.high, step.low):
        rows = among(sheet.frame[column], steps.listed(side), bool(context.simulation)).to_numpy()
        present = np.bincount(ids[rows], minlength=ids.max() + 1) > 0
        require(sheet, columns, ids, present, f"is an incomplete pair: no {column} = {side!r}")
        means.append(group_means(values[rows], ids[rows]))
        used |= rows
    compared = sheet if used.all() else sheet.rows(pl.Series(used))
    context.compare(compared, column)
    difference = snapped(means[0] - means[1], _size(values[used], ids[used]))
    return context.collapse(compared, columns, ids[used], difference)


def along(sheet: Sheet, step: steps.Along, context: Context) -> Sheet:
    (column,), (columns, ids) = sheet.keys([step.column]), context.groups(sheet, step.by)
    x, y = sheet.numbers(column), sheet.numbers()
    varies = _reduce("max", x, ids) > _reduce("min", x, ids)
    require(sheet, columns, ids, varies, f"has only one level of {column}")
    if step.step == "slope":
        x, y = _centred(x, ids), _centred(y, ids)
        slopes = _reduce("sum", x * y, ids) / np.bincount(ids, x * x)
        return context.collapse(sheet, columns, ids, np.asarray(slopes, dtype=np.float64))
    order = np.lexsort((x, ids))
    follows = np.diff(ids[order]) == 0
    later, earlier = order[1:][follows], order[:-1][follows]
    single = np.bincount(ids[later], x[later] == x[earlier], minlength=len(varies)) == 0
    require(sheet, columns, ids, single, f"has several rows at one level of {column}")
    rises = snapped(y[later] - y[earlier], np.abs(y[later]))
    return replace(sheet, frame=sheet.frame[later]).with_data(rises)


def calibrate(sheet: Sheet, step: steps.Calibrate, context: Context) -> Sheet:
    columns, ids = context.groups(sheet, step.by)
    reference, by_data = selected(sheet, step.match, context)
    rows = (reference if by_data is None or context.simulation else reference & by_data).to_numpy()
    enough = np.bincount(ids[rows], minlength=ids.max() + 1) > 1
    require(sheet, columns, ids, enough, "has fewer than two rows to calibrate on")
    values = sheet.numbers()
    centred = snapped(values - group_medians(values[rows], ids[rows])[ids], np.abs(values))
    scale = MAD_TO_SD * group_medians(np.abs(centred[rows]), ids[rows])
    usable = scale > TIE * _reduce("max", np.abs(values), ids)
    if step.zero_scale == "error":
        require(sheet, columns, ids, usable, "has a MAD of zero")
    return sheet.with_data(centred / np.where(usable, scale, 1)[ids])


def require(
    sheet: Sheet, columns: list[str], ids: Ints, holds: NDArray[np.bool_], problem: str
) -> None:
    if not holds.all():
        group = f"the group {sheet.locate(pl.Series(~holds[ids]), columns)}"
        raise Undefined(f"{group if columns else 'the table'} {problem}")
