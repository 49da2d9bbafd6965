"""What the null rehearsal found, as a lock holds it."""

from lawful_prereg.spec.base import Spec


class FalsePasses(Spec):
    """How often a rule passed in the worst of the simulated worlds that have no effect."""

    rate: float
    level: float
    """The rate that the rule claims."""
    world: str
    draws: int


class Power(Spec):
    """What an endpoint's whole rule can detect, from simulated unit values."""

    statistic: str
    chance: float
    """That the rule passes, under the conditions below."""
    effect: float | None
    """The true value of the statistic or, with `beyond`, its distance from that in unit SDs.
    Null if no effect gives the power that is wanted: `chance` is then that of a huge one."""
    beyond: float | None = None
    largest_sd: float | None = None
    """Of the units' values, where the rule's bounds give them a scale."""
    approximate: bool = False
    """The test redoes the steps, and a test of the unit values stood in for it."""


class Rehearsed(Spec):
    """One primary endpoint."""

    false_passes: FalsePasses | None = None
    """Null if its rule is on the estimate alone, or if it could not be simulated."""
    power: Power | None = None
    averaged_over: dict[str, int] = {}
    """Each factor that all units share and that the steps average over, with its levels' count."""


class NullRehearsal(Spec):
    """How a study's decision rules behave on simulated data."""

    endpoints: dict[str, Rehearsed]
