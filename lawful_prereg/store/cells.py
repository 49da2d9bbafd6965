"""The numbers and truth values that a user's cells spell. What is ambiguous is refused."""

import math
import re
from typing import Any, assert_never

from lawful_prereg.errors import InvalidInput, show
from lawful_prereg.spec.measurements import ColumnType
from lawful_prereg.store.rows import Rows

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
"""A number whose one mark could be a decimal or a thousands mark, such as 1,250."""
_CODE = re.compile(r"[+-]?0\d.*|[+-]?\d{16,}")
"""Digits that name something, and that a number would not keep."""
_DRESSED = re.compile(
    r"[+-]?\d{1,3}([.,'\u2019\s]\d{3})+([.,]\d+)?|\([\d.,]+\)|[\d.,]+[-%]|[$€£]\s?[\d.,]+"
    r"|[+-]?inf(inity)?|nan|n/?a|null|#[a-z/0]+[!?]?",
    re.IGNORECASE,
)
"""What spreadsheets and programs write in a column of numbers, besides plain digits."""
_PLAIN = str.maketrans("−０１２３４５６７８９．，＋－", "-0123456789.,+-")  # noqa: RUF001
_TRUTH = {"true": True, "false": False}
_ALSO_TRUTH = {"1": True, "0": False, "yes": True, "no": False}


def _plain(cell: Any) -> Any:
    """A text cell stripped, with full-width digits and signs as ASCII. Any other cell as it is."""
    return cell.strip().translate(_PLAIN) if isinstance(cell, str) else cell


def _is_exact_integer(value: float) -> bool:
    """Whether a number is whole, and small enough that a float holds it exactly."""
    return value == int(value) and abs(value) < 2**53


def _bad(rows: Rows, column: str, row: int, problem: str) -> InvalidInput:
    """The error for one cell: that it is empty, or else `problem`."""
    cell = rows.columns[column][row]
    found = "is empty" if _plain(cell) in (None, "") else f"{show(cell)} {problem}"
    return InvalidInput(f"{rows.place(row)}: {column} {found}")


def numbers(rows: Rows, column: str, optional: bool = False) -> list[Any]:
    """Read a column as floats or ints. With `optional`, an empty cell gives None.

    The decimal mark may be a point or a comma, so long as the column leaves no doubt which it is.
    """
    values = [_plain(cell) for cell in rows.columns[column]]
    rows_with: dict[str, list[int]] = {".": [], ",": []}
    for row, cell in enumerate(values):
        if optional and cell in (None, ""):
            values[row] = None
            continue
        if isinstance(cell, str) and _NUMBER.fullmatch(cell):
            if "." in cell:
                rows_with["."].append(row)
            elif "," in cell:
                rows_with[","].append(row)
            cell = float(cell.replace(",", "."))
        if type(cell) not in (int, float) or not math.isfinite(cell):
            raise _bad(rows, column, row, "is not a finite number in plain digits")
        values[row] = cell

    if rows_with["."] and rows_with[","]:
        raise _bad(rows, column, rows_with[","][0], "has a comma, and other rows a decimal point")
    # Where semicolons separate the cells, a point may mark thousands too.
    thousands_marks = [",", "."] if rows.separator == ";" else [","]
    for mark in thousands_marks:
        cells = (_plain(rows.columns[column][row]) for row in rows_with[mark])
        if rows_with[mark] and all(map(_GROUPED.fullmatch, cells)):
            problem = (
                "could be a decimal or thousands; write no thousands mark, or add a fourth decimal"
            )
            raise _bad(rows, column, rows_with[mark][0], problem)
    return values


def typed(rows: Rows, column: str, kind: ColumnType) -> list[Any]:
    """Read a column as its declared type. Refuses a cell that is empty or of another type."""
    cells = rows.columns[column]
    found: list[Any]
    match kind:
        case "number":
            return [float(value) for value in numbers(rows, column)]
        case "integer":
            found = [int(v) if _is_exact_integer(v) else None for v in numbers(rows, column)]
        case "boolean":
            spellings = _TRUTH | _ALSO_TRUTH
            found = [spellings.get(str(cell).strip().lower()) for cell in cells]
        case "string":
            texts = (str(cell).strip() if type(cell) in (str, int) else "" for cell in cells)
            found = [text or None for text in texts]
        case _:
            assert_never(kind)
    if None in found:
        raise _bad(rows, column, found.index(None), f"is not of the type {kind}")
    return found


def inferred(rows: Rows, column: str) -> list[Any]:
    """Read a column of text as numbers or truth values if all its cells are, and else as text.

    An empty cell gives None.
    """
    cells = [cell.strip() or None for cell in rows.columns[column]]
    filled = [_plain(cell) for cell in cells if cell]
    if all(cell.lower() in _TRUTH for cell in filled):
        return [_TRUTH[cell.lower()] if cell else None for cell in cells]
    others = [cell for cell in filled if not _NUMBER.fullmatch(cell)]
    # One "1,250.5" or "NaN" must not turn a column of numbers into text: `numbers` refuses it.
    numeric = len(others) < len(filled) and all(map(_DRESSED.fullmatch, others))
    if not numeric or any(map(_CODE.fullmatch, filled)):
        return cells

    try:
        values = numbers(rows, column, optional=True)
    except InvalidInput as error:
        remedy = "A missing label is an empty cell; labels in JSON are taken as they are"
        raise InvalidInput(f"{error}. {remedy}") from None
    # As sections or versions, 1.1 and 1.10 are two labels, which a number would merge.
    first_spelling: dict[float, Any] = {}
    for row, (cell, value) in enumerate(zip(cells, values, strict=True)):
        if value is not None and value % 1:
            other = first_spelling.setdefault(value, cell)
            if other != cell:
                problem = f"is the same number as {show(other)}; spell them alike, or add a letter"
                raise _bad(rows, column, row, problem)
    return [int(v) if v is not None and _is_exact_integer(v) else v for v in values]
