"""One module for each kind of measurement, named after it.

Each has `plan(spec, planning) -> Table`. A kind that is computed also has a class `Job`, which
turns any of that table's rows into values.
"""

import importlib
from types import ModuleType


def kind_module(kind: str) -> ModuleType:
    """Imported on demand, so that a study with no model never needs torch."""
    if kind.startswith("circuit"):
        kind = "circuits." + (kind.partition("_")[2] or "search")
    return importlib.import_module(f"{__name__}.{kind}")
