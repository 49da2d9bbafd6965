"""The exact Jacobian-lens estimator for one record.

With h(l, t) the output of block l at position t, and V = {skip, ..., T-2},

    J_l = (1/|V|) * sum over t and u in V of  d h(target, u) / d h(l, t).

Rows index outputs. Row i is one backward pass, with the cotangent e_i at every position in V.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lawful_prereg.engine.runner import Engine
from lawful_prereg.errors import RunFailed


def record_jacobians(
    engine: Engine,
    tokens: tuple[int, ...],
    layers: Sequence[int],
    target: int,
    skip: int,
    rows: Sequence[int] | None = None,
) -> Tensor:
    """J_l for each of `layers`, as float32 [layers, rows, width] on the CPU."""
    model, states = engine.model, {}

    def keep(layer: int, state: Tensor) -> Tensor:
        states[layer] = state.detach().requires_grad_() if layer == min(layers) else state
        return states[layer]

    with torch.enable_grad(), model.after_blocks(keep, target):
        model.stack(input_ids=torch.tensor([tokens], device=model.device), use_cache=False)
    found = []
    for row in range(model.config.hidden_size) if rows is None else rows:
        cotangent = torch.zeros_like(states[target])
        cotangent[:, skip:-1, row] = 1
        sources = [states[layer] for layer in layers]
        pulled = torch.autograd.grad(states[target], sources, cotangent, retain_graph=True)
        found.append(torch.stack([each[0, skip:-1].float().mean(0) for each in pulled]).cpu())
    result = torch.stack(found, dim=1)
    if not result.isfinite().all():
        raise RunFailed("the Jacobian of a record is not finite; use a wider dtype for the model")
    return result
