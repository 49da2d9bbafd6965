"""Whether claimed rows and arrays are what the model gives, within this machine's rounding noise.

The self-check, the recheck on a resume and `replay` all ask this.

A *gap* is the distance of a claimed value from the recomputed one: in nats for a log probability,
and as a ratio for a norm or vector. The *noise* is the root mean square (RMS) gap that arises when
this machine recomputes the same rows with other rounding. No claimed number enters it.

A group of rows from m prompts agrees if its RMS gap is at most max(3, 8 / sqrt(m)) times the noise.
The groups are each row, each condition, each level of a key, and all rows. No tolerance is below
float32's, or above the dtype's cap.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lawful_prereg.engine.rounding import EPSILON, rounded_otherwise
from lawful_prereg.engine.runner import TOLERANCE, Engine
from lawful_prereg.measure.job import TOKENS, BaseJob, Gaps, ReadArrays, relative_distance
from lawful_prereg.stats.arrays import Floats, Ints, group_means
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import Arrays

_GROUP_FACTOR, _ROW_FACTOR, _ARRAY_FACTOR = 3, 8, 4
"""The most that gaps may be, in multiples of the noise."""
_FLOOR = TOLERANCE["float32"]
_ARRAY_CAP = 1.0
"""Unrelated unit vectors are 1.41 apart."""
_NOISE_ROWS = 12
_DRAWS, _CLOSER_DRAWS = 3, 12
"""Roundings tried for a table's noise, and for that of rows which seem to differ."""


@dataclass(frozen=True)
class Mismatch:
    """Rows or an array that differ by more than the tolerance."""

    name: str
    """Of the column or array."""
    gap: float
    tolerance: float
    could_be_noise: bool
    """The noise explains the gap, but is beyond the cap: nothing can be told, either way."""
    rows: tuple[int, ...] = ()
    """The group's rows, the furthest first."""

    def __str__(self) -> str:
        return f"{self.gap:.3g} in {self.name} (tolerance {self.tolerance:.3g})"


@dataclass(frozen=True)
class Agreement:
    found: Arrays
    """The recomputed values."""
    difference: float
    """The largest gap."""
    tolerance: float
    """The most that a row was allowed in the column of that gap."""
    noise: dict[str, float]
    """For each number column, in its own units. In float32 it is the RMS difference found."""
    mismatch: Mismatch | None


def compare_rows(
    job: BaseJob, engine: Engine, rows: Sequence[int], claimed: Arrays, *, plain: bool
) -> Agreement:
    """Recompute `rows`, given in rising order, on the plain path or else on the engine's own.

    Either way, a mismatch is one that the plain path confirms.
    """
    return _Comparison(job, engine, rows, claimed).on(engine.plain if plain else engine)


def compare_arrays(
    job: BaseJob, engine: Engine, read: ReadArrays, seed: int
) -> tuple[str, Mismatch] | None:
    """The first stored file with an array that the plain path does not give, if there is one."""

    def rebuilt(on: Engine) -> Iterator[tuple[str, Arrays, Arrays]]:
        return job.rebuilt_arrays(on, read, Stream(seed, "replay arrays"))

    suspects: dict[tuple[str, str], tuple[float, NDArray[Any]]] = {}
    for file, claimed, found in rebuilt(engine.plain):
        for name in sorted(claimed.keys() | found.keys()):
            if name not in claimed or name not in found or claimed[name].shape != found[name].shape:
                return file, Mismatch(name, np.inf, _FLOOR, could_be_noise=False)
            if (gap := float(relative_distance(claimed[name], found[name]))) > _FLOOR:
                suspects[file, name] = gap, found[name]

    squares: dict[tuple[str, str], list[float]] = {suspect: [] for suspect in suspects}
    for draw in range(_CLOSER_DRAWS):
        if not suspects:
            return None
        with rounded_otherwise(engine.model, draw):
            for file, _, other in rebuilt(job.fastest(engine)):
                for name in (name for name in other if (file, name) in suspects):
                    distance = relative_distance(other[name], suspects[file, name][1])
                    squares[file, name].append(float(distance) ** 2)
        limits = {key: _ARRAY_FACTOR * float(np.sqrt(np.mean(squares[key]))) for key in suspects}
        suspects = {k: s for k, s in suspects.items() if s[0] > min(limits[k], _ARRAY_CAP)}
    if not suspects:
        return None
    file, name = max(suspects, key=lambda key: suspects[key][0] / max(limits[key], _FLOOR))
    gap, limit = suspects[file, name][0], limits[file, name]
    return file, Mismatch(name, gap, min(max(limit, _FLOOR), _ARRAY_CAP), gap <= limit)


class _Comparison:
    """Some rows and their claimed values. A *place* is an index into those rows."""

    def __init__(self, job: BaseJob, engine: Engine, rows: Sequence[int], claimed: Arrays) -> None:
        self.job, self.engine, self.claimed = job, job.fastest(engine), claimed
        self.rows = np.asarray(rows)
        self.cap, self.least_noise = TOLERANCE[job.model.dtype], EPSILON[job.model.dtype] / 2
        self.axis_places = np.unravel_index(self.rows, [len(axis) for axis in job.table.axes])
        first = job.table.axes[0]
        self.prompts = _codes(job.prompt_ids or range(len(first)))[self.axis_places[0]]
        self.own_noise: dict[int, dict[str, float]] = {}
        self.widest: dict[str, float] = {}
        """For each column, the largest tolerance that was applied."""

    def on(self, engine: Engine) -> Agreement:
        everywhere = np.arange(len(self.rows))
        found, gaps = self._recompute(self.job.fastest(engine), everywhere)
        if self.cap > _FLOOR:
            shuffled = Stream("noise").uniform(len(self.rows)).argsort()
            by_row, in_units = self._noise(np.sort(shuffled[:_NOISE_ROWS]), _DRAWS)
            noise = {name: _rms(by_row[name]) for name in gaps}
        else:  # The floor decides, so the noise is not worth a pass of the model.
            noise, in_units = dict.fromkeys(gaps, 0.0), self._differences([self.claimed], found)
        mismatch = next(self._mismatches(gaps, noise), None)
        furthest = max(gaps, key=lambda name: gaps[name].max())
        tolerance = self.widest.get(furthest, self.cap)
        return Agreement(found, float(gaps[furthest].max()), tolerance, in_units, mismatch)

    def _mismatches(self, gaps: Gaps, noise: dict[str, float]) -> Iterator[Mismatch]:
        for groups in self._groupings():
            pairs = np.unique(groups * len(self.job.table.axes[0]) + self.prompts)
            prompts = np.bincount(pairs // len(self.job.table.axes[0]))
            factors = np.maximum(_GROUP_FACTOR, _ROW_FACTOR / np.sqrt(prompts))
            for name, column in gaps.items():
                rms = np.sqrt(group_means(column**2, groups))
                limits = self._tolerance(factors * max(noise[name], self.least_noise))
                self.widest[name] = max(self.widest.get(name, 0), float(limits.max()))
                suspects = np.flatnonzero(rms > limits)
                for group in suspects[np.argsort(-rms[suspects], kind="stable")]:
                    places = np.flatnonzero(groups == group)
                    if found := self._look_closer(name, column, places, factors[group], noise):
                        yield found

    def _look_closer(
        self, name: str, gaps: Floats, places: Ints, factor: float, noise: dict[str, float]
    ) -> Mismatch | None:
        """Judge a group by the noise of its own furthest rows, since a large edit can make a row
        far noisier than its table; and then ask the plain path."""
        places = places[np.argsort(-gaps[places], kind="stable")]
        furthest, gap = np.sort(places[:_NOISE_ROWS]), _rms(gaps[places])
        if np.isinf(gap):
            return Mismatch(name, gap, self.cap, False, tuple(self.rows[places].tolist()))
        self._measure_own_noise(furthest, gaps)
        own = _rms([self.own_noise[place][name] for place in furthest.tolist()])
        limit = factor * max(own, noise[name], self.least_noise)
        tolerance = float(self._tolerance(limit))
        if gap > tolerance:
            gap = min(gap, _rms(self._recompute(self.engine.plain, furthest)[1][name]))
        if gap > tolerance:
            return Mismatch(name, gap, tolerance, gap <= limit, tuple(self.rows[places].tolist()))
        self.widest[name] = max(self.widest[name], tolerance)
        return None

    def _measure_own_noise(self, places: Ints, gaps: Floats) -> None:
        """Of these rows and, in the same passes, of others that are about as far out."""
        if wanted := [place for place in places.tolist() if place not in self.own_noise]:
            far = np.flatnonzero(gaps > gaps[places].max() / 2)
            others = [p for p in far[np.argsort(-gaps[far])].tolist() if p not in self.own_noise]
            batch = sorted(list(dict.fromkeys(wanted + others))[:_NOISE_ROWS])
            by_row = self._noise(np.array(batch), _CLOSER_DRAWS)[0]
            for at, place in enumerate(batch):
                self.own_noise[place] = {name: float(noise[at]) for name, noise in by_row.items()}

    def _tolerance(self, limit: Any) -> Any:
        return np.clip(limit, _FLOOR, self.cap)

    def _groupings(self) -> Iterator[Ints]:
        """Ways to number the rows' groups, finest first."""
        axes = self.job.table.axes
        yield np.arange(len(self.rows))
        conditions = self.rows % (self.job.table.rows // len(axes[0]))
        levels = [
            _codes(values)[places]
            for axis, places in zip(axes, self.axis_places, strict=True)
            for key, values in axis.keys.items()
            if key != "prompt"
        ]
        for groups in (conditions, *levels, np.zeros_like(self.rows)):
            yield np.unique(groups, return_inverse=True)[1]

    def _claims_at(self, places: Ints) -> tuple[list[int], Arrays]:
        return self.rows[places].tolist(), {n: cells[places] for n, cells in self.claimed.items()}

    def _recompute(self, engine: Engine, places: Ints) -> tuple[Arrays, Gaps]:
        """Values and gaps, a chunk at a time."""
        table, values, gaps = self.job.table, [], []
        chunks = np.searchsorted(table.chunks, self.rows[places], side="right")
        for part in np.split(places, np.flatnonzero(np.diff(chunks)) + 1):
            rows, claimed = self._claims_at(part)
            found = self.job.recomputed(engine, rows, claimed)
            tokens = self.job.discrete_gaps(engine, rows, claimed, found)
            gaps.append(self.job.gaps(rows, claimed, found) | {TOKENS: tokens})
            values.append({name: found[name] for name in table.values if name in found})
        finite_or_not = {n: np.where(np.isnan(g), np.inf, g) for n, g in _joined(gaps).items()}
        return _joined(values), finite_or_not

    def _noise(self, places: Ints, draws: int) -> tuple[Gaps, dict[str, float]]:
        """Each row's noise in each column; and each column's, in its own units."""
        rows, claimed = self._claims_at(places)
        found, others = self.job.recomputed(self.engine, rows, claimed), []
        for draw in range(draws):
            with rounded_otherwise(self.engine.model, draw):
                others.append(self.job.recomputed(self.engine, rows, claimed))
        gaps = _joined([self.job.gaps(rows, other, found) for other in others])
        squares = {n: np.nan_to_num(g, posinf=0).reshape(draws, -1) ** 2 for n, g in gaps.items()}
        noise = {name: np.sqrt(column.mean(axis=0)) for name, column in squares.items()}
        # Two tokens change places when their logits move towards each other.
        in_nats = [column for name, column in noise.items() if not name.endswith("_norm")]
        noise[TOKENS] = 2 * np.max(in_nats, axis=0)
        return noise, self._differences(others, found)

    def _differences(self, others: list[Arrays], found: Arrays) -> dict[str, float]:
        columns = self.job.table.columns
        numbers = [n for n in sorted(found) if n in columns and columns[n].type == "number"]
        apart = {name: _rms([other[name] - found[name] for other in others]) for name in numbers}
        return {name: float(f"{rms:.3g}") for name, rms in apart.items() if np.isfinite(rms)}


def _joined(parts: list[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _codes(values: Sequence[Any]) -> Ints:
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])


def _rms(values: Any) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
