"""The exact Jacobian-lens estimator for one record.

With h(l, t) the output of block l at position t, and V = {skip, ..., T-2},

    J_l = (1/|V|) * sum over t and u in V of  d h(target, u) / d h(l, t).

Rows index outputs. Row i is one backward pass, with the cotangent e_i at every position in V.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lawful_prereg.engine.jacobian_sweep import Sweep
from lawful_prereg.engine.model import LanguageModel
from lawful_prereg.engine.runner import Engine
from lawful_prereg.errors import InvalidInput, RunFailed, show
from lawful_prereg.stats.arrays import keep_heap

_BATCH = {"cpu": 1 << 19}
"""Numbers in one batch of cotangents: on a CPU, few enough that its temporaries stay cached."""


def record_jacobians(
    engine: Engine,
    tokens: tuple[int, ...],
    layers: Sequence[int],
    target: int,
    skip: int,
    rows: Sequence[int] | None = None,
) -> Tensor:
    """J_l for each of `layers`, or some rows of it: float32 [layers, rows, width] on the CPU."""
    model, width = engine.model, engine.model.config.hidden_size
    if not (layers and 0 <= min(layers) <= max(layers) < target <= model.last):
        raise InvalidInput(
            f"the layers {show(list(layers))} must lie below the target layer {target}, "
            f"and that at or below the last layer, {model.last}"
        )
    if not 0 <= skip < len(tokens) - 1:
        raise InvalidInput(f"skipping {skip} of {len(tokens)} tokens and the last one leaves none")
    keep_heap()
    ids = torch.tensor([tokens], device=model.device)
    wanted = torch.tensor(range(width) if rows is None else rows, device=model.device)
    most = max(_BATCH.get(model.device.type, 1 << 22) // ((len(tokens) - 1 - skip) * width), 1)
    batch = 1 if engine.path == "plain" else _even_share(len(wanted), most)
    batches = torch.cat([wanted, wanted[: -len(wanted) % batch]]).view(-1, batch)
    route = _by_sweeps if engine.path == "shared" else _by_copies
    with torch.enable_grad():
        result = route(model, ids, layers, target, skip, batches)[:, : len(wanted)]
    for layer, jacobian in zip(layers, result, strict=True):
        if not jacobian.isfinite().all():
            raise RunFailed(
                f"a record's Jacobian at layer {layer} is not finite; "
                "if the model's dtype is float16, choose bfloat16 or float32"
            )
    return result


def _even_share(count: int, most: int) -> int:
    """The size of the fewest equal parts, of at most `most`, that hold `count`."""
    return -(-count // -(-count // most))


def _by_copies(
    model: LanguageModel, ids: Tensor, layers: Sequence[int], target: int, skip: int, rows: Tensor
) -> Tensor:
    """One ordinary forward pass on copies of the record, and a backward pass for each batch."""
    states = {}

    def keep(layer: int, state: Tensor) -> Tensor:
        states[layer] = state.detach().requires_grad_() if layer == min(layers) else state
        return states[layer]

    with model.after_blocks(keep, target):
        model.stack(input_ids=ids.expand(rows.shape[1], -1), use_cache=False)
    sources = [states[layer] for layer in layers]
    result = torch.empty(len(layers), *rows.shape, model.config.hidden_size, dtype=torch.float32)
    for number, batch in enumerate(rows):
        cotangent = torch.zeros_like(states[target])
        cotangent[torch.arange(len(batch)), skip:-1, batch] = 1
        pulled = torch.autograd.grad(states[target], sources, cotangent, retain_graph=True)
        result[:, number] = torch.stack([each[:, skip:-1].float().mean(1) for each in pulled])
    return result.flatten(1, 2)


def _by_sweeps(
    model: LanguageModel, ids: Tensor, layers: Sequence[int], target: int, skip: int, rows: Tensor
) -> Tensor:
    """As few sweeps as keep a buffer of cotangents no larger than the model's weights."""
    batch, width = rows.shape[1], model.config.hidden_size
    sweep = Sweep(model, ids, min(layers), target, skip, batch)
    most = max(model.network.num_parameters() // (batch * sweep.live * width), 1)
    size = _even_share(len(rows), most) * batch
    result = torch.empty(len(layers), rows.numel(), width, dtype=torch.float32)
    for first in range(0, rows.numel(), size):
        for layer, jacobian in sweep.pull(rows.flatten()[first : first + size]):
            result[torch.tensor(layers) == layer, first : first + size] = jacobian.cpu()
    return result
