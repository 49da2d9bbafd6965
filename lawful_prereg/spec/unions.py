"""One measurement on several models, as the single table that endpoints read."""

import itertools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lawful_prereg.spec.lock import TablePlan

MODEL = "model"


def table_name(measurement: str, model: str) -> str:
    """The name of the table that holds one model's rows, in a study of several models."""
    return f"{measurement}--{model}"


def readable(tables: dict[str, "TablePlan"]) -> dict[str, "TablePlan"]:
    """Map each measurement to the table that endpoints read. Where it ran on several models, their
    tables are put end to end, with the added key column `model`."""
    parts: dict[str, list[TablePlan]] = {}
    for name, table in sorted(tables.items()):
        parts.setdefault(table.part_of or name, []).append(table)
    return {name: _united(own) if own[0].part_of else own[0] for name, own in parts.items()}


def _united(parts: list["TablePlan"]) -> "TablePlan":
    """Put the tables of several models end to end.

    Their axes may differ, so the result has a single axis that lists every row.
    """
    first = parts[0]
    planned: dict[str, list[Any]] = {name: [] for name in (MODEL, *first.planned)}
    for part in parts:
        planned[MODEL] += [part.model] * part.rows
        cells = list(itertools.product(*(range(len(axis)) for axis in part.axes)))
        for number, axis in enumerate(part.axes):
            for name, values in (axis.keys | axis.labels).items():
                planned[name] += [values[cell[number]] for cell in cells]
    keys = {name: planned.pop(name) for name in (MODEL, *first.keys)}
    widest = {
        name: max((part.columns[name] for part in parts), key=lambda column: column.width or 0)
        for name in first.columns
    }
    # The lock's module imports this one, so its classes are reached through their instances.
    axis_class = type(first.axes[0])
    column_class = type(first.columns[first.keys[0]])
    return first.model_copy(
        update={
            "axes": [axis_class(keys=keys, labels=planned)],
            "columns": widest | {MODEL: column_class(type="string")},
            "design": first.design.with_repeats(MODEL),
        }
    )
