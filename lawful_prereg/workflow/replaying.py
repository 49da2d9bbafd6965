"""`replay`: recompute stored rows that the reader's seed picks, on the plain path."""

import secrets
from pathlib import Path
from typing import Any

import numpy as np

from lawful_prereg.endpoints.analysis import require_intact
from lawful_prereg.errors import InvalidInput, Refused
from lawful_prereg.plan.folders import locate
from lawful_prereg.seal.gate import pass_gate, require_frozen_model
from lawful_prereg.seal.layout import StudyPaths
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import FITTED, Records
from lawful_prereg.workflow.running import enough_memory, job_for, load_engine


def replay(
    paths: StudyPaths, seed: int | None, rows: int, model: Path | None, device: str | None
) -> dict[str, Any]:
    if rows < 1:
        raise InvalidInput("rows: give 1 or more")
    history = pass_gate(paths, None).history
    require_intact(history)
    from lawful_prereg.engine.runner import TOLERANCE, choose_device

    seed = secrets.randbelow(10**9) if seed is None else seed
    replayed: dict[str, Any] = {}
    for lock in history.locks[history.governing.version - 1 :]:
        engine = None
        for name, table in lock.tables.items():
            records = Records(history, name, lock)
            folder = paths.name(records.progress.folder)
            if not table.model or not records.progress.sealed or folder in replayed:
                continue
            pinned, job = lock.models[table.model], job_for(lock, name, paths.root)
            with enough_memory():
                if engine is None:
                    require_frozen_model(pinned, files := model or locate(paths, pinned))
                    engine = load_engine(pinned, files, choose_device(device)).plain
                stored, tolerance = records.read_arrays(FITTED) or {}, TOLERANCE[pinned.dtype]
                if (gap := job.fit_disagreement(engine, stored)) > min(tolerance, 0.1):
                    raise Refused(
                        f"{folder}/{FITTED}.safetensors: differs by {gap:.3g} from what the lock's "
                        "recipes give"
                    )
                job.use(stored)
                order = np.argsort(Stream(seed, "replay", name).uniform(table.rows))
                chosen = sorted(order[:rows].tolist())
                gaps = [job.disagreement(engine, [r], records.values_at([r])) for r in chosen]
            if max(gaps) > tolerance:
                row = chosen[int(np.argmax(gaps))]
                key = records.planned.frame(range(row, row + 1), labels=False).row(0, named=True)
                raise Refused(
                    f"{folder}/{records.progress.chunks[table.chunk_of(row)].file}: the row {key} "
                    f"differs by {max(gaps):.3g} from what the model gives (tolerance "
                    f"{tolerance:g}, seed {seed})"
                )
            replayed[folder] = {"rows": len(chosen), "of": table.rows}
            replayed[folder] |= {"difference": max(gaps), "tolerance": tolerance}
    attached = [
        name for name, table in history.lock.tables.items() if table.provenance == "attached"
    ]
    return {"study": paths.study, "seed": seed, "replayed": replayed, "unverified": attached}
