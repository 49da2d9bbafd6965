"""Unedited states over spans of prompts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lawful_prereg.engine.request import Point, Request, Tokens
from lawful_prereg.engine.runner import Engine

Span = tuple[Tokens, range]
"""A prompt, and some of its positions."""


def span_means(engine: Engine, spans: Sequence[Span], points: Sequence[Point]) -> Tensor:
    """The mean unedited state over each span at each point, as float32 [spans, points, width]."""
    requests = [
        Request(tokens, (), tuple((point, at) for point in points for at in span))
        for tokens, span in spans
    ]
    reading = engine.read(requests)
    width = reading.states.shape[1]
    means = []
    for rows in reading.rows:
        states = reading.states[rows].float().view(len(points), -1, width)
        means.append(states.mean(dim=1))
    return torch.stack(means)
