"""What is needed of next-token distributions, in one sweep over the vocabulary."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from lawful_prereg.engine.request import Slabs


@dataclass(frozen=True)
class Distributions:
    logp: NDArray[np.float64]
    """Of each target."""
    top: NDArray[np.int64]
    """Each row's likeliest token; the lowest id among equals."""
    top_logp: NDArray[np.float64]
    kl: NDArray[np.float64]
    """KL(reference row || row)."""


def summarise(slabs: Slabs, targets: list[tuple[int, int]], references: list[int]) -> Distributions:
    """`targets` are (row, token) pairs. `references` gives a row for every row."""
    target_rows, tokens = np.array(targets, dtype=np.int64).reshape(-1, 2).T
    count, reference = len(references), np.array(references)
    compared = bool((reference != np.arange(count)).any())
    picked, top = np.empty(len(targets)), np.zeros(count, dtype=np.int64)
    best = np.full(count, -np.inf)
    peaks, sums, crosses = [], [], []
    for first, logits in slabs:
        if len(here := np.flatnonzero((first <= tokens) & (tokens < first + logits.shape[1]))):
            picked[here] = logits[target_rows[here], tokens[here] - first].cpu().numpy()
        peak = logits.amax(dim=1, keepdim=True)
        peaks.append(peak[:, 0].cpu().numpy().astype(np.float64))
        if len(better := np.flatnonzero(peaks[-1] > best)):
            top[better] = first + logits[better].argmax(dim=1).cpu().numpy()
            best[better] = peaks[-1][better]
        weights = logits.sub_(peak).exp()
        sums.append(weights.sum(dim=1).cpu().numpy())
        if compared:
            spread = weights.index_select(0, torch.as_tensor(reference, device=logits.device))
            crosses.append(spread.mul_(logits).sum(dim=1).cpu().numpy())

    # The spans are combined in float64. A row with a non-finite logit comes out as NaN.
    with np.errstate(all="ignore"):
        heights, masses = np.array(peaks), np.array(sums, dtype=np.float64)
        normaliser = best + np.log((np.exp(heights - best) * masses).sum(axis=0))
        kl = np.zeros(count)
        if compared:
            heights -= normaliser
            cross = np.array(crosses) + masses[:, reference] * heights
            expected = (np.exp(heights[:, reference]) * cross).sum(axis=0)  # E_reference[log p]
            kl = np.maximum(expected[reference] - expected, 0)
        return Distributions(picked - normaliser[target_rows], top, best - normaliser, kl)
