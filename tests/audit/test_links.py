import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from studies import DIRECTIONS, PROMPTS, STEER, finish, lawful, steering_study

from lawful_prereg import Workspace
from lawful_prereg.errors import InvalidInput

FITTED = "records/{}/steering/0001/fitted.safetensors"
SEALED = {"id": "heat", "method": "sealed", "study": "pilot", "measurement": "steering"}
SEALED |= {"direction": "heat", "labels": {"control": "own"}}
BEST = {"id": "best", "from": "steering", "value": "kl", "choose": "layer", "best": "max"}
BEST |= {"steps": [{"step": "mean", "by": ["layer"]}], "ties": "lowest"}


def follow_up(workspace, model, **fields):
    usual = {
        "prompts": PROMPTS | {"template": "{opening} a {object} felt"},
        "layers": {"middle": {"selection": {"study": "pilot", "id": "best"}}},
        "directions": [SEALED, DIRECTIONS[1]],
    }
    return steering_study(workspace, model, **usual | fields)


@pytest.fixture(scope="module")
def both(tmp_path_factory, model):
    workspace = Workspace.init(tmp_path_factory.mktemp("links"))
    layers, endpoints = {"middle": {"layers": [0, 1, 2]}}, {"selections": [BEST]}
    steering_study(
        workspace, model, "pilot", layers=layers, endpoints=endpoints, role="development"
    )
    finish(workspace, "pilot")
    finish(workspace, follow_up(workspace, model))
    return workspace


@pytest.fixture
def linked(both, tmp_path):
    return Workspace(shutil.copytree(both.root, tmp_path / "linked"))


def test_the_later_study_uses_the_selected_layer_and_the_very_vector(both):
    means = both.rows("pilot", "steering")["layer", "kl"].group_by("layer").mean().sort("kl")
    layer = means["layer"][-1]
    assert set(both.rows("s", "steering")["layer"]) == {layer}
    old, new = (load_file(both.root / FITTED.format(s))[f"heat@{layer}"] for s in ("pilot", "s"))
    np.testing.assert_allclose(new, old, rtol=1e-6)
    done = lawful(both, "audit", "s")
    assert (done.exit_code, "builds on best of pilot" in done.output) == (0, True)


@pytest.mark.parametrize(
    "file",
    [
        FITTED.format("pilot"),
        "records/pilot/steering/0001/part-000000.parquet",
        "protocols/pilot.frozen/ledger.jsonl",
    ],
)
def test_the_audit_follows_the_link(linked, file):
    (linked.root / file).unlink()
    done = lawful(linked, "audit", "s")
    assert (done.exit_code, file in done.output) == (3, True)


def test_a_rewritten_earlier_study_breaks_the_link(linked, forge):
    forge(linked, "pilot", lambda entries: entries[0].update(time="2000-01-01T00:00:00+00:00"))
    linked.analyze("pilot")
    done = lawful(linked, "audit", "s")
    assert (done.exit_code, "which s cites" in done.output) == (3, True)


def test_a_bundle_carries_what_it_builds_on(linked, tmp_path):
    assert linked.bundle("s", tmp_path / "s.zip")["studies"] == ["pilot", "s"]
    assert lawful(linked, "audit", tmp_path / "s.zip").exit_code == 0


def test_only_a_sealed_study_can_be_built_on(workspace, model):
    workspace.freeze(steering_study(workspace, model, "pilot"))
    with pytest.raises(InvalidInput, match="pilot is not sealed"):
        workspace.check(follow_up(workspace, model))


@pytest.mark.parametrize(
    ("check", "fields"),
    [
        ("near_duplicate", {"prompts": [{"id": "a", "text": "the note here"}]}),
        (
            "answer_in_concepts",
            {"measurements": [STEER | {"answers": {"positive": " fire", "negative": " cold"}}]},
        ),
    ],
)
def test_a_sealed_direction_leaks_as_its_recipe_would(linked, model, check, fields):
    follow_up(linked, model, name="leaky", **fields)
    done = lawful(linked, "freeze", "leaky")
    assert (done.exit_code, f"[{check}]" in done.output) == (4, True)
