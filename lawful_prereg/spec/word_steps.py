"""Steps on words and ranks."""

from typing import Literal

from pydantic import Field

from lawful_prereg.spec.base import Spec, Text


class Contains(Spec):
    """1 where a text value holds any of some substrings, whatever their case, and 0 elsewhere."""

    step: Literal["contains"]
    any: list[Text] = Field(min_length=1)


WordStep = Contains
