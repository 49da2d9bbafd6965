"""Permuting a direction's high and low labels, for its `shuffled` controls."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lawful_prereg.stats.stream import Stream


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

    def dump(self) -> dict[str, Any]:
        """The form that a table's `job` holds."""
        return asdict(self)

    @classmethod
    def from_job(cls, resolved: dict[str, Any]) -> Self:
        """The inverse of `dump`."""
        return cls(**{field.name: resolved[field.name] for field in fields(cls)})

    def other_arrangements(self) -> int:
        """How many arrangements there are besides the observed one."""
        sizes = Counter(self.block_of_unit)
        cells = Counter(zip(self.block_of_unit, self.unit_is_high, strict=True))
        total = math.prod(math.comb(size, cells[block, True]) for block, size in sizes.items())
        balanced = all(cells[block, True] == cells[block, False] for block in sizes)
        return (total // 2 if balanced else total) - 1

    def shuffles(self, count: int, stream: Stream) -> NDArray[np.bool_]:
        """[count, prompts]: which prompts are high in each of `count` other arrangements.

        They are drawn uniformly without replacement, each in a random one of its two mirror
        images. If the labels mean nothing, the observed arrangement is one more such draw, so
        its rank among them is uniform.
        """
        blocks, observed = np.array(self.block_of_unit), np.array(self.unit_is_high)
        in_block_order = observed[np.argsort(blocks, kind="stable")]
        drawn = {_up_to_mirror(observed): observed}
        while len(drawn) <= count:
            sides = np.empty_like(observed)
            sides[np.lexsort((stream.uniform(len(blocks)), blocks))] = in_block_order
            drawn.setdefault(_up_to_mirror(sides), sides)
        return np.stack(list(drawn.values()))[1:, self.unit_of_prompt]


def _up_to_mirror(sides: NDArray[np.bool_]) -> bytes:
    return np.packbits(sides ^ sides[0]).tobytes()
