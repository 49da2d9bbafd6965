"""What a measurement may ask of the planner, and helpers for describing its table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from lawful_prereg.errors import InvalidInput, show
from lawful_prereg.spec.base import MAX_ROWS, Labels
from lawful_prereg.spec.directions import Direction
from lawful_prereg.spec.lenses import FitLens
from lawful_prereg.spec.lock import Axis, Column, Design, PinnedLens, Table
from lawful_prereg.spec.measurements import ColumnType, Position
from lawful_prereg.spec.prompts import Answers, Item
from lawful_prereg.spec.protocol import Use

CHUNK_TOKENS = 2048
_REPEATS = ("layer", "layer.depth", "dose", "position", "lens", "lens.fit", "direction.fit", "fit")
AnswerIds = list[list[list[int]]]
"""The tokens of each positive answer, and of each negative one."""


@dataclass(frozen=True)
class Prompt:
    item: Item
    text: str
    """As the tokenizer gets it, after any chat template."""
    ids: tuple[int, ...]
    start: int
    stop: int
    """The span of `ids` that spells the text. Around it are tokens that the tokenizer added."""


class Record(NamedTuple):
    """Of a corpus."""

    number: int
    text: str
    ids: tuple[int, ...]


class Planning(Protocol):
    design: Design
    items: list[Item]
    tables: dict[str, Table]
    """Of the measurements before this one."""
    model: dict[str, Any]
    """Its `name` in the study, `blocks`, `width`, `heads`, `vocabulary`, `context` and `ends`."""

    def cohort(self, name: str | None) -> tuple[list[Prompt], Use]:
        """Its prompts in the order of their token ids, which puts common prefixes together."""

    def pin(self, file: str) -> tuple[Path, str]:
        """A file of the workspace, and its digest."""

    def pin_code(self, file: str) -> dict[str, str]:
        """The digests of a Python file and of the local files that it imports."""

    def pin_rows(self, study: str, measurement: str) -> str: ...

    def layers(self, name: str) -> list[int]: ...

    def layer_axis(self, name: str) -> Axis: ...

    def heads(self, sites: Sequence[str], heads: list[int] | None) -> list[int]:
        """The query heads meant, if `head` is among the sites, all of which the model must have."""

    def answer_ids(
        self, measurement: str, prompts: list[Prompt], answers: list[Answers]
    ) -> list[AnswerIds]:
        """The tokens of each prompt's answers. Doubtful ones are flagged for the measurement."""

    def spell(self, ids: Sequence[int]) -> str:
        """The text of some tokens."""

    def positions(self, prompts: list[Prompt], position: Position) -> list[range]: ...

    def pieces(self, ids: list[int]) -> list[str]: ...

    def term(self, term: str) -> list[int]: ...

    def directions(
        self, names: list[str], layers: list[int], site: str
    ) -> list[tuple[Direction, Any]]:
        """The named recipes and those that they build on, in order, each with what it resolved."""

    def lens(self, name: str, layers: list[int]) -> PinnedLens:
        """It must have these layers."""

    def offer_lens(self, spec: FitLens, table: Table) -> None:
        """Make a fit known to the measurements after it."""

    def corpus_records(self, spec: FitLens) -> tuple[list[list[Record]], dict[str, Any]]:
        """Each fit's records, and the corpus's digests."""


def computed_table(
    planning: Planning, axes: list[Axis], values: Mapping[str, ColumnType | Column], **fields: Any
) -> Table:
    planned = [name for axis in axes for name in (*axis.keys, *axis.labels)]
    design = planning.design if "prompt" in planned else Design()
    doses: dict[str, ColumnType] = {"dose": "number"} if "dose" in planned else {}
    return Table(
        axes=axes,
        columns=describe_columns(axes, {**doses, **values}),
        design=design.with_repeats(*(name for name in planned if name in _REPEATS)),
        provenance="computed",
        model=planning.model["name"],
        chunks=fields.pop("chunks", []),
        **fields,
    )


def prompt_axis(prompts: Sequence[Prompt], key: str = "prompt") -> Axis:
    """The prompts, which may repeat, with their labels."""
    labels = labelled_axis(key, dict(enumerate(prompt.item.labels for prompt in prompts))).labels
    return Axis(keys={key: [prompt.item.id for prompt in prompts]}, labels=labels)


def labelled_axis(key: str, entries: Mapping[Any, Labels]) -> Axis:
    """Levels of one key column, with their labels as `key.label`."""
    names = sorted({name for labels in entries.values() for name in labels})
    return Axis(
        keys={key: list(entries)},
        labels={f"{key}.{n}": [labels.get(n) for labels in entries.values()] for n in names},
    )


def describe_columns(
    axes: Sequence[Axis], declared: Mapping[str, ColumnType | Column]
) -> dict[str, Column]:
    """Every column's type: as declared, or else as its planned values show."""
    rows = 1
    for axis in axes:
        rows *= len(axis)
    if rows > MAX_ROWS:
        raise InvalidInput(f"it would have {rows:,} rows; the limit is {MAX_ROWS:,}")
    planned = {name: values for axis in axes for name, values in (axis.keys | axis.labels).items()}
    found = {
        name: type_of(name, values) for name, values in planned.items() if name not in declared
    }
    return {
        name: kind if isinstance(kind, Column) else Column(type=kind)
        for name, kind in (found | dict(declared)).items()
    }


def type_of(name: str, values: Sequence[Any]) -> ColumnType:
    examples = {type(value): value for value in values if value is not None}
    kinds: list[tuple[set[type], ColumnType]] = [
        ({str}, "string"),
        ({bool}, "boolean"),
        ({int}, "integer"),
        ({int, float}, "number"),
    ]
    for types, kind in kinds:
        if examples.keys() <= types:
            return kind
    raise InvalidInput(f"{name} mixes types, as in {show(list(examples.values()))}; use one")


def common(one: tuple[int, ...], other: tuple[int, ...]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(one), len(other)))


def distinct_prefixes(prompts: Sequence[Prompt]) -> int:
    ids = [prompt.ids for prompt in prompts]
    return sum(map(len, ids)) - sum(map(common, ids, ids[1:]))


def budget(length: int, cost: int) -> int:
    """The tokens that a chunk may compute. More for a long prompt, which each chunk rereads."""
    return max(CHUNK_TOKENS, min(8 * length, 8 * CHUNK_TOKENS), length + cost, length * 9 // 8)


def cut_chunks(prompts: Sequence[Prompt], rows_each: int, row_costs: Sequence[int]) -> list[int]:
    """Where chunks end, for a table in which each prompt has `rows_each` consecutive rows.

    A chunk's size is the tokens that it computes: its distinct prefixes, and each row's own.
    A prompt's rows stay together unless they are too many for any chunk.
    """
    ends, used, done = [], 0, 0
    previous: tuple[int, ...] = ()
    for prompt, cost in zip(prompts, row_costs, strict=True):
        length = len(prompt.ids)
        room, shared = budget(length, cost), common(previous, prompt.ids)
        if used and used + length - shared + rows_each * cost > room:
            ends.append(done)
            used = shared = 0
        fit = rows_each if used else (room - length) // cost
        ends += range(done + fit, done + rows_each, fit)
        used += length - shared + ((rows_each - 1) % fit + 1) * cost
        previous, done = prompt.ids, done + rows_each
    return [*ends, done]
