"""Blinded rating."""

from typing import Literal

from lawful_prereg.spec.base import Name, Spec


class Rating(Spec):
    id: Name
    kind: Literal["rating"]
