"""The effect that a design detects with 80% power, by normal theory. `alpha` is one-sided."""

import math

POWER = 0.8


def detectable_shift(alpha: float, *sizes: int) -> float | None:
    """Cohen's d for one sample or two, from the noncentral t distribution."""
    from scipy.special import nctdtrinc, stdtrit

    if (freedom := sum(sizes) - len(sizes)) < 1 or min(sizes) < 1 or not 0 < alpha < POWER:
        return None
    shift = float(nctdtrinc(freedom, 1 - POWER, stdtrit(freedom, 1 - alpha)))
    return shift * math.sqrt(sum(1 / size for size in sizes)) if math.isfinite(shift) else None


def detectable_angle(alpha: float, information: float) -> float | None:
    """For an estimate with variance 1 / information: Fisher's z (n − 3) or Cohen's h (n)."""
    from scipy.special import ndtri

    if information <= 0 or not 0 < alpha < POWER:
        return None
    return float(ndtri(1 - alpha) + ndtri(POWER)) / math.sqrt(information)
