"""Steps that treat each row by itself."""

from dataclasses import replace

import numpy as np
import polars as pl

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.matching import among, matches, require_comparable, split_match
from lawful_prereg.endpoints.sheet import Sheet, codes, first_rows
from lawful_prereg.endpoints.steps.registry import implements
from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.spec import steps
from lawful_prereg.spec.conditions import Match, as_condition
from lawful_prereg.spec.prompts import as_text
from lawful_prereg.stats.arrays import TIE, Floats, Undefined, snapped

_OPERATIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "min": np.minimum,
    "max": np.maximum,
    "abs": np.abs,
    "sign": np.sign,
    "log": np.log,
    "exp": np.exp,
}


def matching_rows(
    sheet: Sheet, match: Match, context: Context
) -> tuple[pl.Series, pl.Series | None]:
    """Two masks: the rows that meet the entries of `match` on keys and labels, and those that meet
    its entries on data (None if it has none). A rehearsal also refuses levels that cannot occur."""
    design, data = split_match(sheet, match)
    for name, entry in design.items():
        condition = as_condition(entry)
        if other := condition.same_as or condition.differs_from:
            context.compare(sheet, sheet.column(name), sheet.column(other))
    if context.simulation:
        for name, entry in data.items():
            declared = context.levels_of(sheet, name)
            if declared is not None:
                condition = as_condition(entry)
                among(declared, [*(condition.in_ or ()), *(condition.not_in or ())], strict=True)
    by_design = matches(sheet, design, strict=context.simulation is not None)
    by_data = matches(sheet, data) if data else None
    return by_design, by_data


@implements("where")
def where(sheet: Sheet, step: steps.Where, context: Context) -> Sheet:
    """Keep the rows that match, and record how many were dropped because of their data."""
    keep, by_data = matching_rows(sheet, step.match, context)
    if by_data is not None and not context.simulation:  # A rehearsal keeps every possible row.
        context.excluded[context.step] = int((keep & ~by_data).sum())
        keep &= by_data
    if not keep.any():
        raise Undefined("no row matches")
    return context.narrowed(sheet.rows(keep))


@implements("indicator")
def indicator(sheet: Sheet, step: steps.Indicator, context: Context) -> Sheet:
    """Write 1 for the rows that match and 0 for the others. A rehearsal tosses a coin for the part
    of the match that depends on data."""
    met, by_data = matching_rows(sheet, step.match, context)
    for name, entry in step.match.items():
        if not (as_condition(entry).same_as or as_condition(entry).differs_from):
            context.compare(sheet, sheet.column(name))
    if by_data is not None:
        met &= (
            pl.Series(context.simulation.uniform(len(met)) < 0.5) if context.simulation else by_data
        )
    return sheet.with_data(met.cast(pl.Float64).to_numpy(), step.as_)


@implements("threshold")
def threshold(sheet: Sheet, step: steps.Threshold, context: Context) -> Sheet:
    """Write 1 where the value is within the bounds and 0 elsewhere. A rehearsal tosses a coin."""
    values = sheet.numbers()
    within = np.ones(len(values), dtype=bool)
    for compare, bound in step.limits():
        on_bound = np.abs(values - bound) <= TIE * abs(bound)  # But for rounding.
        within &= compare(np.where(on_bound, bound, values), bound)
    if context.simulation:
        within = context.simulation.uniform(len(values)) < 0.5
    return sheet.with_data(within.astype(np.float64))


@implements("multiply")
def multiply(sheet: Sheet, step: steps.Multiply, context: Context) -> Sheet:
    """Multiply the value by a column, or by the factor that each of its levels stands for."""
    column = sheet.column(step.column)
    context.compare(sheet, column)
    if step.factors is None:
        return sheet.with_data(sheet.numbers() * sheet.numbers(column))
    series = sheet.complete(column)
    ids = codes(series)
    levels = [_spelling(level) for level in series.gather(first_rows(ids))]
    if missing := [level for level in levels if level not in step.factors]:
        raise InvalidInput(
            f"factors: none for {show(missing[0])}; {hint(missing[0], step.factors)}"
        )
    return sheet.with_data(sheet.numbers() * np.array([step.factors[v] for v in levels])[ids])


@implements("arithmetic")
def arithmetic(sheet: Sheet, step: steps.Arithmetic, context: Context) -> Sheet:
    """Apply `step.op` row by row to one or two operands, each a column or a number. In a rehearsal,
    a result that made-up data leaves infinite or undefined is replaced by a random one."""

    def operand(given: str | float) -> Floats:
        if isinstance(given, str):
            return sheet.numbers(sheet.column(given))
        return np.full(len(sheet.frame), given, dtype=np.float64)

    given = [step.left] if step.right is None else [step.left, step.right]
    values = _OPERATIONS[step.op](*map(operand, given))
    if step.op in ("add", "subtract"):
        values = snapped(values, np.abs(operand(step.left)))
    last = given[-1]  # The divisor, or what the logarithm is taken of.
    if context.simulation and isinstance(last, str) and sheet.column(last) not in sheet.planned:
        values = np.where(np.isfinite(values), values, context.simulation.uniform(len(values)))
    return sheet.with_data(values, step.as_)


@implements("pair")
def pair(sheet: Sheet, step: steps.Pair, context: Context) -> Sheet:
    """Add a key that joins the levels of two columns in sorted order, as in "a|b"."""
    columns = sheet.keys(step.columns)
    if len(columns) < 2:
        raise InvalidInput("columns: both names mean one column")
    sides = [sheet.complete(column) for column in columns]
    require_comparable(*sides)
    escaped = [s.cast(pl.String).str.replace_all(r"([\\|])", r"\${1}") for s in sides]
    key = pl.concat_str(pl.min_horizontal(escaped), pl.max_horizontal(escaped), separator="|")
    if step.as_ in sheet.frame.columns:
        raise InvalidInput(f"`as` would overwrite the column {show(step.as_)}")
    frame = sheet.frame.with_columns(key.alias(step.as_))
    return replace(sheet, frame=frame, planned=sheet.planned | {step.as_})


def _spelling(level: str | float | bool) -> str:
    """A level as a JSON key would spell it: the number 2.0 is "2"."""
    return as_text(int(level) if isinstance(level, float) and level.is_integer() else level)
