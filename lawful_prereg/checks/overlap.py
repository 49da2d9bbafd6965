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
"""The size of a dense block of pairs."""
_DENSE_SHARE = 1 / 300
"""A gram goes the dense way when this share of all pairs have it in common."""


def words(text: str) -> list[str]:
    """Lower-cased runs of letters and digits."""
    if not text.isascii():
        text = _INVISIBLE.sub("", unicodedata.normalize("NFKC", text))
    return _WORD.findall(text.lower())


def nearest(prompts: Sequence[str], references: Sequence[str]) -> tuple[Floats, Ints]:
    """Each prompt's largest Jaccard index of word 5-grams with any reference, and which that is.

    Both results have the shape [prompts]. A text of under five words has no gram and scores 0, but
    two with the same letters and digits in the same order always score 1.
    """
    if not prompts or not references:
        return np.zeros(len(prompts)), np.zeros(len(prompts), dtype=np.int64)
    word_numbers: dict[str, int] = defaultdict(itertools.count().__next__)
    spellings = []
    numbered = []
    for text in (*prompts, *references):
        found = words(text)
        spellings.append("".join(found) or "".join(text.split()))
        numbered.append(np.fromiter(map(word_numbers.__getitem__, found), np.int64, len(found)))
    count = len(prompts)
    grams = incidence(numbered)
    best, closest = _largest_jaccard(grams[:count], grams[count:])

    reference_spelt = {spelling: index for index, spelling in enumerate(spellings[count:])}
    for row, spelling in enumerate(spellings[:count]):
        if spelling in reference_spelt:
            best[row] = 1
            closest[row] = reference_spelt[spelling]
    return best, closest


def incidence(texts: list[Ints]) -> Any:
    """A sparse matrix [texts, distinct 5-grams], with 1 where a text has a gram.

    Each text is given as an array with a number for each of its words.
    """
    from scipy import sparse

    singles = np.concatenate(texts)
    owner = np.repeat(np.arange(len(texts)), [len(text) for text in texts])
    if len(singles) < GRAM:
        return sparse.csr_array((len(texts), 1), dtype=np.float32)
    # Number the runs of 2, 4 and 5 words from each position. `dense` renumbers from 0 each time,
    # so every number stays below `base`.
    base = len(singles)
    twos = dense(singles[:-1] * base + singles[1:])
    fours = dense(twos[:-2] * base + twos[2:])
    in_one_text = owner[:-4] == owner[4:]
    fives = dense((fours[:-1] * base + singles[4:])[in_one_text])

    ones = np.ones(len(fives), dtype=np.float32)
    shape = (len(texts), int(fives.max(initial=0)) + 1)
    matrix = sparse.csr_array((ones, (owner[4:][in_one_text], fives)), shape=shape)
    matrix.data[:] = 1  # A gram that a text repeats was summed.
    return matrix


def _largest_jaccard(left: Any, right: Any) -> tuple[Floats, Ints]:
    """For each row of `left`, its largest Jaccard index with a row of `right`, and that row.

    Both are incidence matrices over the same grams. The intersections `left @ right.T` are taken a
    block at a time: sparsely for rare grams, and densely for those that many pairs share.
    """
    left_sizes = np.diff(left.indptr).astype(np.float32)
    right_sizes = np.diff(right.indptr).astype(np.float32)
    left_uses = np.bincount(left.indices, minlength=left.shape[1])
    right_uses = np.bincount(right.indices, minlength=right.shape[1])
    share_of_pairs = left_uses * (right_uses / (len(left_sizes) * len(right_sizes)))
    is_common = (share_of_pairs > _DENSE_SHARE) & (share_of_pairs.sum() > 0.1)
    common = np.flatnonzero(is_common)
    rare = np.flatnonzero((share_of_pairs > 0) & ~is_common)
    rare_left, rare_right = left[:, rare], right[:, rare]
    common_left, common_right = left[:, common], right[:, common]

    # For short texts, float32 keeps unequal ratios apart.
    ratio_dtype = np.float32 if left_sizes.max() + right_sizes.max() < 2048 else np.float64
    block_rows = _ROWS if len(common) else 128
    block_columns = _COLUMNS if len(common) else len(right_sizes)
    best = np.zeros(len(left_sizes))
    closest = np.zeros(len(left_sizes), dtype=np.int64)
    for first_column in range(0, len(right_sizes), block_columns):
        columns = slice(first_column, first_column + block_columns)
        sparse_block = rare_right[columns].T.tocsr()
        dense_block = common_right[columns].toarray().T
        for first_row in range(0, len(left_sizes), block_rows):
            rows = slice(first_row, first_row + block_rows)
            pairs = (rare_left[rows] @ sparse_block).tocoo()
            row, column, shared = pairs.row, pairs.col, pairs.data
            if len(common):  # Keep only each row's best pair of the block.
                intersections = common_left[rows].toarray() @ dense_block
                intersections[row, column] += shared
                # shared / (sum of sizes) ranks pairs as the Jaccard does.
                totals = np.add.outer(np.maximum(left_sizes[rows], 1), right_sizes[columns])
                ratios = np.divide(intersections, totals, dtype=ratio_dtype)
                row = np.arange(len(intersections))
                column = ratios.argmax(axis=1)
                shared = intersections[row, column]
            row = row + first_row
            column = column + first_column
            shared = shared.astype(np.float64)
            jaccard = shared / np.maximum(left_sizes[row] + right_sizes[column] - shared, 1)
            np.maximum.at(best, row, jaccard)
            reached = (jaccard == best[row]) & (jaccard > 0)
            closest[row[reached]] = column[reached]
    return best, closest
