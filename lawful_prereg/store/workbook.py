"""Excel workbooks, read as the text that a CSV of the same sheet would hold."""

import datetime
import warnings
from pathlib import Path
from typing import Any

import openpyxl
from openpyxl.utils.escape import unescape

from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.store.rows import (
    TITLE_ROWS,
    Dialect,
    Record,
    Rows,
    find_header,
    fold,
    named_columns,
)


def read_workbook(path: Path, wanted: list[str], dialect: Dialect) -> Rows:
    """The rows of the sheet that `dialect` names, or else of the one with the wanted columns."""
    sheets = {sheet.title: sheet for sheet in _load(path, results=False).worksheets}
    name = _choose(sheets, wanted, dialect)
    records = _records(_with_results(sheets[name], path))
    header = None
    if dialect.header:
        at = find_header(records[:TITLE_ROWS], wanted)
        _, header = records[at]
        records = records[at + 1 :]
    columns, places = named_columns(header, records, "\t")
    return Rows(columns, places, "row", "\t")


def _load(path: Path, results: bool) -> Any:
    """The workbook with its formulas, or with the `results` that were saved for them."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions that it skips.
            return openpyxl.load_workbook(path, data_only=results)
    except MemoryError:
        raise
    except Exception as error:  # openpyxl raises many kinds for a file that it cannot use.
        raise InvalidInput(f"it cannot be read as an Excel workbook: {error}") from None


def _choose(sheets: dict[str, Any], wanted: list[str], dialect: Dialect) -> str:
    """The name of the sheet that `dialect` asks for, or else that has most wanted columns."""
    name = dialect.items
    if name is not None:
        if name not in sheets:
            raise InvalidInput(f"there is no sheet {show(name)}; {hint(name, sheets)}")
        return name
    hits = {}
    for name, sheet in sheets.items():
        top = sheet.iter_rows(max_row=min(TITLE_ROWS, sheet.max_row), values_only=True)
        cells = {fold(str(cell)) for row in top for cell in row if cell is not None}
        if cells:
            hits[name] = len(cells & set(map(fold, wanted))) if dialect.header else 0
    if not hits:
        raise InvalidInput("it is empty")
    best = [name for name in hits if hits[name] == max(hits.values())]
    if len(best) > 1:
        raise InvalidInput(
            f"any of the sheets {show(best)} could be meant; keep one, or import with --items SHEET"
        )
    return best[0]


def _with_results(sheet: Any, path: Path) -> Any:
    """The sheet with each formula's saved result in its place."""
    formulas = [cell.coordinate for row in sheet for cell in row if cell.data_type == "f"]
    if formulas:
        sheet = _load(path, results=True)[sheet.title]
    for place in formulas:
        if sheet[place].value is None and sheet[place].data_type == "n":  # "" has another type.
            raise InvalidInput(
                f"the formula in {place} has no saved result; open the file in a spreadsheet "
                "program and save it"
            )
    return sheet


def _records(sheet: Any) -> list[Record]:
    """The rows that hold anything. Cells that are merged down a column all have its value."""
    grid = [[_text(value) for value in row] for row in sheet.iter_rows(values_only=True)]
    for merged in sheet.merged_cells.ranges:
        top, column = merged.min_row - 1, merged.min_col - 1
        for row in grid[top + 1 : merged.max_row]:
            row[column] = grid[top][column]
    return [(number, row) for number, row in enumerate(grid, 1) if any(row)]


def _text(value: Any) -> str:
    """A cell's value as a spreadsheet would write it in a CSV file."""
    match value:
        case None:
            return ""
        case str():
            return str(unescape(value)).replace("\r\n", "\n")
        case bool():
            return "TRUE" if value else "FALSE"
        case datetime.datetime() if value.time() == datetime.time():
            return value.date().isoformat()
        case datetime.date() | datetime.time():
            return value.isoformat()
        case _:
            return str(value)
