"""The `lawful` command. Each subcommand calls its `Workspace` twin and prints the result."""

from lawful_prereg.cli import authoring, importing, rating, reporting, reviewing  # noqa: F401  (They register commands.)
from lawful_prereg.cli.base import main

__all__ = ["main"]
