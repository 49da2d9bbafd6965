"""Quick commands stay quick because they import none of the heavy libraries."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import sys
sys.modules.update(torch=None, polars=None, numpy=None)
from lawful_prereg.cli import main
main(sys.argv[1:])
"""


@pytest.mark.parametrize(("command", "shown"), [("--help", "freeze"), ("status", "analyzed")])
def test_a_quick_command_needs_no_array_library(command, shown):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, command],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert shown in done.stdout
