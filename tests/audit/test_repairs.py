"""What `amend` announces, and the ways out of a run that stopped."""

import pytest
from audit.test_labels import MEAN, items, scored, standing
from studies import SCORE, edit_json, finish, lawful, snapshot, write_study

from lawful_prereg import RunFailed
from lawful_prereg.errors import InvalidInput, LawfulError

CODE = "def measure(call):\n    return {{'margin': [{}] * len(call.rows)}}\n"
OWN = {"id": "own", "kind": "python", "file": "code/own.py", "columns": {"margin": "number"}}
ALONE = OWN | {"columns": {"u": "integer", "margin": "number"}, "keys": {"u": [*range(8)]}}
ON_OWN = MEAN | {"from": "own"}


def write_code(workspace, value):
    (workspace.root / "code").mkdir(exist_ok=True)
    (workspace.root / "code/own.py").write_text(CODE.format(value))


def edit_protocol(workspace, change):
    edit_json(workspace.root / "protocols/s.json", change)


def to_bfloat16(protocol):
    protocol["model"]["dtype"] = "bfloat16"


@pytest.fixture
def stopped(workspace, model):
    """Memory ran out with one table sealed, and none of the primary's rows stored."""

    def progress(name, done, total):
        if done:
            raise MemoryError

    workspace.freeze(scored(workspace, model, "s", measurements=[SCORE | {"id": "first"}, SCORE]))
    with pytest.raises(RunFailed, match="weakens the label"):
        workspace.run("s", progress=progress)
    return workspace


def test_another_dtype_after_output_keeps_a_verdict_but_not_the_label(stopped):
    edit_protocol(stopped, to_bfloat16)
    before = snapshot(stopped.root / "protocols")
    refused = lawful(stopped, "amend", "s", "--reason", "Memory.")
    assert (refused.exit_code, "inspected prompts" in refused.output) == (2, True)
    assert snapshot(stopped.root / "protocols") == before
    assert lawful(stopped, "amend", "s", "--reason", "Memory.", "--yes").exit_code == 0
    stopped.run("s")
    results = stopped.analyze("s")
    assert (results["version"], results["verdict"] in ("pass", "fail")) == (2, True)
    assert standing(results) == (False, "inspected prompts")
    assert stopped.audit()["exit_code"] == 0
    assert "records/s/scores/0002" in stopped.replay("s")["replayed"]
    assert stopped.report("s")["file"].endswith("report.html")


def test_a_repair_cannot_bring_another_test_with_it(stopped):
    edit_protocol(stopped, to_bfloat16)
    manifest = stopped.root / "manifests/s.endpoints.json"
    edit_json(manifest, lambda m: m["items"][0]["test"].update(alternative="less"))
    told = []
    with pytest.raises(InvalidInput, match="Nothing was amended"):
        stopped.amend("s", "Memory.", yes=told.extend)
    assert "becomes void" in told[0]
    stopped.amend("s", "Memory.", yes=True)
    stopped.run("s")
    assert stopped.analyze("s")["verdict"] == "void"


def test_a_sealed_verdict_is_not_repaired_and_needs_no_consent(stopped):
    stopped.run("s")
    before = stopped.analyze("s")
    edit_protocol(stopped, to_bfloat16)
    assert stopped.amend("s", "Curious.")["post_hoc"]
    stopped.run("s")
    after = stopped.analyze("s")
    assert (after["version"], after["endpoints"]) == (1, before["endpoints"])


@pytest.mark.parametrize(
    ("reads", "label"),
    [
        ([], (True, "prospective, custom code")),
        (["scores"], (False, "inspected prompts, custom code")),
    ],
)
def test_code_that_crashed_is_corrected(workspace, model, reads, label):
    write_code(workspace, "1 / 0")
    own = OWN | {"prompts": True, "reads": reads}
    workspace.freeze(scored(workspace, model, "s", endpoint=ON_OWN, measurements=[SCORE, own]))
    with pytest.raises(LawfulError, match="ZeroDivisionError"):
        workspace.run("s")
    write_code(workspace, "1.5")
    workspace.amend("s", "It crashed.", yes=bool(reads))
    workspace.run("s")
    results = workspace.analyze("s")
    assert (results["verdict"], standing(results)) == ("pass", label)
    assert workspace.audit()["exit_code"] == 0


def test_a_pilot_between_an_empty_start_and_an_amendment_counts(workspace, model, monkeypatch):
    def crash(*_):
        raise MemoryError

    workspace.freeze(scored(workspace, model, "s"))
    with monkeypatch.context() as patch, pytest.raises(RunFailed):
        patch.setattr("lawful_prereg.workflow.running.lead", crash)
        workspace.run("s")
    finish(workspace, scored(workspace, model, "pilot", items(), role="development"))
    manifest = workspace.root / "manifests/s.endpoints.json"
    edit_json(manifest, lambda m: m["items"][0]["test"].update(alternative="less"))
    with pytest.raises(InvalidInput, match="inspected prompts"):
        workspace.amend("s", "Now I know.")
    workspace.amend("s", "Now I know.", yes=True)
    workspace.run("s")
    assert standing(workspace.analyze("s")) == (False, "inspected prompts")


def test_own_code_is_confirmatory_once_and_not_for_a_file_of_data(workspace):
    def run(name, **fields):
        write_study(workspace, name, [ALONE | fields], {"endpoints": [ON_OWN | {"unit": "u"}]})
        return standing(finish(workspace, name))

    write_code(workspace, "1.5")
    (workspace.root / "code/data.csv").write_text("1.5")
    assert run("first") == (True, "prospective, custom code")
    assert run("again") == (False, "inspected prompts, custom code")
    from_file = run("read", files=["code/data.csv"], arguments={"column": 0})
    assert from_file == (False, "provenance unverified, custom code")
