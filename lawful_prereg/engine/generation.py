"""Greedy continuations under edits.

On the shared path the prompts are read once, as a tree. Each sequence then takes its own keys and
values from the tree, and all are extended together, one token a step. On the other paths each
step is a whole forward pass.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from lawful_prereg.engine.answers import forced
from lawful_prereg.engine.architecture import windows
from lawful_prereg.engine.linear import packed
from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.request import Edit, Point, Slabs, Tokens, edited
from lawful_prereg.engine.runner import Engine
from lawful_prereg.engine.shared import TreePass, attending, frozen_attention
from lawful_prereg.engine.sites import visiting
from lawful_prereg.engine.tree import Tree
from lawful_prereg.errors import RunFailed
from lawful_prereg.stats.arrays import keep_heap

Start = tuple[Tokens, tuple[Edit, ...]]


def generate(
    engine: Engine, starts: Sequence[Start], vectors: Tensor, most: int, ends: set[int]
) -> list[Tokens]:
    """Up to `most` tokens after each prompt, ending with the first that is in `ends`."""
    keep_heap()
    distinct = list(dict.fromkeys(starts))
    made: list[list[int]] = [[] for _ in distinct]
    live = list(range(len(distinct)))
    with torch.no_grad(), ExitStack() as stack:
        steps = _Cached(engine, distinct, vectors, most) if engine.path == "shared" else None
        if steps and most > 4:
            stack.enter_context(packed(engine.model.network, len(distinct)))
        for _ in range(most):
            if steps:
                slabs = engine.model.slabs(steps.states([made[i][-1:] for i in live], live))
            else:
                asked = [
                    forced(engine, distinct[i][0], tuple(made[i]), distinct[i][1]) for i in live
                ]
                reading = engine.read([r._replace(reads=r.reads[-1:]) for r in asked], vectors)
                slabs = reading.logits([rows[0] for rows in reading.rows])
            for number, token in zip(live, _likeliest(slabs), strict=True):
                made[number].append(token)
            if not (live := [number for number in live if made[number][-1] not in ends]):
                break
    found = dict(zip(distinct, map(tuple, made), strict=True))
    return [found[start] for start in starts]


def _likeliest(slabs: Slabs) -> list[int]:
    """The lowest id among equals."""
    found = [(first, *logits.max(dim=1)) for first, logits in slabs]
    peaks, tokens = [peak for _, peak, _ in found], [first + at for first, _, at in found]
    if not (heights := torch.stack(peaks)).isfinite().all():
        raise RunFailed("the model's logits are not finite; amend its dtype to bfloat16 or float32")
    return list(torch.stack(tokens).gather(0, heights.argmax(dim=0)[None])[0].tolist())


class _Cached:
    def __init__(self, engine: Engine, starts: list[Start], vectors: Tensor, most: int) -> None:
        self.model: LanguageModel = engine.model
        self.starts, self.vectors, self.live = starts, vectors, list(range(len(starts)))
        tree = Tree([forced(engine, prompt, (), edits) for prompt, edits in starts])
        device, self.windows = self.model.device, windows(self.model.config)
        nodes = {row: node for (_, node), row in tree.reads.items()}
        paths = [tree.path_to(nodes[rows[0]]) for rows in tree.rows]
        self.filled = max(map(len, paths))
        # Prompts are aligned at their ends, so every sequence writes to the same slot.
        padded = [path[:1] * (self.filled - len(path)) + path + path[:1] * most for path in paths]
        slots = torch.tensor(padded, device=device)
        self.first = torch.tensor([self.filled - len(path) for path in paths], device=device)
        self.cache: list[list[Tensor]] = []

        def keep(keys: Tensor, values: Tensor) -> None:
            rows = reading.as_of(slots, keys.shape[2]).to(keys.device)
            self.cache.append(
                [side[0][:, rows].transpose(0, 1).contiguous() for side in (keys, values)]
            )

        reading = TreePass(self.model, tree, vectors, keep)
        self.after_prompts = reading.run()[[rows[0] for rows in tree.rows]]
        self.implementation, self.layer = reading.implementation, 0

    def states(self, tokens: list[list[int]], live: list[int]) -> Tensor:
        """The last layer's states after one more token (none at first) of each live sequence."""
        if not tokens[0]:
            return self.after_prompts
        if live != self.live:
            places = {number: place for place, number in enumerate(self.live)}
            kept = [places[number] for number in live]
            self.live, self.first = live, self.first[kept]
            for sides in self.cache:
                sides[:] = [side[kept] for side in sides]
        model, last, self.layer = self.model, Point(self.model.last), 0
        positions, found = self.filled - self.first, []
        edits: dict[Point, list[tuple[int, Edit]]] = {last: []}
        for row, (number, position) in enumerate(zip(live, positions.tolist(), strict=True)):
            for edit in self.starts[number][1]:
                if edit.start <= position < edit.stop:
                    edits.setdefault(edit.point, []).append((row, edit))

        def visit(point: Point, states: Tensor) -> None:
            for op in {edit.op for _, edit in edits[point]}:
                rows, here = zip(*((r, e) for r, e in edits[point] if e.op == op), strict=True)
                given, amounts = self.vectors[[e.vector for e in here]], [e.amount for e in here]
                states[rows, 0] = edited(states[rows, 0], op, given, amounts, None)
            if point == last:
                found.append(states[:, 0].to(model.device))

        with attending(model, self._attend), visiting(model, edits, visit, stop_after=model.last):
            ids = torch.tensor(tokens, device=model.device)
            model.stack(input_ids=ids, position_ids=positions[:, None], use_cache=False)
        self.filled += 1
        return found[0]

    def _attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> Tensor:
        window, (keys, values) = self.windows[self.layer], self.cache[self.layer]
        keys[:, :, self.filled], values[:, :, self.filled] = key[:, :, 0], value[:, :, 0]
        seen = slice(max(self.filled + 1 - window, 0) if window else 0, self.filled + 1)
        padding = torch.arange(seen.start, seen.stop, device=key.device) < self.first[:, None].to(
            key.device
        )
        mask = (padding.to(query.dtype) * torch.finfo(query.dtype).min)[:, None, None]
        self.layer += 1
        attention = frozen_attention(module, self.implementation)
        return attention(module, query, keys[:, :, seen], values[:, :, seen], mask, **options)[0]
