"""What a figure shows, as plain data. `drawing` gives it a look."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Numbers = Sequence[float | None]
Span = tuple[float, float]
"""An infinite end runs to the edge of the panel."""


@dataclass
class Series:
    label: str
    """Series with one label share a colour and an entry in the legend."""
    x: Sequence[Any]
    """Numbers, or else names."""
    y: Numbers
    style: Literal["line", "points", "faint", "units", "reference", "marked"] = "line"
    spans: Sequence[Span | None] = ()


@dataclass
class Curves:
    x: str
    y: str
    series: list[Series]
    title: str = ""
    ranks: bool = False
    """A logarithmic axis with 1 at the top."""
    bounds: Sequence[float] = ()
    is_map: bool = False
    """Only the distances mean anything, so the axes have one scale and no ticks."""


@dataclass
class Strip:
    label: str
    values: Sequence[float]
    style: Literal["units", "estimate", "null"] = "units"
    span: Span | None = None


@dataclass
class Strips:
    """Rows of values along one axis."""

    x: str
    rows: list[Strip]
    bounds: Sequence[float] = ()


@dataclass
class Grid:
    x: str
    y: str
    columns: list[str]
    rows: list[str]
    values: Sequence[Numbers]
    scale: str
    """What the colour means; without it there is no colour bar."""
    texts: Sequence[Sequence[str]] = ()
    title: str = ""


Panel = Curves | Strips | Grid


@dataclass
class Chart:
    name: str
    """Of its files."""
    caption: str
    panels: list[Panel] = field(default_factory=list)
