"""`replay`: recompute stored rows that the reader's seed picks, on the plain path."""

import secrets
from pathlib import Path
from typing import Any

import numpy as np

from lawful_prereg.endpoints.analysis import require_intact
from lawful_prereg.engine.runner import TOLERANCE, Engine, choose_device
from lawful_prereg.errors import InvalidInput, Refused, show
from lawful_prereg.measure.pinned_code import running_pinned_code
from lawful_prereg.plan.folders import local_folder, locate
from lawful_prereg.seal.gate import require_frozen_model, verified_history
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import StudyPaths
from lawful_prereg.seal.pins import pinned_file_changes
from lawful_prereg.spec.lock import Lock, PinnedModel, Table, unpack
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import FITTED, Records
from lawful_prereg.workflow.code_runs import CodeRun
from lawful_prereg.workflow.engine_runs import job_for, load_engine
from lawful_prereg.workflow.running import enough_memory


def replay(
    paths: StudyPaths,
    seed: int | None,
    rows: int,
    model: Path | None,
    device: str | None,
    trust_code: bool = False,
) -> dict[str, Any]:
    if rows < 1:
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
                if table.provenance == "code":
                    files = folders.get(table.model or "")
                    replayed[folder] = CodeRun(records, lock, files, device).replay(seed, rows)
                elif pinned:
                    if pinned.name not in engines:
                        engines.clear()
                        engines[pinned.name] = load_engine(
                            pinned, folders[pinned.name], device
                        ).plain
                    replayed[folder] = _recompute(engines[pinned.name], lock, records, seed, rows)
                else:
                    from lawful_prereg.workflow import law_runs

                    job = law_runs.LawRun(history, lock, name, device).job
                    replayed[folder] = law_runs.replay(job, seed, rows)
    return {"study": paths.study, "seed": seed, "replayed": replayed, "unverified": unverified}


def _withheld_inputs(history: History, lock: Lock, measurement: str) -> list[str]:
    lenses = [lock.lenses[name] for name in lock.tables[measurement].lenses]
    fits = [measurement, *(lens.measurement for lens in lenses if lens.measurement)]
    folders = {history.progress(name, lock).folder for name in fits}
    names = [history.paths.name(path) for path in history.withheld() if path.parent in folders]
    names += [name for lens in lenses for name in lens.files if name in lock.withheld]
    return sorted(name for name in names if not (history.paths.root / name).exists())


def sample_rows(table: Table, count: int, stream: Stream) -> list[int]:
    """Rows that cover the levels of every axis evenly, so that forging only one direction or one
    layer, which can be enough to change a verdict, does not slip through the sample."""
    if count >= table.rows:
        return list(range(table.rows))
    shape, chosen = [len(axis) for axis in table.axes], dict[int, None]()
    while len(chosen) < count:
        rounds = (stream.uniform(-(-count // n) * n).reshape(-1, n) for n in shape)
        places = tuple(draws.argsort(axis=1).ravel()[:count] for draws in rounds)
        chosen |= dict.fromkeys(np.ravel_multi_index(places, shape).tolist())
    return sorted(list(chosen)[:count])


def _verified(paths: StudyPaths, lock: Lock, pinned: PinnedModel, given: Path | None) -> Path:
    """A model's folder. With several models, the one given holds a folder for each, by its name."""
    if given and len(lock.models) > 1:
        given = given / pinned.name if (given / pinned.name).is_dir() else None
    if not (given or pinned.commit or local_folder(paths, pinned.name, pinned.id).is_dir()):
        raise Refused(f"the model {show(pinned.id)} is not here; give your copy with --model")
    require_frozen_model(pinned, folder := given or locate(paths, pinned))
    return folder


def _recompute(
    engine: Engine, lock: Lock, records: Records, seed: int, rows: int
) -> dict[str, Any]:
    paths, table = records.history.paths, records.table
    job, folder = (
        job_for(lock, records.measurement, paths.root),
        paths.name(records.progress.folder),
    )
    tolerance = TOLERANCE[lock.models[table.model or ""].dtype]
    for name, gap in job.array_gaps(engine, records.read_arrays, Stream(seed, "replay arrays")):
        if gap > min(tolerance, 0.1):
            raise Refused(
                f"{folder}/{name}.safetensors: differs by {gap:.3g} from what the lock gives"
            )
    for item in lock.prompts:
        if (frozen := job.model.prompts.get(item.id)) and not engine.model.vocabulary.encodes(
            frozen.rendered or item.text or "", unpack(frozen.ids)
        ):
            name = paths.name(paths.lock(lock.version))
            raise Refused(f"{name}: the token ids of {show(item.id)} are not those of its text")
    job.use(records.read_arrays(FITTED) or {})
    chosen = sample_rows(table, rows, Stream(seed, "replay", records.measurement))
    claimed = records.values_at(chosen)
    gaps = [
        job.disagreement(engine, [row], {name: cells[i : i + 1] for name, cells in claimed.items()})
        for i, row in enumerate(chosen)
    ]
    if max(gaps) > tolerance:
        row = chosen[int(np.argmax(gaps))]
        key = records.planned.frame(range(row, row + 1), labels=False).row(0, named=True)
        raise Refused(
            f"{folder}/{records.progress.chunks[table.chunk_of(row)].file}: the row "
            f"{show(key, 200)} differs by {max(gaps):.3g} from what the model gives (tolerance "
            f"{tolerance:g}, seed {seed})"
        )
    return {"rows": len(chosen), "of": table.rows, "difference": max(gaps), "tolerance": tolerance}
