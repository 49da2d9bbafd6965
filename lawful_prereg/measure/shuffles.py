"""Permuting a direction's high and low labels, for its `shuffled` controls."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from lawful_prereg.measure.resolved import ResolvedShuffles
from lawful_prereg.stats.random_generator import RandomGenerator


@dataclass(frozen=True)
class Units:
    """A unit is a group of prompts that change side together. Units of a block exchange sides.

    An arrangement gives each unit a side. Its mirror image, with every side swapped, gives the
    opposite vector and so the same ablation, and the two count as one.
    """

    unit_of_prompt: list[int]
    """For the high prompts and then the low."""
    block_of_unit: list[int]
    unit_is_high: list[bool]
    description: str

    def to_job(self, layers: list[int]) -> ResolvedShuffles:
        """The resolved recipe that a table's `job` holds, for vectors taken at these layers."""
        return ResolvedShuffles(
            layers=layers,
            unit_of_prompt=self.unit_of_prompt,
            block_of_unit=self.block_of_unit,
            unit_is_high=self.unit_is_high,
            description=self.description,
        )

    @classmethod
    def from_job(cls, resolved: ResolvedShuffles) -> Self:
        """The units that `to_job` stored."""
        return cls(
            unit_of_prompt=resolved["unit_of_prompt"],
            block_of_unit=resolved["block_of_unit"],
            unit_is_high=resolved["unit_is_high"],
            description=resolved["description"],
        )

    def other_arrangements(self) -> int:
        """How many arrangements there are besides the observed one."""
        sizes = Counter(self.block_of_unit)
        cells = Counter(zip(self.block_of_unit, self.unit_is_high, strict=True))
        total = math.prod(math.comb(size, cells[block, True]) for block, size in sizes.items())
        balanced = all(cells[block, True] == cells[block, False] for block in sizes)
        return (total // 2 if balanced else total) - 1

    def shuffles(self, count: int, rng: RandomGenerator) -> NDArray[np.bool_]:
        """[count, prompts]: which prompts are high in each of `count` other arrangements.

        They are drawn uniformly without replacement, each in a random one of its two mirror
        images. If the labels mean nothing, the observed arrangement is one more such draw, so
        its rank among them is uniform.
        """
        blocks = np.array(self.block_of_unit)
        observed = np.array(self.unit_is_high)
        in_block_order = observed[np.argsort(blocks, kind="stable")]
        drawn = {_up_to_mirror(observed): observed}
        while len(drawn) <= count:
            shuffled_within_blocks = np.lexsort((rng.uniform(len(blocks)), blocks))
            sides = np.empty_like(observed)
            sides[shuffled_within_blocks] = in_block_order
            drawn.setdefault(_up_to_mirror(sides), sides)
        others = np.stack(list(drawn.values()))[1:]  # The first is the observed one.
        return others[:, self.unit_of_prompt]


def _up_to_mirror(sides: NDArray[np.bool_]) -> bytes:
    """A key that is the same for an arrangement and for the one with every side swapped."""
    return np.packbits(sides ^ sides[0]).tobytes()
