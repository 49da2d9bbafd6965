"""The two formats of a lens file: safetensors, and the published `.pt` dictionary."""

import pickle
from pathlib import Path
from typing import Any

import torch

from lawful_prereg.errors import InvalidInput


def tensor_name(layer: int) -> str:
    """The name of a layer's matrix in a safetensors lens file."""
    return f"layer.{layer}"


def read_published(path: Path) -> dict[str, Any]:
    """Read and check a published `.pt` lens: `J` maps layers to matrices, fitted on `n_prompts`.

    It is unpickled by torch's weights-only loader, which runs no code.
    """
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, ValueError):
        raise InvalidInput(f"{path.name}: is not a file of plain tensors") from None
    if not (
        isinstance(content, dict)
        and isinstance(content.get("n_prompts"), int)
        and isinstance(content.get("J"), dict)
        and all(isinstance(n, int) and torch.is_tensor(m) for n, m in content["J"].items())
    ):
        raise InvalidInput(f"{path.name}: needs n_prompts, and J as a matrix for each layer")
    provenance = content.get("provenance")
    site = provenance.get("capture_point") if isinstance(provenance, dict) else None
    if site not in (None, "block_output"):
        raise InvalidInput(f"{path.name}: was fitted at {site}, and a readout reads block outputs")
    return content
