"""Comparisons, as used by cohorts, `where` steps and pass rules."""

import math
import operator
from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from lawful_prereg.spec.base import Scalar, Spec, Text, distinct

Columns = Annotated[list[Text], AfterValidator(distinct)]


class _Limits(Spec):
    gt: float | None = None
    ge: float | None = None
    lt: float | None = None
    le: float | None = None

    def limits(self) -> list[tuple[Callable[[Any, Any], Any], float]]:
        """Each comparison that is set, as (operator, bound)."""
        bounds = {name: getattr(self, name) for name in ("gt", "ge", "lt", "le")}
        return [(getattr(operator, n), bound) for n, bound in bounds.items() if bound is not None]

    def spelt(self) -> list[str]:
        signs = {"gt": ">", "ge": ">=", "lt": "<", "le": "<="}
        return [f"{signs[op.__name__]} {bound:g}" for op, bound in self.limits()]


class Bounds(_Limits):
    """A number passes when every given comparison holds."""

    @model_validator(mode="after")
    def _satisfiable(self) -> Self:
        bounds = [bound for _, bound in self.limits()]
        if not bounds:
            raise ValueError("give at least one of gt, ge, lt, le")
        if len(bounds) > 1 and not any(self.holds((a + b) / 2) for a in bounds for b in bounds):
            raise ValueError("no number lies within these bounds")
        return self

    def holds(self, value: float | None) -> bool:
        """A missing or unbounded value passes nothing. Rounding does not move one off a bound."""
        return value is not None and all(
            op(bound if math.isclose(value, bound, rel_tol=1e-13) else value, bound)
            for op, bound in self.limits()
        )

    def __str__(self) -> str:
        return " and ".join(self.spelt())


class Condition(_Limits):
    """A row passes when every given comparison holds."""

    in_: list[Scalar | None] | None = Field(default=None, alias="in", min_length=1)
    not_in: list[Scalar | None] | None = Field(default=None, min_length=1)
    same_as: Text | None = None
    """Another column, whose value must be equal."""
    differs_from: Text | None = None
    """Another column, whose value must differ."""

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if all(value is None for _, value in self):
            raise ValueError("give a comparison, such as in, not_in, gt or same_as")
        return self


Match = dict[Text, Condition | Scalar | None]
"""Column name to a value, or to a condition. All entries must hold."""


def as_condition(entry: Condition | Scalar | None) -> Condition:
    return entry if isinstance(entry, Condition) else Condition(in_=[entry])
