"""From frozen recipes to vectors, one for each direction and layer."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import numpy as np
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
from lawful_prereg.measure.shuffles import Units
from lawful_prereg.measure.vector_files import open_vectors
from lawful_prereg.spec.directions import (
    ConceptGradient,
    DifferenceOfMeans,
    FileDirection,
    RandomDirections,
    ShuffledDirections,
)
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
    differences: dict[str, Floats] = {}
    for name in table.directions:
        recipe, resolved = recipes[name], table.job["directions"][name]
        points = [Point(layer, spec.site, spec.head) for layer in resolved["layers"]]
        if isinstance(recipe, ConceptGradient):
            vectors = _concept_gradient(engine, recipe, resolved, lenses)
        elif isinstance(recipe, DifferenceOfMeans):
            differences |= _differences(engine, lock, table, recipe, points)
            vectors = differences.pop(name)
        elif isinstance(recipe, ShuffledDirections):
            vectors = differences.pop(name)
        elif isinstance(recipe, RandomDirections):
            others = [m for other in recipe.orthogonal_to for m in recipes[other].members()]
            avoided = ([built[vector_name(other, layer)] for other in others] for layer in layers)
            seed, model = lock.protocol.seed, engine.model
            vectors = np.zeros((len(layers), recipe.count, model.config.hidden_size))
            for at_layer, point, span in zip(vectors, points, avoided, strict=True):
                _fill_random(at_layer[:, : width_at(model, point)], seed, recipe, point.layer, span)
        else:
            sizes = len(engine.model.blocks), engine.model.config.hidden_size
            row = recipe.row if isinstance(recipe, FileDirection) else None
            with open_vectors(lenses.root / resolved["path"], *sizes) as file:
                vectors = file.vectors(resolved["tensor"], row, resolved["layers"])[:, None]
        fitted_by = recipes[recipe.of] if isinstance(recipe, ShuffledDirections) else recipe
        for layer, at_layer in zip(layers, vectors, strict=True):
            for member, vector in zip(recipe.members(), at_layer, strict=True):
                if not 0 < (length := np.sqrt((vector**2).sum())) < np.inf:
                    raise RunFailed(f"direction {member} has length {length} at layer {layer}")
                if like := getattr(recipe, "norm_of", None):
                    length /= np.linalg.norm(built[vector_name(recipes[like].members()[0], layer)])
                scaled = vector / length if getattr(fitted_by, "normalize", True) else vector
                built[vector_name(member, layer)] = scaled.astype(np.float32)
    return built


def _states(engine: Engine, prompts: list[list[Any]], points: list[Point]) -> Iterator[Tensor]:
    """[prompts, points, width], a chunk at a time, for prompts given as (ids, start, stop)."""
    spans = [(unpack(ids), range(*span)) for ids, *span in prompts]
    size = max(CHUNK_TOKENS // max(len(tokens) for tokens, _ in spans), 1)
    for first in range(0, len(spans), size):
        yield span_means(engine, spans[first : first + size], points)[0]


def _concept_gradient(
    engine: Engine, recipe: ConceptGradient, resolved: dict[str, Any], lenses: Lenses
) -> Floats:
    levels = [f"{recipe.lens}/{fit}" for fit in recipe.fits or []] or [DIRECT]
    layers, words = resolved["layers"], (resolved["positive"], resolved["negative"])
    total = np.zeros((len(layers), len(levels), engine.model.config.hidden_size))
    prompts = sorted(resolved["prompts"], key=lambda prompt: unpack(prompt[0]))
    for states in _states(engine, prompts, [Point(layer) for layer in layers]):
        for at, layer in enumerate(layers):
            for fit, level in enumerate(levels):
                lens = lenses.matrix(level, layer, states.device)
                gradients = unit_gradients(engine.model, states[:, at], *words, lens)
                total[at, fit] += gradients.cpu().double().sum(dim=0).numpy()
    return total


def _differences(
    engine: Engine, lock: Lock, table: Table, recipe: DifferenceOfMeans, points: list[Point]
) -> dict[str, Floats]:
    """[points, members, width] for the recipe and each that shuffles it, from one pass."""
    resolved = table.job["directions"]
    high, low = resolved[recipe.id]["high"], resolved[recipe.id]["low"]
    labellings = {recipe.id: np.array([[True] * len(high) + [False] * len(low)])}
    for other in lock.directions:
        shuffles = isinstance(other, ShuffledDirections) and other.of == recipe.id
        if shuffles and other.id in resolved:
            units = Units.from_job(resolved[other.id])
            stream = Stream(lock.protocol.seed, "direction", other.id)
            labellings[other.id] = units.shuffles(len(other.members()), stream)

    is_high = np.concatenate(list(labellings.values()))
    high_count = is_high.sum(axis=1, keepdims=True)
    low_count = is_high.shape[1] - high_count
    total = np.zeros((len(points), len(is_high), engine.model.config.hidden_size))
    done = 0
    for states in chain(_states(engine, high, points), _states(engine, low, points)):
        if recipe.unit_states:
            states = normalize(states, dim=-1)
        weights = np.where(is_high[:, done : done + len(states)], 1 / high_count, -1 / low_count)
        total += weights @ states.cpu().double().numpy().swapaxes(0, 1)
        done += len(states)
    ends = np.cumsum([len(rows) for rows in labellings.values()])
    return dict(zip(labellings, np.split(total, ends[:-1], axis=1), strict=True))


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
