"""Patching as it is defined: one hooked forward pass on the base inputs.

The patched components take their values from the source. Under `hold` all others take theirs from
the unpatched pass, and under `recompute` they are left to the network. Whatever is no component,
such as the embedding and the skip path, always carries the base inputs.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from lawful_prereg.measure.circuits.patching.network import Edit, Network, Site

Semantics = Literal["hold", "recompute"]


@dataclass(eq=False)
class Source:
    """What patched components take their values from."""

    output: Tensor
    """Of the unpatched network on the source's inputs."""
    values: dict[Site, Tensor]


class PlainPatcher:
    def __init__(self, network: Network, inputs: Tensor, semantics: Semantics) -> None:
        self.network, self.inputs, self.hold = network, inputs, semantics == "hold"
        self.base = self.source(inputs)

    def source(self, inputs: Tensor) -> Source:
        return Source(*self.network.read(inputs))

    def replaced(self, source: Source, values: dict[Site, Tensor]) -> Source:
        return Source(source.output, source.values | values)

    def patch(self, patched: frozenset[int], source: Source) -> Tensor:
        def edit(site: Site) -> Edit:
            def overwrite(value: Tensor) -> Tensor:
                others = self.base.values[site] if self.hold else value
                return torch.where(site.channels(patched, value), source.values[site], others)

            return overwrite

        sites = [s for s in self.network.sites if self.hold or patched.intersection(s.components)]
        with self.network.hooked({site: edit(site) for site in sites}):
            return self.network(self.inputs)
