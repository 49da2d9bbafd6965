"""Ways in which seen prompts were called fresh, and fresh ones seen."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from studies import (
    DIRECTIONS,
    OBJECTS,
    PROMPTS,
    SCORE,
    STEER,
    edit_json,
    finish,
    lawful,
    read_json,
    steering_study,
)

from lawful_prereg import Workspace
from lawful_prereg.errors import Leakage
from lawful_prereg.plan.fingerprint import fingerprint
from lawful_prereg.seal.versions import RULES
from lawful_prereg.spec.lock import same_tensors

MEAN = {"id": "e", "role": "primary", "from": "scores", "value": "margin", "unit": "prompt"}
MEAN |= {"statistic": {"method": "mean"}, "pass_if": {"p": {"le": 0.05}}}
MEAN |= {"test": {"method": "sign_flip", "alternative": "greater"}}
OTHERS = ["sheet", "note", "ice", "snow", "fire", "flame"]
KITCHEN = "In the kitchen the {} on the table felt"


def items(template=KITCHEN, things=OBJECTS, **labels):
    return [{"id": thing, "text": template.format(thing), "labels": labels} for thing in things]


def scored(workspace, model, name, prompts=None, endpoint=MEAN, measurements=(SCORE,), **more):
    fields = {"prompts": prompts or items(), "endpoints": [endpoint], "directions": []} | more
    return steering_study(workspace, model, name, measurements=measurements, **fields)


def standing(results):
    return results["confirmatory"], results["evidence"]


@pytest.fixture
def piloted(workspace, model):
    finish(workspace, scored(workspace, model, "pilot"))
    return workspace


def test_a_word_added_to_every_prompt_makes_nothing_fresh(piloted, model):
    scored(piloted, model, "s", items(KITCHEN + " now"))
    assert standing(finish(piloted, "s")) == (False, "inspected prompts")
    assert "pilot" in piloted.bundle("s", piloted.root.parent / "s.zip")["studies"]


def test_the_same_rule_finds_near_duplicates(workspace, model):
    shots = "the ice felt cold and the fire felt hot . " * 4
    scored(workspace, model, "pilot", items(shots + "the {} felt"))
    leakage = {"development": ["manifests/pilot.prompts.json"]}
    scored(workspace, model, "s", items(shots + "the {} felt", OTHERS), leakage=leakage)
    assert workspace.check("s")["findings"] == []
    scored(workspace, model, "s", items("the {} felt"), leakage=leakage)
    with pytest.raises(Leakage, match="6 test prompts repeat development prompts"):
        workspace.check("s")


def resharded(model, folder):
    from transformers import AutoModelForCausalLM

    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(model).save_pretrained(folder, max_shard_size="50KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    return folder


@pytest.mark.parametrize("has_fingerprint", [True, False], ids=["today's", "an older lock"])
def test_other_shards_are_the_same_model(workspace, model, tmp_path, monkeypatch, has_fingerprint):
    with monkeypatch.context() as patch:
        if not has_fingerprint:
            patch.setattr("lawful_prereg.plan.fingerprint.fingerprint", lambda files: "")
        finish(workspace, scored(workspace, model, "pilot"))
    scored(workspace, resharded(model, tmp_path / "shards"), "s")
    assert standing(finish(workspace, "s")) == (False, "inspected prompts")
    assert [audit["exit_code"] for audit in workspace.audit()["studies"]] == [0, 4]


def test_a_fingerprint_ignores_names_and_width_but_not_a_tuned_tensor(model, tmp_path):
    def of(tensors):
        save_file(tensors, tmp_path / "model.safetensors")
        return fingerprint([tmp_path / "model.safetensors"])

    weights = load_file(model / "model.safetensors")
    name = next(name for name in weights if "q_proj" in name)
    narrow = {f"inner.{key}": value.to(torch.bfloat16) for key, value in weights.items()}
    assert of(narrow) == of(weights)
    assert same_tensors(of(weights), of(weights | {"mask": torch.ones(3, 3).tril()}))
    assert not same_tensors(of(weights), of(weights | {name: weights[name] * 1.001}))


def test_merged_branches_are_not_confirmatory_wherever_the_verdict_shows(piloted, model, tmp_path):
    branch = Workspace.init(tmp_path / "branch")
    assert standing(finish(branch, scored(branch, model, "s"))) == (True, "prospective")
    stored = (branch.root / "analysis/s/results.json").read_bytes()
    shutil.copytree(piloted.root, branch.root, dirs_exist_ok=True)
    label = "prospective, unless sibling pilot ran first"
    for command in ("analyze", "audit", "status"):
        assert f"(not confirmatory; evidence: {label})" in lawful(branch, command, "s").output
    branch.report("s")
    page = (branch.root / "analysis/s/report.html").read_text()
    assert f"Not confirmatory. Evidence: {label}" in page
    assert (branch.root / "analysis/s/results.json").read_bytes() == stored


def test_what_only_todays_rule_finds_changes_nothing_of_an_older_study(piloted, model, monkeypatch):
    with monkeypatch.context() as patch:
        for rule in ("exposure", "evidence", "leakage"):
            patch.setitem(RULES, rule, 1)
        finish(piloted, scored(piloted, model, "s", items(KITCHEN.replace("felt", "now felt"))))
    (audit,) = piloted.audit("s")["studies"]
    assert (audit["exit_code"], audit["confirmatory"]) == (0, True)
    assert [finding["check"] for finding in audit["later_findings"]] == ["exposure"]
    assert piloted.analyze("s")["later_findings"] == audit["later_findings"]


def test_a_verdict_from_a_lock_later_than_the_published_head_is_a_finding(workspace, model):
    published = workspace.freeze(scored(workspace, model, "s"))["head"]
    manifest = workspace.root / "manifests/s.endpoints.json"
    edit_json(manifest, lambda m: m["items"][0]["test"].update(alternative="less"))
    republished = workspace.amend("s", "A typing error.")["head"]
    workspace.run("s")
    done = lawful(workspace, "audit", "s", "--head", published)
    assert (done.exit_code, "[amended_after_head]" in done.output) == (4, True)
    assert "(not confirmatory; evidence: prospective, unless a run was discarded)" in done.output
    edit_json(manifest, lambda m: m["items"][0].update(description="Reworded post hoc."))
    workspace.amend("s", "Clearer.")
    assert workspace.audit("s", head=republished)["exit_code"] == 0


@pytest.mark.parametrize(
    ("template", "answers", "steps", "evidence"),
    [
        ("Note a {} here", {"positive": " cup", "negative": " coin"}, [], "prospective"),
        (KITCHEN, {"positive": " cup", "negative": " coin"}, [], "prospective"),
        (
            KITCHEN,
            SCORE["answers"],
            [{"step": "mean", "by": ["prompt"]}],
            "prospective, suggested by earlier data",
        ),
    ],
    ids=["unrelated", "other answers", "an idle step"],
)
def test_only_the_same_question_is_suggested(piloted, model, template, answers, steps, evidence):
    measurements = [SCORE | {"answers": answers}]
    scored(piloted, model, "s", items(template, OTHERS), MEAN | {"steps": steps}, measurements)
    assert standing(finish(piloted, "s")) == (True, evidence)


def test_a_pilot_may_have_run_the_cohort_that_a_primary_only_joins(piloted, model):
    prompts = items(part="old") + items(things=OTHERS, part="new")
    for number, prompt in enumerate(prompts):
        prompt["labels"] = prompt["labels"] | {"pair": number % 6}
    cohorts = {
        "old": {"where": {"part": "old"}, "use": "select"},
        "new": {"where": {"part": "new"}, "use": "test"},
    }
    join = {"step": "join", "from": "chosen", "value": "margin", "on": ["pair"], "as": "before"}
    join["steps"] = [{"step": "mean", "by": ["pair"]}]
    measurements = [SCORE | {"id": "chosen", "cohort": "old"}, SCORE | {"cohort": "new"}]
    scored(piloted, model, "s", prompts, MEAN | {"steps": [join]}, measurements, cohorts=cohorts)
    results = finish(piloted, "s")
    assert (results["confirmatory"], results["exposed_by"]) == (True, ["pilot"])


def test_a_file_direction_declares_its_origin_or_is_marked(finished, model):
    def draft(name, **origin):
        given = {"id": "heat", "method": "file", "path": "manifests/given.safetensors"}
        given |= {"labels": {"control": "own"}} | origin
        prompts = PROMPTS | {"factors": PROMPTS["factors"] | {"object": [name, name + "s"]}}
        waivers = [{"check": "unmatched_controls", "reason": "No model made it."}]
        directions = [given, DIRECTIONS[1]]
        return steering_study(
            finished, model, name, directions=directions, prompts=prompts, waivers=waivers
        )

    assert "origin is undeclared" in lawful(finished, "check", draft("ice")).output
    label = "prospective, suggested by earlier data, direction of undeclared origin"
    assert standing(finish(finished, draft("snow"))) == (True, label)
    with pytest.raises(Leakage, match="repeat direction-fitting prompts"):
        finished.check(draft("ice", fit_prompts=["Note the ice here felt"]))
    assert "undeclared" not in finish(finished, draft("ice", fit_prompts=["a sheet"]))["evidence"]
    copy = {"id": "copy", "method": "sealed", "study": "snow", "measurement": "steering"}
    steering_study(
        finished,
        model,
        "later",
        measurements=[STEER | {"directions": ["copy"]}],
        directions=[copy | {"direction": "heat"}],
    )
    finished.freeze("later")
    lock = read_json(finished.root / "protocols/later.frozen/0001.lock.json")
    assert lock["undeclared"] == ["copy"]
