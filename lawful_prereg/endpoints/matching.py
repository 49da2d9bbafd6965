"""Which rows meet a condition."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from lawful_prereg.endpoints.sheet import Sheet, group_ids
from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.spec.base import Scalar
from lawful_prereg.spec.conditions import Condition, Match, as_condition
from lawful_prereg.stats.arrays import Ints, Undefined


def split_match(sheet: Sheet, match: Match) -> tuple[Match, Match]:
    """The entries that the design decides, and those that the data does."""
    design: Match = {}
    data: Match = {}
    for name, entry in match.items():
        names = filter(None, (name, as_condition(entry).same_as, as_condition(entry).differs_from))
        known = all(sheet.column(column) in sheet.planned for column in names)
        (design if known else data)[name] = entry
    return design, data


def matches(sheet: Sheet, match: Match, strict: bool = False) -> pl.Series:
    """With `strict`, a level that no row has is an error."""
    mask = pl.repeat(True, len(sheet.frame), eager=True)
    for name, entry in match.items():
        mask &= _meets(sheet, sheet.column(name), as_condition(entry), strict)
    return mask


def among(series: pl.Series, levels: Sequence[Scalar | None], strict: bool = False) -> pl.Series:
    mask = pl.Series(np.zeros(len(series), dtype=bool))
    for level in levels:
        fits = level is None or kind_of(series) == kind_of(pl.Series([level]))
        found = fits and (series.is_null() if level is None else series.eq_missing(level))
        if not isinstance(found, pl.Series) or (strict and not found.any()):
            known = series.unique().sort().to_list()
            raise InvalidInput(f"{series.name} has no level {show(level)}; {hint(level, known)}")
        mask |= found
    return mask


def kind_of(series: pl.Series) -> str:
    return (
        "number" if series.dtype.is_numeric() else "text" if series.dtype == pl.String else "truth"
    )


def require_comparable(left: pl.Series, right: pl.Series) -> None:
    if kind_of(left) != kind_of(right):
        raise InvalidInput(
            f"{left.name} ({kind_of(left)}) and {right.name} ({kind_of(right)}) can never be equal"
        )


def partners(sheet: Sheet, other: Sheet, on: list[str], source: str) -> Ints:
    """For each row, the one row of `other` that agrees with it on some columns."""
    sides = [[side.keys([name])[0] for name in on] for side in (sheet, other)]
    other.require_one_each(sides[1], "joined key")
    both = pl.DataFrame({"row": np.arange(len(sheet.frame) + len(other.frame))})
    for number, (left, right) in enumerate(zip(*sides, strict=True)):
        require_comparable(sheet.frame[left], other.frame[right])
        keys = [sheet.frame[left].to_frame("key"), other.frame[right].to_frame("key")]
        both = both.with_columns(pl.concat(keys, how="vertical_relaxed")["key"].alias(str(number)))
    ids, own = group_ids(both, both.columns[1:]), len(sheet.frame)
    partner = np.full(ids.max() + 1, -1)
    partner[ids[own:]] = np.arange(len(other.frame))
    if (alone := partner[ids[:own]] < 0).any():
        raise Undefined(f"{sheet.locate(pl.Series(alone), sides[0])} has no row in {source}")
    return partner[ids[:own]]


def _meets(sheet: Sheet, column: str, condition: Condition, strict: bool) -> pl.Series:
    series = sheet.frame[column]
    series = sheet.scalars(column) if series.dtype == pl.Array else series
    masks = []
    if condition.in_:
        masks.append(among(series, condition.in_, strict))
    if condition.not_in:
        masks.append(~among(series, condition.not_in, strict))
    for compare, bound in condition.limits():
        if not series.dtype.is_numeric():
            raise InvalidInput(f"{column} is not a number, so it cannot be compared with {bound:g}")
        masks.append(compare(series, bound))
    for name, equal in ((condition.same_as, True), (condition.differs_from, False)):
        if name:
            require_comparable(series, other := sheet.frame[sheet.column(name)])
            masks.append((series == other) == equal)
    return pl.select(pl.all_horizontal(masks)).to_series().fill_null(False)
