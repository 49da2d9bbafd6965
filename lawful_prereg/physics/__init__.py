"""Laws, their bridges and their perturbations, in NumPy alone."""

from lawful_prereg.physics.law import Array, Law

__all__ = ["Array", "Law"]
