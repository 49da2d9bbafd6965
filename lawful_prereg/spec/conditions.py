"""Comparisons, as used by cohorts, `where` steps and pass rules."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from lawful_prereg.spec.base import Scalar, Spec, Text, distinct
from lawful_prereg.spec.prompts import as_text

Columns = Annotated[list[Text], AfterValidator(distinct)]


class _Limits(Spec):
    """Optional numeric bounds: greater than, at least, less than and at most."""

    gt: float | None = None
    ge: float | None = None
    lt: float | None = None
    le: float | None = None

    def limits(self) -> list[tuple[Callable[[Any, Any], Any], float]]:
        """Each comparison that is set, as (operator, bound)."""
        bounds = {
            operator.gt: self.gt,
            operator.ge: self.ge,
            operator.lt: self.lt,
            operator.le: self.le,
        }
        return [(compare, bound) for compare, bound in bounds.items() if bound is not None]

    def spelt(self) -> list[str]:
        """Each comparison that is set, as text such as ">= 0.5"."""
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
        """Whether a value meets every bound. None, which stands for a missing or unbounded value,
        meets none. A value that differs from a bound only by rounding counts as that bound."""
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
    """An entry of a `Match` as a condition: a bare value means `in: [value]`."""
    return entry if isinstance(entry, Condition) else Condition(in_=[entry])


def describe_match(match: Match) -> str:
    """A match in words, such as "dose > 0 and site is mlp or attention"."""
    parts = []
    for column, entry in match.items():
        condition = as_condition(entry)
        parts += [f"{column} {limit}" for limit in condition.spelt()]
        if condition.in_:
            parts.append(f"{column} is {describe_levels(condition.in_)}")
        if condition.not_in:
            parts.append(f"{column} is not {describe_levels(condition.not_in)}")
        if condition.same_as:
            parts.append(f"{column} equals {condition.same_as}")
        if condition.differs_from:
            parts.append(f"{column} differs from {condition.differs_from}")
    return " and ".join(parts)


def describe_levels(levels: Iterable[Scalar | None]) -> str:
    """Levels of a column in words, such as "mlp or attention"."""
    return " or ".join(map(as_text, levels))
