"""CSV that a spreadsheet will not run."""

import re

import polars as pl

_FORMULA = r"^([=+\-@\t\r])"


def to_csv(frame: pl.DataFrame, header: bool = True) -> bytes:
    """A frame as CSV, with an apostrophe before each cell or name that begins like a formula."""
    safe = frame.with_columns(pl.col(pl.String).str.replace(_FORMULA, "'${1}"))
    safe = safe.rename(lambda name: re.sub(_FORMULA, r"'\1", name))
    return safe.write_csv(include_header=header).encode()
