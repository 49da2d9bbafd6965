"""Applying steps in order."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from lawful_prereg.endpoints import group_steps, row_steps, word_steps
from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.matching import require_comparable
from lawful_prereg.endpoints.sheet import VALUE, Sheet, group_ids
from lawful_prereg.errors import InvalidInput
from lawful_prereg.spec import steps
from lawful_prereg.stats.arrays import Undefined


def run_pipeline(pipeline: steps.Pipeline, context: Context, path: str = "") -> Sheet:
    return run_steps(context.source(pipeline), pipeline, range(len(pipeline.steps)), context, path)


def run_steps(
    sheet: Sheet, pipeline: steps.Pipeline, numbers: range, context: Context, path: str = ""
) -> Sheet:
    for number in numbers:
        step, name = pipeline.steps[number], f"{path}steps[{number}]"
        context.step = name
        try:
            with np.errstate(all="ignore"):  # A step's result is checked to be finite.
                sheet = _STEPS[type(step)](sheet, step, context)
        except InvalidInput as error:
            place = f"steps[{number}] ({step.step})"
            raise type(error)(*(f"{place}: {problem}" for problem in error.problems)) from None
        context.columns.setdefault(f"{name} {step.step}", sheet.frame.columns)
    return sheet


def require_one_each(sheet: Sheet, columns: list[str], what: str) -> None:
    ids = group_ids(sheet.frame, columns)
    if (crowded := np.bincount(ids)[ids] > 1).any():
        rows = sheet.frame.filter(ids == ids[crowded][0])
        varying = [c for c in rows.columns if c in sheet.planned and rows[c].n_unique() > 1]
        raise InvalidInput(
            f"the {what} {sheet.locate(pl.Series(crowded), columns)} has {len(rows)} values, "
            f"which differ in {', '.join(varying) or 'no column'}; add a step that leaves one, "
            "such as a mean by it"
        )


def _join(sheet: Sheet, step: steps.Join, context: Context) -> Sheet:
    other = run_pipeline(step, context, f"{context.step}.")
    on = [name for name in context.apart if sheet.find(name) and other.find(name)] + step.on
    sides = [[side.keys([name])[0] for name in on] for side in (sheet, other)]
    require_one_each(other, sides[1], "joined key")
    both = pl.DataFrame({"row": np.arange(len(sheet.frame) + len(other.frame))})
    for number, (left, right) in enumerate(zip(*sides, strict=True)):
        require_comparable(sheet.frame[left], other.frame[right])
        keys = [sheet.frame[left].to_frame("key"), other.frame[right].to_frame("key")]
        both = both.with_columns(pl.concat(keys, how="vertical_relaxed")["key"].alias(str(number)))
    ids, own = group_ids(both, both.columns[1:]), len(sheet.frame)
    partner = np.full(ids.max() + 1, -1)
    partner[ids[own:]] = np.arange(len(other.frame))
    if (alone := partner[ids[:own]] < 0).any():
        raise Undefined(f"{sheet.locate(pl.Series(alone), sides[0])} has no row in {step.from_}")
    joined = other.frame[VALUE].gather(partner[ids[:own]]).alias(sheet.fresh(step.as_))
    return replace(sheet, frame=sheet.frame.with_columns(joined))


_STEPS: dict[type, Callable[[Sheet, Any, Context], Sheet]] = {
    steps.Where: row_steps.where,
    steps.Indicator: row_steps.indicator,
    steps.Threshold: row_steps.threshold,
    steps.Multiply: row_steps.multiply,
    steps.Arithmetic: row_steps.arithmetic,
    steps.Pair: row_steps.pair,
    steps.Aggregate: group_steps.aggregate,
    steps.Contrast: group_steps.contrast,
    steps.Along: group_steps.along,
    steps.Calibrate: group_steps.calibrate,
    steps.Join: _join,
    **word_steps.STEPS,
}
