"""The lenses of a study: their levels in a table, and their matrices.

A lens has a matrix J for each layer, which carries a state h to a later layer as J h. It may be
fitted several times, and each fit is a *level* of the key `lens`, such as "name/0".
"""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from lawful_prereg.engine.lens_files import read_published, tensor_name
from lawful_prereg.errors import Refused
from lawful_prereg.measure.hub import hub_file
from lawful_prereg.measure.planning import Planning, labelled_axis
from lawful_prereg.seal.canonical import digest_file
from lawful_prereg.seal.layout import StudyPaths
from lawful_prereg.spec.base import Labels
from lawful_prereg.spec.lock import Axis, Lock

RAW = "raw"
"""The level for a state as it is."""
DIRECT = "direct"
"""The level for a state that goes straight to the final norm, through no matrix."""


def lens_file(fit: int) -> str:
    """The name, without a suffix, of the file in which `fit_lens` stores one fit."""
    return f"lens-{fit}"


def lens_axis(planning: Planning, names: list[str], layers: list[int]) -> tuple[Axis, list[str]]:
    """An axis with a level for each fit of each named lens, and the sorted names of those lenses
    that have matrices, which must cover these layers."""
    levels: dict[str, Labels] = {}
    for name in names:
        if name in (RAW, DIRECT):
            levels[name] = {"name": name, "fit": None}
        else:
            for fit in range(planning.lens(name, layers).fits):
                levels[f"{name}/{fit}"] = {"name": name, "fit": fit}
    return labelled_axis("lens", levels), sorted(set(names) - {RAW, DIRECT})


class Lenses:
    """Loads the matrices of a lock's lenses when they are first needed, and keeps them."""

    def __init__(self, lock: Lock, root: Path) -> None:
        self.lock = lock
        self.root = root
        self._matrices: dict[tuple[str, int], Tensor] = {}
        self._published: dict[Path, dict[int, Tensor]] = {}
        self._paths: dict[str, Path] = {}

    def require_frozen(self) -> None:
        """Refuse a lens file from the Hub that is not the frozen one, before any weights load."""
        for name, lens in self.lock.lenses.items():
            if lens.hub:
                for fit in range(lens.fits):
                    self.path(f"{name}/{fit}")

    def matrix(self, level: str, layer: int, device: torch.device) -> Tensor | None:
        """A level's J at a layer, as float32 [d_model, d_model]. None for "raw" and "direct"."""
        if level in (RAW, DIRECT):
            return None
        if (level, layer) not in self._matrices:
            path = self.path(level)
            if path.suffix == ".pt":
                if path not in self._published:
                    self._published[path] = read_published(path)["J"]
                stored = self._published[path][layer]
            else:
                with safe_open(path, "pt") as file:
                    stored = file.get_tensor(tensor_name(layer))
            self._matrices[level, layer] = stored.to(device, torch.float32)
        return self._matrices[level, layer]

    def path(self, level: str) -> Path:
        """The file of a level such as "name/0". One from the Hub is checked against its digest
        here; the gate has already checked those in the workspace."""
        if level not in self._paths:
            name, _, fit = level.partition("/")
            lens = self.lock.lenses[name]
            if lens.measurement:
                attempt = self.lock.attempts[lens.measurement].number
                folder = StudyPaths(self.root, self.lock.study).attempt(lens.measurement, attempt)
                path = folder / f"{lens_file(int(fit))}.safetensors"
            elif lens.hub:
                path = hub_file(lens.hub, lens.files[int(fit)], lens.commit)[0]
                if digest_file(path) != lens.digests[int(fit)]:
                    raise Refused(f"{lens.hub}: {path.name} is not the lens that was frozen")
            else:
                path = self.root / lens.files[int(fit)]
            if not path.is_file():
                raise Refused(f"{path.relative_to(self.root)}: the lens was withheld; ask for it")
            self._paths[level] = path
        return self._paths[level]
