import shutil
import subprocess

import pytest
from studies import (
    PROMPTS,
    SCORE,
    edit_json,
    finish,
    lawful,
    read_json,
    snapshot,
    steering_study,
    write_json,
)

from lawful_prereg import Workspace
from lawful_prereg.seal.canonical import digest_json

LOCK, LEDGER = "protocols/s.frozen/0001.lock.json", "protocols/s.frozen/ledger.jsonl"
PART, RESULTS = "records/s/steering/0001/part-000000.parquet", "analysis/s/results.json"
DRAFT = [
    "protocols/s.json",
    *(f"manifests/s.{kind}.json" for kind in ("prompts", "layers", "directions", "endpoints")),
]
FILES = [
    *DRAFT,
    "manifests/given.safetensors",
    LOCK,
    LEDGER,
    "records/s/steering/0001/fitted.safetensors",
    PART,
    RESULTS,
    "analysis/s/mass.csv",
    "analysis/s/ranked.csv",
]


def assert_caught(workspace, file, *options):
    done = lawful(workspace, "audit", *options)
    assert done.exit_code == 3, done.output
    assert file in done.output


def change(path):
    data = bytearray(path.read_bytes())
    place = next(i for i in range(len(data)) if data[i : i + 1].isdigit())
    data[place] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def empty(path):
    path.write_bytes(b"")


def remove(path):
    path.unlink()


def append(path):
    path.write_bytes(path.read_bytes() + b"more")


def replace_by_folder(path):
    path.unlink()
    path.mkdir()


def test_the_suite_covers_every_file(original):
    files = {p.relative_to(original.root).as_posix() for p in original.root.glob("[!.]*/**/*.*")}
    assert files - {"protocols/s.frozen"} == set(FILES)


def test_a_clean_study_passes_and_is_left_alone(finished):
    before = snapshot(finished.root)
    done = lawful(finished, "audit")
    assert done.exit_code == 0
    assert "Level: self-attested" in done.output
    assert snapshot(finished.root) == before


def as_a_bundle(workspace):
    """An author may edit the draft for another study, but nobody may edit a bundle's copy of it."""
    write_json(workspace.root / "bundle.json", {"kind": "bundle", "format": 1, "study": "s"})


@pytest.mark.parametrize("harm", [change, truncate, empty, remove, append, replace_by_folder])
@pytest.mark.parametrize("file", FILES)
def test_harm_to_any_file(finished, file, harm):
    if file in DRAFT:
        as_a_bundle(finished)
    harm(finished.root / file)
    assert_caught(finished, file)


@pytest.mark.parametrize(("one", "other"), list(zip(FILES, FILES[1:] + FILES[:1], strict=True)))
def test_swapped_files(finished, one, other):
    if {one, other} <= {*DRAFT}:
        as_a_bundle(finished)
    paths = finished.root / one, finished.root / other
    for path, data in zip(paths, [p.read_bytes() for p in reversed(paths)], strict=True):
        path.write_bytes(data)
    done = lawful(finished, "audit")
    assert done.exit_code == 3
    assert one in done.output or other in done.output


@pytest.mark.parametrize(
    "file",
    [
        "protocols/s.frozen/0002.lock.json",
        "protocols/s.frozen/proofs/000005.sig",
        "protocols/s.frozen/notes.txt",
        "records/s/steering/0001/part-000001.parquet",
        "records/s/steering/0001/more.safetensors",
        "records/s/steering/0002/part-000000.parquet",
        "records/s/other/0001/part-000000.parquet",
        "analysis/s/other.csv",
    ],
)
def test_added_files(finished, file):
    (finished.root / file).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(finished.root / PART, finished.root / file)
    assert_caught(finished, file)


@pytest.mark.parametrize(("folder", "named"), [("protocols/s.frozen", LEDGER), ("records/s", PART)])
def test_removed_folders(finished, folder, named):
    shutil.rmtree(finished.root / folder)
    assert_caught(finished, named)


@pytest.mark.parametrize(
    "order", ["1234", "0234", "0134", "0124", "0123", "10234", "02134", "01324", "01243", "012334"]
)
def test_dropped_and_reordered_entries(finished, order):
    lines = (finished.root / LEDGER).read_text().splitlines(keepends=True)
    assert len(lines) == 5
    (finished.root / LEDGER).write_text("".join(lines[int(place)] for place in order))
    assert_caught(finished, LEDGER)


@pytest.fixture(scope="module")
def other(tmp_path_factory, model):
    workspace = Workspace.init(tmp_path_factory.mktemp("other"))
    prompts = PROMPTS | {"template": "{opening} a {object} felt"}
    finish(workspace, steering_study(workspace, model, prompts=prompts))
    return workspace


@pytest.mark.parametrize(
    "file", [PART, "records/s/steering/0001/fitted.safetensors", LOCK, RESULTS]
)
def test_files_from_another_study(finished, other, file):
    shutil.copy(other.root / file, finished.root / file)
    assert_caught(finished, file)


@pytest.mark.parametrize(
    "edit",
    [
        lambda r: r.update(verdict="fail" if r["verdict"] == "pass" else "pass"),
        lambda r: r.update(confirmatory=False),
        lambda r: r["endpoints"]["ranked"].update(p=0.001),
        lambda r: r["endpoints"]["mass"].update(
            estimate=r["endpoints"]["mass"]["estimate"] * 1.0001
        ),
        lambda r: r["endpoints"].pop("mass"),
        lambda r: r["endpoints"]["ranked"].pop("p"),
        lambda r: r["endpoints"]["ranked"].update(evidence="post hoc"),
        lambda r: r["endpoints"].update(notes=r["endpoints"]["ranked"]),
        lambda r: r["endpoints"]["mass"]["unit_values"]["value"].reverse(),
        lambda r: r.pop("waivers"),
        lambda r: r.update(replicated=True),
    ],
)
def test_edited_results(finished, edit):
    edit_json(finished.root / RESULTS, edit)
    assert_caught(finished, RESULTS)
    assert lawful(finished, "analyze", "s", "--check").exit_code == 3


@pytest.mark.parametrize(
    "edit",
    [
        lambda lock: lock["endpoints"]["items"][0]["pass_if"]["p"].update(le=0.9),
        lambda lock: lock["prompts"][0].update(text="Something else"),
        lambda lock: lock["layers"].update(middle=[1]),
        lambda lock: lock["development"].append("unheard of"),
        lambda lock: lock["tables"]["steering"]["axes"][0]["labels"]["prompt.object"].reverse(),
        lambda lock: lock["tables"]["steering"].update(use="fit"),
        lambda lock: lock["synonyms"].update(hot=["warm"]),
    ],
)
def test_a_lock_hashed_again_must_match_the_files_that_reviewers_read(finished, forge, edit):
    edit_json(finished.root / LOCK, edit)
    digest = digest_json(read_json(finished.root / LOCK))
    forge(finished, "s", lambda entries: entries[0]["body"].update(lock=digest))
    assert_caught(finished, LOCK)


def test_a_cohort_must_hold_every_prompt_that_its_rule_gives(workspace, model, forge):
    cohorts = {"notes": {"where": {"opening": "Note"}, "use": "test"}}
    steering_study(workspace, model, measurements=[SCORE | {"cohort": "notes"}], cohorts=cohorts)
    workspace.freeze("s")
    assert workspace.audit("s")["exit_code"] == 0
    edit_json(workspace.root / LOCK, lambda lock: lock["cohorts"]["notes"].pop())
    digest = digest_json(read_json(workspace.root / LOCK))
    forge(workspace, "s", lambda entries: entries[0]["body"].update(lock=digest))
    assert "cohort notes differs" in lawful(workspace, "audit", "s").output


def test_a_rollback_is_caught_by_the_published_head(finished):
    head = finished.audit("s")["studies"][0]["head"]
    assert lawful(finished, "audit", "--head", head.removeprefix("sha256:")).exit_code == 0
    ledger = finished.root / LEDGER
    ledger.write_text(ledger.read_text().splitlines(keepends=True)[0])
    shutil.rmtree(finished.root / "records/s")
    shutil.rmtree(finished.root / "analysis/s")
    assert lawful(finished, "audit").exit_code == 0
    assert_caught(finished, LEDGER, "--head", head)
    assert lawful(finished, "audit", "--head", head[:20]).exit_code == 2


def test_freeze_and_run_print_the_head(workspace, model):
    steering_study(workspace, model)
    heads = []
    for command in ("freeze", "run"):
        output = lawful(workspace, command, "s").output
        heads.append(workspace.status("s")["studies"][0]["head"])
        assert heads[-1] in output
    assert [workspace.audit("s", head=head)["exit_code"] for head in heads] == [0, 0]


@pytest.mark.parametrize("attributes", [True, False])
def test_a_clone_with_converted_line_ends(finished, tmp_path, attributes):
    if not attributes:
        (finished.root / ".gitattributes").unlink()
    git = ["git", "-c", "core.autocrlf=true", "-c", "user.name=a", "-c", "user.email=a@b.invalid"]
    for words in (["init"], ["add", "."], ["commit", "-m", "a"], ["clone", ".", tmp_path / "c"]):
        subprocess.run([*git, *words], cwd=finished.root, check=True, capture_output=True)
    assert (b"\r\n" in (tmp_path / "c" / LEDGER).read_bytes()) != attributes
    assert lawful(Workspace(tmp_path / "c"), "audit").exit_code == 0


def test_a_moved_folder(finished, tmp_path):
    before = finished.audit()
    assert Workspace(finished.root.rename(tmp_path / "é moved")).audit() == before
    assert before["exit_code"] == 0


def test_each_number_is_traced(finished):
    lock = read_json(finished.root / LOCK)
    traced = finished.audit("s")["studies"][0]["trace"]["ranked"]
    origin = traced["measurements"]["steering"]
    assert traced["lock"] == digest_json(lock)
    assert origin["rows"] == 12 * 21 * 3
    assert origin["model"]["weights"] == [
        lock["models"]["model"]["files"]["model.safetensors"]["digest"]
    ]
    assert {"code", "torch", "device"} <= origin["environments"][0].keys()
