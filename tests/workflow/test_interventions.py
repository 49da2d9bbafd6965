"""Patching, ablation and generation as studies, against hand-written hooks."""

import numpy as np
import oracle
import pytest
import tiny
import torch
from safetensors.torch import load_file
from studies import STEER, finish, lawful, steering_study

from lawful_prereg.measure import planning

PROMPTS = {
    "template": "the {object} felt {feel} here",
    "factors": {"object": ["coin", "cup", "tile"], "feel": ["fire", "ice"]},
}
RULES = [
    {"id": "opposite", "same": ["object"], "opposite": ["feel"]},
    {"id": "next", "same": ["feel"], "next": "object"},
    {"id": "matched", "same": ["feel"], "next": "object", "norm_of": "opposite"},
    {"id": "others", "opposite": ["object"], "take": "all"},
]
PATCH = {
    "id": "p",
    "kind": "patch",
    "layers": "middle",
    "donors": RULES,
    "answers": STEER["answers"],
}
TOKENIZER = tiny.tokenizer()


def ids_of(thing, feel):
    return TOKENIZER(f"the {thing} felt {feel} here").input_ids


def states(network, ids, layer):
    seen = []
    keep = (layer, range(len(ids)), lambda state: seen.append(state.clone()) or state)
    oracle.log_probabilities(network, ids, [keep])
    return torch.stack(seen)


def margin(network, ids, edits, positive=(" hot",)):
    logp = oracle.log_probabilities(network, ids, edits)[-1]
    tokens = [TOKENIZER(text).input_ids[1] for text in (*positive, " cold")]
    return (logp[tokens[:-1]].logsumexp(0) - logp[tokens[-1]]).item()


def test_patched_margins_match_hooks_written_by_hand(workspace, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "CHUNK_TOKENS", 8)
    patch = PATCH | {"position": ["last", 2, "all"]}
    steering_study(
        workspace, tiny.save("gemma4", tmp_path / "m"), measurements=[patch], prompts=PROMPTS
    )
    assert workspace.check("s")["measurements"]["p"]["chunks"] > 1
    finish(workspace, "s")
    rows, network = workspace.rows("s", "p"), tiny.network("gemma4")
    assert len(rows) == 6 * (1 + 1 + 1 + 4) * 3
    cycle = rows.filter(rule="next").select("prompt.object", "donor.object").unique().rows()
    assert sorted(cycle) == [("coin", "cup"), ("cup", "tile"), ("tile", "coin")]
    for row in rows.gather_every(4).iter_rows(named=True):
        own, donor = (
            ids_of(row[f"{who}.object"], row[f"{who}.feel"]) for who in ("prompt", "donor")
        )
        mine, given = states(network, own, 2), states(network, donor, 2)
        if row["rule"] == "matched":
            opposite = ids_of(
                row["prompt.object"], "ice" if row["prompt.feel"] == "fire" else "fire"
            )
            size = (states(network, opposite, 2) - mine).norm(dim=1, keepdim=True)
            given = mine + size * torch.nn.functional.normalize(given - mine, dim=1)
        places = {"last": [-1], "2": [2], "all": range(len(own))}[row["position"]]
        edits = [(2, [at], lambda _, state=given[at]: state) for at in places]
        assert row["margin"] == pytest.approx(margin(network, own, edits), abs=1e-4)
        assert row["clean_margin"] == pytest.approx(margin(network, own, []), abs=1e-4)
    assert workspace.audit("s")["exit_code"] == 0


@pytest.mark.parametrize(
    ("message", "fields"),
    [
        ('or "take": "all"', {"donors": [{"id": "r", "same": ["feel"]}]}),
        ("no prompt can be a donor", {"donors": [{"id": "r", "same": ["feel", "object"]}]}),
        ('did you mean "feel"', {"donors": [{"id": "r", "same": ["fel"]}]}),
        ("norm_of needs", {"donors": [RULES[2]]}),
        ("the query heads are 0 to 3", {"sites": ["head"], "heads": [4]}),
        ("a mean cannot be patched", {"position": "mean"}),
    ],
)
def test_a_patch_that_cannot_be_planned_is_refused_with_its_cause(
    workspace, model, message, fields
):
    steering_study(workspace, model, measurements=[PATCH | fields], prompts=PROMPTS)
    assert message in lawful(workspace, "check", "s").stderr


def test_a_direction_from_one_layer_is_ablated_at_all_as_by_hand(workspace, model):
    mean = {"id": "d", "method": "difference_of_means", "cohort": "fit", "layer": "one"}
    mean |= {"high": {"feel": "fire"}, "low": {"feel": "ice"}, "position": -2, "normalize": False}
    random = {"id": "r", "method": "random", "norm_of": "d"}
    edit = {"layers": "all", "together": True, "position": "all", "directions": ["d", "r"]}
    edit |= {"edit": "ablate", "doses": [0, 1]}
    answers = {"positive": [" hot", " fire"], "negative": " cold"}
    steering_study(
        workspace,
        model,
        measurements=[
            {"id": "a", "kind": "steer", "cohort": "test", "answers": answers} | edit,
            {"id": "g", "kind": "generate", "cohort": "test", "max_tokens": 6, "steer": edit},
        ],
        prompts=PROMPTS,
        layers={"one": {"layers": [1]}, "all": {"window": [0, 100]}},
        directions=[mean, random],
        cohorts={
            "fit": {"where": {"object": {"in": ["coin", "cup"]}}, "use": "fit"},
            "test": {"where": {"object": "tile"}, "use": "test"},
        },
    )
    finish(workspace, "s")
    network = tiny.network("llama")
    fire, ice = (
        sum(states(network, ids_of(t, f), 1)[-2] for t in ("coin", "cup")) / 2
        for f in ("fire", "ice")
    )
    stored = load_file(workspace.root / "records/s/a/0001/fitted.safetensors")
    torch.testing.assert_close(stored["d@3"], fire - ice, atol=1e-4, rtol=0)
    np.testing.assert_allclose(stored["r/0@2"].norm(), (fire - ice).norm(), rtol=1e-4)

    unit, ids = (fire - ice) / (fire - ice).norm(), ids_of("tile", "ice")

    def ablated(length):
        return [(n, range(length), lambda s: s - (s @ unit) * unit) for n in range(4)]

    chosen = {"prompt.feel": "ice", "direction": "d", "dose": 1}
    wanted = margin(network, ids, ablated(len(ids)), answers["positive"])
    assert workspace.rows("s", "a").filter(**chosen)["margin"].item() == pytest.approx(
        wanted, abs=1e-4
    )
    for _ in range(6):
        ids.append(oracle.log_probabilities(network, ids, ablated(len(ids)))[-1].argmax().item())
    assert workspace.rows("s", "g").filter(**chosen)["tokens"].item() == " ".join(
        map(str, ids[-6:])
    )
    assert len(workspace.replay("s", rows=3)["replayed"]) == 2
