"""`python`: the user's own pinned function, called on each chunk of the planned rows."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.measure.planning import Planning, prompt_axis
from lawful_prereg.measure.table import declared_table
from lawful_prereg.spec.lock import Column, Table
from lawful_prereg.spec.measurements import Python


@dataclass(frozen=True)
class Call:
    """What the function is given. It returns a value for each row in each declared column."""

    rows: pl.DataFrame
    """This chunk's keys and labels."""
    texts: list[str]
    token_ids: list[list[int]]
    """Each row's prompt as rendered and as frozen, if the rows have prompts."""
    model: Path | None
    """The folder of the verified model."""
    dtype: str | None
    device: str
    seed: int
    """Depends on the study's seed, the measurement and the chunk alone."""
    arguments: dict[str, Any]
    files: dict[str, Path]
    read: Callable[[str], pl.DataFrame]
    """The sealed rows of something named in `reads`."""


def plan(spec: Python, planning: Planning) -> Table:
    fields: dict[str, Any] = {"provenance": "code", "use": "test"}
    first = []
    if spec.prompts:
        prompts, fields["use"] = planning.cohort(spec.cohort)
        first, fields["model"] = [prompt_axis(prompts)], planning.model["name"]
    table = declared_table(spec, first)
    pins = planning.pin_code(spec.file) | {name: planning.pin(name)[1] for name in spec.files}
    own = [name for name in spec.reads if "/" not in name]
    for name in own:
        if name not in planning.tables or planning.tables[name].provenance == "attached":
            computed = [n for n, t in planning.tables.items() if t.provenance != "attached"]
            raise InvalidInput(
                f"reads: nothing before it computes {show(name)}; {hint(name, computed)}"
            )
    earlier = {name: planning.pin_rows(*name.split("/", 1)) for name in spec.reads if "/" in name}
    if spec.prompts:
        if unknown := {*table.levels("donor")} - {item.id for item in planning.items}:
            raise InvalidInput(
                f"the key donor holds prompts' ids, and {show(min(map(str, unknown)))} is none; "
                "rename the key"
            )
        design = planning.design.with_repeats(*table.design.repeats)
        family = table.design.family if spec.family else design.family or table.design.family
        fields["design"] = design.model_copy(update={"family": family})
    fields["chunks"] = [*range(spec.chunk, table.rows, spec.chunk), table.rows]
    fields |= {"reads": own, "job": {"pins": pins, "earlier": earlier}}
    return table.model_copy(update=fields)


def checked(returned: Any, table: Table, rows: int) -> dict[str, list[Any]]:
    """The function's result as plain columns, if it is exactly what was declared."""
    if not isinstance(returned, Mapping) and not hasattr(returned, "columns"):
        raise InvalidInput(
            f"it returned a {type(returned).__name__}, not a mapping or a data frame"
        )
    names = sorted(returned if isinstance(returned, Mapping) else returned.columns)
    if names != table.values:
        raise InvalidInput(f"it returned the columns {show(names)}, not {show(table.values)}")
    columns = {}
    for name in names:
        try:
            cells = returned[name].tolist() if hasattr(returned[name], "tolist") else returned[name]
            columns[name] = [c.item() if hasattr(c, "item") else c for c in cells]
        except (TypeError, ValueError, RuntimeError):
            raise InvalidInput(f"{name} is not a sequence of single values") from None
        if len(columns[name]) != rows:
            raise InvalidInput(f"it returned {len(columns[name])} of {name} for {rows} rows")
        if wrong := [cell for cell in columns[name] if not _fits(cell, table.columns[name])]:
            wanted = table.columns[name].levels or table.columns[name].type
            raise InvalidInput(f"{name} holds {wrong[0]!r:.60}, and is declared as {show(wanted)}")
    return columns


def _fits(cell: Any, column: Column) -> bool:
    kinds = {"string": (str,), "boolean": (bool,), "integer": (int,), "number": (int, float)}
    if type(cell) not in kinds[column.type] or cell not in (column.levels or [cell]):
        return False
    return math.isfinite(cell) if type(cell) is float else type(cell) is str or abs(cell) < 2**53


def distance(table: Table, stored: pl.DataFrame, found: dict[str, list[Any]]) -> float:
    """Numbers are compared relative to their size, or to 1; all else must be equal."""
    gaps = [0.0]
    for name in table.values:
        if table.columns[name].type == "number":
            gap = np.abs(stored[name].to_numpy() - found[name]) / np.maximum(np.abs(found[name]), 1)
            gaps.append(float(gap.max()))
        elif stored[name].to_list() != found[name]:
            return math.inf
    return max(gaps)
