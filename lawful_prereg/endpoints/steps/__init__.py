"""The function of each step. Its model, in `spec/`, defines what it computes.

Each takes the table so far, the step's model and the endpoint's context, and returns a new table.
Importing this package imports all its modules, whose functions register themselves.
"""

import importlib
import pkgutil

from lawful_prereg.endpoints.steps.registry import require_functions, step_models

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
require_functions(step_models())
