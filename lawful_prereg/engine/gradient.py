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
    """For each residual state [rows, d_model], the unit direction that most favours the `positive`
    tokens over the `negative` ones: the gradient of the difference of their logits' logsumexp.

    With a `lens` J [d_model, d_model], a state h is decoded as J h.
    """
    with torch.enable_grad():
        states = states.float().clone().requires_grad_()
        transported = states if lens is None else states @ lens.T
        positive_score = model.decode(transported, positive).logsumexp(-1)
        negative_score = model.decode(transported, negative).logsumexp(-1)
        (gradient,) = torch.autograd.grad((positive_score - negative_score).sum(), states)
    return normalize(gradient, dim=-1)
