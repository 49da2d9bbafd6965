"""On a model: controls must have had the own direction's chances, and folds must fit the label."""

import numpy as np
import pytest
from endpoints.kit import SIGNIFICANT, contrast, refusal, step
from safetensors.numpy import save_file
from studies import DIRECTIONS, OBJECTS, RANKED, SCORE, STEER, finish, lawful, steering_study

WORDS = [*OBJECTS, "sheet", "note", "fire", "flame", "ice", "snow"]
COHORTS = {use: {"where": {"cohort": use}, "use": use} for use in ("fit", "select", "test")}
PROMPTS = [
    {
        "id": f"{use}-{word}",
        "text": f"{use} the {word} felt",
        "labels": {"cohort": use, "side": n % 2},
    }
    for use in COHORTS
    for n, word in enumerate(WORDS[:8])
]
OWN, CONTROL = {"labels": {"control": "own"}}, {"labels": {"control": "random"}}
FITTED = {"id": "heat", "method": "difference_of_means", "cohort": "fit"} | OWN
FITTED |= {"high": {"side": 1}, "low": {"side": 0}}
SHUFFLED = {"id": "random", "method": "shuffled", "of": "heat"} | CONTROL
LAYERS = {"middle": {"layers": [0, 1, 2]}}


def draft(workspace, model, name="s", **fields):
    usual = {"measurements": [STEER | {"cohort": "test"}], "endpoints": [RANKED]}
    usual |= {"prompts": PROMPTS, "cohorts": COHORTS}
    return steering_study(workspace, model, name, **usual | fields)


def test_a_fitted_direction_is_ranked_among_refitted_ones(workspace, model):
    study = draft(workspace, model, directions=[FITTED, DIRECTIONS[1]])
    assert '"method": "shuffled", "of": "heat"' in refusal(workspace, study)
    assert workspace.check(draft(workspace, model, directions=[FITTED, SHUFFLED]))["findings"] == []


def test_random_controls_must_not_dilute_the_refitted_ones(workspace, model):
    steer = STEER | {"cohort": "test", "directions": ["heat", "random", "more"]}
    directions = [FITTED, SHUFFLED, DIRECTIONS[1] | {"id": "more"}]
    study = draft(workspace, model, directions=directions, measurements=[steer])
    assert "[unmatched_controls]" in refusal(workspace, study)


def test_a_sealed_or_file_direction_is_judged_by_its_origin(workspace, model):
    pilot = {"measurements": [STEER | {"cohort": "select"}], "role": "development"}
    finish(workspace, draft(workspace, model, "pilot", directions=[FITTED, SHUFFLED], **pilot))
    save_file({"v": np.ones(32, np.float32)}, workspace.root / "v.safetensors")
    sealed = {"method": "sealed", "study": "pilot", "measurement": "steering", "direction": "heat"}
    for recipe in (sealed, {"method": "file", "path": "v.safetensors"}):
        study = draft(workspace, model, directions=[recipe | OWN | {"id": "heat"}, DIRECTIONS[1]])
        assert "[unmatched_controls]" in refusal(workspace, study)


def test_a_layer_that_was_chosen_for_the_own_direction_alone(workspace, model):
    effects = [step("where", match={"control": "own"}), contrast("dose", "layer", 10, -10)]
    choice = {"id": "best", "from": "steering", "value": "margin", "steps": effects}
    choice |= {"choose": "layer", "best": "max", "ties": "lowest"}
    pilot = {"measurements": [STEER | {"cohort": "select"}], "role": "development"}
    pilot |= {"layers": LAYERS, "endpoints": {"selections": [choice]}}
    finish(workspace, draft(workspace, model, "pilot", **pilot))
    chosen = {"middle": {"selection": {"study": "pilot", "id": "best"}}}
    assert "the controls had no such choice" in refusal(
        workspace, draft(workspace, model, layers=chosen)
    )


@pytest.mark.parametrize("own_choice_for_all", [True, False])
def test_every_control_chooses_its_own_layer(workspace, model, own_choice_for_all):
    on_select = [contrast("dose", "direction layer", 10, -10)]
    best = step("best", choose="layer", on=["direction"], value="margin", steps=on_select)
    if own_choice_for_all:
        best |= {"on": [], "steps": [step("where", match={"control": "own"}), *on_select]}
    ranked = RANKED | {"steps": [best | {"from": "choosing"}, *RANKED["steps"]]}
    measurements = [STEER | {"id": "choosing", "cohort": "select"}, STEER | {"cohort": "test"}]
    study = draft(workspace, model, layers=LAYERS, measurements=measurements, endpoints=[ranked])
    if own_choice_for_all:
        assert "Give every control the choice" in refusal(workspace, study)
    else:
        assert finish(workspace, study)["confirmatory"]


def probing(workspace, model, hold_out, rule):
    """Twelve families of four paraphrases, with one label for each family."""
    prompts = [
        {"id": f"{word}-{frame}", "text": f"{frame} the {word}"}
        | {"labels": {"family": word, "frame": frame, "side": n % 2}}
        for n, word in enumerate(WORDS)
        for frame in ("a", "here", "felt", "hot")
    ]
    probe = {"id": "e", "role": "primary", "from": "states", "value": "state", "unit": "prompt"}
    probe["steps"] = [step("probe", "", method="ridge", column="side", hold_out=hold_out)]
    probe |= {"cluster": "family", "statistic": {"method": "accuracy", "column": "side"}}
    capture = {"id": "states", "kind": "capture", "layers": "middle"}
    return steering_study(
        workspace, model, measurements=[capture], prompts=prompts, endpoints=[probe | rule]
    )


def relabelling(entity):
    test = {"method": "structured", "alternative": "greater", "relabel": "side", "entity": entity}
    return {"test": test | {"resamples": 199}, "pass_if": SIGNIFICANT}


@pytest.mark.parametrize(
    ("hold_out", "rule"),
    [
        ("frame", relabelling("prompt")),
        ("family", relabelling("prompt")),
        ("frame", {"interval": {}, "pass_if": {"lower": {"gt": 0.5}}}),
        ("family", {"interval": {}, "pass_if": {"lower": {"gt": 0.5}}}),
    ],
)
def test_a_probe_that_could_learn_the_family(workspace, model, hold_out, rule):
    assert "structured test" in refusal(workspace, probing(workspace, model, hold_out, rule))


def test_a_probe_with_folds_and_entities_no_finer_than_its_label(workspace, model):
    assert (
        workspace.check(probing(workspace, model, "family", relabelling("family")))["findings"]
        == []
    )


def test_results_say_how_much_the_answers_held(workspace, model):
    results = finish(workspace, steering_study(workspace, model, measurements=[SCORE]))
    rows = workspace.rows("s", "scores")
    mass = (rows["logp_positive"].exp() + rows["logp_negative"].exp()).mean()
    assert results["answers"]["scores"] == pytest.approx(
        {"mass": mass, "top": rows["top_is_answer"].mean(), "rows": 12}, rel=1e-5
    )
    assert f"The answers of scores held only {100 * mass:.3g}%" in lawful(workspace, "audit").output
