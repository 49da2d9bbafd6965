"""Tests whose null changes signs."""

import numpy as np

from lawful_prereg.stats.arrays import TIE, Floats, batches, finite, magnitude
from lawful_prereg.stats.random_generator import RandomGenerator
from lawful_prereg.stats.tails import Alternative, Tested, tail

EXACT_UNITS = 40


def sign_flip(
    values: Floats,
    alternative: Alternative,
    resamples: int,
    rng: RandomGenerator,
    exact_units: int = EXACT_UNITS,
) -> Tested:
    """Test the mean against its values when the units' signs are flipped in every way.

    `values` is [points, units]. With several points, a unit's sign is the same at all of them and
    the maximum is tested. One point is counted exactly up to `exact_units` units; otherwise the
    signings are sampled if there are more than `resamples`.
    """
    points, units = finite(values).shape
    if points == 1 and units <= exact_units:
        return _meet_in_the_middle(values[0], alternative)
    exact = units < 40 and 2**units <= resamples
    null = _signed_sums(values) if exact else _sampled_sums(values, resamples, rng)
    return tail(values.mean(axis=1), null / units, alternative, exact, magnitude(values), 0, True)


def mcnemar(gains: int, losses: int, units: int, alternative: Alternative) -> Tested:
    """McNemar's exact test. Of `units` pairs of 0/1 outcomes, `gains` rose and `losses` fell."""
    from scipy.special import bdtr

    fewer = {"greater": losses, "less": gains, "two_sided": min(gains, losses)}[alternative]
    sides = 2 if alternative == "two_sided" else 1
    p = sides * float(bdtr(fewer, gains + losses, 0.5)) if gains + losses else 1.0
    return Tested(min(p, 1.0), 0.0, True, None, min(sides * 0.5**units, 1.0))


def _signed_sums(values: Floats) -> Floats:
    """For values [..., n], their sums under all signings, as [..., 2**n]."""
    sums = np.zeros((*values.shape[:-1], 1))
    for unit in range(values.shape[-1]):
        step = values[..., unit, None]
        sums = np.concatenate([sums - step, sums + step], axis=-1)
    return sums


def _meet_in_the_middle(values: Floats, alternative: Alternative) -> Tested:
    """The exact sign-flip test. It counts the 2**n signings that reach the observed sum by pairing
    the sorted signed sums of two halves of the units, in about 2**(n/2) steps."""
    units = len(values)
    sides = 2 if alternative == "two_sided" else 1
    finite(np.abs(values).sum(keepdims=True), "the sum of the values")
    total = float(values.sum())
    reached = {"greater": total, "less": -total, "two_sided": abs(total)}[alternative]
    left, right = (np.sort(_signed_sums(half)) for half in np.array_split(values, 2))
    needed = reached - TIE * magnitude(values) * units - left[::-1]
    beyond = 2**units - int(np.searchsorted(right, needed).sum())
    return Tested(min(sides * beyond / 2**units, 1.0), 0.0, True, 2**units, sides / 2**units)


def _sampled_sums(values: Floats, resamples: int, rng: RandomGenerator) -> Floats:
    """For values [points, units], their sums under random signings, as [points, resamples].

    One random byte signs eight units, through a table of their 256 sums.
    """
    sums = np.zeros((len(values), resamples))
    for first in range(0, values.shape[1], 512):  # So that the tables stay in the cache.
        block = values[:, first : first + 512]
        block = np.pad(block, ((0, 0), (0, -block.shape[1] % 8))).reshape(len(values), -1, 8)
        tables = _signed_sums(block).reshape(len(values), -1)
        groups = block.shape[1]
        done = 0
        for count in batches(resamples, groups):
            cells = rng.words((groups, count), 1) + 256 * np.arange(groups)[:, None]
            for total, table in zip(sums, tables, strict=True):
                total[done : done + count] += table.take(cells, mode="clip").sum(axis=0)
            done += count
    return sums
