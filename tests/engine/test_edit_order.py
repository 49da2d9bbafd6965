"""Several edits of one state, on every path, against hooks written by hand."""

from typing import get_args

import oracle
import pytest
import tiny
import torch

from lawful_prereg.engine.answers import Question, answer
from lawful_prereg.engine.edits import edited
from lawful_prereg.engine.generation import generate
from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.request import Donor, Edit, Point, Request
from lawful_prereg.engine.runner import Engine
from lawful_prereg.spec.edits import SteeringEdit

pytestmark = pytest.mark.usefixtures("always_a_tree")
PATHS = ["plain", "batched", "shared"]
PROMPT, OTHER = (1, 9, 8, 7, 6), (1, 30, 31, 32, 33, 34, 35, 36, 37, 38, 39)
VECTORS = torch.randn(2, 32, generator=torch.Generator().manual_seed(0))
STEPS = {
    "add 0": (("add", 0, 0.7), oracle.push(VECTORS[0], 0.7, relative=False)),
    "add 1": (("add", 1, 0.7), oracle.push(VECTORS[1], 0.7, relative=False)),
    "share 0": (("add_share", 0, 0.2), oracle.push(VECTORS[0], 0.2)),
    "ablate 0": (("ablate", 0, 1), oracle.ablate(VECTORS[0])),
}
"""Each as the engine's (op, vector, amount), and as a function of one state."""
ORDERS = [
    ["add 0"],
    ["add 1"],
    ["add 0", "add 1"],
    ["add 0", "ablate 0"],
    ["ablate 0", "share 0"],
    ["share 0", "ablate 0", "add 1", "share 0"],
]


@pytest.fixture(scope="module")
def model():
    return LanguageModel(tiny.network("llama"))


def for_engine(order, start, stop):
    return tuple(Edit(Point(1), start, stop, *STEPS[name][0]) for name in order)


def by_hand(order, start, stop):
    return [(1, range(start, stop), STEPS[name][1]) for name in order]


@pytest.mark.parametrize("path", PATHS)
def test_edits_of_one_state_are_made_in_the_order_written(model, path):
    asked = [Question(PROMPT, ((5, 6),), for_engine(order, 2, 6)) for order in ORDERS]
    found = answer(Engine(model, path), asked, VECTORS).logp[:, 0]
    wanted = [oracle.answer_logp(model.network, PROMPT, (5, 6), by_hand(o, 2, 6)) for o in ORDERS]
    assert found.tolist() == pytest.approx(wanted, abs=1e-4)
    assert len({round(logp, 2) for logp in wanted}) == len(ORDERS)


@pytest.mark.parametrize("path", PATHS)
def test_generation_makes_every_edit_of_a_generated_token(model, path):
    starts = [(PROMPT, for_engine(order, 5, 99)) for order in ORDERS]
    wanted = [oracle.greedy(model.network, PROMPT, 6, by_hand(o, 5, 99)) for o in ORDERS]
    assert generate(Engine(model, path), starts, VECTORS, 6, set()) == wanted
    first_alone, second_alone, both = wanted[:3]
    assert both not in (first_alone, second_alone)


@pytest.mark.parametrize("path", PATHS)
def test_a_patch_may_reach_into_the_generated_tokens(model, path):
    reading = Engine(model, "plain").read(
        [Request(OTHER, (), tuple((Point(1), position) for position in range(len(OTHER))))]
    )
    donated = reading.states[reading.rows[0]]
    patches = [(1, [at], lambda _, at=at: donated[at + 1]) for at in range(3, 9)]
    wanted = oracle.greedy(model.network, PROMPT, 6, patches + by_hand(["share 0"], 3, 9))
    edits = (Edit(Point(1), 3, 9, "replace", Donor(OTHER, 1)), *for_engine(["share 0"], 3, 9))
    assert generate(Engine(model, path), [(PROMPT, edits)], VECTORS, 6, set()) == [wanted]


@pytest.mark.parametrize("op", [*get_args(SteeringEdit), "add_share"])
def test_a_steering_edit_changes_nothing_at_the_dose_zero(op):
    states = VECTORS.flip(0)
    assert torch.equal(edited(states, op, VECTORS, [0, 0], None), states)
