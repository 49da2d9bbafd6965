"""Student's t intervals and tests of a mean, a difference or a ratio, and the bootstrap-t test."""

import math
import sys
from dataclasses import replace

import numpy as np

from lawful_prereg.stats.arrays import TIE, batches
from lawful_prereg.stats.dependence import Dependence, OneWay
from lawful_prereg.stats.intervals import DEGENERATE, TOO_FEW, Limits, limits_between
from lawful_prereg.stats.random_generator import RandomGenerator
from lawful_prereg.stats.statistics import Mean, Ratio, Statistic
from lawful_prereg.stats.tails import Alternative, Tested, p_from_t, p_from_tails


def t_interval(statistic: Statistic, dependence: Dependence, level: float) -> Limits:
    """The values that `t_test` does not reject. For a ratio these are Fieller's limits, which are
    degenerate unless the denominator's mean differs from 0 at this level."""
    from scipy.special import stdtrit

    if dependence.size <= 1:
        return TOO_FEW
    estimate = statistic.estimate()
    scale = statistic.scale
    if not scale:
        return DEGENERATE
    influence = statistic.influence() / scale
    variance, freedom = dependence.variance(influence)
    t_squared = float(stdtrit(freedom, (1 + level) / 2)) ** 2
    # A limit is estimate + d, where d² = t² (variance − 2 d covariance + d² growth).
    covariance = growth = 0.0
    if isinstance(statistic, Ratio):
        growth = dependence.variance(statistic.denominator_shares).value
        above, below = (
            dependence.variance(influence + sign * statistic.denominator_shares).value
            for sign in (1, -1)
        )
        covariance = (above - below) / 4
    curvature = 1 - t_squared * growth
    if curvature <= 0 or variance <= TIE**2:
        return DEGENERATE
    shift = -t_squared * covariance / curvature
    radius = math.sqrt(shift**2 + t_squared * variance / curvature)
    lower, upper = (estimate + (shift + sign * radius) * scale for sign in (-1, 1))
    return limits_between(lower, upper, scale)


def t_test(
    statistic: Statistic, dependence: Dependence, null: float, alternative: Alternative
) -> Tested:
    """Test that the statistic's true value is `null`. Values that do not vary give p = 1."""
    if dependence.size <= 1:
        return Tested(1.0, null, False, None, smallest=1.0)
    scale = statistic.scale or 1.0
    distance = (statistic.estimate() - null) / scale
    influence = statistic.influence() / scale
    if isinstance(statistic, Ratio):
        influence = influence + distance * statistic.denominator_shares
    variance, freedom = dependence.variance(influence)
    p = p_from_t(distance / math.sqrt(variance), freedom, alternative) if variance > TIE**2 else 1.0
    return Tested(max(p, sys.float_info.min), null, False, None, smallest=sys.float_info.min)


def bootstrap_t_test(
    mean: Mean, null: float, alternative: Alternative, resamples: int, rng: RandomGenerator
) -> Tested:
    """Compare Student's t with its values in resamples, which show the data's skew. A resample
    with no variance counts as ±∞. The p-value is never below the t test's."""
    units = mean.units
    plain = t_test(mean, OneWay(np.arange(units)), null, alternative)
    sides = 2 if alternative == "two_sided" else 1
    smallest = min(sides * max(1 / (resamples + 1), units**-units if units < 20 else 0), 1.0)
    if plain.p == 1:
        return replace(plain, draws=resamples, smallest=smallest)
    centred = (mean.values - mean.values.mean()) / mean.scale
    # t rises with mean / root mean square, which stays finite where the variance is 0.
    distance = (mean.estimate() - null) / mean.scale
    observed = distance / math.sqrt(distance**2 + float((centred**2).mean()))
    above = below = 1
    for count in batches(resamples, units):
        drawn = centred.take(rng.below(units, (units, count)))
        drawn_size = np.sqrt(np.einsum("ud,ud->d", drawn, drawn) / units)
        pivots = drawn.mean(axis=0) / np.maximum(drawn_size, TIE)
        above += int(np.count_nonzero(pivots >= observed - TIE))
        below += int(np.count_nonzero(pivots <= observed + TIE))
    p = p_from_tails(above / (resamples + 1), below / (resamples + 1), alternative)
    return Tested(max(p, plain.p, smallest), null, False, resamples, smallest)
