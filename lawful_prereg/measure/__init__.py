"""One module for each kind of measurement, named after it.

Each has `plan(spec, planning) -> Table`. A kind that is computed also has a class `Job`, which
turns any of that table's rows into values.
"""

import importlib
from types import ModuleType
from typing import Any


def kind_module(kind: str) -> ModuleType:
    """Imported on demand, so that a study with no model never needs torch."""
    if kind.startswith("circuit"):
        kind = "circuits." + (kind.partition("_")[2] or "search")
    elif kind not in ("fit_lens", "python", "table", "rating"):
        kind = f"language.{kind}"
    return importlib.import_module(f"{__name__}.{kind}")


def job_class(kind: str) -> Any:
    return getattr(kind_module(kind), kind.title().replace("_", "") + "Job")
