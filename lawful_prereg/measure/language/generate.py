"""`generate`: greedy continuations, unedited or under steering."""

import itertools
from dataclasses import replace
from typing import Any

from lawful_prereg.measure.language.edits.steering import SteeringEdits, plan_steering
from lawful_prereg.measure.language.parts import TablePart, join_parts, with_work
from lawful_prereg.measure.language.plan import LanguageJob, NoEdits, Plan
from lawful_prereg.measure.language.reads.text import TextRead, plan_text
from lawful_prereg.measure.planning import Planning, cut_chunks, distinct_prefixes, prompt_axis
from lawful_prereg.spec.lock import Axis, TablePlan
from lawful_prereg.spec.measurements import Generate

_CACHED_PER_TOKEN = 16
"""In the size of a chunk, caching the keys and values of this many tokens counts as one token."""


def plan(spec: Generate, planning: Planning) -> TablePlan:
    """The table of a `generate`: one row for each prompt and edit."""
    prompts, use = planning.cohort(spec.cohort)
    text = plan_text(spec.max_tokens, planning, prompts)
    edits: TablePart
    if spec.steer:
        steering = plan_steering(spec.steer, planning, prompts)
        edits = replace(steering, axes=[_edit_axis(*steering.axes)])
        rerun_tokens = steering.rerun_tokens
    else:
        edits = TablePart(axes=[Axis(keys={"edit": ["none"]})])
        rerun_tokens = [0] * len(prompts)

    table = join_parts(planning, use, TablePart(axes=[prompt_axis(prompts)]), edits, text)
    edit_count = table.rows // len(prompts)
    row_costs = [
        max(rerun, (len(prompt.ids) + spec.max_tokens) // _CACHED_PER_TOKEN, 1)
        for prompt, rerun in zip(prompts, rerun_tokens, strict=True)
    ]
    tokens_per_edit = sum(rerun_tokens) + len(prompts) * spec.max_tokens
    return with_work(
        table,
        chunks=cut_chunks(prompts, edit_count, row_costs),
        cost=distinct_prefixes(prompts) + edit_count * tokens_per_edit,
    )


def _edit_axis(*axes: Axis) -> Axis:
    """Cross the axes of layers, directions and doses into one, and name each of its entries under
    the key `edit`, as in "heat@12*4"."""
    combinations = list(itertools.product(*(range(len(axis)) for axis in axes)))
    keys: dict[str, list[Any]] = {}
    labels: dict[str, list[Any]] = {}
    for number, axis in enumerate(axes):
        indices = [combination[number] for combination in combinations]
        keys |= {name: [column[i] for i in indices] for name, column in axis.keys.items()}
        labels |= {name: [column[i] for i in indices] for name, column in axis.labels.items()}
    names = [
        f"{direction}@{layer}*{dose:g}"
        for layer, direction, dose in zip(*keys.values(), strict=True)
    ]
    return Axis(keys={"edit": names} | keys, labels=labels)


class GenerateJob(LanguageJob):
    """Reads generated text. Steering at the position "all" reaches the generated tokens too."""

    def build_plan(self) -> Plan:
        spec = self.spec_as(Generate)
        read = TextRead(self.table, spec.max_tokens)
        if spec.steer is None:
            return Plan(NoEdits(), read)
        positions_after = spec.max_tokens if spec.steer.position == "all" else 0
        return Plan(SteeringEdits(self, spec.steer, positions_after), read)
