"""Resolving direction recipes down to token ids and pinned tensors."""

import graphlib
from typing import TYPE_CHECKING, assert_never

from lawful_prereg.errors import InvalidInput, Problems, hint, show
from lawful_prereg.measure.directions import vector_name
from lawful_prereg.measure.planning import Prompt
from lawful_prereg.measure.resolved import (
    PromptSpan,
    ResolvedConcepts,
    ResolvedDifference,
    ResolvedRecipe,
    ResolvedTensor,
)
from lawful_prereg.measure.shuffles import Units
from lawful_prereg.measure.vector_files import open_vectors
from lawful_prereg.plan.exchangeable import exchangeable_units
from lawful_prereg.seal.layout import inside
from lawful_prereg.seal.model_files import require_content
from lawful_prereg.spec import directions
from lawful_prereg.spec.base import repeated
from lawful_prereg.spec.directions import Direction, Row
from lawful_prereg.spec.lock import pack
from lawful_prereg.spec.measurements import Generate, Measurement, Position, Steering
from lawful_prereg.spec.prompts import Item
from lawful_prereg.spec.sites import PER_HEAD_SITES

if TYPE_CHECKING:
    from lawful_prereg.plan.planner import Planner


def resolve_recipes(
    planner: "Planner", names: list[str], layers: list[int], site: str
) -> list[tuple[Direction, ResolvedRecipe]]:
    """Resolve the named recipes and those that they build on, for edits at these layers and site.

    Each recipe comes after those that it builds on, with what a run needs to build its vectors.
    """
    problems = Problems()
    resolved = []
    for name in _in_order(planner.draft.directions, names):
        with problems.at(f"direction {name}"):
            recipe = planner.draft.directions[name]
            sources = _source_layers(planner, recipe, layers)
            if isinstance(recipe, directions.ConceptGradient) and recipe.lens:
                recipe = _with_fits(recipe, planner.lens(recipe.lens, sources).fits)
            planner.recipes[name] = recipe
            resolved.append((recipe, _resolve(planner, recipe, sources, site)))
    problems.raise_any()
    return resolved


def _in_order(recipes: dict[str, Direction], names: list[str]) -> list[str]:
    """The named recipes and all that they build on, each after those that it needs."""
    needs: dict[str, list[str]] = {}
    waiting = sorted(names)
    for name in waiting:  # The list grows.
        if name not in recipes:
            raise InvalidInput(f"there is no direction {show(name)}; {hint(name, recipes)}")
        if name not in needs:
            needs[name] = recipes[name].builds_on()
            waiting += needs[name]
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        circle = " > ".join(error.args[1])
        raise InvalidInput(f"orthogonal_to, norm_of or of goes in a circle: {circle}") from None


def _source_layers(planner: "Planner", recipe: Direction, edited: list[int]) -> list[int]:
    """For each edited layer, the layer at which its vector is taken: by default that same one."""
    if isinstance(recipe, directions.ShuffledDirections):
        recipe = planner.draft.directions[recipe.of]
    layer_set = recipe.layer
    if not layer_set:
        return edited
    taken_at = planner.layers(layer_set)
    if len(taken_at) > 1:
        raise InvalidInput(f"layer: the set {layer_set} must hold one layer")
    return taken_at * len(edited)


def _with_fits(recipe: directions.ConceptGradient, count: int) -> directions.ConceptGradient:
    """The recipe with `fits` written out, for a lens that has `count` fits."""
    if beyond := [fit for fit in recipe.fits or [] if not 0 <= fit < count]:
        raise InvalidInput(f"fits: the lens has no fit {beyond[0]}, only 0 to {count - 1}")
    return recipe.model_copy(update={"fits": recipe.fits or list(range(count))})


def _resolve(planner: "Planner", recipe: Direction, layers: list[int], site: str) -> ResolvedRecipe:
    """Check one recipe against the model, and resolve its words, prompts and files."""
    in_residual_stream = isinstance(recipe, directions.ConceptGradient | directions.FileDirection)
    if site in PER_HEAD_SITES and in_residual_stream:
        raise InvalidInput("it lies in the residual stream, so it cannot edit a head")
    match recipe:
        case directions.ConceptGradient():
            return _concepts(planner, recipe, layers)
        case directions.DifferenceOfMeans():
            sides = _sides(planner, recipe)
            return ResolvedDifference(
                layers=layers,
                high=_spans(planner, sides["high"], recipe.position),
                low=_spans(planner, sides["low"], recipe.position),
            )
        case directions.ShuffledDirections():
            return _shuffled_units(planner, recipe).to_job(layers)
        case directions.RandomDirections():
            _require_room(planner, recipe, site)
            return ResolvedRecipe(layers=layers)
        case directions.FileDirection():
            if recipe.cohort:
                _fitting(planner, recipe.cohort)
            return _tensor(planner, recipe.path, recipe.tensor, recipe.row, layers)
        case directions.SealedDirection():
            path = planner.earlier.arrays(recipe.study, recipe.measurement)
            theirs = planner.earlier.sealed(recipe.study).lock.measurement(recipe.measurement)
            used = _steered_site(theirs)
            if (used in PER_HEAD_SITES) != (site in PER_HEAD_SITES):
                raise InvalidInput(
                    f"{recipe.study} used it at the site {used}, whose vectors do not fit {site}"
                )
            return _tensor(planner, path, vector_name(recipe.direction, "{layer}"), None, layers)
        case _:
            assert_never(recipe)


def _steered_site(spec: Measurement) -> str:
    """The site at which a measurement used its directions, or `output` if it used none."""
    steering = spec.steer if isinstance(spec, Generate) else spec
    return steering.site if isinstance(steering, Steering) else "output"


def _require_room(planner: "Planner", recipe: directions.RandomDirections, site: str) -> None:
    """Refuse to be orthogonal to as many directions as the site has dimensions."""
    # A recipe that could not be resolved is reported itself, and this one stands in for it here.
    others = [planner.recipes.get(name, recipe) for name in recipe.orthogonal_to]
    avoided = sum(len(other.members()) for other in others)
    width = planner.model["width"]
    if site in PER_HEAD_SITES:
        width //= planner.model["heads"]
    if avoided >= width:
        raise InvalidInput(f"nothing of this width is orthogonal to {avoided} directions")


def _fitting(planner: "Planner", cohort: str | None) -> list[Prompt]:
    """The prompts of a cohort, which must have the use `fit`."""
    prompts, use = planner.cohort(cohort)
    if use != "fit":
        raise InvalidInput(f'cohort: {cohort} has the use "{use}", not "fit"')
    return prompts


def _spans(planner: "Planner", prompts: list[Prompt], position: Position) -> list[PromptSpan]:
    """Each prompt's token ids, with the start and stop of the tokens that `position` means."""
    pairs = zip(prompts, planner.positions(prompts, position), strict=True)
    return [[pack(list(prompt.ids)), span.start, span.stop] for prompt, span in pairs]


def _sides(planner: "Planner", recipe: directions.DifferenceOfMeans) -> dict[str, list[Prompt]]:
    """The cohort's prompts under `high` and `low`. Each side needs some, and none is on both."""
    cohort = {prompt.item.id for prompt in _fitting(planner, recipe.cohort)}
    sides = {}
    for side, match in (("high", recipe.high), ("low", recipe.low)):
        sides[side] = [prompt for prompt in planner.matching(match) if prompt.item.id in cohort]
        if not sides[side]:
            raise InvalidInput(f"{side}: no prompt of {recipe.cohort} matches")
    if both := repeated(prompt.item.id for side in sides.values() for prompt in side):
        raise InvalidInput(f"the prompt {show(both[0])} is both high and low")
    return sides


def _shuffled_units(planner: "Planner", recipe: directions.ShuffledDirections) -> Units:
    """The groups of prompts that change side together when a recipe's labels are permuted."""
    own = planner.draft.directions[recipe.of]
    if not isinstance(own, directions.DifferenceOfMeans):
        remedy = (
            f"list shuffled controls beside it in {own.study}, and take those as sealed too"
            if isinstance(own, directions.SealedDirection)
            else 'name a difference_of_means, or use "method": "random" for its controls'
        )
        raise InvalidInput(
            f"of: {own.id} is a {own.method} direction, which has no labels to permute; {remedy}"
        )
    sides = _sides(planner, own)
    high = [prompt.item for prompt in sides["high"]]
    low = [prompt.item for prompt in sides["low"]]
    return exchangeable_units(recipe, high, low, planner.design, planner.draft)


def _concepts(
    planner: "Planner", recipe: directions.ConceptGradient, layers: list[int]
) -> ResolvedConcepts:
    """Find the one token of each concept word, and encode the fitting prompts."""
    problems = Problems()
    ids = {}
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
        prompts = _fitting(planner, recipe.cohort)
    return {
        "layers": layers,
        "positive": [ids[word] for word in recipe.positive],
        "negative": [ids[word] for word in recipe.negative],
        "prompts": _spans(planner, prompts, "last"),
    }


def _tensor(
    planner: "Planner", path: str, tensor: str | None, row: Row | None, layers: list[int]
) -> ResolvedTensor:
    """Pin a file of the workspace, having checked that it has a usable vector for each layer."""
    found = inside(planner.draft.paths.root, path)
    if not found.is_file():
        raise InvalidInput(f"{path} is missing")
    require_content(found)
    problems = Problems()
    with (
        problems.at(path),
        open_vectors(found, planner.model["blocks"], planner.model["width"]) as file,
    ):
        if tensor is None and len(file.names) != 1:
            count = len(file.names)
            raise InvalidInput(f'holds {count} tensors, so give "tensor"; {hint("", file.names)}')
        tensor = tensor or file.names[0]
        file.vectors(tensor, row, layers)
    problems.raise_any()
    assert tensor is not None
    return {"layers": layers, "path": path, "tensor": tensor, "digest": planner.earlier.pin(path)}
