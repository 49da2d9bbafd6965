"""One measurement on several models, as the single table that endpoints read."""

import itertools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lawful_prereg.spec.lock import Table

MODEL = "model"


def table_name(measurement: str, model: str) -> str:
    return f"{measurement}--{model}"


def readable(tables: dict[str, "Table"]) -> dict[str, "Table"]:
    """Each measurement's table. Several models' are put end to end, under the key `model`."""
    parts: dict[str, list[Table]] = {}
    for name, table in sorted(tables.items()):
        parts.setdefault(table.part_of or name, []).append(table)
    return {name: _united(own) if own[0].part_of else own[0] for name, own in parts.items()}


def _united(parts: list["Table"]) -> "Table":
    planned: dict[str, list[Any]] = {name: [] for name in (MODEL, *parts[0].planned)}
    for part in parts:
        planned[MODEL] += [part.model] * part.rows
        cells = list(itertools.product(*(range(len(axis)) for axis in part.axes)))
        for number, axis in enumerate(part.axes):
            for name, values in (axis.keys | axis.labels).items():
                planned[name] += [values[cell[number]] for cell in cells]
    first = parts[0]
    keys = {name: planned.pop(name) for name in (MODEL, *first.keys)}
    widest = {
        n: max((p.columns[n] for p in parts), key=lambda c: c.width or 0) for n in first.columns
    }
    return first.model_copy(
        update={
            "axes": [type(first.axes[0])(keys=keys, labels=planned)],
            "columns": widest | {MODEL: type(widest[first.keys[0]])(type="string")},
            "design": first.design.with_repeats(MODEL),
        }
    )
