"""A circuit measurement's stored outputs, and its search redone from them.

Every file holds the law's observable, as float32 with the samples on the last axis:

    base, law_base [samples]       the network's and the law's, unperturbed
    unpatched, law [alphas, ...]   the same on the counterfactuals

`trace-000000` has those four for the search recordings. Each later trace file has `sets`, one row
of flags for each patched set, and their `outputs`. A part has one test recording.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lawful_prereg.endpoints.circuits.consistency import SCORES, slopes
from lawful_prereg.endpoints.circuits.search import Components, Search, nested_search
from lawful_prereg.errors import Refused
from lawful_prereg.seal.history import TRACE, History
from lawful_prereg.seal.ledger import RESTORE
from lawful_prereg.spec.circuit import Circuit, LawMeasurement, TorchModel
from lawful_prereg.spec.lock import Lock
from lawful_prereg.stats.arrays import Floats, Undefined
from lawful_prereg.store.records import Arrays, Records

Shapes = dict[str, tuple[int, ...]]
"""The axes of each array before the samples."""


def law_measurement(lock: Lock, name: str) -> LawMeasurement | None:
    spec = lock.measurement(name)
    return spec if isinstance(spec, LawMeasurement) else None


def baseline_shapes(alphas: int) -> Shapes:
    return {"base": (), "law_base": (), "unpatched": (alphas,), "law": (alphas,)}


def read_outputs(records: Records, name: str, shapes: Shapes) -> Arrays:
    arrays = records.read_arrays(name) or {}
    if (
        {key: array.shape[:-1] for key, array in arrays.items()} != shapes
        or not all(a.ndim and np.isfinite(a).all() for a in arrays.values())
        or len({array.shape[-1] for array in arrays.values()}) > 1
    ):
        raise _broken(records, f"{name}.safetensors does not hold the planned outputs")
    return arrays


def _broken(records: Records, problem: str) -> Refused:
    return Refused(f"{records.history.paths.name(records.progress.folder)}: {problem}; {RESTORE}")


class Scorer:
    """Scores outputs of [..., alphas, samples] against the baselines of the same samples."""

    def __init__(self, spec: Circuit, baselines: Arrays) -> None:
        self.base, self.rule = baselines["base"], SCORES[spec.score]
        self.measured = slopes(baselines["law_base"], baselines["law"])
        self.law = np.array(spec.alphas) if spec.reference == "ideal" else self.measured
        self.m0 = float(self(baselines["unpatched"]))

    def __call__(self, outputs: NDArray[Any]) -> Floats:
        return self.rule(slopes(self.base, outputs), self.law)


class Trace:
    """What a search has stored so far."""

    def __init__(self, history: History, lock: Lock, measurement: str) -> None:
        spec, model = law_measurement(lock, measurement), lock.protocol.model
        assert isinstance(spec, Circuit) and isinstance(model, TorchModel)
        self.spec, self.names, self.seed = spec, model.components, lock.protocol.seed
        self.records = Records(history, measurement, lock)
        self.files = sum(name.startswith(TRACE) for name in self.records.progress.files)
        self.baselines: Arrays = {}
        self.outputs: dict[Components, NDArray[Any]] = {}
        if self.files:
            shapes = baseline_shapes(len(spec.alphas))
            self.baselines = read_outputs(self.records, self.file(0), shapes)
        for number in range(1, self.files):
            self.outputs.update(self._sets(self.file(number)))

    @staticmethod
    def file(number: int) -> str:
        return f"{TRACE}{number:06}"

    def _sets(self, name: str) -> Iterator[tuple[Components, NDArray[Any]]]:
        arrays = self.records.read_arrays(name) or {}
        count = len(arrays.get("sets", ()))
        shapes: Shapes = {"sets": (count, len(self.names))}
        shapes["outputs"] = (count, *self.baselines["unpatched"].shape)
        found = {key: array.shape for key, array in arrays.items()}
        if found != shapes or not np.isfinite(arrays["outputs"]).all():
            raise _broken(self.records, f"{name}.safetensors does not hold patched sets")
        for flags, output in zip(arrays["sets"], arrays["outputs"], strict=True):
            yield frozenset(np.flatnonzero(flags).tolist()), output

    def output(self, patched: Components) -> NDArray[Any]:
        if patched not in self.outputs:
            needed = ", ".join(self.named(patched)) or "none"
            raise _broken(self.records, f"the search needs a set that its trace lacks ({needed})")
        return self.outputs[patched]

    def named(self, components: Components) -> list[str]:
        return [self.names[component] for component in sorted(components)]

    def search(self) -> Search:
        """Make every decision again. The trace must hold just the sets that they need."""
        if not self.baselines:
            raise _broken(self.records, "the search has no trace")
        asked, spec = set(), self.spec

        def score(patched: Components) -> float:
            asked.add(patched)
            return float(scorer(self.output(patched)))

        try:
            scorer = Scorer(spec, self.baselines)
        except Undefined as error:
            found = Search([], [], f"on the search recordings, {error}")
        else:
            size = len(self.names)
            found = nested_search(size, scorer.m0, score, spec.taus, spec.prune_orders, self.seed)
        if extra := self.outputs.keys() - asked:
            raise _broken(self.records, f"{len(extra)} sets of the trace are not the search's")
        return found

    def circuit(self, search: Search, tau: float | None) -> Components | None:
        place = self.spec.taus.index(tau or self.spec.taus[-1])
        return search.circuits[place] if place < len(search.circuits) else None
