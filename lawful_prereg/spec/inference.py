"""Statistics, intervals and tests."""

from typing import Annotated, Literal

from pydantic import Field

from lawful_prereg.spec.base import MAX_RESAMPLES, Spec, Text
from lawful_prereg.spec.steps import Columns, Sides

Resamples = Annotated[int, Field(ge=100, le=MAX_RESAMPLES)]


class Location(Spec):
    """A share is the mean of values that are all 0 or 1."""

    method: Literal["mean", "median", "share"]


class TwoGroups(Sides):
    """The difference of the groups' means, or the ROC AUC of high against low."""

    method: Literal["difference", "auc"]


class Against(Spec):
    """The value against a column: its rank correlate, or the truth that it predicts."""

    method: Literal["spearman", "accuracy", "macro_f1"]
    column: Text


class Kappa(Spec):
    """Agreement between raters. The steps end with one value for each unit and rater."""

    method: Literal["fleiss_kappa"]
    rater: Text


Statistic = Annotated[Location | TwoGroups | Against | Kappa, Field(discriminator="method")]


class Interval(Spec):
    method: Literal["studentized", "percentile", "clopper_pearson"] | None = None
    """By default studentized for a mean or difference, Clopper-Pearson for a share of
    independent units."""
    level: float = Field(default=0.95, ge=0.5, lt=1)
    resamples: Resamples = 30_000
    stages: Literal[1, 2] = 1
    """2: resample the endpoint's clusters, then the units inside each."""
    strata: Columns = []
    """Resample each stratum separately. Two groups that are compared always are."""


class _Test(Spec):
    alternative: Literal["greater", "less", "two_sided"]


class _Resampled(_Test):
    resamples: Resamples = 100_000
    """Draws from the null, when it is too large to enumerate."""
    maximum: bool = False
    """Test the best point of the endpoint's curve against each null draw's best."""


class SignFlip(_Resampled):
    """Null: the units' values are symmetric about 0."""

    method: Literal["sign_flip"]


class Permutation(_Resampled):
    """Null: the statistic's column is exchangeable between units, within blocks."""

    method: Literal["permutation"]
    relabel: Text
    within: Columns = []


class Relabelling(Spec):
    relabel: Text
    entity: Text


class Structured(_Resampled, Relabelling):
    """Null: a label is exchangeable between entities, within blocks. The steps are redone."""

    method: Literal["structured"]
    within: Columns = []
    also: list[Relabelling] = []
    """Other columns that name the same entities and label, and follow the same relabelling."""


class Shuffle(_Resampled):
    """Null: the values that reach a step are exchangeable within blocks. The rest is redone."""

    method: Literal["shuffle"]
    before: Text
    """The step's name, such as `nearest`. The first of that name counts."""
    within: Columns = []


class CircularShift(_Test):
    """Null: any rotation of the statistic's column, in the order of the units, is as likely."""

    method: Literal["circular_shift"]
    reverse: bool = True
    """Also rotate the reversed column."""


class McNemar(_Test):
    """Exact. Each unit's value is a contrast of two 0/1 outcomes: 1, 0 or −1."""

    method: Literal["mcnemar"]


Test = Annotated[
    SignFlip | Permutation | Structured | Shuffle | CircularShift | McNemar,
    Field(discriminator="method"),
]
