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
    """Of [..., samples] on [samples], with no intercept."""
    base = base.astype(np.float64)
    if not (size := (base * base).sum()):
        raise Undefined("the observable is 0 for every unperturbed sample, so it has no slope")
    return np.asarray((perturbed * base).sum(axis=-1) / size)


def _varying(law: Floats) -> Floats:
    if np.ptp(law) <= 1e-6 * np.abs(law).max():  # Outputs are stored in float32.
        raise Undefined("the law's response is the same at every alpha, so nothing can be scored")
    return law


def r2(network: Floats, law: Floats) -> Floats:
    spread = ((_varying(law) - law.mean()) ** 2).sum()
    return np.asarray(1 - ((network - law) ** 2).sum(axis=-1) / spread)


def worst_error(network: Floats, law: Floats) -> Floats:
    """1 less the largest error, in halves of the law's range."""
    return np.asarray(1 - 2 * np.abs(network - law).max(axis=-1) / np.ptp(_varying(law)))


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
    """[recordings, ...]: 1 − mean squared error / the variance over all recordings. Their mean
    is R²."""
    variance = _moments(true)[1]
    errors = [(p.astype(np.float64) - t) ** 2 for p, t in zip(predicted, true, strict=True)]
    return np.array([1 - error.mean(axis=-1) / variance for error in errors])


def domain(alphas: Floats, errors: Floats, tolerance: float) -> tuple[float, float] | None:
    """The widest interval around alpha = 1 in which the signed errors, interpolated linearly, stay
    within the tolerance. It ends where the alphas do."""
    if not alphas[0] <= 1 <= alphas[-1]:
        return None
    if abs(at_one := float(np.interp(1, alphas, errors))) > tolerance:
        return None

    def end(outwards: NDArray[np.intp]) -> float:
        alpha, error = 1.0, at_one
        for beyond, there in zip(alphas[outwards], errors[outwards], strict=True):
            if abs(there) > tolerance:
                share = (np.copysign(tolerance, there) - error) / (there - error)
                return float(alpha + share * (beyond - alpha))
            alpha, error = float(beyond), float(there)
        return alpha

    return end(np.flatnonzero(alphas < 1)[::-1]), end(np.flatnonzero(alphas > 1))
