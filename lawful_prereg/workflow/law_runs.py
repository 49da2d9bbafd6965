"""Running and replaying the measurements that hold a PyTorch network against a law."""

from typing import Any

from lawful_prereg.endpoints.circuits.trace import read_outputs
from lawful_prereg.endpoints.derived import part_name
from lawful_prereg.errors import Refused
from lawful_prereg.measure import job_class
from lawful_prereg.measure.circuits.job import TOLERANCE, LawJob, distance, require_plain
from lawful_prereg.seal.history import History
from lawful_prereg.spec.lock import Lock
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import Piece
from lawful_prereg.workflow.replay_rows import LEAST_ROWS, sampled_chunks
from lawful_prereg.workflow.task import Rechecked, Task


class LawRun(Task):
    def __init__(self, history: History, lock: Lock, measurement: str, device: str) -> None:
        """This executes the study's pinned code."""
        job = job_class(lock.measurement(measurement).kind)
        self.job: LawJob = job(history, lock, measurement, device)
        self.records = self.job.records

    def recheck(self) -> Rechecked:
        if chunks := self.records.progress.chunks:
            gap = _chunk_distance(self.job, max(chunks))
        else:
            gap = self.job.prepared_distance(Stream(self.job.lock.protocol.seed, "recheck"), 2)
        return Rechecked(gap, agrees=gap <= TOLERANCE)

    def prepare(self) -> None:
        self.job.prepare()

    def pieces(self, chunk: int, first: bool) -> list[Piece]:
        job, gap = self.job, None
        outputs = job.outputs(job.rig, chunk)
        if first:
            gap = require_plain(
                self.records.measurement, outputs, job.outputs(job.rig.plain, chunk)
            )
        piece = self.records.arrays_piece(part_name(chunk), outputs)
        return [piece._replace(chunk=chunk, self_check=gap)]

    def finish(self) -> dict[str, Any]:
        return {"refusal": self.job.derived.search.refusal}


def replay(job: LawJob, seed: int, rows: int | None, seconds: float) -> dict[str, Any]:
    """Enough whole recordings for that many rows and, of a search, that many sets. By default all
    recordings, if they take about `seconds`."""
    records, table = job.records, job.records.table
    stream = Stream(seed, "replay", records.measurement)
    chunks = {c: _chunk_distance(job, c) for c in sampled_chunks(table, stream, rows, seconds)}
    gaps = {"what the search recordings gave": job.prepared_distance(stream, rows or LEAST_ROWS)}
    gaps |= {f"{part_name(chunk)}.safetensors": gap for chunk, gap in chunks.items()}
    if gaps[worst := max(gaps, key=gaps.__getitem__)] > TOLERANCE:
        raise Refused(
            f"{job.history.paths.name(records.progress.folder)}: {worst} differs by "
            f"{gaps[worst]:.3g} from what the model gives (tolerance {TOLERANCE:g}, seed {seed})"
        )
    done = {"rows": len(chunks) * table.chunks[0], "of": table.rows}
    return done | {"difference": gaps[worst], "tolerance": TOLERANCE}


def _chunk_distance(job: LawJob, chunk: int) -> float:
    stored = read_outputs(job.records, part_name(chunk), job.derived.shapes())
    return distance(stored, job.outputs(job.rig.plain, chunk))
