"""The `lawful` command. Each subcommand calls its `Workspace` twin and prints the result."""

from lawful_prereg.cli import authoring, reviewing  # noqa: F401  (They register the commands.)
from lawful_prereg.cli.base import main

__all__ = ["main"]
