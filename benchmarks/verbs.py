"""Timing a study from draft to bundle, through Python or as one `lawful` process for each verb."""

import subprocess
import sys
from functools import partial

from timing import seconds

from lawful_prereg import Workspace

VERBS = ("check", "freeze", "run", "analyze", "status", "diff", "audit", "replay", "report")
VERBS += ("export", "bundle")


def lawful(workspace: Workspace, *words: object) -> None:
    command = [sys.executable, "-m", "lawful_prereg", "-C", workspace.root, *words]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)


def timed(workspace: Workspace, study: str, table: str, process: bool) -> list[str]:
    """The seconds of each verb, as text."""
    more = {
        "export": (table, workspace.root / "rows.parquet"),
        "bundle": (workspace.root / "s.zip",),
    }

    def call(verb: str) -> None:
        given, trusting = (study, *more.get(verb, ())), verb == "replay"
        if process:
            lawful(workspace, verb, *given, *["--trust-code"] * trusting)
        else:
            getattr(workspace, verb)(*given, **{"trust_code": True} if trusting else {})

    return [rounded(seconds(partial(call, verb))) for verb in VERBS]


def rounded(time: float) -> str:
    return f"{time:.{int(time < 9.95)}f}"
