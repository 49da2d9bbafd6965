"""Measurements, each of which gives one table."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from lawful_prereg.spec.base import Labels, Name, Scalar, Spec, Text, distinct, exactly_one
from lawful_prereg.spec.prompts import Answers

ColumnType = Literal["string", "number", "integer", "boolean"]
Levels = Annotated[list[Scalar], Field(min_length=1), AfterValidator(distinct)]


class Marker(Spec):
    marker: Text
    """The name of a marker of the prompts, or else the text itself."""


Position = Literal["last", "all"] | int | Marker


class Answered(Spec):
    """A measurement that scores two answers after each prompt."""

    id: Name
    cohort: Name | None = None
    answers: Answers | None = None
    """For the prompts that have none of their own."""


class Score(Answered):
    """The answers' log probabilities under the unedited model."""

    kind: Literal["score"]


class Steer(Answered):
    """The same after adding a direction to the residual stream, one layer at a time."""

    kind: Literal["steer"]
    layers: Name
    position: Position = "last"
    directions: Annotated[list[Name], Field(min_length=1), AfterValidator(distinct)]
    doses: Annotated[list[float], Field(min_length=1), AfterValidator(distinct)]
    dose_unit: Literal["percent_of_norm", "absolute"]


class Attached(Spec):
    """A table gathered elsewhere. Its shape is frozen; `lawful attach` stores its values."""

    id: Name
    kind: Literal["table"]
    columns: dict[Text, ColumnType | Levels] = Field(min_length=2)
    """Each column's type, or its allowed values."""
    keys: dict[Text, Levels] | None = Field(default=None, min_length=1)
    """The levels of each key column. Every combination is one expected row."""
    rows: list[dict[Text, Scalar]] | None = Field(default=None, min_length=1)
    """In place of `keys`, where they are not crossed: the key of each expected row."""
    labels: dict[Text, dict[str, Labels]] = {}
    """Key column, then level, to labels known before the data."""
    repeats: list[Text] = []
    """Key columns that are never independent units, besides layer, dose, fit and order."""
    family: Text | None = None
    """The key or label that groups dependent rows. By default the one named `family`."""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        exactly_one(self, "keys", "rows")
        return self


Measurement = Annotated[Score | Steer | Attached, Field(discriminator="kind")]
