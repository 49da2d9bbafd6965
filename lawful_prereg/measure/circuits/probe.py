"""`circuit_probe`: ridge probes for the law's state. Keys: recording, site.

The probes, and the means that ablate attention, come from the search recordings.
"""

import numpy as np

from lawful_prereg.errors import InvalidInput
from lawful_prereg.measure.circuits.job import LawJob, distance
from lawful_prereg.measure.circuits.patching import probes
from lawful_prereg.measure.circuits.patching.bench import Rig
from lawful_prereg.measure.circuits.planning import LawPlan, LawPlanning
from lawful_prereg.physics import Array
from lawful_prereg.spec.circuit import CircuitProbe
from lawful_prereg.spec.lock import Table
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import FITTED, Arrays

_MEAN = "mean of "


def plan(spec: CircuitProbe, planning: LawPlanning) -> Table:
    return LawPlan(spec, planning).table({})


class CircuitProbeJob(LawJob):
    needs = (*LawJob.needs, "quantity", "features")

    def prepare(self) -> None:
        self.records.write_arrays(FITTED, self._fit())

    def prepared_distance(self, stream: Stream, count: int) -> float:
        """Judged by what the probes predict, since weak directions make their weights unstable."""
        stored, fresh = self.records.read_arrays(FITTED) or {}, self._fit()
        if {n: a.shape for n, a in stored.items()} != {n: a.shape for n, a in fresh.items()}:
            return np.inf
        return distance(*(self._predict(fitted, 0) for fitted in (stored, fresh)))

    def outputs(self, rig: Rig, chunk: int) -> Arrays:
        return self._predict(self.records.read_arrays(FITTED) or {}, chunk)

    def _fit(self) -> Arrays:
        recordings = self.read(self.circuit.search)
        means = probes.head_means(self.rig, self.samples(recordings)[0])
        found, target = self._rows(recordings, means)
        fitted = {name: probes.ridge(x, target, self.spec.penalty) for name, x in found.items()}
        return fitted | {_MEAN + block: mean for block, mean in means.items()}

    def _predict(self, fitted: Arrays, chunk: int) -> Arrays:
        means = {name.removeprefix(_MEAN): a for name, a in fitted.items() if _MEAN in name}
        found, target = self._rows([self.test[chunk]], means)
        predicted = [found[n] @ fitted[n][:-1] + fitted[n][-1] for n in self.derived.sites()]
        return {"target": target.astype(np.float32), "predicted": np.array(predicted, np.float32)}

    def _rows(self, recordings: list[Array], means: Arrays) -> tuple[Arrays, Array]:
        law, circuit = self.law, self.derived.circuit or frozenset()
        target = np.concatenate([np.ravel(law.quantity(law.state(r))) for r in recordings])
        found = probes.features(self.rig, self.samples(recordings)[0], law.features, means, circuit)
        for name, rows in found.items():
            if rows.shape[:-1] != target.shape:
                raise InvalidInput(
                    f"the law's `features` of {name} have the shape {list(rows.shape)}, and its "
                    f"`quantity` has {len(target)} values; there must be one row for each"
                )
            if not (np.isfinite(rows).all() and np.isfinite(target).all()):
                raise InvalidInput(
                    f"the law's `quantity`, or its `features` of {name}, is not finite"
                )
        return found, target
