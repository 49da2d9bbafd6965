"""Reading the tables that users bring: CSV, TSV, JSON, JSONL and Parquet."""

import csv
import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.seal.canonical import loads, read_text
from lawful_prereg.spec.base import MAX_ROWS, repeated

MAX_TABLE_BYTES = 1 << 30
_SEPARATORS = ",\t;|"
_TITLE_ROWS = 20


@dataclass
class Rows:
    columns: dict[str, list[Any]]
    places: Sequence[int]
    """Each row's line or number in the file."""
    unit: str = "row"
    separator: str | None = None
    """Set where every cell is text, as in CSV."""

    def find(self, name: str) -> str | None:
        """The column of this name, whatever its case and outer spaces."""
        if name in self.columns:
            return name
        if len(found := [c for c in self.columns if fold(c) == fold(name)]) > 1:
            raise InvalidInput(f"{show(name)} could be any of the columns {show(found)}")
        return found[0] if found else None

    def column(self, name: str) -> str:
        if (found := self.find(name)) is None:
            raise InvalidInput(f"there is no column {show(name)}; {hint(name, self.columns)}")
        return found

    def place(self, row: int) -> str:
        return f"{self.unit} {self.places[row]}"

    def keep(self, rows: list[int]) -> "Rows":
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return Rows(columns, [self.places[row] for row in rows], self.unit, self.separator)


def fold(name: str) -> str:
    return "_".join(name.casefold().split())


def read_rows(path: Path, wanted: list[str], items: str | None = None) -> Rows:
    """The `wanted` columns tell a header from a title, and which JSON list is meant."""
    kind = path.suffix.lower()
    if kind == ".parquet":
        rows = _parquet(path)
    elif kind in (".csv", ".tsv", ".txt"):
        rows = _delimited(read_text(path, path.name, MAX_TABLE_BYTES), wanted, kind)
    elif kind in (".jsonl", ".ndjson"):
        lines = enumerate(io.StringIO(read_text(path, path.name, MAX_TABLE_BYTES), newline=None), 1)
        rows = _objects(
            {n: loads(line.strip(), f"line {n}") for n, line in lines if line.strip()}, "line"
        )
    elif kind == ".json":
        found = _nested(loads(read_text(path, path.name), path.name), wanted[0], items)
        rows = _objects(dict(enumerate(found, 1)), "item")
    else:
        raise InvalidInput("its name must end in .csv, .tsv, .json, .jsonl or .parquet")
    if not rows.places:
        raise InvalidInput("it has no rows")
    return rows


def _parquet(path: Path) -> Rows:
    try:
        scan = pl.scan_parquet(path.resolve(strict=True), glob=False)
        if (count := scan.select(pl.len()).collect().item()) > MAX_ROWS:
            raise InvalidInput(f"it has {count:,} rows; the limit is {MAX_ROWS:,}")
        frame = scan.collect().drop("__index_level_0__", strict=False)
    except (OSError, pl.exceptions.PolarsError) as error:
        raise InvalidInput(f"it cannot be read as Parquet: {str(error).splitlines()[0]}") from None
    return Rows(frame.to_dict(as_series=False), range(1, count + 1))


def _objects(found: dict[int, Any], unit: str) -> Rows:
    for place, row in found.items():
        if not isinstance(row, dict):
            raise InvalidInput(f"{unit} {place} is {show(row)}, not an object with named fields")
    names = dict.fromkeys(name for row in found.values() for name in row)
    return Rows({n: [row.get(n) for row in found.values()] for n in names}, list(found), unit)


def _nested(document: Any, column: str, items: str | None) -> list[dict[str, Any]]:
    """The objects of one list, each with the scalar fields of the list items around it."""
    lists: dict[str, list[dict[str, Any]]] = {}
    holding: set[str] = set()

    def walk(value: Any, path: str, around: dict[str, Any], listed: bool) -> None:
        if isinstance(value, list):
            for item in value:
                walk(item, path, around, True)
        elif isinstance(value, dict):
            if listed:
                lists.setdefault(path, []).append(around | value)
                if fold(column) in map(fold, value):
                    holding.add(path)
                around = around | {k: v for k, v in value.items() if not isinstance(v, dict | list)}
            for key, child in value.items():
                walk(child, f"{path}.{key}" if path else key, around, False)

    walk(document, "", {}, False)
    if items is not None and items not in lists:
        raise InvalidInput(f"there is no list of objects at {show(items)}; {hint(items, lists)}")
    if items is None and len(holding) > 1:
        raise InvalidInput(
            f"{show(column)} is in the lists {show(sorted(holding))}; choose with --items"
        )
    if items is None and not holding:
        fields = {name for rows in lists.values() for row in rows for name in row}
        raise InvalidInput(
            f"no list has objects with {show(column)}; {hint(column, sorted(fields))}"
        )
    return lists[holding.pop() if items is None else items]


def _delimited(text: str, wanted: list[str], kind: str) -> Rows:
    csv.field_size_limit(MAX_TABLE_BYTES)
    usual = "\t" if kind == ".tsv" else ","
    separator, skipped, header = _find_header(text, wanted, usual + _SEPARATORS.replace(usual, ""))
    # Spaces in a cell can be a prompt's or an answer's own, unless the header is laid out so too.
    padded = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    aligned = padded and header[0].endswith(" ")
    records = _records(text, separator, padded, skipped)
    header = [name.strip() for name in next(records)[1]]
    if twice := repeated(filter(None, header)):
        raise InvalidInput(f"the column {show(twice[0])} is there twice")
    width = max(place for place, name in enumerate(header) if name) + 1
    columns: list[list[Any]] = [[] for _ in range(width)]
    places = []
    for line, cells in records:
        if not "".join(cells).strip() or cells == header:
            continue
        if len(cells) < width or "".join(cells[width:]).strip():
            raise InvalidInput(
                f"line {line} has {len(cells)} cells and the header has {width}: {show(cells)}. "
                f"Put quotes around text that holds {show(separator)}, and remove any notes"
            )
        places.append(line)
        for column, cell in zip(columns, cells, strict=False):
            column.append(cell.strip() if aligned else cell)
    for number, (name, cells) in enumerate(zip(header, columns, strict=False), 1):
        counting = (
            [[str(i + first) for i in range(len(cells))] for first in (0, 1)] if not name else []
        )
        if not name and any(cells) and cells not in counting:
            raise InvalidInput(f"column {number} has values and no name; name it or remove it")
    named = {name: cells for name, cells in zip(header, columns, strict=False) if name}
    return Rows(named, places, "line", separator)


def _records(
    text: str, separator: str, padded: bool, skipped: int
) -> Iterator[tuple[int, list[str]]]:
    lines = itertools.islice(io.StringIO(text, newline=None), skipped, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=not padded)
    try:
        for cells in reader:
            yield skipped + reader.line_num, cells
    except csv.Error as error:
        raise InvalidInput(
            f"line {skipped + reader.line_num}: check the quotes ({error})"
        ) from None


def _find_header(text: str, wanted: list[str], separators: str) -> tuple[str, int, list[str]]:
    """The separator and the line that name most of the wanted columns."""
    lines = itertools.islice(io.StringIO(text[: 1 << 20], newline=None), _TITLE_ROWS)
    readings = [
        (separator, number, next(csv.reader([line], delimiter=separator)))
        for number, line in enumerate(lines)
        for separator in separators
        if line.strip(_SEPARATORS + " \n")
    ]
    if not readings:
        raise InvalidInput("it is empty")

    def merit(reading: tuple[str, int, list[str]]) -> tuple[int, int]:
        names = {fold(cell.strip().strip('"')) for cell in reading[2]} - {""}
        return len(names & set(map(fold, wanted))), len(names)

    most = max(merit(reading)[0] for reading in readings)
    naming = [reading for reading in readings if merit(reading)[0] == most]
    # A title may repeat a wanted name, but it fills one cell.
    wide = [reading for reading in naming if merit(reading)[1] > 1] or naming
    return max((reading for reading in wide if reading[1] == wide[0][1]), key=merit)
