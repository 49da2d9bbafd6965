"""How closely a network's response to a perturbation follows a law's.

With z̄ the observable of each unperturbed sample and z(alpha) that of its counterfactual, the
response is the slope m(alpha) = Σ z̄ z(alpha) / Σ z̄². A score compares the network's slopes with
the law's; 1 is perfect, there is no lower bound, and nothing is clipped. Slopes ignore the gain and
the sign of the network's output, so `gain` and `correlations` compare the baselines themselves.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lawful_prereg.stats.arrays import TIE, Floats, Undefined

Numbers = NDArray[Any]
Score = Callable[[Floats, Floats], Floats]
"""From the network's slopes, [..., alphas], and the law's, [alphas]. Higher is better."""


def slopes(base: Numbers, perturbed: Numbers) -> Floats:
    """The least-squares slopes through the origin, [...], of `perturbed`, [..., samples], on
    `base`, [samples]."""
    base = base.astype(np.float64)
    sum_of_squares = (base * base).sum()
    if not sum_of_squares:
        raise Undefined("the observable is 0 for every unperturbed sample, so it has no slope")
    return np.asarray((perturbed * base).sum(axis=-1) / sum_of_squares)


def _require_varying(law: Floats) -> None:
    if np.ptp(law) <= 1e-6 * np.abs(law).max():  # Outputs are stored in float32.
        raise Undefined("the law's response is the same at every alpha, so nothing can be scored")


def r2(network: Floats, law: Floats) -> Floats:
    """R² of the network's slopes, [..., alphas], as a prediction of the law's, [alphas]."""
    _require_varying(law)
    spread = ((law - law.mean()) ** 2).sum()
    return np.asarray(1 - ((network - law) ** 2).sum(axis=-1) / spread)


def worst_error(network: Floats, law: Floats) -> Floats:
    """1 − max |network − law| / (half the law's range), over the alphas on the last axis."""
    _require_varying(law)
    return np.asarray(1 - 2 * np.abs(network - law).max(axis=-1) / np.ptp(law))


SCORES: dict[str, Score] = {"r2": r2, "worst_error": worst_error}


def gain(network: Numbers, law: Numbers) -> float:
    """The slope of the network's baseline on the law's."""
    return float(slopes(law, network))


def _moments(recordings: Sequence[Numbers]) -> tuple[float, float]:
    """The mean and variance of all samples, each recording weighing the same."""
    mean = float(np.mean([r.mean(dtype=np.float64) for r in recordings]))
    variance = float(np.mean([((r.astype(np.float64) - mean) ** 2).mean() for r in recordings]))
    if variance <= TIE * mean**2:
        raise Undefined("a quantity is the same for every sample")
    return mean, variance


def correlations(network: Sequence[Numbers], law: Sequence[Numbers]) -> Floats:
    """Each recording's 1 − mean((f − g)²) / 2, with f and g standardised over all recordings.
    Their mean is Pearson's r. One steady recording alone has too little spread to give one."""

    def standard(recordings: Sequence[Numbers]) -> list[Floats]:
        mean, variance = _moments(recordings)
        return [(r.astype(np.float64) - mean) / np.sqrt(variance) for r in recordings]

    pairs = zip(standard(network), standard(law), strict=True)
    return np.array([1 - ((f - g) ** 2).mean() / 2 for f, g in pairs])


def explained(predicted: Sequence[Numbers], true: Sequence[Numbers]) -> Floats:
    """Each recording's 1 − mean squared error / (the variance of `true` over all recordings). Their
    mean is R². From [..., samples] and [samples] for each recording, to [recordings, ...]."""
    _, variance = _moments(true)
    errors = [(p.astype(np.float64) - t) ** 2 for p, t in zip(predicted, true, strict=True)]
    return np.array([1 - error.mean(axis=-1) / variance for error in errors])


def domain(alphas: Floats, errors: Floats, tolerance: float) -> tuple[float, float] | None:
    """The widest interval around alpha = 1 in which the signed errors, interpolated linearly, stay
    within the tolerance. It ends where the alphas do."""
    if not alphas[0] <= 1 <= alphas[-1]:
        return None
    at_one = float(np.interp(1, alphas, errors))
    if abs(at_one) > tolerance:
        return None

    def end(outwards: NDArray[np.intp]) -> float:
        """Walk from alpha = 1 through these indices, to where the error crosses the tolerance."""
        alpha, error = 1.0, at_one
        for next_alpha, next_error in zip(alphas[outwards], errors[outwards], strict=True):
            if abs(next_error) > tolerance:
                share = (np.copysign(tolerance, next_error) - error) / (next_error - error)
                return float(alpha + share * (next_alpha - alpha))
            alpha, error = float(next_alpha), float(next_error)
        return alpha

    return end(np.flatnonzero(alphas < 1)[::-1]), end(np.flatnonzero(alphas > 1))
