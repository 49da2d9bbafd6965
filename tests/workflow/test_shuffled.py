"""Shuffled controls against every arrangement of the labels, refitted in NumPy."""

import itertools
from collections import Counter

import numpy as np
import oracle
import pytest
import tiny
from safetensors.numpy import load_file
from scipy import stats
from studies import STEER, finish, steering_study

from lawful_prereg.checks.leakage import fitting_texts
from lawful_prereg.errors import InvalidInput
from lawful_prereg.measure.shuffles import Units
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import StudyPaths
from lawful_prereg.stats.random_generator import RandomGenerator

NOUNS = ["fire", "flame", "cup", "coin", "ice", "snow", "tile", "gear"]
FRAMES = ["the {} here", "a {} note"]
OWN = {
    "id": "own",
    "method": "difference_of_means",
    "cohort": "fit",
    "high": {"side": "high"},
    "low": {"side": "low"},
}
CONTROLS = {"id": "controls", "method": "shuffled", "of": "own", "count": 19}
COHORTS = {
    "fit": {"where": {"side": {"in": ["high", "low"]}}, "use": "fit"},
    "test": {"where": {"side": "none"}, "use": "test"},
}
TEST = {"id": "test", "text": "the bowl felt", "labels": {"side": "none"}}


def listed(side_of, family_of):
    """Each noun in each frame, with a side and a family given by their numbers."""
    items = [
        {
            "id": f"{noun}-{f}",
            "text": frame.format(noun),
            "labels": {"side": ["high", "low"][side_of(n, f)], "noun": noun} | family_of(n, f),
        }
        for (n, noun), (f, frame) in itertools.product(enumerate(NOUNS), enumerate(FRAMES))
    ]
    return {"items": [*items, TEST]}


def by_noun(n, _):
    return {"family": NOUNS[n]}


def crossed(sides, **more):
    levels = [{"value": noun, "labels": {"side": side}} for noun, side in sides.items()]
    levels.append({"value": "bowl", "labels": {"side": "none"}})
    factors = {"noun": levels, "opening": ["the", "a", "note"]}
    return {"template": "{opening} {noun} here", "factors": factors} | more


FAMILIES = listed(lambda n, _: n // 4, by_noun)
PAIRS = listed(lambda _, f: f, by_noun)
HALVES = dict(zip(NOUNS, ["high"] * 4 + ["low"] * 4, strict=True))
WRAPPED = {
    "template": "{opening} {text}",
    "factors": {"opening": ["the", "a"]},
    "items": [
        *({"id": n, "text": n, "labels": {"side": s, "noun": n}} for n, s in HALVES.items()),
        TEST,
    ],
}


def draft(workspace, model, prompts, own=OWN, controls=CONTROLS, name="s", steered=None):
    steer = STEER | {"cohort": "test", "directions": steered or ["own", "controls"], "doses": [10]}
    return steering_study(
        workspace,
        model,
        name,
        measurements=[steer],
        prompts=prompts,
        layers={"middle": {"layers": [1, 2]}, "first": {"layers": [0]}},
        directions=[own, controls],
        cohorts=COHORTS,
    )


def lock_of(workspace, name="s"):
    return History(StudyPaths(workspace.root, name)).locks[-1]


def vectors_of(workspace, name="s"):
    return load_file(workspace.root / f"records/{name}/steering/0001/fitted.safetensors")


def last_states(items, layer):
    network, tokenizer, seen = tiny.network("llama"), tiny.tokenizer(), []
    keep = (layer, [-1], lambda state: seen.append(state.double().numpy()) or state)
    for item in items:
        oracle.log_probabilities(network, tokenizer(item.text).input_ids, [keep])
    return np.array(seen)


def whole_nouns(items):
    chosen = itertools.combinations(NOUNS, 4)
    return np.array([[item.labels["noun"] in high for item in items] for high in chosen])


def flipped_pairs(items):
    flips = (dict(zip(NOUNS, f, strict=True)) for f in itertools.product(["high", "low"], repeat=8))
    return np.array([[f[i.labels["noun"]] == i.labels["side"] for i in items] for f in flips])


def any_prompts(items):
    chosen = itertools.combinations(range(16), 8)
    return np.array([[n in high for n in range(len(items))] for high in chosen])


@pytest.mark.parametrize(
    ("prompts", "own", "controls", "arrangements"),
    [
        (FAMILIES, {}, {"count": 34}, whole_nouns),
        (PAIRS, {"normalize": False, "unit_states": True, "layer": "first"}, {}, flipped_pairs),
        (listed(lambda n, _: n // 4, lambda *_: {}), {}, {}, any_prompts),
        (listed(lambda n, _: n // 4, lambda *_: {}), {}, {"unit": "noun"}, whole_nouns),
        (listed(lambda _, f: f, lambda *_: {}), {}, {"within": "noun"}, flipped_pairs),
        (crossed(HALVES, family="opening"), {}, {}, whole_nouns),
        (WRAPPED, {}, {}, whole_nouns),
    ],
)
def test_each_control_is_the_recipe_on_another_arrangement(
    workspace, model, prompts, own, controls, arrangements
):
    draft(workspace, model, prompts, OWN | own, CONTROLS | controls)
    finish(workspace, "s")
    items = [item for item in lock_of(workspace).prompts if item.labels["side"] != "none"]
    allowed, stored = arrangements(items), vectors_of(workspace)
    names = ["own", *(f"controls/{n}" for n in range((CONTROLS | controls)["count"]))]
    chosen = []
    for layer in (1, 2):
        states = last_states(items, 0 if "layer" in own else layer)
        if own.get("unit_states"):
            states /= np.linalg.norm(states, axis=1, keepdims=True)
        wanted = (allowed @ states - ~allowed @ states) / (len(items) / 2)
        if own.get("normalize", True):
            wanted /= np.linalg.norm(wanted, axis=1, keepdims=True)
        errors = np.array([abs(wanted - stored[f"{n}@{layer}"]).max(axis=1) for n in names])
        assert errors.min(axis=1).max() < 1e-4
        chosen.append(allowed[errors.argmin(axis=1)])
    np.testing.assert_array_equal(*chosen)
    assert chosen[0][0].tolist() == [item.labels["side"] == "high" for item in items]
    assert len({tuple(sides) for sides in [*chosen[0], *~chosen[0]]}) == 2 * len(names)


@pytest.mark.parametrize("is_high", [[1, 1, 0, 0, 1, 0], [1, 0, 0, 0, 1, 0]])
def test_draws_are_uniform_over_the_other_arrangements(is_high):
    units = Units(list(range(6)), [0, 0, 0, 0, 1, 1], list(map(bool, is_high)), "")
    blocks = itertools.permutations(is_high[:4]), itertools.permutations(is_high[4:])
    others = {first + second for first, second in itertools.product(*blocks)}
    others -= {tuple(is_high), tuple(1 - side for side in is_high)}
    classes = {frozenset([sides, tuple(1 - side for side in sides)]) for sides in others}
    assert units.other_arrangements() == len(classes)
    counts = Counter(
        tuple(row) for seed in range(600) for row in units.shuffles(3, RandomGenerator(seed))
    )
    assert counts.keys() == others
    assert stats.chisquare(list(counts.values())).pvalue > 0.01


def test_families_on_one_side_move_whole_beside_pairs(workspace, model):
    draft(workspace, model, listed(lambda n, f: f if n < 4 else n % 2, by_noun))
    workspace.freeze("s")
    units = Units.from_job(lock_of(workspace).tables["steering"].job["directions"]["controls"])
    assert units.other_arrangements() == 2**4 * 6 // 2 - 1


@pytest.mark.parametrize(
    ("prompts", "own", "controls", "message"),
    [
        (FAMILIES, OWN, {"count": 35}, "by family, in 4 high and 4 low units, which have 34 other"),
        (crossed({"hot": "high", "cold": "low"}), OWN, {}, "by noun, in 1 high and 1 low"),
        (PAIRS, OWN, {"unit": "noun"}, 'holds both high and low .* "within"'),
        (PAIRS, OWN, {"within": "nuon"}, "has no label nuon"),
        (PAIRS, OWN, {"layer": "first"}, "taken at the layer of own"),
        (PAIRS, OWN, {"of": "owm"}, "there is no direction"),
        (PAIRS, {"id": "own", "method": "random"}, {}, "no labels to permute"),
    ],
)
def test_refusals(workspace, model, prompts, own, controls, message):
    draft(workspace, model, prompts, own, CONTROLS | controls)
    with pytest.raises(InvalidInput, match=message):
        workspace.check("s")


def test_controls_alone_are_exposed_replayed_and_reused(workspace, model):
    draft(workspace, model, FAMILIES, steered=["controls"])
    finish(workspace, "s")
    lock = lock_of(workspace)
    read = fitting_texts(lock, lock.tables["steering"].directions)
    assert sorted(read) == sorted(item["text"] for item in FAMILIES["items"][:-1])
    (replayed,) = workspace.replay("s", seed=1)["replayed"].values()
    assert replayed["difference"] < 1e-4
    sealed = {"id": "own", "method": "sealed", "study": "s", "measurement": "steering"}
    fresh = {"items": [*FAMILIES["items"][:-1], TEST | {"text": "a spoon felt"}]}
    draft(workspace, model, fresh, sealed | {"direction": "controls/3"}, name="t", steered=["own"])
    finish(workspace, "t")
    reused, first = vectors_of(workspace, "t")["own@2"], vectors_of(workspace)["controls/3@2"]
    np.testing.assert_allclose(reused, first, atol=1e-6)
