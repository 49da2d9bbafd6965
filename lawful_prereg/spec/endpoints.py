"""The endpoints manifest: endpoints, their families, rules over them, and selections."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from lawful_prereg.spec.array_steps import Classifier
from lawful_prereg.spec.base import DEFAULTS, File, Name, Names, Spec, Text, exactly_one
from lawful_prereg.spec.conditions import Bounds
from lawful_prereg.spec.inference import Interval, Permutation, Statistic, Test
from lawful_prereg.spec.steps import Columns, Pipeline

_TESTS: dict[str | None, tuple[str, ...]] = {
    "sign_flip": ("mean",),
    "mcnemar": ("mean",),
    "permutation": ("difference", "auc", "spearman", "accuracy", "macro_f1"),
    "circular_shift": ("spearman",),
}
_INTERVALS: dict[str | None, tuple[str, ...]] = {
    "clopper_pearson": ("share", "accuracy"),
    "studentized": ("mean", "difference", "share"),
}


class Endpoint(Pipeline):
    id: Name
    role: Literal["primary", "secondary", "validity", "exploratory"]
    description: str = ""
    unit: Text | Annotated[Columns, Field(min_length=1)]
    """The steps must end with exactly one value for each."""
    cluster: Text | None = None
    """Where units are dependent: the column whose levels are not. Whole clusters are resampled."""
    over: Text | None = None
    """Repeat the endpoint for each level of this column, giving a curve."""
    leave_out: Text | None = None
    """Also report the estimate without each level of this column in turn."""
    nuisance: Columns = []
    """Labels with which no label that this endpoint tests may be aliased."""
    statistic: Statistic
    interval: Interval | None = None
    test: Test | None = None
    pass_if: dict[Literal["estimate", "lower", "upper", "p"], Bounds] = {}
    suggested_by: Name | None = None
    """An earlier study whose data suggested this endpoint. It can only weaken the evidence."""

    @property
    def units(self) -> list[str]:
        return [self.unit] if isinstance(self.unit, str) else self.unit

    @property
    def clusters(self) -> list[str]:
        return [self.cluster] if self.cluster else []

    @property
    def maximum(self) -> bool:
        return getattr(self.test, "maximum", False)

    @property
    def inferential(self) -> bool:
        """Whether the verdict rests on a test or an interval."""
        return bool(self.pass_if.keys() - {"estimate"})

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        statistic, limits = self.statistic.method, self.pass_if.keys() & {"lower", "upper"}
        for part, allowed in ((self.test, _TESTS), (self.interval, _INTERVALS)):
            if part and part.method in allowed and statistic not in allowed[part.method]:
                fits = " or ".join(allowed[part.method])
                raise ValueError(f"{part.method} needs the statistic {fits}, not {statistic}")
        if isinstance(self.test, Permutation) and any(
            isinstance(step, Classifier) for step in self.steps
        ):
            raise ValueError(
                "a permutation test would keep the classifier's predictions fixed; use the "
                "structured test, which fits it again for each relabelling"
            )
        if "p" in self.pass_if and not self.test:
            raise ValueError("pass_if.p needs a test")
        if limits and not self.interval:
            raise ValueError(f"pass_if.{min(limits)} needs an interval")
        if self.maximum and not self.over:
            raise ValueError("test.maximum needs `over`, the column to take the maximum over")
        if self.maximum and limits:
            raise ValueError("the best point's interval ignores that it was chosen; use pass_if.p")
        if self.role == "validity" and not self.pass_if:
            raise ValueError("a validity endpoint needs pass_if")
        if self.interval and self.interval.stages == 2 and not self.cluster:
            raise ValueError("interval.stages 2 needs `cluster`")
        if self.interval and self.interval.method == "clopper_pearson" and self.cluster:
            raise ValueError("clopper_pearson needs independent units; it takes no cluster")
        if self.cluster and self.test and self.test.method in ("mcnemar", "circular_shift"):
            raise ValueError(f"{self.test.method} takes no cluster")
        return self

    def with_defaults(self, defaults: int = DEFAULTS) -> Self:
        """This endpoint with the interval's method written out, by a version of the defaults."""
        if not self.interval or self.interval.method:
            return self
        suited = [name for name, fits in _INTERVALS.items() if self.statistic.method in fits]
        if self.cluster and "clopper_pearson" in suited:
            suited.remove("clopper_pearson")
        method = suited[0] if suited else "percentile"
        return self.model_copy(
            update={"interval": self.interval.model_copy(update={"method": method})}
        )


class Family(Spec):
    """Endpoints whose p rules are judged on adjusted p-values. Each point of a curve counts."""

    id: Name
    method: Literal["holm", "benjamini_hochberg"]
    endpoints: Names


class Rule(Spec):
    """A named combination of endpoints and earlier rules."""

    id: Name
    all: Names | None = None
    any: Names | None = None

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        exactly_one(self, "all", "any")
        return self


class Selection(Pipeline):
    """Pick one level of a column. The steps must end with one value for each candidate."""

    id: Name
    choose: Text
    best: Literal["max", "min"]
    ties: Literal["lowest", "highest", "none"]
    """Which of several equally good candidates wins; `none` gives no candidate."""
    require: Bounds | None = None
    """Only candidates whose value is within these bounds count."""


class EndpointSet(Spec):
    items: list[Endpoint] = []
    families: list[Family] = []
    rules: list[Rule] = []
    selections: list[Selection] = []

    @property
    def pipelines(self) -> list[Endpoint | Selection]:
        return [*self.items, *self.selections]


class EndpointsManifest(EndpointSet, File):
    kind: Literal["endpoints"]
    format: Literal[1]
