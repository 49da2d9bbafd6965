"""What the steps of one endpoint share, and what they leave for the design checks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

from lawful_prereg.endpoints.matching import matches, split_match
from lawful_prereg.endpoints.sheet import VALUE, Sheet, first_rows, group_ids, is_constant
from lawful_prereg.errors import InvalidInput, hint, show
from lawful_prereg.spec.lock import Lock, Table
from lawful_prereg.spec.steps import Pipeline, Where
from lawful_prereg.stats import METHODS
from lawful_prereg.stats.arrays import Floats, Ints
from lawful_prereg.stats.stream import Stream


@dataclass(frozen=True)
class Comparison:
    """A place where an endpoint tells rows apart by a label, or by whether two labels agree."""

    sheet: Sheet
    column: str
    other: str | None = None
    pipeline: str = ""
    """The path of the join that it lies in, if any."""


def _by_design(sheet: Sheet, pipeline: Pipeline) -> Sheet:
    """The rows that the opening `where` steps keep, whatever the data."""
    for step in pipeline.steps:
        if not isinstance(step, Where):
            break
        sheet = sheet.rows(matches(sheet, split_match(sheet, step.match)[0]))
    return sheet


@dataclass
class Context:
    tables: Mapping[str, Table]
    load: Callable[[str], pl.DataFrame]
    """A measurement's rows with their labels, sorted by key."""
    carried: dict[str, list[str]]
    """Step to the columns that its groups keep. A rehearsal fills this in; an analysis obeys it."""
    simulation: Stream | None = None
    """Set in a rehearsal, where whatever depends on the data is made up."""
    texts: Mapping[str, str] = field(default_factory=dict)
    """Each prompt's words, without any chat template, by id."""
    cohorts: Mapping[str, list[str]] = field(default_factory=dict)
    """Each cohort's prompt ids."""
    methods: Mapping[str, int] = field(default_factory=METHODS.copy)
    """The version of each method, as the lock records it."""
    quick: bool = False
    """Set where a rule is run many times over: large nulls are sampled, never enumerated."""
    apart: tuple[str, ...] = ()
    """Columns that every step keeps apart: the curve's, and the null draw."""
    moving: dict[str, str] = field(default_factory=dict)
    """Labels that a structured null moves, each with its entity."""
    step: str = ""
    columns: dict[str, list[str]] = field(default_factory=dict)
    excluded: dict[str, int] = field(default_factory=dict)
    """Step to the number of rows that it dropped because of their data."""
    comparisons: list[Comparison] = field(default_factory=list)

    @classmethod
    def of(cls, lock: Lock, load: Callable[[str], pl.DataFrame], name: str) -> "Context":
        """For the analysis of one endpoint or selection."""
        texts = {item.id: item.content for item in lock.prompts}
        return cls(lock.readable, load, lock.carried[name], None, texts, lock.cohorts, lock.methods)

    def source(self, pipeline: Pipeline) -> Sheet:
        if pipeline.from_ not in self.tables:
            name = pipeline.from_
            raise InvalidInput(f"from: no measurement {show(name)}; {hint(name, self.tables)}")
        frame, planned = self.load(pipeline.from_), self.tables[pipeline.from_].planned
        sheet = Sheet(frame, frozenset(planned))
        value = sheet.frame[sheet.column(pipeline.value)]
        if value.has_nulls():
            _by_design(sheet, pipeline).complete(value.name)
        frame = frame.drop(pl.selectors.array())
        frame = frame.rename({VALUE: f"{pipeline.from_}.{VALUE}"}, strict=False)
        levels = {
            name: column.levels for name, column in self.tables[pipeline.from_].columns.items()
        }
        levels[VALUE] = levels[value.name]
        sheet = replace(sheet, frame=frame, levels=levels)
        if value.dtype == pl.Array:
            return sheet.with_vectors(np.asarray(value.to_numpy(), dtype=np.float64))
        value = value if value.dtype == pl.String else value.cast(pl.Float64)
        return replace(sheet, frame=frame.with_columns(value.alias(VALUE)))

    def kept_apart(self, sheet: Sheet) -> list[str]:
        return sheet.keys(name for name in self.apart if sheet.find(name))

    def groups(self, sheet: Sheet, by: list[str]) -> tuple[list[str], Ints]:
        columns = sheet.keys([*self.kept_apart(sheet), *by])
        return columns, group_ids(sheet.frame, columns)

    def collapse(self, sheet: Sheet, columns: list[str], ids: Ints, values: Floats) -> Sheet:
        """One row for each group, with the keys and labels that the design keeps constant in it."""
        first = first_rows(ids)
        if self.simulation and self.step not in self.carried:
            others = sorted(sheet.planned - {*columns})
            same = {c for c in others if is_constant(sheet.frame[c], ids, first)} | {*columns}
            self.carried[self.step] = [
                c for c in others if c in same and self.moving.get(c, c) in same
            ]
        carried = [c for c in self.carried[self.step] if c in sheet.frame.columns]
        kept = list(dict.fromkeys(columns + carried))
        frame = sheet.frame.select(kept)[first] if kept else pl.DataFrame({VALUE: [0.0]})
        lost = sheet.lost | (set(sheet.frame.columns) - {*kept, VALUE})
        merged = Sheet(frame, frozenset(kept), lost)
        return merged.with_vectors(values) if values.ndim == 2 else merged.with_data(values)

    def compare(self, sheet: Sheet, column: str, other: str | None = None) -> None:
        if not self.simulation:
            return
        others = [other]
        if other is None and (bare := column.partition(".")[2]):
            # Reading one label of two entities in turn compares them, as their product does.
            earlier = (c.column for c in self._standing(sheet) if c.other is None)
            others += sorted({c for c in earlier if c != column and c.partition(".")[2] == bare})
        self.comparisons += [Comparison(sheet, column, each, self._pipeline) for each in others]

    def narrowed(self, sheet: Sheet) -> Sheet:
        """Dropping rows can alias a label that an earlier step compared."""
        compared = dict.fromkeys((c.column, c.other) for c in self._standing(sheet))
        self.comparisons += [Comparison(sheet, *pair, self._pipeline) for pair in compared]
        return sheet

    @property
    def _pipeline(self) -> str:
        return self.step.rpartition(".")[0]

    def _standing(self, sheet: Sheet) -> list[Comparison]:
        """This pipeline's comparisons whose labels the sheet still has."""
        return [
            c
            for c in self.comparisons
            if c.pipeline == self._pipeline and {c.column, c.other or c.column} <= sheet.planned
        ]

    def levels_of(self, sheet: Sheet, name: str) -> pl.Series | None:
        """The declared levels of a text column that holds data."""
        levels = sheet.levels.get(column := sheet.column(name))
        return (
            pl.Series(column, levels) if levels and sheet.frame[column].dtype == pl.String else None
        )
