"""Statistics of one value for each unit, in the forms that resampling needs.

`weighted` takes a [units, draws] matrix of how often each unit was drawn, so a bootstrap sorts
nothing. `relabelled` takes a [draws, units] matrix of label codes. Both give NaN for a draw on
which the statistic is undefined.
"""

from abc import ABC, abstractmethod

import numpy as np

from lawful_prereg.stats.arrays import (
    Codes,
    Floats,
    Ints,
    Undefined,
    finite,
    magnitude,
    snapped,
    tie_codes,
)


class Statistic(ABC):
    units: int
    scale = 1.0
    """The size against which rounding errors are judged."""
    centre: float | None = 0.0
    """What "no effect" is for a two-sided test; None where only the null's mean can say."""

    @abstractmethod
    def weighted(self, counts: Codes) -> Floats: ...

    def estimate(self) -> float:
        with np.errstate(all="ignore"):
            value = float(snapped(self.weighted(np.ones((self.units, 1), np.int64)), self.scale)[0])
        if not np.isfinite(value):
            raise Undefined("the statistic is undefined: a group is empty, or a column is constant")
        return value


class Labelled(Statistic):
    """A statistic of values against labels, which a permutation test can move."""

    labels: Ints

    @abstractmethod
    def relabelled(self, labels: Codes) -> Floats: ...

    def regrouped(self, labels: Codes) -> Floats:
        """`relabelled`, for draws that change how many units have each label."""
        return self.relabelled(labels)


class Linear(Labelled):
    """Under relabelling it is `centre` + Σ a(unit) s(label)."""

    a: Floats
    s: Floats

    def relabelled(self, labels: Codes) -> Floats:
        if len(self.s) == 2:  # No look-up is needed, since Σ a = 0.
            total = np.einsum(
                "du,u->d", labels.astype(np.float64), self.a * (self.s[1] - self.s[0])
            )
        else:
            total = np.einsum("du,u->d", self.s.take(labels), self.a)
        return np.asarray(total + self.centre)


def _total(values: Floats, counts: Codes) -> Floats:
    return np.asarray(np.einsum("u,ud->d", values, counts.astype(np.float64)))


def _running(counts: Codes) -> Codes:
    """Row i is the sum of the rows before i."""
    sums = np.zeros((len(counts) + 1, counts.shape[1]), dtype=counts.dtype)
    if counts.shape[1] > 1000:  # Long rows add faster one at a time.
        for before, row, after in zip(sums, counts, sums[1:], strict=False):
            np.add(before, row, out=after)
        return sums
    # No count is negative and no sum overflows, so several can be added as one 64-bit word.
    word = np.int64 if counts[:1].nbytes % 8 == 0 else counts.dtype
    np.cumsum(counts.view(word), axis=0, out=sums[1:].view(word))
    return sums


class _Ranks:
    """How many drawn units of one set lie below each unit of another, ties counting a half."""

    def __init__(self, codes: Ints, among: Ints, of: Ints) -> None:
        self._order = among[np.argsort(codes[among], kind="stable")]
        ordered = codes[self._order]
        self._below = np.searchsorted(ordered, codes[of], "left")
        self._up_to = np.searchsorted(ordered, codes[of], "right")

    def doubled(self, counts: Codes) -> tuple[Codes, Codes]:
        """Twice that number, and the size of the drawn set."""
        running = _running(counts[self._order])
        ranks = running[self._below]
        ranks += running[self._up_to]
        return ranks, running[-1]


def _centred_ranks(codes: Ints) -> Floats:
    sizes = np.bincount(codes)
    return np.asarray(np.cumsum(sizes) - sizes / 2 - len(codes) / 2)


class Mean(Statistic):
    def __init__(self, values: Floats) -> None:
        self.values, self.units, self.scale = finite(values), len(values), magnitude(values)

    def weighted(self, counts: Codes) -> Floats:
        return np.asarray(_total(self.values, counts) / counts.sum(axis=0))


class Median(Statistic):
    def __init__(self, values: Floats) -> None:
        self._order = np.argsort(finite(values), kind="stable")
        self._sorted, self.units = values[self._order], len(values)
        self.scale = float(np.median(np.abs(values)))

    def weighted(self, counts: Codes) -> Floats:
        running = _running(counts[self._order])[1:]
        size = running[-1]
        places = (size - 1) // 2, size // 2
        middles = [(running <= place).sum(axis=0, dtype=size.dtype) for place in places]
        low, high = (self._sorted.take(at, mode="clip") for at in middles)
        return np.where(size > 0, (low + high) / 2, np.nan)


class Difference(Linear):
    """The mean of the units labelled 1 less the mean of those labelled 0."""

    def __init__(self, values: Floats, labels: Ints) -> None:
        self.values, self.labels, self.units = finite(values), labels, len(values)
        self.scale, self.a = magnitude(values), values - values.mean()
        self.s = np.array([-1, 1]) / np.maximum(np.bincount(labels, minlength=2), 1)

    def weighted(self, counts: Codes) -> Floats:
        low, high = (
            _total(self.values[side], counts[side]) / counts[side].sum(axis=0)
            for side in (self.labels == 0, self.labels == 1)
        )
        return np.asarray(high - low)


class Auc(Linear):
    """P(a unit labelled 1 is above one labelled 0), ties counting a half."""

    centre = 0.5

    def __init__(self, values: Floats, labels: Ints) -> None:
        codes, self.labels, self.units = tie_codes(finite(values)), labels, len(values)
        low, self._high = np.flatnonzero(labels == 0), np.flatnonzero(labels == 1)
        self._ranks = _Ranks(codes, among=low, of=self._high)
        self.a = _centred_ranks(codes)[codes]
        self.s = np.array([0, 1]) / max(len(low) * len(self._high), 1)

    def weighted(self, counts: Codes) -> Floats:
        (wins, lows), highs = self._ranks.doubled(counts), counts[self._high]
        wide: type[np.signedinteger] = np.int32 if counts.itemsize == 2 else np.int64
        pairs = lows.astype(wide) * highs.sum(axis=0, dtype=highs.dtype)
        return np.asarray((wins.astype(wide) * highs).sum(axis=0, dtype=wide) / (2 * pairs))

    def regrouped(self, labels: Codes) -> Floats:
        highs = labels.sum(axis=1)
        return np.asarray((labels * self.a).sum(axis=1) / (highs * (self.units - highs)) + 0.5)


class Spearman(Linear):
    def __init__(self, values: Floats, other: Floats) -> None:
        codes, self.labels = tie_codes(finite(values)), tie_codes(finite(other))
        self.units, everyone = len(values), np.arange(len(values))
        self._ranks = [_Ranks(c, everyone, everyone) for c in (codes, self.labels)]
        self.a, self.s = _centred_ranks(codes)[codes], _centred_ranks(self.labels)
        self.a /= np.sqrt((self.a**2).sum() * (self.s[self.labels] ** 2).sum()) or 1

    def weighted(self, counts: Codes) -> Floats:
        x, y = (np.subtract(*ranks.doubled(counts)).astype(np.float64) for ranks in self._ranks)
        xy, xx, yy = (np.einsum("ud,ud->d", a * counts, b) for a, b in ((x, y), (x, x), (y, y)))
        return np.asarray(xy / np.sqrt(xx * yy))

    def regrouped(self, labels: Codes) -> Floats:
        from scipy.stats import rankdata

        ranks = rankdata(labels, axis=1) - (self.units + 1) / 2
        spread = np.sqrt((ranks**2).sum(axis=1) * (self.a**2).sum())
        return np.asarray((ranks * self.a).sum(axis=1) / spread)


class Accuracy(Labelled):
    centre = None

    def __init__(self, predicted: Ints, truth: Ints) -> None:
        self.predicted, self.labels, self.units = predicted, truth, len(truth)

    def weighted(self, counts: Codes) -> Floats:
        return np.asarray(counts[self.predicted == self.labels].sum(axis=0) / counts.sum(axis=0))

    def relabelled(self, labels: Codes) -> Floats:
        return np.asarray((labels == self.predicted).mean(axis=1))


class MacroF1(Accuracy):
    """The mean F1 of the classes that are true or predicted for any unit; undefined counts as 0."""

    def _mean(self, tallies: list[tuple[Ints, Ints]]) -> Floats:
        return np.asarray(np.mean([2 * hits / np.maximum(n, 1) for hits, n in tallies], axis=0))

    def weighted(self, counts: Codes) -> Floats:
        tallies = []
        for kind in np.union1d(self.predicted, self.labels):
            said, true = self.predicted == kind, self.labels == kind
            tallies.append((counts[said & true].sum(0), counts[said].sum(0) + counts[true].sum(0)))
        return self._mean(tallies)

    def relabelled(self, labels: Codes) -> Floats:
        tallies = []
        for kind in np.union1d(self.predicted, self.labels):
            said, true = self.predicted == kind, labels == kind
            tallies.append((true[:, said].sum(axis=1), said.sum() + true.sum(axis=1)))
        return self._mean(tallies)


class FleissKappa(Statistic):
    def __init__(self, votes: Ints) -> None:
        """`votes` is [units, categories]: how many raters chose each."""
        raters = votes.sum(axis=1)
        if raters.min() < 2 or raters.min() != raters.max():
            raise Undefined("Fleiss' kappa needs the same number of raters, 2 or more, per unit")
        self.units, self._shares = len(votes), votes / raters[0]
        self._agreement = Mean((votes * (votes - 1)).sum(axis=1) / (raters * (raters - 1)))

    def weighted(self, counts: Codes) -> Floats:
        chance = sum(Mean(share).weighted(counts) ** 2 for share in self._shares.T)
        return np.asarray((self._agreement.weighted(counts) - chance) / (1 - chance))
