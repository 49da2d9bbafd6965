"""The plain path: one ordinary forward pass for each request, with the model's own logits."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.request import Reading, Request, Slabs, edited


def run_plain(model: LanguageModel, requests: Sequence[Request], vectors: Tensor) -> Reading:
    passes: dict[Request, dict[tuple[int, int], int]] = {}
    numbers, rows = itertools.count(), []
    for request in requests:  # Requests that differ only in what they read take the same pass.
        reads = passes.setdefault(request._replace(reads=()), {})
        reads |= {read: next(numbers) for read in dict.fromkeys(request.reads) if read not in reads}
        rows.append([reads[read] for read in request.reads])
    states: dict[int, Tensor] = {}
    logits: dict[int, Tensor] = {}
    for request, reads in passes.items():
        read, output = _one_pass(model, request._replace(reads=tuple(reads)), vectors)
        places = list(reads.values())
        states |= zip(places, read, strict=True)
        logits |= {places[i]: row for i, row in output.items()}

    def slabs(wanted: list[int]) -> Slabs:
        yield 0, torch.stack([logits[row] for row in wanted])

    return Reading(torch.stack([states[row] for row in range(len(states))]), rows, slabs)


def _one_pass(
    model: LanguageModel, request: Request, vectors: Tensor
) -> tuple[list[Tensor], dict[int, Tensor]]:
    read: dict[int, Tensor] = {}
    final = {i: at for i, (layer, at) in enumerate(request.reads) if layer == model.last}

    def change(layer: int, states: Tensor) -> Tensor:
        for edit in request.edits:
            if edit.layer == layer:
                span = states[0, edit.start : edit.stop]
                span.copy_(edited(span, [edit] * len(span), vectors))
        for i, (wanted, position) in enumerate(request.reads):
            if wanted == layer:
                read[i] = states[0, position].clone()
        return states

    def positions_read(_head: Any, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0][:, list(final.values())]

    def in_float32(_head: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if output.dtype == torch.float32:
            return output
        return torch.cat([model.unembed(inputs[0], span) for span in model.spans(1)], dim=-1)

    with model.after_blocks(change) as hooks:
        hooks.enter_context(model.head.register_forward_pre_hook(positions_read))
        hooks.enter_context(model.head.register_forward_hook(in_float32))
        tokens = torch.tensor([request.tokens], device=model.device)
        logits = model.network(input_ids=tokens, use_cache=False).logits[0]
    return [read[i] for i in range(len(read))], dict(zip(final, logits, strict=True))
