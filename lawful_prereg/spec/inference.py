"""Statistics, intervals and tests."""

from typing import Annotated, Literal

from pydantic import Field

from lawful_prereg.spec.base import MAX_RESAMPLES, Spec, Text
from lawful_prereg.spec.conditions import Columns
from lawful_prereg.spec.steps import Sides

Resamples = Annotated[int, Field(ge=100, le=MAX_RESAMPLES)]
BOOTSTRAP_FROM = 10
"""The independent units in each group from which an `auto` interval is studentized."""


class Location(Spec):
    """A share is the mean of values that are all 0 or 1."""

    method: Literal["mean", "median", "share"]


class TwoGroups(Sides):
    """The difference of the groups' means, or the ROC AUC of high against low."""

    method: Literal["difference", "auc"]


class Against(Spec):
    """The value against a column: its rank correlate, the truth that it predicts, or the
    denominator of a ratio of means."""

    method: Literal["spearman", "accuracy", "macro_f1", "ratio"]
    column: Text


class Kappa(Spec):
    """Agreement between raters. The steps end with one value for each unit and rater."""

    method: Literal["fleiss_kappa"]
    rater: Text


Statistic = Annotated[Location | TwoGroups | Against | Kappa, Field(discriminator="method")]
ReadsColumn = TwoGroups | Against
"""The statistics that set the value against a `column`."""


class Interval(Spec):
    """A confidence interval of the statistic."""

    method: Literal["auto", "t", "studentized", "score", "clopper_pearson", "percentile"] | None = (
        None
    )
    """By default `auto` for a mean or difference: t below 10 independent units in a group, and
    studentized from there on. A ratio takes t, a share or accuracy of independent units
    Clopper-Pearson, and the rest score limits."""
    level: float = Field(default=0.95, ge=0.5, lt=1)
    resamples: Resamples = 30_000
    stages: Literal[1, 2] = 1
    """2: resample the endpoint's clusters, then the units inside each."""
    strata: Columns = []
    """Resample each stratum separately. Two groups that are compared always are."""


class _Test(Spec):
    alternative: Literal["greater", "less", "two_sided"]


class Resampled(_Test):
    """A test whose null is enumerated or sampled, and which can test a curve's best point."""

    resamples: Resamples = 100_000
    """Draws from the null, when it is too large to enumerate."""
    maximum: bool = False
    """Test the best point of the endpoint's curve against each null draw's best."""


class SignFlip(Resampled):
    """Null: the units' values are symmetric about `null`. Skewed values can reject it although
    their mean is `null`."""

    method: Literal["sign_flip"]
    null: float = 0.0


class StudentT(_Test):
    """Null: the mean, difference or ratio is `null`."""

    method: Literal["t"]
    null: float = 0.0


class BootstrapT(_Test):
    """Null: the mean is `null`. Skewed values mislead it less than a t or sign-flip test."""

    method: Literal["bootstrap_t"]
    null: float = 0.0
    resamples: Resamples = 30_000


class ScoreTest(_Test):
    """Null: the statistic is `null`. For a share of independent units, the exact binomial test."""

    method: Literal["score"]
    null: float = Field(gt=-1, lt=1)
    """The value under no effect, such as 0.5 for a share of right answers among two."""


class Permutation(Resampled):
    """Null: the statistic's column is exchangeable between units, within blocks."""

    method: Literal["permutation"]
    relabel: Text
    within: Columns = []


class Relabelling(Spec):
    """A label that a null moves, and the column whose levels carry it."""

    relabel: Text
    entity: Text


class Structured(Resampled, Relabelling):
    """Null: a label is exchangeable between entities, within blocks. The steps are redone."""

    method: Literal["structured"]
    within: Columns = []
    also: list[Relabelling] = []
    """Other columns that name the same entities and label, and follow the same relabelling."""


class Shuffle(Resampled):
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
    SignFlip
    | StudentT
    | BootstrapT
    | ScoreTest
    | Permutation
    | Structured
    | Shuffle
    | CircularShift
    | McNemar,
    Field(discriminator="method"),
]


StatesNull = SignFlip | StudentT | BootstrapT | ScoreTest
"""The tests in which the author gives the statistic's value under no effect, as `null`."""
Relabels = Permutation | Structured
"""The tests that move the label `relabel`."""
Blocked = Permutation | Structured | Shuffle
"""The tests that move things only `within` blocks."""
RedoesSteps = Structured | Shuffle
"""The tests that run the steps again for each draw of the null."""
TestOfUnits = SignFlip | StudentT | BootstrapT | ScoreTest | Permutation | CircularShift | McNemar
"""The tests that need only the unit values."""
DrawsResamples = Resampled | BootstrapT
"""The tests that take a number of `resamples`."""
