"""One endpoint or selection, from rows to numbers."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.curve import Curve, build_curve
from lawful_prereg.endpoints.infer import interval_of, tests_of
from lawful_prereg.endpoints.pipeline import run_pipeline
from lawful_prereg.endpoints.sample import draw_sample
from lawful_prereg.endpoints.sheet import VALUE, Sheet
from lawful_prereg.spec.endpoints import Endpoint, Selection
from lawful_prereg.stats.arrays import Undefined, tie_codes
from lawful_prereg.stats.intervals import Limits
from lawful_prereg.stats.stream import Stream
from lawful_prereg.stats.tails import Tested


@dataclass
class Point:
    """An endpoint at one level of its curve, or the whole of one that has none."""

    level: Any
    estimate: float
    units: int
    independent: int
    limits: Limits | None
    without: list[dict[str, Any]] | None
    tested: Tested | None = None
    p_adjusted: float | None = None


@dataclass
class Evaluation:
    curve: Curve
    points: list[Point]
    excluded: dict[str, int]
    judged: list[Point] = field(default_factory=list)
    """The points to which the rule applies: all, or the best under a test of the maximum."""


def evaluate(endpoint: Endpoint, context: Context, seed: int) -> Evaluation:
    curve = build_curve(endpoint, context)
    points = []
    for level, part, sample in zip(curve.levels, curve.parts, curve.samples, strict=True):
        estimate, stream = sample.statistic.estimate(), Stream(seed, endpoint.id, "interval")
        spec = endpoint.interval
        limits = interval_of(sample, spec, stream, context.methods) if spec else None
        without = _leave_out(part, endpoint, endpoint.leave_out) if endpoint.leave_out else None
        units = len(sample.sheet.frame)
        points.append(Point(level, estimate, units, sample.independent, limits, without))
    evaluation = Evaluation(curve, points, dict(context.excluded), points)
    if endpoint.test:
        results = tests_of(endpoint, endpoint.test, curve, context, seed)
        evaluation.judged = [points[results[0].best]] if endpoint.maximum else points
        for point, tested in zip(evaluation.judged, results, strict=True):
            point.tested = tested
    return evaluation


def _leave_out(sheet: Sheet, endpoint: Endpoint, name: str) -> list[dict[str, Any]]:
    series = sheet.complete(*sheet.keys([name]))
    if series.n_unique() < 2:
        raise Undefined(f"leave_out: {series.name} has only one level")

    def estimate(level: Any) -> float | None:
        try:
            return draw_sample(sheet.rows(series != level), endpoint).statistic.estimate()
        except Undefined:
            return None

    return [{"without": level, "estimate": estimate(level)} for level in series.unique().sort()]


def unit_values(endpoint: Endpoint, curve: Curve) -> pl.DataFrame:
    """The values, with every column that the statistic, interval and test read."""
    read = [
        "words",
        *endpoint.clusters,
        endpoint.leave_out,
        endpoint.statistic_column,
        *(endpoint.interval.strata if endpoint.interval else ()),
        *endpoint.blocks,
    ]
    found = (curve.sheet.find(name) for name in read if name)
    return curve.sheet.frame.select(list(dict.fromkeys([*curve.keys, *filter(None, found), VALUE])))


def select(selection: Selection, context: Context) -> dict[str, Any]:
    sheet = run_pipeline(selection, context)
    (column,) = sheet.keys([selection.choose])
    sheet.require_one_each([column], "candidate")
    sheet = replace(sheet, frame=sheet.frame.sort(column))
    names, values = sheet.complete(column).to_list(), sheet.numbers()
    ranks = tie_codes(values if selection.best == "max" else -values)
    if selection.require:
        ranks = np.where([selection.require.holds(v) for v in values.tolist()], ranks, -1)
    best = [names[i] for i in np.flatnonzero((ranks == ranks.max()) & (ranks >= 0))]
    undecided = not best or (len(best) > 1 and selection.ties == "none")
    return {
        "chosen": None if undecided else best[-1 if selection.ties == "highest" else 0],
        "tied": best if len(best) > 1 else [],
        "candidates": {column: names, VALUE: values.tolist()},
    }
