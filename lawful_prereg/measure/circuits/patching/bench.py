"""A network on a set of samples: arrays in, the law's observable out."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from lawful_prereg.errors import InvalidInput
from lawful_prereg.measure.circuits.patching.attention import attend
from lawful_prereg.measure.circuits.patching.cached import CachedPatcher
from lawful_prereg.measure.circuits.patching.network import Network, Site
from lawful_prereg.measure.circuits.patching.plain import PlainPatcher, Semantics, Source
from lawful_prereg.physics import Array

Sources = list[Source]
"""One for each batch."""


@dataclass(frozen=True)
class Rig:
    """A network, and how it is run and read."""

    network: Network
    observe: Callable[[Array], Array]
    semantics: Semantics
    batch: int = 64
    device: str = "cpu"
    patcher: type[PlainPatcher] = CachedPatcher

    @property
    def plain(self) -> "Rig":
        return replace(self, patcher=PlainPatcher)

    def batches(self, inputs: Array) -> Iterator[Tensor]:
        dtype = torch.float32 if inputs.dtype.kind == "f" else torch.int64
        for start in range(0, len(inputs), self.batch):
            part = np.ascontiguousarray(inputs[start : start + self.batch])
            yield torch.tensor(part, dtype=dtype, device=self.device)

    def observed(self, outputs: list[Tensor]) -> Array:
        return np.asarray(self.observe(torch.cat(outputs).cpu().numpy()), dtype=np.float32)


class Bench:
    def __init__(self, rig: Rig, inputs: Array) -> None:
        self.rig = rig
        self.patchers = [rig.patcher(rig.network, x, rig.semantics) for x in rig.batches(inputs)]
        self.base = self.unpatched([patcher.base for patcher in self.patchers])

    def sources(self, inputs: Array) -> Sources:
        return [p.source(x) for p, x in zip(self.patchers, self.rig.batches(inputs), strict=True)]

    def unpatched(self, sources: Sources) -> Array:
        return self.rig.observed([source.output for source in sources])

    def patch(self, patched: frozenset[int], sources: Sources) -> Array:
        pairs = zip(self.patchers, sources, strict=True)
        return self.rig.observed([patcher.patch(patched, source) for patcher, source in pairs])

    def halves(self, inputs: Array, cases: list[tuple[frozenset[int], frozenset[int]]]) -> Array:
        """[cases, 3, samples]. A case is some heads and what else is patched. The heads take from
        `inputs` their pattern alone, their values alone, and both."""
        network, outputs = self.rig.network, [[list[Tensor]() for _ in range(3)] for _ in cases]
        for patcher, batch in zip(self.patchers, self.rig.batches(inputs), strict=True):
            source, (whole, moved) = patcher.source(batch), _inside(network, batch)
            crossed: list[dict[Site, Tensor]] = [{}, {}]
            for site, (pattern, values, arrange) in _inside(network, patcher.inputs)[1].items():
                crossed[0][site] = arrange(attend(moved[site][0], values))
                crossed[1][site] = arrange(attend(pattern, moved[site][1]))
            for (heads, others), found in zip(cases, outputs, strict=True):
                for half, output in zip(crossed, found, strict=False):
                    mixed = {
                        site: torch.where(site.channels(heads, value), value, whole[site])
                        for site, value in half.items()
                        if heads.intersection(site.components)
                    }
                    output.append(patcher.patch(heads | others, patcher.replaced(source, mixed)))
                found[2].append(patcher.patch(heads | others, source))
        return np.array([[self.rig.observed(output) for output in found] for found in outputs])


Inside = tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]
"""A pattern, values, and what brings their product into the layout of the site."""


def _inside(network: Network, inputs: Tensor) -> tuple[dict[Site, Tensor], dict[Site, Inside]]:
    seen: dict[torch.nn.Module, Tensor] = {}
    with ExitStack() as stack:
        for module in (module for site in network.sites for module in site.inside or ()):
            stack.enter_context(
                module.register_forward_hook(lambda m, _, out: seen.update({m: out.clone()}))
            )
        values = network.read(inputs)[1]
    return values, {
        site: _checked(site, values[site], *(seen.get(module) for module in site.inside))
        for site in network.sites
        if site.inside
    }


def _checked(site: Site, heads: Tensor, pattern: Tensor | None, values: Tensor | None) -> Inside:
    layouts: list[Callable[[Tensor], Tensor]] = [
        lambda product: product.reshape(heads.shape),
        lambda product: product.transpose(0, 1).reshape(heads.shape),
    ]
    if pattern is not None and values is not None:
        product = attend(pattern, values)
        for arrange in layouts if product.numel() == heads.numel() else ():
            if (arrange(product) - heads).abs().max() <= 1e-3 * heads.abs().max():
                return pattern, values, arrange
    raise InvalidInput(f"{site.name} are not the product of the `pattern` and `values` named")
