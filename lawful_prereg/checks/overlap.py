"""Exact word-5-gram Jaccard overlap between two sets of prompts.

Intersections are a product of incidence matrices. Grams that many prompts share (a template) go
through dense arithmetic, where small whole numbers are exact; the others through sparse.
"""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from lawful_prereg.stats.arrays import Floats, Ints, dense

GRAM = 5
_WORD = re.compile(r"[^\W_]+")
_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
_ROWS, _COLUMNS = 512, 8192
_DENSE_SHARE = 1 / 300
"""A gram goes the dense way when this share of all pairs have it in common."""


def words(text: str) -> list[str]:
    """Lower-cased runs of letters and digits."""
    if not text.isascii():
        text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text))
    return _WORD.findall(text.lower())


def nearest(prompts: Sequence[str], references: Sequence[str]) -> tuple[Floats, Ints]:
    """Each prompt's largest Jaccard with any reference, and that reference.

    Under five words it is 0, but the same letters and digits in the same order always give 1.
    """
    best, which = np.zeros(len(prompts)), np.zeros(len(prompts), dtype=np.int64)
    if not prompts or not references:
        return best, which
    numbering: dict[str, int] = defaultdict(itertools.count().__next__)
    spelt, coded = [], []
    for text in (*prompts, *references):
        found = words(text)
        spelt.append("".join(found) or "".join(text.split()))
        coded.append(np.fromiter(map(numbering.__getitem__, found), np.int64, len(found)))
    grams = incidence(coded)
    _largest(grams[: len(prompts)], grams[len(prompts) :], best, which)
    same = {letters: place for place, letters in enumerate(spelt[len(prompts) :])}
    for row, letters in enumerate(spelt[: len(prompts)]):
        if letters in same:
            best[row], which[row] = 1, same[letters]
    return best, which


def incidence(texts: list[Ints]) -> Any:
    """[texts, distinct grams], with 1 where a text has a gram."""
    from scipy import sparse

    owner, one = np.repeat(np.arange(len(texts)), [len(t) for t in texts]), np.concatenate(texts)
    if len(one) < GRAM:
        return sparse.csr_array((len(texts), 1), dtype=np.float32)
    two = dense(one[:-1] * len(one) + one[1:])
    four = dense(two[:-2] * len(one) + two[2:])
    whole = owner[:-4] == owner[4:]
    five = dense((four[:-1] * len(one) + one[4:])[whole])
    cells = np.ones(len(five), dtype=np.float32), (owner[4:][whole], five)
    matrix = sparse.csr_array(cells, shape=(len(texts), int(five.max(initial=0)) + 1))
    matrix.data[:] = 1
    return matrix


def _largest(left: Any, right: Any, best: Floats, which: Ints) -> None:
    sizes, other_sizes = (np.diff(side.indptr).astype(np.float32) for side in (left, right))
    uses = [np.bincount(side.indices, minlength=side.shape[1]) for side in (left, right)]
    share = uses[0] * (uses[1] / (len(sizes) * len(other_sizes)))
    common = (share > _DENSE_SHARE) & (share.sum() > 0.1)
    rare = (share > 0) & ~common
    rare_left, rare_right, common_left, common_right = (
        side[:, np.flatnonzero(kind)] for kind in (rare, common) for side in (left, right)
    )
    short = sizes.max() + other_sizes.max() < 2048  # Float32 then keeps unequal ratios apart.
    columns, rows_at_once = (_COLUMNS, _ROWS) if common.any() else (len(other_sizes), 128)
    for first in range(0, len(other_sizes), columns):
        span = slice(first, first + columns)
        sparse_block, dense_block = rare_right[span].T.tocsr(), common_right[span].toarray().T
        for start in range(0, len(sizes), rows_at_once):
            rows = slice(start, start + rows_at_once)
            pairs = (rare_left[rows] @ sparse_block).tocoo()
            row, column, shared = pairs.row, pairs.col, pairs.data
            if common.any():
                table = common_left[rows].toarray() @ dense_block
                table[row, column] += shared
                # shared / (sum of sizes) ranks pairs as the Jaccard does.
                totals = np.add.outer(np.maximum(sizes[rows], 1), other_sizes[span])
                ranks = np.divide(table, totals, dtype=np.float32 if short else np.float64)
                row, column = np.arange(len(table)), ranks.argmax(axis=1)
                shared = table[row, column]
            row, column, shared = row + start, column + first, shared.astype(np.float64)
            jaccard = shared / np.maximum(sizes[row] + other_sizes[column] - shared, 1)
            np.maximum.at(best, row, jaccard)
            reached = (jaccard == best[row]) & (jaccard > 0)
            which[row[reached]] = column[reached]
