"""What happens to an honest author's workspace accuses no one."""

import errno
import os
import shutil
import subprocess
import zipfile

import pytest
from studies import (
    PROMPTS,
    SCORE,
    edit_json,
    finish,
    lawful,
    read_json,
    steering_study,
    write_study,
)

from lawful_prereg import Workspace
from lawful_prereg.seal.ledger import Ledger

LEDGER = "protocols/s.frozen/ledger.jsonl"
FRESH = PROMPTS | {"template": "{opening} a {object} felt"}


def git(folder, *words, check=True):
    who = ["-c", "user.name=a", "-c", "user.email=a@b.invalid"]
    return subprocess.run(
        ["git", *who, *map(str, words)], cwd=folder, check=check, capture_output=True
    )


def commit_all(folder):
    git(folder, "add", "-A")
    git(folder, "commit", "-m", "a")


def assert_usable(workspace, study="s"):
    """It audits as clean, and can be analyzed and bundled, and so can the bundle be audited."""
    archive = workspace.root.parent / "usable.zip"
    for words in (["audit", study], ["analyze", study], ["bundle", study, archive, "--force"]):
        done = lawful(workspace, *words)
        assert done.exit_code == 0, done.output
    assert lawful(workspace, "audit", archive).exit_code == 0


def scored(workspace, model, name, prompts=FRESH, **fields):
    return steering_study(workspace, model, name, measurements=[SCORE], prompts=prompts, **fields)


@pytest.fixture
def coded(workspace):
    """A frozen study whose pinned code reads a pinned file."""
    (workspace.root / "my code").mkdir()
    (workspace.root / "my code/data [1].txt").write_bytes(b"1\n2\n")
    code = b'def measure(call):\n    return {"v": [1.0] * len(call.rows)}\n'
    (workspace.root / "my code/f.py").write_bytes(code)
    own = {"id": "m", "kind": "python", "file": "my code/f.py", "files": ["my code/data [1].txt"]}
    own |= {"columns": {"u": "integer", "v": "number"}, "keys": {"u": [1, 2]}}
    workspace.freeze(write_study(workspace, "s", [own], {}, role="exploratory"))
    return workspace


def windows_clone(workspace):
    git(workspace.root, "init")
    commit_all(workspace.root)
    git(workspace.root, "clone", "-c", "core.autocrlf=true", ".", "../clone")
    return Workspace(workspace.root.parent / "clone")


def test_git_converts_no_pinned_file(coded):
    clone = windows_clone(coded)
    assert b"\r" not in b"".join(path.read_bytes() for path in (clone.root / "my code").iterdir())
    assert clone.run("s")["ran"]


def test_pinned_files_that_git_has_converted_are_no_change(coded):
    coded.run("s")
    (coded.root / ".gitattributes").unlink()
    clone = windows_clone(coded)
    assert b"\r\n" in (clone.root / "my code/f.py").read_bytes()
    assert_usable(clone)
    assert clone.replay("s", trust_code=True)["replayed"]
    table = {"id": "d", "kind": "table", "columns": {"u": "integer", "v": "number"}}
    table["keys"] = {"u": [1]}
    edit_json(clone.root / "protocols/s.json", lambda p: p["measurements"].append(table))
    assert clone.amend("s", "One more.")["to_run"] == ["d"]


def test_own_code_is_not_run_on_converted_data(coded):
    (coded.root / "my code/data [1].txt").write_bytes(b"1\r\n2\r\n")
    done = lawful(coded, "run", "s")
    assert (done.exit_code, "converted its line ends" in done.output) == (2, True)


def test_litter(finished):
    names = [
        *("._part-000000.parquet", ".DS_Store", "Thumbs.db", "desktop.ini", "Icon\r", ".gitkeep"),
        *(".ledger.jsonl.swp", "ledger.jsonl~", "#ledger.jsonl#", "ledger.jsonl.orig"),
        *(".ipynb_checkpoints/results-checkpoint.json", ".~lock.mass.csv#", "~$mass.csv"),
        *("0001.lock 2.json", "mass - Copy.csv", "mass (1).csv", "ledger (conflicted copy).jsonl"),
        *("results.json:Zone.Identifier", ".nfs000001", "@eaDir/mass.csv"),
    ]
    for folder in ("protocols/s.frozen", "records/s", "records/s/steering/0001", "analysis/s"):
        for name in names:
            (path := finished.root / folder / name).parent.mkdir(exist_ok=True)
            path.write_text("x")
    (finished.root / "analysis/s/mass.xlsx").write_text("the author's own")
    assert_usable(finished)
    assert lawful(finished, "run", "s").exit_code == 0


class Killed(BaseException):
    pass


def amend(workspace):
    edit_json(workspace.root / "protocols/s.json", lambda p: p.update(title="Another"))
    workspace.amend("s", "A better title.")


def sign(workspace):
    key = workspace.root.parent / "key"
    if not key.exists():
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    workspace.sign("s", key)


@pytest.mark.parametrize("verb", [sign, amend, lambda workspace: workspace.analyze("s")])
@pytest.mark.parametrize("cut", [0, 20])
def test_a_kill_or_full_disk_at_each_write_of_a_sealed_study(finished, monkeypatch, verb, cut):
    """Each copy is the workspace as a kill at one sync would leave it."""
    copies, sync = [], os.fsync

    def snapshot(descriptor):
        copy = shutil.copytree(finished.root, finished.root.with_name(f"copy{len(copies)}"))
        for path in finished.root.rglob("*.*"):
            if path.is_file() and path.stat().st_ino == os.fstat(descriptor).st_ino:
                os.truncate(copy / path.relative_to(finished.root), path.stat().st_size - cut)
        copies.append(Workspace(copy))
        sync(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", snapshot)
        verb(finished)
    assert len(copies) >= 3
    for copy in copies:
        assert copy.audit("s")["exit_code"] == 0, copy.audit("s")["studies"][0]["broken"]
        sign(copy)
        copy.analyze("s")
        assert copy.audit("s")["exit_code"] == 0


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EDQUOT])
def test_the_reviewers_full_disk(finished, tmp_path, monkeypatch, number):
    finished.bundle("s", tmp_path / "s.zip")

    def full(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(shutil, "copyfileobj", full)
    done = lawful(finished, "audit", tmp_path / "s.zip")
    assert (done.exit_code, os.strerror(number) in done.output) == (1, True)


@pytest.mark.parametrize("form", ["{}", "my work/{}", "a/b/{}", "work\\{}"])
def test_a_workspace_zipped_by_hand(finished, tmp_path, form):
    with zipfile.ZipFile(tmp_path / "w.zip", "w") as archive:
        for path in finished.root.rglob("*.*"):
            name = form.format(path.relative_to(finished.root))
            if path.is_file():
                archive.write(path, name.replace("/", "\\") if "\\" in form else name)
                archive.writestr(f"__MACOSX/{name}", "x")
    assert lawful(finished, "audit", tmp_path / "w.zip").output == lawful(finished, "audit").output
    assert lawful(finished, "analyze", tmp_path / "w.zip").exit_code == 0


def test_a_zipped_workspace_of_several_studies_or_none(finished, model, tmp_path):
    finished.freeze(scored(finished, model, "other"))
    several = shutil.make_archive(tmp_path / "several", "zip", finished.root)
    assert lawful(finished, "audit", several).output.count(": clean") == 2
    assert "several studies" in lawful(finished, "analyze", several).output
    none = shutil.make_archive(tmp_path / "none", "zip", finished.root / "manifests")
    assert lawful(finished, "audit", none).exit_code == 2


@pytest.mark.parametrize(
    "edit",
    [
        lambda path: edit_json(path, lambda m: m["items"][0]["pass_if"]["p"].update(le=0.9)),
        lambda path: path.write_text("{ half written"),
        lambda path: path.unlink(),
    ],
)
def test_a_manifest_edited_for_the_next_study(finished, model, tmp_path, edit):
    finished.bundle("s", tmp_path / "before.zip")
    edit(finished.root / "manifests/s.endpoints.json")
    assert "draft has moved on since the freeze (manifests/s.e" in lawful(finished, "audit").output
    assert finished.status("s")["studies"][0]["state"] == "analyzed"
    finished.bundle("s", tmp_path / "after.zip")
    assert (tmp_path / "after.zip").read_bytes() == (tmp_path / "before.zip").read_bytes()
    assert finished.replay("s", rows=1)["replayed"]
    sign(finished)
    assert lawful(finished, "report", "s").exit_code == 0


def rename(root, old, new):
    for name in ("protocols/{}.frozen", "protocols/{}.json", "records/{}", "analysis/{}"):
        (root / name.format(old)).rename(root / name.format(new))


def copy(root, old, new):
    shutil.copytree(root / f"protocols/{old}.frozen", root / f"protocols/{new}.frozen")


def garble(root, old, _):
    (root / f"protocols/{old}.frozen/ledger.jsonl").write_text("garbled\n")


@pytest.mark.parametrize("trouble", [rename, copy, garble])
def test_an_unrelated_studys_trouble_touches_no_other(finished, model, trouble):
    assert finish(finished, scored(finished, model, "later"))["exposed_by"] == []
    trouble(finished.root, "s", "s2")
    assert_usable(finished, "later")
    newest = PROMPTS | {"template": "{opening} my {object} was"}
    assert finish(finished, scored(finished, model, "newest", newest))["evidence"] == "prospective"
    assert_usable(finished, "newest")


def test_a_renamed_study_is_told_the_way_back_and_still_exposes(finished, model):
    rename(finished.root, "s", "s2")
    for study in ("s", "s2"):
        done = lawful(finished, "audit", study)
        assert (done.exit_code, "keeps its name" in done.output) == (2, True)
    assert finish(finished, scored(finished, model, "again", PROMPTS))["exposed_by"] == ["s2"]
    rename(finished.root, "s2", "s")
    assert [(a["study"], a["exit_code"]) for a in finished.audit()["studies"]] == [
        ("again", 4),
        ("s", 0),
    ]


def test_a_copy_does_not_expose_its_original(finished):
    copy(finished.root, "s", "backup")
    assert_usable(finished)
    assert finished.audit("s")["studies"][0]["siblings"] == []


def test_a_damaged_study_on_the_same_prompts_stops_a_run(finished, model):
    finished.freeze(scored(finished, model, "again", PROMPTS))
    garble(finished.root, "s", None)
    done = lawful(finished, "run", "again")
    assert (done.exit_code, "s may have run these prompts" in done.output) == (2, True)


@pytest.mark.parametrize("prompts", [PROMPTS, FRESH])
def test_a_study_frozen_afresh_that_had_never_run(workspace, model, prompts):
    workspace.freeze(scored(workspace, model, "pilot", prompts))
    finish(workspace, scored(workspace, model, "s"))
    shutil.rmtree(workspace.root / "protocols/pilot.frozen")
    workspace.freeze(scored(workspace, model, "pilot", prompts, title="Another"))
    assert_usable(workspace)


def test_removing_a_study_that_had_run_the_prompts_still_shows(finished, model):
    finish(finished, scored(finished, model, "again", PROMPTS))
    for folder in ("protocols/s.frozen", "records/s", "analysis/s"):
        shutil.rmtree(finished.root / folder)
    done = lawful(finished, "audit", "again")
    assert (done.exit_code, "inspected prompts" in done.output) == (4, True)
    assert "s had run some of these inputs at the start, and is not here" in done.output
    finished.freeze("s")
    assert lawful(finished, "audit", "again").exit_code == 3


def test_a_merge_conflict_in_a_ledger_and_the_way_out(workspace, model):
    root = workspace.root
    workspace.freeze(scored(workspace, model, "s"))
    git(root, "init", "-b", "one")
    commit_all(root)
    git(root, "checkout", "-b", "two")
    sign(workspace)
    commit_all(root)
    git(root, "checkout", "one")
    workspace.run("s")
    commit_all(root)
    assert git(root, "merge", "two", check=False).returncode
    done = lawful(workspace, "audit", "s")
    assert (done.exit_code, "merge conflict" in done.output) == (2, True)
    advice = done.output.split("`")[1].replace("BRANCH", "one").split()
    git(root, *advice[1:])
    assert_usable(workspace)


def test_records_on_other_storage(workspace, model, tmp_path):
    (workspace.root / "records").rmdir()
    (scratch := tmp_path / "scratch").mkdir()
    (workspace.root / "records").symlink_to(scratch)
    finish(workspace, steering_study(workspace, model, "pilot", role="development"))
    sealed = {"id": "heat", "method": "sealed", "study": "pilot", "measurement": "steering"}
    directions = read_json(workspace.root / "manifests/pilot.directions.json")["items"]
    directions[0] = sealed | {"direction": "heat", "labels": {"control": "own"}}
    finish(workspace, steering_study(workspace, model, prompts=FRESH, directions=directions))
    assert_usable(workspace)
    for folder in (scratch, workspace.root / "records"):
        assert lawful(workspace, "export", "s", "steering", folder / "s/a.csv").exit_code == 2
        assert lawful(workspace, "bundle", "s", folder / "a.zip").exit_code == 2
    scratch.rename(tmp_path / "unmounted")
    done = lawful(workspace, "audit", "s")
    assert (done.exit_code, "is a link to" in done.output) == (2, True)


def test_a_clone_without_git_lfs(finished):
    part = finished.root / "records/s/steering/0001/part-000000.parquet"
    part.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    done = lawful(finished, "audit")
    assert (done.exit_code, "git lfs pull" in done.output) == (2, True)


def test_a_torn_entry_is_told_from_other_bytes(finished):
    path = finished.root / LEDGER
    whole = path.read_bytes()
    for tail, interrupted in ((b'{"form', True), (b'{"format": 1, "st\0\0', True), (b"x", False)):
        path.write_bytes(whole + tail)
        assert Ledger.read(path, "s", LEDGER).interrupted == interrupted
