"""The directions manifest: recipes for unit vectors in the residual stream."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from lawful_prereg.spec.base import File, Labels, Name, Spec, Text, distinct, exactly_one
from lawful_prereg.spec.prompts import Rendering

Texts = Annotated[list[Text], Field(min_length=1), AfterValidator(distinct)]


class _Recipe(Spec):
    id: Name
    labels: Labels = {}

    def members(self) -> list[str]:
        """The values that this recipe gives to the `direction` column."""
        return [self.id]


class ConceptGradient(_Recipe, Rendering):
    """The mean unit gradient of the positive words' logits against the negative words'."""

    method: Literal["concept_gradient"]
    positive: Texts
    negative: Texts
    fit_prompts: Texts | None = None
    cohort: Name | None = None
    """A cohort with `"use": "fit"`, in place of `fit_prompts`. It keeps its own rendering."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        exactly_one(self, "fit_prompts", "cohort")
        if self.cohort and (self.render != "plain" or self.bos is not None or self.chat_variables):
            raise ValueError("a cohort is rendered as its prompts manifest says")
        return self


class RandomDirections(_Recipe):
    """Gaussian unit vectors `id/0`, `id/1`, ..., seeded by study seed, id, index and layer."""

    method: Literal["random"]
    count: int = Field(default=1, ge=1, le=100_000)
    orthogonal_to: Annotated[list[Name], AfterValidator(distinct)] = []

    def members(self) -> list[str]:
        return [f"{self.id}/{index}" for index in range(self.count)]


class FileDirection(_Recipe):
    """A tensor in a pinned safetensors file: one vector, or one row for each of all layers."""

    method: Literal["file"]
    path: Text
    tensor: Text | None = None
    """Needed if the file holds several. `{layer}` stands for the layer's number."""


class SealedDirection(_Recipe):
    """The very vectors that an earlier, sealed study used."""

    method: Literal["sealed"]
    study: Name
    measurement: Name
    direction: Text


Direction = Annotated[
    ConceptGradient | RandomDirections | FileDirection | SealedDirection,
    Field(discriminator="method"),
]


class DirectionsManifest(File):
    kind: Literal["directions"]
    format: Literal[1]
    items: list[Direction] = Field(min_length=1)
