"""Capture, patching, readout and generation beside the faster of nnsight and TransformerLens.

Ours is timed from the loaded model to sealed records, self-check included. A peer is timed on the
first rows, and scaled to all of them.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import grain
import numpy as np
import polars as pl
from harness import arguments, call_peer, lock_of, timed_run, token_ids
from safetensors.numpy import load_file, save_file
from timing import header, row

from lawful_prereg import Workspace

SHIPPED = Path(__file__).parents[1] / "manifests"
NAMES = ["Mary", "John", "Tom"]
THINGS = ["copper", "glass", "rubber", "steel", "paper", "stone", "wood", "silver"]
INSTRUCTIONS = (
    "You write stories for children. Keep to plain words and short sentences, name the place and "
    "the time of day, give the hero one friend and one difficulty, and end happily. Never explain "
    "the moral, and write at least three paragraphs. "
)
Case = tuple[float, pl.DataFrame, dict[str, Any], Any]
"""Our seconds and rows, the peers' job, and our values for its rows."""


def ran(
    space: Workspace, measurement: dict[str, Any], layers: dict[str, Any], **fields: Any
) -> Any:
    """Freeze and run a study of the workspace's prompts."""
    grain.write(space.root / "manifests/b.layers.json", "layers", sets={"set": layers})
    kinds = [path.name.split(".")[1] for path in space.root.glob("manifests/b.*.json")]
    protocol = {"title": "Benchmark", "hypothesis": "None", "role": "exploratory", "seed": 0}
    protocol |= {"model": {"id": grain.MODEL}, "measurements": [{"id": "m"} | measurement]}
    protocol |= {"manifests": {kind: [f"manifests/b.{kind}.json"] for kind in kinds}}
    grain.write(space.root / "protocols/b.json", "protocol", **protocol | fields)
    space.freeze("b")
    return timed_run(space, "b"), space.rows("b", "m"), lock_of(space, "b")


def ship(space: Workspace, name: str) -> None:
    shutil.copy(SHIPPED / f"{name}.prompts.json", space.root / "manifests/b.prompts.json")


def capture(space: Workspace) -> Case:
    if source := grain.outside_file("laws-960.json"):
        space.import_prompts(source, name="b", text="user", id="prompt_id", render="chat")
    else:
        ship(space, "laws")
    seconds, rows, lock = ran(space, {"kind": "capture", "layers": "set"}, {"depth": 83})
    some = rows.gather_every(40)
    job = {"kind": "capture", "layer": rows["layer"][0]}
    return (
        seconds,
        rows,
        job | {"prompts": [token_ids(lock, p) for p in some["prompt"]]},
        some["norm"],
    )


def patches(seconds: float, rows: pl.DataFrame, lock: Any, prompts: int, heads: int) -> Case:
    some = rows.filter(
        pl.col("prompt").is_in(rows["prompt"].unique(maintain_order=True)[:prompts].to_list())
    )
    some, batches = some.sort("prompt", "layer", maintain_order=True), []
    for (prompt, layer), part in some.group_by("prompt", "layer", maintain_order=True):
        donors = [token_ids(lock, donor) for donor in part["donor"].unique(maintain_order=True)]
        answers = [int(side[0]) for side in lock["tables"]["m"]["job"]["answers"][prompt]]
        batches.append((token_ids(lock, prompt), donors, layer, answers))
    return seconds, rows, {"kind": "patch", "heads": heads, "batches": batches}, some["margin"]


def patch(space: Workspace) -> Case:
    manifest = json.loads((SHIPPED / "anchors.prompts.json").read_text())
    for item in manifest["items"]:
        item["answers"] = {"positive": "higher", "negative": "lower"}
    (space.root / "manifests/b.prompts.json").write_text(json.dumps(manifest))
    donors = [{"id": "others", "opposite": ["mechanism"], "take": "all"}]
    measurement = {"kind": "patch", "layers": "set", "donors": donors}
    return patches(*ran(space, measurement, {"layers": [11, 17, 23, 26]}), prompts=1, heads=0)


def heads(space: Workspace) -> Case:
    ship(space, "ioi")
    measurement = {"kind": "patch", "layers": "set", "sites": ["head"]}
    measurement["donors"] = [{"id": "swapped", "same": ["family", "form"]}]
    model = {"id": "openai-community/gpt2"}
    case = patches(*ran(space, measurement, {"window": [0, 100]}, model=model), prompts=2, heads=12)
    case[2]["model"] = model["id"]
    return case


def readout(space: Workspace) -> Case:
    """The time does not depend on a lens's values, so these three are noise about the identity."""
    ship(space, "readout")
    layers, rng = list(range(25)), np.random.default_rng(0)
    probe = {"kind": "score", "answers": {"positive": " yes", "negative": " no"}}
    scratch = Workspace.init(space.root / "pin")
    grain.write(
        scratch.root / "manifests/b.prompts.json", "prompts", items=[{"id": "a", "text": "a"}]
    )
    files = ran(scratch, probe, {"depth": 0})[2]["models"]["model"]["files"]
    about = json.dumps({"weights": [files["model.safetensors"]["digest"]], "records": 1}).encode()
    names = [f"lens{fit}.safetensors" for fit in range(3)]
    for name in names:
        lens = {
            f"layer.{n}": (np.eye(576) + rng.normal(0, 0.02, (576, 576))).astype("f4")
            for n in layers
        }
        save_file(lens | {"about": np.frombuffer(about, np.uint8)}, space.root / name)
    measurement = {"kind": "readout", "read": "top", "layers": "set", "lenses": ["direct", "j"]}
    seconds, rows, lock = ran(
        space, measurement, {"layers": layers}, lenses={"j": {"files": names}}
    )
    job = {
        "kind": "readout",
        "layers": layers,
        "lenses": [str(space.root / name) for name in names],
    }
    prompts = rows["prompt"].unique(maintain_order=True)[:5]
    return (
        seconds,
        rows,
        job | {"prompts": [token_ids(lock, p) for p in prompts]},
        rows["logit"][:2500],
    )


def generation(space: Workspace, template: str, doses: list[int], render: str) -> Case:
    factors = {"thing": THINGS, "name": NAMES}
    prompts = {"template": template, "factors": factors, "render": render}
    grain.write(space.root / "manifests/b.prompts.json", "prompts", **prompts)
    grain.write(
        space.root / "manifests/b.directions.json",
        "directions",
        items=[{"id": "r", "method": "random"}],
    )
    steer = {"layers": "set", "directions": ["r"], "doses": doses, "dose_unit": "percent_of_norm"}
    seconds, rows, lock = ran(
        space, {"kind": "generate", "max_tokens": 16, "steer": steer}, {"layers": [11]}
    )
    vector = load_file(space.root / "records/b/m/0001/fitted.safetensors")["r/0@11"]
    job = {"kind": "generate", "layer": 11, "count": 16}
    job["prompts"] = [token_ids(lock, prompt) for prompt in rows["prompt"]]
    job["pushes"] = [(vector * dose / 100).tolist() for dose in rows["dose"]]
    return seconds, rows, job, [int(tokens.split()[0]) for tokens in rows["tokens"]]


JOBS = {
    "capture": (4, capture),
    "patch": (40, patch),
    "heads": (10, heads),
    "readout": (2, readout),
    "generate": (
        2,
        lambda s: generation(
            s, "Tell a long story of how {name} found some {thing}.", [-20, 20], "chat"
        ),
    ),
    "generate-long": (
        2,
        lambda s: generation(s, INSTRUCTIONS + "How did {name} find {thing}?", [-20, 20], "chat"),
    ),
    "generate-unshared": (
        1,
        lambda s: generation(
            s, " {thing} {name} found long ago was the start of a story that", [20], "plain"
        ),
    ),
}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        cases = {name: JOBS[name][1](Workspace.init(Path(folder, name))) for name in options.jobs}
        asked = {name: {"model": grain.MODEL} | case[2] for name, case in cases.items()}
        answers = call_peer(options.peers, "model_jobs.py", asked)
    header(
        "Job",
        "Rows",
        "Ours, s",
        "Peer",
        "Rows timed",
        "Peer, s for all",
        "Ratio",
        "Goal",
        "Largest difference",
    )
    for name, (seconds, rows, _, values) in cases.items():
        values = np.asarray(values)
        for tool, found in answers[name].items():
            theirs = found["seconds"] * len(rows) / len(values)
            gap = (
                np.abs(np.subtract(values, found["values"])) / np.maximum(np.abs(values), 1)
            ).max()
            ratio, goal = f"{theirs / seconds:.1f}x", f"{JOBS[name][0]}x"
            row(
                name,
                f"{len(rows):,}",
                f"{seconds:.1f}",
                tool,
                f"{len(values):,}",
                f"{theirs:.0f}",
                ratio,
                goal,
                f"{gap:.0e}",
            )


if __name__ == "__main__":
    main()
