"""Resolving direction recipes down to token ids and pinned tensors."""

import graphlib
from typing import TYPE_CHECKING, Any

from lawful_prereg.errors import InvalidInput, Problems, hint, show
from lawful_prereg.measure.directions import vector_name
from lawful_prereg.measure.planning import Prompt
from lawful_prereg.measure.vector_files import open_vectors
from lawful_prereg.plan.exchangeable import exchangeable_units
from lawful_prereg.seal.layout import inside
from lawful_prereg.seal.model_files import require_content
from lawful_prereg.spec import directions
from lawful_prereg.spec.base import repeated
from lawful_prereg.spec.directions import Direction, Row
from lawful_prereg.spec.lock import pack
from lawful_prereg.spec.measurements import Position
from lawful_prereg.spec.prompts import Item

if TYPE_CHECKING:
    from lawful_prereg.plan.planner import Planner


def resolve_recipes(
    planner: "Planner", names: list[str], layers: list[int], site: str
) -> list[tuple[Direction, Any]]:
    problems, resolved = Problems(), []
    for name in _in_order(planner.draft.directions, names):
        with problems.at(f"direction {name}"):
            recipe, sources = planner.draft.directions[name], layers
            if taken_at := _fitted_by(planner, recipe).layer:
                if len(sources := planner.layers(taken_at)) > 1:
                    raise InvalidInput(f"layer: the set {taken_at} must hold one layer")
                sources = sources * len(layers)
            if isinstance(recipe, directions.ConceptGradient) and recipe.lens:
                recipe = _with_fits(recipe, planner.lens(recipe.lens, sources).fits)
            planner.recipes[name] = recipe
            resolved.append(
                (recipe, {"layers": sources} | _resolve(planner, recipe, sources, site))
            )
    problems.raise_any()
    return resolved


def _in_order(recipes: dict[str, Direction], names: list[str]) -> list[str]:
    needs: dict[str, list[str]] = {}
    waiting = sorted(names)
    for name in waiting:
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


def _fitted_by(planner: "Planner", recipe: Direction) -> Direction:
    """The recipe that says how the vectors are fitted: its own, unless it is `shuffled`."""
    if isinstance(recipe, directions.ShuffledDirections):
        return planner.draft.directions[recipe.of]
    return recipe


def _with_fits(recipe: directions.ConceptGradient, count: int) -> directions.ConceptGradient:
    if beyond := [fit for fit in recipe.fits or [] if not 0 <= fit < count]:
        raise InvalidInput(f"fits: the lens has no fit {beyond[0]}, only 0 to {count - 1}")
    return recipe.model_copy(update={"fits": recipe.fits or list(range(count))})


def _resolve(planner: "Planner", recipe: Direction, layers: list[int], site: str) -> dict[str, Any]:
    if site == "head" and recipe.method in ("concept_gradient", "file"):
        raise InvalidInput("it lies in the residual stream, so it cannot edit a head")
    match recipe:
        case directions.ConceptGradient():
            return _concepts(planner, recipe)
        case directions.DifferenceOfMeans():
            sides = _sides(planner, recipe)
            return {side: _spans(planner, sides[side], recipe.position) for side in sides}
        case directions.ShuffledDirections():
            return _shuffled(planner, recipe)
        case directions.RandomDirections():
            avoided = sum(
                len(planner.recipes.get(n, recipe).members()) for n in recipe.orthogonal_to
            )
            if avoided >= planner.model["width"] // (
                planner.model["heads"] if site == "head" else 1
            ):
                raise InvalidInput(f"nothing of this width is orthogonal to {avoided} directions")
            return {}
        case directions.FileDirection():
            if recipe.cohort:
                _fitting(planner, recipe.cohort)
            return _tensor(planner, recipe.path, recipe.tensor, recipe.row, layers)
        case directions.SealedDirection():
            path = planner.earlier.arrays(recipe.study, recipe.measurement)
            theirs = planner.earlier.sealed(recipe.study).lock.measurement(recipe.measurement)
            used = getattr(getattr(theirs, "steer", theirs), "site", "output")
            if (used == "head") != (site == "head"):
                raise InvalidInput(
                    f"{recipe.study} used it at the site {used}, whose vectors do not fit {site}"
                )
            return _tensor(planner, path, vector_name(recipe.direction, "{layer}"), None, layers)


def _fitting(planner: "Planner", cohort: str | None) -> list[Prompt]:
    prompts, use = planner.cohort(cohort)
    if use != "fit":
        raise InvalidInput(f'cohort: {cohort} has the use "{use}", not "fit"')
    return prompts


def _spans(planner: "Planner", prompts: list[Prompt], position: Position) -> list[list[Any]]:
    pairs = zip(prompts, planner.positions(prompts, position), strict=True)
    return [[pack(list(prompt.ids)), span.start, span.stop] for prompt, span in pairs]


def _sides(planner: "Planner", recipe: directions.DifferenceOfMeans) -> dict[str, list[Prompt]]:
    cohort, sides = {prompt.item.id for prompt in _fitting(planner, recipe.cohort)}, {}
    for side, match in (("high", recipe.high), ("low", recipe.low)):
        sides[side] = [prompt for prompt in planner.matching(match) if prompt.item.id in cohort]
        if not sides[side]:
            raise InvalidInput(f"{side}: no prompt of {recipe.cohort} matches")
    if both := repeated(prompt.item.id for side in sides.values() for prompt in side):
        raise InvalidInput(f"the prompt {show(both[0])} is both high and low")
    return sides


def _shuffled(planner: "Planner", recipe: directions.ShuffledDirections) -> dict[str, Any]:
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
    high, low = ([prompt.item for prompt in sides[side]] for side in ("high", "low"))
    return exchangeable_units(recipe, high, low, planner.design, planner.draft).dump()


def _concepts(planner: "Planner", recipe: directions.ConceptGradient) -> dict[str, Any]:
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
        prompts = _fitting(planner, recipe.cohort)
    return {
        "positive": [ids[word] for word in recipe.positive],
        "negative": [ids[word] for word in recipe.negative],
        "prompts": _spans(planner, prompts, "last"),
    }


def _tensor(
    planner: "Planner", path: str, tensor: str | None, row: Row | None, layers: list[int]
) -> dict[str, Any]:
    if not (found := inside(planner.draft.paths.root, path)).is_file():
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
    return {"path": path, "tensor": tensor, "digest": planner.earlier.pin(path)}
