"""Patching that computes nothing twice.

Left alone, a site's tensor depends only on which earlier components are patched, and under `hold`
on none. So it is kept under that key, and the modules behind a known site are not run.

A network can go further by saying how its blocks' writes reach its readout (`Pooling`). The
readout's input is then the base one plus each site's change, pooled before it is projected; and the
forward pass stops at the last unknown site, or under `hold` is never run.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from lawful_prereg.measure.circuits.patching.attention import Heads
from lawful_prereg.measure.circuits.patching.network import Network, Site
from lawful_prereg.measure.circuits.patching.plain import PlainPatcher, Semantics, Source
from lawful_prereg.stats.arrays import keep_heap

Key = tuple[Site, frozenset[int]]
_KEPT = 4
"""A memo holds at most this many times the bytes of one pass's sites."""


class Pooling(Protocol):
    """For a network whose output is readout(u), with u affine in every site's write."""

    readout: nn.Module

    def pool(self, block: str, tokens: Tensor) -> Tensor:
        """The linear map from a block's tokens to those of u. It treats all channels alike."""

    def carry(self, block: str, write: Tensor) -> Tensor:
        """The linear map from a block's channels to those of u, for pooled tokens."""


class _Memo(OrderedDict[Key, Tensor]):
    """Forgets what was used longest ago."""

    used = 0

    def recall(self, key: Key) -> Tensor | None:
        if key in self:
            self.move_to_end(key)
        return self.get(key)

    def keep(self, key: Key, value: Tensor, limit: int) -> None:
        if key not in self:
            self[key], self.used = value, self.used + value.nbytes
        while self.used > limit:
            self.used -= self.popitem(last=False)[1].nbytes


@dataclass(eq=False)
class _Source(Source):
    pooled: dict[Site, Tensor] = field(default_factory=dict)
    whole_memo: _Memo = field(default_factory=_Memo)
    pooled_memo: _Memo = field(default_factory=_Memo)


class _Done(BaseException):
    """Ends a forward pass early, through any `except Exception` of the user's."""


class CachedPatcher(PlainPatcher):
    base: _Source

    def __init__(self, network: Network, inputs: Tensor, semantics: Semantics) -> None:
        keep_heap()
        pools = all(hasattr(network.module, name) for name in ("pool", "carry", "readout"))
        self.pooling = cast(Pooling, network.module) if pools else None
        heads = (module for module in network.module.modules() if isinstance(module, Heads))
        self.quick: dict[nn.Module, Callable[..., Any]] = {each: each.quickly for each in heads}
        seen: list[Tensor] = []
        with ExitStack() as stack:
            if self.pooling:
                stack.enter_context(
                    self.pooling.readout.register_forward_pre_hook(
                        lambda _, given: seen.append(given[0].clone())
                    )
                )
            super().__init__(network, inputs, semantics)
        self.order = list(self.base.pooled or self.base.values)
        self.limit = _KEPT * sum(value.nbytes for value in self.base.values.values())
        with torch.inference_mode():
            self.stream = seen[:1]
            self.writes = {site: self._write(site, v) for site, v in self.base.pooled.items()}

    def source(self, inputs: Tensor) -> _Source:
        with _forwarding(self.quick):
            if self.pooling and self.hold:
                output, pooled = self.network.read(inputs, keep=self._pool)
                return _Source(output, {}, pooled)
            output, values = self.network.read(inputs)
        return self.replaced(_Source(output, {}), values)

    def replaced(self, source: Source, values: dict[Site, Tensor]) -> _Source:
        pooled = {site: self._pool(site, v) for site, v in values.items() if self.pooling}
        return _Source(source.output, source.values | values, cast(_Source, source).pooled | pooled)

    def patch(self, patched: frozenset[int], source: Source) -> Tensor:
        source, keys, earlier = cast(_Source, source), {}, frozenset[int]()
        for site in self.order:
            if not patched.issuperset(site.components):
                keys[site] = site, earlier
            if not self.hold:
                earlier |= patched.intersection(site.components)
        with torch.inference_mode():
            if not self.pooling:
                return self._forward(patched, source, keys, {}, None)
            pooled = {
                site: source.pooled_memo.recall(key) if key[1] else self.base.pooled[site]
                for site, key in keys.items()
            }
            if unknown := [site for site, value in pooled.items() if value is None]:
                with suppress(_Done):
                    self._forward(patched, source, keys, pooled, unknown[-1])
            stream = self.stream[0].clone()
            for site in self.order:
                value = _mixed(site, patched, pooled.get(site), source.pooled[site])
                if value is not self.base.pooled[site]:
                    stream.add_(self._write(site, value)).sub_(self.writes[site])
            output: Tensor = self.pooling.readout(stream)
        return output

    def _forward(
        self,
        patched: frozenset[int],
        source: _Source,
        keys: dict[Site, Key],
        pooled: dict[Site, Tensor | None],
        last: Site | None,
    ) -> Tensor:
        """A pass that computes only the unknown sites, fills in `pooled`, and stops at `last`."""

        def interpose(site: Site, known: Tensor | None, compute: bool) -> Callable[..., Any]:
            forward = site.module.forward

            def visit(*given: Any, **options: Any) -> Any:
                value = known
                if compute:
                    value = given[0] if site.heads else forward(*given, **options)
                    if site is not last or site is not self.order[-1]:
                        kept = value if site.feeders else value.clone()
                        source.whole_memo.keep(keys[site], kept, self.limit)
                if value is not None and self.pooling and pooled[site] is None:
                    pooled[site] = small = self._pool(site, value)
                    source.pooled_memo.keep(keys[site], small, self.limit)
                if site is last:
                    raise _Done
                value = _mixed(site, patched, value, source.values[site])
                value = value if site.feeders else value.clone()
                return forward(value, *given[1:], **options) if site.heads else value

            return visit

        forwards, nothing = dict(self.quick), self.inputs.new_empty(0, dtype=torch.float32)
        for site in self.order:
            known = None
            if key := keys.get(site):
                known = source.whole_memo.recall(key) if key[1] else self.base.values[site]
            compute = key is not None and known is None
            forwards[site.module] = interpose(site, known, compute)
            if not compute:
                forwards |= dict.fromkeys(site.feeders, lambda *_, **__: nothing)
        with _forwarding(forwards):
            return self.network(self.inputs)

    def _pool(self, site: Site, value: Tensor) -> Tensor:
        return cast(Pooling, self.pooling).pool(site.block, value)

    def _write(self, site: Site, pooled: Tensor) -> Tensor:
        write = site.module(pooled) if site.heads else pooled
        return cast(Pooling, self.pooling).carry(site.block, write)


def _mixed(site: Site, patched: frozenset[int], own: Tensor | None, source: Tensor) -> Tensor:
    if own is None:
        return source
    if patched.isdisjoint(site.components):
        return own
    # Exact at weights of 0 and 1, and several times quicker than `where`.
    return torch.lerp(own, source, site.channels(patched, own).to(own.dtype))


@contextmanager
def _forwarding(forwards: dict[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    own = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, before in own.items():
            del vars(module)["forward"]
            if before:
                vars(module)["forward"] = before
