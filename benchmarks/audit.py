"""`lawful audit` of 1 GB of records beside `sha256sum` of them, each as a whole process.

The records are 16 Parquet tables of 250,000 rows and 33 columns of random float64. The audit also
rebuilds the analysis, so it is timed with an endpoint on one table and with one on each.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import best_of, header, row

from lawful_prereg import Workspace
from lawful_prereg.seal.canonical import digest_bytes
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import StudyPaths
from lawful_prereg.store.records import Records

TABLES, SIDE, COLUMNS = [f"t{i}" for i in range(16)], 500, [f"v{i}" for i in range(33)]


def write_draft(root: Path, analyzed: list[str]) -> None:
    table = {
        "kind": "table",
        "columns": {"unit": "integer", "trial": "integer"} | dict.fromkeys(COLUMNS, "number"),
        "keys": {"unit": list(range(SIDE)), "trial": list(range(SIDE))},
    }
    mean = {"role": "secondary", "value": "v0", "steps": [{"step": "mean", "by": ["unit"]}]}
    mean |= {"unit": "unit", "statistic": {"method": "mean"}}
    items = [mean | {"id": name, "from": name} for name in analyzed]
    protocol = {"kind": "protocol", "format": 1, "title": "Large", "hypothesis": "None", "seed": 0}
    protocol |= {"role": "exploratory", "manifests": {"endpoints": ["manifests/e.json"]}}
    protocol["measurements"] = [table | {"id": name} for name in TABLES]
    (root / "protocols/s.json").write_text(json.dumps(protocol))
    manifest = {"kind": "endpoints", "format": 1, "items": items}
    (root / "manifests/e.json").write_text(json.dumps(manifest))


def compare(root: Path, analyzed: list[str]) -> None:
    workspace, rng = Workspace.init(root), np.random.default_rng(0)
    write_draft(workspace.root, analyzed)
    workspace.freeze("s")
    history = History(StudyPaths(workspace.root, "s"))
    for name in TABLES:
        values = {column: rng.random(SIDE**2) for column in COLUMNS}
        Records(history, name).attach(values, digest_bytes(b""), {"code": "benchmark"})
    workspace.analyze("s")
    files = list(history.committed())

    def timed(*command: object) -> object:
        return lambda: subprocess.run([*map(str, command)], check=True, capture_output=True)

    audit, plain = best_of(
        timed(sys.executable, "-m", "lawful_prereg", "-C", root, "audit"),
        timed("sha256sum", *files),
        rounds=2,
    )
    size = f"{sum(file.stat().st_size for file in files) / 1e9:.2f} GB"
    row(size, len(analyzed), f"{audit:.1f} s", f"{plain:.1f} s", f"{audit / plain:.2f}x")


if __name__ == "__main__":
    header("Records", "Tables analyzed", "Audit", "sha256sum", "Ratio")
    for analyzed in (TABLES[:1], TABLES):
        with tempfile.TemporaryDirectory() as folder:
            compare(Path(folder), analyzed)
