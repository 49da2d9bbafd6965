"""Steps that set the values of a group against each other, or against other columns."""

import numpy as np
import polars as pl

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.group_steps import require
from lawful_prereg.endpoints.row_steps import selected
from lawful_prereg.endpoints.sheet import DRAW, VALUE, Sheet, codes, copied_rows
from lawful_prereg.spec import array_steps
from lawful_prereg.stats import graphs
from lawful_prereg.stats.arrays import Ints, magnitude, snapped
from lawful_prereg.stats.vectors import difference, members, unit


def _places(sheet: Sheet, columns: list[str], ids: Ints) -> tuple[Ints, Ints]:
    """Where a null moves labels alone, one draw's ranking serves for all."""
    values = sheet.numbers()
    size = (DRAW in columns and copied_rows(sheet.frame.select(*columns, VALUE))) or len(ids)
    above, tied = graphs.places(values[:size], ids[:size])
    return np.tile(above, len(ids) // size), np.tile(tied, len(ids) // size)


def nearest(sheet: Sheet, step: array_steps.Nearest, context: Context) -> Sheet:
    columns, ids = context.groups(sheet, step.by)
    require(sheet, columns, ids, np.bincount(ids) >= step.count, f"has under {step.count} rows")
    (column,), (above, tied) = sheet.keys([step.ties]), _places(sheet, columns, ids)
    if len(contested := np.flatnonzero((above < step.count) & (above + tied > step.count))):
        order = codes(sheet.complete(column).gather(contested))
        ahead, equal = graphs.places(-order.astype(np.float64), ids[contested])
        clear = np.bincount(ids[contested], equal > 1, minlength=ids.max() + 1) == 0
        require(sheet, columns, ids, clear, f"has a tie that {column} does not break")
        above[contested] += ahead
    return context.narrowed(sheet.rows(pl.Series(above < step.count)))


def retrieval(sheet: Sheet, step: array_steps.Retrieval, context: Context) -> Sheet:
    columns, ids = context.groups(sheet, step.by)
    by_design, by_data = selected(sheet, step.match, context)
    hits = (by_design if by_data is None else by_design & by_data).to_numpy()
    above, tied = _places(sheet, columns, ids)
    sizes, found, ranks = np.bincount(ids), np.bincount(ids, hits), above + (tied + 1) / 2
    if step.step == "auc":
        defined, lacks = (found > 0) & (found < sizes), "rows that match and rows that do not"
        wins = np.bincount(ids, hits * (sizes[ids] - ranks)) - found * (found - 1) / 2
        values = wins / (found * (sizes - found))
    else:
        defined, lacks, values = found > 0, "a row that matches", np.zeros(len(sizes))
        np.maximum.at(values, ids[hits], 1 / ranks[hits])
    if context.simulation and by_data is not None:  # Other data could give each group both kinds.
        values = np.where(defined, values, context.simulation.uniform(len(values)))
    else:
        require(sheet, columns, ids, defined, f"needs {lacks}")
    return context.collapse(sheet, columns, ids, values)


def residuals(sheet: Sheet, step: array_steps.Residuals, context: Context) -> Sheet:
    columns, ids = context.groups(sheet, step.by)
    predictors = np.stack([sheet.numbers(sheet.column(name)) for name in step.columns])
    enough = np.bincount(ids) > len(predictors) + 1
    require(sheet, columns, ids, enough, "has no more rows than coefficients")
    values, left = sheet.numbers(), np.empty(len(ids))
    for rows in members(ids):
        x, y = predictors[:, rows], values[rows] - values[rows].mean()
        x = unit(difference(x, x.mean(axis=1, keepdims=True))).T
        left[rows] = snapped(y - x @ np.linalg.lstsq(x, y)[0], magnitude(values[rows]))
    return sheet.with_data(left)


def adjusted_rand(sheet: Sheet, step: array_steps.AdjustedRand, context: Context) -> Sheet:
    columns, ids = context.groups(sheet, step.by)
    context.compare(sheet, column := sheet.column(step.column))
    left, right = (codes(sheet.scalars(name)) for name in (VALUE, column))
    return context.collapse(sheet, columns, ids, graphs.adjusted_rand(left, right, ids))
