"""A study's recordings, read as its law takes them."""

import math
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
from lawful_prereg.stats.minhash import drawn_from, minhash, row_hashes

Locate = Callable[[str], Path]
"""Gives the path of a file of the workspace."""
_RUN = 8
"""Narrow rows are fingerprinted in runs of this many numbers, which do not recur by chance."""


@dataclass(frozen=True)
class Recording:
    """One recording, whose `data` is the array that the law takes."""

    name: str
    data: Array
    minhash: str
    """A fingerprint of the content, by which it is known under another name or trimmed."""
    filled: dict[str, int] = field(default_factory=dict)
    """How many frames of each marker were interpolated."""


def read_recordings(sources: list[Source], law: LawSpec, locate: Locate) -> list[Recording]:
    """Read or simulate every recording of the sources, and report all their problems at once."""
    problems = Problems()
    found = []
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
    """For each recording of a source: its name for messages, and a function that reads it."""
    if isinstance(source, ArrayFiles) and not isinstance(law, Doppler):
        for file in source.files:
            yield file, partial(_read_array_file, file, locate)
    elif isinstance(source, MotionFiles) and isinstance(law, Doppler):
        for file in source.files:
            yield file, partial(_read_motion_file, file, locate, source, law)
    elif isinstance(source, Walkers) and isinstance(law, Doppler):
        if [point.name for point in law.points] != walker.POINTS:
            raise InvalidInput(f"walkers have the points {show(walker.POINTS)}; the law has others")
        for number in range(source.count):
            name = f"walker-{source.seed}-{number}"
            yield name, partial(_simulate_walker, name, number, source, law)
    else:
        fitting = '"motion" or "walkers"' if isinstance(law, Doppler) else '"arrays"'
        raise InvalidInput(f"kind: a {law.kind} law reads {fitting}, not {show(source.kind)}")


def _read_array_file(file: str, locate: Locate) -> Recording:
    """A .npy file as one recording, fingerprinted by its runs of consecutive rows."""
    data = read_array(locate(file))
    bad = np.argwhere(~np.isfinite(data))
    if len(bad):
        raise InvalidInput(f"holds {data[tuple(bad[0])]} at {bad[0].tolist()}; remove that row")
    data.flags.writeable = False
    rows = data.reshape(len(data), -1)
    length = min(math.ceil(_RUN / rows.shape[1]), len(rows))
    runs = np.lib.stride_tricks.sliding_window_view(rows, length, axis=0)
    return Recording(PurePosixPath(file).stem, data, minhash(runs.reshape(len(runs), -1)))


def _read_motion_file(file: str, locate: Locate, source: MotionFiles, law: Doppler) -> Recording:
    capture = read_capture(locate(file), source, law)
    positions, filled = scene(capture, source, law)
    name = PurePosixPath(file).stem + ("@{:g}-{:g}".format(*source.span) if source.span else "")
    raw = capture.positions[capture.within(source.span)]
    return Recording(name, _checked_recording(positions, law), _motion_minhash(raw), filled)


def _simulate_walker(name: str, number: int, source: Walkers, law: Doppler) -> Recording:
    positions = walker.walk(source, number, law.rate)
    return Recording(name, _checked_recording(positions, law), _motion_minhash(positions))


def _checked_recording(positions: Array, spec: Doppler) -> Array:
    """Positions, [frames, points, 3], as a recording, if they stay clear of the radar and slow
    enough for it."""
    law = DopplerLaw(spec)
    recording = law.recording(positions)
    law.require_clear(recording)
    law.require_resolved(recording)
    return recording


def _motion_minhash(positions: Array) -> str:
    """A fingerprint of single positions to 0.1 mm, without their signs or the order of their axes.
    So it does not depend on the units, the axes or the choice of markers."""
    samples = positions.reshape(-1, 3)
    seen = samples[np.isfinite(samples[:, 0])]
    tenths_of_mm = np.rint(np.abs(seen) * 1e4)
    return minhash(np.sort(tenths_of_mm, axis=-1))
