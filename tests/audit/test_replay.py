import polars as pl
import pytest
from safetensors.numpy import load_file, save_file
from studies import lawful

from lawful_prereg import Refused
from lawful_prereg.seal.canonical import digest_file

FOLDER = "records/s/steering/0001"


def hash_again(workspace, forge, file):
    def change(entries):
        (body,) = (entry["body"] for entry in entries if entry["body"].get("file") == file)
        body["content"] = digest_file(workspace.root / FOLDER / file)

    forge(workspace, "s", change)
    workspace.analyze("s")
    assert workspace.audit()["exit_code"] == 0


def rewrite(workspace, forge, *changes):
    path = workspace.root / FOLDER / "part-000000.parquet"
    binding = {"lawful.binding": pl.read_parquet_metadata(path)["lawful.binding"]}
    pl.read_parquet(path.read_bytes()).with_columns(*changes).write_parquet(path, metadata=binding)
    hash_again(workspace, forge, path.name)


def test_by_default_all_rows_are_replayed_and_judged_again(finished):
    done = finished.replay("s", seed=1, rows=None)
    assert done["replayed"][FOLDER]["rows"] == 12 * 21 * 3
    assert done["replayed"][FOLDER]["difference"] < 1e-4
    verdict = finished.analyze("s")["verdict"]
    assert done["verdict"] == {
        "stored": verdict,
        "recomputed": verdict,
        "holds": True,
        "changed": {},
    }
    assert finished.replay("s", seed=1, rows=None) == done
    shown = lawful(finished, "replay", "s").output
    assert "756 of 756 rows agree" in shown
    assert f"The verdict, {verdict}, holds on the recomputed rows." in shown


@pytest.mark.parametrize("rows", [1, 40])
def test_the_reader_may_say_how_many_rows(finished, rows):
    shown = lawful(finished, "replay", "s", "--rows", rows).output
    assert f"{rows} of 756 rows agree" in shown
    assert "with the others as stored" in shown


@pytest.mark.parametrize("seconds", [60, 0])
def test_one_false_row_is_caught_whether_or_not_all_can_be_replayed(
    finished, forge, monkeypatch, seconds
):
    monkeypatch.setattr("lawful_prereg.workflow.replaying.SECONDS", seconds)
    assert finished.replay("s", rows=None)["replayed"][FOLDER]["rows"] == (756 if seconds else 32)
    own = (pl.col("direction") == "heat") & (pl.col("dose") == 10)
    rewrite(finished, forge, pl.col("margin") + 3.0 * (own & (own.cum_sum() == 5)))
    for seed in range(2):
        with pytest.raises(Refused, match=r'the row .*"heat".* differs .* by 3 in margin'):
            finished.replay("s", seed=seed, rows=None)


def test_rows_made_up_for_one_direction_are_caught_by_any_seed(finished, forge):
    path = finished.root / FOLDER / "part-000000.parquet"
    rewrite(finished, forge, pl.col("margin") + 0.01 * (pl.col("direction") == "heat"))
    for seed in range(5):
        done = lawful(finished, "replay", "s", "--seed", seed, "--rows", 21)
        assert (done.exit_code, f"{FOLDER}/{path.name}" in done.output) == (3, True)


def test_a_made_up_direction_is_caught(finished, forge):
    path = finished.root / FOLDER / "fitted.safetensors"
    vectors = load_file(path)
    save_file(vectors | {"heat@2": -vectors["heat@2"]}, path)
    hash_again(finished, forge, path.name)
    done = lawful(finished, "replay", "s")
    assert (done.exit_code, "fitted.safetensors: differs" in done.output) == (3, True)


@pytest.mark.parametrize(("seed", "code"), [(0, 0), (1, 3)])
def test_a_bundle_is_replayed_on_the_readers_copy_of_the_model(finished, tmp_path, seed, code):
    import tiny

    finished.bundle("s", bundle := tmp_path / "s.zip")
    assert "--model" in lawful(finished, "replay", bundle).output
    copy = tiny.save("llama", tmp_path / "copy", seed)
    assert lawful(finished, "replay", bundle, "--model", copy, "--rows", 2).exit_code == code
