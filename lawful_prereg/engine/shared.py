"""The shared path: a whole prefix tree in one forward pass of the model's own decoder.

`prefix_tree` defines nodes, twins and joining. The decoder is called on the unedited nodes, packed
into one sequence with explicit positions. Hooks append each edited node at the stage where it
joins, and copy the blocks' other per-token arguments (rotary angles, per-layer inputs) from its
twin. Attention is the model's own function, called on one tile of the tree at a time.

Cost: each distinct prefix once, plus, for each edited token, the layers above its edit.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lawful_prereg.engine.architecture import sliding_windows
from lawful_prereg.engine.attention import additive_mask, attention_function, replacing_attention
from lawful_prereg.engine.batched import batched_tokens, run_batched
from lawful_prereg.engine.edits import EditApplier
from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.prefix_tree import UNEDITED, PrefixTree
from lawful_prereg.engine.request import Point, Reading, Request
from lawful_prereg.engine.sites import blank_states, inside_stage, output_stage, visiting

_TILE_QUERIES = {"cpu": 96}
"""The fewest queries in a tile. An accelerator prefers few large calls to little arithmetic."""
_WORTH = 0.9
"""A tree's attention costs a little more, so it must cut the work to this share of batching's."""


def run_shared(model: LanguageModel, requests: Sequence[Request], vectors: Tensor) -> Reading:
    """Compute the requests as one prefix tree, or in batches where a tree would save too little."""
    tree = PrefixTree(requests)
    if not tree.has_donors and tree.tokens_per_layer() > _WORTH * batched_tokens(requests):
        return run_batched(model, requests, vectors)
    states = TreePass(model, tree, vectors).run()
    return Reading(states, tree.rows, lambda wanted: model.logit_chunks(states[wanted]))


class TreePass:
    """One forward pass over a prefix tree. States are [1, nodes that have joined, width]."""

    def __init__(
        self,
        model: LanguageModel,
        tree: PrefixTree,
        vectors: Tensor,
        on_keys_and_values: Callable[[Tensor, Tensor], None] | None = None,
    ) -> None:
        """`on_keys_and_values` is called in each block with these, as [1, heads, nodes, d_head]."""
        self._model = model
        self._tree = tree
        self._on_keys_and_values = on_keys_and_values
        self._unedited_count = tree.joined_by(UNEDITED)
        self._twin = self._tensor(tree.twin)
        self._windows = sliding_windows(model.config)
        self._implementation = model.config._attn_implementation
        self._layer = 0  # The block that is running.
        self._tiles_by_window: dict[int | None, list[tuple[slice, Tensor, Tensor]]] = {}

        self._applier = EditApplier(vectors, tree.donor_node)
        for node, position, edits in tree.edited_nodes:
            self._applier.schedule(edits, position, sequence=0, column=node)

        self._reads_at: dict[Point, list[tuple[int, int]]] = defaultdict(list)
        for (point, node), row in tree.reads.items():
            self._reads_at[point].append((node, row))
        self._states = blank_states(model, len(tree.reads), self._reads_at)

    def run(self) -> Tensor:
        """The states [reads, width] that the tree's requests read, in the rows of `tree.reads`."""
        model = self._model
        points = [*self._reads_at, *self._applier.points]
        deepest = max(point.layer for point in self._reads_at)
        ids = self._tensor(self._tree.token[None, : self._unedited_count])
        positions = self._tensor(self._tree.position[None, : self._unedited_count])
        with ExitStack() as hooks, replacing_attention(model, self._attend):
            for block in model.blocks:
                hooks.enter_context(
                    block.register_forward_pre_hook(
                        self._before_block, prepend=True, with_kwargs=True
                    )
                )
            with visiting(model, points, self._edit_and_read, self._after_block, deepest):
                model.decoder(input_ids=ids, position_ids=positions, use_cache=False)
        return self._states

    def joined_or_twin(self, nodes: Tensor, joined: int) -> Tensor:
        """Map each node to itself if it is among the first `joined`, else to its unedited twin."""
        return torch.where(nodes < joined, nodes, self._twin[nodes])

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self._model.device)

    def _append_joining(self, states: Tensor, stage: int) -> Tensor:
        """Append a copy of its twin's state for each node that joins at this stage."""
        twins = self._twin[states.shape[1] : self._tree.joined_by(stage)]
        if len(twins) == 0:
            return states
        return torch.cat([states, states[:, twins.to(states.device)]], dim=1)

    def _before_block(self, _block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """A pre-hook: add the nodes that join here, and extend per-token arguments to all nodes."""
        states = self._append_joining(args[0], inside_stage(self._layer))
        if states.shape[1] == self._unedited_count:
            return None
        twins = self._twin[: states.shape[1]]

        def extended(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(extended, value))
            if isinstance(value, Tensor) and value.shape[:2] == (1, self._unedited_count):
                return value.index_select(1, twins.to(value.device))
            return value

        new_kwargs = {name: extended(value) for name, value in kwargs.items()}
        return (states, *extended(args[1:])), new_kwargs

    def _after_block(self, layer: int, states: Tensor) -> Tensor:
        """Move on to the next block, and add the nodes that join at this one's output."""
        self._layer = layer + 1
        return self._append_joining(states, output_stage(layer))

    def _edit_and_read(self, point: Point, states: Tensor) -> None:
        self._applier.apply(point, states)
        if point in self._reads_at:
            nodes, rows = map(list, zip(*self._reads_at[point], strict=True))
            self._states[rows, : states.shape[-1]] = states[0, nodes].to(self._states.device)

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Tensor:
        """Attention in which each node sees itself and its ancestors, computed tile by tile."""
        if self._on_keys_and_values:
            self._on_keys_and_values(key, value)
        attention = attention_function(module, self._implementation)
        outputs = []
        for queries, seen, mask in self._tiles(self._windows[self._layer], query.dtype):
            if queries.start >= query.shape[2]:  # These nodes have yet to join.
                break
            # Where layers share keys and values, these were made before some nodes had joined.
            seen = self.joined_or_twin(seen, key.shape[2]).to(key.device)
            output, _ = attention(
                module,
                query[:, :, queries],
                key.index_select(2, seen),
                value.index_select(2, seen),
                mask.to(key.device),
                **options,
            )
            outputs.append(output)
        return torch.cat(outputs, dim=1)

    def _tiles(self, window: int | None, dtype: torch.dtype) -> list[tuple[slice, Tensor, Tensor]]:
        """The tree's tiles as (query nodes, key nodes, additive mask), made once for a window."""
        if window not in self._tiles_by_window:
            min_queries = _TILE_QUERIES.get(self._model.device.type, 1024)
            tiles = []
            for queries, keys, visible in self._tree.tiles(window, min_queries):
                mask = additive_mask(self._tensor(visible), dtype)
                tiles.append((queries, self._tensor(keys), mask[None, None]))
            self._tiles_by_window[window] = tiles
        return self._tiles_by_window[window]
