"""Array types, and what counts as a number and as a tie."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from lawful_prereg.errors import InvalidInput

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Codes = NDArray[np.signedinteger]
"""Integers of any width."""

TIE = 2.0**-42
"""Values closer than this share of the data's magnitude are equal: about 1,000 roundings."""


class Undefined(InvalidInput):
    """These values give the quantity no meaning."""


def finite(values: Floats, what: str = "a value") -> Floats:
    if not np.isfinite(values).all():
        raise Undefined(f"{what} is not a finite number")
    return values


def magnitude(values: Floats) -> float:
    return float(np.abs(values).max())


def snapped(results: Floats, scale: Floats | float) -> Floats:
    """Zero where terms of this size cancelled and left only rounding, which is not an effect."""
    return np.where(np.abs(results) < TIE * scale, 0.0, results)


def dense(values: NDArray[np.generic]) -> Ints:
    """Codes 0, 1, ... in the order of the values."""
    return np.unique(values, return_inverse=True)[1].astype(np.int64)


def tie_codes(values: Floats) -> Ints:
    """`dense`, but values that differ only by rounding share a code."""
    order = np.argsort(values, kind="stable")
    ordered = values[order]
    apart = np.diff(ordered) > TIE * np.maximum(np.abs(ordered[1:]), np.abs(ordered[:-1]))
    codes = np.zeros(len(values), dtype=np.int64)
    codes[order[1:]] = np.cumsum(apart)
    return codes


def group_means(values: Floats, groups: Ints) -> Floats:
    return np.asarray(np.bincount(groups, values) / np.bincount(groups), dtype=np.float64)


def group_medians(values: Floats, groups: Ints) -> Floats:
    ordered, sizes = values[np.lexsort((values, groups))], np.bincount(groups)
    starts = np.cumsum(sizes) - sizes
    return np.asarray((ordered[starts + (sizes - 1) // 2] + ordered[starts + sizes // 2]) / 2)


def per_group(values: Ints, groups: Ints) -> Ints | None:
    """Each group's value, if it has only one."""
    shared = np.zeros(groups.max() + 1, dtype=np.int64)
    shared[groups] = values
    return shared if (shared[groups] == values).all() else None


def mixed(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's step and multiplications, without its last shift."""
    words = words + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words


def keep_heap() -> None:
    """Stop glibc from handing each freed temporary back to the system, to be faulted in again.

    Freeing one large block raises its thresholds for good (see M_MMAP_THRESHOLD in mallopt(3)),
    which makes loops over arrays of a few megabytes up to three times faster. The block is never
    touched, so this costs nothing anywhere.
    """
    np.empty(31 << 20, dtype=np.uint8)


def batches(draws: int, size: int) -> Iterator[int]:
    """Draws per batch, so that a batch stays in the cache. Results depend on this rule."""
    keep_heap()
    most = max((1 << 12) // size, 16 if size <= 1 << 10 else 4) * 16 if size <= 1 << 13 else 1
    for done in range(0, draws, most):
        yield min(most, draws - done)


def rebatched(draws: Iterable[Codes], most: int) -> Iterator[Codes]:
    """The same draws, in batches of at most so many, and at least one."""
    for batch in draws:
        yield from np.array_split(batch, -(-len(batch) // max(most, 1)))
