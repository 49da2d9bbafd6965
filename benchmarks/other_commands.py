"""The commands that verbs.py leaves out, as a whole process and through Python.

`amend`, `sign` and `timestamp` are timed on `heat`, and `attach` and `blind` on sets to be rated.
"""

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import shipped
from timing import header, row, seconds
from verbs import lawful, rounded

from lawful_prereg import Workspace

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.extend(str(Path(sys.path[0], part)) for part in ("audit", "workflow"))
import studies
from test_proofs import Authority
from test_rating import FAMILIES, RATING, SOURCE


def timer(workspace: Workspace, process: bool, verb: str, *given: object, **named: object) -> str:
    options = [f"--{name}={value}" for name, value in named.items()]
    if process:
        return rounded(seconds(partial(lawful, workspace, verb, *given, *options)))
    return rounded(seconds(partial(getattr(workspace, verb.replace("-", "_")), *given, **named)))


def times(folder: Path, url: str, process: bool) -> Iterator[tuple[str, str, str]]:
    root = folder / str(process)
    time = partial(timer, Workspace.init(root / "empty"), process)
    yield "init", "", time("init", root / "other")
    yield "new", "", time("new", "laws", "laws")
    yield "schema", "", time("schema", "protocol")
    yield "demo", "", time("demo", root / "demo")
    lens = Workspace(shipped.with_lens(folder / "lens", None))
    given = shipped.LENS, "jacobian", root / "hub"
    yield "export-lens", "3 fits", timer(lens, process, "export-lens", *given)
    for size in (1, 10):
        time = partial(timer, workspace := Workspace.init(root / str(size)), process)
        shipped.draft(workspace, "heat", size, None)
        workspace.freeze("heat")
        studies.edit_json(workspace.root / "protocols/heat.json", lambda p: p.update(seed=1))
        yield "amend", f"{size}x", time("amend", "heat", reason="Another seed")
        yield "sign", f"{size}x", time("sign", "heat", key=folder / "key")
        yield "timestamp", f"{size}x", time("timestamp", "heat", authority=url)
        keys = {"readout": [f"r{n}" for n in range(200 * size)], "family": FAMILIES}
        workspace.freeze(studies.write_study(workspace, "t", [SOURCE | {"keys": keys}, RATING], {}))
        pairs = [{"readout": r, "family": f} for r in keys["readout"] for f in FAMILIES]
        rows = [pair | {"text": f"words {n}"} for n, pair in enumerate(pairs)]
        file, sets = studies.write_csv(root / "d.csv", rows), f"{len(rows):,} sets"
        yield "attach", sets, time("attach", "t", "d", file)
        yield "blind", sets, time("blind", "t", "r", root / f"packet-{size}")


def main() -> None:
    os.environ["no_proxy"] = "127.0.0.1"
    with tempfile.TemporaryDirectory() as name:
        key = (folder := Path(name)) / "key"
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        (folder / "authority").mkdir()
        with Authority(folder / "authority") as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            both = [list(times(folder, server.url, process)) for process in (True, False)]
            server.shutdown()
    header("Command", "Size", "Process, s", "Python, s")
    for (verb, size, whole), (*_, inner) in zip(*both, strict=True):
        row(f"`{verb}`", size, whole, inner)


if __name__ == "__main__":
    main()
