"""Score-type limits and tests for statistics with a bounded range, and for the median.

A lower limit allows for one more cluster, as bad as the range permits, which the sample happened
to miss. It is a quantile of the mean of all the clusters under flat Dirichlet weights, taken from
the beta distribution with that mean and variance. For independent 0/1 values this is exactly
Clopper-Pearson. Data that agree perfectly give the best limit, and no limit leaves the range.
"""

import bisect
import sys
from dataclasses import replace

import numpy as np

from lawful_prereg.stats.arrays import TIE, Floats
from lawful_prereg.stats.dependence import Dependence
from lawful_prereg.stats.intervals import DEGENERATE, TOO_FEW, Limits
from lawful_prereg.stats.statistics import Median, Statistic
from lawful_prereg.stats.tails import Alternative, Tested, p_from_tails


def score_interval(statistic: Statistic, dependence: Dependence, level: float) -> Limits:
    """An interval for a statistic that lies between `statistic.least` and 1. Each limit allows for
    one more cluster, at the far end of that range."""
    if dependence.size <= 1:
        return TOO_FEW
    share, variance = _as_share(statistic, dependence)
    size = dependence.size
    tail = (1 - level) / 2
    width = 1 - statistic.least

    def lower(share: float, variance: float) -> float:
        return statistic.least + width * _lower_limit(share, variance, size, tail)

    def upper(share: float, variance: float) -> float:
        return 1 - width * _lower_limit(1 - share, variance, size, tail)

    return Limits(lower(share, variance), upper(share, variance), best=(lower(1, 0), upper(0, 0)))


def score_test(
    statistic: Statistic, dependence: Dependence, null: float, alternative: Alternative
) -> Tested:
    """The level at which `score_interval` just reaches `null`. For independent 0/1 values this is
    the exact binomial test; a two-sided p is twice the smaller tail."""
    if dependence.size <= 1:
        return Tested(1.0, null, False, None, smallest=1.0)
    chance = (null - statistic.least) / (1 - statistic.least)

    def p(share: float, variance: float) -> float:
        greater = _tail(share, variance, dependence.size, chance)
        less = _tail(1 - share, variance, dependence.size, 1 - chance)
        return max(p_from_tails(greater, less, alternative), sys.float_info.min)

    found = p(*_as_share(statistic, dependence))
    return Tested(found, null, False, None, smallest=min(p(0, 0), p(1, 0)))


def median_interval(median: Median, dependence: Dependence, level: float) -> Limits:
    """The values for which the share of units on either side could be a half. For independent
    units these are the exact limits from order statistics."""
    tail = (1 - level) / 2
    if dependence.size <= 1 or _tail(1, 0, dependence.size, 0.5) > tail:
        return replace(TOO_FEW, degenerate=False)
    if np.ptp(median.values) <= TIE * median.scale:
        return DEGENERATE

    def lower(values: Floats) -> float:
        def plausible(candidate: float) -> bool:
            """Whether the median could lie just below the candidate."""
            above = values >= candidate
            variance = dependence.variance(above / len(above)).value
            return _tail(float(above.mean()), variance, dependence.size, 0.5) > tail

        candidates = np.unique(values).tolist()
        return float(candidates[bisect.bisect_left(candidates, True, lo=1, key=plausible) - 1])

    return Limits(lower(median.values), 0.0 - lower(-median.values))


def _as_share(statistic: Statistic, dependence: Dependence) -> tuple[float, float]:
    """The estimate and its variance, with the range mapped to [0, 1]."""
    width = 1 - statistic.least
    share = (statistic.estimate() - statistic.least) / width
    return share, dependence.variance(statistic.influence() / width).value


def _beta(share: float, variance: float, size: float) -> tuple[float, float]:
    """The parameters (a, b) of the beta distribution that stands for the true share, given `size`
    clusters with this mean and variance of the mean, and one more cluster at 0."""
    mean = share * size / (size + 1)
    # Clusters in [0, 1] vary no more than 0/1 values do; a noisy estimate can say otherwise.
    squares = min(variance * size * (size - 1), share * (1 - share) * size) + share * mean
    total = mean * (1 - mean) * (size + 1) * (size + 2) / squares - 1
    return mean * total, (1 - mean) * total


def _lower_limit(share: float, variance: float, size: float, tail: float) -> float:
    """The share below which the true one lies with probability `tail`."""
    from scipy.special import betaincinv

    return float(betaincinv(*_beta(share, variance, size), tail)) if share > TIE else 0.0


def _tail(share: float, variance: float, size: float, chance: float) -> float:
    """The p-value for a true share above `chance`."""
    from scipy.special import betainc

    return float(betainc(*_beta(share, variance, size), chance)) if share > TIE else 1.0
