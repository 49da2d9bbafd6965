"""Jacobian lenses: fitting one, and naming one that exists."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from lawful_prereg.spec.base import Name, Spec, Text, distinct, exactly_one


class Corpus(Spec):
    """A file of texts, called records, on which a lens is fitted."""

    path: Text
    """Text (a record a line), JSONL or Parquet: in the workspace, or in `dataset`."""
    dataset: Text | None = None
    """A Hugging Face Hub dataset."""
    revision: Text | None = None
    text: Text = "text"
    """The field or column that holds a record."""
    min_chars: int = Field(default=1, ge=1)


class FitLens(Spec):
    """The mean Jacobian from each layer to a target layer, over records of a corpus."""

    id: Name
    kind: Literal["fit_lens"]
    layers: Name
    target: int = -2
    """Negative counts from the end."""
    corpus: Corpus
    records: int = Field(ge=1, le=100_000)
    """For each fit."""
    seeds: Annotated[list[int], Field(min_length=1, max_length=100), AfterValidator(distinct)] = [0]
    """One fit for each, on its own shuffle of the corpus."""
    max_tokens: int = Field(default=128, ge=2)
    """Only so many of a record's first tokens are used."""
    skip: int = Field(default=16, ge=0)
    """The first positions, which are left out of the mean."""
    shard: int | None = Field(default=None, ge=1)
    """Records summed into one stored file, the most that a crash can lose. By default a tenth."""
    withhold: bool = False
    """The lens's files are too large to publish: leave them out of bundles, and let an audit pass
    without them. Their digests stay in the ledger."""


class LensSource(Spec):
    """A lens that an earlier study sealed, or files: one for each fit."""

    study: Name | None = None
    measurement: Name | None = None
    files: Annotated[list[Text], Field(min_length=1), AfterValidator(distinct)] | None = None
    """Safetensors, or `.pt` beside its `.pt.meta.json` or Neuronpedia's `config.yaml`: in the
    workspace, or in `hub`."""
    hub: Text | None = None
    """A Hugging Face Hub model repository."""
    revision: Text | None = None
    corpus: Corpus | None = None
    """What the files were fitted on, so that test prompts can be checked against it."""

    @model_validator(mode="after")
    def _one_form(self) -> Self:
        exactly_one(self, "study", "files")
        if (self.study is None) != (self.measurement is None):
            raise ValueError("study and measurement go together")
        if self.study and (self.hub or self.revision or self.corpus):
            raise ValueError("hub, revision and corpus go with files")
        return self
