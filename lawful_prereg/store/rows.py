"""A user's table in memory, and how a grid of text cells becomes one."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.spec.base import repeated

TITLE_ROWS = 20
"""The header is looked for within so many lines."""
Record = tuple[int, list[str]]
"""A line's number, and its cells."""


@dataclass(frozen=True)
class Dialect:
    """How to read a user's file, where the file itself cannot say."""

    items: str | None = None
    """The list of a JSON file, or the sheet of a workbook, that holds the rows."""
    header: bool = True
    """Without one, the columns are named 1, 2, ..."""
    encoding: str = "utf-8"
    quotes: Literal["csv", "text"] | None = None
    """Whether quotes enclose cells as in CSV or are part of their text. A TSV may do either."""


@dataclass
class Rows:
    """Named columns of equal length."""

    columns: dict[str, list[Any]]
    places: Sequence[int]
    """Each row's line or number in the file."""
    unit: str = "row"
    separator: str | None = None
    """Set where every cell is text, as in CSV."""
    padded: bool = False
    """A space after each separator was taken for layout, since the header has them too."""

    def find(self, name: str) -> str | None:
        """The file's own spelling of a column's name, ignoring case and spacing; None if it has
        none."""
        if name in self.columns:
            return name
        found = [column for column in self.columns if fold(column) == fold(name)]
        if len(found) > 1:
            raise InvalidInput(f"{show(name)} could be any of the columns {show(found)}")
        return found[0] if found else None

    def column(self, name: str) -> str:
        """The file's own spelling of a column's name. Refuses a name that no column has."""
        found = self.find(name)
        if found is not None:
            return found
        if name.isdigit() and not all(map(str.isdigit, self.columns)):
            raise no_header(name)
        raise InvalidInput(f"there is no column {show(name)}; {hint(name, self.columns)}")

    def place(self, row: int) -> str:
        """Where the row of this index is in the file, such as `line 12`."""
        return f"{self.unit} {self.places[row]}"

    def keep(self, rows: list[int]) -> "Rows":
        """A copy with only the rows at these indices."""
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, places=[self.places[row] for row in rows])


def fold(name: str) -> str:
    """A name in lower case, with `_` for its inner spaces."""
    return "_".join(name.casefold().split())


def no_header(number: str) -> InvalidInput:
    """The error for a column that is named by a number, in a file read as having a header."""
    return InvalidInput(
        f"there is no column named {show(number)}; if the file has no header, give --no-header, "
        "and its columns are numbered from 1"
    )


def find_header(candidates: Sequence[Record], wanted: list[str]) -> int:
    """The index of the candidate row that is the header: the first that names most wanted columns.

    A line may be a candidate once for each separator. It is then taken where it has the most names.
    """
    if not candidates:
        raise InvalidInput("it is empty")
    names = [{fold(cell.strip().strip('"')) for cell in cells} - {""} for _, cells in candidates]
    hits = [len(found & set(map(fold, wanted))) for found in names]
    most_hits = [n for n, count in enumerate(hits) if count == max(hits)]
    # A title may repeat a wanted name, but it fills one cell.
    not_titles = [n for n in most_hits if len(names[n]) > 1] or most_hits
    first_line, _ = candidates[not_titles[0]]
    same_line = [n for n in not_titles if candidates[n][0] == first_line]
    chosen = max(same_line, key=lambda n: len(names[n]))
    if wanted and all(map(str.isdigit, wanted)) and not all(map(str.isdigit, names[chosen])):
        raise no_header(wanted[0])  # Or a row that holds this number would pass for the header.
    return chosen


def named_columns(
    header: list[str] | None, records: Iterable[Record], separator: str
) -> tuple[dict[str, list[str]], list[int]]:
    """Turn rows of cells into named columns, and give each row's line number too.

    With no header, the columns are named 1, 2, ... Empty rows, repeats of the header and the
    unnamed index that pandas and R write are skipped.
    """
    names = [name.strip() for name in header or []]
    if twice := repeated(filter(None, names)):
        raise InvalidInput(f"the column {show(twice[0])} is there twice")
    width = max((place + 1 for place, name in enumerate(names) if name), default=0)
    columns: list[list[str]] = [[] for _ in range(width)]
    places: list[int] = []
    for line, cells in records:
        if not "".join(cells).strip() or cells == header:
            continue
        if not names:
            names = [str(place + 1) for place in range(len(cells))]
            width = len(cells)
            columns = [[] for _ in cells]
        if len(cells) != width and not _ends_in_padding(cells, width, len(names), separator):
            first = "header" if header else "first row"
            raise InvalidInput(
                f"line {line} has {len(cells)} cells and the {first} has {width}: {show(cells)}. "
                f"Put quotes around text that holds {show(separator)}, and remove any notes"
            )
        places.append(line)
        for column, cell in zip(columns, cells, strict=False):
            column.append(cell)
    for number, (name, cells) in enumerate(zip(names, columns, strict=False), 1):
        is_index = number == 1 and all(cell.strip().isdigit() for cell in cells)
        if not name and any(cells) and not is_index:
            raise InvalidInput(f"column {number} has values and no name; name it or remove it")
    return {name: cells for name, cells in zip(names, columns, strict=False) if name}, places


def _ends_in_padding(cells: list[str], width: int, header_cells: int, separator: str) -> bool:
    """Whether a row only has empty cells after its `width` named ones, and those are padding.

    They are not padding if the row is longer than the header's `header_cells`, and the separator
    may be a comma or semicolon that ends the last cell's text.
    """
    if len(cells) < width or "".join(cells[width:]).strip():
        return False
    is_punctuation = separator in ",;" and re.search(r"[^\W\d_]", cells[width - 1])
    return len(cells) <= header_cells or not is_punctuation
