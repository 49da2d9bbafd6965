"""Blinded rating."""

from typing import Literal

from pydantic import Field

from lawful_prereg.spec.base import Name, Spec, Text
from lawful_prereg.spec.steps import Columns, Pipeline


class Rating(Spec):
    """Raters give each of some texts one label, without knowing where the text came from."""

    id: Name
    kind: Literal["rating"]
    sets: Pipeline
    """Over earlier measurements. It must end with one text for each level of `by`."""
    by: Columns = Field(min_length=1)
    truth: Text
    """The column of each set's true label. Its levels are the labels on offer."""
    passes: int = Field(default=5, ge=3, le=1000)
    """How often each set is rated. Every pass has its own order of sets and labels."""
    instructions: Text = "Give each set the one label that fits it best. A label may be reused."
