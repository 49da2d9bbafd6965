"""From frozen recipes to unit vectors, one for each direction and layer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from lawful_prereg.engine.gradient import unit_gradients
from lawful_prereg.engine.request import Request
from lawful_prereg.engine.runner import Engine
from lawful_prereg.errors import RunFailed
from lawful_prereg.measure.job import Arrays
from lawful_prereg.measure.planning import CHUNK_TOKENS
from lawful_prereg.spec.directions import ConceptGradient, RandomDirections
from lawful_prereg.spec.lock import Lock, Table, unpack
from lawful_prereg.stats.arrays import Floats
from lawful_prereg.stats.stream import Stream


def vector_name(direction: str, layer: int | str) -> str:
    return f"{direction}@{layer}"


def build_directions(engine: Engine, lock: Lock, table: Table, root: Path) -> Arrays:
    recipes, layers = {recipe.id: recipe for recipe in lock.directions}, table.levels("layer")
    built: Arrays = {}
    for name in table.directions:
        recipe, resolved = recipes[name], table.job["directions"][name]
        if isinstance(recipe, ConceptGradient):
            vectors = _concept_gradient(engine, resolved, layers)[:, None]
        elif isinstance(recipe, RandomDirections):
            others = [
                member for other in recipe.orthogonal_to for member in recipes[other].members()
            ]
            width = lock.models[table.model or ""].width
            vectors = np.stack(
                [
                    _random(lock.protocol.seed, recipe, layer, width, others, built)
                    for layer in layers
                ]
            )
        else:
            vectors = np.stack([read_vector(root, resolved, layer) for layer in layers])[:, None]
        for layer, at_layer in zip(layers, vectors, strict=True):
            for member, vector in zip(recipe.members(), at_layer, strict=True):
                if not 0 < (length := np.sqrt((vector**2).sum())) < np.inf:
                    raise RunFailed(f"direction {member} has length {length} at layer {layer}")
                built[vector_name(member, layer)] = (vector / length).astype(np.float32)
    return built


def read_vector(root: Path, resolved: dict[str, Any], layer: int) -> Floats:
    with safe_open(root / resolved["path"], "pt") as file:
        tensor = file.get_tensor(resolved["tensor"].replace("{layer}", str(layer)))
    return np.asarray((tensor[layer] if tensor.ndim == 2 else tensor).double().numpy())


def _concept_gradient(engine: Engine, resolved: dict[str, Any], layers: list[int]) -> Floats:
    total = torch.zeros(len(layers), engine.model.config.hidden_size, dtype=torch.float64)
    for prompts in _in_chunks(sorted(map(unpack, resolved["prompts"]))):
        requests = [Request(p, (), tuple((layer, len(p) - 1) for layer in layers)) for p in prompts]
        reading = engine.read(requests)
        states = reading.states[torch.tensor(reading.rows)]
        gradients = unit_gradients(engine.model, states, resolved["positive"], resolved["negative"])
        total += gradients.cpu().double().sum(dim=0)
    return np.asarray(total.numpy())


def _in_chunks(prompts: list[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    size = max(CHUNK_TOKENS // max(map(len, prompts)), 1)
    return (prompts[first : first + size] for first in range(0, len(prompts), size))


def _random(
    seed: int, recipe: RandomDirections, layer: int, width: int, others: list[str], built: Arrays
) -> Floats:
    streams = (Stream(seed, "direction", recipe.id, index, layer) for index in range(recipe.count))
    vectors = np.stack([stream.normal(width) for stream in streams])
    if others:
        span = np.stack([built[vector_name(other, layer)] for other in others]).astype(np.float64)
        _, sizes, basis = np.linalg.svd(span, full_matrices=False)
        basis = basis[sizes > 1e-6]
        vectors -= vectors @ basis.T @ basis
    return vectors
