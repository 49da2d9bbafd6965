"""Resolving direction recipes down to token ids and pinned tensors."""

import graphlib
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, safe_open

from lawful_prereg.errors import InvalidInput, Problems, hint, show
from lawful_prereg.measure.directions import read_vector, vector_name
from lawful_prereg.seal.layout import inside
from lawful_prereg.spec.base import repeated
from lawful_prereg.spec.directions import (
    ConceptGradient,
    Direction,
    FileDirection,
    RandomDirections,
    SealedDirection,
)
from lawful_prereg.spec.lock import pack
from lawful_prereg.spec.prompts import Item

if TYPE_CHECKING:
    from lawful_prereg.plan.planner import Planner


def resolve_recipes(
    planner: "Planner", names: list[str], layers: list[int]
) -> list[tuple[Direction, Any]]:
    recipes, problems, resolved = planner.draft.directions, Problems(), []
    for name in _in_order(recipes, names):
        with problems.at(f"direction {name}"):
            resolved.append((recipes[name], _resolve(planner, recipes[name], layers)))
    problems.raise_any()
    return resolved


def _in_order(recipes: dict[str, Direction], names: list[str]) -> list[str]:
    needs: dict[str, list[str]] = {}
    waiting = sorted(names)
    for name in waiting:
        if name not in recipes:
            raise InvalidInput(f"there is no direction {show(name)}; {hint(name, recipes)}")
        if name not in needs:
            needs[name] = getattr(recipes[name], "orthogonal_to", [])
            waiting += needs[name]
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise InvalidInput(f"orthogonal_to goes in a circle: {' > '.join(error.args[1])}") from None


def _resolve(planner: "Planner", recipe: Direction, layers: list[int]) -> dict[str, Any]:
    match recipe:
        case ConceptGradient():
            return _concepts(planner, recipe)
        case RandomDirections():
            avoided = sum(len(planner.draft.directions[n].members()) for n in recipe.orthogonal_to)
            if avoided >= planner.model["width"]:
                raise InvalidInput(f"nothing of this width is orthogonal to {avoided} directions")
            return {}
        case FileDirection():
            return _tensor(planner, recipe.path, recipe.tensor, layers)
        case SealedDirection():
            path = planner.earlier.arrays(recipe.study, recipe.measurement)
            return _tensor(planner, path, vector_name(recipe.direction, "{layer}"), layers)


def _concepts(planner: "Planner", recipe: ConceptGradient) -> dict[str, Any]:
    problems, ids = Problems(), {}
    for word in recipe.positive + recipe.negative:
        with problems.at():
            ids[word] = planner.encoder.concept(word)
            planner.note(f"concept {show(word)}", [ids[word]])
    problems.raise_any()
    if twice := repeated(ids[word] for word in recipe.positive + recipe.negative):
        words = [word for word in ids if ids[word] == twice[0]]
        raise InvalidInput(f"{show(words)}: one token is listed twice among the concept words")
    if recipe.fit_prompts:
        items = [Item(id=f"fit_prompts[{i}]", text=t) for i, t in enumerate(recipe.fit_prompts)]
        prompts = planner.encoder.prompts(items, recipe)
    else:
        prompts, use = planner.cohort(recipe.cohort)
        if use != "fit":
            raise InvalidInput(f'cohort: {recipe.cohort} has the use "{use}", not "fit"')
    return {
        "positive": [ids[word] for word in recipe.positive],
        "negative": [ids[word] for word in recipe.negative],
        "prompts": [pack(list(prompt.ids)) for prompt in prompts],
    }


def _tensor(planner: "Planner", path: str, tensor: str | None, layers: list[int]) -> dict[str, Any]:
    root, width, blocks = planner.draft.paths.root, planner.model["width"], planner.model["blocks"]
    try:
        with safe_open(inside(root, path), "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        cause = "is missing" if not (root / path).exists() else f"is no safetensors file ({error})"
        raise InvalidInput(f"{path} {cause}") from None
    if tensor is None and len(shapes) != 1:
        raise InvalidInput(f"tensor: {path} holds {len(shapes)}; {hint('', shapes)}")
    resolved = {"path": path, "tensor": tensor or next(iter(shapes))}
    for layer in layers:
        if (name := resolved["tensor"].replace("{layer}", str(layer))) not in shapes:
            raise InvalidInput(f"{path} has no tensor {show(name)}; {hint(name, shapes)}")
        if shapes[name] not in ([width], [blocks, width]):
            raise InvalidInput(
                f"{name} has the shape {shapes[name]}, not {[width]} or {[blocks, width]}"
            )
        vector = read_vector(root, resolved, layer)
        if not np.isfinite(vector).all() or not vector.any():
            raise InvalidInput(f"{name} is zero or not finite at layer {layer}")
    return resolved | {"digest": planner.earlier.pin(path)}
