"""Unedited states over spans of prompts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lawful_prereg.engine.request import Point, Reading, Request, Tokens
from lawful_prereg.engine.runner import Engine

Span = tuple[Tokens, range]


def span_means(
    engine: Engine, spans: Sequence[Span], points: Sequence[Point], extra: Sequence[Request] = ()
) -> tuple[Tensor, Reading]:
    """The mean state over each span at each point, as float32 [spans, points, width]. `extra`
    requests ride along, and come first in the reading."""
    requests = [
        Request(tokens, (), tuple((point, at) for point in points for at in span))
        for tokens, span in spans
    ]
    reading = engine.read([*extra, *requests])
    means = [
        reading.states[rows].float().view(len(points), -1, reading.states.shape[1]).mean(dim=1)
        for rows in reading.rows[len(extra) :]
    ]
    return torch.stack(means), reading
