"""Matching a user's table to the columns and keys that were frozen."""

import unicodedata
from typing import Any

import polars as pl

from lawful_prereg.errors import InvalidInput, Problems, hint, show
from lawful_prereg.spec.lock import TablePlan
from lawful_prereg.store.cells import typed
from lawful_prereg.store.frames import PlannedRows, schema
from lawful_prereg.store.rows import Rows

_ROW = "\0row"
"""The column of row numbers, under a name that no user's column has."""


def match_to_plan(rows: Rows, table: TablePlan) -> dict[str, list[Any]]:
    """Match a user's rows to a frozen table by their keys, and give the value columns in the
    planned order of rows. Refuses any row or column that is missing, repeated or was not frozen."""
    problems = Problems()
    names = table.keys + table.values
    columns: dict[str, list[Any]] = {}
    for name in names:
        with problems.at():
            allowed = table.columns[name].levels or table.levels(name)
            kind = table.columns[name].type
            assert kind != "vector"  # An attached table cannot declare one.
            cells = typed(rows, rows.column(name), kind)
            columns[name] = _as_levels(rows, name, cells, allowed) if allowed else cells
    if extra := sorted(rows.columns.keys() - {rows.find(name) for name in names}):
        problems.add(f"the columns {show(extra)} were not frozen; remove them")
    problems.raise_any()

    given = pl.DataFrame(columns, schema=schema(table, names)).with_row_index(_ROW)
    planned = PlannedRows(table).frame(labels=False)
    is_first = given.select(pl.struct(table.keys).is_first_distinct()).to_series()
    repeated = given.filter(~is_first)
    unplanned = given.join(planned, on=table.keys, how="anti").sort(_ROW)
    for found, problem in ((repeated, "again"), (unplanned, "though it was not frozen")):
        if len(found):
            key = show(found.select(table.keys).row(0, named=True))
            problems.add(f"{rows.place(found[_ROW][0])}: has the key {key} {problem}")
    ordered = planned.join(given, on=table.keys, how="left", maintain_order="left")
    missing = ordered.filter(ordered[_ROW].is_null())
    if len(missing):
        key = show(missing.select(table.keys).row(0, named=True))
        problems.add(f"{len(missing):,} frozen rows are missing, such as {key}")
    problems.raise_any()
    return ordered.select(table.values).to_dict(as_series=False)


def _as_levels(rows: Rows, name: str, cells: list[Any], levels: list[Any]) -> list[Any]:
    """Replace each cell of the column `name` by the frozen level that it spells. Case and the
    encoding of accents may differ, so long as only one level then fits."""
    exact = {level: level for level in levels}
    folded: dict[str, Any] = {}  # None where two levels fold alike.
    for level in levels:
        folded[_folded(level)] = None if _folded(level) in folded else level
    found = [exact[cell] if cell in exact else folded.get(_folded(cell)) for cell in cells]
    if None in found:
        row = found.index(None)
        cell = cells[row]
        raise InvalidInput(
            f"{rows.place(row)}: {name} {show(cell)} was not frozen; {hint(cell, levels[:1000])}"
        )
    return found


def _folded(cell: Any) -> str:
    return unicodedata.normalize("NFC", str(cell).casefold())
