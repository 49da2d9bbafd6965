"""The numbers and truth values that a user's cells spell. What is ambiguous is refused."""

import math
import re
from typing import Any

from lawful_prereg.errors import InvalidInput, show
from lawful_prereg.store.rows import Rows

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", re.ASCII)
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


def _spelt(cell: Any) -> Any:
    return cell.strip().translate(_PLAIN) if isinstance(cell, str) else cell


def _bad(rows: Rows, column: str, row: int, problem: str) -> InvalidInput:
    cell = rows.columns[column][row]
    found = "is empty" if _spelt(cell) in (None, "") else f"{show(cell)} {problem}"
    return InvalidInput(f"{rows.place(row)}: {column} {found}")


def numbers(rows: Rows, column: str, optional: bool = False) -> list[Any]:
    """Floats or ints, with either decimal mark so long as the column leaves no doubt."""
    values = [_spelt(cell) for cell in rows.columns[column]]
    marked: dict[str, list[int]] = {".": [], ",": []}
    for row, cell in enumerate(values):
        if optional and cell in (None, ""):
            values[row] = None
            continue
        if isinstance(cell, str) and _NUMBER.fullmatch(cell):
            if mark := "." if "." in cell else "," if "," in cell else "":
                marked[mark].append(row)
            cell = float(cell.replace(",", "."))
        if type(cell) not in (int, float) or not math.isfinite(cell):
            raise _bad(rows, column, row, "is not a finite number in plain digits")
        values[row] = cell
    if all(marked.values()):
        raise _bad(rows, column, marked[","][0], "has a comma, and other rows a decimal point")
    for mark in ",." if rows.separator == ";" else ",":
        cells = (_spelt(rows.columns[column][row]) for row in marked[mark])
        if marked[mark] and all(map(_GROUPED.fullmatch, cells)):
            problem = (
                "could be a decimal or thousands; write no thousands mark, or a fourth decimal"
            )
            raise _bad(rows, column, marked[mark][0], problem)
    return values


def typed(rows: Rows, column: str, kind: str) -> list[Any]:
    """A column as its declared type, with no empty cell."""
    cells = rows.columns[column]
    if kind == "number":
        return [float(value) for value in numbers(rows, column)]
    found: list[Any]
    if kind == "integer":
        found = [int(v) if v == int(v) and abs(v) < 2**53 else None for v in numbers(rows, column)]
    elif kind == "boolean":
        found = [(_TRUTH | _ALSO_TRUTH).get(str(cell).strip().lower()) for cell in cells]
    else:
        found = [str(cell).strip() or None if type(cell) in (str, int) else None for cell in cells]
    if None in found:
        raise _bad(rows, column, found.index(None), f"is not of the type {kind}")
    return found


def inferred(rows: Rows, column: str) -> list[Any]:
    """A column of text as numbers or truth values if all its cells are, and else as text."""
    cells = [cell.strip() or None for cell in rows.columns[column]]
    filled = [_spelt(cell) for cell in cells if cell]
    if all(cell.lower() in _TRUTH for cell in filled):
        return [cell and _TRUTH[cell.lower()] for cell in cells]
    others = [cell for cell in filled if not _NUMBER.fullmatch(cell)]
    # One "1,250.5" or "NaN" must not turn a column of numbers into text: `numbers` refuses it.
    numeric = len(others) < len(filled) and all(map(_DRESSED.fullmatch, others))
    if numeric and not any(map(_CODE.fullmatch, filled)):
        try:
            values, first = numbers(rows, column, optional=True), dict[float, Any]()
        except InvalidInput as error:
            remedy = "A missing label is an empty cell; labels in JSON are taken as they are"
            raise InvalidInput(f"{error}. {remedy}") from None
        for row, cell in enumerate(cells):
            # As sections or versions, 1.1 and 1.10 are two labels, which a number would merge.
            fraction = values[row] is not None and values[row] % 1
            if fraction and (other := first.setdefault(values[row], cell)) != cell:
                problem = f"is the same number as {show(other)}; spell them alike, or add a letter"
                raise _bad(rows, column, row, problem)
        return [int(v) if v is not None and v == int(v) and abs(v) < 2**53 else v for v in values]
    return cells
