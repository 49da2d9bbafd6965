"""The lenses of a study: their levels in a table, and their matrices."""

from pathlib import Path
from typing import Any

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

RAW, DIRECT = "raw", "direct"


def lens_file(fit: int) -> str:
    return f"lens-{fit}"


def lens_axis(
    planning: Planning, names: list[str], layers: list[int]
) -> tuple[Axis, dict[str, Any]]:
    """A level for each fit of each lens, and the fields of a table that reads through them."""
    levels: dict[str, Labels] = {}
    fitted = {name: planning.lens(name, layers) for name in names if name not in (RAW, DIRECT)}
    for name in names:
        fits = [*range(fitted[name].fits)] if name in fitted else [None]
        levels |= {name if f is None else f"{name}/{f}": {"name": name, "fit": f} for f in fits}
    return labelled_axis("lens", levels), {"lenses": sorted(fitted)}


class Lenses:
    def __init__(self, lock: Lock, root: Path) -> None:
        self.lock, self.root = lock, root
        self._matrices: dict[tuple[str, int], Tensor] = {}
        self._published: dict[Path, dict[int, Tensor]] = {}
        self._paths: dict[str, Path] = {}

    def require_frozen(self) -> None:
        """Check the files from the Hub, before any weights are loaded."""
        for name, lens in self.lock.lenses.items():
            for fit in range(lens.fits if lens.hub else 0):
                self.path(f"{name}/{fit}")

    def matrix(self, level: str, layer: int, device: torch.device) -> Tensor | None:
        """J in float32, for a level such as `name/0`. `raw` and `direct` have none."""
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
        """The gate has checked the workspace's files; one from the Hub is checked here."""
        if level not in self._paths:
            name, _, fit = level.partition("/")
            lens = self.lock.lenses[name]
            if lens.measurement:
                folder = StudyPaths(self.root, self.lock.study).attempt(
                    lens.measurement, self.lock.attempts[lens.measurement].number
                )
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
