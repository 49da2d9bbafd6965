"""Steps that work on groups of rows. Sums run in row order, on one thread."""

from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.matching import among
from lawful_prereg.endpoints.row_steps import selected
from lawful_prereg.endpoints.sheet import Sheet
from lawful_prereg.spec import steps
from lawful_prereg.stats.arrays import TIE, Floats, Ints, Undefined, group_means, group_medians

MAD_TO_SD = 1.4826


def aggregate(sheet: Sheet, step: steps.Aggregate, context: Context) -> Sheet:
    columns, ids = context.groups(sheet, step.by)
    if step.step == "sd":
        _require(sheet, columns, ids, np.bincount(ids) > 1, "has one row, and sd needs two")
    values = np.ones(len(ids)) if step.step == "count" else sheet.numbers()
    return context.collapse(sheet, columns, ids, _reduce(step.step, values, ids))


def _reduce(how: str, values: Floats, ids: Ints) -> Floats:
    sizes = np.bincount(ids)
    if how in ("sum", "count"):
        return np.bincount(ids, values).astype(np.float64)
    if how in ("min", "max"):
        extreme = np.full(len(sizes), np.inf if how == "min" else -np.inf)
        (np.minimum if how == "min" else np.maximum).at(extreme, ids, values)
        return extreme
    if how in ("sd", "population_sd"):
        squares = np.bincount(ids, (values - group_means(values, ids)[ids]) ** 2)
        return np.asarray(np.sqrt(squares / (sizes - (how == "sd"))))
    return group_means(values, ids) if how == "mean" else group_medians(values, ids)


def contrast(sheet: Sheet, step: steps.Contrast, context: Context) -> Sheet:
    (column,), (columns, ids) = sheet.keys([step.column]), context.groups(sheet, step.by)
    values, means, used = sheet.numbers(), [], np.zeros(len(ids), dtype=bool)
    for side in (step.high, step.low):
        rows = among(sheet.frame[column], steps.listed(side), bool(context.simulation)).to_numpy()
        present = np.bincount(ids[rows], minlength=ids.max() + 1) > 0
        _require(sheet, columns, ids, present, f"is an incomplete pair: no {column} = {side!r}")
        means.append(group_means(values[rows], ids[rows]))
        used |= rows
    compared = sheet if used.all() else sheet.rows(pl.Series(used))
    context.compare(compared, column)
    difference = means[0] - means[1]
    difference[np.abs(difference) <= TIE * np.abs(means[0])] = 0  # Rounding is not an effect.
    return context.collapse(compared, columns, ids[used], difference)


def along(sheet: Sheet, step: steps.Along, context: Context) -> Sheet:
    (column,), (columns, ids) = sheet.keys([step.column]), context.groups(sheet, step.by)
    x, y = sheet.numbers(column), sheet.numbers()
    varies = _reduce("max", x, ids) > _reduce("min", x, ids)
    _require(sheet, columns, ids, varies, f"has only one level of {column}")
    if step.step == "slope":
        x, y = (v - group_means(v, ids)[ids] for v in (x, y))
        slopes = np.bincount(ids, x * y) / np.bincount(ids, x * x)
        return context.collapse(sheet, columns, ids, np.asarray(slopes, dtype=np.float64))
    order = np.lexsort((x, ids))
    follows = np.diff(ids[order]) == 0
    later, earlier = order[1:][follows], order[:-1][follows]
    single = np.bincount(ids[later], x[later] == x[earlier], minlength=len(varies)) == 0
    _require(sheet, columns, ids, single, f"has several rows at one level of {column}")
    return replace(sheet, frame=sheet.frame[later]).with_data(y[later] - y[earlier])


def calibrate(sheet: Sheet, step: steps.Calibrate, context: Context) -> Sheet:
    columns, ids = context.groups(sheet, step.by)
    reference, by_data = selected(sheet, step.match, context)
    rows = (reference if by_data is None or context.simulation else reference & by_data).to_numpy()
    enough = np.bincount(ids[rows], minlength=ids.max() + 1) > 1
    _require(sheet, columns, ids, enough, "has fewer than two rows to calibrate on")
    values = sheet.numbers()
    centred = values - group_medians(values[rows], ids[rows])[ids]
    scale = MAD_TO_SD * group_medians(np.abs(centred[rows]), ids[rows])
    usable = scale > TIE * _reduce("max", np.abs(values), ids)
    if step.zero_scale == "error":
        _require(sheet, columns, ids, usable, "has a MAD of zero")
    return sheet.with_data(centred / np.where(usable, scale, 1)[ids])


def _require(
    sheet: Sheet, columns: list[str], ids: Ints, holds: NDArray[np.bool_], problem: str
) -> None:
    if not holds.all():
        group = f"the group {sheet.locate(pl.Series(~holds[ids]), columns)}"
        raise Undefined(f"{group if columns else 'the table'} {problem}")
