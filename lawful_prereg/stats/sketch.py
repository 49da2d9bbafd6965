"""A recording's fingerprint: the smallest hashes of its rows. Renaming, reordering or trimming a
recording keeps many of them, and two different recordings share none."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lawful_prereg.stats.arrays import mixed

_KEPT, _SHARED = 32, 2


def sketch(rows: NDArray[Any]) -> str:
    """Of [rows, numbers], compared as float32."""
    words = np.ascontiguousarray(rows + 0.0, dtype="<f4").view("<u4").astype(np.uint64)
    hashes = np.zeros(len(words), dtype=np.uint64)
    for column in words.T:
        hashes = mixed(hashes + column)
    return " ".join(f"{int(h) & (1 << 48) - 1:012x}" for h in np.unique(hashes)[:_KEPT])


def same_content(one: str, other: str) -> bool:
    return one == other or len({*one.split()} & {*other.split()}) >= _SHARED
