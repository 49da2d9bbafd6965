"""Figures of the pooled law measurements in the results, chosen by their columns."""

from collections.abc import Iterator
from typing import Any

from lawful_prereg.endpoints.verdicts import Json
from lawful_prereg.report.charts import Chart, Curves, Grid, Series, Strip, Strips
from lawful_prereg.report.text import level


def circuit_charts(name: str, found: Json) -> list[Chart]:
    return [
        Chart(f"measurement.{name}.{c.name}", f"{c.caption} Test recordings, pooled.", c.panels)
        for c in _charts(found["pooled"])
    ]


def _charts(rows: list[Json]) -> Iterator[Chart]:
    def column(name: str) -> list[Any]:
        return [row[name] for row in rows]

    def defined(*names: str) -> list[str]:
        return [name for name in names if any(row.get(name) is not None for row in rows)]

    if curves := defined("network", "circuit", "complement"):
        series = [Series(name, column("alpha"), column(name)) for name in curves]
        series.append(Series("law", column("alpha"), column("law"), "reference"))
        caption = "The slope of the response against alpha, beside the law's."
        yield Chart("slopes", caption, [Curves("alpha", "slope", series)])
    if defined("delta_suf"):
        yield from _by_tau([row for row in rows if row["delta_suf"] is not None])
    if parts := defined("delta_qk", "delta_val", "delta_both"):
        values = [[row[part] for part in parts] for row in rows]
        grid = Grid("patched", "head", parts, _marked(rows, "head"), values, "score lost")
        caption = "The score lost when a head's pattern, values or both are patched."
        yield Chart("attention", f"{caption} A star marks the circuit.", [grid])
    if defined("r2"):
        sites = zip(_marked(rows, "site"), column("r2"), strict=True)
        strips = [Strip(site, [r2]) for site, r2 in sites if r2 is not None]
        caption = "How much of the law's state a probe explains. A star marks the circuit."
        yield Chart("probes", caption, [Strips("R²", strips)])


def _marked(rows: list[Json], key: str) -> list[str]:
    return [f"{'★ ' * bool(row['in_circuit'])}{row[key]}" for row in rows]


def _by_tau(rows: list[Json]) -> Iterator[Chart]:
    taus, members = [row["tau"] for row in rows], [row["components"].split() for row in rows]
    if names := sorted({name for each in members for name in each}):
        values = [[1 if name in each else None for each in members] for name in names]
        grid = Grid("tau", "component", list(map(level, taus)), names, values, "")
        yield Chart("circuit", "The components of the circuit at each tau.", [grid])
    series = [
        Series(name, taus, [row[name] for row in rows])
        for name in ("delta_suf", "delta_nec", "random_suf", "random_nec")
    ]
    series.append(Series("m0", taus, [row["m0"] for row in rows], "reference"))
    caption = "Sufficiency and necessity by tau, against sources from other recordings."
    yield Chart("scores", caption, [Curves("tau", "score lost", series)])
