"""Fitting, storing, sharing and reading through lenses."""

import json
import shutil

import numpy as np
import oracle
import polars as pl
import pytest
import tiny
import torch
from safetensors.torch import load_file
from studies import DIRECTIONS, STEER, edit_json, finish, lawful, read_json, steering_study

from lawful_prereg import InvalidInput, Leakage, Workspace
from lawful_prereg.engine.vocabulary import ranks_of, top_tokens

CORPUS = [" ".join(np.roll(tiny.WORDS.split(), n)[:8]) for n in range(6)]
FIT = {
    "id": "j",
    "kind": "fit_lens",
    "layers": "middle",
    "corpus": {"path": "corpus.jsonl"},
    "records": 3,
    "seeds": [0, 1],
    "max_tokens": 7,
    "skip": 2,
}
ITEMS = [
    {"id": "a", "text": "a cup felt", "tracked": ["fire", "snow", "conflagration"]},
    {"id": "b", "text": "the coin here", "tracked": ["ice"]},
]
READ = {"kind": "readout", "layers": "middle", "lenses": ["direct", "j"]}
ANSWERS = {"positive": " a gear", "negative": " the bowl"}
MEASUREMENTS = [
    FIT | {"shard": 2, "withhold": True},
    FIT | {"id": "whole", "shard": 3},
    READ | {"id": "terms", "read": "terms"},
    READ | {"id": "top", "read": "top", "position": "all", "top": 10, "word_like": True},
    READ | {"id": "margins", "read": "answers", "answers": ANSWERS},
    READ | {"id": "last", "read": "top", "layers": "last", "lenses": ["direct"]},
    READ
    | {"id": "states", "kind": "capture", "lenses": ["raw", "j"], "position": ["last", "mean"]},
    STEER | {"directions": ["heat"]},
]
LAYERS = {"middle": {"layers": [1, 3]}, "last": {"layers": [-1]}}


def draft(workspace, model, name, measurements, **fields):
    lines = "".join(json.dumps({"text": text}) + "\n" for text in CORPUS)
    (workspace.root / "corpus.jsonl").write_text(lines)
    fields = {"prompts": ITEMS, "layers": LAYERS, "role": "exploratory"} | fields
    directions = [DIRECTIONS[0] | {"lens": "j"}]
    return steering_study(
        workspace, model, name, measurements=measurements, directions=directions, **fields
    )


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    workspace = Workspace.init(tmp_path_factory.mktemp("lenses") / "w")
    tiny.save("gemma4", workspace.root / "model")
    finish(workspace, draft(workspace, "model", "s", MEASUREMENTS))
    return workspace


@pytest.fixture
def copied(fitted, tmp_path):
    return Workspace(shutil.copytree(fitted.root, tmp_path / "copy"))


@pytest.fixture(scope="module")
def by_hand(fitted):
    """Logits for a row, by putting its transported state in the place of the last layer's."""
    network, tokenizer = tiny.network("gemma4"), tiny.tokenizer()

    def state(row):
        ids, seen = (
            tokenizer(next(i["text"] for i in ITEMS if i["id"] == row["prompt"])).input_ids,
            [],
        )
        places = {"last": [-1], "mean": range(1, len(ids))}.get(row["position"], [row["position"]])
        oracle.log_probabilities(
            network, ids, [(row["layer"], places, lambda s: seen.append(s.clone()) or s)]
        )
        found = torch.stack(seen).mean(dim=0)
        if row["lens.fit"] is not None:
            found = lens(fitted, "j", row["lens.fit"])[f"layer.{row['layer']}"] @ found
        return ids, found

    def logits(row):
        ids, found = state(row)
        with (
            network.model.layers[-1].register_forward_hook(lambda *_: found[None, None]),
            torch.no_grad(),
        ):
            return ids, network(input_ids=torch.tensor([[1]])).logits[0, 0]

    return network, tokenizer, state, logits


def lens(workspace, name, fit):
    return load_file(workspace.root / f"records/s/{name}/0001/lens-{fit}.safetensors")


def test_a_fit_is_the_mean_of_brute_force_jacobians_however_it_is_sharded(fitted, by_hand):
    network, tokenizer, *_ = by_hand
    records = fitted.rows("s", "j").filter(fit=1)["record"]
    assert set(records) != set(fitted.rows("s", "j").filter(fit=0)["record"])

    def target(ids, nudge):
        reached, layers = [], network.model.layers
        with (
            layers[1].register_forward_hook(lambda _m, _i, states: states + nudge),
            layers[4].register_forward_hook(lambda _m, _i, states: reached.append(states)),
        ):
            network(input_ids=torch.tensor([ids]))
        return reached[0][0, 2:-1].sum(dim=0)

    total = 0
    for record in records:
        ids = tokenizer(CORPUS[record]).input_ids[:7]
        whole = torch.autograd.functional.jacobian(
            lambda n, i=ids: target(i, n), torch.zeros(7, 32)
        )
        total += whole[:, 2:-1].mean(dim=1)
    for name in ("j", "whole"):
        assert (lens(fitted, name, 1)["layer.1"] - total / 3).norm() < 1e-4 * (total / 3).norm()


def test_a_term_has_the_best_rank_of_its_spellings(fitted, by_hand):
    network, tokenizer, _, logits = by_hand
    rows = fitted.rows("s", "terms")
    assert len(rows) == 3 * 2 * 3
    for row in rows.iter_rows(named=True):
        ids, found = logits(row)
        spellings = tokenizer.convert_tokens_to_ids([row["term"], "Ġ" + row["term"]])
        assert row["rank"] == min(1 + (found > found[token]).sum() for token in spellings)
        assert row["logit"] == pytest.approx(found[row["token"]].item(), abs=1e-4)
        assert row["continuation_token"] == oracle.log_probabilities(network, ids)[-1].argmax()
    notes = " ".join(read_json(fitted.root / "analysis/s/results.json")["notes"])
    assert "conflagration" in notes
    assert "fitted on 3 records, below the 1,000" in notes


def test_top_words_match_a_sort_of_the_logits(fitted, by_hand):
    _, tokenizer, _, logits = by_hand
    texts = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    words = [token for token, text in enumerate(texts) if text.removeprefix(" ").isalnum()]
    for row in fitted.rows("s", "top").gather_every(7).iter_rows(named=True):
        ids, found = logits(row)
        token = sorted(words, key=lambda t, found=found: -found[t])[row["rank"] - 1]
        assert (row["token"], row["text"]) == (token, texts[token])
        assert row["vocabulary_rank"] == 1 + (found > found[token]).sum()
        assert row["position.token"] == texts[ids[row["position"]]]


def test_a_decoded_answer_adds_the_models_own_later_tokens(fitted, by_hand):
    network, tokenizer, _, logits = by_hand
    for row in fitted.rows("s", "margins").iter_rows(named=True):
        ids, found = logits(row)
        positive, negative = (
            found[first].item() + oracle.answer_logp(network, [*ids, first], [second])
            for first, second in tokenizer(
                list(ANSWERS.values()), add_special_tokens=False
            ).input_ids
        )
        assert row["margin"] == pytest.approx(positive - negative, abs=1e-4)


def test_the_direct_lens_at_the_last_layer_is_the_model(fitted, by_hand):
    """The norm and the soft cap are each applied once."""
    network, tokenizer, *_ = by_hand
    with torch.no_grad():
        top = (
            network(input_ids=torch.tensor([tokenizer("a cup felt").input_ids]))
            .logits[0, -1]
            .topk(5)
        )
    rows = fitted.rows("s", "last").filter(prompt="a")
    assert rows["token"].to_list() == top.indices.tolist()
    np.testing.assert_allclose(rows["logit"], top.values, atol=1e-5)


def test_equal_logits_have_equal_ranks():
    logits = torch.randn(6, 200, generator=torch.Generator().manual_seed(0)).round(decimals=1)
    for count in (3, 30):
        tokens = top_tokens(logits, count, None)
        assert tokens.tolist() == np.argsort(-logits.numpy(), kind="stable")[:, :count].tolist()
        values = logits.gather(1, tokens)
        assert torch.equal(
            ranks_of(logits, values), 1 + (logits[:, None] > values[..., None]).sum(-1)
        )


def test_captured_states_match_hooks_written_by_hand(fitted, by_hand):
    network, _, state, _ = by_hand
    for row in fitted.rows("s", "states").iter_rows(named=True):
        found = state(row)[1]
        found = found if row["lens"] == "raw" else network.model.norm(found).detach()
        np.testing.assert_allclose(row["state"], found, atol=1e-4)


def test_a_direction_through_a_lens_matches_autograd(fitted, by_hand):
    network, tokenizer, *_ = by_hand
    words, total = tokenizer.convert_tokens_to_ids(["Ġfire", "Ġflame", "Ġice", "Ġsnow"]), 0
    matrix = lens(fitted, "j", 1)["layer.3"]
    for text in DIRECTIONS[0]["fit_prompts"]:
        seen = []
        keep = (3, [-1], lambda s, seen=seen: seen.append(s.clone()) or s)
        oracle.log_probabilities(network, tokenizer(text).input_ids, [keep])
        moved = (matrix @ seen[0]).requires_grad_()
        logits = 3 * torch.tanh(network.lm_head(network.model.norm(moved)) / 3)[words]
        (gradient,) = torch.autograd.grad(logits[:2].logsumexp(0) - logits[2:].logsumexp(0), moved)
        total += torch.nn.functional.normalize(matrix.T @ gradient, dim=0)
    stored = load_file(fitted.root / "records/s/steering/0001/fitted.safetensors")
    torch.testing.assert_close(stored["heat/1@3"], total / total.norm(), atol=1e-4, rtol=0)
    assert set(fitted.rows("s", "steering")["direction.name"]) == {"heat"}


def test_every_table_replays(fitted):
    assert len(fitted.replay("s", seed=1, rows=4)["replayed"]) == len(MEASUREMENTS)


def test_a_withheld_lens_may_be_absent_but_not_altered(copied, tmp_path):
    copied.bundle("s", tmp_path / "s.zip")
    with Workspace.from_bundle(tmp_path / "s.zip") as (opened, study):
        assert not list(opened.root.glob("records/s/j/*/*.safetensors"))
        assert opened.audit(study)["exit_code"] == 0
        assert (
            "withheld"
            in opened.replay(study, rows=1, model=copied.root / "model")["unverified"][
                "records/s/terms/0001"
            ]
        )
    (copied.root / "records/s/j/0001/lens-0.safetensors").write_bytes(b"other")
    assert copied.audit("s")["exit_code"] == 3


def test_a_lens_serves_later_studies_and_no_other_model(copied):
    copied.export_lens("s", "j", copied.root / "hub")
    sources = {
        "sealed": {"study": "s", "measurement": "j"},
        "own": {"files": ["hub/seed0.safetensors", "hub/seed1.safetensors"]},
        "published": {"files": ["hub/seed0.pt", "hub/seed1.pt"]},
    }
    other, terms = tiny.save("gemma4", copied.root / "other", seed=1), [MEASUREMENTS[2]]
    for name, source in sources.items():
        finish(copied, draft(copied, "model", name, terms, lenses={"j": source}))
        found, wanted = (copied.rows(study, "terms")["logit"] for study in (name, "s"))
        np.testing.assert_allclose(found, wanted, atol=0.02 if name == "published" else 1e-6)
        assert copied.audit(name)["exit_code"] == 0
        with pytest.raises(InvalidInput, match="weights"):
            copied.check(draft(copied, other, "x", terms, lenses={"j": source}))

    def as_published(sidecar, **changes):
        sidecar["model"].pop("weights", None)
        sidecar["model"] |= {"vocab_size": tiny.VOCABULARY} | changes

    draft(copied, "model", "x", terms, lenses={"j": {"files": ["hub/seed0.pt"]}})
    edit_json(copied.root / "hub/seed0.pt.meta.json", as_published)
    assert copied.check("x")["measurements"]["terms"]["rows"] == 12
    edit_json(copied.root / "hub/seed0.pt.meta.json", lambda s: as_published(s, requested_id="a/b"))
    assert "another model" in lawful(copied, "check", "x").stderr
    torch.save({"J": Workspace}, copied.root / "hub/seed0.pt")
    edit_json(
        copied.root / "hub/seed0.pt.meta.json", lambda s: as_published(s, requested_id="model")
    )
    assert "plain tensors" in lawful(copied, "check", "x").stderr


def test_a_sidecar_may_count_the_vocabulary_without_its_padding(copied):
    copied.export_lens("s", "j", copied.root / "hub")
    draft(copied, "model", "x", [MEASUREMENTS[2]], lenses={"j": {"files": ["hub/seed0.pt"]}})
    tokens, sidecar = len(tiny.tokenizer()), copied.root / "hub/seed0.pt.meta.json"
    assert tokens < tiny.VOCABULARY - 1
    edit_json(sidecar, lambda content: content["model"].pop("weights"))
    for size, code in [(tokens, 0), (tiny.VOCABULARY, 0), (tokens + 1, 2)]:
        edit_json(sidecar, lambda content, size=size: content["model"].update(vocab_size=size))
        assert lawful(copied, "check", "x").exit_code == code


def test_a_lens_is_described_by_its_neuronpedia_config(copied):
    copied.export_lens("s", "j", folder := copied.root / "hub")
    (folder / "seed0.pt.meta.json").unlink()
    draft(copied, "model", "x", [MEASUREMENTS[2]], lenses={"j": {"files": ["hub/seed0.pt"]}})
    config = '# A comment\nnp_model_id: "m"\nhf_model_name: "{}"\nfit:\n  n_prompts: 1000\n'
    with pytest.raises(InvalidInput, match=r"meta\.json or hub/config\.yaml"):
        copied.check("x")
    (folder / "config.yaml").write_text(config.format("owner/other"))
    with pytest.raises(InvalidInput, match="another model"):
        copied.check("x")
    (folder / "config.yaml").write_text(config.format("owner/Model"))
    lens = torch.load(folder / "seed0.pt")
    torch.save(lens | {"provenance": {"capture_point": "mlp_out"}}, folder / "seed0.pt")
    with pytest.raises(InvalidInput, match="fitted at mlp_out"):
        copied.check("x")
    torch.save(lens | {"provenance": {"capture_point": "block_output"}}, folder / "seed0.pt")
    finish(copied, "x")
    found, wanted = (copied.rows(study, "terms").filter(lens="j/0")["logit"] for study in "xs")
    np.testing.assert_allclose(found, wanted, atol=0.02)
    assert (
        read_json(copied.root / "protocols/x.frozen/0001.lock.json")["lenses"]["j"]["records"] == 3
    )


def test_files_from_the_hub_are_pinned_to_their_commit(copied, tmp_path, monkeypatch):
    snapshot = tmp_path / "snapshots" / ("c" * 40)
    copied.export_lens("s", "j", snapshot / "lenses")
    pl.DataFrame({"text": CORPUS}).write_parquet(snapshot / "train.parquet")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _repo, name, **_: snapshot / name)
    fit = FIT | {"id": "k", "corpus": {"dataset": "a/corpus", "path": "train.parquet"}}
    lenses = {"j": {"hub": "a/lens", "files": ["lenses/seed0.pt"]}}
    copied.freeze(draft(copied, "model", "h", [fit, MEASUREMENTS[2]], lenses=lenses))
    lock = read_json(copied.root / "protocols/h.frozen/0001.lock.json")
    assert (
        lock["lenses"]["j"]["commit"] == lock["tables"]["k"]["job"]["corpus"]["commit"] == "c" * 40
    )
    shutil.copy(snapshot / "lenses/seed1.pt", snapshot / "lenses/seed0.pt")
    assert "not the lens that was frozen" in lawful(copied, "run", "h").stderr
    assert copied.status("h")["studies"][0]["state"] == "frozen"


def test_a_fit_resumes(workspace, fitted):
    def stop(_name, done, _total):
        if done:
            raise KeyboardInterrupt

    workspace.freeze(draft(workspace, fitted.root / "model", "s", MEASUREMENTS[:1]))
    with pytest.raises(KeyboardInterrupt):
        workspace.run("s", progress=stop)
    workspace.run("s")
    assert torch.equal(lens(workspace, "j", 0)["layer.1"], lens(fitted, "j", 0)["layer.1"])


def test_impossible_or_leaking_lens_studies_are_refused(workspace, fitted):
    model = fitted.root / "model"
    for message, measurements in {
        "only 6 records": [FIT | {"records": 7}],
        "not below the target": [FIT | {"target": 3}],
        "it lacks layer 5": [FIT, MEASUREMENTS[2] | {"layers": "last"}],
        'there is no lens "j"': [MEASUREMENTS[2], FIT],
        "answers of one length": [
            FIT,
            MEASUREMENTS[4] | {"answers": ANSWERS | {"negative": " ice"}},
        ],
    }.items():
        assert (
            message in lawful(workspace, "check", draft(workspace, model, "s", measurements)).stderr
        )
    leaking = [{"id": "a", "text": CORPUS[0], "tracked": ["gear"]}]
    draft(
        workspace,
        model,
        "s",
        [FIT | {"records": 6}, MEASUREMENTS[2]],
        prompts=leaking,
        role="confirmatory",
    )
    with pytest.raises(Leakage, match="the corpus of the lens j"):
        workspace.check("s")
