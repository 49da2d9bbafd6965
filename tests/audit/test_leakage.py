import shutil

import pytest
from studies import (
    DIRECTIONS,
    SCORE,
    STEER,
    edit_json,
    finish,
    lawful,
    steering_study,
    write_json,
)

from lawful_prereg.checks.terms import contains_term

LONG = "the cup and the coin and the tile and the spoon and the gear and the bowl here felt"
DEVELOPMENT = "manifests/old.prompts.json"


def items(*texts, **fields):
    return [{"id": f"p{i}", "text": text} | fields for i, text in enumerate(texts)]


def labelled(label, *levels):
    return [
        {"id": f"p{i}", "text": f"cup {i} felt", "labels": {label: level}}
        for i, level in enumerate(levels)
    ]


def steered(**recipe):
    return {"measurements": [STEER], "directions": [DIRECTIONS[0] | recipe, DIRECTIONS[1]]}


LEAKS = {
    "term as a token": ("tracked_term", {"prompts": items("the ice felt", tracked=["ice"])}),
    "term inflected": ("tracked_term", {"prompts": items("FLAMING cups", tracked=["flame"])}),
    "answer as a concept": ("answer_in_concepts", steered(positive=["fire", "hot"])),
    "answer in another case": (
        "answer_in_concepts",
        {"measurements": [STEER | {"answers": {"positive": "  Fire", "negative": " cold"}}]},
    ),
    "fitting prompt": ("near_duplicate", steered(fit_prompts=["note  the cup here felt"])),
    "development prompt": (
        "near_duplicate",
        {"prompts": items("So " + LONG), "leakage": {"development": [DEVELOPMENT]}},
    ),
    "selection cohort": (
        "near_duplicate",
        {
            "prompts": [
                {"id": "a", "text": LONG, "labels": {"set": "a"}},
                {"id": "b", "text": "So " + LONG, "labels": {"set": "b"}},
            ],
            "cohorts": {
                "a": {"where": {"set": "a"}, "use": "select"},
                "b": {"where": {"set": "b"}, "use": "test"},
            },
            "measurements": [SCORE | {"cohort": "b"}],
        },
    ),
    "prompt given twice": ("near_duplicate", {"prompts": items("a cup felt", "A  cup felt")}),
    "families": ("unbalanced", {"prompts": labelled("family", "x", "x", "y")}),
    "answer orders": ("unbalanced", {"prompts": labelled("order", "ab", "ab", "ba")}),
    "too few": ("too_few_items", {"leakage": {"min_items": 13}}),
}


@pytest.fixture
def draft(workspace, model):
    write_json(workspace.root / DEVELOPMENT, {"kind": "prompts", "format": 1, "items": items(LONG)})
    return lambda **fields: steering_study(workspace, model, **{"measurements": [SCORE]} | fields)


@pytest.mark.parametrize(("check", "fields"), LEAKS.values(), ids=LEAKS)
def test_a_finding_blocks_the_freeze_until_it_is_waived(workspace, draft, check, fields):
    draft(**fields)
    refused = lawful(workspace, "freeze", "s")
    assert (refused.exit_code, f"[{check}]" in refused.output) == (4, True), refused.output
    assert not (workspace.root / "protocols/s.frozen").exists()
    draft(**fields, waivers=[{"check": check, "reason": "On purpose."}])
    workspace.freeze("s")
    audit = workspace.audit("s")
    assert audit["exit_code"] == 0
    assert {(f["check"], f["waived"]) for f in audit["studies"][0]["findings"]} == {
        (check, "On purpose.")
    }


def test_a_waiver_covers_only_its_subject_and_is_shown_with_every_verdict(workspace, draft):
    waiver = {"check": "too_few_items", "reason": "A small pilot."}
    draft(leakage={"min_items": 13}, waivers=[waiver | {"subject": "other"}])
    assert lawful(workspace, "check", "s").exit_code == 4
    draft(leakage={"min_items": 13}, waivers=[waiver | {"subject": "scores"}])
    assert finish(workspace, "s")["waivers"][0]["reason"] == "A small pilot."
    for command in (["analyze"], ["audit"], ["status"], ["report", "--preregistration"]):
        assert "A small pilot." in lawful(workspace, *command, "s").output


def test_a_development_study_freezes_and_the_audit_repeats_the_finding(workspace, draft):
    draft(leakage={"min_items": 13}, role="development")
    workspace.freeze("s")
    done = lawful(workspace, "audit", "s")
    assert (done.exit_code, "too_few_items" in done.output) == (4, True)


def test_the_threshold_is_the_protocols(workspace, draft):
    rules = {"development": [DEVELOPMENT], "near_duplicate": 0.99}
    draft(prompts=items("So " + LONG), leakage=rules)
    assert workspace.check("s")["overlap"][0]["maximum"] == 15 / 16


@pytest.mark.parametrize(
    ("text", "term", "held"),
    [
        ("Voids formed.", "void", True),
        ("it was HEATED", "heat", True),
        ("a hotter cup", "hot", True),
        ("the heaviest", "heavy", True),
        ("the finest grain", "fine", True),
        ("at grain-boundaries", "grain boundary", True),
        ("micro void", "microvoid", True),
        ("a microvoid", "micro void", True),
        ("这个杯子很热啊", "很热", True),
        ("up 5%", "%", True),
        ("avoid it", "void", False),
        ("a nice slice", "ice", False),
        ("the grain has a boundary", "grain boundary", False),
    ],
)
def test_terms(text, term, held):
    assert contains_term(text, term) == held


def test_the_published_overlap_through_check(workspace, model, outside_data):
    workspace.import_prompts(
        outside_data / "prompts/heldout-50.json", name="new", text="text", id="slug"
    )
    workspace.import_prompts(
        outside_data / "prompts/development-122.json",
        name="old",
        text="text",
        id="slug",
        where={"shape": "ASSOCIATION"},
    )
    steering_study(workspace, model, measurements=[SCORE], leakage={"development": [DEVELOPMENT]})
    edit_json(
        workspace.root / "protocols/s.json",
        lambda protocol: protocol["manifests"].update(prompts=["manifests/new.prompts.json"]),
    )
    (found,) = workspace.check("s")["overlap"]
    assert (round(found["mean"], 8), round(found["maximum"], 8)) == (0.00610059, 0.0952381)


def test_the_aliasing_in_the_triplets(workspace, model, outside_data, tmp_path):
    roomy = shutil.copytree(model, tmp_path / "roomy")
    edit_json(roomy / "config.json", lambda config: config.update(max_position_embeddings=1024))
    steering_study(workspace, roomy, measurements=[SCORE])
    file = outside_data / "prompts/triplets-72.json"
    workspace.import_prompts(file, name="s", text="stem", id="prompt_id", force=True)
    edit_json(
        workspace.root / "manifests/s.prompts.json",
        lambda manifest: manifest.update(family="family_id", nuisance=["numeric_direction"]),
    )
    assert (
        "within every prompt.family_id, prompt.expected_outcome is aliased with "
        "prompt.numeric_direction" in lawful(workspace, "check", "s").output
    )
