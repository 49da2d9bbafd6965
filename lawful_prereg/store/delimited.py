"""CSV and TSV, as spreadsheets, programs and people write them."""

import csv
import itertools
import re
from collections.abc import Iterator

from lawful_prereg.errors import InvalidInput, show
from lawful_prereg.store.rows import TITLE_ROWS, Dialect, Record, Rows, find_header, named_columns

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
"""Where there is one column, a comma is part of its text."""
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_QUOTED = r'"(?:[^"]++|"")*+"'


def read_delimited(text: str, wanted: list[str], suffix: str, dialect: Dialect) -> Rows:
    """Parse the text of a CSV, TSV or plain text file, whose name ends in `suffix`.

    The separator is found from the header, which is the line that names most of the `wanted`
    columns.
    """
    csv.field_size_limit(2**31 - 1)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    usual = "\t" if suffix == ".tsv" or (suffix == ".txt" and not dialect.header) else ","
    separators = usual + _SEPARATORS.replace(usual, "")
    if dialect.header:
        separator, skipped, names = _header_line(text, wanted, separators)
    else:
        separator = _even_separator(text, separators, suffix)
        skipped = 0
        names = []
    text = text.split("\n", skipped)[-1]

    # Spaces in a cell can be a prompt's or an answer's own, unless the header is laid out so too.
    later = [name for name in names[1:] if name]
    padded = bool(later) and all(name.startswith(" ") for name in later)
    if padded:
        aligned = names[0].endswith(" ") or any(name.startswith("  ") for name in later)
        text = _without_padding(text, separator, aligned)
    one_column = len(names) == 1 and separator != "\t"
    if dialect.quotes or separator != "\t":
        quoted = dialect.quotes != "text"
    else:
        quoted = _quotes_enclose_cells(text, skipped)
    records = _records(text, _NO_SEPARATOR if one_column else separator, quoted, skipped)
    header = next(records)[1] if dialect.header else None
    columns, places = named_columns(header, records, separator)
    return Rows(columns, places, "line", separator, padded)


def _lines(text: str) -> Iterator[str]:
    """Yield a text's lines with their ends. `io.StringIO` would copy it at four bytes a
    character."""
    return (line[0] for line in _LINE.finditer(text))


def _records(text: str, separator: str, quoted: bool, skipped: int) -> Iterator[Record]:
    """Yield each row's line number in the file, and its cells. `skipped` lines came before `text`.
    With `quoted`, quotes enclose cells; otherwise they are text."""
    if quoted:
        reader = csv.reader(_lines(text), delimiter=separator, strict=True)
    else:
        reader = csv.reader(_lines(text), delimiter=separator, quoting=csv.QUOTE_NONE)
    line = skipped + 1
    try:
        for cells in reader:
            yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(
            f"line {line}: check the quotes ({error}); if they are part of the text, import with "
            "--quotes text"
        ) from None


def _header_line(text: str, wanted: list[str], separators: str) -> tuple[str, int, list[str]]:
    """Try each of the first lines with each separator, to find the header. Returns the separator,
    the number of lines above the header, and the header's cells."""
    lines = enumerate(itertools.islice(_lines(text), TITLE_ROWS))
    filled = [(number, line) for number, line in lines if line.strip(_SEPARATORS + " \n")]
    candidates = []
    separator_of = []
    for (number, line), separator in itertools.product(filled, separators):
        candidates.append((number, next(csv.reader([line], delimiter=separator))))
        separator_of.append(separator)
    chosen = find_header(candidates, wanted)
    number, cells = candidates[chosen]
    return separator_of[chosen], number, cells


def _even_separator(text: str, separators: str, suffix: str) -> str:
    """The separator of a file with no header: the first that splits its first rows into equal
    numbers of cells. Failing that, and for plain text with one prompt a line, it is the first of
    `separators`."""
    if suffix == ".txt":
        return separators[0]
    for separator in separators:
        rows = itertools.islice(csv.reader(_lines(text), delimiter=separator), TITLE_ROWS)
        widths = {len(cells) for cells in rows if cells}
        if len(widths) == 1 and widths != {1}:
            return separator
    return separators[0]


def _without_padding(text: str, separator: str, aligned: bool) -> str:
    """Remove the spaces outside quotes that lay the cells out: one after each separator or, where
    the columns are `aligned`, all around each cell."""
    mark = re.escape(separator)
    bare = rf" *+(?P<bare>[^{mark}\n]*?) *(?={mark}|$)" if aligned else rf"(?<={mark}) "
    cell = re.compile(rf"(?:^|(?<={mark}))(?: *(?P<quoted>{_QUOTED}) *|{bare})", re.MULTILINE)
    return cell.sub(lambda found: found[found.lastgroup] if found.lastgroup else "", text)


def _quotes_enclose_cells(text: str, skipped: int) -> bool:
    """Whether a TSV quotes its cells as CSV does. Spreadsheets and pandas write it so, but in a
    plain TSV a quote is text like any other."""
    # A cell that has a quote. Group 1 matches if the whole cell is quoted as CSV would quote it.
    cell = re.compile(rf'(?<![^\t\n])(?:({_QUOTED})(?![^\t\n])|[^\t\n"]*+"[^\t\n]*)')
    found = list(cell.finditer(text)) if '"' in text else []
    enclosed = [each for each in found if each[1]]
    if not enclosed or len(enclosed) < len(found):
        return False  # It has no quote, or one that a CSV writer would have doubled.
    widths = {line.count("\t") for line in _lines(text) if line.strip()}
    if len(widths) > 1 or enclosed[0].start() < text.find("\n"):
        return True  # Its lines do not make rows without quotes, or its header has them.
    spanning = [each for each in enclosed if "\n" in each[1]]
    if spanning and widths != {0}:
        return False  # Whole rows would be inside one cell.
    insides = (each[1][1:-1] for each in enclosed)
    if not spanning and any('""' in s or "\t" in s or s != s.strip() or not s for s in insides):
        return True  # A CSV writer would have had a reason to quote this cell.
    line = skipped + 1 + text.count("\n", 0, enclosed[0].start())
    raise InvalidInput(
        f"line {line}: the quotes of {show(enclosed[0][1])} could enclose the cell or be part of "
        "its text; import with --quotes csv or --quotes text, or save the file as CSV"
    )
