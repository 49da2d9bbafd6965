"""`table`: values gathered elsewhere. Its columns and keys are frozen; it needs no model."""

from typing import Any

from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.measure.planning import Planning, describe_columns, labelled_axis, type_of
from lawful_prereg.spec.base import repeated
from lawful_prereg.spec.lock import Axis, Column, Design, Table
from lawful_prereg.spec.measurements import Attached, Declared
from lawful_prereg.spec.prompts import as_text

_REPEATS = ("layer", "dose", "fit", "order", "answer_order")


def plan(spec: Attached, planning: Planning) -> Table:
    table = declared_table(spec, [])
    return table.model_copy(update={"chunks": [table.rows]})


def declared_table(spec: Declared, first: list[Axis]) -> Table:
    """The declared rows, within each of the rows of any axes that come `first`."""
    declared = {
        name: Column(type=kind)
        if isinstance(kind, str)
        else Column(type=type_of(name, kind), levels=kind)
        for name, kind in spec.columns.items()
    }
    if twice := repeated(name.strip().casefold() for name in declared):
        raise InvalidInput(f"columns: several are named {show(twice[0])} but for case or spaces")
    groups = (
        [_listed(spec)] if spec.rows else [{k: v} for k, v in sorted((spec.keys or {}).items())]
    )
    keys = {key: values for group in groups for key, values in group.items()}
    for key, values in keys.items():
        _check_key(key, values, declared)
    if not declared.keys() - keys.keys():
        raise InvalidInput("columns: all are keys, so there is no value")
    for key, levels in spec.labels.items():
        if key not in keys:
            raise InvalidInput(f"labels: {show(key)} is no key column; {hint(key, keys)}")
        if unknown := sorted(levels.keys() - (known := set(map(as_text, keys[key])))):
            raise InvalidInput(
                f"labels.{key}: no level {show(unknown[0])}; {hint(unknown[0], known)}"
            )
    axes = first + [Axis(keys=group, labels=_labels(spec, group)) for group in groups]
    planned = [name for axis in axes for name in (*axis.keys, *axis.labels)]
    if twice := repeated(planned):
        raise InvalidInput(f"the key {twice[0]} is also a label, or the prompts' own; rename it")
    if clash := sorted({*planned} - keys.keys() & declared.keys()):
        raise InvalidInput(f"{clash[0]} is both a column and a label")

    def named(name: str) -> list[str]:
        return [column for column in planned if name in (column, column.partition(".")[2])]

    for name in (*spec.repeats, *filter(None, [spec.family])):
        if not named(name):
            raise InvalidInput(f"{show(name)} is no key or label; {hint(name, planned)}")
    design = Design(
        repeats=sorted({column for name in (*_REPEATS, *spec.repeats) for column in named(name)}),
        family=next(iter(named(spec.family or "family")), None),
    )
    return Table(
        axes=axes,
        columns=describe_columns(axes, declared),
        design=design,
        provenance="attached",
        chunks=[],
    )


def _listed(spec: Declared) -> dict[str, list[Any]]:
    rows = spec.rows or []
    keys = sorted(rows[0])
    if not keys or any(sorted(row) != keys for row in rows):
        raise InvalidInput("rows: each must give the same key columns")
    if twice := repeated(tuple(row[key] for key in keys) for row in rows):
        raise InvalidInput(f"rows: {show(twice[0])} is listed twice")
    return {key: [row[key] for row in rows] for key in keys}


def _check_key(key: str, values: list[Any], declared: dict[str, Column]) -> None:
    if key not in declared:
        raise InvalidInput(f"the key {show(key)} is not in columns; {hint(key, declared)}")
    found, column = type_of(key, values), declared[key]
    if found != column.type and (found, column.type) != ("integer", "number"):
        raise InvalidInput(f"the key {key} is declared as {column.type}, but has {show(values[0])}")
    if padded := [v for v in values if isinstance(v, str) and (v != v.strip() or not v)]:
        raise InvalidInput(f"the key {key} has the level {show(padded[0])}; drop the outer spaces")


def _labels(spec: Declared, group: dict[str, list[Any]]) -> dict[str, list[Any]]:
    labels: dict[str, list[Any]] = {}
    for key in sorted(group.keys() & spec.labels.keys()):
        rows = {row: spec.labels[key].get(as_text(v), {}) for row, v in enumerate(group[key])}
        labels |= labelled_axis(key, rows).labels
    return labels
