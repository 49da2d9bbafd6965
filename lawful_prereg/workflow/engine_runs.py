"""Running a measurement on a language model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.runner import TOLERANCE, Engine
from lawful_prereg.errors import RunFailed
from lawful_prereg.measure import kind_module
from lawful_prereg.measure.job import BaseJob
from lawful_prereg.seal.model_files import frozen_tokenizer_files
from lawful_prereg.spec.lock import Lock, PinnedModel
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import FITTED, Piece, Records
from lawful_prereg.workflow.task import Task


def load_engine(model: PinnedModel, folder: Path, device: str) -> Engine:
    with frozen_tokenizer_files(model, folder) as tokenizer:
        loaded = LanguageModel.load(folder, model.dtype, model.attention, device, tokenizer)
    return Engine(loaded, model.path)


def job_for(lock: Lock, measurement: str, root: Path) -> BaseJob:
    job: BaseJob = kind_module(lock.measurement(measurement).kind).Job(lock, measurement, root)
    return job


class EngineRun(Task):
    def __init__(self, engine: Engine, records: Records) -> None:
        lock = records.history.lock
        self.engine, self.records, self.table = engine, records, records.table
        self.job = job_for(lock, records.measurement, records.history.paths.root)
        self.tolerance = TOLERANCE[self.job.model.dtype]
        self.stream = Stream(lock.protocol.seed, "self-check", records.measurement)
        anywhere = self.table.span(self._pick(range(len(self.table.chunks))))
        self.checked = {self._pick(self.job.telling(s)) for s in (anywhere, self.job.longest())}

    def _pick(self, choices: Sequence[int]) -> int:
        return choices[int(self.stream.uniform(1)[0] * len(choices))]

    def prepare(self) -> None:
        arrays = self.records.read_arrays(FITTED) or self.job.fit(self.engine)
        self.records.write_arrays(FITTED, arrays)
        self.job.use(arrays)

    def stored_distance(self) -> float | None:
        if not (chunks := self.records.progress.chunks):
            return None
        self.prepare()
        rows = sorted(
            {self._pick(self.job.telling(self.table.span(max(chunks)))) for _ in range(8)}
        )
        return self.job.disagreement(self.engine, rows, self.records.values_at(rows))

    def pieces(self, chunk: int, first: bool) -> list[Piece]:
        """Checked on the plain path: a seeded row of any chunk, one of the longest prompt, and one
        of the first chunk if neither lies there."""
        span, (values, files) = self.table.span(chunk), self.job.chunk(self.engine, chunk)
        piece, rows = self.records.rows_piece(chunk, values), {r for r in self.checked if r in span}
        if chosen := sorted(rows) or [self._pick(self.job.telling(span))] * first:
            claimed = {n: v[[row - span.start for row in chosen]] for n, v in values.items()}
            if (gap := self.job.disagreement(self.engine.plain, chosen, claimed)) > self.tolerance:
                raise RunFailed(
                    f"{self.records.measurement}: this run differs from the plain path by "
                    f"{gap:.3g}, beyond the tolerance of {self.tolerance:g}, so it stored nothing "
                    "more. Amend the study to float32; if that is what it has, please report this"
                )
            piece = piece._replace(self_check=gap)
        return [*(self.records.arrays_piece(name, arrays) for name, arrays in files.items()), piece]

    def finish(self) -> dict[str, Any]:
        for name, arrays in self.job.finish(self.records.read_arrays):
            self.records.write_arrays(name, arrays)
        return {}
