"""`run`: execute or resume a study that has passed the gate, and seal its records."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lawful_prereg.audit.exposure import exposure, neighbours
from lawful_prereg.errors import RunFailed
from lawful_prereg.measure import kind_module
from lawful_prereg.measure.pinned_code import running_pinned_code
from lawful_prereg.plan.folders import locate
from lawful_prereg.seal.gate import Frozen, pass_gate
from lawful_prereg.seal.layout import StudyPaths
from lawful_prereg.seal.writer import writing
from lawful_prereg.spec.ledger import Environment, Start
from lawful_prereg.spec.lock import Lock, PinnedModel
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import FITTED, Records
from lawful_prereg.workflow.code_runs import CodeRun
from lawful_prereg.workflow.environment import environment

if TYPE_CHECKING:
    from lawful_prereg.engine.runner import Engine
    from lawful_prereg.measure.job import BaseJob

OnProgress = Callable[[str, int, int], None]
"""Gets a measurement, its rows stored and its rows planned: once the model is loaded, and after
each chunk."""


def run(paths: StudyPaths, device: str | None, progress: OnProgress | None) -> dict[str, Any]:
    frozen = pass_gate(paths, functools.partial(locate, paths))
    history, lock = frozen.history, frozen.history.lock
    ordered = [name for m in lock.protocol.measurements for name in lock.tables_of(m.id)]
    due = [
        n for n in ordered if n in history.unsealed() and lock.tables[n].provenance != "attached"
    ]
    if lock.protocol.models:  # So that each is loaded once.
        due.sort(key=lambda name: lock.tables[name].model or "~")
    ran: dict[str, Any] = {}
    if due or history.ledger.torn or history.uncommitted()[0]:
        with writing(history), running_pinned_code(lock, paths.root), enough_memory():
            ran = _execute(frozen, due, device, progress or (lambda *_: None)) if due else {}
    return {
        "study": paths.study,
        "ran": ran,
        "to_attach": history.unsealed(),
        "head": history.ledger.head,
    }


@contextmanager
def enough_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        text = str(error).lower()
        if (
            isinstance(error, RuntimeError)
            and "out of memory" not in text
            and "allocate" not in text
        ):
            raise
        raise RunFailed(
            "there is too little memory for this model. Everything committed is kept. Free some, "
            "use a larger device, or amend the study to bfloat16"
        ) from error


def load_engine(model: PinnedModel, folder: Path, device: str) -> "Engine":
    from lawful_prereg.engine.model import LanguageModel
    from lawful_prereg.engine.runner import Engine

    return Engine(LanguageModel.load(folder, model.dtype, model.attention, device), model.path)


def job_for(lock: Lock, measurement: str, root: Path) -> "BaseJob":
    kind = lock.measurement(measurement).kind
    job: BaseJob = kind_module(kind).Job(lock, measurement, root)
    return job


def _execute(
    frozen: Frozen, due: list[str], device: str | None, progress: OnProgress
) -> dict[str, Any]:
    from lawful_prereg.engine.runner import choose_device, describe_device
    from lawful_prereg.measure.lenses import Lenses

    history, lock, device = frozen.history, frozen.history.lock, choose_device(device)
    for name in (name for name, lens in lock.lenses.items() if lens.hub):
        for fit in range(lock.lenses[name].fits):  # Checked before any weights are loaded.
            Lenses(lock, history.paths.root).path(f"{name}/{fit}")
    engines: dict[str, Engine] = {}

    def prepared(name: str) -> Callable[[Environment, OnProgress], dict[str, Any]]:
        records, model = Records(history, name), lock.tables[name].model
        if records.table.provenance == "code":
            engines.clear()
            return CodeRun(records, lock, frozen.folders.get(model or ""), device).complete
        if not model:
            from lawful_prereg.workflow import law_runs

            return functools.partial(
                law_runs.complete, law_runs.law_job(history, lock, name, device)
            )
        if model not in engines:
            engines.clear()
            engines[model] = load_engine(lock.models[model], frozen.folders[model], device)
        return _Run(engines[model], records).complete

    ready = {due[0]: prepared(due[0])}  # A model that cannot be loaded leaves no start behind.
    for name in due:
        progress(name, Records(history, name).stored_rows(), lock.tables[name].rows)
    here, others = (
        environment(model=True) | describe_device(device),
        neighbours(history.paths, lock),
    )
    history.commit(
        Start(
            version=lock.version,
            environment=here,
            exposure={name: exposure(lock, name, others) for name in due},
            others={other.study: other.head for other in others},
        )
    )
    return {name: (ready.pop(name, None) or prepared(name))(here, progress) for name in due}


class _Run:
    """One measurement, from wherever it had got to."""

    def __init__(self, engine: "Engine", records: Records) -> None:
        from lawful_prereg.engine.runner import TOLERANCE

        lock = records.history.lock
        self.engine, self.records, self.table = engine, records, records.table
        self.job = job_for(lock, records.measurement, records.history.paths.root)
        self.tolerance = TOLERANCE[lock.models[self.table.model or ""].dtype]
        self.stream = Stream(lock.protocol.seed, "self-check", records.measurement)

    def complete(self, here: Environment, progress: OnProgress) -> dict[str, Any]:
        records, job, missing = self.records, self.job, self.records.missing()
        arrays = records.read_arrays(FITTED) or job.fit(self.engine)
        records.write_arrays(FITTED, arrays)
        job.use(arrays)
        if missing and records.progress.chunks:
            self._recheck(here)
        checks, gaps, stored = self._rows_to_check(missing), [], records.stored_rows()
        for chunk in missing:
            span, gap = self.table.span(chunk), None
            values, files = job.chunk(self.engine, chunk)
            records.require_usable(chunk, values)
            if rows := checks.get(chunk):
                claimed = {n: v[[row - span.start for row in rows]] for n, v in values.items()}
                gaps.append(gap := self._agree(self.engine.plain, rows, claimed, "the plain path"))
            for name, arrays in files.items():
                records.write_arrays(name, arrays)
            records.write_chunk(chunk, values, gap)
            progress(records.measurement, stored := stored + len(span), self.table.rows)
        for name, arrays in job.finish(records.read_arrays):
            records.write_arrays(name, arrays)
        records.seal()
        return {"rows": self.table.rows, "self_check": max(gaps, default=None)}

    def _rows_to_check(self, chunks: list[int]) -> dict[int, list[int]]:
        """A seeded row of this run's first chunk, before anything is stored, one of any chunk, and
        one of the longest prompt."""
        if not chunks:
            return {}
        spans = [self.table.span(chunk) for chunk in (chunks[0], self._pick(chunks))]
        checks: dict[int, list[int]] = {}
        for row in sorted({self._pick(self.job.telling(s)) for s in (*spans, self.job.longest())}):
            checks.setdefault(self.table.chunk_of(row), []).append(row)
        return checks

    def _pick(self, choices: Sequence[int]) -> int:
        return choices[int(self.stream.uniform(1)[0] * len(choices))]

    def _recheck(self, here: Environment) -> None:
        """Rows from another device or other libraries join these only if they agree."""
        if changed := self.records.changed_since(here):
            span = self.table.span(max(self.records.progress.chunks))
            rows = sorted({self._pick(self.job.telling(span)) for _ in range(8)})
            where = f"the rows stored with other {', '.join(changed)}"
            gap = self._agree(self.engine, rows, self.records.values_at(rows), where)
            self.records.note_recheck(changed, gap)

    def _agree(self, engine: "Engine", rows: list[int], claimed: Any, other: str) -> float:
        if (gap := self.job.disagreement(engine, rows, claimed)) > self.tolerance:
            raise RunFailed(
                f"{self.records.measurement}: this run differs from {other} by {gap:.3g}, beyond "
                f"the tolerance of {self.tolerance:g}, so it stored nothing more. Resume where it "
                "began, or amend the study to float32; if that is what it has, please report this"
            )
        return gap
