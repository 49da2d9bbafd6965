"""`import`: a table of prompts as a prompts manifest."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lawful_prereg.errors import InvalidInput, Problems, hint, show
from lawful_prereg.measure.planning import type_of
from lawful_prereg.seal.canonical import loads, pretty
from lawful_prereg.seal.layout import checked_name, write_whole
from lawful_prereg.spec.base import Scalar, parse, repeated
from lawful_prereg.spec.prompts import PromptsManifest, as_text
from lawful_prereg.store.cells import inferred, typed
from lawful_prereg.store.tabular import Rows, fold, read_rows


@dataclass(frozen=True)
class Columns:
    """Which column holds what. The other scalar columns become labels."""

    text: str
    id: str | None = None
    positive: str | None = None
    negative: str | None = None
    tracked: str | None = None
    where: Mapping[str, Scalar] = field(default_factory=dict)


def import_prompts(
    root: Path, file: Path, name: str, columns: Columns, render: str, items: str | None, force: bool
) -> dict[str, Any]:
    target = f"manifests/{checked_name(name, 'name')}.prompts.json"
    if (columns.positive is None) != (columns.negative is None):
        raise InvalidInput("give both the positive and the negative column, or neither")
    problems = Problems()
    with problems.at(file.name):
        wanted = [columns.text, *filter(None, (columns.id, columns.positive, *columns.where))]
        rows = _filtered(read_rows(file, wanted, items), columns.where)
        prompts, labels, left_out = _items(rows, columns)
        manifest = {"kind": "prompts", "format": 1, "render": render, "items": prompts}
        data = pretty(manifest)
        parse(PromptsManifest, loads(data.decode(), "the manifest"), "the manifest")
    problems.found = [
        text.replace(f"{file.name}: " * 2, f"{file.name}: ") for text in problems.found
    ]
    problems.raise_any()
    if (root / target).exists() and not force and (root / target).read_bytes() != data:
        raise InvalidInput(f"{target} exists; choose another --name, or replace it with --force")
    write_whole(root / target, data)
    return {"manifest": target, "prompts": len(prompts), "labels": labels, "left_out": left_out}


def _filtered(rows: Rows, where: Mapping[str, Scalar]) -> Rows:
    for name, wanted in where.items():
        cells = [as_text(cell).strip() for cell in rows.columns[rows.column(name)]]
        kept = [row for row, cell in enumerate(cells) if fold(cell) == fold(as_text(wanted))]
        if not kept:
            raise InvalidInput(
                f"no row has {name} = {show(wanted)}; {hint(wanted, sorted({*cells}))}"
            )
        if len(spellings := {cells[row] for row in kept}) > 1:
            raise InvalidInput(f"{name} is spelt as {show(sorted(spellings))}; make it one way")
        rows = rows.keep(kept)
    return rows


def _items(rows: Rows, columns: Columns) -> tuple[list[dict[str, Any]], list[str], list[str]]:
    given = (
        columns.text,
        columns.id or rows.find("id"),
        columns.positive,
        columns.negative,
        columns.tracked,
    )
    text, id_, positive, negative, tracked = (name and rows.column(name) for name in given)
    count = len(rows.places)
    ids = typed(rows, id_, "string") if id_ else [f"p{row + 1:04}" for row in range(count)]
    if twice := repeated(ids):
        row = len(ids) - 1 - ids[::-1].index(twice[0])
        raise InvalidInput(f"{rows.place(row)}: the id {show(twice[0])} is there already")
    others = [name for name in rows.columns if name not in (text, id_, positive, negative, tracked)]
    labels, left_out = _labels(rows, others)

    def literal(column: Any, row: int) -> str:
        if not isinstance(cell := rows.columns[column][row], str) or not cell.strip():
            raise InvalidInput(
                f"{rows.place(row)}: {column} has no text (found {show(cell)}); fill it in, or "
                "leave such rows out with --where"
            )
        return cell

    items = []
    for row, name in enumerate(ids):
        item: dict[str, Any] = {"id": name}
        said = rows.columns[str(text)][row]
        item |= {"messages": said} if isinstance(said, list) else {"text": literal(text, row)}
        item["labels"] = {n: cells[row] for n, cells in labels.items() if cells[row] is not None}
        if positive:
            item["answers"] = {
                "positive": literal(positive, row),
                "negative": literal(negative, row),
            }
        if tracked and (terms := rows.columns[tracked][row]):
            listed = terms.replace(";", ",").split(",") if isinstance(terms, str) else None
            item["tracked"] = [t.strip() for t in listed if t.strip()] if listed else terms
        items.append(item)
    return items, list(labels), left_out


def _labels(rows: Rows, names: list[str]) -> tuple[dict[str, list[Any]], list[str]]:
    """Names are put in lower case with `_` for spaces, unless two would then be the same."""
    uses, labels, left_out = Counter(map(fold, names)), {}, []
    for name in names:
        cells = inferred(rows, name) if rows.separator else rows.columns[name]
        if not name.strip() or any(
            type(c) not in (str, int, float, bool, type(None)) for c in cells
        ):
            left_out.append(name)
        elif any(cell is not None for cell in cells):
            type_of(name, cells)
            if any(cell != cell or cell in (float("inf"), float("-inf")) for cell in cells):
                raise InvalidInput(f"{name} holds a number that is not finite; make it null")
            labels[fold(name) if uses[fold(name)] == 1 else name] = cells
    return dict(sorted(labels.items())), left_out
