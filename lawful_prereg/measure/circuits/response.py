"""`circuit_response`: response curves under any family. Keys: recording, alpha."""

import numpy as np

from lawful_prereg.measure.circuits.job import LawJob
from lawful_prereg.measure.circuits.patching.bench import Bench, Rig
from lawful_prereg.measure.circuits.planning import LawPlan, LawPlanning
from lawful_prereg.spec.circuit import CircuitResponse
from lawful_prereg.spec.lock import Table
from lawful_prereg.store.records import Arrays


def plan(spec: CircuitResponse, planning: LawPlanning) -> Table:
    found = LawPlan(spec, planning)
    job = found.require_family(spec.family, spec.grid, found.test, scored=False)
    return found.table(job, {"alpha.midpoint": [alpha not in spec.alphas for alpha in spec.grid]})


class CircuitResponseJob(LawJob):
    def outputs(self, rig: Rig, chunk: int) -> Arrays:
        recording, circuit, points = [self.test[chunk]], self.derived.circuit, []
        inputs, law_base = self.samples(recording)
        bench = Bench(rig, inputs)
        for alpha in self.spec.grid:
            moved, law = self.samples(recording, self.spec.family, alpha)
            sources = bench.sources(moved)
            points.append({"law": law, "unpatched": bench.unpatched(sources)})
            if circuit:
                points[-1]["circuit"] = bench.patch(circuit, sources)
                points[-1]["complement"] = bench.patch(self.derived.everything - circuit, sources)
        curves = {name: np.array([point[name] for point in points]) for name in points[0]}
        return curves | {"base": bench.base, "law_base": law_base}
