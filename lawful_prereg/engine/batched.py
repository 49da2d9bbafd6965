"""Plain batching. Padding goes on the right, where no causal model can see it."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.request import Reading, Request, edited

BATCH_TOKENS = 2048


def run_batched(
    model: LanguageModel, requests: Sequence[Request], vectors: Tensor, pad: bool = True
) -> Reading:
    distinct = sorted(dict.fromkeys(requests), key=lambda request: -len(request.tokens))
    numbers = itertools.count()
    rows = {request: [next(numbers) for _ in request.reads] for request in distinct}
    states = torch.cat([_one_batch(model, batch, vectors) for batch in _batches(distinct, pad)])
    return Reading(states, [rows[r] for r in requests], lambda wanted: model.slabs(states[wanted]))


def _batches(longest_first: list[Request], pad: bool) -> Iterator[list[Request]]:
    batch: list[Request] = []
    for request in longest_first:
        width = len(batch[0].tokens) if batch else 0
        if batch and (
            width * (len(batch) + 1) > BATCH_TOKENS or (not pad and len(request.tokens) < width)
        ):
            yield batch
            batch = []
        batch.append(request)
    yield batch


def _one_batch(model: LanguageModel, batch: list[Request], vectors: Tensor) -> Tensor:
    width = len(batch[0].tokens)
    tokens = [r.tokens + r.tokens[-1:] * (width - len(r.tokens)) for r in batch]
    reads = torch.tensor([(row, *read) for row, r in enumerate(batch) for read in r.reads])
    found: list[tuple[Tensor, Tensor]] = []

    def change(layer: int, states: Tensor) -> Tensor:
        for row, request in enumerate(batch):
            for edit in request.edits:
                if edit.layer == layer:
                    span = states[row, edit.start : edit.stop]
                    span.copy_(edited(span, [edit] * len(span), vectors))
        here = (reads[:, 1] == layer).nonzero()[:, 0]
        found.append((here, states[reads[here, 0], reads[here, 2]]))
        return states

    with model.after_blocks(change, stop_after=int(reads[:, 1].max())):
        model.network(input_ids=torch.tensor(tokens, device=model.device), use_cache=False)
    order, states = (torch.cat(parts) for parts in zip(*found, strict=True))
    return states[order.argsort()]
