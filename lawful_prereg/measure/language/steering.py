"""Edits with directions, as `steer` and `generate` plan and make them."""

from typing import Any

import numpy as np
import torch

from lawful_prereg.engine.request import Edit, Point
from lawful_prereg.errors import Problems
from lawful_prereg.measure.directions import vector_name
from lawful_prereg.measure.planning import Planning, Prompt, labelled_axis
from lawful_prereg.spec.directions import member_labels
from lawful_prereg.spec.lock import Axis, Table
from lawful_prereg.spec.measurements import Steering
from lawful_prereg.store.records import Arrays


class SteeringPlan:
    def __init__(self, spec: Steering, planning: Planning, prompts: list[Prompt]) -> None:
        problems = Problems()
        with problems.at():
            layers = planning.layers(spec.layers)
            planning.heads([spec.site], None if spec.head is None else [spec.head])
            recipes = planning.directions(spec.directions, layers, spec.site)
        with problems.at():
            self.spans = planning.positions(prompts, spec.position)
        problems.raise_any()
        members = member_labels([recipe for recipe, _ in recipes if recipe.id in spec.directions])
        self.axes = [
            Axis(keys={"layers": [spec.layers]})
            if spec.together
            else planning.layer_axis(spec.layers),
            labelled_axis("direction", members),
            Axis(keys={"dose": spec.doses}),
        ]
        self.edits = len(self.axes[0]) * len(members) * len(spec.doses)
        above = sum(1 - (n + 1) / planning.model["blocks"] for n in layers[: len(self.axes[0])])
        self.work = above * len(members) * sum(dose != 0 for dose in spec.doses)
        """What one token of every edit costs, in tokens through the whole model."""
        self.fields: dict[str, Any] = {
            "directions": [recipe.id for recipe, _ in recipes],
            "lenses": sorted({lens for r, _ in recipes if (lens := getattr(r, "lens", None))}),
        }
        self.job = {
            "layers": layers,
            "start": [span.start for span in self.spans],
            "stop": [span.stop for span in self.spans],
            "directions": {recipe.id: resolved for recipe, resolved in recipes},
        }


class Edits:
    def __init__(self, spec: Steering, table: Table, arrays: Arrays) -> None:
        self.spec, self.job, self.directions = spec, table.job, table.levels("direction")
        names = [vector_name(name, n) for n in self.job["layers"] for name in self.directions]
        self.vectors = torch.from_numpy(np.stack([arrays[name] for name in names]))

    def at(self, prompt: int, layer: int, direction: int, dose: int) -> tuple[Edit, ...]:
        """The edits for these places on the axes, lowest layer first."""
        spec, job, amount = self.spec, self.job, self.spec.doses[dose]
        share = spec.dose_unit == "percent_of_norm"
        return tuple(
            Edit(
                Point(job["layers"][n], spec.site, spec.head),
                job["start"][prompt],
                job["stop"][prompt],
                spec.operation,
                n * len(self.directions) + direction,
                amount / 100 if share else amount,
            )
            for n in (range(len(job["layers"])) if spec.together else [layer])
        )
