"""Time and peak memory of `analyze` as the rows grow: python benchmarks/analysis_scale.py

Each analysis runs in a fresh process, whose peak is read from Linux's /proc.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from timing import header, row

from lawful_prereg import Workspace

CONTRAST = {"step": "contrast", "column": "dose", "high": 4, "low": 0}
COMMON = {"role": "primary", "from": "d", "value": "margin", "pass_if": {"p": {"le": 0.05}}}
ENDPOINTS = [
    COMMON
    | {
        "id": "curve",
        "steps": [CONTRAST | {"by": ["prompt", "direction"]}, {"step": "mean", "by": ["family"]}],
        "unit": "family",
        "over": "layer",
        "statistic": {"method": "mean"},
        "interval": {},
        "test": {"method": "sign_flip", "alternative": "greater"},
    },
    COMMON
    | {
        "id": "ranked",
        "steps": [CONTRAST | {"by": ["direction"]}],
        "unit": "direction",
        "statistic": {"method": "difference", "column": "own", "high": True, "low": False},
        "test": {"method": "permutation", "relabel": "own", "alternative": "greater"},
    },
]


def prepare(folder, prompts):
    """Freeze a study with so many prompts in `folder`, attach noise, and return its row count."""
    keys = {"prompt": [f"prompt-{i}" for i in range(prompts)]}
    keys |= {"direction": [f"direction-{i}" for i in range(40)]}
    keys |= {"layer": list(range(5)), "dose": list(range(5))}
    table = {"id": "d", "kind": "table", "keys": keys}
    table["columns"] = {"prompt": "string", "direction": "string", "margin": "number"}
    table["columns"] |= {"layer": "integer", "dose": "integer"}
    table["labels"] = {
        "prompt": {name: {"family": i % 25} for i, name in enumerate(keys["prompt"])},
        "direction": {name: {"own": i == 0} for i, name in enumerate(keys["direction"])},
    }
    protocol = {"kind": "protocol", "title": "Scale", "hypothesis": "None.", "role": "exploratory"}
    protocol |= {"seed": 0, "measurements": [table]}
    files = {
        "protocols/s.json": protocol | {"manifests": {"endpoints": ["manifests/s.json"]}},
        "manifests/s.json": {"kind": "endpoints", "items": ENDPOINTS},
    }
    workspace = Workspace.init(folder)
    for name, content in files.items():
        Path(folder, name).write_text(json.dumps(content | {"format": 1}))
    rows = pl.DataFrame({"prompt": keys["prompt"]})
    for key in ("direction", "layer", "dose"):
        rows = rows.join(pl.DataFrame({key: keys[key]}), how="cross")
    margins = np.random.default_rng(0).normal(size=len(rows))
    rows.with_columns(margin=margins).write_parquet(Path(folder, "rows.parquet"))
    workspace.freeze("s")
    workspace.attach("s", "d", Path(folder, "rows.parquet"))
    return len(rows)


def measure(folder):
    """Analyse the study in `folder`, and print the seconds and this process's peak memory in kB."""
    start = time.perf_counter()
    results = Workspace(folder).analyze("s")
    seconds = time.perf_counter() - start
    if results["verdict"] == "void":
        raise SystemExit("the analysis was void")
    print(seconds, Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def main():
    header("Rows", "Seconds", "Seconds per million rows", "Peak memory, MB")
    for prompts in (250, 500, 1000, 2000):
        with tempfile.TemporaryDirectory() as folder:
            rows = prepare(folder, prompts)
            printed = subprocess.check_output([sys.executable, __file__, folder])
        seconds, peak = map(float, printed.split())
        row(f"{rows:,}", f"{seconds:.2f}", f"{seconds / rows * 1e6:.2f}", f"{peak / 1024:,.0f}")


if __name__ == "__main__":
    measure(sys.argv[1]) if sys.argv[1:] else main()
