"""Tests whose null moves labels."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lawful_prereg.stats.arrays import Codes, Floats, Ints, batches, dense, per_group, rebatched
from lawful_prereg.stats.statistics import Difference, Labelled, Linear, Welch
from lawful_prereg.stats.stream import Stream
from lawful_prereg.stats.tails import Alternative, Tested, p_from_t, tail

_MOST_ENUMERATED_CELLS = 30_000_000


class Relabellings:
    """The distinct arrangements of labels within blocks: all of them, if there are no more than
    `resamples`, or else that many drawn uniformly."""

    def __init__(self, labels: Ints, blocks: Ints | None, resamples: int, stream: Stream) -> None:
        blocks = np.zeros_like(labels) if blocks is None else dense(blocks)
        self._order = np.lexsort((labels, blocks))
        self._labels, self._blocks, self._stream = labels[self._order], blocks[self._order], stream
        self.by_block = np.split(self._labels, np.cumsum(np.bincount(blocks))[:-1])
        cells = np.unique(blocks * (labels.max() + 1) + labels, return_counts=True)[1]
        log_count = sum(math.lgamma(n + 1) for n in np.bincount(blocks).tolist()) - sum(
            math.lgamma(n + 1) for n in cells.tolist()
        )
        count = round(math.exp(min(log_count, 100)))
        self.exact = count <= resamples and count * len(labels) <= _MOST_ENUMERATED_CELLS
        self.draws = count if self.exact else resamples

    def __iter__(self) -> Iterator[Codes]:
        """[draws, units] label codes, a batch at a time."""
        back = self._order.argsort()
        for batch in self._enumerated() if self.exact else self._sampled():
            yield batch if len(self.by_block) == 1 and not self.exact else batch[:, back]

    def _enumerated(self) -> Iterator[Codes]:
        tables, done = [_arrangements(block) for block in self.by_block], 0
        for count in batches(self.draws, len(self._labels)):
            rest, parts = np.arange(done, done + count), []
            for table in tables:
                rest, row = np.divmod(rest, len(table))
                parts.append(table[row])
            yield np.hstack(parts)
            done += count

    def _sampled(self) -> Iterator[Codes]:
        """Sort keys of the form (block, random bits, label) and keep the label."""
        units = len(self._labels)
        low, high = int(self._labels.max()).bit_length(), int(self._blocks.max()).bit_length()
        size = 4 if low + high + units.bit_length() + 12 <= 32 else 8
        kind, top = np.dtype(f"u{size}").type, 8 * size - high
        fixed = self._labels.astype(kind) | (self._blocks.astype(kind) << kind(top % (8 * size)))
        tiled = np.tile(fixed, next(batches(self.draws, units)))
        for count in batches(self.draws, units):
            keys = self._stream.words((count, units), size)
            keys &= kind((1 << top) - (1 << low))
            cells = keys.ravel()  # Short rows would each cost a loop of their own.
            cells |= tiled[: cells.size]
            keys.sort(axis=1)
            keys &= kind((1 << low) - 1)
            yield keys.view(f"i{size}")


def _arrangements(labels: Ints) -> Codes:
    """Every distinct order of the labels, grown one place at a time."""
    kinds, counts = np.unique(labels, return_counts=True)
    left, levels = counts[None].astype(np.int32), []
    for _ in labels:
        parent, kind = np.nonzero(left)
        left = left[parent]
        left[np.arange(len(kind)), kind] -= 1
        levels.append((parent, kind))
    table, row = np.empty((len(labels), len(left)), dtype=np.int32), np.arange(len(left))
    for place, (parent, kind) in reversed(list(enumerate(levels))):
        table[place], row = kinds[kind[row]], parent[row]
    return np.ascontiguousarray(table.T)


def permutation(
    points: Sequence[Labelled],
    alternative: Alternative,
    resamples: int,
    stream: Stream,
    blocks: Ints | None = None,
    clusters: Ints | None = None,
    studentized: bool = False,
) -> Tested:
    """Permute the units' labels within blocks. With several points, test the maximum.

    Where each cluster has one label, whole clusters trade labels; otherwise labels move only
    inside their cluster. With `studentized`, differences are compared as Welch's t, unless a group
    has one unit and so no variance. That alone still rejects too often where a small group varies
    more than a large one, so with unequal groups p is at least that of Welch's test.
    """
    first, spread = points[0], None
    labels, blocks = first.labels, np.zeros_like(first.labels) if blocks is None else blocks
    if clusters is not None:
        whole, whole_blocks = per_group(labels, clusters), per_group(blocks, clusters)
        if whole is None or whole_blocks is None:
            blocks = blocks * (clusters.max() + 1) + clusters
        else:
            labels, blocks, spread = whole, whole_blocks, clusters
    draws = Relabellings(labels, blocks, resamples, stream)
    pivots = []
    if studentized and isinstance(first, Difference) and np.bincount(labels, minlength=2).min() > 1:
        pivots = [Welch(p, dense(blocks)) for p in points if isinstance(p, Difference)]
    if spread is None:
        null = [_statistics([*points, *pivots], batch) for batch in draws]
    else:
        null = [np.stack([p.regrouped(batch[:, spread]) for p in points]) for batch in draws]
    of_points, of_pivots = np.split(np.hstack(null), [len(points)])
    mirrored = isinstance(first, Linear) and draws.exact and _mirrored(first, draws.by_block)
    plain = _tested(points, of_points, alternative, draws.exact, mirrored)
    if not pivots:
        return plain
    tested = _tested(pivots, of_pivots, alternative, draws.exact, mirrored)
    if 2 * labels.sum() != len(labels):
        t, freedom = pivots[tested.best].observed()
        tested = replace(tested, p=max(tested.p, p_from_t(t, freedom, alternative)))
    return replace(tested, null_mean=plain.null_mean)


def circular_shift(point: Labelled, alternative: Alternative, reverse: bool) -> Tested:
    """All rotations of the labels, the null one included, and perhaps of the reversed labels."""
    null = []
    for labels in (point.labels, point.labels[::-1])[: 1 + reverse]:
        turns = np.lib.stride_tricks.sliding_window_view(np.tile(labels, 2)[:-1], len(labels))
        for part in rebatched([turns], (1 << 20) // len(labels)):
            null.append(_statistics([point], part))
    return _tested([point], np.hstack(null), alternative, exact=True, mirrored=None)


def _statistics(points: Sequence[Labelled], labels: Codes) -> Floats:
    return np.stack([point.relabelled(labels) for point in points])


def _tested(
    points: Sequence[Labelled],
    null: Floats,
    alternative: Alternative,
    exact: bool,
    mirrored: bool | None,
) -> Tested:
    observed = _statistics(points, points[0].labels[None])[:, 0]
    scale = max(point.scale for point in points)
    return tail(observed, null, alternative, exact, scale, points[0].centre, mirrored)


def _mirrored(point: Linear, by_block: list[Ints]) -> bool:
    scores = point.s - point.s[np.concatenate(by_block)].mean()
    return all(np.allclose(scores[block], -scores[block[::-1]], atol=1e-12) for block in by_block)
