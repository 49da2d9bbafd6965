"""What the runner asks of a law measurement, and what all of them share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.torch
import torch

from lawful_prereg.endpoints.circuits.trace import law_measurement
from lawful_prereg.endpoints.derived import derivation
from lawful_prereg.errors import InvalidInput, RunFailed
from lawful_prereg.measure.circuits.patching.bench import Rig
from lawful_prereg.measure.circuits.patching.network import Network
from lawful_prereg.measure.pinned_code import build
from lawful_prereg.physics import Array, Law
from lawful_prereg.physics.doppler import DopplerLaw
from lawful_prereg.physics.law import observed
from lawful_prereg.physics.recordings import read_recordings
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import inside
from lawful_prereg.spec.circuit import Circuit, TorchModel
from lawful_prereg.spec.laws import Doppler, Sources
from lawful_prereg.spec.lock import Lock
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import Arrays, Records

TOLERANCE = 1e-3
"""How far two computations of an output may differ, as a share of the largest one."""


class LawJob(ABC):
    """A chunk is one test recording, and what is stored of it is arrays."""

    needs: tuple[str, ...] = tuple(name for name in vars(Law) if not name.startswith("_"))

    def __init__(self, history: History, lock: Lock, measurement: str, device: str) -> None:
        self.history, self.lock, self.root = history, lock, history.paths.root
        self.records = Records(history, measurement, lock)
        self.spec: Any = law_measurement(lock, measurement)
        circuit = law_measurement(lock, getattr(self.spec, "of", measurement))
        model = lock.protocol.model
        assert isinstance(circuit, Circuit) and isinstance(model, TorchModel)
        self.circuit = circuit
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(lock.protocol.seed)
            self.law, network = self._law(), self._network(model, device)
        self.rig = Rig(network, self._observe, circuit.semantics, model.batch, device)

    def prepare(self) -> None:  # noqa: B027
        """Compute and store whatever comes before the chunks, from wherever that had got to."""

    def prepared_distance(self, stream: Stream, count: int) -> float:
        """How far a sample of that is from what the plain path gives."""
        return 0.0

    @abstractmethod
    def outputs(self, rig: Rig, chunk: int) -> Arrays: ...

    @cached_property
    def derived(self) -> Any:
        """The finished search, and what follows from it."""
        return derivation(self.history, self.lock, self.spec.id)

    @cached_property
    def test(self) -> list[Array]:
        return self.read(self.circuit.test)

    def read(self, sources: Sources) -> list[Array]:
        found = read_recordings(sources, self.circuit.law, lambda file: inside(self.root, file))
        return [recording.data for recording in found]

    def samples(
        self, recordings: Sequence[Array], family: str = "", alpha: float = 1
    ) -> tuple[Array, Array]:
        """The network's inputs and the law's observable; perturbed, if a family is given."""
        inputs, law = [], []
        for recording in recordings:
            count = len(self.law.inputs(recording))
            moved = self.law.perturb(recording, family, alpha) if family else recording
            inputs.append(np.asarray(self.law.inputs(moved)))
            if not count or len(inputs[-1]) != count:
                raise InvalidInput(
                    f"the law's `inputs` gives {count} samples of a recording and "
                    f"{len(inputs[-1])} of its counterfactual; it must give the same, 1 or more"
                )
            law.append(_one_each(observed(self.law, moved), count, "observe_law"))
        return np.concatenate(inputs), np.concatenate(law)

    def _observe(self, output: Array) -> Array:
        return _one_each(self.law.observe_network(output), len(output), "observe_network")

    def _law(self) -> Any:
        if isinstance(spec := self.circuit.law, Doppler):
            return DopplerLaw(spec)
        law = build(self.lock, self.root, spec.code, spec.build)
        if lacking := [name for name in self.needs if not hasattr(law, name)]:
            raise InvalidInput(
                f"{spec.code}: for {self.spec.id} the law needs {', '.join(lacking)}"
            )
        return law

    def _network(self, spec: TorchModel, device: str) -> Network:
        module = build(self.lock, self.root, spec.code, spec.build)
        if not isinstance(module, torch.nn.Module):
            raise InvalidInput(f"{spec.code}: {spec.build}() must give a torch.nn.Module")
        try:
            missing, extra = safetensors.torch.load_model(
                module.float(), inside(self.root, spec.weights), strict=False
            )
        except RuntimeError as error:
            raise InvalidInput(f"{spec.weights}: {' '.join(str(error).split())}") from None
        if missing or extra:
            problem = f"lacks {min(missing)}" if missing else f"has {min(extra)} too"
            raise InvalidInput(f"{spec.weights}: is not the state of {spec.code}: it {problem}")
        return Network(module.to(device), spec.blocks)


def _one_each(values: Array, count: int, bridge: str) -> Array:
    if (values := np.asarray(values, dtype=np.float32)).shape != (count,):
        raise InvalidInput(
            f"the law's `{bridge}` gives the shape {list(values.shape)} for {count} samples; it "
            "must give one number for each"
        )
    if not np.isfinite(values).all():
        raise RunFailed(f"the law's `{bridge}` gives a number that is not finite; none was stored")
    return values


def distance(claimed: Arrays, found: Arrays) -> float:
    """The largest difference, as a share of the largest output beside it."""
    if {n: a.shape for n, a in claimed.items()} != {n: a.shape for n, a in found.items()}:
        return np.inf
    floor = np.abs(found.get("base", 0)).max() or np.finfo(np.float32).tiny
    gaps = [
        np.abs(claimed[name] - array).max() / max(np.abs(array).max(), floor)
        for name, array in found.items()
        if array.size
    ]
    return float(np.nan_to_num(np.max(gaps), nan=np.inf))


def require_plain(measurement: str, claimed: Arrays, plain: Arrays) -> float:
    if (gap := distance(claimed, plain)) > TOLERANCE:
        raise RunFailed(
            f"{measurement}: this run differs from the plain path by {gap:.3g}, beyond the "
            f"tolerance of {TOLERANCE:g}, so it stored nothing more. The network must be "
            "deterministic, and its `pool` and `carry`, if it has them, must match its forward pass"
        )
    return gap
