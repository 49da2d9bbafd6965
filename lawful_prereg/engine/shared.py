"""The shared path: a whole prefix tree in one forward pass of the model's own decoder.

The decoder is called on the clean nodes, packed into one sequence with explicit positions. Hooks
append each edited node at the stage where it joins, and extend the blocks' other per-token
arguments (rotary angles, per-layer inputs) from its twin. Attention goes through the frozen
implementation, one tile of the tree at a time.

Cost: each distinct prefix once, plus, for each edited token, the layers above its edit.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from lawful_prereg.engine.architecture import windows
from lawful_prereg.engine.batched import batched_tokens, run_batched
from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.request import Point, Reading, Request, edited
from lawful_prereg.engine.sites import visiting
from lawful_prereg.engine.tree import CLEAN, Tree

_TILE = {"cpu": 96}
"""The fewest queries in a tile. An accelerator prefers few large calls to little arithmetic."""
_WORTH = 0.9
"""A tree's attention costs a little more, so it must cut the work to this share."""
_NAME = "lawful_tree"
_attend: ContextVar[Callable[..., Tensor]] = ContextVar("attend")


def run_shared(model: LanguageModel, requests: Sequence[Request], vectors: Tensor) -> Reading:
    tree = Tree(requests)
    if not tree.has_donors and tree.tokens_per_layer() > _WORTH * batched_tokens(requests):
        return run_batched(model, requests, vectors)
    states = TreePass(model, tree, vectors).run()
    return Reading(states, tree.rows, lambda wanted: model.slabs(states[wanted]))


@contextmanager
def attending(model: LanguageModel, attend: Callable[..., Tensor]) -> Iterator[None]:
    """Hand every attention of the model to `attend(module, query, key, value, **options)`."""
    token, frozen = _attend.set(attend), model.config._attn_implementation
    model.config._attn_implementation = _NAME
    try:
        yield
    finally:
        model.config._attn_implementation = frozen
        _attend.reset(token)


def frozen_attention(module: nn.Module, implementation: str) -> Callable[..., tuple[Tensor, Any]]:
    function: Callable[..., tuple[Tensor, Any]] = (
        sys.modules[type(module).__module__].eager_attention_forward
        if implementation == "eager"
        else AttentionInterface()[implementation]
    )
    return function


class TreePass:
    def __init__(
        self,
        model: LanguageModel,
        tree: Tree,
        vectors: Tensor,
        keep: Callable[[Tensor, Tensor], None] | None = None,
    ) -> None:
        """`keep` gets each layer's keys and values."""
        self.model, self.tree, self.vectors, self.keep = model, tree, vectors, keep
        self.clean = tree.joined_by(CLEAN)
        self.twin = self._tensor(tree.twin)
        self.windows = windows(model.config)
        self.implementation = model.config._attn_implementation
        self.layer = 0
        self.reads: dict[Point, list[tuple[int, int]]] = defaultdict(list)
        for (point, node), row in tree.reads.items():
            self.reads[point].append((node, row))
        self.states = model.blank_states(len(tree.reads))
        self._tiles: dict[int | None, list[tuple[slice, Tensor, Tensor]]] = {}

    def run(self) -> Tensor:
        model, tree = self.model, self.tree
        points, deepest = [*self.reads, *tree.edits], max(point.layer for point in self.reads)
        with (
            attending(model, self._attend),
            visiting(model, points, self._visit, self._after, deepest) as hooks,
        ):
            for block in model.blocks:
                hook = block.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
                hooks.enter_context(hook)
            model.stack(
                input_ids=self._tensor(tree.token[None, : self.clean]),
                position_ids=self._tensor(tree.position[None, : self.clean]),
                use_cache=False,
            )
        return self.states

    def as_of(self, nodes: Tensor, joined: int) -> Tensor:
        """Who stands for each node where only so many have joined: itself, or else its twin."""
        return torch.where(nodes < joined, nodes, self.twin[nodes])

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.model.device)

    def _joined(self, states: Tensor, stage: int) -> Tensor:
        joining = self.twin[states.shape[1] : self.tree.joined_by(stage)]
        return (
            torch.cat([states, states[:, joining.to(states.device)]], dim=1)
            if len(joining)
            else states
        )

    def _before(self, _block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        states = self._joined(args[0], 2 * self.layer)
        if states.shape[1] == self.clean:
            return None

        def extended(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(extended, value))
            if isinstance(value, Tensor) and value.shape[:2] == (1, self.clean):
                return value.index_select(1, self.twin[: states.shape[1]].to(value.device))
            return value

        return (states, *extended(args[1:])), {k: extended(value) for k, value in kwargs.items()}

    def _after(self, layer: int, states: Tensor) -> Tensor:
        self.layer = layer + 1
        return self._joined(states, 2 * layer + 1)

    def _visit(self, point: Point, states: Tensor) -> None:
        states = states[0]
        for (_, op, donated, referred), edits in sorted(self.tree.edits.get(point, {}).items()):
            nodes, sources, references, amounts = map(list, zip(*edits, strict=True))
            origin = states if donated else self.vectors
            given, others = origin[sources], origin[references] if referred else None
            states[nodes] = edited(states[nodes], op, given, amounts, others)
        if point in self.reads:
            nodes, rows = map(list, zip(*self.reads[point], strict=True))
            self.states[rows, : states.shape[1]] = states[nodes].to(self.states.device)

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Tensor:
        attention, outputs = frozen_attention(module, self.implementation), []
        if self.keep:
            self.keep(key, value)
        for run, nodes, mask in self._tiled(self.windows[self.layer], query.dtype):
            if run.start >= query.shape[2]:
                break
            # Where layers share keys and values, these were made before some nodes had joined.
            nodes, mask = self.as_of(nodes, key.shape[2]).to(key.device), mask.to(key.device)
            seen = key.index_select(2, nodes), value.index_select(2, nodes)
            outputs.append(attention(module, query[:, :, run], *seen, mask, **options)[0])
        return torch.cat(outputs, dim=1)

    def _tiled(self, window: int | None, dtype: torch.dtype) -> list[tuple[slice, Tensor, Tensor]]:
        if window not in self._tiles:
            shut = torch.tensor(torch.finfo(dtype).min, dtype=dtype, device=self.model.device)
            self._tiles[window] = [
                (run, self._tensor(keys), torch.where(self._tensor(sees), 0, shut)[None, None])
                for run, keys, sees in self.tree.tiles(window, _TILE.get(shut.device.type, 1024))
            ]
        return self._tiles[window]


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    options.pop("attention_mask", None)
    return _attend.get()(module, query, key, value, **options), None


AttentionInterface.register(_NAME, _dispatch)
