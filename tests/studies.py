"""Small studies for the tests to freeze, run and tamper with."""

import copy
import csv
import json
from pathlib import Path

from click.testing import CliRunner

from lawful_prereg.cli import main

OBJECTS = ["cup", "coin", "tile", "spoon", "gear", "bowl"]
PROMPTS = {
    "template": "{opening} the {object} here felt",
    "factors": {"object": OBJECTS, "opening": ["Note", "After a while,"]},
}
DIRECTIONS = [
    {
        "id": "heat",
        "method": "concept_gradient",
        "positive": ["fire", "flame"],
        "negative": ["ice", "snow"],
        "fit_prompts": ["a sheet", "the note here"],
        "labels": {"control": "own"},
    },
    {"id": "random", "method": "random", "count": 19, "labels": {"control": "random"}},
]
STEER = {
    "id": "steering",
    "kind": "steer",
    "layers": "middle",
    "directions": ["heat", "random"],
    "doses": [-10, 0, 10],
    "dose_unit": "percent_of_norm",
    "answers": {"positive": " hot", "negative": " cold"},
}
SCORE = {"id": "scores", "kind": "score", "answers": STEER["answers"]}
RANKED = {
    "id": "ranked",
    "role": "primary",
    "from": "steering",
    "value": "margin",
    "steps": [{"step": "contrast", "column": "dose", "high": 10, "low": -10, "by": ["direction"]}],
    "unit": "direction",
    "statistic": {"method": "difference", "column": "control", "high": "own", "low": "random"},
    "test": {"method": "permutation", "relabel": "control", "alternative": "greater"},
    "pass_if": {"p": {"le": 0.05}},
}


def write_json(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content, indent=1), encoding="utf-8")


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def edit_json(path, change):
    """Apply `change`, which edits the parsed content in place."""
    content = read_json(path)
    change(content)
    write_json(path, content)


def write_study(workspace, name, measurements, manifests, **protocol):
    """`manifests` maps a kind to its content, or to the list of its items."""
    paths = {}
    for kind, content in manifests.items():
        if content:
            content = {"items": content} if isinstance(content, list) else content
            paths[kind] = [f"manifests/{name}.{kind}.json"]
            write_json(workspace.root / paths[kind][0], {"kind": kind, "format": 1} | content)
    fields = {"kind": "protocol", "format": 1, "title": "A test", "hypothesis": "It holds."}
    fields |= {"role": "confirmatory", "seed": 7, "manifests": paths, "measurements": measurements}
    write_json(workspace.root / f"protocols/{name}.json", copy.deepcopy(fields | protocol))
    return name


def steering_study(
    workspace,
    model,
    name="s",
    *,
    measurements=(STEER,),
    prompts=PROMPTS,
    layers=None,
    directions=DIRECTIONS,
    endpoints=None,
    **protocol,
):
    """A draft on a tiny model, given as its folder or as the protocol's `model`."""
    if endpoints is None:
        endpoints = [RANKED] if list(measurements) == [STEER] else []
    manifests = {"prompts": prompts, "directions": directions, "endpoints": endpoints}
    manifests["layers"] = {"sets": layers or {"middle": {"layers": [2]}}}
    model = model if isinstance(model, dict) else {"id": str(model)}
    return write_study(workspace, name, list(measurements), manifests, model=model, **protocol)


def table_study(workspace, table, endpoints, name="t", **protocol):
    """A draft with no model. `table` holds the fields of its one measurement, `d`."""
    measurement = {"id": "d", "kind": "table"} | table
    return write_study(workspace, name, [measurement], {"endpoints": endpoints}, **protocol)


def write_csv(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def finish(workspace, name, rows=None):
    """Freeze, run (or attach `rows` to `d`) and analyze."""
    workspace.freeze(name)
    if rows is None:
        workspace.run(name)
    else:
        workspace.attach(name, "d", write_csv(workspace.root.parent / f"{name}.csv", rows))
    return workspace.analyze(name)


def lawful(workspace, *arguments):
    """The command line, in this process. A traceback fails the test."""
    given = ["-C", str(workspace.root), *map(str, arguments)]
    return CliRunner().invoke(main, given, catch_exceptions=False)


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


WITHOUT_MODELS = """
import socket, sys

class Absent:
    def find_spec(self, name, *_):
        if name in ("torch", "transformers", "huggingface_hub"):
            raise ModuleNotFoundError(name)

sys.meta_path.insert(0, Absent())
socket.socket.connect = socket.getaddrinfo = None
from lawful_prereg.cli import main
main()
"""
"""For `python -c`: the command line, with no model library and no network."""
