"""What the runner asks of a computed measurement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lawful_prereg.engine.runner import Engine
from lawful_prereg.spec.lock import Lock, unpack

Arrays = dict[str, NDArray[Any]]


class BaseJob(ABC):
    def __init__(self, lock: Lock, measurement: str, root: Path) -> None:
        self.lock, self.root, self.table = lock, root, lock.tables[measurement]
        self.spec: Any = next(m for m in lock.protocol.measurements if m.id == measurement)
        self._encodings = lock.models[self.table.model or ""].prompts
        self.prompt_ids: list[str] = self.table.axes[0].keys["prompt"]

    def fit(self, engine: Engine) -> Arrays:
        """Arrays that all rows need. They are stored once, and a resumed run reads them back."""
        return {}

    def fit_disagreement(self, engine: Engine, claimed: Arrays) -> float:
        """The largest relative distance of claimed arrays from what `engine` gives."""
        found = self.fit(engine)
        if {n: a.shape for n, a in found.items()} != {n: a.shape for n, a in claimed.items()}:
            return np.inf
        gaps = [np.linalg.norm(claimed[n] - a) / np.linalg.norm(a) for n, a in found.items()]
        return float(np.nan_to_num(np.max(gaps, initial=0), nan=np.inf))

    def use(self, arrays: Arrays) -> None:  # noqa: B027
        """Take what `fit` gave."""

    @abstractmethod
    def values(self, engine: Engine, rows: Sequence[int]) -> Arrays:
        """The value columns of these rows."""

    def disagreement(self, engine: Engine, rows: Sequence[int], claimed: Arrays) -> float:
        """How far values claimed for some rows are from what `engine` gives, in the units of a
        log probability. Norms are compared as ratios."""
        found, gaps = self.values(engine, rows), []
        for name, column in self.table.columns.items():
            if name in found and column.type == "number":
                size = np.maximum(self.size_of(name, found), 1)
                gaps.append(np.abs(claimed[name] - found[name]) / size)
        gaps.append(self.discrete_gaps(engine, rows, claimed, found))
        return float(np.nan_to_num(np.concatenate(gaps).max(), nan=np.inf, posinf=np.inf))

    def size_of(self, column: str, values: Arrays) -> Any:
        """The magnitude against which a column's rounding errors are measured."""
        return 1

    @abstractmethod
    def discrete_gaps(
        self, engine: Engine, rows: Sequence[int], claimed: Arrays, found: Arrays
    ) -> NDArray[Any]:
        """How much rounding it would take to explain the differences in tokens and ranks."""

    def telling(self, rows: range) -> Sequence[int]:
        """The rows most worth checking against the plain path."""
        return rows

    def longest(self) -> range:
        """The rows of the longest prompt, which is the likeliest to outrun a sliding window."""
        lengths = [self._encodings[name].ids.count(" ") for name in self.prompt_ids]
        place, each = int(np.argmax(lengths)), self.table.rows // len(lengths)
        return range(place * each, (place + 1) * each)

    def tokens(self, prompt: int) -> tuple[int, ...]:
        return unpack(self._encodings[self.prompt_ids[prompt]].ids)

    def places(self, rows: Sequence[int]) -> list[tuple[int, ...]]:
        """Each row's place on every axis."""
        shape = [len(axis) for axis in self.table.axes]
        return list(zip(*(at.tolist() for at in np.unravel_index(rows, shape)), strict=True))
