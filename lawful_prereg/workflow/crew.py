"""The processes of one run: a single one, or the ranks that torchrun starts.

Rank 0 alone writes. In each round every rank computes one chunk and the others send theirs to it,
as the bytes of finished files. So the records do not depend on the number of ranks, and any rank's
death is one more crash from which `run` resumes.
"""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from lawful_prereg.errors import RunFailed
from lawful_prereg.store.records import Piece

_PATIENCE = timedelta(days=7)
"""A shard of a lens can take hours. A rank that dies is noticed at once, by its closed socket."""


class Crew:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self.leads = rank, size, rank == 0

    def told(self, value: Any) -> Any:
        """Rank 0's value, once it has one."""
        if not self.leads:
            return json.loads(_receive(0))
        for rank in range(1, self.size):
            _send(json.dumps(value).encode(), rank)
        return value

    def polled(self, value: Any) -> list[Any]:
        """Every rank's value, once all have one."""
        if self.leads:
            return list(self.told([value, *(json.loads(_receive(r)) for r in range(1, self.size))]))
        _send(json.dumps(value).encode(), 0)
        return list(self.told(None))

    def computed(
        self, chunks: list[int], compute: Callable[[int, bool], list[Piece]]
    ) -> Iterator[list[Piece]]:
        """On rank 0, each chunk's files in order. `compute` is told if it is a rank's first."""
        for start in range(0, len(chunks) - self.rank, self.size):
            pieces = compute(chunks[start + self.rank], start == 0)
            if self.leads:
                yield pieces
                for rank in range(1, min(self.size, len(chunks) - start)):
                    described = json.loads(_receive(rank))
                    yield [Piece(file, _receive(rank), *rest) for file, *rest in described]
            else:
                _send(
                    json.dumps([[p.file, p.chunk, p.self_check, p.noise] for p in pieces]).encode(),
                    0,
                )
                for piece in pieces:
                    _send(piece.data, 0)


@contextmanager
def assembled() -> Iterator[Crew]:
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        yield Crew()
        return
    from torch import distributed

    with _in_touch():
        distributed.init_process_group("gloo", timeout=_PATIENCE)
    try:
        yield Crew(distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()


@contextmanager
def _in_touch() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise RunFailed(
            "another rank has stopped, or cannot be reached. Everything committed is kept; run "
            "again, with any number of ranks"
        ) from error


def _send(data: bytes, rank: int) -> None:
    import torch

    with _in_touch():
        torch.distributed.send(torch.tensor([len(data)]), rank)
        torch.distributed.send(torch.frombuffer(bytearray(data), dtype=torch.uint8), rank)


def _receive(rank: int) -> bytes:
    import torch

    with _in_touch():
        torch.distributed.recv(size := torch.tensor([0]), rank)
        torch.distributed.recv(data := torch.empty(int(size), dtype=torch.uint8), rank)
    return data.numpy().tobytes()
