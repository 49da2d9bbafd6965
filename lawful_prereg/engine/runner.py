"""A model bound to one of the paths, and the device that it runs on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from lawful_prereg.engine.batched import run_batched
from lawful_prereg.engine.model import AUTO, LanguageModel
from lawful_prereg.engine.plain import run_plain
from lawful_prereg.engine.request import Reading, Request, without_donors
from lawful_prereg.engine.shared import run_shared
from lawful_prereg.errors import InvalidInput, show
from lawful_prereg.stats.arrays import keep_heap

TOLERANCE = {"float32": 1e-3, "float16": 0.25, "bfloat16": 1.0}
"""The cap on how far two computations of one log probability may differ, whatever the noise."""


@dataclass(frozen=True)
class Engine:
    model: LanguageModel
    path: Literal["plain", "shared", "batched", "equal_lengths"]

    @property
    def plain(self) -> "Engine":
        return replace(self, path="plain")

    def read(self, requests: Sequence[Request], vectors: Tensor | None = None) -> Reading:
        vectors = self.model.blank_states(0).float().cpu() if vectors is None else vectors
        keep_heap()
        with torch.no_grad():
            if self.path == "shared":
                return run_shared(self.model, requests, vectors)
            requests, vectors = without_donors(requests, vectors, self.read)
            if self.path == "plain":
                return run_plain(self.model, requests, vectors)
            return run_batched(self.model, requests, vectors, pad=self.path == "batched")


def choose_device(name: str | None) -> str:
    """The named device, or else the best that is present."""
    present = {
        "cuda": torch.cuda.device_count(),
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    if name == AUTO:
        return name
    if name in (None, "cuda") and present["cuda"] and "LOCAL_RANK" in os.environ:
        name = f"cuda:{os.environ['LOCAL_RANK']}"  # One GPU for each rank of torchrun.
    if name is None:
        return next(kind for kind, count in present.items() if count)
    kind, _, index = name.partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= present.get(kind, 0):
        here = [kind for kind, count in present.items() if count]
        raise InvalidInput(f"there is no device {show(name)}; this machine has {show(here)}")
    return name


def describe_device(device: str) -> dict[str, str | int]:
    """What, besides the libraries, decides the last bits of a result."""
    device = choose_device(None) if device == AUTO else device
    kind = torch.device(device).type
    name = torch.cuda.get_device_name(device) if kind == "cuda" else kind
    return {
        "device": name,
        "threads": torch.get_num_threads(),
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "matmul_precision": torch.get_float32_matmul_precision(),
    }
