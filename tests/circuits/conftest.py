import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from lawful_prereg.measure.circuits.patching.network import Network
from lawful_prereg.measure.circuits.patching.session import PatchingConfig
from lawful_prereg.physics.doppler import DopplerLaw
from lawful_prereg.spec.protocol import Protocol

ROOT = Path(__file__).parents[2]
PLANTED = Path(__file__).with_name("planted.py")


@pytest.fixture(scope="session")
def shipped():
    """The shipped study's protocol and law, and the config that patches its network."""
    protocol = Protocol.model_validate(json.loads((ROOT / "protocols/doppler.json").read_text()))
    spec, law = protocol.measurements[0], DopplerLaw(protocol.measurements[0].law)

    def config(semantics="hold", trained=True):
        module = runpy.run_path(str(ROOT / protocol.model.code))["Network"]()
        if trained:
            module.load_state_dict(load_file(ROOT / protocol.model.weights))
        return PatchingConfig(
            Network(module, protocol.model.blocks), law.observe_network, semantics
        )

    return SimpleNamespace(root=ROOT, protocol=protocol, spec=spec, law=law, config=config)


@pytest.fixture
def planted(workspace):
    """Writes a study of the planted network into the workspace, and gives its protocol."""
    root, random = workspace.root, np.random.default_rng(0)
    shutil.copy(PLANTED, root / "planted.py")
    for name in "sabcd":
        np.save(root / f"{name}.npy", random.normal(size=(12, 2)))

    def write(study="study", relay=False, more=(), endpoints=(), model=(), **fields):
        module = runpy.run_path(str(PLANTED))["Planted"](relay)
        save_file(module.state_dict(), root / "weights.safetensors")
        law = {"kind": "python", "code": "planted.py", "build": "Proportional"}
        circuit = {
            "id": "circuit",
            "kind": "circuit",
            "law": law | {"families": ["scale", "other"]},
            "family": "scale",
            "alphas": [n / 10 for n in range(1, 10)],
            "semantics": "hold",
            "controls": 3,
            "search": [{"kind": "arrays", "files": ["s.npy"]}],
            "test": [{"kind": "arrays", "files": [f"{name}.npy" for name in "abcd"]}],
        }
        blocks = [
            {"kind": "heads", "name": "A", "module": "out", "heads": 4},
            {"kind": "mlp", "name": "A", "module": "first"},
            {"kind": "mlp", "name": "B", "module": "second"},
        ]
        network = {"kind": "torch", "code": "planted.py", "build": "Planted", "blocks": blocks}
        items = [
            {"role": "primary", "from": "circuit", "unit": "recording"}
            | {"statistic": {"method": "mean"}, "pass_if": {"estimate": {"gt": 0.5}}}
            | {"steps": [{"step": "where", "match": {"tau": tau}}], "id": name, "value": value}
            for name, value, tau in endpoints or [("m0", "m0", 0.9)]
        ]
        files = {
            f"manifests/{study}.json": {"kind": "endpoints", "format": 1, "items": items},
            f"protocols/{study}.json": {
                "kind": "protocol",
                "format": 1,
                "title": "Planted",
                "hypothesis": "Three heads carry the law.",
                "role": "confirmatory",
                "seed": 1,
                "model": network | {"weights": "weights.safetensors"} | dict(model),
                "manifests": {"endpoints": [f"manifests/{study}.json"]},
                "measurements": [circuit | fields, *more],
            },
        }
        for name, content in files.items():
            (root / name).write_text(json.dumps(content))
        return study

    return write
