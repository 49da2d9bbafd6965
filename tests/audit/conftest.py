import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from studies import DIRECTIONS, RANKED, STEER, finish, steering_study

from lawful_prereg import Workspace
from lawful_prereg.seal.canonical import digest_json

PINNED = {"id": "given", "method": "file", "path": "manifests/given.safetensors"}
MASS = {
    "id": "mass",
    "role": "secondary",
    "from": "steering",
    "value": "answer_mass",
    "steps": [{"step": "mean", "by": ["object"]}],
    "unit": "object",
    "statistic": {"method": "mean"},
}


@pytest.fixture(scope="session")
def original(tmp_path_factory, model):
    """A workspace with the finished study `s`, which pins a file. Copy it before changing it."""
    workspace = Workspace.init(tmp_path_factory.mktemp("original") / "workspace")
    save_file({"v": np.arange(32, dtype=np.float32)}, workspace.root / PINNED["path"])
    steering_study(
        workspace,
        model,
        measurements=[STEER | {"directions": ["heat", "random", "given"]}],
        directions=[*DIRECTIONS, PINNED | {"labels": {"control": "random"}, "fit_prompts": []}],
        endpoints=[RANKED, MASS],
    )
    finish(workspace, "s")
    return workspace


@pytest.fixture
def finished(original, tmp_path):
    return Workspace(shutil.copytree(original.root, tmp_path / "finished"))


@pytest.fixture
def forge():
    """Rewrite a ledger and hash it again, as an author who cheats could."""

    def rewrite(workspace, study, change):
        path = workspace.root / f"protocols/{study}.frozen/ledger.jsonl"
        entries, previous = [json.loads(line) for line in path.read_text().splitlines()], None
        change(entries)
        for seq, entry in enumerate(entries):
            del entry["digest"]
            entry |= {"seq": seq, "previous": previous}
            entry["digest"] = previous = digest_json(entry)
        path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))

    return rewrite
