"""From frozen recipes to vectors, one for each direction and layer."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import normalize

from lawful_prereg.engine.gradient import unit_gradients
from lawful_prereg.engine.request import Point
from lawful_prereg.engine.runner import Engine
from lawful_prereg.engine.sites import width_at
from lawful_prereg.engine.states import span_means
from lawful_prereg.errors import RunFailed
from lawful_prereg.measure.lenses import DIRECT, Lenses
from lawful_prereg.measure.planning import CHUNK_TOKENS
from lawful_prereg.spec.directions import ConceptGradient, DifferenceOfMeans, RandomDirections
from lawful_prereg.spec.lock import Lock, Table, unpack
from lawful_prereg.spec.measurements import Steering
from lawful_prereg.stats.arrays import Floats
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import Arrays


def vector_name(direction: str, layer: int | str) -> str:
    return f"{direction}@{layer}"


def build_directions(
    engine: Engine, lock: Lock, table: Table, spec: Steering, lenses: Lenses
) -> Arrays:
    recipes, layers = {recipe.id: recipe for recipe in lock.directions}, table.job["layers"]
    built: Arrays = {}
    for name in table.directions:
        recipe, resolved = recipes[name], table.job["directions"][name]
        points = [Point(layer, spec.site, spec.head) for layer in resolved["layers"]]
        if isinstance(recipe, ConceptGradient):
            vectors = _concept_gradient(engine, recipe, resolved, lenses)
        elif isinstance(recipe, DifferenceOfMeans):
            high, low = (_mean_state(engine, recipe, resolved[s], points) for s in ("high", "low"))
            vectors = (high - low)[:, None]
        elif isinstance(recipe, RandomDirections):
            others = [m for other in recipe.orthogonal_to for m in recipes[other].members()]
            avoided = ([built[vector_name(other, layer)] for other in others] for layer in layers)
            seed, model = lock.protocol.seed, engine.model
            vectors = np.zeros((len(layers), recipe.count, model.config.hidden_size))
            for at_layer, point, span in zip(vectors, points, avoided, strict=True):
                _fill_random(at_layer[:, : width_at(model, point)], seed, recipe, point.layer, span)
        else:
            vectors = np.stack([read_vector(lenses.root, resolved, p.layer) for p in points])[
                :, None
            ]
        for layer, at_layer in zip(layers, vectors, strict=True):
            for member, vector in zip(recipe.members(), at_layer, strict=True):
                if not 0 < (length := np.sqrt((vector**2).sum())) < np.inf:
                    raise RunFailed(f"direction {member} has length {length} at layer {layer}")
                if like := getattr(recipe, "norm_of", None):
                    length /= np.linalg.norm(built[vector_name(recipes[like].members()[0], layer)])
                scaled = vector / length if getattr(recipe, "normalize", True) else vector
                built[vector_name(member, layer)] = scaled.astype(np.float32)
    return built


def read_vector(root: Path, resolved: dict[str, Any], layer: int) -> Floats:
    with safe_open(root / resolved["path"], "pt") as file:
        tensor = file.get_tensor(resolved["tensor"].replace("{layer}", str(layer)))
    return np.asarray((tensor[layer] if tensor.ndim == 2 else tensor).double().numpy())


def _states(engine: Engine, prompts: list[list[Any]], points: list[Point]) -> Iterator[Tensor]:
    """[prompts, points, width], a chunk at a time, for prompts given as (ids, start, stop)."""
    spans = sorted(((unpack(ids), range(*span)) for ids, *span in prompts), key=lambda s: s[0])
    size = max(CHUNK_TOKENS // max(len(tokens) for tokens, _ in spans), 1)
    for first in range(0, len(spans), size):
        yield span_means(engine, spans[first : first + size], points)[0]


def _concept_gradient(
    engine: Engine, recipe: ConceptGradient, resolved: dict[str, Any], lenses: Lenses
) -> Floats:
    levels = [f"{recipe.lens}/{fit}" for fit in recipe.fits or []] or [DIRECT]
    layers, words = resolved["layers"], (resolved["positive"], resolved["negative"])
    total = np.zeros((len(layers), len(levels), engine.model.config.hidden_size))
    for states in _states(engine, resolved["prompts"], [Point(layer) for layer in layers]):
        for at, layer in enumerate(layers):
            for fit, level in enumerate(levels):
                lens = lenses.matrix(level, layer, states.device)
                gradients = unit_gradients(engine.model, states[:, at], *words, lens)
                total[at, fit] += gradients.cpu().double().sum(dim=0).numpy()
    return total


def _mean_state(
    engine: Engine, recipe: DifferenceOfMeans, prompts: list[list[Any]], points: list[Point]
) -> Floats:
    chunks = (
        normalize(s, dim=-1) if recipe.unit_states else s for s in _states(engine, prompts, points)
    )
    total = torch.stack([states.cpu().double().sum(dim=0) for states in chunks]).sum(dim=0)
    return np.asarray(total.numpy() / len(prompts))


def _fill_random(
    vectors: Floats, seed: int, recipe: RandomDirections, layer: int, avoided: list[Any]
) -> None:
    for index, vector in enumerate(vectors):
        vector[:] = Stream(seed, "direction", recipe.id, index, layer).normal(len(vector))
    if avoided:
        span = np.stack(avoided).astype(np.float64)[:, : vectors.shape[1]]
        _, sizes, basis = np.linalg.svd(span, full_matrices=False)
        basis = basis[sizes > 1e-6 * sizes[0]]
        vectors -= vectors @ basis.T @ basis
