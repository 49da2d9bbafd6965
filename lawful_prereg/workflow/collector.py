"""Sparing a command Python's full garbage collections."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def few_collections() -> Iterator[None]:
    """Among the objects of torch, transformers and a large lock, a full collection frees next to
    nothing, yet several can take a third of a command's time. Young objects are still collected."""
    before = gc.get_threshold()
    gc.set_threshold(*before[:2], 1000)
    try:
        yield
    finally:
        gc.set_threshold(*before)
