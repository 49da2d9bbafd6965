"""The names of the design and leakage checks, which findings carry and waivers cite."""

from typing import Literal

from lawful_prereg.spec.input_checks import InputCheck

DesignCheck = Literal[
    "repeats_as_units",
    "dependent_units",
    "unranked_direction",
    "aliased_label",
    "false_passes",
    "unmatched_controls",
]
LeakageCheck = Literal[
    "tracked_term",
    "answer_in_concepts",
    "near_duplicate",
    "unbalanced",
    "too_few_items",
    "exposure",
]
Check = Literal[DesignCheck, LeakageCheck, InputCheck]
