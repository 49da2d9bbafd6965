"""Which function runs each step. They are found by the step's name, and there is no default."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, get_args

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.frame import Frame
from lawful_prereg.spec.base_step import BaseStep
from lawful_prereg.spec.steps import Step

StepFunction = Callable[[Frame, Any, Context], Frame]
F = TypeVar("F", bound=StepFunction)

FUNCTIONS: dict[str, StepFunction] = {}
"""By the name that a manifest gives in `step`."""


def implements(*names: str) -> Callable[[F], F]:
    """A decorator that registers a function as the one that runs the steps of these names."""

    def register(function: F) -> F:
        for name in names:
            if name in FUNCTIONS:
                raise TypeError(f"the step {name} has two functions")
            FUNCTIONS[name] = function
        return function

    return register


def step_models() -> dict[str, type[BaseStep]]:
    """The model of each step that a manifest may name."""
    union = get_args(Step)[0]
    return {
        name: model
        for model in get_args(union)
        for name in get_args(model.model_fields["step"].annotation)
    }


def require_functions(names: Iterable[str]) -> None:
    """Raise TypeError unless a function is registered for each of these steps."""
    missing = sorted(set(names) - FUNCTIONS.keys())
    if missing:
        raise TypeError(
            f"no function runs the step {', '.join(missing)}; write one in endpoints/steps/, "
            "and mark it with @implements"
        )
