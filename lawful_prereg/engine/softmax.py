"""What is needed of next-token distributions, in one sweep over the vocabulary."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from lawful_prereg.engine.request import LogitChunks


@dataclass(frozen=True)
class Distributions:
    """A summary of next-token distributions, each of which is a row of logits."""

    logp: NDArray[np.float64]
    """The log probability of each target."""
    top: NDArray[np.int64]
    """Each row's likeliest token; the lowest id among equals."""
    top_logp: NDArray[np.float64]
    """That token's log probability."""
    kl: NDArray[np.float64]
    """KL(reference row || row)."""


def summarise(
    chunks: LogitChunks, targets: list[tuple[int, int]], references: list[int]
) -> Distributions:
    """Summarise the softmax of each row of logits, holding one chunk of the vocabulary at a time.

    `targets` are the (row, token) pairs whose log probability is wanted. `references` gives for
    every row the row that its KL divergence is taken from: itself, where none is wanted. The
    chunks are overwritten. A row with a logit that is not finite comes out as NaN.
    """
    target_rows, target_tokens = np.array(targets, dtype=np.int64).reshape(-1, 2).T
    count = len(references)
    reference = np.array(references)
    wants_kl = bool((reference != np.arange(count)).any())
    target_logits = np.empty(len(targets))
    top = np.zeros(count, dtype=np.int64)
    top_logit = np.full(count, -np.inf)
    # For each chunk and row, with z the logits less their maximum in the chunk:
    chunk_maxima = []
    chunk_sums = []  # The sum of exp(z).
    chunk_cross_sums = []  # The sum of exp(the reference's z) × z.
    for first_token, logits in chunks:
        columns = target_tokens - first_token
        inside = np.flatnonzero((columns >= 0) & (columns < logits.shape[1]))
        if len(inside):
            target_logits[inside] = logits[target_rows[inside], columns[inside]].cpu().numpy()

        maximum = logits.amax(dim=1, keepdim=True)
        chunk_maxima.append(maximum[:, 0].cpu().numpy().astype(np.float64))
        improved = np.flatnonzero(chunk_maxima[-1] > top_logit)
        if len(improved):
            top[improved] = first_token + logits[improved].argmax(dim=1).cpu().numpy()
            top_logit[improved] = chunk_maxima[-1][improved]

        z = logits.sub_(maximum)
        exp_z = z.exp()
        chunk_sums.append(exp_z.sum(dim=1).cpu().numpy())
        if wants_kl:
            of_reference = exp_z.index_select(0, torch.as_tensor(reference, device=z.device))
            chunk_cross_sums.append(of_reference.mul_(z).sum(dim=1).cpu().numpy())

    # The chunks are combined in float64, as arrays [chunks, rows].
    with np.errstate(all="ignore"):
        maxima = np.array(chunk_maxima)
        sums = np.array(chunk_sums, dtype=np.float64)
        logsumexp = top_logit + np.log((np.exp(maxima - top_logit) * sums).sum(axis=0))
        kl = np.zeros(count)
        if wants_kl:
            offsets = maxima - logsumexp  # Within a chunk, log p = z + offset.
            cross = np.array(chunk_cross_sums) + sums[:, reference] * offsets
            expected = (np.exp(offsets[:, reference]) * cross).sum(axis=0)  # E_reference[log p]
            kl = np.maximum(expected[reference] - expected, 0)
        logp = target_logits - logsumexp[target_rows]
        return Distributions(logp, top, top_logit - logsumexp, kl)
