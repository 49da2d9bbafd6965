"""`circuit_attention`: QK against VAL patching. Keys: recording, head."""

import numpy as np

from lawful_prereg.errors import InvalidInput
from lawful_prereg.measure.circuits.job import LawJob
from lawful_prereg.measure.circuits.patching.bench import Rig
from lawful_prereg.measure.circuits.planning import LawPlan, LawPlanning
from lawful_prereg.measure.circuits.search import Perturbed
from lawful_prereg.spec.circuit import CircuitAttention
from lawful_prereg.spec.lock import Table
from lawful_prereg.store.records import Arrays


def plan(spec: CircuitAttention, planning: LawPlanning) -> Table:
    if not (found := LawPlan(spec, planning)).model.open_heads:
        raise InvalidInput("no block of the model shows its heads' `pattern` and `values`")
    return found.table({})


class CircuitAttentionJob(LawJob):
    def outputs(self, rig: Rig, chunk: int) -> Arrays:
        perturbed, cases = Perturbed(self, rig, [self.test[chunk]]), self.derived.cases()
        halves = np.empty((len(cases), 3, *perturbed.baselines["law"].shape), dtype=np.float32)
        for alpha, inputs in enumerate(perturbed.inputs if cases else ()):
            halves[:, :, alpha] = perturbed.bench.halves(inputs, cases)
        return perturbed.baselines | {"halves": halves}
