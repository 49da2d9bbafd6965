"""The user's own function behind the gate, and several models in one study."""

import shutil

import numpy as np
import pytest
import tiny
from studies import RANKED, SCORE, STEER, edit_json, finish, lawful, steering_study, write_study

from lawful_prereg import Workspace

MAIN = """
import pathlib
from helpers.maths import scaled

pathlib.Path({marker!r}).touch()

def measure(call):
    if pathlib.Path({marker!r} + ".stop").exists() and call.rows["unit"][0] == 2:
        raise KeyboardInterrupt
    return {{"value": [scaled(unit, call.arguments["by"]) for unit in call.rows["unit"]]}}
"""
FILES = {
    "code/helpers/maths.py": "from . import base\nscaled = lambda x, by: base.ONE + x * by\n",
    "code/helpers/base.py": "ONE = 1\n",
}
OWN = {"id": "d", "kind": "python", "file": "code/main.py", "chunk": 2, "arguments": {"by": 0.5}}
OWN |= {"columns": {"unit": "integer", "value": "number"}, "keys": {"unit": [0, 1, 2, 3, 4]}}
MEAN = {"id": "m", "role": "primary", "from": "d", "value": "value", "unit": "unit"}
MEAN |= {"statistic": {"method": "mean"}, "pass_if": {"estimate": {"gt": 0}}}


def write_code(workspace, files):
    for name, text in files.items():
        (workspace.root / name).parent.mkdir(parents=True, exist_ok=True)
        (workspace.root / name).write_text(text)


@pytest.fixture
def marker(workspace, tmp_path):
    """A draft whose code leaves this file whenever it is executed."""
    write_code(workspace, FILES | {"code/main.py": MAIN.format(marker=str(tmp_path / "ran"))})
    write_study(workspace, "s", [OWN], {"endpoints": [MEAN]})
    return tmp_path / "ran"


def test_only_run_and_a_trusting_replay_execute_it(workspace, marker):
    workspace.check("s")
    workspace.freeze("s")
    assert not marker.exists()
    workspace.run("s")
    marker.unlink()
    results = workspace.analyze("s")
    assert (results["endpoints"]["m"]["estimate"], results["evidence"]) == (
        2,
        "prospective, custom code",
    )
    assert workspace.audit("s")["exit_code"] == 0
    assert "code/helpers/base.py" in lawful(workspace, "replay", "s").stderr
    assert not marker.exists()
    (replayed,) = workspace.replay("s", trust_code=True)["replayed"].values()
    assert (replayed["rows"], replayed["difference"], marker.exists()) == (5, 0, True)


@pytest.mark.parametrize("file", ["code/main.py", *FILES])
def test_editing_it_or_what_it_imports_closes_the_gate(workspace, marker, file):
    workspace.freeze("s")
    write_code(workspace, {file: (workspace.root / file).read_text() + "# changed\n"})
    result = lawful(workspace, "run", "s")
    assert (result.exit_code, file in result.stderr, marker.exists()) == (3, True, False)


def test_a_file_that_was_not_frozen_cannot_be_imported(workspace, marker):
    write_code(workspace, {"code/main.py": "__import__('hidden')\n", "code/hidden.py": ""})
    workspace.freeze("s")
    assert "code/hidden.py: is imported but was not frozen" in lawful(workspace, "run", "s").stderr


def test_it_resumes(workspace, marker):
    workspace.freeze("s")
    marker.with_suffix(".stop").touch()
    with pytest.raises(KeyboardInterrupt):
        workspace.run("s")
    assert workspace.status("s")["studies"][0]["state"] == "run in part"
    marker.with_suffix(".stop").unlink()
    workspace.run("s")
    assert workspace.rows("s", "d")["value"].to_list() == [1, 1.5, 2, 2.5, 3]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("{'value': [1.0]}", "1 of value for 2 rows"),
        ("{'value': [1, 2], 'more': [1, 2]}", "the columns"),
        ("{'value': [1, float('nan')]}", "value holds nan"),
        ("{'value': [1, '2']}", "value holds '2'"),
        ("[1, 2]", "not a mapping"),
        ("1 / 0", "code/main.py: line 2: ZeroDivisionError"),
    ],
)
def test_wrong_rows_are_not_stored(workspace, marker, returned, message):
    write_code(workspace, {"code/main.py": f"def measure(call):\n    return {returned}\n"})
    workspace.freeze("s")
    result = lawful(workspace, "run", "s")
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert not list(workspace.root.rglob("*.parquet"))


def test_a_replay_catches_values_that_the_code_does_not_give(workspace, marker):
    unseeded = "import numpy\nmeasure = lambda c: {'value': numpy.random.rand(len(c.rows))}"
    write_code(workspace, {"code/main.py": unseeded})
    finish(workspace, "s")
    assert lawful(workspace, "replay", "s", "--trust-code").exit_code == 3


BY_HAND = """
import torch, transformers

def measure(call):
    network = transformers.AutoModelForCausalLM.from_pretrained(call.model)
    hot, cold = transformers.AutoTokenizer.from_pretrained(call.model).encode(" hot cold")[1:]
    logits = torch.stack([network(torch.tensor([ids])).logits[0, -1] for ids in call.token_ids])
    ours = call.rows.join(call.read(call.arguments["of"]), on="prompt", maintain_order="left")
    return {"gap": (logits[:, hot] - logits[:, cold]).detach().numpy() - ours["margin"].to_numpy()}
"""
CHECK = {
    "id": "c",
    "kind": "python",
    "file": "check.py",
    "prompts": True,
    "columns": {"gap": "number"},
}


def reading(name):
    return CHECK | {"reads": [name], "arguments": {"of": name}}


def test_it_gets_the_model_and_reads_an_earlier_study(workspace, model):
    write_code(workspace, {"check.py": BY_HAND})
    finish(workspace, steering_study(workspace, model, "a", measurements=[SCORE]))
    steering_study(workspace, model, "b", measurements=[reading("a/scores")], role="exploratory")
    assert finish(workspace, "b")["evidence"] == "inspected prompts, custom code"
    assert workspace.rows("b", "c")["gap"].abs().max() < 1e-4
    assert workspace.audit("b")["exit_code"] == 0


def test_reworking_an_earlier_study_is_not_prospective(workspace, model):
    finish(workspace, steering_study(workspace, model, "a", measurements=[SCORE]))
    body = "def measure(call):\n    return {'value': call.read('a/scores')['margin'][:5]}\n"
    write_code(workspace, {"code/main.py": body})
    write_study(workspace, "b", [OWN | {"chunk": 5, "reads": ["a/scores"]}], {"endpoints": [MEAN]})
    assert finish(workspace, "b")["evidence"] == "inspected prompts, custom code"


def test_a_module_that_was_missing_at_the_freeze_can_be_amended_in(workspace, marker):
    (workspace.root / "code/helpers/base.py").unlink()
    workspace.freeze("s")
    assert lawful(workspace, "run", "s").exit_code == 2
    write_code(workspace, FILES)
    assert workspace.amend("s", "It was missing.")["changes"] == ["code/helpers/base.py: added"]
    assert workspace.run("s")["ran"]["d"]["rows"] == 5


def test_several_models_give_one_table_and_one_verdict(workspace, model, tmp_path):
    write_code(workspace, {"check.py": BY_HAND})
    other = shutil.move(tiny.save("gemma4", tmp_path / "m"), tmp_path / "tiny-llama")
    overrides = {"measurements": {"scores": {"cohort": None}, "steering": {"position": -2}}}
    models = {"one": {"id": str(model)}, "two": {"id": str(other), "overrides": overrides}}
    measurements = [STEER, SCORE, reading("scores")]
    common = {"layers": {"middle": {"depth": 60}}, "role": "exploratory"}
    steering_study(
        workspace, {}, measurements=measurements, endpoints=[RANKED | {"over": "model"}], **common
    )
    protocol = workspace.root / "protocols/s.json"
    edit_json(protocol, lambda p: p.update(models=models) or p.pop("model"))
    results = finish(workspace, "s")
    rows = workspace.rows("s", "steering")
    assert dict(rows.select("model", "layer").unique().rows()) == {"one": 2, "two": 3}
    assert workspace.rows("s", "c")["gap"].abs().max() < 1e-4
    points = results["endpoints"]["ranked"]["curve"]
    assert results["verdict"] == ("pass" if all(p["verdict"] == "pass" for p in points) else "fail")
    assert workspace.audit("s")["exit_code"] == 0
    assert len(workspace.replay("s", rows=1, trust_code=True)["replayed"]) == 6

    alone = Workspace.init(tmp_path / "alone")
    steering_study(
        alone, other, measurements=[STEER | {"position": -2}], endpoints=[RANKED], **common
    )
    assert finish(alone, "s")["endpoints"]["ranked"]["estimate"] == points[1]["estimate"]
    np.testing.assert_array_equal(rows.filter(model="two")["kl"], alone.rows("s", "steering")["kl"])
