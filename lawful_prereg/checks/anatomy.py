"""Reading an endpoint's definition: which rows, columns and constants its steps use."""

from collections.abc import Iterator

from lawful_prereg.spec import steps
from lawful_prereg.spec.conditions import Match, as_condition


def pipelines_of(pipeline: steps.Pipeline) -> list[steps.Pipeline]:
    """A pipeline, and those inside its steps at any depth."""
    inner = (each for step in pipeline.steps for each in steps.pipelines_in(step))
    return [pipeline, *(found for each in inner for found in pipelines_of(each))]


def steps_of(pipeline: steps.Pipeline) -> list[steps.Step]:
    """Every step, those of inner pipelines included."""
    return [step for each in pipelines_of(pipeline) for step in each.steps]


def matches_of(pipeline: steps.Pipeline) -> Iterator[Match]:
    """The match of each `where` and `indicator` step, those of inner pipelines included."""
    for step in steps_of(pipeline):
        if isinstance(step, steps.Where | steps.Indicator):
            yield step.match


def treatments_of(pipeline: steps.Pipeline) -> list[str]:
    """The columns whose levels the steps set against each other, such as the dose."""
    names = [step.treatment for step in steps_of(pipeline) if step.treatment]
    for match in matches_of(pipeline):
        names += [name for name, entry in match.items() if len(as_condition(entry).in_ or ()) == 1]
    return names


def constants_of(pipeline: steps.Pipeline, data: set[str]) -> list[float]:
    """The sizes of the numbers with which the steps compare data, or that they add to it.
    `data` holds the names that mean data columns."""
    numbers: list[float] = []
    for step in steps_of(pipeline):
        if isinstance(step, steps.Threshold):
            numbers += [bound for _, bound in step.limits()]
        elif isinstance(step, steps.Arithmetic) and step.op in ("add", "subtract", "min", "max"):
            numbers += [side for side in (step.left, step.right) if isinstance(side, float | int)]
    for match in matches_of(pipeline):
        for name in match.keys() & data:
            numbers += [bound for _, bound in as_condition(match[name]).limits()]
    return [abs(number) for number in numbers if number]


def adds_a_reference(pipeline: steps.Pipeline, data: set[str]) -> bool:
    """Whether a step adds or subtracts a number or a label, such as the level of chance."""
    return any(
        isinstance(step, steps.Arithmetic)
        and step.op in ("add", "subtract")
        and not {step.left, step.right} <= data
        for step in steps_of(pipeline)
    )
