import polars as pl
import pytest
from safetensors.numpy import load_file, save_file
from studies import lawful

from lawful_prereg.seal.canonical import digest_file

FOLDER = "records/s/steering/0001"


def hash_again(workspace, forge, file):
    def change(entries):
        (body,) = (entry["body"] for entry in entries if entry["body"].get("file") == file)
        body["content"] = digest_file(workspace.root / FOLDER / file)

    forge(workspace, "s", change)
    workspace.analyze("s")
    assert workspace.audit()["exit_code"] == 0


def test_honest_rows_agree_and_the_seed_picks_them(finished):
    done = finished.replay("s", seed=1)
    assert done["replayed"][FOLDER]["rows"] == 20
    assert done["replayed"][FOLDER]["difference"] < 1e-4
    assert finished.replay("s", seed=1) == done
    assert "agree with the model" in lawful(finished, "replay", "s", "--rows", 1).output


def test_rows_made_up_for_one_direction_are_caught_by_any_seed(finished, forge):
    path = finished.root / FOLDER / "part-000000.parquet"
    binding = {"lawful.binding": pl.read_parquet_metadata(path)["lawful.binding"]}
    boosted = pl.col("margin") + 0.01 * (pl.col("direction") == "heat")
    pl.read_parquet(path.read_bytes()).with_columns(boosted).write_parquet(path, metadata=binding)
    hash_again(finished, forge, path.name)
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
