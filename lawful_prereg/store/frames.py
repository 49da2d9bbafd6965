"""A table's planned rows, rebuilt from the lock."""

import math

import numpy as np
import polars as pl

from lawful_prereg.spec.lock import Column, TablePlan

DTYPES: dict[str, type[pl.DataType]] = {
    "string": pl.String,
    "number": pl.Float64,
    "integer": pl.Int64,
    "boolean": pl.Boolean,
}


def dtype(column: Column) -> pl.DataType:
    """The Polars type in which a column is stored."""
    if column.type == "vector":
        return pl.Array(pl.Float16 if column.half else pl.Float32, column.width or 0)
    return DTYPES[column.type]()


def schema(table: TablePlan, names: list[str]) -> pl.Schema:
    """The Polars schema of the named columns of a table."""
    return pl.Schema({name: dtype(table.columns[name]) for name in names})


def sorted_by_key(frame: pl.DataFrame, table: TablePlan) -> pl.DataFrame:
    """Sort rows by their keys, so that steps see one order however the rows were computed."""
    return frame.sort(sorted(table.keys))


class PlannedRows:
    """Keys and labels for any span of rows, at a cost that follows the span."""

    def __init__(self, table: TablePlan) -> None:
        self.table = table
        columns = [axis.keys | axis.labels for axis in table.axes]
        self.axes = [pl.DataFrame(c, schema=schema(table, list(c))) for c in columns]

    def frame(self, rows: range | None = None, labels: bool = True) -> pl.DataFrame:
        """The key columns of some rows (by default all), and with `labels` their label columns
        too."""
        rows = range(self.table.rows) if rows is None else rows
        index = np.arange(rows.start, rows.stop)
        names = self.table.planned if labels else self.table.keys
        columns: dict[str, pl.Series] = {}
        for number, axis in enumerate(self.axes):
            stride = math.prod(len(later) for later in self.axes[number + 1 :])
            at = pl.Series(index // stride % len(axis))
            columns |= {name: axis[name].gather(at) for name in axis.columns if name in names}
        return pl.DataFrame({name: columns[name] for name in names})
