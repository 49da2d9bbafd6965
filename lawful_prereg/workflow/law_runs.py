"""Running and replaying the measurements that hold a PyTorch network against a law."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lawful_prereg.endpoints.circuit_trace import read_outputs
from lawful_prereg.endpoints.derived import part_name
from lawful_prereg.engine.runner import choose_device
from lawful_prereg.errors import Refused, RunFailed
from lawful_prereg.measure import kind_module
from lawful_prereg.measure.law_job import TOLERANCE, LawJob, distance, require_plain
from lawful_prereg.seal.history import History
from lawful_prereg.spec.ledger import Environment
from lawful_prereg.spec.lock import Lock
from lawful_prereg.stats.stream import Stream


def law_job(history: History, lock: Lock, measurement: str, device: str | None) -> LawJob:
    """This executes the study's pinned code."""
    kind = lock.measurement(measurement).kind
    job: LawJob = kind_module(kind).Job(history, lock, measurement, choose_device(device))
    return job


def complete(
    job: LawJob, here: Environment, progress: Callable[[str, int, int], None]
) -> dict[str, Any]:
    """One measurement, from wherever it had got to. This run's first chunk is also computed on
    the plain path."""
    records, gap = job.records, None
    if records.progress.files and records.missing():
        _recheck(job, here)
    job.prepare()
    for chunk in records.missing():
        outputs, checked = job.outputs(job.rig, chunk), None
        if gap is None:
            plain = job.outputs(job.rig.plain, chunk)
            checked = gap = require_plain(records.measurement, outputs, plain)
        records.write_arrays(part_name(chunk), outputs, chunk, checked)
        progress(records.measurement, records.stored_rows(), records.table.rows)
    records.seal()
    return {"rows": records.table.rows, "self_check": gap, "refusal": job.derived.search.refusal}


def _recheck(job: LawJob, here: Environment) -> None:
    """Outputs from another device or other libraries join these only if they agree."""
    records = job.records
    if changed := records.changed_since(here):
        if records.progress.chunks:
            gap = _chunk_distance(job, max(records.progress.chunks))
        else:
            gap = job.prepared_distance(Stream(job.lock.protocol.seed, "recheck"), 2)
        if gap > TOLERANCE:
            raise RunFailed(
                f"{records.measurement}: this run differs by {gap:.3g} from what was stored with "
                f"other {', '.join(changed)}, so it stored nothing more. Resume where it began"
            )
        records.note_recheck(changed, gap)


def replay(job: LawJob, seed: int, rows: int) -> dict[str, Any]:
    """Enough whole recordings for that many rows and, of a search, that many sets."""
    records, table = job.records, job.records.table
    stream, each = Stream(seed, "replay", records.measurement), table.chunks[0]
    chunks = np.argsort(stream.uniform(len(table.chunks)))[: math.ceil(rows / each)].tolist()
    gaps = {"what the search recordings gave": job.prepared_distance(stream, rows)}
    gaps |= {f"{part_name(chunk)}.safetensors": _chunk_distance(job, chunk) for chunk in chunks}
    if gaps[worst := max(gaps, key=gaps.__getitem__)] > TOLERANCE:
        raise Refused(
            f"{job.history.paths.name(records.progress.folder)}: {worst} differs by "
            f"{gaps[worst]:.3g} from what the model gives (tolerance {TOLERANCE:g}, seed {seed})"
        )
    done = {"rows": len(chunks) * each, "of": table.rows}
    return done | {"difference": gaps[worst], "tolerance": TOLERANCE}


def _chunk_distance(job: LawJob, chunk: int) -> float:
    stored = read_outputs(job.records, part_name(chunk), job.derived.shapes())
    return distance(stored, job.outputs(job.rig.plain, chunk))
