"""The shared path: a whole prefix tree in one forward pass of the model's own decoder.

The decoder is called on the clean nodes, packed into one sequence with explicit positions. Hooks
append each edited node at the layer where it joins, and extend the blocks' other per-token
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
from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.request import Reading, Request, edited
from lawful_prereg.engine.tree import CLEAN, Tree

_TILE = {"cpu": 96}
"""The fewest queries in a tile. An accelerator prefers few large calls to little arithmetic."""
_NAME = "lawful_tree"
_current: ContextVar["_Pass"] = ContextVar("tree_pass")


def run_shared(model: LanguageModel, requests: Sequence[Request], vectors: Tensor) -> Reading:
    tree = Tree(requests)
    states = _Pass(model, tree, vectors).run()
    return Reading(states, tree.rows, lambda wanted: model.slabs(states[wanted]))


class _Pass:
    def __init__(self, model: LanguageModel, tree: Tree, vectors: Tensor) -> None:
        self.model, self.tree, self.vectors = model, tree, vectors
        self.clean = tree.joined_by(CLEAN)
        self.twin = self._tensor(tree.twin)
        self.windows = windows(model.config)
        self.implementation = model.config._attn_implementation
        self.layer = 0
        self.reads: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for (layer, node), row in tree.reads.items():
            self.reads[layer].append((node, row))
        self.states = model.head.weight.new_empty(len(tree.reads), model.config.hidden_size)
        self._tiles: dict[int | None, list[tuple[slice, Tensor, Tensor]]] = {}

    def run(self) -> Tensor:
        model, tree = self.model, self.tree
        with self._attending(), model.after_blocks(self._after, max(self.reads)) as hooks:
            for block in model.blocks:
                hooks.enter_context(block.register_forward_pre_hook(self._before, with_kwargs=True))
            model.stack(
                input_ids=self._tensor(tree.token[None, : self.clean]),
                position_ids=self._tensor(tree.position[None, : self.clean]),
                use_cache=False,
            )
        return self.states

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.model.device)

    @contextmanager
    def _attending(self) -> Iterator[None]:
        token = _current.set(self)
        self.model.config._attn_implementation = _NAME
        try:
            yield
        finally:
            self.model.config._attn_implementation = self.implementation
            _current.reset(token)

    def _before(self, _block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        nodes = self.tree.joined_by(self.layer - 1)
        if nodes == self.clean:
            return None

        def extended(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(extended, value))
            if isinstance(value, Tensor) and value.shape[:2] == (1, self.clean):
                return value.index_select(1, self.twin[:nodes])
            return value

        return extended(args), {name: extended(value) for name, value in kwargs.items()}

    def _after(self, layer: int, states: Tensor) -> Tensor:
        if len(joining := self.twin[states.shape[1] : self.tree.joined_by(layer)]):
            states = torch.cat([states, states[:, joining]], dim=1)
        for turn in sorted(key for key in self.tree.edits if key[0] == layer):
            nodes, edits = map(list, zip(*self.tree.edits[turn], strict=True))
            states[0, nodes] = edited(states[0, nodes], edits, self.vectors)
        if layer in self.reads:
            nodes, rows = map(list, zip(*self.reads[layer], strict=True))
            self.states[rows] = states[0, nodes]
        self.layer = layer + 1
        return states

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        attention: Callable[..., tuple[Tensor, Any]] = (
            sys.modules[type(module).__module__].eager_attention_forward
            if self.implementation == "eager"
            else AttentionInterface()[self.implementation]
        )
        outputs = []
        for run, keys, mask in self._tiled(self.windows[self.layer], query.dtype):
            if run.start >= query.shape[2]:
                break
            # A node that had not joined when these keys were made is still its twin. That layer
            # is this one, or, where layers share keys and values, an earlier one.
            keys = torch.where(keys < key.shape[2], keys, self.twin[keys])
            seen = key.index_select(2, keys), value.index_select(2, keys)
            outputs.append(attention(module, query[:, :, run], *seen, mask, **options)[0])
        return torch.cat(outputs, dim=1), None

    def _tiled(self, window: int | None, dtype: torch.dtype) -> list[tuple[slice, Tensor, Tensor]]:
        if window not in self._tiles:
            shut = torch.tensor(torch.finfo(dtype).min, dtype=dtype, device=self.model.device)
            self._tiles[window] = [
                (run, self._tensor(keys), torch.where(self._tensor(sees), 0, shut)[None, None])
                for run, keys, sees in self.tree.tiles(window, _TILE.get(shut.device.type, 1024))
            ]
        return self._tiles[window]


def _tree_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, _mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    options.pop("attention_mask", None)
    return _current.get().attend(module, query, key, value, **options)


AttentionInterface.register(_NAME, _tree_attention)
