"""Applying steps in order."""

import numpy as np

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.frame import Frame
from lawful_prereg.endpoints.steps.registry import FUNCTIONS
from lawful_prereg.errors import InvalidInput
from lawful_prereg.spec.steps import Pipeline


def run_pipeline(pipeline: Pipeline, context: Context, path: str = "") -> Frame:
    """Load a pipeline's measurement and apply all its steps.

    `path` places a pipeline that lies inside another's step, as in "steps[2].".
    """
    return run_steps(context.source(pipeline), pipeline, range(len(pipeline.steps)), context, path)


def run_steps(
    frame: Frame, pipeline: Pipeline, numbers: range, context: Context, path: str = ""
) -> Frame:
    """Apply the steps at the indices `numbers` to `frame`. An error names the step at fault."""
    for number in numbers:
        step = pipeline.steps[number]
        step_path = f"{path}steps[{number}]"
        context.step = step_path
        try:
            with np.errstate(all="ignore"):  # A step's result is checked to be finite.
                frame = FUNCTIONS[step.step](frame, step, context)
        except InvalidInput as error:
            place = f"steps[{number}] ({step.step})"
            raise type(error)(*(f"{place}: {problem}" for problem in error.problems)) from None
        context.columns.setdefault(f"{step_path} {step.step}", frame.df.columns)
    return frame
