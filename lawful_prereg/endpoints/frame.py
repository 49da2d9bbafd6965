"""A table on its way through an endpoint's steps."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.stats.arrays import Floats, Ints, Undefined

VALUE = "value"
OTHER = "other"
DRAW = "\0draw"
"""The hidden column that keeps a null's copies of a table apart."""
_LARGEST = 1e300


@dataclass(frozen=True)
class Frame:
    """A table between two steps. Steps work on its column `value`.

    Keys (`prompt`) identify rows, and labels (`prompt.family`) describe a key's levels. Both are
    planned: known at freeze. Every other column is data. A label's bare name is `family`.
    """

    df: pl.DataFrame
    planned: frozenset[str]
    """The columns that are known at freeze. The others hold data."""
    lost: frozenset[str] = frozenset()
    """Columns that an earlier step dropped, remembered for messages."""
    levels: Mapping[str, list[Any] | None] = field(default_factory=dict)
    """What the measurement declares that each column may hold."""
    store: Floats | None = None
    """Where the value is a vector, it points to a row of this, so that rows are cheap to copy."""

    def find(self, name: str) -> str | None:
        """The column that a full or bare name means, or None. An ambiguous name is an error."""
        found = meanings(name, self.df.columns)
        if len(found) > 1:
            raise InvalidInput(f"{show(name)} could be {' or '.join(found)}; give the full name")
        return found[0] if found else None

    def column(self, name: str) -> str:
        """The column that a full or bare name means. If none does, raise InvalidInput with a
        hint."""
        if found := self.find(name):
            return found
        if meanings(name, self.lost):
            raise InvalidInput(
                f"{show(name)} varies within the groups of an earlier step, which dropped it; "
                "add it to that step's `by`"
            )
        known = self.df.columns + [column.partition(".")[2] for column in self.df.columns]
        raise InvalidInput(f"there is no column {show(name)}; {hint(name, filter(None, known))}")

    def keys(self, names: Iterable[str]) -> list[str]:
        """The full names of some keys or labels, each once. A column of data is an error, since the
        data must not decide how rows are grouped."""
        columns = list(dict.fromkeys(map(self.column, names)))
        if data := [column for column in columns if column not in self.planned]:
            raise InvalidInput(f"{show(data[0])} is data; only keys and labels can form groups")
        return columns

    def key(self, name: str) -> str:
        """The full name of one key or label. Raises InvalidInput if the column holds data."""
        return self.keys([name])[0]

    def numbers(self, column: str = VALUE) -> Floats:
        """A column as floats. Text, vectors, gaps and numbers too large to sum are errors."""
        if self.scalars(column).dtype == pl.String:
            raise InvalidInput(f"{show(column)} holds text, and a number is needed")
        values = np.asarray(self.column_without_gaps(column).cast(pl.Float64).to_numpy())
        huge = np.abs(values) > _LARGEST
        if huge.any():
            raise Undefined(f"{show(column)} is too large to sum at {self.locate(pl.Series(huge))}")
        return values

    def scalars(self, column: str = VALUE) -> pl.Series:
        """A column of numbers or text. Vectors and gaps are errors."""
        if self.df[column].dtype == pl.Array:
            raise InvalidInput(
                f"{show(column)} is a vector; first reduce it with a step such as project, cosine "
                "or probe"
            )
        return self.column_without_gaps(column)

    @property
    def holds_vectors(self) -> bool:
        """Whether the value is a vector."""
        return self.df[VALUE].dtype == pl.Array

    def stored(self) -> tuple[Floats, Ints]:
        """The matrix of vectors, and for each row of the table its row in that matrix."""
        if self.store is None or not self.holds_vectors:
            raise InvalidInput(
                "the value is not a vector; take a capture's `state`, or make one with text_vectors"
            )
        return self.store, self.df[VALUE].to_numpy()[:, 0]

    def vectors(self) -> Floats:
        """The value, as [rows, width]."""
        store, places = self.stored()
        return store[places]

    def with_vectors(self, store: Floats, places: Ints | None = None) -> "Frame":
        """The table with `store[places[i]]` as the value of row i; by default `store[i]`."""
        places = np.arange(len(store)) if places is None else places
        self._require_finite(np.asarray(np.isfinite(store).all(axis=1))[places])
        df = self.df.with_columns(pl.Series(self.fresh(VALUE), places[:, None]))
        return replace(self, df=df, store=store)

    def column_without_gaps(self, column: str) -> pl.Series:
        """A column, which must have no missing entry."""
        series = self.df[column]
        if series.has_nulls():
            raise InvalidInput(f"{show(column)} is missing at {self.locate(series.is_null())}")
        return series

    def with_data(self, values: Floats, name: str = VALUE) -> "Frame":
        """The table with these numbers, which must be finite, as its data column `name`."""
        self._require_finite(np.isfinite(values))
        return replace(self, df=self.df.with_columns(pl.Series(self.fresh(name), values)))

    def _require_finite(self, good: NDArray[np.bool_]) -> None:
        if not good.all():
            raise Undefined(f"the result is not a finite number at {self.locate(pl.Series(~good))}")

    def fresh(self, name: str) -> str:
        """Return `name`, for a column to be written. It must not be that of a key or label."""
        if name in self.planned:
            raise InvalidInput(f"`as` would overwrite the column {show(name)}")
        return name

    def rows(self, mask: pl.Series) -> "Frame":
        """The table with only the rows where `mask` is true."""
        return replace(self, df=self.df.filter(mask))

    def require_one_each(self, columns: list[str], what: str) -> None:
        """Raise InvalidInput if two rows agree in all `columns`. `what` is the message's word for
        what those identify, such as "unit"."""
        ids = group_ids(self.df, columns)
        crowded = np.bincount(ids)[ids] > 1
        if crowded.any():
            rows = self.df.filter(ids == ids[crowded][0])
            varying = [c for c in rows.columns if c in self.planned and rows[c].n_unique() > 1]
            raise InvalidInput(
                f"the {what} {self.locate(pl.Series(crowded), columns)} has {len(rows)} values, "
                f"which differ in {', '.join(varying) or 'no column'}; add a step that leaves one, "
                "such as a mean by it"
            )

    def locate(self, mask: pl.Series, columns: list[str] | None = None) -> str:
        """The first row where `mask` is true, as text for a message: its `columns`, or its keys."""
        if columns is None:
            columns = [c for c in self.df.columns if c in self.planned and "." not in c]
        row = self.df.filter(mask).row(0, named=True)
        return show({column: row[column] for column in columns}, 200)


def meanings(name: str, columns: Iterable[str]) -> list[str]:
    """The columns that a name could mean: the one of exactly that name; failing that, the labels
    with that bare name ("family" for "prompt.family"); failing that, labels in another case."""
    columns = list(columns)
    return (
        [c for c in columns if c == name]
        or [c for c in columns if c.partition(".")[2] == name != ""]
        or [
            c
            for c in columns
            if "." in c and name.lower() in (c.lower(), c.partition(".")[2].lower())
        ]
    )


def codes(series: pl.Series) -> Ints:
    """Each entry's level as a number 0, 1, ..., in sorted order, with null first."""
    levels = series.unique().drop_nulls().sort()
    if series.dtype == pl.String:
        places = series.cast(pl.Enum(levels)).to_physical().cast(pl.Int64)
    else:
        known, entries = (s.cast(pl.Float64).fill_null(0).to_numpy() for s in (levels, series))
        places = pl.Series(np.searchsorted(known, entries))
    if series.has_nulls():
        places = pl.select(pl.when(series.is_null()).then(0).otherwise(places + 1)).to_series()
    return np.asarray(places.to_numpy(), dtype=np.int64)


def group_ids(df: pl.DataFrame, columns: Iterable[str]) -> Ints:
    """Each row's group by some columns, numbered 0, 1, ... in the order of the columns' values."""
    columns = list(columns)
    rows_per_draw = copied_rows(df.select(columns)) if columns[:1] == [DRAW] else 0
    if rows_per_draw:  # Group one draw, and give each later draw the next numbers.
        within_draw = group_ids(df.head(rows_per_draw), columns[1:])
        offsets = np.arange(len(df) // rows_per_draw) * (int(within_draw.max()) + 1)
        return np.ravel(offsets[:, None] + within_draw)
    ids = np.zeros(len(df), dtype=np.int64)
    for column in columns:
        levels = codes(df[column])
        ids = ids * (int(levels.max()) + 1) + levels
        # Close the gaps in the numbers: by counting where they are few, or else by sorting.
        if ids.max() < 4 * len(ids):
            ids = (np.cumsum(np.bincount(ids) > 0) - 1)[ids]
        else:
            ids = np.unique(ids, return_inverse=True)[1]
    return ids


def copied_rows(df: pl.DataFrame) -> int:
    """If a frame is the same rows once for each `DRAW` 0, 1, ..., their number; otherwise 0."""
    draws = df[DRAW].to_numpy()
    size, rest = divmod(len(draws), int(draws[-1]) + 1)
    if rest or (draws.reshape(-1, size) != np.arange(draws[-1] + 1)[:, None]).any():
        return 0
    rows = df.drop(DRAW)
    return size if rows.slice(size).equals(rows.slice(0, len(draws) - size)) else 0


def first_rows(ids: Ints) -> Ints:
    """The index of each group's first row, given each row's group."""
    first = np.full(ids.max() + 1, len(ids))
    np.minimum.at(first, ids, np.arange(len(ids)))
    return first


def is_constant(series: pl.Series, ids: Ints, first: Ints | None = None) -> bool:
    """Whether a column has one value in each group. `first` may pass in `first_rows(ids)`."""
    first = first_rows(ids) if first is None else first
    return bool(series.eq_missing(series.gather(first[ids])).all())
