"""Random draws built on raw PCG64 output, which NumPy promises to keep; its distributions may
change between releases."""

import hashlib
import json
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from lawful_prereg.stats.arrays import Codes, Floats, Ints

T = TypeVar("T")


class RandomGenerator:
    """A random generator that is seeded by a name, and gives the same draws on every machine."""

    def __init__(self, *name: str | int) -> None:
        """The stream that belongs to a name, such as (study seed, endpoint, purpose)."""
        digest = hashlib.sha256(json.dumps(name).encode()).digest()
        self._name = name
        self._bits = np.random.PCG64(int.from_bytes(digest, "big"))

    def in_lanes(
        self, draws: int, size: int, work: Callable[[int, "RandomGenerator"], list[T]]
    ) -> list[T]:
        """Share `draws` draws of `size` numbers each among lanes that run on threads, and join the
        lists that `work(draws, stream)` gives for each lane.

        The lanes and their streams follow from the size of the job alone, so the result is the same
        on any number of cores.
        """
        lanes = min(max(draws * size >> 21, 1), 8)
        shares = [(draws + lane) // lanes for lane in range(lanes)]
        rngs = [RandomGenerator(*self._name, lane) for lane in range(lanes)]
        if lanes == 1:
            return work(draws, rngs[0])
        with ThreadPoolExecutor(min(lanes, os.cpu_count() or 1)) as pool:
            return [item for lane in pool.map(work, shares, rngs) for item in lane]

    def words(self, shape: tuple[int, ...], size: int) -> NDArray[np.unsignedinteger]:
        """Uniform unsigned integers of `size` bytes."""
        count = math.prod(shape)
        raw = self._bits.random_raw((count * size + 7) // 8).astype("<u8", copy=False)
        return raw.view(f"<u{size}")[:count].reshape(shape)

    def below(self, limit: int | Ints, shape: tuple[int, ...]) -> Codes:
        """Integers in [0, limit), as the high half of word × limit. Small limits take 16-bit words
        and Lemire's rejection, and others 32-bit words. Each chance is right to 2**-32."""
        if not isinstance(limit, int) or limit > 1 << 11:
            return (self.words(shape, 4).astype(np.int64) * limit) >> 32
        words = self.words(shape, 2).ravel()
        scaled = words.astype(np.int32)
        scaled *= limit
        scaled >>= 16
        words *= limit  # What is left is the low half.
        rejected = (words < (1 << 16) % limit).nonzero()[0]
        if len(rejected):
            scaled[rejected] = self.below(np.array(limit), rejected.shape)
        return scaled.reshape(shape)

    def uniform(self, count: int) -> Floats:
        """Uniform draws from the open interval (0, 1)."""
        return ((self.words((count,), 8) >> 12).astype(np.float64) + 0.5) * 2.0**-52

    def normal(self, count: int) -> Floats:
        """Standard normal draws, by the Box-Muller transform."""
        radius, turn = self.uniform(2 * count).reshape(2, count)
        return np.asarray(np.sqrt(-2 * np.log(radius)) * np.cos(2 * np.pi * turn))
