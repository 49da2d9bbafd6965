"""`replay`: recompute stored rows with the frozen model, and judge the study on them again."""

import secrets
import time
from pathlib import Path
from typing import Any

import numpy as np

from lawful_prereg.endpoints.analysis import loader, require_intact
from lawful_prereg.endpoints.replaced import Replacement, replacing
from lawful_prereg.endpoints.verdicts import judge
from lawful_prereg.engine.request import Point, Request
from lawful_prereg.engine.runner import Engine, choose_device
from lawful_prereg.errors import InvalidInput, LawfulError, Refused, RunFailed, show
from lawful_prereg.measure.agreement import Mismatch, compare_arrays, compare_rows
from lawful_prereg.measure.job import BaseJob
from lawful_prereg.measure.pinned_code import running_pinned_code
from lawful_prereg.plan.folders import local_folder, locate
from lawful_prereg.seal.gate import require_frozen_model, verified_history
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import StudyPaths
from lawful_prereg.seal.pins import pinned_file_changes
from lawful_prereg.spec.lock import Lock, PinnedModel, unpack
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import FITTED, Records
from lawful_prereg.workflow.code_runs import CodeRun
from lawful_prereg.workflow.engine_runs import job_for, load_engine
from lawful_prereg.workflow.replay_rows import LEAST_ROWS, affordable_rows, choose_rows
from lawful_prereg.workflow.running import enough_memory

SECONDS = 60.0
"""About how long a default replay may spend on rows, over all tables."""
_PLAIN_ROWS = 6


def replay(
    paths: StudyPaths,
    seed: int | None,
    rows: int | None,
    model: Path | None,
    device: str | None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Replay `rows` rows of each table, or by default as many as a minute allows."""
    if rows is not None and rows < 1:
        raise InvalidInput("rows: give 1 or more")
    history = verified_history(paths)
    require_intact(history)
    code = sorted({name for lock in history.locks for name in lock.files if name.endswith(".py")})
    tables = [table for lock in history.locks for table in lock.tables.values()]
    if not trust_code and any(
        t.provenance == "code" or (t.provenance == "computed" and not t.model) for t in tables
    ):
        raise InvalidInput(
            f"replaying {paths.study} executes its author's Python with your rights. Read "
            f"{', '.join(code)}, then give --trust-code"
        )
    device = choose_device(device)
    seed = secrets.randbelow(10**9) if seed is None else seed
    replayed: dict[str, Any] = {}
    unverified: dict[str, str] = {}
    recomputed: dict[str, Replacement] = {}
    spent = 0.0
    for lock in reversed(history.locks[history.governing.version - 1 :]):
        engines: dict[str, Engine] = {}
        folders: dict[str, Path] = {}
        for name, table in lock.tables.items():
            records = Records(history, name, lock)
            folder = paths.name(records.progress.folder)
            if not records.progress.sealed or folder in replayed or folder in unverified:
                continue
            if table.provenance == "attached":
                unverified[folder] = "it was attached"
                continue
            if absent := _withheld_inputs(history, lock, name):
                unverified[folder] = f"it needs {absent[0]}, which was withheld"
                continue
            with running_pinned_code(lock, paths.root), enough_memory():
                try:
                    if changes := list(pinned_file_changes(paths, lock)):
                        raise Refused(*changes)
                    pinned = lock.models.get(table.model or "")
                    if pinned and pinned.name not in folders:
                        folders[pinned.name] = _verified(paths, lock, pinned, model)
                except Refused as error:
                    if lock is history.lock:
                        raise
                    unverified[folder] = f"an amendment replaced its inputs ({error.problems[-1]})"
                    continue
                if table.provenance == "computed" and pinned and pinned.name not in engines:
                    engines.clear()
                    engines[pinned.name] = load_engine(pinned, folders[pinned.name], device)
                began, seconds = time.monotonic(), max(SECONDS - spent, SECONDS / 12)
                if table.provenance == "code":
                    run = CodeRun(records, lock, folders.get(table.model or ""), device)
                    replayed[folder] = run.replay(seed, rows, seconds)
                elif pinned:
                    replayed[folder], recomputed[folder] = _recompute(
                        engines[pinned.name], lock, records, seed, rows, seconds
                    )
                else:
                    from lawful_prereg.workflow import law_runs

                    job = law_runs.LawRun(history, lock, name, device).job
                    replayed[folder] = law_runs.replay(job, seed, rows, seconds)
                spent += time.monotonic() - began
    done = {"study": paths.study, "seed": seed, "replayed": replayed, "unverified": unverified}
    return done | {"verdict": _judge_again(history, recomputed)}


def _judge_again(history: History, recomputed: dict[str, Replacement]) -> dict[str, Any] | None:
    """The verdict on the stored rows, and with recomputed values in their place. None if no value
    of the lock that decides the verdict was recomputed."""
    lock = history.governing
    folders = {
        name: history.paths.name(history.progress(name, lock).folder) for name in lock.tables
    }
    replacements = {
        name: recomputed[folder]
        for name, folder in folders.items()
        if folder in recomputed and recomputed[folder].values
    }
    if not replacements:
        return None
    stored = loader(history, lock)
    before, after = judge(lock, stored), judge(lock, replacing(lock, stored, replacements))
    changed = {
        name: {"stored": result["verdict"], "recomputed": after["endpoints"][name]["verdict"]}
        for name, result in before["endpoints"].items()
        if result["verdict"] != after["endpoints"][name]["verdict"]
    }
    return {
        "stored": before["verdict"],
        "recomputed": after["verdict"],
        "holds": before["verdict"] == after["verdict"],
        "changed": changed,
    }


def _withheld_inputs(history: History, lock: Lock, measurement: str) -> list[str]:
    lenses = [lock.lenses[name] for name in lock.tables[measurement].lenses]
    fits = [measurement, *(lens.measurement for lens in lenses if lens.measurement)]
    folders = {history.progress(name, lock).folder for name in fits}
    names = [history.paths.name(path) for path in history.withheld() if path.parent in folders]
    names += [name for lens in lenses for name in lens.files if name in lock.withheld]
    return sorted(name for name in names if not (history.paths.root / name).exists())


def _verified(paths: StudyPaths, lock: Lock, pinned: PinnedModel, given: Path | None) -> Path:
    """A model's folder. With several models, the one given holds a folder for each, by its name."""
    if given and len(lock.models) > 1:
        given = given / pinned.name if (given / pinned.name).is_dir() else None
    if not (given or pinned.commit or local_folder(paths, pinned.name, pinned.id).is_dir()):
        raise Refused(f"the model {show(pinned.id)} is not here; give your copy with --model")
    require_frozen_model(pinned, folder := given or locate(paths, pinned))
    return folder


def _recompute(
    engine: Engine, lock: Lock, records: Records, seed: int, rows: int | None, seconds: float
) -> tuple[dict[str, Any], Replacement]:
    """Check a table's arrays, its chosen rows on the fast path, and a few of them on the plain."""
    paths, table = records.history.paths, records.table
    job, folder = (
        job_for(lock, records.measurement, paths.root),
        paths.name(records.progress.folder),
    )
    if unlike := compare_arrays(job, engine, records.read_arrays, seed):
        file, mismatch = unlike
        problem = f"{folder}/{file}.safetensors: differs from what the lock gives by {mismatch}"
        raise _failure(problem, mismatch, job)
    _require_own_tokens(engine, job, paths)
    job.use(records.read_arrays(FITTED) or {})

    stream = Stream(seed, "replay", records.measurement)
    if rows is None and table.rows > LEAST_ROWS:
        rows = affordable_rows(lock, table, _seconds_per_token(engine), seconds)
    chosen = choose_rows(records, lock, rows or table.rows, stream)
    few = sorted(chosen[at] for at in stream.uniform(len(chosen)).argsort()[:_PLAIN_ROWS])
    agreements = []
    for some, plain in [(few, True)] if few == chosen else [(chosen, False), (few, True)]:
        agreement = compare_rows(job, engine, some, records.values_at(some), plain=plain)
        if agreement.mismatch:
            raise _failure(_describe(records, agreement.mismatch, seed), agreement.mismatch, job)
        agreements.append(agreement)
    furthest = max(agreements, key=lambda agreement: agreement.difference)
    report = {
        "rows": len(chosen),
        "of": table.rows,
        "plain_rows": len(few),
        "difference": furthest.difference,
        "tolerance": furthest.tolerance,
        "noise": agreements[0].noise,
    }
    return report, Replacement(np.array(chosen), agreements[0].found)


def _require_own_tokens(engine: Engine, job: BaseJob, paths: StudyPaths) -> None:
    for item in job.lock.prompts:
        if (frozen := job.model.prompts.get(item.id)) and not engine.model.vocabulary.encodes(
            frozen.rendered or item.text or "", unpack(frozen.ids)
        ):
            name = paths.name(paths.lock(job.lock.version))
            raise Refused(f"{name}: the token ids of {show(item.id)} are not those of its text")


def _seconds_per_token(engine: Engine) -> float:
    """Timed on ever larger batches of arbitrary tokens, until one is long enough to tell."""
    length, last = 8, Point(engine.model.last)
    for batch in (2, 16, 128):
        requests = [Request((first,) * length, (), ((last, length - 1),)) for first in range(batch)]
        began = time.monotonic()
        engine.read(requests).states.cpu()
        if (took := time.monotonic() - began) > 0.25:
            break
    return took / (batch * length)


def _describe(records: Records, mismatch: Mismatch, seed: int) -> str:
    row, others = mismatch.rows[0], len(mismatch.rows) - 1
    key = show(records.planned.frame(range(row, row + 1), labels=False).row(0, named=True), 200)
    file = records.progress.folder / records.progress.chunks[records.table.chunk_of(row)].file
    subject = f"the row {key} and {others:,} like it differ" if others else f"the row {key} differs"
    return (
        f"{records.history.paths.name(file)}: {subject} from what the model gives by {mismatch}, "
        f"with seed {seed}"
    )


def _failure(problem: str, mismatch: Mismatch, job: BaseJob) -> LawfulError:
    """Only a gap that rounding cannot explain accuses the author."""
    if not mismatch.could_be_noise:
        return Refused(problem)
    return RunFailed(
        f"{problem}. Rounding in {job.model.dtype} moves it as much on this machine, so it can be "
        "neither confirmed nor refuted"
    )
