"""Unedited states over spans of prompts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lawful_prereg.engine.request import Point, Reading, Request, Tokens
from lawful_prereg.engine.runner import Engine

Span = tuple[Tokens, range]
"""A prompt, and some of its positions."""


def span_means(
    engine: Engine, spans: Sequence[Span], points: Sequence[Point], extra: Sequence[Request] = ()
) -> tuple[Tensor, Reading]:
    """The mean unedited state over each span at each point, as float32 [spans, points, width].

    `extra` requests are computed in the same pass. They come first in the reading, which is
    returned too.
    """
    requests = [
        Request(tokens, (), tuple((point, at) for point in points for at in span))
        for tokens, span in spans
    ]
    reading = engine.read([*extra, *requests])
    width = reading.states.shape[1]
    means = []
    for rows in reading.rows[len(extra) :]:
        states = reading.states[rows].float().view(len(points), -1, width)
        means.append(states.mean(dim=1))
    return torch.stack(means), reading
