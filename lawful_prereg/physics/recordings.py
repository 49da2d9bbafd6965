"""A study's recordings, read as its law takes them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from lawful_prereg.errors import InvalidInput, Problems, show
from lawful_prereg.physics import walker
from lawful_prereg.physics.doppler import DopplerLaw
from lawful_prereg.physics.law import Array
from lawful_prereg.physics.motion import read_array, read_capture, scene
from lawful_prereg.spec.laws import ArrayFiles, Doppler, LawSpec, MotionFiles, Source, Walkers
from lawful_prereg.stats.sketch import drawn_from, row_hashes, sketch

Locate = Callable[[str], Path]
_RUN = 8
"""Narrow rows are fingerprinted in runs of this many numbers, which do not recur by chance."""


@dataclass(frozen=True)
class Recording:
    name: str
    data: Array
    minhash: str
    filled: dict[str, int] = field(default_factory=dict)
    """How many frames of each marker were interpolated."""


def read_recordings(sources: list[Source], law: LawSpec, locate: Locate) -> list[Recording]:
    problems, found = Problems(), []
    for source in sources:
        for place, read in _readers(source, law, locate):
            with problems.at(place):
                found.append(read())
    problems.raise_any()
    return found


def drawn_from_search(test: list[Recording], search: list[Recording]) -> Iterator[str]:
    """A problem for each test recording that holds samples of the search recordings, in any order.
    A fingerprint misses a few samples drawn from many, so this compares them all."""
    pool = np.concatenate([row_hashes(recording.data) for recording in search])
    for recording in test:
        if count := drawn_from(row_hashes(recording.data), pool):
            yield (
                f"{count:,} samples of the test recording {recording.name} are in the search "
                "recordings too; the circuit is found on those, so test it on others"
            )


def _readers(
    source: Source, law: LawSpec, locate: Locate
) -> Iterator[tuple[str, Callable[[], Recording]]]:
    if isinstance(source, ArrayFiles) and not isinstance(law, Doppler):
        yield from ((file, partial(_array, file, locate)) for file in source.files)
    elif isinstance(source, MotionFiles) and isinstance(law, Doppler):
        yield from ((file, partial(_motion, file, locate, source, law)) for file in source.files)
    elif isinstance(source, Walkers) and isinstance(law, Doppler):
        if [point.name for point in law.points] != walker.POINTS:
            raise InvalidInput(f"walkers have the points {show(walker.POINTS)}; the law has others")
        for number in range(source.count):
            name = f"walker-{source.seed}-{number}"
            yield name, partial(_walker, name, number, source, law)
    else:
        fitting = '"motion" or "walkers"' if isinstance(law, Doppler) else '"arrays"'
        raise InvalidInput(f"kind: a {law.kind} law reads {fitting}, not {show(source.kind)}")


def _array(file: str, locate: Locate) -> Recording:
    data = read_array(locate(file))
    if len(bad := np.argwhere(~np.isfinite(data))):
        raise InvalidInput(f"holds {data[tuple(bad[0])]} at {bad[0].tolist()}; remove that row")
    data.flags.writeable = False
    rows = data.reshape(len(data), -1)
    length = min(-(-_RUN // rows.shape[1]), len(rows))
    runs = np.lib.stride_tricks.sliding_window_view(rows, length, axis=0)
    return Recording(PurePosixPath(file).stem, data, sketch(runs.reshape(len(runs), -1)))


def _motion(file: str, locate: Locate, source: MotionFiles, law: Doppler) -> Recording:
    capture = read_capture(locate(file), source, law)
    positions, filled = scene(capture, source, law)
    name = PurePosixPath(file).stem + ("@{:g}-{:g}".format(*source.span) if source.span else "")
    raw = capture.positions[capture.within(source.span)]
    return Recording(name, _in_view(positions, law), _motion_sketch(raw), filled)


def _walker(name: str, number: int, source: Walkers, law: Doppler) -> Recording:
    positions = walker.walk(source, number, law.rate)
    return Recording(name, _in_view(positions, law), _motion_sketch(positions))


def _in_view(positions: Array, spec: Doppler) -> Array:
    law = DopplerLaw(spec)
    recording = law.recording(positions)
    law.require_clear(recording)
    law.require_resolved(recording)
    return recording


def _motion_sketch(positions: Array) -> str:
    """Of single positions to 0.1 mm, so that the units, the order of the axes, the choice of
    markers and the radar's place do not matter."""
    samples = positions.reshape(-1, 3)
    return sketch(np.sort(np.rint(np.abs(samples[np.isfinite(samples[:, 0])]) * 1e4), axis=-1))
