"""Figures of a measurement's rows, chosen by the keys and columns of its table."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import polars as pl

from lawful_prereg.endpoints.sheet import meanings
from lawful_prereg.report.charts import Chart, Curves, Grid, Panel, Series
from lawful_prereg.report.text import level
from lawful_prereg.spec.lock import Lock, Table
from lawful_prereg.spec.steps import Multiply, Pipeline

T = TypeVar("T")
_MOST_PANELS, _MOST_LINES, _MOST_TOKENS, _MOST_LAYERS = 6, 8, 10, 16
_CONTROLS = 6
"""So many directions with one label are drawn in grey."""
_MEAN = "\0mean"


def measurement_charts(lock: Lock, name: str, load: Callable[[], pl.DataFrame]) -> list[Chart]:
    """`load` is called only if there is something to draw."""
    table = lock.tables[name]
    keys, readers = {*table.keys}, [p for p in lock.endpoints.pipelines if p.from_ == name]
    numeric = [v for v in table.values if table.columns[v].type in ("number", "integer")]
    read = [column for p in readers for column in meanings(p.value, numeric)]
    value = next((v for v in ("margin", "rank", *read) if v in numeric), None)
    charts: Iterator[Chart] = iter(())
    if {"prompt", "position", "layer", "lens", "rank"} <= keys and {"text", "logit"} <= {
        *table.values
    }:
        charts = _lens_grids(load().filter(pl.col("rank") == 1))
    elif {"prompt", "donor", "layer"} <= keys and {"margin", "clean_margin"} <= {*numeric}:
        charts = _patching(load(), table)
    elif value and "direction" in keys and _is_scale(table, "dose"):
        charts = _dose_response(load(), table, value, readers)
    elif value and _is_scale(table, "layer"):
        charts = _layer_curves(load(), table, value, readers)
    return [Chart(f"measurement.{name}.{c.name}", c.caption, c.panels) for c in charts]


def _is_scale(table: Table, key: str) -> bool:
    return len(table.levels(key)) > 1 and table.columns[key].type in ("number", "integer")


def _varying(table: Table, *keys: str) -> list[str]:
    return [key for key in keys if len(table.levels(key)) > 1]


def _groups(frame: pl.DataFrame, by: Sequence[str]) -> list[tuple[str, pl.DataFrame]]:
    """Each group with a title, in the planned order."""
    if not by:
        return [("", frame)]
    return [
        (", ".join(f"{c.rpartition('.')[2]} {level(v)}" for c, v in zip(by, at, strict=True)), part)
        for at, part in frame.group_by(by, maintain_order=True)
    ]


def _first(items: list[T], most: int, noun: str) -> tuple[list[T], str]:
    return items[:most], f" The first {most} of {len(items):,} {noun}." * (len(items) > most)


def _means(frame: pl.DataFrame, by: list[str], value: pl.Expr) -> pl.DataFrame:
    return frame.group_by(by, maintain_order=True).agg(value.alias(_MEAN))


def _line(label: str, frame: pl.DataFrame, x: str, value: pl.Expr) -> Series:
    means = _means(frame, [x], value).sort(x)
    return Series(label, means[x].to_list(), means[_MEAN].to_list())


def _over(table: Table, *shown: str) -> str:
    rest = [key for key in _varying(table, *table.keys) if key not in shown]
    counts = [f"every {key} ({len(table.levels(key)):,})" for key in rest]
    return f" over {' and '.join(counts)}" if counts else ""


def _signs(table: Table, readers: list[Pipeline]) -> list[str]:
    """The label by which an endpoint turns values round. A mean across it would cancel."""
    steps = [step for pipeline in readers for step in pipeline.steps if isinstance(step, Multiply)]
    found = [column for step in steps for column in meanings(step.column, table.planned)]
    return [column for column in found if column.startswith("prompt.")][:1]


def _dose_response(
    frame: pl.DataFrame, table: Table, value: str, readers: list[Pipeline]
) -> Iterator[Chart]:
    labels = [c for c in table.planned if c.startswith("direction.") and frame[c].n_unique() > 1]
    label = min(
        labels, key=lambda c: (frame[c].has_nulls(), frame[c].n_unique()), default="direction"
    )

    def panel(title: str, part: pl.DataFrame, x: str, y: str, statistic: pl.Expr) -> Panel:
        series = []
        for (name,), group in part.group_by(label, maintain_order=True):
            members = group.partition_by("direction", maintain_order=True)
            lines = [_line(level(name), member, x, statistic) for member in members]
            for line in lines if len(lines) >= _CONTROLS else ():
                line.label, line.style = f"{line.label} ({len(lines)})", "faint"
            series += lines
        return Curves(x, y, series, title)

    doses, signs = table.levels("dose"), _signs(table, readers)
    base = min(doses, key=abs)
    rest = [key for key in table.keys if key != "dose"]
    change = pl.col(value) - pl.col(value).filter(pl.col("dose") == base).mean().over(rest)
    frame, mean = frame.with_columns(change), pl.col(value).mean()
    layers = _varying(table, "layer")
    apart = layers if len(_groups(frame, signs + layers)) <= _MOST_PANELS else []
    parts, cut = _first(_groups(frame, signs + apart), _MOST_PANELS, "groups")
    yield Chart(
        "dose",
        f"Dose response: the mean change in {value} from dose {base:g}"
        f"{_over(table, 'dose', 'direction', *apart)}. Each line is one direction.{cut}",
        [panel(title, part, "dose", f"change in {value}", mean) for title, part in parts],
    )
    if _is_scale(table, "layer"):
        high, low = (pl.col(value).filter(pl.col("dose") == f(doses)).mean() for f in (max, min))
        parts, cut = _first(_groups(frame, signs), _MOST_PANELS, "groups")
        yield Chart(
            "layers",
            f"By layer: the mean {value} at dose {max(doses):g} minus that at {min(doses):g}"
            f"{_over(table, 'dose', 'direction', 'layer')}. Each line is one direction.{cut}",
            [panel(t, part, "layer", f"contrast of {value}", high - low) for t, part in parts],
        )


def _layer_curves(
    frame: pl.DataFrame, table: Table, value: str, readers: list[Pipeline]
) -> Iterator[Chart]:
    by = _varying(table, "lens", "direction", "site")[:1]
    ranks = value == "rank" and bool((frame[value] >= 1).all())
    word, statistic = (
        ("median", pl.col(value).median()) if ranks else ("mean", pl.col(value).mean())
    )
    parts, cut = _first(_groups(frame, _signs(table, readers)), _MOST_PANELS, "groups")
    panels: list[Panel] = []
    for title, part in parts:
        lines, more = _first(_groups(part, by), _MOST_LINES, "lines")
        series = [_line(n.partition(" ")[2], rows, "layer", statistic) for n, rows in lines]
        panels.append(Curves("layer", f"{word} {value}", series, title, ranks))
    caption = f"By layer: the {word} {value}{_over(table, 'layer', *by)}.{cut}{more}"
    yield Chart("layers", caption, panels)


def _places(frame: pl.DataFrame, key: str) -> list[Any]:
    levels = frame[key].unique(maintain_order=True)
    return (levels.sort() if levels.dtype.is_numeric() else levels).to_list()


def _cells(frame: pl.DataFrame, y: str, x: str, column: str, absent: Any = None) -> list[list[Any]]:
    found = {(row, at): value for row, at, value in frame.select(y, x, column).iter_rows()}
    across = _places(frame, x)
    return [[found.get((row, at), absent) for at in across] for row in _places(frame, y)]


def _patching(frame: pl.DataFrame, table: Table) -> Iterator[Chart]:
    """Changes are absolute, since donors push different prompts in opposite directions."""
    change = (pl.col("margin") - pl.col("clean_margin")).abs().mean()
    y, *rest = _varying(table, "head", "position", "site", "rule") or ["donor"]
    apart = [key for key in rest if key in ("site", "rule")]
    parts, cut = _first(_groups(frame, apart), _MOST_PANELS, "groups")
    panels: list[Panel] = []
    for title, part in parts:
        means = _means(part, [y, "layer"], change)
        columns = list(map(level, _places(means, "layer")))
        rows = ["all" if place is None else level(place) for place in _places(means, y)]
        values = _cells(means, y, "layer", _MEAN)
        panels.append(Grid("layer", y, columns, rows, values, "|change|", title=title))
    over = _over(table, "layer", y, "donor", *apart)
    yield Chart("patching", f"Patching: the mean absolute change in margin{over}.{cut}", panels)


def _lens_grids(frame: pl.DataFrame) -> Iterator[Chart]:
    """The first prompt's last positions; or the first prompts, where each has one position."""
    prompts, layers = frame["prompt"].unique(maintain_order=True), _places(frame, "layer")
    first = frame.filter(pl.col("prompt") == prompts[0])
    if len(positions := _places(first, "position")) > 1:
        x, frame = "position", first.filter(pl.col("position").is_in(positions[-_MOST_TOKENS:]))
        where = f"the prompt {prompts[0]}"
        cut = f" The last {_MOST_TOKENS} of {len(positions):,} positions." * (
            len(positions) > _MOST_TOKENS
        )
    else:
        shown, cut = _first(prompts.to_list(), _MOST_TOKENS, "prompts")
        x, frame, where = "prompt", frame.filter(pl.col("prompt").is_in(shown)), "each prompt"
    kept = layers[:: -(-len(layers) // _MOST_LAYERS)]
    cut += f" {len(kept)} of {len(layers)} layers, evenly spaced." * (len(kept) < len(layers))
    frame = frame.filter(pl.col("layer").is_in(kept))
    names = "position.token" if x == "position" and "position.token" in frame.columns else x
    columns = [level(frame.filter(pl.col(x) == at)[names][0]) for at in _places(frame, x)]
    family = "lens.name" if "lens.name" in frame.columns else "lens"
    lenses = frame.group_by(family, maintain_order=True).agg(pl.col("lens").first().alias(_MEAN))
    for number, lens in enumerate(itertools.islice(lenses[_MEAN], _MOST_PANELS), 1):
        part = frame.filter(pl.col("lens") == lens)
        values, texts = _cells(part, "layer", x, "logit"), _cells(part, "layer", x, "text", "")
        rows = list(map(level, kept))
        grid = Grid(
            x, "layer", columns, rows[::-1], values[::-1], "logit", texts[::-1], level(lens)
        )
        caption = f"The top token through the lens {lens} at each layer, for {where}.{cut}"
        yield Chart(f"tokens-{number}", caption, [grid])
