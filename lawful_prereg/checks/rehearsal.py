"""The rehearsal: every endpoint is run on the planned rows, with simulated values."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import polars as pl

from lawful_prereg.checks.rehearsed import RehearsedEndpoint
from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.evaluate import Evaluation, Point, evaluate, select
from lawful_prereg.endpoints.verdicts import adjust_families
from lawful_prereg.errors import InvalidInput, Problems, hint, show
from lawful_prereg.spec.base import repeated
from lawful_prereg.spec.endpoints import LEAST, Endpoint, EndpointSet
from lawful_prereg.spec.inference import TwoGroups
from lawful_prereg.spec.lock import Column, Table
from lawful_prereg.spec.prompts import Item
from lawful_prereg.spec.steps import listed
from lawful_prereg.stats import METHODS
from lawful_prereg.stats.arrays import Undefined
from lawful_prereg.stats.intervals import clopper_pearson
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.frames import DTYPES, PlannedRows, sorted_by_key

_TRIES = 5
"""Simulated values can be degenerate by chance; a design is so every time."""
_RESAMPLES = 2000
VECTOR_WIDTH = 32
"""Of every simulated vector."""
T = TypeVar("T")


@dataclass
class Rehearsal:
    contexts: dict[str, Context] = field(default_factory=dict)
    evaluations: dict[str, Evaluation] = field(default_factory=dict)
    reports: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each endpoint: each step's columns, the units, and the smallest p."""
    endpoints: dict[str, RehearsedEndpoint] = field(default_factory=dict)
    """Those that passed the rehearsal."""


def rehearse(
    spec: EndpointSet,
    tables: Mapping[str, Table],
    problems: Problems,
    prompts: Sequence[Item] = (),
    cohorts: Mapping[str, list[str]] | None = None,
    methods: Mapping[str, int] = METHODS,
) -> Rehearsal:
    """Add to `problems` whatever would crash the analysis or leave it unable to pass."""
    planned = functools.cache(
        lambda name: sorted_by_key(PlannedRows(tables[name]).frame(), tables[name])
    )
    rehearsal, texts = Rehearsal(), {item.id: item.content for item in prompts}

    def attempt(name: str, work: Callable[[Context], T], guesses: Mapping[str, Column]) -> T:
        for number in range(_TRIES):
            stream = Stream("rehearsal", number)

            def load(measurement: str, stream: Stream = stream) -> pl.DataFrame:
                return _simulated(planned(measurement), tables[measurement], stream, guesses)

            context = Context(tables, load, {}, stream, texts, cohorts or {}, methods)
            rehearsal.contexts[name] = context
            try:
                return work(context)
            except Undefined as error:
                failure = error
        raise failure

    for problem in _references(spec):
        problems.add(problem)
    for endpoint in spec.items:
        with problems.at(f"endpoint {endpoint.id}"):
            work = functools.partial(evaluate, _quicker(endpoint), seed=0)
            rehearsal.evaluations[endpoint.id] = attempt(
                endpoint.id, work, guessed_levels(endpoint)
            )
    for selection in spec.selections:
        with problems.at(f"selection {selection.id}"):
            attempt(selection.id, functools.partial(select, selection), {})
    adjust_families(spec, rehearsal.evaluations, best=True)
    for endpoint in spec.items:
        if evaluation := rehearsal.evaluations.get(endpoint.id):
            with problems.at(f"endpoint {endpoint.id}"):
                if found := [
                    p for point in evaluation.judged for p in _unreachable(endpoint, point)
                ]:
                    raise InvalidInput(*found)
                context = rehearsal.contexts[endpoint.id]
                rehearsal.endpoints[endpoint.id] = RehearsedEndpoint(
                    endpoint, context, evaluation, planned
                )
            steps = rehearsal.contexts[endpoint.id].columns
            rehearsal.reports[endpoint.id] = {"steps": steps} | _outlook(evaluation)
    return rehearsal


def _references(spec: EndpointSet) -> Iterator[str]:
    ids = [item.id for item in spec.pipelines] + [rule.id for rule in spec.rules]
    for name in repeated(map(str.lower, ids)):
        yield f"the id {show(name)} is given to more than one endpoint, rule or selection"
    for name in repeated(name for family in spec.families for name in family.endpoints):
        yield f"the endpoint {name} is in more than one family"
    tested = [endpoint.id for endpoint in spec.items if endpoint.test]
    for family in spec.families:
        for name in sorted({*family.endpoints} - {*tested}):
            yield f"family {family.id}: {name} is no endpoint with a test; {hint(name, tested)}"
    ruled = [endpoint.id for endpoint in spec.items if endpoint.pass_if]
    for rule in spec.rules:
        for name in sorted({*(rule.all or rule.any or ())} - {*ruled}):
            yield f"rule {rule.id}: {name} is no earlier rule or endpoint with pass_if; " + hint(
                name, ruled
            )
        ruled.append(rule.id)


def _quicker(endpoint: Endpoint) -> Endpoint:
    if not endpoint.interval:
        return endpoint
    interval = endpoint.interval.model_copy(update={"resamples": _RESAMPLES})
    return endpoint.model_copy(update={"interval": interval})


def guessed_levels(endpoint: Endpoint) -> dict[str, Column]:
    """Levels for a group column that is data and declares none."""
    if not isinstance(groups := endpoint.statistic, TwoGroups):
        return {}
    levels = listed(groups.high) + listed(groups.low)
    kinds = {str: "string", int: "integer"}
    if len(types := {type(level) for level in levels}) > 1 or not types <= kinds.keys():
        return {}
    return {groups.column: Column.model_validate({"type": kinds[types.pop()], "levels": levels})}


def _simulated(
    planned: pl.DataFrame, table: Table, stream: Stream, guesses: Mapping[str, Column]
) -> pl.DataFrame:
    columns = []
    for name in table.values:
        if (column := table.columns[name]).type == "vector":
            columns.append(
                pl.Series(
                    name, stream.normal(len(planned) * VECTOR_WIDTH).reshape(-1, VECTOR_WIDTH)
                )
            )
            continue
        draws = stream.uniform(len(planned))
        guess = guesses.get(name, column)
        levels = column.levels or (guess.levels if guess.type == column.type else None)
        levels = levels or {"string": ["a", "b", "c"], "boolean": [False, True]}.get(column.type)  # type: ignore[assignment]
        if levels:  # Dealt evenly, so that every level is there if it can be.
            values = pl.Series(levels, dtype=DTYPES[column.type]).gather(
                draws.argsort() % len(levels)
            )
        else:
            values = pl.Series(draws if column.type == "number" else (draws * 1e6).astype(np.int64))
        columns.append(values.alias(name))
    return planned.hstack(columns)


def _unreachable(endpoint: Endpoint, point: Point) -> Iterator[str]:
    rules, units = endpoint.pass_if, f"{point.independent} independent units"
    if point.tested and "p" in rules:
        least = point.p_adjusted or point.tested.smallest
        if not _reachable(endpoint, "p", least, 1):
            yield (
                f"pass_if.p {rules['p']} cannot be reached: with {units} this test gives "
                f"p >= {least:.4g}{' after adjustment' if point.p_adjusted else ''}; add units"
            )
    least_value = LEAST.get(endpoint.statistic.method)
    for name in ("estimate", "lower", "upper"):
        if name not in rules:
            continue
        low, high = (-math.inf, math.inf) if least_value is None else (least_value, 1.0)
        interval, limits = endpoint.interval, point.limits
        if name != "estimate" and interval and limits:
            if interval.method == "clopper_pearson":
                extremes = (
                    clopper_pearson(k, point.units, interval.level) for k in (0, point.units)
                )
                low, high = (getattr(extreme, name) for extreme in extremes)
            elif limits.best and not limits.too_few:
                low, high = (low, limits.best[0]) if name == "lower" else (limits.best[1], high)
            elif limits.too_few or (not limits.degenerate and getattr(limits, name) is None):
                yield (
                    f"pass_if.{name} cannot be reached: {units}, or the fewest in one group, are "
                    f"too few to bound a {interval.method} interval; add units"
                )
        if not _reachable(endpoint, name, low, high):
            yield (
                f"pass_if.{name} {rules[name]} cannot be reached: with {units} it lies between "
                f"{low:.4g} and {high:.4g}"
            )


def _reachable(endpoint: Endpoint, name: Any, low: float, high: float) -> bool:
    bounds = endpoint.pass_if[name]
    marks = [low, high, *(min(max(bound, low), high) for _, bound in bounds.limits())]
    return any(bounds.holds(a if a == b else (a + b) / 2) for a in marks for b in marks)


def _outlook(evaluation: Evaluation) -> dict[str, Any]:
    point = min(evaluation.judged, key=lambda point: point.independent)
    least = (point.p_adjusted or point.tested.smallest) if point.tested else None
    unlimited = least is not None and least < 1e-300  # A test in closed form has no floor.
    return {"units": point.independent, "smallest_p": None if unlimited else least}
