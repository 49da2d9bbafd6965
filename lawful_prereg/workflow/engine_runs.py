"""Running a measurement on a language model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.runner import Engine
from lawful_prereg.errors import RunFailed
from lawful_prereg.measure import job_class
from lawful_prereg.measure.agreement import Mismatch, compare_rows
from lawful_prereg.measure.job import BaseJob
from lawful_prereg.seal.model_files import frozen_tokenizer_files
from lawful_prereg.spec.lock import Lock, PinnedModel
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import FITTED, Piece, Records
from lawful_prereg.workflow.task import Rechecked, Task

_HALF_PRECISION_ROWS = 4
"""More rows of the first chunk to check, where one row says little."""


def load_engine(model: PinnedModel, folder: Path, device: str) -> Engine:
    with frozen_tokenizer_files(model, folder) as tokenizer:
        loaded = LanguageModel.load(folder, model.dtype, model.attention, device, tokenizer)
    return Engine(loaded, model.path)


def job_for(lock: Lock, measurement: str, root: Path) -> BaseJob:
    job: BaseJob = job_class(lock.measurement(measurement).kind)(lock, measurement, root)
    return job


class EngineRun(Task):
    def __init__(self, engine: Engine, records: Records) -> None:
        lock = records.history.lock
        self.engine, self.records, self.table = engine, records, records.table
        self.job = job_for(lock, records.measurement, records.history.paths.root)
        self.stream = Stream(lock.protocol.seed, "self-check", records.measurement)
        anywhere = self.table.span(self._pick(range(len(self.table.chunks))))
        self.checked = {self._pick(self.job.telling(s)) for s in (anywhere, self.job.longest())}

    def _pick(self, choices: Sequence[int]) -> int:
        return choices[int(self.stream.uniform(1)[0] * len(choices))]

    def prepare(self) -> None:
        arrays = self.records.read_arrays(FITTED) or self.job.fit(self.engine)
        self.records.write_arrays(FITTED, arrays)
        self.job.use(arrays)

    def recheck(self) -> Rechecked | None:
        if not (chunks := self.records.progress.chunks):
            return None
        self.prepare()
        rows = sorted(self._picks(self.table.span(max(chunks)), 8))
        found = compare_rows(self.job, self.engine, rows, self.records.values_at(rows), plain=False)
        return Rechecked(found.difference, agrees=found.mismatch is None)

    def pieces(self, chunk: int, first: bool) -> list[Piece]:
        """Checked on the plain path: a seeded row of any chunk, one of the longest prompt, and one
        of the first chunk if neither lies there; in half precision, a few more of the first."""
        span, (values, files) = self.table.span(chunk), self.job.chunk(self.engine, chunk)
        piece = self.records.rows_piece(chunk, values)
        rows = {row for row in self.checked if row in span}
        if first and self.job.model.dtype != "float32":
            rows |= self._picks(span, _HALF_PRECISION_ROWS)
        elif first and not rows:
            rows = self._picks(span, 1)
        if chosen := sorted(rows):
            claimed = {n: v[[row - span.start for row in chosen]] for n, v in values.items()}
            found = compare_rows(self.job, self.engine, chosen, claimed, plain=True)
            if found.mismatch:
                raise self._failure(found.mismatch)
            piece = piece._replace(self_check=found.difference, noise=found.noise or None)
        return [*(self.records.arrays_piece(name, arrays) for name, arrays in files.items()), piece]

    def _picks(self, span: range, count: int) -> set[int]:
        telling = self.job.telling(span)
        return {self._pick(telling) for _ in range(count)}

    def _failure(self, mismatch: Mismatch) -> RunFailed:
        cause = (
            f"Rounding in {self.job.model.dtype} moves these rows too much for anyone to check them"
            if mismatch.could_be_noise
            else "Rounding does not explain that: try another --device, and please report this"
        )
        return RunFailed(
            f"{self.records.measurement}: this run differs from the plain path by {mismatch}, so "
            f"it stored nothing more. {cause}"
        )

    def finish(self) -> dict[str, Any]:
        for name, arrays in self.job.finish(self.records.read_arrays):
            self.records.write_arrays(name, arrays)
        return {}
