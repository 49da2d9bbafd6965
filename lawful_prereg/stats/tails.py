"""From a null distribution to a p-value."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lawful_prereg.stats.arrays import TIE, Floats, finite

Alternative = Literal["greater", "less", "two_sided"]


@dataclass(frozen=True)
class Tested:
    """The result of a test."""

    p: float
    null_mean: float
    exact: bool
    draws: int | None
    """The size of the null that was enumerated or sampled; None where a formula gives p."""
    smallest: float
    """The least p that any data could give."""
    best: int = 0
    """Of several points tested by their maximum, the one that reached it."""

    @property
    def monte_carlo_error(self) -> float:
        """The standard error of p that comes from sampling the null; 0 if it was not sampled."""
        if self.exact or not self.draws:
            return 0.0
        return math.sqrt(self.p * (1 - self.p) / self.draws)


def p_from_tails(greater: float, less: float, alternative: Alternative) -> float:
    """One of two one-sided p-values, or twice the smaller."""
    two_sided = min(2 * greater, 2 * less, 1.0)
    return {"greater": greater, "less": less, "two_sided": two_sided}[alternative]


def p_from_t(t: float, freedom: float, alternative: Alternative) -> float:
    """The p-value of t under Student's distribution with `freedom` degrees of freedom."""
    from scipy.special import stdtr

    return p_from_tails(float(stdtr(freedom, -t)), float(stdtr(freedom, t)), alternative)


def tail(
    observed: Floats,
    null: Floats,
    alternative: Alternative,
    exact: bool,
    scale: float,
    centre: float | None = 0.0,
    mirrored: bool | None = False,
) -> Tested:
    """The p-value of the most extreme observed point, against each draw's most extreme point.

    `observed` is [points] and `null` is [points, draws]. With b draws at least as extreme, an
    `exact` null of N, which holds the observed assignment, gives b / N; a sampled one of B gives (b
    + 1) / (B + 1). Differences that are negligible beside `scale` are ties. A two-sided test
    measures distances from `centre`, or if that is None from the null's mean.

    `mirrored` bears only on the smallest attainable p. It says that every assignment has one with
    the opposite effect; with None, such symmetries are read off the null.
    """
    finite(observed, "the statistic")
    finite(null, "the statistic of a draw from the null")
    draws = null.shape[1]
    middle = np.full(len(null), centre)
    if centre is None:
        middle = null.mean(axis=1) if exact else (null.sum(axis=1) + observed) / (draws + 1)

    def extremity(values: Floats) -> Floats:
        if alternative == "two_sided":
            return np.asarray(np.abs(values - middle[:, None]))
        return values if alternative == "greater" else -values

    reached = extremity(observed[:, None])[:, 0]
    scores = extremity(null)
    best = int(np.argmax(reached >= reached.max() - TIE * scale))
    if len(null) > 1:
        null = np.take_along_axis(null, scores.argmax(axis=0)[None], axis=0)
    beyond = int(np.count_nonzero(scores.max(axis=0) >= reached.max() - TIE * scale))
    mean = float(null.mean())
    mean = 0.0 if abs(mean) <= TIE * scale else mean
    if exact:
        least = min(2 if mirrored and alternative == "two_sided" else 1, draws)
        if mirrored is None:
            least = _always_tied(scores.max(axis=0), scale)
        return Tested(beyond / draws, mean, True, draws, least / draws, best)
    return Tested((beyond + 1) / (draws + 1), mean, False, draws, 1 / (draws + 1), best)


def _always_tied(scores: Floats, scale: float) -> int:
    """The greatest common divisor of the sizes of the sets of tied scores. A symmetry of the design
    makes assignments tie in sets of that size whatever the data, which bounds p from below."""
    ends = np.flatnonzero(np.diff(np.sort(scores), append=np.inf) > TIE * scale) + 1
    return int(np.gcd.reduce(ends))
