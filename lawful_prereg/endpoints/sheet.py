"""A table on its way through an endpoint's steps."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.stats.arrays import Floats, Ints, Undefined

VALUE, OTHER = "value", "other"
DRAW = "\0draw"
"""The hidden column that keeps a null's copies of a table apart."""
_LARGEST = 1e300


@dataclass(frozen=True)
class Sheet:
    frame: pl.DataFrame
    planned: frozenset[str]
    """The columns that are known at freeze. The others hold data."""
    lost: frozenset[str] = frozenset()
    """Columns that an earlier step dropped, remembered for messages."""
    levels: Mapping[str, list[Any] | None] = field(default_factory=dict)
    """What the measurement declares that each column may hold."""
    store: Floats | None = None
    """Where the value is a vector, it points to a row of this, so that rows are cheap to copy."""

    def find(self, name: str) -> str | None:
        """The column that a full or bare name means."""
        found = meanings(name, self.frame.columns)
        if len(found) > 1:
            raise InvalidInput(f"{show(name)} could be {' or '.join(found)}; give the full name")
        return found[0] if found else None

    def column(self, name: str) -> str:
        if found := self.find(name):
            return found
        if meanings(name, self.lost):
            raise InvalidInput(
                f"{show(name)} varies within the groups of an earlier step, which dropped it; "
                "add it to that step's `by`"
            )
        known = self.frame.columns + [column.partition(".")[2] for column in self.frame.columns]
        raise InvalidInput(f"there is no column {show(name)}; {hint(name, filter(None, known))}")

    def keys(self, names: Iterable[str]) -> list[str]:
        """Columns to group by, which the data must not decide."""
        columns = list(dict.fromkeys(map(self.column, names)))
        if data := [column for column in columns if column not in self.planned]:
            raise InvalidInput(f"{show(data[0])} is data; only keys and labels can form groups")
        return columns

    def key(self, name: str) -> str:
        """The full name of one key or label. Raises InvalidInput if the column holds data."""
        return self.keys([name])[0]

    def numbers(self, column: str = VALUE) -> Floats:
        if self.scalars(column).dtype == pl.String:
            raise InvalidInput(f"{show(column)} holds text, and a number is needed")
        values = np.asarray(self.complete(column).cast(pl.Float64).to_numpy())
        if (huge := np.abs(values) > _LARGEST).any():
            raise Undefined(f"{show(column)} is too large to sum at {self.locate(pl.Series(huge))}")
        return values

    def scalars(self, column: str = VALUE) -> pl.Series:
        if self.frame[column].dtype == pl.Array:
            raise InvalidInput(
                f"{show(column)} is a vector; first reduce it with a step such as project, cosine "
                "or probe"
            )
        return self.complete(column)

    @property
    def holds_vectors(self) -> bool:
        return self.frame[VALUE].dtype == pl.Array

    def stored(self) -> tuple[Floats, Ints]:
        """The store, and each row's place in it."""
        if self.store is None or not self.holds_vectors:
            raise InvalidInput(
                "the value is not a vector; take a capture's `state`, or make one with text_vectors"
            )
        return self.store, self.frame[VALUE].to_numpy()[:, 0]

    def vectors(self) -> Floats:
        store, places = self.stored()
        return store[places]

    def with_vectors(self, store: Floats, places: Ints | None = None) -> "Sheet":
        places = np.arange(len(store)) if places is None else places
        self._require_finite(np.asarray(np.isfinite(store).all(axis=1))[places])
        frame = self.frame.with_columns(pl.Series(self.fresh(VALUE), places[:, None]))
        return replace(self, frame=frame, store=store)

    def complete(self, column: str) -> pl.Series:
        if (series := self.frame[column]).has_nulls():
            raise InvalidInput(f"{show(column)} is missing at {self.locate(series.is_null())}")
        return series

    def with_data(self, values: Floats, name: str = VALUE) -> "Sheet":
        self._require_finite(np.isfinite(values))
        return replace(self, frame=self.frame.with_columns(pl.Series(self.fresh(name), values)))

    def _require_finite(self, good: NDArray[np.bool_]) -> None:
        if not good.all():
            raise Undefined(f"the result is not a finite number at {self.locate(pl.Series(~good))}")

    def fresh(self, name: str) -> str:
        if name in self.planned:
            raise InvalidInput(f"`as` would overwrite the column {show(name)}")
        return name

    def rows(self, mask: pl.Series) -> "Sheet":
        return replace(self, frame=self.frame.filter(mask))

    def require_one_each(self, columns: list[str], what: str) -> None:
        ids = group_ids(self.frame, columns)
        if (crowded := np.bincount(ids)[ids] > 1).any():
            rows = self.frame.filter(ids == ids[crowded][0])
            varying = [c for c in rows.columns if c in self.planned and rows[c].n_unique() > 1]
            raise InvalidInput(
                f"the {what} {self.locate(pl.Series(crowded), columns)} has {len(rows)} values, "
                f"which differ in {', '.join(varying) or 'no column'}; add a step that leaves one, "
                "such as a mean by it"
            )

    def locate(self, mask: pl.Series, columns: list[str] | None = None) -> str:
        """The first of some rows, for a message."""
        if columns is None:
            columns = [c for c in self.frame.columns if c in self.planned and "." not in c]
        row = self.frame.filter(mask).row(0, named=True)
        return show({column: row[column] for column in columns}, 200)


def meanings(name: str, columns: Iterable[str]) -> list[str]:
    """The column of this name, or else the labels of this name, or else those but for case."""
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
    """0, 1, ... in the order of the values, with null first."""
    levels = series.unique().drop_nulls().sort()
    if series.dtype == pl.String:
        places = series.cast(pl.Enum(levels)).to_physical().cast(pl.Int64)
    else:
        known, all_ = (s.cast(pl.Float64).fill_null(0).to_numpy() for s in (levels, series))
        places = pl.Series(np.searchsorted(known, all_))
    if series.has_nulls():
        places = pl.select(pl.when(series.is_null()).then(0).otherwise(places + 1)).to_series()
    return np.asarray(places.to_numpy(), dtype=np.int64)


def group_ids(frame: pl.DataFrame, columns: Iterable[str]) -> Ints:
    """Each row's group, numbered in the order of the columns' values."""
    columns = list(columns)
    if columns[:1] == [DRAW] and (size := copied_rows(frame.select(columns))):
        own = group_ids(frame.head(size), columns[1:])
        return np.ravel(np.arange(len(frame) // size)[:, None] * (int(own.max()) + 1) + own)
    ids = np.zeros(len(frame), dtype=np.int64)
    for column in columns:
        more = codes(frame[column])
        ids = ids * (int(more.max()) + 1) + more
        if ids.max() < 4 * len(ids):
            ids = (np.cumsum(np.bincount(ids) > 0) - 1)[ids]
        else:
            ids = np.unique(ids, return_inverse=True)[1]
    return ids


def copied_rows(frame: pl.DataFrame) -> int:
    """The rows of one draw if every draw repeats them, so that they can be grouped once; or 0."""
    draws = frame[DRAW].to_numpy()
    size, rest = divmod(len(draws), int(draws[-1]) + 1)
    if rest or (draws.reshape(-1, size) != np.arange(draws[-1] + 1)[:, None]).any():
        return 0
    rows = frame.drop(DRAW)
    return size if rows.slice(size).equals(rows.slice(0, len(draws) - size)) else 0


def first_rows(ids: Ints) -> Ints:
    first = np.full(ids.max() + 1, len(ids))
    np.minimum.at(first, ids, np.arange(len(ids)))
    return first


def is_constant(series: pl.Series, ids: Ints, first: Ints | None = None) -> bool:
    """Whether a column has one value in each group."""
    first = first_rows(ids) if first is None else first
    return bool(series.eq_missing(series.gather(first[ids])).all())
