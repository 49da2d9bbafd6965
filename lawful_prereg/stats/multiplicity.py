"""Adjusted p-values for a family of tests."""

from typing import Literal, assert_never

import numpy as np

from lawful_prereg.stats.arrays import Floats, finite


def adjust(p: Floats, method: Literal["holm", "benjamini_hochberg"]) -> Floats:
    """Adjusted p-values, in the given order. Holm's control the family-wise error rate, and
    Benjamini and Hochberg's the false discovery rate."""
    order = np.argsort(finite(p), kind="stable")
    count = len(p)
    match method:
        case "holm":
            ordered = np.maximum.accumulate(p[order] * np.arange(count, 0, -1))
        case "benjamini_hochberg":
            scaled = p[order] * count / np.arange(1, count + 1)
            ordered = np.minimum.accumulate(scaled[::-1])[::-1]
        case _:
            assert_never(method)
    adjusted = np.empty(count)
    adjusted[order] = np.minimum(ordered, 1)
    return adjusted
