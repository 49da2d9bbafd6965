"""Where features meet: several models, pinned code, donors, sealed directions and bundles."""

import gc
import shutil

import pytest
from studies import (
    PROMPTS,
    SCORE,
    STEER,
    edit_json,
    finish,
    read_json,
    steering_study,
    write_json,
    write_study,
)

from lawful_prereg.errors import InvalidInput

ONES = "def measure(call):\n    return {'y': [1.0] * len(call.rows)}\n"
SUM = """
def measure(call):
    total = call.read(call.arguments["of"])[call.arguments["column"]].sum()
    return {"y": [total] * len(call.rows)}
"""


def coded(workspace, name, source, file=None, **fields):
    (path := workspace.root / (file := file or f"code/{name}.py")).parent.mkdir(exist_ok=True)
    path.write_text(source)
    shape = {"columns": {"k": "integer", "y": "number"}, "keys": {"k": [1]}}
    return {"id": name, "kind": "python", "file": file} | shape | fields


def on_two(workspace, model, measurements):
    models = {"a": {"id": str(model), "overrides": {}}, "b": {"id": str(model)}}
    layers = {"sets": {"middle": {"layers": [2]}}}
    write_study(workspace, "s", measurements, {"prompts": PROMPTS, "layers": layers}, models=models)


def test_functions_in_two_folders_each_import_their_own_neighbour(workspace):
    source = "import constants\ndef measure(call):\n    return {'y': [constants.Y]}\n"
    measurements = [coded(workspace, name, source, f"{name}/main.py") for name in "ab"]
    for name, y in (("a", 1.0), ("b", 2.0)):
        (workspace.root / name / "constants.py").write_text(f"Y = {y}\n")
    finish(workspace, write_study(workspace, "s", measurements, {}))
    assert [workspace.rows("s", name)["y"].item() for name in "ab"] == [1.0, 2.0]


def test_a_function_that_exits_is_a_failure(workspace):
    source = "import sys\ndef measure(call):\n    sys.exit(0)\n"
    with pytest.raises(InvalidInput, match="line 3: SystemExit"):
        finish(workspace, write_study(workspace, "s", [coded(workspace, "m", source)], {}))


def test_a_token_in_pinned_code_stays_out_of_a_bundle(workspace, tmp_path):
    measurement = coded(workspace, "m", f"TOKEN = 'hf_{'x' * 34}'\n{ONES}")
    with pytest.raises(InvalidInput, match=r"code/m\.py: holds an access token"):
        workspace.check(write_study(workspace, "s", [measurement], {}))
    coded(workspace, "m", ONES)
    finish(workspace, "s")
    assert workspace.bundle("s", tmp_path / "s.zip")["files"]


def test_reads_cross_between_several_models_and_none(workspace, model):
    pooled = coded(workspace, "pooled", SUM, reads=["scores"])
    each = coded(workspace, "each", SUM, reads=["pooled"], prompts=True)
    pooled["arguments"] = {"of": "scores", "column": "margin"}
    each["arguments"] = {"of": "pooled", "column": "y"}
    on_two(workspace, model, [SCORE, pooled, each])
    finish(workspace, "s")
    total = workspace.rows("s", "scores")["margin"].sum()
    assert workspace.rows("s", "each")["y"].to_list() == pytest.approx([total] * 24)
    assert workspace.audit("s")["exit_code"] == 0
    edit_json(
        workspace.root / "protocols/s.json", lambda p: p["models"]["b"].update(dtype="float16")
    )
    assert set(workspace.amend("s", "Halve b.")["to_run"]) >= {"pooled", "each--a"}


def test_several_models_refuse_a_rating(workspace, model):
    sets = {"from": "texts", "value": "text"}
    rating = {"id": "r", "kind": "rating", "sets": sets, "by": ["prompt"], "truth": "object"}
    on_two(workspace, model, [{"id": "texts", "kind": "generate", "max_tokens": 2}, rating])
    with pytest.raises(InvalidInput, match="sets come from one model"):
        workspace.check("s")


def test_an_override_of_what_uses_no_model_is_refused(workspace, model):
    measurements = [SCORE, coded(workspace, "m", ONES)]
    on_two(workspace, model, measurements)
    edit_json(
        workspace.root / "protocols/s.json",
        lambda p: p["models"]["a"]["overrides"].update(measurements={"m": {"arguments": {"x": 1}}}),
    )
    with pytest.raises(InvalidInput, match="remove its overrides"):
        workspace.check("s")


def test_a_function_on_prompts_keeps_its_declared_family(workspace, model):
    measurement = coded(workspace, "m", ONES, prompts=True, family="object")
    workspace.freeze(steering_study(workspace, model, measurements=[measurement]))
    lock = read_json(workspace.root / "protocols/s.frozen/0001.lock.json")
    assert lock["tables"]["m"]["design"]["family"] == "prompt.object"


@pytest.mark.parametrize("key", ["prompt", "donor"])
def test_a_key_cannot_pass_for_the_prompts(workspace, model, key):
    shape = {"columns": {key: "string", "y": "number"}, "keys": {key: ["x"]}}
    measurement = coded(workspace, "m", ONES, prompts=True, **shape)
    with pytest.raises(InvalidInput, match="rename"):
        workspace.check(steering_study(workspace, model, measurements=[measurement]))


@pytest.mark.parametrize(("levels", "problem"), [([1, "x"], "mixes types"), ([1, 1], "one level")])
def test_next_needs_levels_that_can_be_sorted_into_a_cycle(workspace, model, levels, problem):
    items = [
        {"id": text, "text": text, "labels": {"n": level}}
        for text, level in zip(["the cup", "the coin"], levels, strict=True)
    ]
    patch = SCORE | {"kind": "patch", "layers": "middle", "donors": [{"id": "d", "next": "n"}]}
    with pytest.raises(InvalidInput, match=problem):
        workspace.check(steering_study(workspace, model, measurements=[patch], prompts=items))


def test_synonyms_of_several_manifests_add_up(workspace, model):
    prompts = PROMPTS | {"tracked": ["fire"], "synonyms": {"fire": ["flame"]}}
    steering_study(workspace, model, measurements=[SCORE], prompts=prompts)
    more = {"items": [{"id": "x", "text": "a sheet"}], "synonyms": {"fire": ["blaze"]}}
    write_json(workspace.root / "manifests/more.json", {"kind": "prompts", "format": 1} | more)
    edit_json(
        workspace.root / "protocols/s.json",
        lambda p: p["manifests"]["prompts"].append("manifests/more.json"),
    )
    workspace.freeze("s")
    lock = read_json(workspace.root / "protocols/s.frozen/0001.lock.json")
    assert lock["synonyms"] == {"fire": ["flame", "blaze"]}


def test_a_sealed_direction_of_the_stream_cannot_edit_a_head(workspace, model):
    steer = STEER | {"directions": ["heat"]}
    finish(workspace, steering_study(workspace, model, "first", measurements=[steer]))
    sealed = {"study": "first", "measurement": "steering", "direction": "heat"}
    steering_study(
        workspace,
        model,
        measurements=[steer | {"site": "head", "head": 0}],
        directions=[{"id": "heat", "method": "sealed"} | sealed],
    )
    with pytest.raises(InvalidInput, match="do not fit head"):
        workspace.check("s")


def test_an_amendment_keeps_the_commit_of_a_corpus(workspace, model, tmp_path, monkeypatch):
    branch = {"main": "old"}
    for commit, text in (("old", "the cup here felt hot"), ("new", "the coin here felt cold")):
        (tmp_path / f"{commit}.txt").write_text(text)

    def hub_file(repository, name, revision, kind):
        commit = branch.get(revision, revision)
        return tmp_path / f"{commit}.txt", commit

    monkeypatch.setattr("lawful_prereg.plan.corpus.hub_file", hub_file)
    corpus = {"dataset": "some/texts", "path": "all.txt", "revision": "main"}
    fit = {"id": "j", "kind": "fit_lens", "layers": "low", "corpus": corpus, "records": 1}
    layers = {"low": {"layers": [0]}}
    finish(
        workspace, steering_study(workspace, model, measurements=[fit | {"skip": 0}], layers=layers)
    )
    branch["main"] = "new"
    edit_json(workspace.root / "protocols/s.json", lambda p: p["measurements"].append(SCORE))
    assert workspace.amend("s", "Score too.")["to_run"] == ["scores"]


def test_a_function_can_read_its_own_source_as_nnsight_does(workspace):
    body = "def measure(call):\n    return {'y': [float(len(inspect.getsource(measure)))]}\n"
    measurements = [coded(workspace, "own", "import inspect\n" + body)]
    finish(workspace, write_study(workspace, "s", measurements, {}))
    assert workspace.rows("s", "own")["y"].item() == len(body)


def test_an_amendment_tells_two_models_of_one_name_apart(workspace, model, tmp_path):
    folders = {name: shutil.copytree(model, tmp_path / name / "checkpoint") for name in "ab"}
    models = {name: {"id": str(folder)} for name, folder in folders.items()}
    write_study(workspace, "s", [SCORE], {"prompts": PROMPTS}, models=models)
    workspace.freeze("s")
    config = folders["a"] / "config.json"
    write_json(config, read_json(config) | {"rms_norm_eps": 0.001})
    workspace.amend("s", reason="another epsilon")
    ledger = workspace.root / "protocols/s.frozen/ledger.jsonl"
    assert " as a: " in ledger.read_text()
    assert " as b: " not in ledger.read_text()


def test_a_verb_leaves_the_garbage_collector_as_it_found_it(workspace):
    before = gc.get_threshold()
    workspace.status()
    with pytest.raises(InvalidInput):
        workspace.check("absent")
    assert gc.get_threshold() == before
