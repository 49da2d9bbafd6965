"""Jacobians between blocks' outputs, from which a Jacobian lens is fitted.

`estimator` defines them and computes them by autograd. `sweep` is the fast way to the same
numbers, and `vjp` holds its hand-written backward passes.
"""

from lawful_prereg.engine.jacobian.estimator import record_jacobians

__all__ = ["record_jacobians"]
