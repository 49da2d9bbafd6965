"""The names of the sites: the places in a block where states are read or edited.

`engine/sites.py` holds a row for each name, and mypy fails until it does.
"""

from typing import Literal

Site = Literal["output", "input", "attention", "mlp", "head"]
"""A block's output or input, what its attention or MLP adds, or one head before the projection."""

PER_HEAD_SITES: frozenset[Site] = frozenset({"head"})
"""The sites that hold one state for each query head, so that a head must be named."""
