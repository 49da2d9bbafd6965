"""What the null rehearsal found, as a lock holds it."""

from lawful_prereg.spec.base import Spec


class NullRehearsal(Spec):
    """How often a study's decision rules pass in simulated worlds that have no effect."""
