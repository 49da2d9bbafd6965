import pytest
from studies import RANKED, edit_json, finish, lawful, read_json, snapshot, steering_study

from lawful_prereg.errors import InvalidInput
from lawful_prereg.seal.canonical import digest_json

NEVER, ALWAYS = {"estimate": {"gt": 1e9}}, {"estimate": {"lt": 1e9}}
MEAN = {key: RANKED[key] for key in ("from", "value", "steps", "unit")}
MEAN |= {"id": "mean", "role": "primary", "statistic": {"method": "mean"}, "pass_if": ALWAYS}


def amend(workspace, kind, change):
    file = "protocols/s.json" if kind == "protocol" else f"manifests/s.{kind}.json"
    edit_json(workspace.root / file, change)
    return workspace.amend("s", "Thought again.")


def test_before_any_output_the_amendment_governs(workspace, model):
    steering_study(workspace, model, endpoints=[MEAN | {"pass_if": NEVER}])
    first = workspace.freeze("s")["lock"]
    done = amend(
        workspace, "endpoints", lambda m: m["items"][0]["pass_if"]["estimate"].update(gt=-9)
    )
    assert (done["existing"], done["post_hoc"]) == ("nothing run", False)
    assert done["changes"] == [
        "manifests/s.endpoints.json: items[0].pass_if.estimate.gt: was 1000000000, is now -9"
    ]
    assert workspace.diff("s", version=2)["changes"] == done["changes"]
    assert read_json(workspace.root / "protocols/s.frozen/0002.lock.json")["parent"] == first
    results = finish(workspace, "s")
    assert (results["verdict"], results["version"], results["evidence"]) == (
        "pass",
        2,
        "prospective",
    )


@pytest.mark.parametrize(("role", "verdict"), [("primary", "fail"), ("validity", "void")])
def test_removing_a_failed_endpoint_leaves_the_verdict(workspace, model, role, verdict):
    failing = MEAN | {"id": "failing", "role": role, "pass_if": NEVER}
    finish(workspace, steering_study(workspace, model, endpoints=[MEAN, failing]))
    records = snapshot(workspace.root / "records")
    done = amend(workspace, "endpoints", lambda manifest: manifest["items"].pop())
    assert (done["existing"], done["post_hoc"], done["to_run"]) == ("sealed", True, [])
    assert workspace.audit()["exit_code"] == 0
    results = workspace.analyze("s")
    (later,) = results["amendments"]
    assert (results["verdict"], later["verdict"], later["removed"]) == (
        verdict,
        "pass",
        ["failing"],
    )
    assert "Removed, post hoc: failing" in lawful(workspace, "analyze", "s").output
    assert "verdict is that of version 1" in workspace.preregistration("s")
    assert snapshot(workspace.root / "records") == records


def test_a_late_endpoint_is_post_hoc_for_ever(finished):
    before = finished.analyze("s")
    amend(finished, "endpoints", lambda manifest: manifest["items"].append(MEAN))
    amend(finished, "layers", lambda manifest: manifest["sets"]["middle"].update(layers=[1]))
    finished.run("s")
    amend(finished, "protocol", lambda protocol: protocol.update(title="Another"))
    results = finished.analyze("s")
    assert results["endpoints"]["mean"]["evidence"] == "post hoc"
    assert results["endpoints"]["ranked"] == before["endpoints"]["ranked"]
    assert results["amendments"][1]["endpoints"]["ranked"]["evidence"] == "post hoc"
    assert results["amendments"][1]["endpoints"]["mass"]["evidence"] == "retrospective display"
    assert finished.audit()["exit_code"] == 0


def test_a_changed_measurement_keeps_the_old_attempt_and_its_verdict(finished):
    old, verdict = snapshot(finished.root / "records"), finished.analyze("s")["verdict"]
    done = amend(finished, "protocol", lambda p: p["measurements"][0]["doses"].append(5))
    assert done["to_run"] == ["steering"]
    audit = lawful(finished, "audit")
    assert (audit.exit_code, f"Verdict: {verdict}" in audit.output) == (0, True)
    finished.run("s")
    assert old.items() < snapshot(finished.root / "records").items()
    assert set(finished.replay("s", rows=2)["replayed"]) == {
        f"records/s/steering/{attempt}" for attempt in ("0001", "0002")
    }
    (finished.root / "records/s/steering/0001/part-000000.parquet").unlink()
    assert finished.audit()["exit_code"] == 3


def test_an_amendment_needs_a_change_and_a_reason(finished):
    with pytest.raises(InvalidInput, match="as it was frozen"):
        finished.amend("s", "None.")
    with pytest.raises(InvalidInput, match="needs a reason"):
        finished.amend("s", " ")


@pytest.mark.parametrize("lie", [{"changes": []}, {"existing": "nothing run"}])
def test_a_misstated_amendment_is_found(finished, forge, lie):
    done = amend(finished, "endpoints", lambda manifest: manifest["items"].pop())
    assert done["lock"] == digest_json(
        read_json(finished.root / "protocols/s.frozen/0002.lock.json")
    )
    forge(finished, "s", lambda entries: entries[-1]["body"].update(lie))
    audit = lawful(finished, "audit")
    assert (audit.exit_code, "ledger.jsonl: line 6 misstates" in audit.output) == (3, True)
