"""Matching a user's table to the columns and keys that were frozen."""

import unicodedata
from typing import Any

import polars as pl

from lawful_prereg.errors import InvalidInput, Problems, hint, show
from lawful_prereg.spec.lock import Table
from lawful_prereg.store.cells import typed
from lawful_prereg.store.frames import PlannedRows, schema
from lawful_prereg.store.rows import Rows

_ROW = "\0row"


def match_to_plan(rows: Rows, table: Table) -> dict[str, list[Any]]:
    """The value columns in the planned order of rows. Anything more or less is refused."""
    problems, names = Problems(), table.keys + table.values
    columns: dict[str, list[Any]] = {}
    for name in names:
        with problems.at():
            allowed = table.columns[name].levels or table.levels(name)
            cells = typed(rows, rows.column(name), table.columns[name].type)
            columns[name] = _as_levels(rows, name, cells, allowed) if allowed else cells
    if extra := sorted(rows.columns.keys() - {rows.find(name) for name in names}):
        problems.add(f"the columns {show(extra)} were not frozen; remove them")
    problems.raise_any()

    given = pl.DataFrame(columns, schema=schema(table, names)).with_row_index(_ROW)
    planned = PlannedRows(table).frame(labels=False)
    for found, problem in (
        (
            given.filter(~given.select(pl.struct(table.keys).is_first_distinct()).to_series()),
            "again",
        ),
        (given.join(planned, on=table.keys, how="anti").sort(_ROW), "though it was not frozen"),
    ):
        if len(found):
            key = show(found.select(table.keys).row(0, named=True))
            problems.add(f"{rows.place(found[_ROW][0])}: has the key {key} {problem}")
    ordered = planned.join(given, on=table.keys, how="left", maintain_order="left")
    if len(missing := ordered.filter(ordered[_ROW].is_null())):
        key = show(missing.select(table.keys).row(0, named=True))
        problems.add(f"{len(missing):,} frozen rows are missing, such as {key}")
    problems.raise_any()
    return ordered.select(table.values).to_dict(as_series=False)


def _as_levels(rows: Rows, name: str, cells: list[Any], levels: list[Any]) -> list[Any]:
    """Each cell as the level that it is, or the only one that it is but for case and the
    encoding of accents."""
    exact, folded = {level: level for level in levels}, {}
    for level in levels:
        folded[_folded(level)] = None if _folded(level) in folded else level
    found = [exact[cell] if cell in exact else folded.get(_folded(cell)) for cell in cells]
    if None in found:
        cell = cells[row := found.index(None)]
        raise InvalidInput(
            f"{rows.place(row)}: {name} {show(cell)} was not frozen; {hint(cell, levels[:1000])}"
        )
    return found


def _folded(cell: Any) -> str:
    return unicodedata.normalize("NFC", str(cell).casefold())
