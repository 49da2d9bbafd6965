"""`circuit`: the nested search on the search recordings, then its circuits on the test recordings.

Keys: recording, tau. The search is adaptive, so its rule is what is frozen, and every output that
it looked at is stored. A resumed search makes its decisions again from those, and goes on.
"""

from functools import cached_property

import numpy as np

from lawful_prereg.endpoints.circuits.search import Components
from lawful_prereg.endpoints.circuits.trace import Trace
from lawful_prereg.errors import Problems
from lawful_prereg.measure.circuits.job import LawJob, distance, require_plain
from lawful_prereg.measure.circuits.patching.bench import Bench, Rig, Sources
from lawful_prereg.measure.circuits.planning import LawPlan, LawPlanning
from lawful_prereg.physics import Array
from lawful_prereg.spec.circuit import Circuit
from lawful_prereg.spec.lock import Table
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import Arrays

_SETS_PER_FILE = 32


def plan(spec: Circuit, planning: LawPlanning) -> Table:
    found, problems = LawPlan(spec, planning), Problems()
    with problems.at():
        found.require_apart()
    with problems.at():
        job = found.require_family(spec.family, spec.alphas, found.search + found.test, True)
    problems.raise_any()
    return found.table(job)


class Perturbed:
    """Some recordings on a bench, with the counterfactual of every alpha as a source."""

    def __init__(self, job: LawJob, rig: Rig, recordings: list[Array]) -> None:
        spec, (inputs, law_base) = job.circuit, job.samples(recordings)
        moved = [job.samples(recordings, spec.family, alpha) for alpha in spec.alphas]
        self.bench, self.inputs = Bench(rig, inputs), [inputs for inputs, _ in moved]
        self.sources = list(map(self.bench.sources, self.inputs))
        self.baselines = {
            "base": self.bench.base,
            "law_base": law_base,
            "unpatched": np.array(list(map(self.bench.unpatched, self.sources))),
            "law": np.array([law for _, law in moved]),
        }

    def patch(self, patched: Components, sources: list[Sources] | None = None) -> Array:
        return np.array([self.bench.patch(patched, each) for each in sources or self.sources])


class _Growing(Trace):
    """A trace that asks the network for the sets that it lacks."""

    def __init__(self, job: "CircuitJob") -> None:
        super().__init__(job.history, job.lock, job.spec.id)
        self.job, self.pending = job, list[Components]()
        self.recordings = job.read(job.circuit.search)
        if not self.baselines:
            self.baselines = self.perturbed.baselines
            self._store(self.baselines, None)

    @cached_property
    def perturbed(self) -> Perturbed:
        return Perturbed(self.job, self.job.rig, self.recordings)

    def output(self, patched: Components) -> Array:
        if patched not in self.outputs:
            self.outputs[patched] = self.perturbed.patch(patched)
            self.pending.append(patched)
            if len(self.pending) == _SETS_PER_FILE:
                self.flush()
        return self.outputs[patched]

    def flush(self) -> None:
        """Store the new sets, once the plain path agrees on a seeded one of them."""
        if not (sets := self.pending):
            return
        draws = Stream(self.seed, "self-check", self.spec.id, self.files).uniform(2)
        patched, alpha = sets[int(draws[0] * len(sets))], int(draws[1] * len(self.spec.alphas))
        bench = Bench(self.job.rig.plain, self.job.samples(self.recordings)[0])
        plain = bench.patch(patched, bench.sources(self.perturbed.inputs[alpha]))
        gap = require_plain(
            self.spec.id,
            {"base": self.baselines["base"], "patched": self.outputs[patched][alpha]},
            {"base": bench.base, "patched": plain},
        )
        flags = np.array([[c in each for c in range(len(self.names))] for each in sets])
        self._store({"sets": flags, "outputs": np.array([self.outputs[s] for s in sets])}, gap)
        self.pending = []

    def _store(self, arrays: Arrays, gap: float | None) -> None:
        self.records.write_arrays(self.file(self.files), arrays, self_check=gap)
        self.files += 1


class CircuitJob(LawJob):
    def prepare(self) -> None:
        trace = _Growing(self)
        trace.search()
        trace.flush()

    def prepared_distance(self, stream: Stream, count: int) -> float:
        trace = Trace(self.history, self.lock, self.spec.id)
        plain = Perturbed(self, self.rig.plain, self.read(self.circuit.search))
        sets = list(trace.outputs)
        chosen = {f"set {n}": sets[n] for n in np.argsort(stream.uniform(len(sets)))[:count]}
        return distance(
            trace.baselines | {name: trace.outputs[patched] for name, patched in chosen.items()},
            plain.baselines | {name: plain.patch(patched) for name, patched in chosen.items()},
        )

    def outputs(self, rig: Rig, chunk: int) -> Arrays:
        perturbed, derived = Perturbed(self, rig, [self.test[chunk]]), self.derived
        sets = [each for found in derived.distinct for each in (found, derived.everything - found)]
        alphas, samples = perturbed.baselines["law"].shape
        control = np.empty((len(sets), self.spec.controls, alphas, samples), dtype=np.float32)
        for draw in range(self.spec.controls if sets else 0):
            sources = [
                perturbed.bench.sources(inputs[self._donors(chunk, draw, alpha)])
                for alpha, inputs in enumerate(self._pool)
            ]
            control[:, draw] = [perturbed.patch(patched, sources) for patched in sets]
        patched = np.array([perturbed.patch(each) for each in sets], dtype=np.float32)
        return perturbed.baselines | {
            "everything": perturbed.patch(derived.everything),
            "patched": patched.reshape(len(sets) // 2, 2, alphas, samples),
            "control": control.reshape(len(sets) // 2, 2, *control.shape[1:]),
        }

    @cached_property
    def _pool(self) -> list[Array]:
        return [self.samples(self.test, self.spec.family, a)[0] for a in self.spec.alphas]

    @cached_property
    def _sizes(self) -> list[int]:
        return [len(self.law.inputs(recording)) for recording in self.test]

    def _donors(self, chunk: int, draw: int, alpha: int) -> Array:
        """For each sample, one of another recording: its own neighbours would resemble it."""
        start, size = sum(self._sizes[:chunk]), self._sizes[chunk]
        stream = Stream(self.lock.protocol.seed, "control", chunk, draw, alpha)
        donors = stream.below(sum(self._sizes) - size, (size,))
        return np.asarray(donors + size * (donors >= start))
