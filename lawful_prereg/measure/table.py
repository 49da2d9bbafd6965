"""`table`: values gathered elsewhere. Its columns and keys are frozen; it needs no model."""

from typing import Any

from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.measure.planning import Planning, describe_columns, labelled_axis, type_of
from lawful_prereg.spec.base import Scalar, repeated
from lawful_prereg.spec.lock import Axis, Column, Design, TablePlan
from lawful_prereg.spec.measurements import Attached, ColumnType, Declared
from lawful_prereg.spec.prompts import as_text

_REPEATS = ("layer", "dose", "fit", "order", "answer_order")


def plan(spec: Attached, planning: Planning) -> TablePlan:
    """Plan the declared rows as one chunk, which `lawful attach` stores."""
    table = declared_table(spec, [])
    return table.model_copy(update={"chunks": [table.rows]})


def declared_table(spec: Declared, leading_axes: list[Axis]) -> TablePlan:
    """A table of the spec's declared rows, repeated for each row of the `leading_axes`.

    It is marked as attached and has no chunks yet.
    """
    declared = {name: _column(name, kind) for name, kind in spec.columns.items()}
    if twice := repeated(name.strip().casefold() for name in declared):
        raise InvalidInput(f"columns: several are named {show(twice[0])} but for case or spaces")
    # Listed rows make one axis of all the keys. Crossed keys make one axis each.
    if spec.rows:
        keys_by_axis = [_listed_keys(spec)]
    else:
        keys_by_axis = [{key: levels} for key, levels in sorted((spec.keys or {}).items())]
    keys = {key: values for of_axis in keys_by_axis for key, values in of_axis.items()}
    for key, values in keys.items():
        _check_key(key, values, declared)
    if not declared.keys() - keys.keys():
        raise InvalidInput("columns: all are keys, so there is no value")
    _check_labelled_levels(spec, keys)
    own_axes = [Axis(keys=of_axis, labels=_labels(spec, of_axis)) for of_axis in keys_by_axis]
    axes = leading_axes + own_axes
    planned = [name for axis in axes for name in (*axis.keys, *axis.labels)]
    if twice := repeated(planned):
        raise InvalidInput(f"the key {twice[0]} is also a label, or the prompts' own; rename it")
    if clash := sorted((set(planned) - keys.keys()) & declared.keys()):
        raise InvalidInput(f"{clash[0]} is both a column and a label")
    design = _design(spec, planned)
    return TablePlan(
        axes=axes,
        columns=describe_columns(axes, declared),
        design=design,
        provenance="attached",
        chunks=[],
    )


def _column(name: str, declared: ColumnType | list[Scalar]) -> Column:
    """A column that is declared by its type, or by its allowed values."""
    if isinstance(declared, str):
        return Column(type=declared)
    return Column(type=type_of(name, declared), levels=declared)


def _check_labelled_levels(spec: Declared, keys: dict[str, list[Any]]) -> None:
    """Refuse labels for a key column, or a level of one, that is not among `keys`."""
    for key, levels in spec.labels.items():
        if key not in keys:
            raise InvalidInput(f"labels: {show(key)} is no key column; {hint(key, keys)}")
        known = set(map(as_text, keys[key]))
        if unknown := sorted(levels.keys() - known):
            raise InvalidInput(
                f"labels.{key}: no level {show(unknown[0])}; {hint(unknown[0], known)}"
            )


def _design(spec: Declared, planned: list[str]) -> Design:
    """Find the repeat and family columns among the `planned` keys and labels. The label
    `key.name` also answers to `name`."""

    def named(name: str) -> list[str]:
        return [column for column in planned if name in (column, column.partition(".")[2])]

    for name in [*spec.repeats, spec.family] if spec.family else spec.repeats:
        if not named(name):
            raise InvalidInput(f"{show(name)} is no key or label; {hint(name, planned)}")
    repeats = {column for name in (*_REPEATS, *spec.repeats) for column in named(name)}
    families = named(spec.family or "family")
    return Design(repeats=sorted(repeats), family=families[0] if families else None)


def _listed_keys(spec: Declared) -> dict[str, list[Any]]:
    """The spec's listed `rows`, as a column for each key."""
    rows = spec.rows or []
    keys = sorted(rows[0])
    if not keys or any(sorted(row) != keys for row in rows):
        raise InvalidInput("rows: each must give the same key columns")
    if twice := repeated(tuple(row[key] for key in keys) for row in rows):
        raise InvalidInput(f"rows: {show(twice[0])} is listed twice")
    return {key: [row[key] for row in rows] for key in keys}


def _check_key(key: str, values: list[Any], declared: dict[str, Column]) -> None:
    """Require that a key is a declared column, with values of its type and no outer spaces."""
    if key not in declared:
        raise InvalidInput(f"the key {show(key)} is not in columns; {hint(key, declared)}")
    found = type_of(key, values)
    column = declared[key]
    if found != column.type and (found, column.type) != ("integer", "number"):
        raise InvalidInput(f"the key {key} is declared as {column.type}, but has {show(values[0])}")
    if padded := [v for v in values if isinstance(v, str) and (v != v.strip() or not v)]:
        raise InvalidInput(f"the key {key} has the level {show(padded[0])}; drop the outer spaces")


def _labels(spec: Declared, keys: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """The label columns, named `key.label`, of an axis with these key columns."""
    labels: dict[str, list[Any]] = {}
    for key in sorted(keys.keys() & spec.labels.keys()):
        by_level = spec.labels[key]
        by_row = {row: by_level.get(as_text(level), {}) for row, level in enumerate(keys[key])}
        labels |= labelled_axis(key, by_row).labels
    return labels
