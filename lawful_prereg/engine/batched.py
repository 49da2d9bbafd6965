"""Plain batching. Padding goes on the right, where no causal model can see it."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.request import Point, Reading, Request, apply_edits
from lawful_prereg.engine.sites import visiting

BATCH_TOKENS = 2048


def merged(requests: Sequence[Request]) -> tuple[list[Request], list[list[int]]]:
    """One request for all that differ only in what they read, longest first, and each given
    request's rows among the reads of those."""
    reads: dict[Request, dict[tuple[Point, int], int]] = defaultdict(dict)
    for request in requests:
        reads[request._replace(reads=())] |= dict.fromkeys(request.reads, 0)
    passes, numbers = sorted(reads, key=lambda request: -len(request.tokens)), itertools.count()
    rows = {one: dict(zip(reads[one], numbers, strict=False)) for one in passes}
    return (
        [one._replace(reads=tuple(rows[one])) for one in passes],
        [[rows[r._replace(reads=())][read] for read in r.reads] for r in requests],
    )


def run_batched(
    model: LanguageModel, requests: Sequence[Request], vectors: Tensor, pad: bool = True
) -> Reading:
    passes, rows = merged(requests)
    states = torch.cat([one_batch(model, b, vectors)[0] for b in _batches(passes, pad)])
    return Reading(states, rows, lambda wanted: model.slabs(states[wanted]))


def batched_tokens(requests: Sequence[Request]) -> int:
    """How many tokens, padding included, plain batching takes through each layer."""
    return sum(len(b) * len(b[0].tokens) for b in _batches(merged(requests)[0], pad=True))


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


def one_batch(
    model: LanguageModel,
    batch: list[Request],
    vectors: Tensor,
    to_the_end: Callable[[ExitStack], None] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The states read in one forward pass. With `to_the_end`, which may add hooks, the pass goes on
    past the deepest read and its logits come too."""
    width, logits = len(batch[0].tokens), None
    tokens = [r.tokens + r.tokens[-1:] * (width - len(r.tokens)) for r in batch]
    reads: dict[Point, list[tuple[int, int, int]]] = defaultdict(list)
    places = ((row, read) for row, request in enumerate(batch) for read in request.reads)
    for number, (row, (point, position)) in enumerate(places):
        reads[point].append((number, row, position))
    found = model.blank_states(sum(len(request.reads) for request in batch))

    def visit(point: Point, states: Tensor) -> None:
        for row, request in enumerate(batch):
            apply_edits(states[row], point, request.edits, vectors)
        if point in reads:
            numbers, rows, positions = map(list, zip(*reads[point], strict=True))
            found[numbers, : states.shape[-1]] = states[rows, positions].to(found.device)

    points = [*reads, *(edit.point for request in batch for edit in request.edits)]
    deepest = None if to_the_end else max(point.layer for point in reads)
    with visiting(model, points, visit, stop_after=deepest) as hooks:
        if to_the_end:
            to_the_end(hooks)
        ids = torch.tensor(tokens, device=model.device)
        logits = model.network(input_ids=ids, use_cache=False).logits
    return found, logits
