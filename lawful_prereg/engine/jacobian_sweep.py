"""The fast route to a record's Jacobians: all cotangents go down the model together.

The skipped positions are run once for their keys and values, and the last position not at all.
The rest go through the model's own decoder, in as many copies as one batch has cotangents. That
graph is cut at each block's output, around each MLP, and at keys and values that blocks share.
Block by block from the top, the MLP then takes every cotangent of one token at a time, and the
rest of the block takes every token of one batch of cotangents at a time.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lawful_prereg.engine.architecture import windows
from lawful_prereg.engine.jacobian_parts import (
    Mlp,
    attention_pull,
    projection,
    rms_norm,
    with_backward,
)
from lawful_prereg.engine.linear import PROJECTIONS
from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.shared import attending, frozen_attention


@dataclass
class _Block:
    """One block's piece of the graph."""

    input: Tensor = field(init=False)
    output: Tensor = field(init=False)
    mlp: Mlp = field(init=False)
    mlp_input: Tensor = field(init=False)
    mlp_output: Tensor = field(init=False)
    borrowed: dict[Tensor, Tensor] = field(default_factory=dict)
    """Keys and values made by a lower block, and the leaves that stand for them here."""


class Sweep:
    def __init__(
        self, model: LanguageModel, tokens: Tensor, lowest: int, target: int, skip: int, batch: int
    ) -> None:
        self.model, self.lowest, self.skip, self.batch = model, lowest, skip, batch
        self.implementation = model.config._attn_implementation
        self.blocks = {layer: _Block() for layer in range(lowest + 1, target + 1)}
        self.skipped: dict[int, tuple[Tensor, Tensor]] = {}
        self.makers: dict[Tensor, int] = {}
        self.live = tokens.shape[1] - 1 - skip
        positions = torch.arange(tokens.shape[1], device=model.device)[None]
        for span in (slice(skip), slice(skip, -1))[skip == 0 :]:
            self.layer, self.tracing = 0, span.stop == -1
            with attending(model, self.attend), model.after_blocks(self._after, target) as hooks:
                if self.tracing:
                    self._intercept(hooks)
                model.stack(tokens[:, span], position_ids=positions[:, span], use_cache=False)

    def pull(self, rows: Tensor) -> Iterator[tuple[int, Tensor]]:
        """From the top, each layer and these rows of its Jacobian. They fill whole batches."""
        weight = self.model.head.weight
        stream = weight.new_zeros(len(rows), self.live, self.model.config.hidden_size)
        stream[torch.arange(len(rows)), :, rows] = 1
        branch = torch.empty_like(stream)
        lent: dict[Tensor, Tensor] = {}
        spans = [slice(first, first + self.batch) for first in range(0, len(rows), self.batch)]
        back = partial(torch.autograd.grad, retain_graph=True)
        for layer, block in reversed(self.blocks.items()):
            for span in spans:
                branch[span] = back(block.output, block.mlp_output, stream[span])[0]
            block.mlp.pull_in_place(branch)
            for made in block.borrowed.keys() - lent.keys():
                lent[made] = made.new_zeros(len(rows), *made.shape[1:])
            owed = {made: lent.pop(made) for made in list(lent) if self.makers[made] == layer}
            for span in spans:
                stream[span], *shares = back(
                    [block.output, block.mlp_input, *owed],
                    [block.input, *block.borrowed.values()],
                    [each[span] for each in (stream, branch, *owed.values())],
                )
                for made, share in zip(block.borrowed, shares, strict=True):
                    lent[made][span] += share
            yield layer - 1, torch.cat([stream[span].float().mean(1) for span in spans])

    def _intercept(self, hooks: ExitStack) -> None:
        def replace(module: Any, forward: Callable[..., Tensor]) -> None:
            hooks.callback(vars(module).pop, "forward")
            module.forward = partial(forward, module, module.forward)

        for layer in self.blocks:
            block: Any = self.model.blocks[layer]
            replace(block.mlp, self._mlp)
            for part in block.modules():
                if type(part).__name__.endswith("RMSNorm"):
                    replace(part, rms_norm)
                elif isinstance(part, PROJECTIONS) and part not in block.mlp.modules():
                    replace(part, projection)

    def _leaf(self, value: Tensor) -> Tensor:
        return value.detach()[:1].clone().expand(self.batch, *value.shape[1:]).requires_grad_()

    def _after(self, layer: int, states: Tensor) -> Tensor:
        self.layer = layer + 1
        if self.tracing and layer in self.blocks:
            self.blocks[layer].output = states
        if self.tracing and self.layer in self.blocks:
            states = self.blocks[self.layer].input = self._leaf(states)
        return states

    def _mlp(self, module: nn.Module, forward: Any, states: Tensor) -> Tensor:
        block = self.blocks[self.layer]
        block.mlp = Mlp(module, forward, states[:1])
        block.mlp_input, block.mlp_output = states, self._leaf(block.mlp.output)
        return block.mlp_output

    def attend(self, module: nn.Module, *inputs: Tensor, **options: Any) -> Tensor:
        query, key, value = (each.detach()[:1] for each in inputs)
        if not self.tracing:
            self.skipped[self.layer] = key, value
        elif self.skip:
            key, value = (
                torch.cat(pair, dim=2)
                for pair in zip(self.skipped[self.layer], (key, value), strict=True)
            )
        attention = frozen_attention(module, self.implementation)
        keys = torch.arange(key.shape[2], device=key.device)
        behind = keys[-query.shape[2] :, None] - keys
        sees = (behind >= 0) & (behind < (windows(self.model.config)[self.layer] or len(keys)))
        mask = torch.where(sees, 0, key.new_tensor(torch.finfo(key.dtype).min))[None, None]
        output = attention(module, query, key, value, mask, **options)[0]
        if not (self.tracing and self.layer in self.blocks):
            return output
        each_key = (keys[:, None] == keys).to(key.dtype).expand(*key.shape[:2], -1, -1)
        pattern = attention(module, query, key, each_key, mask, **options)[0].transpose(1, 2)
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        cap = options.get("softcap") if self.implementation == "eager" else None
        pull = attention_pull(query[0], key[0], value[0], pattern[0], scale, cap)
        return with_backward(output, pull, inputs[0], *map(self._own, inputs[1:]))

    def _own(self, made: Tensor) -> Tensor:
        """Keys or values, as a part of this block's graph."""
        if not made.requires_grad or self.makers.setdefault(made, self.layer) == self.layer:
            return made
        return self.blocks[self.layer].borrowed.setdefault(made, self._leaf(made))
