"""The plain path: one ordinary forward pass for each request."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lawful_prereg.engine.batched import merged, one_batch
from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.request import Point, Reading, Request, Slabs


def run_plain(model: LanguageModel, requests: Sequence[Request], vectors: Tensor) -> Reading:
    passes, rows = merged(requests)
    states: list[Tensor] = []
    logits: dict[int, Tensor] = {}
    for request in passes:
        read, output = _one_pass(model, request, vectors)
        logits |= {len(states) + number: row for number, row in output.items()}
        states += read

    def slabs(wanted: list[int]) -> Slabs:
        yield 0, torch.stack([logits[row] for row in wanted])

    return Reading(torch.stack(states), rows, slabs)


def _one_pass(
    model: LanguageModel, request: Request, vectors: Tensor
) -> tuple[Tensor, dict[int, Tensor]]:
    final = {i: at for i, (point, at) in enumerate(request.reads) if point == Point(model.last)}

    def positions_read(_head: Any, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0][:, list(final.values())]

    def more_exactly(_head: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        """GPT-2's logits lie near −100, where a sum in float32 can be out by 1e-4."""
        wide = output.dtype == torch.float32 and not output.is_mps
        dtype = torch.float64 if wide else torch.float32
        return torch.cat([model.unembed(inputs[0], s, dtype).float() for s in model.spans(1)], -1)

    def on_the_head(hooks: ExitStack) -> None:
        hooks.enter_context(model.head.register_forward_pre_hook(positions_read))
        hooks.enter_context(model.head.register_forward_hook(more_exactly))

    states, logits = one_batch(model, [request], vectors, on_the_head if final else None)
    return states, {} if logits is None else dict(zip(final, logits[0], strict=True))
