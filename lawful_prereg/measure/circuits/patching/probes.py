"""Linear probes of a network's components."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor

from lawful_prereg.measure.circuits.patching.bench import Rig
from lawful_prereg.measure.circuits.patching.network import Site
from lawful_prereg.physics import Array
from lawful_prereg.spec.circuit import JOINT

Rows = Callable[[str, Array, int], Array]
"""From a block, its activation and the number of samples, to [rows, channels]."""


def head_means(rig: Rig, inputs: Array) -> dict[str, Array]:
    """Each block's heads, averaged over all samples and tokens."""
    sums: dict[str, Array] = {}
    for batch in rig.batches(inputs):
        for site, value in rig.network.read(batch)[1].items():
            if site.heads:
                mean = value.reshape(-1, value.shape[-1]).double().mean(0).cpu().numpy()
                sums[site.block] = sums.get(site.block, 0) + mean * (len(batch) / len(inputs))
    return sums


def features(
    rig: Rig, inputs: Array, rows: Rows, means: dict[str, Array], circuit: frozenset[int]
) -> dict[str, Array]:
    """Of every component, each encoder layer's input, each MLP once its block's heads are set to
    their `means`, and the circuit's heads together."""
    parts = [_features(rig, batch, rows, means, circuit) for batch in rig.batches(inputs)]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _features(
    rig: Rig, batch: Tensor, rows: Rows, means: dict[str, Array], circuit: frozenset[int]
) -> dict[str, Array]:
    network, found, joint = rig.network, dict[str, Array](), list[Array]()

    def take(block: str, value: Tensor) -> Array:
        return np.array(rows(block, value.cpu().numpy(), len(batch)), dtype=np.float64)

    def reader(name: str) -> Callable[[object, tuple[Tensor, ...]], None]:
        return lambda _, given: found.update({f"{name}.input": take(name, given[0])})

    def ablated(heads: Site, mlp: Site) -> Tensor:
        mean = torch.tensor(means[heads.block], dtype=torch.float32, device=rig.device)
        return network.read(batch, {heads: lambda value: mean.expand_as(value).clone()})[1][mlp]

    with ExitStack() as stack:
        for name, layer in network.layers.items():
            stack.enter_context(layer.register_forward_pre_hook(reader(name)))
        values = network.read(batch)[1]
    attention = {site.block: site for site in network.sites if site.heads}
    for site in network.sites:
        whole = take(site.block, values[site])
        if site.heads:
            for head, part in enumerate(np.split(whole, site.heads, axis=-1)):
                found[f"{site.block}.h{head}"] = part
                joint += [part] * (site.components[head] in circuit)
        else:
            found[site.name] = whole
            if heads := attention.get(site.block):
                found[f"{site.name}.ablated"] = take(site.block, ablated(heads, site))
    return found | ({JOINT: np.concatenate(joint, axis=-1)} if joint else {})


def ridge(rows: Array, target: Array, penalty: float) -> Array:
    """The weights, then the intercept, which is not penalised."""
    centre = rows.mean(axis=0)
    centred = rows - centre
    gram = centred.T @ centred + penalty * np.eye(rows.shape[1])
    weights = np.linalg.solve(gram, centred.T @ (target - target.mean()))
    return np.append(weights, target.mean() - centre @ weights)
