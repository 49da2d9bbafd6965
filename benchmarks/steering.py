"""2,400 steered rows beside nnsight, TransformerLens and a batched KV-cache loop."""

import tempfile
from pathlib import Path

import grain
import numpy as np
from harness import arguments, call_peer, lock_of, timed_run, token_ids
from safetensors.numpy import load_file
from timing import header, row

from lawful_prereg import Workspace

GOALS = {"nnsight": 50, "TransformerLens": 50, "KV-cache loop": 2.5}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--subset", type=int, default=1, help="prompts for the two libraries")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        times = []
        for round_ in range(options.rounds):
            workspace = Workspace.init(Path(folder, str(round_)))
            grain.draft(workspace, grain.outside_file("grain-steering.json"))
            workspace.freeze("grain")
            times.append(timed_run(workspace, "grain"))
        rows, lock = workspace.rows("grain", "steering"), lock_of(workspace, "grain")
        vectors = load_file(workspace.root / "records/grain/steering/0001/fitted.safetensors")
    each = rows.filter(prompt=rows["prompt"][0]).select("direction", "dose").rows()
    job = {
        "model": grain.MODEL,
        "layer": 11,
        "prompts": [token_ids(lock, p) for p in rows["prompt"].unique(maintain_order=True)],
        "subset": options.subset,
        "pushes": [(vectors[f"{name}@11"] * dose / 100).tolist() for name, dose in each],
        "unedited": [dose for _, dose in each].index(0),
        "answers": [
            int(s[0]) for s in lock["tables"]["steering"]["job"]["answers"][rows["prompt"][0]]
        ],
    }
    ours, values = float(np.median(times)), rows["logp_positive", "logp_negative", "kl"].to_numpy()
    print(f"Our runs: {', '.join(f'{seconds:.2f} s' for seconds in times)}; the median counts.")
    header("Tool", "Rows timed", "Seconds per 100 rows", "Ratio", "Goal", "Largest difference")
    row("lawful", f"{len(rows):,}", f"{100 * ours / len(rows):.3f}", "", "", "")
    for name, found in call_peer(options.peers, "steering.py", job).items():
        count = len(found["values"])
        ratio = found["seconds"] / count / (ours / len(rows))
        gap = np.abs(values[:count] - found["values"]).max()
        per_100 = f"{100 * found['seconds'] / count:.2f}"
        row(name, f"{count:,}", per_100, f"{ratio:.1f}x", f"{GOALS[name]}x", f"{gap:.0e}")


if __name__ == "__main__":
    main()
