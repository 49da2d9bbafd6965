"""Directions from the files in which they are published."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from studies import STEER, finish, steering_study

from lawful_prereg.errors import InvalidInput
from lawful_prereg.spec.base import parse
from lawful_prereg.spec.directions import FileDirection

MATRIX = np.random.default_rng(0).integers(-9, 9, size=(5, 32)).astype(np.float32)
TENSOR = torch.tensor(MATRIX)


def draft(workspace, model, files):
    """A study at layers 1 and 3, with a direction for each entry of `files`."""
    root = workspace.root
    np.save(root / "one.npy", MATRIX[0].astype(">f8"))
    np.save(root / "layers.npy", MATRIX[:4, None])
    np.save(root / "objects.npy", np.array([{"a": 1}]), allow_pickle=True)
    np.save(root / "complex.npy", MATRIX[0] * 1j)
    np.savez_compressed(root / "two.npz", a=MATRIX[1:2], b=MATRIX, columns=MATRIX.T)
    torch.save(torch.nn.Parameter(TENSOR[2].bfloat16()), root / "one.pt")
    torch.save({"by": dict(enumerate(TENSOR)), "note": "text"}, root / "nested.pt")
    torch.save(torch.nn.Linear(32, 1), root / "module.pt")
    save_file({"W_dec": MATRIX}, root / "sae.safetensors")
    (root / "vector.gguf").write_bytes(b"GGUF" * 8)
    (root / "stub.pt").write_text("version https://git-lfs.github.com/spec/v1\n")
    directions = [{"id": f"d{n}", "method": "file"} | fields for n, fields in enumerate(files)]
    steer = STEER | {"directions": [each["id"] for each in directions], "doses": [10]}
    layers = {"middle": {"layers": [1, 3]}}
    return steering_study(
        workspace, model, measurements=[steer], directions=directions, layers=layers
    )


def test_each_format_gives_the_rows_that_were_saved(workspace, model):
    cases = [
        ({"path": "one.npy"}, [0, 0]),
        ({"path": "layers.npy", "row": "layer"}, [1, 3]),
        ({"path": "two.npz", "tensor": "a"}, [1, 1]),
        ({"path": "two.npz", "tensor": "b", "row": "layer+1"}, [2, 4]),
        ({"path": "one.pt"}, [2, 2]),
        ({"path": "nested.pt", "tensor": "by.{layer}"}, [1, 3]),
        ({"path": "sae.safetensors", "row": 4}, [4, 4]),
    ]
    finish(workspace, draft(workspace, model, [f | {"normalize": False} for f, _ in cases]))
    stored = load_file(workspace.root / "records/s/steering/0001/fitted.safetensors")
    for n, (_, rows) in enumerate(cases):
        np.testing.assert_array_equal([stored[f"d{n}@1"], stored[f"d{n}@3"]], MATRIX[rows])


def test_each_unusable_file_is_refused_with_its_remedy(workspace, model):
    cases = [
        ({"path": "layers.npy"}, '"row": 0, or "row": "layer" if'),
        ({"path": "sae.safetensors", "row": "layer"}, 'or "row": "layer+1" if'),
        ({"path": "sae.safetensors", "row": 5}, "its rows are 0 to 4"),
        ({"path": "two.npz"}, 'holds 3 tensors, so give "tensor"'),
        ({"path": "two.npz", "tensor": "columns", "row": 0}, "has the shape [32, 5]"),
        ({"path": "complex.npy"}, "not real numbers"),
        ({"path": "objects.npy"}, "of plain tensors"),
        ({"path": "module.pt"}, "of plain tensors"),
        ({"path": "vector.gguf"}, "save the vector with numpy.save"),
        ({"path": "stub.pt"}, "Git LFS pointer"),
    ]
    with pytest.raises(InvalidInput) as refusal:
        workspace.check(draft(workspace, model, [fields for fields, _ in cases]))
    for n, (_, message) in enumerate(cases):
        (problem,) = (text for text in refusal.value.problems if f"direction d{n}:" in text)
        assert message in problem


def test_in_a_stored_study_the_rows_are_layers():
    fields = {"id": "d", "method": "file", "path": "d.safetensors"}
    assert [parse(FileDirection, fields, "", version).row for version in (1, 2)] == ["layer", None]
