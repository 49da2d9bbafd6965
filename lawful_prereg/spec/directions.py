"""The directions manifest: recipes for unit vectors in the residual stream."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from lawful_prereg.spec.base import File, Labels, Name, Spec, Text, Texts, distinct, exactly_one
from lawful_prereg.spec.conditions import Match
from lawful_prereg.spec.measurements import Marker
from lawful_prereg.spec.prompts import Rendering

Row = Annotated[int, Field(ge=0)] | Literal["layer", "layer+1"]


class _Recipe(Spec):
    id: Name
    labels: Labels = {}
    layer: Name | None = None
    """A set of one layer, at which the direction is taken for use at every layer that is edited."""

    def members(self) -> list[str]:
        """The values that this recipe gives to the `direction` column."""
        return [self.id]

    def builds_on(self) -> list[str]:
        """The recipes that must be built before this one."""
        return []


class ConceptGradient(_Recipe, Rendering):
    """The mean unit gradient of the positive words' logits against the negative words'."""

    method: Literal["concept_gradient"]
    positive: Texts
    negative: Texts
    fit_prompts: Texts | None = None
    cohort: Name | None = None
    """A cohort with `"use": "fit"`, in place of `fit_prompts`. It keeps its own rendering."""
    lens: Name | None = None
    """Differentiate through this lens: one direction `id/0`, `id/1`, ... for each fit."""
    fits: Annotated[list[int], Field(min_length=1), AfterValidator(distinct)] | None = None
    """By default all."""

    def members(self) -> list[str]:
        return [f"{self.id}/{fit}" for fit in self.fits or []] or [self.id]

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        exactly_one(self, "fit_prompts", "cohort")
        if self.cohort and (self.render != "plain" or self.bos is not None or self.chat_variables):
            raise ValueError("a cohort is rendered as its prompts manifest says")
        if self.fits and not self.lens:
            raise ValueError("fits needs a lens")
        return self


class _Scalable(_Recipe):
    normalize: bool = True
    """False keeps the vector's own length."""


class DifferenceOfMeans(_Scalable):
    """The mean state of some prompts of a cohort, less that of others."""

    method: Literal["difference_of_means"]
    cohort: Name
    high: Match = Field(min_length=1)
    low: Match = Field(min_length=1)
    position: Literal["last", "mean"] | int | Marker = "last"
    unit_states: bool = False
    """Normalise each state first."""


class RandomDirections(_Recipe):
    """Gaussian unit vectors `id/0`, `id/1`, ..., seeded by study seed, id, index and layer."""

    method: Literal["random"]
    count: int = Field(default=1, ge=1, le=100_000)
    orthogonal_to: Annotated[list[Name], AfterValidator(distinct)] = []
    norm_of: Name | None = None
    """Take the length of this direction, to be its control where it is not normalised."""

    def members(self) -> list[str]:
        return [f"{self.id}/{index}" for index in range(self.count)]

    def builds_on(self) -> list[str]:
        return [*self.orthogonal_to, self.norm_of] if self.norm_of else self.orthogonal_to


class ShuffledDirections(_Recipe):
    """Controls `id/0`, `id/1`, ...: another recipe, fitted again on permuted labels."""

    method: Literal["shuffled"]
    of: Name
    """A `difference_of_means`, whose prompts, position, layer and normalisation are used."""
    count: int = Field(default=19, ge=1, le=100_000)
    unit: Text | None = None
    """The label whose prompts change side together, or `prompt`. By default the level at which
    the side varies: a family, a factor of the template, or else the prompt."""
    within: Text | None = None
    """The label inside whose levels the sides are exchanged. By default the family, where a
    family holds both sides."""

    def members(self) -> list[str]:
        return [f"{self.id}/{index}" for index in range(self.count)]

    def builds_on(self) -> list[str]:
        return [self.of]

    @model_validator(mode="after")
    def _no_layer(self) -> Self:
        if self.layer:
            raise ValueError(f"layer: it is taken at the layer of {self.of}; remove this key")
        return self


class FileDirection(_Scalable):
    """A vector, or a row of a matrix, in a pinned safetensors, `.npy`, `.npz` or `.pt` file."""

    former_defaults = {1: {"row": "layer"}}

    method: Literal["file"]
    path: Text
    tensor: Text | None = None
    """Needed if the file holds several. `{layer}` stands for the layer's number."""
    row: Row | None = None
    """Needed for a matrix: a row's number; or `layer`, if row n belongs to layer n; or `layer+1`,
    if the embedding's row comes first."""
    fit_prompts: list[Text] | None = None
    """The prompts that it was fitted or chosen on, which test prompts must not repeat. An empty
    list says that there were none, as for a row of the weights."""
    cohort: Name | None = None
    """A cohort with `"use": "fit"`, in place of `fit_prompts`. With neither, the evidence label
    says that the direction's origin is undeclared."""

    @property
    def declares_origin(self) -> bool:
        return self.fit_prompts is not None or self.cohort is not None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.fit_prompts is not None and self.cohort:
            raise ValueError("give fit_prompts or cohort, not both")
        return self


class SealedDirection(_Scalable):
    """The very vectors that an earlier, sealed study used."""

    method: Literal["sealed"]
    study: Name
    measurement: Name
    direction: Text


Direction = Annotated[
    ConceptGradient
    | DifferenceOfMeans
    | RandomDirections
    | ShuffledDirections
    | FileDirection
    | SealedDirection,
    Field(discriminator="method"),
]


def member_labels(recipes: list[Direction]) -> dict[str, Labels]:
    """Each direction's labels. Where some are a lens's fits, `name` is what those share."""
    fitted = any(getattr(recipe, "fits", None) for recipe in recipes)
    labels = {}
    for recipe in recipes:
        fits = dict(zip(recipe.members(), getattr(recipe, "fits", None) or (), strict=False))
        for member in recipe.members():
            derived: Labels = {"name": recipe.id if fits else member, "fit": fits.get(member)}
            labels[member] = (derived if fitted else {}) | recipe.labels
    return labels


class DirectionsManifest(File):
    kind: Literal["directions"]
    format: Literal[1]
    items: list[Direction] = Field(min_length=1)
