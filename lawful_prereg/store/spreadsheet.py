"""CSV that a spreadsheet will not run."""

import re

import polars as pl

_FORMULA = r"^([=+\-@\t\r])"


def to_csv(frame: pl.DataFrame, header: bool = True) -> bytes:
    """Text that begins like a formula gets a leading apostrophe."""
    safe = frame.with_columns(pl.col(pl.String).str.replace(_FORMULA, "'${1}"))
    return (
        safe.rename(lambda name: re.sub(_FORMULA, r"'\1", name))
        .write_csv(include_header=header)
        .encode()
    )
