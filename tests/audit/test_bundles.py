import stat
import zipfile

import pytest
from studies import edit_json, finish, lawful, steering_study

from lawful_prereg import Workspace
from lawful_prereg.store import archive


@pytest.fixture
def bundle(finished, tmp_path):
    assert lawful(finished, "bundle", "s", tmp_path / "s.zip").exit_code == 0
    return tmp_path / "s.zip"


def members(bundle):
    with zipfile.ZipFile(bundle) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def test_a_bundle_stands_alone(bundle, workspace, finished, tmp_path):
    assert lawful(workspace, "audit", bundle).output == lawful(finished, "audit", "s").output
    assert lawful(workspace, "analyze", bundle, "--check").exit_code == 0
    finished.bundle("s", tmp_path / "again.zip")
    assert (tmp_path / "again.zip").read_bytes() == bundle.read_bytes()


def test_it_names_no_folder_of_the_author(bundle, finished, model):
    assert str(model).encode() in (finished.root / "protocols/s.json").read_bytes()
    for data in members(bundle).values():
        assert model.parent.name.encode() not in data
        assert model.parents[1].name.encode() not in data


def test_frozen_text_that_names_the_bundlers_home_is_not_bundled(finished, tmp_path, monkeypatch):
    edit_json(finished.root / "protocols/s.json", lambda p: p.update(title="In /people/ada/x"))
    finished.amend("s", "A slip.")
    monkeypatch.setenv("HOME", "/people/ada")
    assert lawful(finished, "bundle", "s", tmp_path / "s.zip").exit_code == 2
    assert not (tmp_path / "s.zip").exists()


def test_siblings_travel_as_locks_and_ledgers_only(finished, model, tmp_path):
    finish(finished, steering_study(finished, model, "again"))
    (finished.root / "protocols/again.frozen/private.txt").write_text("notes")
    finished.bundle("s", tmp_path / "s.zip")
    assert [name for name in members(tmp_path / "s.zip") if "again" in name] == [
        "protocols/again.frozen/0001.lock.json",
        "protocols/again.frozen/ledger.jsonl",
    ]
    with zipfile.ZipFile(tmp_path / "s.zip") as opened:
        opened.extractall(tmp_path / "unpacked")
    done = Workspace(tmp_path / "unpacked").audit()
    assert (done["exit_code"], done["studies"][0]["siblings"]) == (0, ["again"])


def test_a_changed_member_is_named(bundle, finished):
    part = "records/s/steering/0001/part-000000.parquet"
    archive.write_archive(bundle, members(bundle) | {part: b"other"})
    for command in ("audit", "analyze"):
        done = lawful(finished, command, bundle)
        assert (done.exit_code, part in done.output) == (3, True)


def test_a_broken_study_is_not_bundled_and_a_broken_archive_not_read(bundle, finished):
    edit_json(finished.root / "analysis/s/results.json", lambda r: r.update(verdict="void"))
    assert lawful(finished, "bundle", "s", bundle).exit_code == 3
    bundle.write_bytes(bundle.read_bytes()[:5000])
    assert lawful(finished, "audit", bundle).exit_code == 3


@pytest.mark.parametrize("name", ["../out", "a/../../out", "{}/out", "..\\out", "C:\\out", "link"])
def test_a_member_that_leads_outside(bundle, finished, tmp_path, monkeypatch, name):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    member = zipfile.ZipInfo(name.format(tmp_path))
    member.external_attr = (stat.S_IFLNK if name == "link" else stat.S_IFREG) << 16
    with zipfile.ZipFile(bundle, "a") as opened:
        opened.writestr(member, "..")
    done = lawful(finished, "audit", bundle)
    assert (done.exit_code, "outside" in done.output) == (3, True)
    assert not (tmp_path / "out").exists()


def test_an_archive_that_unpacks_past_the_limit(finished, tmp_path):
    with zipfile.ZipFile(tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED) as opened:
        opened.writestr("zeros", bytes(90 << 20))
    done = lawful(finished, "audit", tmp_path / "big.zip")
    assert (done.exit_code, "would unpack to 94,371,840 bytes" in done.output) == (3, True)


@pytest.mark.parametrize("path", ["../layers.json", "{}/layers.json", "manifests/link.json"])
def test_a_manifest_path_that_leads_outside(workspace, model, tmp_path, path):
    steering_study(workspace, model)
    (workspace.root / "manifests/s.layers.json").rename(tmp_path / "layers.json")
    (workspace.root / "manifests/link.json").symlink_to(tmp_path / "layers.json")
    edit_json(
        workspace.root / "protocols/s.json",
        lambda protocol: protocol["manifests"].update(layers=[path.format(tmp_path)]),
    )
    done = lawful(workspace, "freeze", "s")
    assert (done.exit_code, "leads outside the workspace" in done.output) == (2, True)
