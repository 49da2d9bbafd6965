"""`run`: execute or resume a study that has passed the gate, and seal its records."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

from lawful_prereg.audit.exposure import exposure, unknown_exposure
from lawful_prereg.audit.neighbours import neighbours
from lawful_prereg.errors import Refused, RunFailed, Unreadable
from lawful_prereg.measure.pinned_code import running_pinned_code
from lawful_prereg.plan.folders import locate
from lawful_prereg.seal.gate import Frozen, pass_gate
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import StudyPaths
from lawful_prereg.seal.writer import writing
from lawful_prereg.spec.ledger import Start
from lawful_prereg.store.records import Records
from lawful_prereg.workflow.code_runs import CodeRun
from lawful_prereg.workflow.crew import Crew, assembled
from lawful_prereg.workflow.environment import environment
from lawful_prereg.workflow.task import OnProgress, Task, follow, lead

if TYPE_CHECKING:
    from lawful_prereg.engine.runner import Engine


def run(paths: StudyPaths, device: str | None, progress: OnProgress | None) -> dict[str, Any]:
    frozen = pass_gate(paths, functools.partial(locate, paths))
    history, lock = frozen.history, frozen.history.lock
    ordered = [name for m in lock.protocol.measurements for name in lock.tables_of(m.id)]
    due = [
        n for n in ordered if n in history.unsealed() and lock.tables[n].provenance != "attached"
    ]
    # Model by model, so that each is loaded once, unless that would put a reader before its rows.
    if lock.protocol.models and all(
        lock.tables[read].model == table.model
        for table in lock.tables.values()
        for read in table.reads
    ):
        due.sort(key=lambda name: lock.tables[name].model or "~")
    # Own code is the likeliest to fail, and until a row is stored it can be corrected at no cost.
    due.sort(key=lambda n: lock.tables[n].provenance != "code" or bool(lock.tables[n].reads))
    ran: dict[str, Any] = {}
    with assembled() as crew:
        if len({*crew.polled(history.ledger.head)}) > 1:
            raise Refused("the ranks read different ledgers; they need one shared file system")
        if due or history.ledger.torn or history.uncommitted()[0]:
            writer = writing(history) if crew.leads else nullcontext()
            with writer, running_pinned_code(lock, paths.root), enough_memory():
                ran = _execute(frozen, due, device, crew, progress) if due else {}
        done = {"ran": ran, "to_attach": history.unsealed(), "head": history.ledger.head}
        return {"study": paths.study, "rank": crew.rank} | dict(crew.told(done))


@contextmanager
def enough_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        lacking = any(words in str(error).lower() for words in ("out of memory", "allocate"))
        if isinstance(error, RuntimeError) and not lacking:
            raise
        raise RunFailed(
            "there is too little memory for this model. Everything committed is kept, and the same "
            "command resumes: free some memory, spread the model over several GPUs with `--device "
            "auto`, or use `--device cpu` or a larger machine. Once rows are stored, an amendment "
            "to bfloat16 weakens the label or voids the verdict; `amend` says which, and asks first"
        ) from error


class _Tasks:
    """Makes each table's task, with one model in memory at a time."""

    def __init__(self, frozen: Frozen, device: str) -> None:
        self.frozen, self.device = frozen, device
        self._engines: dict[str, Engine] = {}

    def make(self, history: History, name: str) -> Task:
        from lawful_prereg.workflow.engine_runs import EngineRun, load_engine

        records, lock, folders = Records(history, name), history.lock, self.frozen.folders
        if records.table.provenance == "code":
            self._engines.clear()
            return CodeRun(records, lock, folders.get(records.table.model or ""), self.device)
        if not (model := records.table.model):
            from lawful_prereg.workflow.law_runs import LawRun

            return LawRun(history, lock, name, self.device)
        if model not in self._engines:
            self._engines.clear()
            self._engines[model] = load_engine(lock.models[model], folders[model], self.device)
        return EngineRun(self._engines[model], records)


def _execute(
    frozen: Frozen, due: list[str], device: str | None, crew: Crew, progress: OnProgress | None
) -> dict[str, Any]:
    from lawful_prereg.engine.runner import choose_device, describe_device
    from lawful_prereg.measure.lenses import Lenses

    history, lock, tasks = (
        frozen.history,
        frozen.history.lock,
        _Tasks(frozen, choose_device(device)),
    )
    Lenses(lock, history.paths.root).require_frozen()
    here = environment(model=True) | describe_device(tasks.device)
    ready = {due[0]: tasks.make(history, due[0])}  # A model that will not load leaves no start.
    if unlike := {key for theirs in crew.polled(here) for key in here if theirs[key] != here[key]}:
        raise RunFailed(f"the ranks differ in their {', '.join(sorted(unlike))}; make them alike")
    if not crew.leads:
        ready.clear()
        for name in due:
            follow(lambda name=name: tasks.make(History(history.paths), name), crew)  # type: ignore[misc]
        return {}
    progress = progress or (lambda *_: None)
    for name in due:
        progress(name, Records(history, name).stored_rows(), lock.tables[name].rows)
    others, damaged = neighbours(history.paths, lock)
    if unknown := unknown_exposure(lock, damaged):
        raise Unreadable(*unknown)
    history.commit(
        Start(
            version=lock.version,
            environment=here,
            exposure={name: exposure(lock, name, others) for name in due},
            others={other.study: other.head for other in others},
        )
    )
    return {
        name: lead(ready.pop(name) if ready else tasks.make(history, name), crew, here, progress)
        for name in due
    }
