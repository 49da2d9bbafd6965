"""Whole commands beside `python -c "import torch"`, in the repository's own workspace."""

import subprocess
import sys
from functools import partial
from pathlib import Path

from timing import best_of, header, row

COMMANDS = {"--help": 1 / 5, "status heat": 1 / 3, "status": 1 / 3}


def call(*command: str) -> None:
    subprocess.run(
        [sys.executable, *command], cwd=Path(__file__).parents[1], check=True, capture_output=True
    )


def main() -> None:
    jobs = [partial(call, "-m", "lawful_prereg", *command.split()) for command in COMMANDS]
    torch, *ours = best_of(partial(call, "-c", "import torch"), *jobs)
    header("Command", "Seconds", f"Share of importing torch ({torch:.2f} s)", "Goal")
    for (command, goal), seconds in zip(COMMANDS.items(), ours, strict=True):
        row(f"`lawful {command}`", f"{seconds:.2f}", f"{seconds / torch:.2f}", f"{goal:.2f}")


if __name__ == "__main__":
    main()
