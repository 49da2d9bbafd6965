"""Planning a law measurement. It reads the recordings and the weights' names, and executes none of
the user's code."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from lawful_prereg.endpoints.circuits.tables import DERIVATIONS
from lawful_prereg.errors import InvalidInput, Problems, hint, show
from lawful_prereg.measure.circuits.weights import require_fitting_weights
from lawful_prereg.measure.planning import describe_columns
from lawful_prereg.physics import doppler
from lawful_prereg.physics.recordings import Recording, drawn_from_search, read_recordings
from lawful_prereg.spec import protocol
from lawful_prereg.spec.base import repeated
from lawful_prereg.spec.circuit import Circuit, LawMeasurement, OnCircuit, TorchModel
from lawful_prereg.spec.laws import Doppler
from lawful_prereg.spec.lock import Axis, Design, Table
from lawful_prereg.stats.sketch import same_content


class LawPlanning(Protocol):
    protocol: protocol.Protocol

    @property
    def defaults(self) -> int:
        """The version of the rules by which the draft is resolved."""

    def pin(self, file: str) -> tuple[Path, str]:
        """Pin a file of the workspace, and give its place and digest."""

    def pin_code(self, file: str) -> dict[str, str]: ...


class LawPlan:
    """A `circuit` measurement's model, law and recordings, for it or for one that builds on it."""

    def __init__(self, spec: LawMeasurement, planning: LawPlanning) -> None:
        self.spec, self.planning, self.files = spec, planning, dict[str, str]()
        if not isinstance(model := planning.protocol.model, TorchModel):
            raise InvalidInput('it needs a `model` of the kind "torch"')
        self.model = model
        self.circuit = spec if isinstance(spec, Circuit) else self._parent(spec)
        problems, law = Problems(), self.circuit.law
        with problems.at("model"):
            self._require_network()
        if not isinstance(law, Doppler):
            with problems.at("law"):
                self._require_code(law.code)
        with problems.at("search"):
            self.search = read_recordings(self.circuit.search, law, self._locate)
        with problems.at("test"):
            self.test = read_recordings(self.circuit.test, law, self._locate)
        if problems.found and spec is not self.circuit:
            raise InvalidInput(f"of: {self.circuit.id} cannot be planned")
        problems.raise_any()

    def require_apart(self) -> None:
        problems, recordings = Problems(), self.search + self.test
        if len(self.test) < 2:
            problems.add("test: give two or more recordings, since the control patches across them")
        for name in repeated(recording.name for recording in recordings):
            problems.add(f"more than one recording is named {show(name)}; use each once")
        holders: dict[str, Recording] = {}
        for recording in recordings:
            hashes = recording.sketch.split()
            for other in {holders[h].name: holders[h] for h in hashes if h in holders}.values():
                if other.name != recording.name and same_content(other.sketch, recording.sketch):
                    problems.add(
                        f"{other.name} and {recording.name} have data in common; recordings must "
                        "be independent, so keep one"
                    )
            holders |= dict.fromkeys(hashes, recording)
        if self.planning.defaults > 1 and not problems.found:
            problems.found += drawn_from_search(self.test, self.search)
        problems.raise_any()

    def require_family(
        self, family: str, alphas: Sequence[float], recordings: list[Recording], scored: bool
    ) -> dict[str, Any]:
        """Try out a built-in law's counterfactuals. Those that are `scored` must not alias; a curve
        may run past that, and reports where it does."""
        spec = self.circuit.law
        families = doppler.FAMILIES if isinstance(spec, Doppler) else spec.families
        if family not in families:
            raise InvalidInput(f"family: the law has no {show(family)}; {hint(family, families)}")
        if not isinstance(spec, Doppler):
            return {}
        if scored and family != "radial":
            raise InvalidInput(
                f"family: the law ignores {show(family)}, so there is no response to score; "
                "measure it with a circuit_response"
            )
        law, problems = doppler.DopplerLaw(spec), Problems()
        for recording in recordings:
            with problems.at(recording.name):
                for alpha in alphas:
                    moved = law.perturb(recording.data, family, alpha)
                    try:
                        law.require_clear(moved)
                        if scored:
                            law.require_resolved(moved)
                    except InvalidInput as error:
                        raise InvalidInput(f"with alpha = {alpha:g}, {error}") from None
        problems.raise_any()
        fastest = max(law.top_speed(recording.data) for recording in recordings)
        resolvable = family == "radial" and fastest > 0
        return {"resolvable": round(law.speed_limit / fastest, 3)} if resolvable else {}

    def table(self, job: dict[str, Any], labels: dict[str, list[Any]] | None = None) -> Table:
        """One chunk for each test recording."""
        derived = DERIVATIONS[self.spec.kind]
        levels = derived.levels(self.spec, self.model)
        axes = [
            Axis(keys={"recording": [recording.name for recording in self.test]}),
            Axis(keys={derived.key: levels}, labels=labels or {}),
        ]
        sets = {"search": self.search, "test": self.test}
        return Table(
            axes=axes,
            columns=describe_columns(axes, derived.columns),
            design=Design(repeats=[derived.key]),
            provenance="computed",
            chunks=[len(levels) * (number + 1) for number in range(len(self.test))],
            notes=[
                f"{frames} frames of the marker {marker} in {recording.name} are interpolated"
                for recording in (self.search + self.test) * (self.spec is self.circuit)
                for marker, frames in recording.filled.items()
            ],
            job=job
            | {use: {r.name: r.sketch for r in recordings} for use, recordings in sets.items()}
            | {
                # All else that the rows depend on, so that the table's binding covers it.
                "circuit": self._circuit_for_binding(),
                "model": self.model.dump(),
                "files": self.files,
            },
        )

    def _parent(self, spec: OnCircuit) -> Circuit:
        measurements = self.planning.protocol.measurements
        before = measurements[: [m.id for m in measurements].index(spec.id)]
        circuits = {m.id: m for m in before if isinstance(m, Circuit)}
        if spec.of not in circuits:
            raise InvalidInput(f"of: no earlier circuit {show(spec.of)}; {hint(spec.of, circuits)}")
        if spec.tau is not None and spec.tau not in (taus := circuits[spec.of].taus):
            raise InvalidInput(f"tau: {spec.of} has no {spec.tau:g}; choose from {show(taus)}")
        return circuits[spec.of]

    def _locate(self, file: str) -> Path:
        path, self.files[file] = self.planning.pin(file)
        return path

    def _require_code(self, file: str) -> None:
        self.files |= self.planning.pin_code(file)

    def _require_network(self) -> None:
        files = self.planning.pin_code(self.model.code)
        self.files |= files
        code = b"\n".join(self._locate(file).read_bytes() for file in files).decode(
            errors="replace"
        )
        require_fitting_weights(self.model, self._locate(self.model.weights), code)

    def _circuit_for_binding(self) -> dict[str, Any]:
        """Less what moves no row, so that a stored study's tables come out as they were."""
        circuit = self.circuit.dump()
        for source in circuit["search"] + circuit["test"]:
            source.pop("upright", None)
            if not source.get("occurrence"):
                source.pop("occurrence", None)
        return circuit
