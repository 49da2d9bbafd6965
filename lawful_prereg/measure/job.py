"""What the runner asks of a computed measurement."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lawful_prereg.engine.runner import Engine
from lawful_prereg.measure.lenses import Lenses
from lawful_prereg.spec.lock import Lock, unpack
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import FITTED, Arrays

ReadArrays = Callable[[str], Arrays | None]
Gaps = dict[str, NDArray[Any]]
"""For each column, each row's distance between two computations."""
TOKENS = "tokens or ranks"
"""The name of the gaps in all columns that are not numbers or vectors."""


class BaseJob(ABC):
    def __init__(self, lock: Lock, measurement: str, root: Path) -> None:
        self.lock, self.root, self.table = lock, root, lock.tables[measurement]
        self.spec: Any = lock.measurement(measurement)
        self.model = lock.models[self.table.model or ""]
        self.lenses = Lenses(lock, root)
        # Half precision's tolerance, taken as a ratio, would pass almost any vector.
        self._sharpness = 1 if self.model.dtype == "float32" else 5
        self.prompt_ids: list[str] = self.table.axes[0].keys.get("prompt", [])

    def fit(self, engine: Engine) -> Arrays:
        """Arrays that all rows need. They are stored once, and a resumed run reads them back."""
        return {}

    def use(self, arrays: Arrays) -> None:  # noqa: B027
        """Take what `fit` gave."""

    @abstractmethod
    def values(self, engine: Engine, rows: Sequence[int]) -> Arrays:
        """The value columns of these rows."""

    def chunk(self, engine: Engine, number: int) -> tuple[Arrays, dict[str, Arrays]]:
        """A chunk's values, and any named files of arrays that go with it."""
        return self.values(engine, self.table.span(number)), {}

    def finish(self, read: ReadArrays) -> Iterator[tuple[str, Arrays]]:
        """Named files of arrays that are made from the stored ones, once all chunks are there."""
        return iter(())

    def rebuilt_arrays(
        self, engine: Engine, read: ReadArrays, stream: Stream
    ) -> Iterator[tuple[str, Arrays, Arrays]]:
        """For each stored file of arrays: its name, what it holds and what `engine` gives."""
        yield FITTED, read(FITTED) or {}, self.fit(engine)

    def fastest(self, engine: Engine) -> Engine:
        """The engine with which to recompute rows in bulk."""
        return engine

    def recomputed(self, engine: Engine, rows: Sequence[int], claimed: Arrays) -> Arrays:
        """The values with which those claimed for some rows are compared."""
        return self.values(engine, rows)

    def gaps(self, rows: Sequence[int], claimed: Arrays, found: Arrays) -> Gaps:
        """How far claimed numbers are from those found, in the units of a log probability. Norms
        and vectors are compared as ratios."""
        gaps = {}
        for name in self.table.values:
            if (kind := self.table.columns[name].type) == "number":
                gaps[name] = np.abs(claimed[name] - found[name]) / self.size_of(name, found)
            elif kind == "vector":
                gaps[name] = self._sharpness * relative_distance(claimed[name], found[name], axis=1)
        return gaps

    def size_of(self, column: str, values: Arrays) -> Any:
        """The magnitude against which a column's rounding errors are measured."""
        return 1

    def discrete_gaps(
        self, engine: Engine, rows: Sequence[int], claimed: Arrays, found: Arrays
    ) -> NDArray[Any]:
        """How much rounding it would take to explain the differences in tokens and ranks."""
        return np.zeros(len(rows))

    def telling(self, rows: range) -> Sequence[int]:
        """The rows most worth checking against the plain path."""
        return rows

    def longest(self) -> range:
        """The rows of the longest prompt, which is the likeliest to outrun a sliding window."""
        lengths = [self.model.prompts[name].ids.count(" ") for name in self.prompt_ids] or [0]
        place, each = int(np.argmax(lengths)), self.table.rows // len(lengths)
        return range(place * each, (place + 1) * each)

    def tokens(self, prompt: str) -> tuple[int, ...]:
        return unpack(self.model.prompts[prompt].ids)

    def places(self, rows: Sequence[int]) -> list[tuple[int, ...]]:
        """Each row's place on every axis."""
        shape = [len(axis) for axis in self.table.axes]
        return list(zip(*(at.tolist() for at in np.unravel_index(rows, shape)), strict=True))


def relative_distance(claimed: NDArray[Any], found: NDArray[Any], axis: int | None = None) -> Any:
    """|claimed − found| / |found|, which is infinite where either is not finite."""
    found = found.astype(np.float64)
    size = np.maximum(np.linalg.norm(found, axis=axis), 1e-30)
    return np.nan_to_num(
        np.linalg.norm(claimed - found, axis=axis) / size, nan=np.inf, posinf=np.inf
    )
