import contextlib
import json

import numpy as np
import pytest
from endpoints.kit import (
    GREATER,
    SIGNIFICANT,
    contrast,
    endpoint,
    groups,
    refusal,
    rows,
    step,
    table,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from studies import RANKED, finish, lawful, steering_study, table_study

from lawful_prereg import Workspace
from lawful_prereg.errors import InvalidInput

DESIGN = table(
    {"y": "number", "said": ["yes", "no"]},
    {"u": lambda u: {"side": u % 2, "kind": "abc"[u % 3]} | ({"rare": 1} if u else {})},
    u=6,
    arm=2,
)
MEAN, FIVE = step("mean", "u"), step("where", match={"u": {"lt": 5}})
TWO_SIDED = {"alternative": "two_sided"}
SIDES = {"statistic": groups("difference", "side"), "pass_if": SIGNIFICANT}
SHUFFLE = {"method": "permutation", "relabel": "side", "alternative": "greater"}
STRUCTURED = SHUFFLE | {"method": "structured", "entity": "u"}
TESTED = endpoint(MEAN, test=GREATER, pass_if=SIGNIFICANT)
REFUSED = {
    "no measurement": endpoint(**{"from": "e"}),
    'no column "yy"; did you mean "y"': endpoint(MEAN, value="yy"),
    "arm has no level 2": endpoint(contrast("arm", "u", high=2)),
    'kind has no level "d"': endpoint(
        MEAN, statistic=groups("auc", "kind", ["a", "d"], ["b", "c"])
    ),
    'said has no level "Yes"': endpoint(step("indicator", match={"said": "Yes"}), MEAN),
    'value has no level "ye"': endpoint(
        step("indicator", match={"value": "ye"}), MEAN, value="said"
    ),
    "incomplete pair": endpoint(contrast("side", "u")),
    "has 2 values, which differ in arm": endpoint(),
    "which dropped it": endpoint(MEAN, step("multiply", column="arm")),
    "is missing at": endpoint(step("multiply", column="rare"), MEAN),
    "holds text": endpoint(MEAN, value="said"),
    "only keys and labels": endpoint(step("mean", "said")),
    "0 or 1": endpoint(MEAN, statistic={"method": "share"}),
    "neither high nor low": endpoint(MEAN, statistic=groups("auc", "kind", "a", "b")),
    "not a finite number": endpoint(step("arithmetic", op="divide", right="arm"), MEAN),
    "alternative": endpoint(MEAN, test={"method": "sign_flip"}),
    "p >= 0.0625": TESTED | {"steps": [FIVE, MEAN], "test": GREATER | TWO_SIDED},
    "p >= 0.1;": endpoint(MEAN, test=SHUFFLE | TWO_SIDED, **SIDES),
    "gives p >= 0.1": endpoint(MEAN, test=STRUCTURED | TWO_SIDED, **SIDES),
    "p >= 0.125": endpoint(MEAN, test=SHUFFLE | {"within": ["kind"]}, **SIDES),
    "p >= 0.1667": endpoint(
        MEAN,
        statistic={"method": "spearman", "column": "u"},
        test={"method": "circular_shift"} | TWO_SIDED,
        pass_if={"p": {"le": 0.1}},
    ),
    "too few to bound": endpoint(
        step("mean", "kind"),
        unit="kind",
        interval={"method": "studentized"},
        pass_if={"lower": {"gt": 0}},
    ),
    "between 0 and 0.5407": endpoint(
        MEAN,
        step("threshold", gt=0),
        statistic={"method": "share"},
        interval={},
        pass_if={"lower": {"gt": 0.6}},
    ),
    "nothing in this endpoint depends": endpoint(MEAN, test=STRUCTURED),
    "after adjustment": {
        "items": [TESTED | {"id": name} for name in "abcd"],
        "families": [{"id": "f", "method": "holm", "endpoints": list("abcd")}],
    },
    "no earlier rule": {"items": [TESTED], "rules": [{"id": "r", "all": ["e", "f"]}]},
    "more than one endpoint": {"items": [TESTED, TESTED]},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_broken_design_is_refused_before_the_freeze(workspace, message):
    given = REFUSED[message]
    study = table_study(workspace, DESIGN, given if "items" in given else [given])
    assert message in refusal(workspace, study)
    assert lawful(workspace, "freeze", study).exit_code == 2
    assert not list(workspace.root.rglob("*.lock.json"))


def test_check_shows_columns_the_smallest_p_and_the_power(workspace, full_power):
    study = table_study(workspace, DESIGN, [TESTED])
    report = workspace.check(study)["endpoints"]["e"]
    assert report["steps"] == {"steps[0] mean": ["u", "u.kind", "u.rare", "u.side", "value"]}
    assert (report["units"], report["smallest_p"]) == (6, 1 / 64)
    assert report["power"]["effect"] == pytest.approx(1.25, abs=0.1)  # A t test needs 1.19.
    shown = lawful(workspace, "check", study).output
    assert all(text in shown for text in ("u.kind", "0.0156", "80% power"))


def assert_waivable(workspace, check, write):
    assert f"[{check}]" in refusal(workspace, write())
    waiver = {"check": check, "subject": "e", "reason": "It is understood."}
    assert f"[{check}]" in refusal(workspace, write(waivers=[waiver | {"subject": "other"}]))
    assert lawful(workspace, "check", write(waivers=[waiver])).exit_code == 0


@pytest.mark.parametrize("repeat", ["layer", "dose", "fit", "order"])
def test_repeats_are_not_units(workspace, repeat):
    design, wrong = table(u=6, **{repeat: 2}), endpoint(unit=["u", repeat], test=GREATER)
    assert_waivable(
        workspace, "repeats_as_units", lambda **w: table_study(workspace, design, [wrong], **w)
    )
    results = finish(workspace, "t", rows(design, y=np.arange(12.0)))
    assert results["waivers"][0]["reason"] == "It is understood."


def test_paraphrases_are_not_units(workspace):
    design = table(labels={"u": lambda u: {"family": u // 5}}, u=30)
    wrong = endpoint(test=GREATER)
    assert_waivable(
        workspace, "dependent_units", lambda **w: table_study(workspace, design, [wrong], **w)
    )
    for right in ({"cluster": "family"}, {"steps": [step("mean", "family")], "unit": "family"}):
        report = workspace.check(table_study(workspace, design, [wrong | right]))
        assert report["endpoints"]["e"]["units"] == 6


def steered(unit):
    steps = step("where", match={"control": "own"}), contrast("dose", unit, 10, -10)
    source = {"from": "steering", "value": "margin"}
    return endpoint(*steps, unit=unit, test=GREATER, pass_if=SIGNIFICANT, **source)


def test_a_direction_must_be_ranked_among_controls(workspace, model):

    def write(*more, **protocol):
        return steering_study(workspace, model, endpoints=[steered("object"), *more], **protocol)

    assert_waivable(workspace, "unranked_direction", write)
    assert lawful(workspace, "check", write(RANKED)).exit_code == 0
    few = step("where", match={"direction": {"not_in": ["random/0"]}})
    lax = RANKED | {"steps": [few, *RANKED["steps"]], "pass_if": {"p": {"le": 0.1}}}
    for weaker in (lax, RANKED | {"role": "secondary"}):
        assert "[unranked_direction]" in refusal(workspace, write(weaker))


def test_a_templates_prompts_are_not_units(workspace, model):
    study = steering_study(workspace, model, endpoints=[steered("prompt"), RANKED])
    assert "[dependent_units]" in refusal(workspace, study)


def physics(labels):
    """All pairs of cases, each with its law, its numerical direction x and its outcome y = s·x."""
    return table(
        {"v": "number"}, dict.fromkeys("ab", labels.__getitem__), a=len(labels), b=len(labels)
    )


def assert_aliased_only_within_laws(workspace, design):
    within = step("where", match={"a.law": {"same_as": "b.law"}})
    across = step("where", match={"a.law": {"differs_from": "b.law"}})
    same = step("indicator", match={"a.y": {"same_as": "b.y"}}, **{"as": "same"})
    weigh, mean = step("arithmetic", op="multiply", right="same"), step("mean", "a.law")
    product = [step("multiply", column=column) for column in ("a.y", "b.y")]

    def write(*steps, **protocol):
        tested = endpoint(*steps, mean, value="v", unit="a.law", nuisance=["a.x"])
        return table_study(workspace, design, [tested], **protocol)

    assert_waivable(workspace, "aliased_label", lambda **w: write(within, same, weigh, **w))
    for steps in ((same, weigh, within), (within, *product), (*product, within)):
        assert "[aliased_label]" in refusal(workspace, write(*steps))
    for steps in ((across, same, weigh), (same, weigh), (across, *product)):
        assert lawful(workspace, "check", write(*steps)).exit_code == 0


LAWS = [{"law": law, "x": x, "y": s * x} for law, s in enumerate((1, 1, -1, -1)) for x in (1, -1)]


def test_within_a_law_physics_cannot_be_told_from_comparing_numbers(workspace):
    assert_aliased_only_within_laws(workspace, physics(LAWS))


def test_the_published_triplets_are_aliased_within_their_families(workspace, outside_data):
    prompts = json.loads((outside_data / "prompts/triplets-72.json").read_text())["prompts"]
    labels = [
        {
            "law": prompt["family_id"],
            "x": prompt["numeric_direction"],
            "y": 1 if prompt["expected_outcome"] == prompt["outcome_positive"] else -1,
        }
        for prompt in prompts
    ]
    assert len(labels) == 72
    assert_aliased_only_within_laws(workspace, physics(labels))


@pytest.mark.parametrize(("laws", "code"), [([0, 1], 2), ([2, 3], 2), ([1, 2], 0)])
def test_a_contrast_needs_laws_of_both_signs(workspace, laws, code):
    design = table({"v": "number"}, {"u": LAWS.__getitem__}, u=8)
    steps = step("where", match={"law": {"in": laws}}), contrast("y", "law", 1, -1)
    tested = endpoint(*steps, value="v", unit="law", nuisance=["x"])
    result = lawful(workspace, "check", table_study(workspace, design, [tested]))
    assert (result.exit_code, "aliased_label" in result.output) == (code, bool(code))


NAME = st.sampled_from(["u", "arm", "side", "kind", "rare", "y", "said", "value", "new"])
LEVEL = st.sampled_from([0, 1, 0.5, "a", "yes", True])
BY = st.sampled_from([["u"], ["u"], ["u", "arm"], ["kind"], ["arm"], []])
MATCH = st.dictionaries(
    NAME,
    LEVEL | st.none() | st.just({"gt": 0}) | NAME.map(lambda name: {"same_as": name}),
    min_size=1,
    max_size=1,
)


def steps_of(names, **fields):
    return st.fixed_dictionaries({"step": st.sampled_from(names.split())} | fields)


STEP = st.one_of(
    steps_of("mean median sum min sd count", by=BY),
    steps_of("where indicator calibrate", match=MATCH),
    steps_of("threshold", gt=st.just(0)),
    steps_of("contrast", column=NAME, high=LEVEL, low=st.just(0), by=BY),
    steps_of("slope differences", column=NAME, by=BY),
    steps_of("multiply", column=NAME),
    steps_of("arithmetic", op=st.sampled_from(["divide", "add"]), right=NAME, **{"as": NAME}),
    steps_of("pair", columns=st.lists(NAME, min_size=2, max_size=2), **{"as": NAME}),
    steps_of("join", value=NAME, on=BY, **{"from": st.just("d"), "as": NAME}),
)
INFERENCE = st.sampled_from(
    [
        {"test": GREATER, "interval": {"resamples": 100}},
        {"test": STRUCTURED, "statistic": groups("auc", "side"), "leave_out": "kind"},
        {"test": STRUCTURED | {"relabel": "arm", "entity": "arm"}},
        {"statistic": {"method": "median"}, "cluster": "kind", "interval": {"stages": 2}},
        {"statistic": {"method": "accuracy", "column": "side"}, "test": SHUFFLE},
        {"over": "arm", "test": GREATER | {"maximum": True}, "nuisance": ["side"]},
    ]
)


@settings(max_examples=80)
@given(st.lists(STEP, max_size=3), INFERENCE, st.sampled_from([0.0, 1.0, 1e308]))
def test_any_steps_are_refused_cleanly_or_reach_a_verdict(tmp_path_factory, steps, fields, size):
    workspace = Workspace.init(tmp_path_factory.mktemp("w") / "w")
    study = table_study(workspace, DESIGN, [endpoint(*steps, MEAN, **fields)])
    with contextlib.suppress(InvalidInput):
        workspace.check(study)
        data = rows(DESIGN, y=np.linspace(-1, 1, 12) * size, said=["yes"] * 12)
        try:
            verdict = finish(workspace, study, data)["verdict"]
        except InvalidInput as error:
            pytest.fail(f"check accepted it, but then: {error}")
        assert verdict in ("descriptive", "void")
