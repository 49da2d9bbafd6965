"""Applying steps in order."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from lawful_prereg.endpoints import (
    graph_steps,
    group_steps,
    ranking_steps,
    row_steps,
    text_steps,
    vector_steps,
    word_steps,
)
from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.matching import partners, require_comparable
from lawful_prereg.endpoints.sheet import VALUE, Sheet, codes, first_rows, group_ids
from lawful_prereg.errors import InvalidInput
from lawful_prereg.spec import array_steps, steps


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


def _join(sheet: Sheet, step: steps.Join, context: Context) -> Sheet:
    other = run_pipeline(step, context, f"{context.step}.")
    on = [name for name in context.apart if sheet.find(name) and other.find(name)] + step.on
    joined = other.scalars().gather(partners(sheet, other, on, step.from_))
    return replace(sheet, frame=sheet.frame.with_columns(joined.alias(sheet.fresh(step.as_))))


def _best(sheet: Sheet, step: steps.Best, context: Context) -> Sheet:
    other = run_pipeline(step, context, f"{context.step}.")
    on = [name for name in context.apart if sheet.find(name) and other.find(name)] + step.on
    (theirs,), (own,) = other.keys([step.choose]), sheet.keys([step.choose])
    other.require_one_each([*other.keys(on), theirs], "candidate")
    groups = group_ids(other.frame, other.keys(on))
    badness = -other.numbers() if step.best == "max" else other.numbers()
    order = np.lexsort((codes(other.frame[theirs]), badness, groups))  # The lowest wins a tie.
    winners = replace(other, frame=other.frame[order[first_rows(groups[order])]])
    require_comparable(sheet.frame[own], other.frame[theirs])
    if lacking := {*other.frame[theirs]} - {*sheet.frame[own]}:
        raise InvalidInput(f"{step.from_} could choose {own} {min(lacking)}, which these rows lack")
    chosen = winners.frame[theirs].gather(partners(sheet, winners, on, step.from_))
    dropped = {column for column in sheet.planned if own in (column, column.partition(".")[0])}
    frame = sheet.frame.filter(sheet.frame[own] == chosen).drop(dropped, strict=False)
    return replace(sheet, frame=frame, planned=sheet.planned - dropped)


def _project(sheet: Sheet, step: steps.Project, context: Context) -> Sheet:
    fit = run_pipeline(step, context, f"{context.step}.")
    return vector_steps.project(sheet, fit, step, context)


def _stack(sheet: Sheet, step: steps.Stack, context: Context) -> Sheet:
    path, sheets = context.step, {step.name: sheet}
    for name, pipeline in sorted(step.others.items()):
        sheets[name] = run_pipeline(pipeline, context, f"{path}.{name}.")
    parts = list(sheets.values())
    shared = [c for c in sheet.frame.columns if all(c in part.planned for part in parts)]
    if any(part.holds_vectors for part in parts):  # Zeros change no length and no angle.
        stores = [part.vectors() for part in parts]
        width = max(store.shape[1] for store in stores)
        store = np.vstack([np.pad(s, ((0, 0), (0, width - s.shape[1]))) for s in stores])
    for part, column in itertools.product(parts, [*shared, VALUE]):
        require_comparable(sheet.frame[column], part.frame[column])
    frames = [
        part.frame.select(*shared, VALUE, pl.lit(name).alias(part.fresh(step.as_)))
        for name, part in sheets.items()
    ]
    stacked = Sheet(pl.concat(frames, how="vertical_relaxed"), frozenset([*shared, step.as_]))
    return stacked.with_vectors(store) if sheet.holds_vectors else stacked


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
    steps.Best: _best,
    steps.Project: _project,
    steps.Stack: _stack,
    array_steps.Normalize: vector_steps.normalize,
    array_steps.Center: vector_steps.center,
    array_steps.Pairwise: vector_steps.pairs,
    array_steps.NearestCentroid: vector_steps.classify,
    array_steps.Probe: vector_steps.classify,
    array_steps.Embed: vector_steps.embed,
    array_steps.Coordinates: vector_steps.coordinates,
    array_steps.TextVectors: text_steps.text_vectors,
    array_steps.WordVectors: text_steps.word_vectors,
    array_steps.Nearest: ranking_steps.nearest,
    array_steps.Retrieval: ranking_steps.retrieval,
    array_steps.Residuals: ranking_steps.residuals,
    array_steps.AdjustedRand: ranking_steps.adjusted_rand,
    array_steps.Split: graph_steps.split,
    array_steps.GraphSimilarity: graph_steps.graph_similarity,
    array_steps.MatchGraphs: graph_steps.match_graphs,
    **word_steps.STEPS,
}
