"""Figures of the pooled law measurements in the results, chosen by their columns."""

from collections.abc import Iterator
from typing import Any

from lawful_prereg.report.charts import Chart, Curves, Grid, Series, Strip, Strips
from lawful_prereg.report.text import level
from lawful_prereg.text import Json


def circuit_charts(name: str, found: Json, components: list[str]) -> list[Chart]:
    rows = found["pooled"]
    charts = [
        Chart(f"measurement.{name}.{c.name}", f"{c.caption} Test recordings, pooled.", c.panels)
        for c in _charts(rows)
    ]
    if (search := found.get("search")) and search["circuits"]:
        caption = "The circuit that the search recordings gave at each tau."
        charts.insert(
            0, Chart(f"measurement.{name}.circuit", caption, [_members(search, components)])
        )
    return charts


def _members(search: Json, names: list[str]) -> Grid:
    circuits = [circuit["components"] for circuit in search["circuits"]]
    values = [[int(name in circuit) for circuit in circuits] for name in names]
    taus = [level(circuit["tau"]) for circuit in search["circuits"]]
    return Grid("tau", "component", taus, names, values, "")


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
        yield _by_tau([row for row in rows if row["delta_suf"] is not None])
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


def _by_tau(rows: list[Json]) -> Chart:
    taus = [row["tau"] for row in rows]
    series = [
        Series(name, taus, [row[name] for row in rows])
        for name in ("delta_suf", "delta_nec", "random_suf", "random_nec")
    ]
    series.append(Series("m0", taus, [row["m0"] for row in rows], "reference"))
    caption = "Sufficiency and necessity by tau, against sources from other recordings."
    return Chart("scores", caption, [Curves("tau", "score lost", series)])
