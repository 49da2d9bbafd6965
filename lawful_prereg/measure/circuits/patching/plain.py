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
    """Patches a network on one batch of base `inputs`. `base` is their own unpatched pass."""

    def __init__(self, network: Network, inputs: Tensor, semantics: Semantics) -> None:
        self.network = network
        self.inputs = inputs
        self.hold = semantics == "hold"
        self.base = self.source(inputs)

    def source(self, inputs: Tensor) -> Source:
        """Run the network on another batch, and keep each site's tensor to patch from."""
        return Source(*self.network.read(inputs))

    def replaced(self, source: Source, values: dict[Site, Tensor]) -> Source:
        """A copy of a source, with other tensors at some sites."""
        return Source(source.output, source.values | values)

    def patch(self, patched: frozenset[int], source: Source) -> Tensor:
        """The network's output on the base inputs, with the components `patched` taken from
        `source`."""

        def edit(site: Site) -> Edit:
            def overwrite(value: Tensor) -> Tensor:
                others = self.base.values[site] if self.hold else value
                return torch.where(site.channels(patched, value), source.values[site], others)

            return overwrite

        sites = [s for s in self.network.sites if self.hold or patched.intersection(s.components)]
        with self.network.hooked({site: edit(site) for site in sites}):
            return self.network(self.inputs)
