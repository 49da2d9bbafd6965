"""Steps on words and ranks."""

from collections.abc import Callable
from typing import Any

import polars as pl

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.sheet import VALUE, Sheet
from lawful_prereg.spec import word_steps


def contains(sheet: Sheet, step: word_steps.Contains, context: Context) -> Sheet:
    found = sheet.frame[VALUE].str.to_lowercase().str.contains_any([s.lower() for s in step.any])
    return sheet.with_data(found.cast(pl.Float64).to_numpy())


STEPS: dict[type, Callable[[Sheet, Any, Context], Sheet]] = {word_steps.Contains: contains}
