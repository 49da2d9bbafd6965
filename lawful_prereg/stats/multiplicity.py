"""Adjusted p-values for a family of tests."""

import numpy as np

from lawful_prereg.stats.arrays import Floats, finite


def adjust(p: Floats, method: str) -> Floats:
    order, count = np.argsort(finite(p), kind="stable"), len(p)
    if method == "holm":
        ordered = np.maximum.accumulate(p[order] * np.arange(count, 0, -1))
    else:
        ordered = np.minimum.accumulate((p[order] * count / np.arange(1, count + 1))[::-1])[::-1]
    adjusted = np.empty(count)
    adjusted[order] = np.minimum(ordered, 1)
    return adjusted
