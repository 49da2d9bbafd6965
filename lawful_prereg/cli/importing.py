"""The command that makes a prompts manifest from a table."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from lawful_prereg.cli.base import FILE, command, workspace
from lawful_prereg.errors import InvalidInput
from lawful_prereg.text import Json


def _imported(done: Json) -> Iterator[str]:
    yield f"Wrote {done['prompts']:,} prompts to {done['manifest']}"
    yield f"Labels: {', '.join(done['labels']) or 'none'}"
    if done["left_out"]:
        yield f"Left out, since they hold lists or objects: {', '.join(done['left_out'])}"


@command(_imported, "import")
@click.argument("file", type=FILE)
@click.option("--name", required=True, help="Write manifests/NAME.prompts.json.")
@click.option("--text", required=True, metavar="COL", help="The column that holds the prompt.")
@click.option("--id", metavar="COL", help="By default the column `id`, or else the row's number.")
@click.option("--render", type=click.Choice(["plain", "chat"]), default="plain", show_default=True)
@click.option("--where", multiple=True, metavar="COL=VALUE", help="Keep only these rows.")
@click.option("--items", metavar="PATH", help="In JSON, the list to read, such as families.cases.")
@click.option("--positive", metavar="COL", help="Each prompt's positive answer.")
@click.option("--negative", metavar="COL", help="Each prompt's negative answer.")
@click.option("--tracked", metavar="COL", help="Each prompt's tracked terms.")
@click.option("--force", is_flag=True, help="Replace the manifest if it exists.")
def import_(file: Path, where: tuple[str, ...], **options: Any) -> Json:
    """Make a prompts manifest from CSV, TSV, JSON, JSONL or Parquet."""
    filters = dict(entry.split("=", 1) for entry in where if "=" in entry)
    if len(filters) < len(where):
        raise InvalidInput("--where: give COL=VALUE, once for each column")
    return workspace().import_prompts(file, where=filters, **options)
