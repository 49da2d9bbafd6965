"""Studies that an earlier release stored keep their numbers, verdicts, labels and rows."""

from pathlib import Path

import pytest
from studies import edit_json, lawful, read_json

from lawful_prereg.seal.canonical import digest_file, digest_json

CORPUS = Path(__file__).with_name("format-1")
DIGEST = "sha256:c833cafcd61c874b52b926a1f61b63c8fa94a9d327e999d7e7a14828c99b5152"
STANDING = {
    "again": ("fail", False, "inspected prompts"),
    "kinds": ("descriptive", False, "provenance unverified"),
    "lax": ("pass", True, "prospective"),
    "main": ("fail", True, "prospective"),
    "pilot": ("descriptive", False, "prospective"),
    "planted": ("pass", False, "prospective"),
    "rated": ("descriptive", False, "provenance unverified"),
    "resumed": ("fail", True, "prospective"),
}


def standing(results):
    return results["verdict"], results["confirmatory"], results["evidence"]


def reword_an_endpoint(workspace, study):
    def reword(manifest):
        if "items" in manifest:
            manifest["items"][0]["description"] = "Reworded."
        else:
            manifest["selections"][0]["ties"] = "highest"

    edit_json(workspace.root / f"manifests/{study}.endpoints.json", reword)
    return workspace.amend(study, "Clearer words.")


def test_the_corpus_is_as_it_was_written():
    files = sorted(path for path in CORPUS.rglob("*") if path.is_file())
    assert digest_json({p.relative_to(CORPUS).as_posix(): digest_file(p) for p in files}) == DIGEST


def test_every_study_passes_its_audit(stored):
    done = stored.audit(signers=CORPUS / "allowed_signers", roots=CORPUS / "roots.pem")
    audits = {audit["study"]: audit for audit in done["studies"]}
    assert done["exit_code"] == 0, done
    assert {name: standing(a) for name, a in audits.items() if "verdict" in a} == STANDING
    assert audits["main"]["levels"] == {"freeze": "timestamped", "records": "self-attested"}


def test_a_stored_bundle_opens(stored):
    for command in ("audit", "analyze"):
        assert lawful(stored, command, CORPUS / "main.zip").exit_code == 0


@pytest.mark.parametrize("study", STANDING)
def test_an_endpoint_is_amended_with_no_rerun(stored, study):
    before = read_json(stored.root / f"analysis/{study}/results.json")
    assert reword_an_endpoint(stored, study)["to_run"] == []
    after = stored.analyze(study)
    assert standing(after) == STANDING[study]
    for name, result in before["endpoints"].items():
        numbers = {key: result[key] for key in ("estimate", "lower", "upper", "p")}
        assert {key: after["endpoints"][name][key] for key in numbers} == pytest.approx(numbers)
    assert stored.audit(study)["exit_code"] == 0


@pytest.mark.parametrize("study", ["pilot", "main", "kinds", "again"])
def test_a_new_measurement_leaves_the_stored_ones_and_their_tokens(stored, study):
    more = {"id": "more", "kind": "table", "columns": {"u": "integer", "v": "number"}}
    more["keys"] = {"u": [1, 2]}
    edit_json(stored.root / f"protocols/{study}.json", lambda p: p["measurements"].append(more))
    assert stored.amend(study, "One more.")["to_run"] == ["more"]


@pytest.mark.parametrize("study", STANDING)
def test_stored_rows_replay(stored, study):
    done = stored.replay(study, seed=0, rows=4, trust_code=True)
    assert done["replayed"] or study == "rated"


@pytest.mark.parametrize("study", ["halfway", "waiting"])
def test_an_unfinished_study_runs_to_its_verdict(stored, study):
    stored.run(study)
    assert stored.analyze(study)["confirmatory"]
    assert stored.audit(study)["exit_code"] == 0


def test_a_later_check_is_shown_beside_the_verdict_and_changes_no_exit_code(stored):
    for words in (["audit", "lax"], ["analyze", "lax", "--check"]):
        done = lawful(stored, *words)
        assert done.exit_code == 0
        assert "Verdict: pass (confirmatory; evidence: prospective)" in done.output
        assert "Later finding [false_passes] size" in done.output
    stored.report("lax")
    assert "Found by a later check" in (stored.root / "analysis/lax/report.html").read_text()
    assert stored.audit("resumed")["studies"][0]["later_findings"] == []


def test_an_old_study_that_has_not_run_is_amended_under_todays_checks(stored):
    manifest = stored.root / "manifests/waiting.endpoints.json"
    edit_json(
        manifest, lambda m: m["items"][0]["steps"].append({"step": "arithmetic", "op": "abs"})
    )
    assert "[false_passes]" in lawful(stored, "amend", "waiting", "--reason", "Sizes.").output
