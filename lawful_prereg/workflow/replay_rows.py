"""Which rows a replay recomputes."""

import time
from collections.abc import Iterator

import numpy as np

from lawful_prereg.endpoints.analysis import loader
from lawful_prereg.endpoints.influence import influential_rows
from lawful_prereg.spec.lock import Lock, Table
from lawful_prereg.stats.stream import Stream
from lawful_prereg.store.records import Records

LEAST_ROWS = 32
"""A default replay takes so many of a table's rows, however long they take."""
_RANDOM_FIRST = 24
"""So many rows of a sample are random. Half of the others are the most influential."""
_MOST_INFLUENTIAL = 64
_TOKENS_PER_ROW = 0.25
"""What a row's logits cost beyond a table's `cost`."""
_SECONDS_PER_ROW = 1e-4
"""What a row costs outside the model."""


def affordable_rows(lock: Lock, table: Table, seconds_per_token: float, seconds: float) -> int:
    """All of a table's rows if they take about `seconds`, or else as many as take half of that."""
    per_row = _TOKENS_PER_ROW * seconds_per_token + _SECONDS_PER_ROW
    if table.cost * seconds_per_token + table.rows * per_row <= seconds:
        return table.rows
    # Scattered rows share little work: each may need its whole prompt, and a pass of its own.
    encodings = lock.models[table.model or ""].prompts
    longest = max((len(encodings[prompt].ids.split()) for prompt in table.prompts), default=0)
    tokens = table.cost / table.rows + max(longest, 16)
    return max(int(seconds / 2 / (tokens * seconds_per_token + per_row)), LEAST_ROWS)


def choose_rows(records: Records, lock: Lock, count: int, stream: Stream) -> list[int]:
    """`count` rows in rising order: those that move the primaries most, and a random sample."""
    table, history = records.table, records.history
    if count >= table.rows:
        return list(range(table.rows))
    chosen: list[int] = []
    if (wanted := min((count - _RANDOM_FIRST) // 2, _MOST_INFLUENTIAL)) > 0:
        chosen = influential_rows(lock, loader(history, lock), records.measurement, wanted)
    return _fill_evenly(chosen, table, count, stream)


def _fill_evenly(rows: list[int], table: Table, count: int, stream: Stream) -> list[int]:
    """Add rows that cover the levels of every axis evenly, so that forging only one direction or
    one layer, which can be enough to change a verdict, does not slip through the sample."""
    shape, chosen = [len(axis) for axis in table.axes], dict.fromkeys(rows)
    while len(chosen) < count:
        rounds = (stream.uniform(-(-count // n) * n).reshape(-1, n) for n in shape)
        places = tuple(draws.argsort(axis=1).ravel()[:count] for draws in rounds)
        chosen |= dict.fromkeys(np.ravel_multi_index(places, shape).tolist())
    return sorted(list(chosen)[:count])


def sampled_chunks(table: Table, stream: Stream, rows: int | None, seconds: float) -> Iterator[int]:
    """Chunks in a random order, for tables whose cost the lock cannot know: enough for `rows`, or
    by default as many as the caller gets through in `seconds`."""
    deadline, taken = time.monotonic() + seconds, 0
    for chunk in stream.uniform(len(table.chunks)).argsort().tolist():
        if taken >= (rows or LEAST_ROWS) and (rows or time.monotonic() > deadline):
            return
        yield chunk
        taken += len(table.span(chunk))
