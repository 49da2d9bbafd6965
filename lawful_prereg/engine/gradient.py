"""Concept-gradient directions.

g(v) = logsumexp of D(v) over the positive tokens − the same over the negative ones, with D the
final norm, unembedding and soft cap. The direction is unit(mean over prompts of unit(∇g(h))).
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lawful_prereg.engine.model import LanguageModel


def unit_gradients(
    model: LanguageModel,
    states: Tensor,
    positive: list[int],
    negative: list[int],
    lens: Tensor | None = None,
) -> Tensor:
    """unit(∇g) at each state h, or that of h ↦ g(J h) for a lens J."""
    with torch.enable_grad():
        states = states.float().clone().requires_grad_()
        read = states if lens is None else states @ lens.T
        scores = model.decode(read, positive).logsumexp(-1)
        scores = scores - model.decode(read, negative).logsumexp(-1)
        (gradient,) = torch.autograd.grad(scores.sum(), states)
    return normalize(gradient, dim=-1)
