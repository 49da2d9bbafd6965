"""`fit_lens`: the exact Jacobian estimator over a corpus. Keys: fit, record.

A chunk is a shard: the sum of its records' Jacobians, stored as a file. A fit's lens is the sum of
its shards over its number of records. Each row keeps one seeded row of its record's Jacobian, as
`probe`, for the self-check to compare with the plain path.
"""

import json
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from lawful_prereg.engine.jacobian import record_jacobians
from lawful_prereg.engine.lens_files import tensor_name
from lawful_prereg.engine.runner import Engine
from lawful_prereg.errors import InvalidInput, Problems
from lawful_prereg.measure.job import BaseJob, ReadArrays
from lawful_prereg.measure.lenses import DIRECT, RAW, lens_file
from lawful_prereg.measure.planning import Planning, computed_table
from lawful_prereg.spec.layers import LayerSet
from lawful_prereg.spec.lenses import FitLens
from lawful_prereg.spec.lock import Axis, Column, Table, pack, unpack
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import Arrays


def plan(spec: FitLens, planning: Planning) -> Table:
    problems, blocks, width = Problems(), planning.model["blocks"], planning.model["width"]
    with problems.at():
        layers, (target,) = (
            planning.layers(spec.layers),
            LayerSet(layers=[spec.target]).resolve(blocks),
        )
        if max(layers) >= target:
            raise InvalidInput(f"layers: {max(layers)} is not below the target layer, {target}")
        if spec.id in (RAW, DIRECT):
            raise InvalidInput(f"id: {spec.id} means no lens; choose another")
    with problems.at("corpus"):
        fits, origin = planning.corpus_records(spec)
    problems.raise_any()
    records = [record for fit in fits for record in fit]
    shard = min(spec.shard or -(-spec.records // 10), spec.records)
    ends = [*range(shard, spec.records, shard), spec.records]
    positions = sum(len(record.ids) - 1 - spec.skip for record in records)
    axis = Axis(
        keys={
            "fit": [number for number, fit in enumerate(fits) for _ in fit],
            "record": [record.number for record in records],
        },
        labels={"record.tokens": [len(record.ids) for record in records]},
    )
    table = computed_table(
        planning,
        [axis],
        {"probe": Column(type="vector", width=width)},
        use="fit",
        chunks=[fit * spec.records + end for fit in range(len(fits)) for end in ends],
        cost=positions * width * (target - min(layers)) // blocks,
        texts=list(dict.fromkeys(record.text for record in records)),
        withheld=spec.withhold,
        job={"layers": layers, "target": target, "corpus": origin}
        | {"tokens": [pack(list(record.ids)) for record in records]},
    )
    planning.offer_lens(spec, table)
    return table


class FitLensJob(BaseJob):
    def _jacobians(self, engine: Engine, row: int, rows: list[int] | None) -> Tensor:
        job = self.table.job
        tokens = unpack(job["tokens"][row])
        return record_jacobians(engine, tokens, job["layers"], job["target"], self.spec.skip, rows)

    def _probe(self, row: int) -> int:
        return int(Stream(self.lock.protocol.seed, "probe", row).uniform(1)[0] * self.model.width)

    def values(self, engine: Engine, rows: Sequence[int]) -> Arrays:
        probes = [self._jacobians(engine, row, [self._probe(row)])[0, 0] for row in rows]
        return {"probe": torch.stack(probes).numpy()}

    def chunk(self, engine: Engine, number: int) -> tuple[Arrays, dict[str, Arrays]]:
        total, probes = torch.zeros(()), []
        for row in self.table.span(number):
            jacobians = self._jacobians(engine, row, None)
            probes.append(jacobians[0, self._probe(row)].clone())
            total = jacobians.add_(total)
        return {"probe": torch.stack(probes).numpy()}, {_shard(number): self._named(total)}

    def _named(self, matrices: Tensor) -> Arrays:
        pairs = zip(self.table.job["layers"], matrices, strict=True)
        return {tensor_name(layer): matrix.contiguous().numpy() for layer, matrix in pairs}

    def finish(self, read: ReadArrays) -> Iterator[tuple[str, Arrays]]:
        each = len(self.table.chunks) // len(self.spec.seeds)
        about = {"weights": self.model.weights, "records": self.spec.records}
        for fit in range(len(self.spec.seeds)):
            total: Arrays = {}
            for chunk in range(fit * each, (fit + 1) * each):
                for name, matrix in (read(_shard(chunk)) or {}).items():
                    total[name] = total.get(name, 0) + matrix.astype(np.float64)
            lens = {
                name: (sum_ / self.spec.records).astype(np.float32) for name, sum_ in total.items()
            }
            yield (
                lens_file(fit),
                lens | {"about": np.frombuffer(json.dumps(about).encode(), np.uint8)},
            )

    def fastest(self, engine: Engine) -> Engine:
        """A single row of a Jacobian has no work to share."""
        return engine.plain

    def rebuilt_arrays(
        self, engine: Engine, read: ReadArrays, stream: Stream
    ) -> Iterator[tuple[str, Arrays, Arrays]]:
        """Two rows of one shard, as the reader picks; and that the shards give the lens."""
        draws = stream.uniform(3) * [len(self.table.chunks), self.model.width, self.model.width]
        chunk, *rows = draws.astype(int).tolist()
        total = torch.stack([self._jacobians(engine, row, rows) for row in self.table.span(chunk)])
        stored = {name: matrix[rows] for name, matrix in (read(_shard(chunk)) or {}).items()}
        yield _shard(chunk), stored, self._named(total.sum(dim=0))
        for name, lens in self.finish(read):
            yield name, read(name) or {}, lens


def _shard(chunk: int) -> str:
    return f"shard-{chunk:06}"
