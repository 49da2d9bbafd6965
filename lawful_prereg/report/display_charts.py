"""Figures for endpoints whose steps make a stream of words, a map or a neighbour graph."""

import math
from collections.abc import Callable
from typing import cast

import numpy as np
import polars as pl

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.frame import OTHER, VALUE, meanings
from lawful_prereg.endpoints.pipeline import run_steps
from lawful_prereg.endpoints.steps.word_lists import SHOWN
from lawful_prereg.report.charts import Chart, Curves, Series, Stream, each_group
from lawful_prereg.report.endpoint_charts import endpoint_chart
from lawful_prereg.report.text import level
from lawful_prereg.spec import array_steps, word_steps
from lawful_prereg.spec.endpoints import Endpoint
from lawful_prereg.spec.lock import Lock
from lawful_prereg.spec.results import EndpointResult
from lawful_prereg.spec.steps import Join
from lawful_prereg.text import Json

_MOST_NODES = 300
_MOST_CLASSES = 12


def endpoint_charts(
    lock: Lock, endpoint: Endpoint, entry: Json, load: Callable[[str], pl.DataFrame]
) -> list[Chart]:
    """All figures of an endpoint, from its `entry` in the results: its estimate, and any stream,
    map or graph that its steps make. `load` gives a measurement's rows."""
    result = cast(EndpointResult, entry)
    if "unit_values" not in result:
        return []
    units = pl.DataFrame(result["unit_values"], strict=False)
    name = f"display.{endpoint.id}"
    last = endpoint.steps[-1] if endpoint.steps else None
    displays = []
    if isinstance(last, word_steps.Streams):
        displays = _streams(name, _keys(endpoint, units), last.column, units)
    elif isinstance(last, array_steps.Coordinates) and last.count > 1 and "axis" in units.columns:
        displays = _maps(name, lock, endpoint, units)
    if displays and not (endpoint.pass_if or endpoint.test or endpoint.interval):
        return displays  # A mean of coordinates, or of lists' lengths, says nothing.
    return [endpoint_chart(endpoint, result), *displays, *_graph(name, lock, endpoint, load)]


def _keys(endpoint: Endpoint, units: pl.DataFrame) -> list[str]:
    """The full names of the curve's column and the unit's."""
    given = (*filter(None, [endpoint.over]), *endpoint.units)
    return [meanings(name, units.columns)[0] for name in given]


def _streams(name: str, keys: list[str], along: str, units: pl.DataFrame) -> list[Chart]:
    """A stream graph of the words' weights for each group of units. `along` names the horizontal
    axis: one of the `keys`, or a label of one, as `layer.depth` is."""
    found = meanings(along, keys) or meanings(along.partition(".")[0], keys)
    if not found or not units[found[0]].dtype.is_numeric():
        return []
    over = found[0]

    def panel(title: str, rows: pl.DataFrame) -> Stream:
        lists = [
            dict(entry.rsplit(" ", 1) for entry in words.split(", ") if entry)
            for words in rows[SHOWN]
        ]
        words = dict.fromkeys(word for each in lists for word in each)
        weights = {word: [float(each.get(word, 0)) for each in lists] for word in words}
        return Stream(over, rows[over].to_list(), list(weights), list(weights.values()), title)

    caption = f"Each word's weight along {over}, as the thickness of its band."
    return each_group(name, caption, units, [key for key in keys if key != over], panel)


def _classes(lock: Lock, endpoint: Endpoint) -> dict[str, str]:
    """Each prompt's cluster or family, if those are few enough to tell apart."""
    table = lock.readable[endpoint.from_]
    for name in filter(None, (*endpoint.clusters, table.design.family)):
        for axis in (axis for axis in table.axes if "prompt" in axis.keys):
            for column in meanings(name, axis.labels):
                if len({*axis.labels[column]}) <= _MOST_CLASSES:
                    names = map(level, axis.labels[column])
                    return dict(zip(axis.keys["prompt"], names, strict=True))
    return {}


def _points(places: dict[str, tuple[float, float]], classes: dict[str, str]) -> list[Series]:
    """A series of points for each class, from each node's (x, y) and its class."""
    series = []
    for name in sorted({classes.get(node, "") for node in places}):
        own = [place for node, place in places.items() if classes.get(node, "") == name]
        series.append(Series(name, [x for x, _ in own], [y for _, y in own], "points"))
    return series


def _maps(name: str, lock: Lock, endpoint: Endpoint, units: pl.DataFrame) -> list[Chart]:
    """A scatter plot of the first two coordinates, for each group of units."""
    keys = [key for key in _keys(endpoint, units) if key != "axis"]
    if not keys:
        return []
    point = "prompt" if "prompt" in keys else keys[-1]
    classes = _classes(lock, endpoint)

    def panel(title: str, rows: pl.DataFrame) -> Curves:
        x, y = (dict(rows.filter(axis=n).select(point, VALUE).iter_rows()) for n in (1, 2))
        points = _points({node: (x[node], y[node]) for node in x}, classes)
        return Curves("axis 1", "axis 2", points, title, is_map=True)

    caption = f"Each {point} on the first two axes. It is a display, and tests nothing."
    return each_group(name, caption, units, [key for key in keys if key != point], panel)


def _graph(
    name: str, lock: Lock, endpoint: Endpoint, load: Callable[[str], pl.DataFrame]
) -> list[Chart]:
    """The neighbour graph that the last `nearest` step makes of the prompts, if it can be drawn.
    The results keep no edges, so the steps are redone up to that one."""
    picks = [i for i, step in enumerate(endpoint.steps) if isinstance(step, array_steps.Nearest)]
    if not picks or endpoint.over or any(isinstance(s, Join) for s in endpoint.steps[picks[-1] :]):
        return []
    context = Context.of(lock, load, endpoint.id)
    frame = run_steps(context.source(endpoint), endpoint, range(picks[-1] + 1), context).df
    if not {"prompt", OTHER} <= {*frame.columns}:
        return []
    edges = frame.select("prompt", OTHER).unique(maintain_order=True).rows()
    nodes = sorted({node for edge in edges for node in edge})
    classes = _classes(lock, endpoint)
    prompts = lock.readable[endpoint.from_].levels("prompt")
    if len(nodes) > _MOST_NODES or not {*nodes} <= {*prompts}:
        return []
    places = _rings(nodes, classes)
    series = []
    for alike in (False, True):
        own = [edge for edge in edges if (classes.get(edge[0]) == classes.get(edge[1])) == alike]
        if not own:
            continue
        gap = (0.0, None)  # It breaks the line between two edges.
        ends = [place for a, b in own for place in (places[a], places[b], gap)]
        label = f"{len(own):,} {'within' if alike else 'across'}" if classes else ""
        x = [end[0] for end in ends]
        y = [end[1] for end in ends]
        series.append(Series(label, x, y, "edges" if alike else "faint"))
    caption = "The neighbour graph: a line joins each prompt to those that the steps picked for it."
    return [Chart(name, caption, [Curves("", "", series + _points(places, classes), is_map=True)])]


def _rings(nodes: list[str], classes: dict[str, str]) -> dict[str, tuple[float, float]]:
    """Each node's (x, y): a small ring for each class, on a large one. The data moves no node."""
    names = sorted({classes.get(node, "") for node in nodes})
    places: dict[str, tuple[float, float]] = {}
    radius = 0.7 * math.sin(math.pi / max(len(names), 2))
    for number, name in enumerate(names):
        own = [node for node in nodes if classes.get(node, "") == name]
        centre = np.exp(2j * math.pi * number / len(names))
        ring = centre * (1 + radius * np.exp(2j * math.pi * np.arange(len(own)) / len(own)))
        places |= {node: (z.imag, z.real) for node, z in zip(own, ring.tolist(), strict=True)}
    return places
