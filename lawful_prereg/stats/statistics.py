"""Statistics of one value for each unit, in the forms that resampling needs.

`weighted` takes a [units, draws] matrix of how often each unit was drawn, so a bootstrap sorts
nothing. `relabelled` takes a [draws, units] matrix of label codes. Both give NaN for a draw on
which the statistic is undefined. `influence` serves the intervals and tests in closed form.
"""

from abc import ABC, abstractmethod

import numpy as np

from lawful_prereg.stats.arrays import (
    TIE,
    Codes,
    Floats,
    Ints,
    Undefined,
    dense,
    finite,
    group_means,
    magnitude,
    snapped,
    tie_codes,
)


class Statistic(ABC):
    """A statistic of `units` values, which can be recomputed for many resamples at once."""

    units: int
    scale = 1.0
    """The size against which rounding errors are judged."""
    centre: float | None = 0.0
    """What "no effect" is for a two-sided test; None where only the null's mean can say."""

    least = 0.0
    """For a statistic that is at most 1, its least value."""

    @abstractmethod
    def weighted(self, counts: Codes) -> Floats:
        """The statistic of each resample, from how often it drew each unit: [units, draws]."""

    def influence(self) -> Floats:
        """For each unit, the derivative of the estimate by how often that unit counts."""
        raise NotImplementedError

    def estimate(self) -> float:
        """The statistic of the units as they are. Raises Undefined if it has no value."""
        with np.errstate(all="ignore"):
            value = float(snapped(self.weighted(np.ones((self.units, 1), np.int64)), self.scale)[0])
        if not np.isfinite(value):
            raise Undefined("the statistic is undefined: a group is empty, or a column is constant")
        return value


class Labelled(Statistic):
    """A statistic of values against labels, which a permutation test can move."""

    labels: Ints

    @abstractmethod
    def relabelled(self, labels: Codes) -> Floats:
        """The statistic under each rearrangement of the labels, given as [draws, units] codes."""

    def regrouped(self, labels: Codes) -> Floats:
        """`relabelled`, for draws that change how many units have each label."""
        return self.relabelled(labels)


class Linear(Labelled):
    """A statistic that under relabelling is `centre` + Σ a[unit] × s[the unit's label].

    `a` holds the units' scores, which sum to 0, and `s` each label's coefficient.
    """

    a: Floats
    s: Floats

    def relabelled(self, labels: Codes) -> Floats:
        """centre + Σ a[unit] × s[label], for each row of [draws, units] label codes."""
        if len(self.s) == 2:  # No look-up is needed, since Σ a = 0.
            total = np.einsum(
                "du,u->d", labels.astype(np.float64), self.a * (self.s[1] - self.s[0])
            )
        else:
            total = np.einsum("du,u->d", self.s.take(labels), self.a)
        return np.asarray(total + self.centre)


def _total(values: Floats, counts: Codes) -> Floats:
    """Each draw's sum of the values, weighted by [units, draws] counts."""
    return np.asarray(np.einsum("u,ud->d", values, counts.astype(np.float64)))


def _running(counts: Codes) -> Codes:
    """Cumulative sums of [units, draws] counts, as [units + 1, draws]: row i sums those before
    i."""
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
    """For each unit in `of`, how many drawn units in `among` have a lower code, ties counting a
    half. Both are lists of units' indices."""

    def __init__(self, codes: Ints, among: Ints, of: Ints) -> None:
        self._order = among[np.argsort(codes[among], kind="stable")]
        ordered = codes[self._order]
        self._below = np.searchsorted(ordered, codes[of], "left")
        self._up_to = np.searchsorted(ordered, codes[of], "right")

    def doubled(self, counts: Codes) -> tuple[Codes, Codes]:
        """Twice those ranks, as [of, draws] integers, and each draw's count of units in `among`."""
        running = _running(counts[self._order])
        ranks = running[self._below]
        ranks += running[self._up_to]
        return ranks, running[-1]


def _centred_ranks(codes: Ints) -> Floats:
    """For each code, the mean rank of its units less the mean of all ranks."""
    sizes = np.bincount(codes)
    return np.asarray(np.cumsum(sizes) - sizes / 2 - len(codes) / 2)


def _sum_below(codes: Ints, weights: Floats) -> Floats:
    """For each unit, the weight of the units with a lower code, ties counting a half."""
    totals = np.bincount(codes, weights)
    return np.asarray((np.cumsum(totals) - totals / 2)[codes])


class Mean(Statistic):
    """The mean of the values."""

    def __init__(self, values: Floats) -> None:
        self.values = finite(values)
        self.units = len(values)
        self.scale = magnitude(values)

    def weighted(self, counts: Codes) -> Floats:
        """Each resample's mean, from [units, draws] counts of how often it drew each unit."""
        return np.asarray(_total(self.values, counts) / counts.sum(axis=0))

    def influence(self) -> Floats:
        """Each unit's term in the mean's error: (value − mean) / n."""
        return np.asarray((self.values - self.values.mean()) / self.units)


class Ratio(Statistic):
    """The mean of the values over the mean of the denominators."""

    def __init__(self, values: Floats, denominators: Floats) -> None:
        self._values = finite(values)
        self._denominators = finite(denominators)
        mean = float(denominators.mean())
        if abs(mean) <= TIE * magnitude(denominators):
            raise Undefined("the ratio is undefined: the mean of its denominator is 0")
        self.units = len(values)
        self.scale = magnitude(values) / abs(mean)
        self.denominator_shares = denominators / (mean * self.units)

    def weighted(self, counts: Codes) -> Floats:
        """Each resample's ratio of sums, from [units, draws] counts of its drawn units."""
        return np.asarray(_total(self._values, counts) / _total(self._denominators, counts))

    def influence(self) -> Floats:
        """Each unit's term in the ratio's error: (value − ratio × denominator) / Σ denominators."""
        shares = self._values / self._denominators.sum()
        return np.asarray(shares - shares.sum() * self.denominator_shares)


class Median(Statistic):
    """The median of the values."""

    def __init__(self, values: Floats) -> None:
        self._order = np.argsort(finite(values), kind="stable")
        self.values = values
        self._sorted = values[self._order]
        self.units = len(values)
        self.scale = float(np.median(np.abs(values)))

    def weighted(self, counts: Codes) -> Floats:
        """Each resample's median, from [units, draws] counts of its drawn units. The middle two are
        found in the running counts of the sorted values, so nothing is sorted again."""
        running = _running(counts[self._order])[1:]
        size = running[-1]
        places = (size - 1) // 2, size // 2
        middles = [(running <= place).sum(axis=0, dtype=size.dtype) for place in places]
        low, high = (self._sorted.take(at, mode="clip") for at in middles)
        return np.where(size > 0, (low + high) / 2, np.nan)


class Difference(Linear):
    """The mean of the units labelled 1 less the mean of those labelled 0."""

    def __init__(self, values: Floats, labels: Ints) -> None:
        self.values = finite(values)
        self.labels = labels
        self.units = len(values)
        self.scale = magnitude(values)
        self.a = values - values.mean()
        self.s = np.array([-1, 1]) / np.maximum(np.bincount(labels, minlength=2), 1)

    def weighted(self, counts: Codes) -> Floats:
        """Each resample's difference of means, from [units, draws] counts of its drawn units."""
        low, high = (
            _total(self.values[side], counts[side]) / counts[side].sum(axis=0)
            for side in (self.labels == 0, self.labels == 1)
        )
        return np.asarray(high - low)

    def influence(self) -> Floats:
        """Each unit's term in the error: ± (value − its group's mean) / its group's size."""
        return np.asarray(
            (self.a - group_means(self.a, self.labels)[self.labels]) * self.s[self.labels]
        )


class Welch(Linear):
    """A difference in units of Welch's standard error, as t / √(1 + t²): this orders relabellings
    as t does, and is ±1 where the groups have no variance. Each group needs two units.

    The variances are those about the means of the `blocks`, within which the labels move.
    """

    def __init__(self, difference: Difference, blocks: Ints) -> None:
        self.labels = difference.labels
        self.units = difference.units
        self.s = difference.s
        spread = magnitude(difference.a) or 1.0
        self.a = difference.a / spread
        self.scale = max(difference.scale / spread, 1.0)
        residuals = self.a - group_means(self.a, blocks)[blocks]
        self._powers = np.stack([residuals, residuals**2])
        self._sizes = np.bincount(self.labels)

    def weighted(self, counts: Codes) -> Floats:
        """Not available: this statistic is only ever permuted."""
        raise NotImplementedError

    def relabelled(self, labels: Codes) -> Floats:
        """t / √(1 + t²) for each row of [draws, units] 0/1 labels. Each group's variance comes from
        its sum of residuals and of their squares, which `_powers` holds for each unit."""
        high = np.einsum("du,ku->kd", labels.astype(np.float64), self._powers)
        low = self._powers.sum(axis=1, keepdims=True) - high
        variance = sum(
            np.maximum(squares - total**2 / size, 0) / (size * (size - 1))
            for (total, squares), size in zip((low, high), self._sizes, strict=True)
        )
        difference = snapped(super().relabelled(labels), self.scale)
        return np.asarray(difference / np.maximum(np.sqrt(difference**2 + variance), TIE))

    def observed(self) -> tuple[float, float]:
        """Welch's t itself and its degrees of freedom, for the labels as they are."""
        groups = [self._powers[0, self.labels == side] for side in (0, 1)]
        variances = np.array([max(group.var(ddof=1), TIE**2) / len(group) for group in groups])
        freedom = variances.sum() ** 2 / (variances**2 / (self._sizes - 1)).sum()
        difference = (self.a * self.s[self.labels]).sum()
        return float(difference / np.sqrt(variances.sum())), float(freedom)


class Auc(Linear):
    """P(a unit labelled 1 is above one labelled 0), ties counting a half."""

    centre = 0.5

    def __init__(self, values: Floats, labels: Ints) -> None:
        codes = tie_codes(finite(values))
        self.labels = labels
        self.units = len(values)
        low = np.flatnonzero(labels == 0)
        self._high = np.flatnonzero(labels == 1)
        self._codes = codes
        self._ranks = _Ranks(codes, among=low, of=self._high)
        self.a = _centred_ranks(codes)[codes]
        self.s = np.array([0, 1]) / max(len(low) * len(self._high), 1)

    def weighted(self, counts: Codes) -> Floats:
        """Each resample's AUC, from [units, draws] counts of its drawn units: the (high, low) pairs
        that the high unit wins, over all such pairs. Wins are doubled to keep ties whole."""
        wins, lows = self._ranks.doubled(counts)
        highs = counts[self._high]
        wide: type[np.signedinteger] = np.int32 if counts.itemsize == 2 else np.int64
        pairs = lows.astype(wide) * highs.sum(axis=0, dtype=highs.dtype)
        return np.asarray((wins.astype(wide) * highs).sum(axis=0, dtype=wide) / (2 * pairs))

    def influence(self) -> Floats:
        """From DeLong's placements: the share of the other group that each unit wins against."""
        high = self.labels == 1
        weights = 1 / np.bincount(self.labels)[self.labels]
        lows_below = _sum_below(self._codes, weights * ~high)
        highs_above = 1 - _sum_below(self._codes, weights * high)
        placements = np.where(high, lows_below, highs_above)
        return np.asarray((placements - placements[high].mean()) * weights)

    def regrouped(self, labels: Codes) -> Floats:
        """The AUC for each row of [draws, units] 0/1 labels, whatever the groups' sizes: a half
        plus the high units' sum of centred ranks over the number of pairs."""
        highs = labels.sum(axis=1)
        return np.asarray((labels * self.a).sum(axis=1) / (highs * (self.units - highs)) + 0.5)


class Spearman(Linear):
    """Spearman's rank correlation of the values with `other`, whose ranks are the labels."""

    least = -1.0

    def __init__(self, values: Floats, other: Floats) -> None:
        codes = tie_codes(finite(values))
        self.labels = tie_codes(finite(other))
        self._codes = codes
        self.units = len(values)
        everyone = np.arange(len(values))
        self._ranks = [_Ranks(c, everyone, everyone) for c in (codes, self.labels)]
        self.a = _centred_ranks(codes)[codes]
        self.s = _centred_ranks(self.labels)
        self.a /= np.sqrt((self.a**2).sum() * (self.s[self.labels] ** 2).sum()) or 1

    def weighted(self, counts: Codes) -> Floats:
        """Each resample's correlation, from [units, draws] counts of its drawn units. Twice a
        unit's rank less the resample's size is its centred rank, up to a factor that cancels."""
        x, y = (np.subtract(*ranks.doubled(counts)).astype(np.float64) for ranks in self._ranks)
        xy, xx, yy = (np.einsum("ud,ud->d", a * counts, b) for a, b in ((x, y), (x, x), (y, y)))
        return np.asarray(xy / np.sqrt(xx * yy))

    def influence(self) -> Floats:
        """A unit adds its own product of ranks, and raises the ranks of the units above it."""
        x, y = (_centred_ranks(codes)[codes] for codes in (self._codes, self.labels))
        xx = (x * x).sum()
        yy = (y * y).sum()
        of_xy = x * y - _sum_below(self._codes, y) - _sum_below(self.labels, x)
        of_xx = x * x - 2 * _sum_below(self._codes, x)
        of_yy = y * y - 2 * _sum_below(self.labels, y)
        return np.asarray(
            (of_xy - (x * y).sum() * (of_xx / xx + of_yy / yy) / 2) / np.sqrt(xx * yy)
        )

    def regrouped(self, labels: Codes) -> Floats:
        """The correlation for each row of [draws, units] labels, which are ranked afresh."""
        from scipy.stats import rankdata

        ranks = rankdata(labels, axis=1) - (self.units + 1) / 2
        spread = np.sqrt((ranks**2).sum(axis=1) * (self.a**2).sum())
        return np.asarray((ranks * self.a).sum(axis=1) / spread)


class Accuracy(Labelled):
    """The share of units whose predicted class code is the true one."""

    centre = None

    def __init__(self, predicted: Ints, truth: Ints) -> None:
        self.predicted = predicted
        self.labels = truth
        self.units = len(truth)

    def weighted(self, counts: Codes) -> Floats:
        """Each resample's accuracy, from [units, draws] counts of its drawn units."""
        return np.asarray(counts[self.predicted == self.labels].sum(axis=0) / counts.sum(axis=0))

    def influence(self) -> Floats:
        """Each unit's term in the error: (1 if it is right, or else 0, − accuracy) / n."""
        return Mean((self.predicted == self.labels).astype(np.float64)).influence()

    def relabelled(self, labels: Codes) -> Floats:
        """The accuracy of the same predictions against each row of [draws, units] true classes."""
        return np.asarray((labels == self.predicted).mean(axis=1))


class MacroF1(Accuracy):
    """The mean F1 of the classes that are true or predicted for any unit; undefined counts as 0."""

    def _mean(self, tallies: list[tuple[Ints, Ints]]) -> Floats:
        """The mean F1, from each class's (hits, times predicted + times true) in each draw."""
        return np.asarray(np.mean([2 * hits / np.maximum(n, 1) for hits, n in tallies], axis=0))

    def weighted(self, counts: Codes) -> Floats:
        """Each resample's macro-F1, from [units, draws] counts of its drawn units."""
        tallies = []
        for kind in np.union1d(self.predicted, self.labels):
            said = self.predicted == kind
            true = self.labels == kind
            tallies.append((counts[said & true].sum(0), counts[said].sum(0) + counts[true].sum(0)))
        return self._mean(tallies)

    def influence(self) -> Floats:
        """The derivative of the macro-F1 by each unit's weight. A hit raises its class's numerator,
        and every unit raises the denominators of its predicted and its true class."""
        said, true = dense(np.concatenate([self.predicted, self.labels])).reshape(2, -1)
        sizes = np.bincount(np.concatenate([said, true]))
        f1 = 2 * np.bincount(true, said == true, len(sizes)) / sizes
        gain = 2 * (said == true) / sizes[true]
        loss = f1 / sizes
        return np.asarray((gain - loss[said] - loss[true]) / len(sizes))

    def relabelled(self, labels: Codes) -> Floats:
        """The macro-F1 of the same predictions against each row of [draws, units] true classes."""
        tallies = []
        for kind in np.union1d(self.predicted, self.labels):
            said = self.predicted == kind
            true = labels == kind
            tallies.append((true[:, said].sum(axis=1), said.sum() + true.sum(axis=1)))
        return self._mean(tallies)


class FleissKappa(Statistic):
    """Fleiss' kappa: how far raters agree beyond chance, as a share of the most possible."""

    least = -1.0

    def __init__(self, votes: Ints) -> None:
        """`votes` is [units, categories]: how many raters chose each."""
        raters = votes.sum(axis=1)
        if raters.min() < 2 or raters.min() != raters.max():
            raise Undefined("Fleiss' kappa needs the same number of raters, 2 or more, per unit")
        self.units = len(votes)
        self._shares = votes / raters[0]
        self._agreement = Mean((votes * (votes - 1)).sum(axis=1) / (raters * (raters - 1)))

    def weighted(self, counts: Codes) -> Floats:
        """Each resample's (agreement − chance) / (1 − chance), from [units, draws] counts of its
        drawn units. Chance is the sum of the categories' squared shares of the votes."""
        chance = sum(Mean(share).weighted(counts) ** 2 for share in self._shares.T)
        return np.asarray((self._agreement.weighted(counts) - chance) / (1 - chance))

    def influence(self) -> Floats:
        """The derivative of kappa by each unit's weight, through agreement and through chance."""
        overall = self._shares.mean(axis=0)
        of_chance = 2 * Mean((self._shares * overall).sum(axis=1)).influence()
        change = self._agreement.influence() - (1 - self.estimate()) * of_chance
        return np.asarray(change / (1 - (overall**2).sum()))
