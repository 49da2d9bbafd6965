"""Taking one table from wherever it had got to, to its seal."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from lawful_prereg.errors import RunFailed
from lawful_prereg.spec.ledger import Environment
from lawful_prereg.store.records import Piece, Records
from lawful_prereg.workflow.crew import Crew

OnProgress = Callable[[str, int, int], None]
"""Gets a measurement, its rows stored and its rows planned: once the model is loaded, and after
each chunk."""


class Rechecked(NamedTuple):
    difference: float
    agrees: bool


class Task(ABC):
    """How a table is computed: by the engine, by circuit patching, or by the user's function."""

    records: Records

    @abstractmethod
    def recheck(self) -> Rechecked | None:
        """Compare some stored output with what this process gives, if any can be compared."""

    def prepare(self) -> None:  # noqa: B027
        """Compute and store whatever comes before the chunks, or read it back."""

    @abstractmethod
    def pieces(self, chunk: int, first: bool) -> list[Piece]:
        """A chunk's files, its rows last. A process checks its `first` against the plain path."""

    def finish(self) -> dict[str, Any]:
        """Store whatever follows from all the chunks, and say anything more about the run."""
        return {}


def lead(task: Task, crew: Crew, here: Environment, progress: OnProgress) -> dict[str, Any]:
    records, missing = task.records, task.records.missing()
    if missing and records.progress.files and (changed := records.changed_since(here)):
        _recheck(task, changed)
    task.prepare()
    stored, gaps = records.stored_rows(), []
    for pieces in crew.computed(crew.told(missing), task.pieces):
        for piece in pieces:
            records.commit(piece)
        rows = pieces[-1]
        gaps += [] if rows.self_check is None else [rows.self_check]
        stored += len(records.table.span(rows.chunk or 0))
        progress(records.measurement, stored, records.table.rows)
    more = task.finish()
    records.seal()
    return {"rows": records.table.rows, "self_check": max(gaps, default=None)} | more


def follow(make: Callable[[], Task], crew: Crew) -> None:
    """The task is made only once rank 0 has stored all that it needs."""
    if len(missing := crew.told(None)) > crew.rank:
        (task := make()).prepare()
        for _ in crew.computed(missing, task.pieces):
            raise AssertionError("only rank 0 is given chunks")


def _recheck(task: Task, changed: list[str]) -> None:
    """Output from another device or other libraries joins this only if the two agree."""
    if (rechecked := task.recheck()) is None:
        return
    gap, agrees = rechecked
    if not agrees:
        raise RunFailed(
            f"{task.records.measurement}: this run differs by {gap:.3g} from what was stored with "
            f"other {', '.join(changed)}, so it stored nothing more. Resume where it began"
        )
    task.records.note_recheck(changed, gap)
