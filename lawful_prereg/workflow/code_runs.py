"""Running and replaying a `python` measurement."""

from pathlib import Path
from typing import Any

import polars as pl

from lawful_prereg.endpoints.derived import read_rows
from lawful_prereg.errors import InvalidInput, Refused, hint, show
from lawful_prereg.measure.pinned_code import load
from lawful_prereg.measure.python import Call, checked, distance
from lawful_prereg.seal.history import History
from lawful_prereg.seal.layout import StudyPaths, inside
from lawful_prereg.spec.lock import Lock, unpack
from lawful_prereg.spec.measurements import Python
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import Piece, Records
from lawful_prereg.workflow.replay_rows import sampled_chunks
from lawful_prereg.workflow.task import Rechecked, Task


class CodeRun(Task):
    def __init__(self, records: Records, lock: Lock, model: Path | None, device: str) -> None:
        """This executes the study's pinned code."""
        spec, self.root = lock.measurement(records.measurement), records.history.paths.root
        assert isinstance(spec, Python)
        self.records, self.table, self.lock, self.spec = records, records.table, lock, spec
        self.model, self.device = model, device
        self.function = load(lock, self.root, spec.file, spec.function)
        self._texts = {item.id: item.text or "" for item in lock.prompts}
        self._read: dict[str, pl.DataFrame] = {}

    def recheck(self) -> Rechecked:
        gap = self._distance(max(self.records.progress.chunks))
        return Rechecked(gap, agrees=gap <= self.spec.tolerance)

    def pieces(self, chunk: int, first: bool) -> list[Piece]:
        return [self.records.rows_piece(chunk, self._values(chunk))]

    def replay(self, seed: int, rows: int | None, seconds: float) -> dict[str, Any]:
        """Enough whole chunks for that many rows; by default all, if they take about `seconds`."""
        records, stream = self.records, Stream(seed, "replay", self.records.measurement)
        gaps = {c: self._distance(c) for c in sampled_chunks(self.table, stream, rows, seconds)}
        if gaps[worst := max(gaps, key=gaps.__getitem__)] > self.spec.tolerance:
            file = records.progress.folder / records.progress.chunks[worst].file
            raise Refused(
                f"{records.history.paths.name(file)}: differs by {gaps[worst]:.3g} from what the "
                f"function gives (tolerance {self.spec.tolerance:g}, seed {seed})"
            )
        done = {"rows": sum(len(self.table.span(chunk)) for chunk in gaps), "of": self.table.rows}
        return done | {"difference": gaps[worst], "tolerance": self.spec.tolerance}

    def _distance(self, chunk: int) -> float:
        return distance(self.table, self.records.read_chunk(chunk), self._values(chunk))

    def _values(self, chunk: int) -> dict[str, list[Any]]:
        rows, spec = self.records.planned.frame(self.table.span(chunk)), self.spec
        pinned = self.lock.models.get(self.table.model or "")
        prompts = [(p, pinned.prompts[p]) for p in rows["prompt"]] if pinned else []
        call = Call(
            rows=rows,
            texts=[encoding.rendered or self._texts[name] for name, encoding in prompts],
            token_ids=[list(unpack(encoding.ids)) for _, encoding in prompts],
            model=self.model,
            dtype=pinned.dtype if pinned else None,
            device=self.device,
            seed=int(Stream(self.lock.protocol.seed, spec.id, chunk).words((1,), 4)[0]),
            arguments=spec.dump()["arguments"],
            files={name: inside(self.root, name) for name in spec.files},
            read=self._rows_of,
        )
        returned = self.function(call)
        try:
            return checked(returned, self.table, len(rows))
        except InvalidInput as error:
            raise InvalidInput(f"{spec.file}: {spec.function}: {error}") from None

    def _rows_of(self, name: str) -> pl.DataFrame:
        if name not in self.spec.reads:
            raise InvalidInput(f"{show(name)} is not in `reads`; {hint(name, self.spec.reads)}")
        if name not in self._read and "/" in name:
            study, measurement = name.split("/", 1)
            history, binding = (
                History(StudyPaths(self.root, study)),
                self.table.job["earlier"][name],
            )
            locks = (k for k in history.locks if measurement in k.attempts)
            lock = next(k for k in locks if k.attempts[measurement].binding == binding)
            self._read[name] = read_rows(history, measurement, lock)
        elif name not in self._read:
            ours = (
                n for n in self.lock.tables_of(name) if self.table.model and n in self.table.reads
            )
            own = next(ours, name)
            self._read[name] = read_rows(self.records.history, own, self.lock)
        return self._read[name].clone()
