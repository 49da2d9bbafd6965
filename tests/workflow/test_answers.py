"""Answers of every shape, from a table to rows, against the network's own log probabilities."""

import json
import shutil

import numpy as np
import oracle
import pytest
import tiny
from studies import SCORE, STEER, edit_json, lawful, steering_study, write_study

from lawful_prereg.errors import InvalidInput
from lawful_prereg.plan.wording import is_glued, is_written_list

TOKENIZER, NETWORK = tiny.tokenizer(), tiny.network("llama")
OWN = {"id": "scores", "kind": "score"}


def ids(text):
    return TOKENIZER(text, add_special_tokens=False)["input_ids"]


def logp(prompt, answer):
    tokens = ids(answer) if isinstance(answer, str) else answer
    return oracle.answer_logp(NETWORK, [TOKENIZER.bos_token_id, *ids(prompt)], tokens)


def imported(workspace, model, table, measurements=(OWN,), **options):
    """A draft whose prompts come from the text of a CSV file."""
    steering_study(workspace, model, measurements=measurements, role="exploratory")
    (file := workspace.root.parent / "in.csv").write_text(table)
    workspace.import_prompts(file, name="s", force=True, **options)


def rows(workspace, measurement="scores"):
    workspace.freeze("s")
    workspace.run("s")
    workspace.replay("s", seed=0, rows=2)
    return workspace.rows("s", measurement).sort("prompt")


@pytest.mark.parametrize(
    "joined",
    [
        "of|Rome",
        "is|4",
        "Answer:|B",
        "Answer:|4",
        "Why?|Because",
        "in 1945|Rome",
        'no."|She',
        "है|वह",
    ],
)
def test_an_answer_that_runs_into_its_prompt_is_glued(joined):
    assert is_glued(*joined.split("|"))


@pytest.mark.parametrize(
    "joined",
    [
        "17|45",
        "(|A",
        "3.|14",
        "2+2=|4",
        "of| Rome",
        "a\n|B",
        '{"a":"|b',
        "it|'s",
        "首都是|北京",
        "|A",
    ],
)
def test_a_join_that_needs_no_space_is_not_glued(joined):
    assert not is_glued(*joined.split("|"))


def test_lists_written_as_text_are_told_from_prose():
    lists = [
        "[464, 3290]",
        " [7]",
        "['a' 'b']",
        '["a"]',
        "tensor([1, 2])",
        "464 3290",
        "[[1], [2]]",
    ]
    texts = ["[MASK] is 'hot'", "1 2 3", "1945", "[see above]", "Sort [3, 1]", "1,000"]
    assert [text for text in lists + texts if is_written_list(text)] == lists


@pytest.mark.parametrize(
    ("row", "check"),
    [
        ("the cup felt,1st,2nd", "answer_spacing"),
        ("the cup felt , hot, cold", "answer_spacing"),
        ("the cup felt, hot; a fire, cold", "list_as_text"),
        ('"[12, 300]", hot, cold', "list_as_text"),
        (f"the coin and the cup, {ids(' coin')[0]}, {ids(' cup')[0]}", "list_as_text"),
    ],
)
def test_doubtful_text_needs_a_waiver(workspace, model, row, check):
    imported(workspace, model, f"t,p,n\n{row}", text="t", positive="p", negative="n")
    done = lawful(workspace, "check", "s")
    assert (done.exit_code, f"[{check}]" in done.stderr) == (2, True)
    waivers = [{"check": check, "reason": "It is meant."}]
    edit_json(workspace.root / "protocols/s.json", lambda p: p.update(waivers=waivers))
    assert [finding["check"] for finding in workspace.check("s")["findings"]] == [check]


def test_a_set_is_scored_as_the_chance_of_any_of_its_answers(workspace, model):
    """ "hot fire" is one way to say "hot", and adds nothing to it."""
    table = "t,p,n\nthe cup felt,hot; a flame; hot fire; hot,cold"
    options = {"answer_prefix": " ", "answer_separator": ";"}
    imported(workspace, model, table, text="t", positive="p", negative="n", **options)
    hot, flame, cold = (logp("the cup felt", answer) for answer in (" hot", " a flame", " cold"))
    assert rows(workspace)["margin"][0] == pytest.approx(np.logaddexp(hot, flame) - cold, abs=1e-4)


def test_whole_sentences_are_scored_with_no_prompt(workspace, model):
    pairs = [("the cup felt hot.", "the cup felt ice."), ("a coin; a gear.", "a gear; a coin.")]
    table = "good,bad\n" + "\n".join(map(",".join, pairs))
    imported(workspace, model, table, positive="good", negative="bad")
    expected = [[logp("", sentence) for sentence in pair] for pair in pairs]
    found = rows(workspace)["logp_positive", "logp_negative"].to_numpy()
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert workspace.audit("s")["exit_code"] == 0


def test_other_sentences_are_fresh_prompts(workspace, model, tmp_path):
    for name, row in (("a", "the cup felt hot,the cup felt ice"), ("b", "snow here,a gear sheet")):
        steering_study(workspace, model, name, measurements=[OWN])
        (tmp_path / "in.csv").write_text(f"good,bad\n{row}")
        options = {"positive": "good", "negative": "bad", "force": True}
        workspace.import_prompts(tmp_path / "in.csv", name=name, **options)
        workspace.freeze(name)
        workspace.run(name)
    assert workspace.audit("b")["exit_code"] == 0


def test_an_answer_given_as_ids_is_scored_as_those_tokens(workspace, model):
    """The positive answer spells " hot" letter by letter, as no text could."""
    letters, (cold,) = [token for letter in " hot" for token in ids(letter)], ids(" cold")
    table = f't,p,n\nthe cup felt,"{letters}",{cold}'
    imported(workspace, model, table, text="t", positive="p", negative="n", answers_are="ids")
    expected = logp("the cup felt", letters) - logp("the cup felt", " cold")
    assert rows(workspace)["margin"][0] == pytest.approx(expected, abs=1e-4)


def test_token_ids_must_mean_the_same_for_every_model(workspace, model, tmp_path):
    def swap(tokenizer):
        known = tokenizer["model"]["vocab"]
        known["Ġhot"], known["Ġice"] = known["Ġice"], known["Ġhot"]

    edit_json(shutil.copytree(model, tmp_path / "other") / "tokenizer.json", swap)
    score = SCORE | {"answers": {"positive": {"ids": ids(" hot")}}}
    models = {"a": {"id": str(model)}, "b": {"id": str(tmp_path / "other")}}
    write_study(workspace, "s", [score], {"prompts": [{"id": "p", "text": "a"}]}, models=models)
    with pytest.raises(InvalidInput, match='is " ice" on b and " hot" on another model'):
        workspace.check("s")


def test_one_answer_alone_is_scored_on_clean_and_corrupted_prompts(workspace, model):
    """Patched after the last block, a prompt has its partner's log probability."""
    donors = [{"id": "other", "same": ["pair"], "opposite": ["side"]}]
    measurements = [
        OWN,
        STEER | {"answers": None, "directions": ["heat"]},
        {"id": "patches", "kind": "patch", "layers": "middle", "donors": donors},
        {"id": "read", "kind": "readout", "read": "answers", "layers": "middle"},
    ]
    table = "clean,other,answer\nthe cup felt,the tile felt,hot"
    options = {"text": "clean", "corrupted": "other", "positive": "answer", "answer_prefix": " "}
    imported(workspace, model, table, measurements, **options)
    last = {"middle": {"layers": [-1]}}
    edit_json(workspace.root / "manifests/s.layers.json", lambda m: m.update(sets=last))
    expected = [logp(prompt, " hot") for prompt in ("the cup felt", "the tile felt")]

    scores = rows(workspace)
    assert scores["prompt.side"].to_list() == ["clean", "corrupted"]
    np.testing.assert_allclose(scores["logp_positive"], expected, atol=1e-4)
    np.testing.assert_allclose(scores["answer_mass"], np.exp(expected), rtol=1e-4)
    assert scores["top_is_answer"].to_list() == [t == ids(" hot")[0] for t in scores["top_token"]]
    patches = workspace.rows("s", "patches").sort("prompt")
    np.testing.assert_allclose(patches["logp_positive"], expected[::-1], atol=1e-4)
    np.testing.assert_allclose(patches["clean_logp_positive"], expected, atol=1e-4)
    for measurement in measurements:
        columns = json.dumps(workspace.rows("s", measurement["id"]).columns)
        assert "positive" in columns and "negative" not in columns and "margin" not in columns
    workspace.analyze("s")
    workspace.report("s")


@pytest.mark.parametrize(
    ("item", "said"),
    [
        ({"answers": {"positive": " hot"}}, "on every prompt or on none"),
        ({"answers": {"positive": {"ids": [9999]}, "negative": " a"}}, "which the model lacks"),
        ({"text": ""}, "text is empty"),
    ],
)
def test_answers_that_cannot_be_scored_are_refused(workspace, model, item, said):
    items = [{"id": "p", "text": "the cup"}, {"id": "q", "text": "the coin"} | item]
    steering_study(workspace, model, prompts=items, measurements=[SCORE])
    with pytest.raises(InvalidInput, match=said):
        workspace.check("s")
