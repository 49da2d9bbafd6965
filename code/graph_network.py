"""Can a graph network read the physical outcome off a mechanism that it has never seen?

Each mechanism is a graph: its prompts are nodes, joined to their three nearest by the cosine of
their states. A node starts with its variant, its numerical direction and its sorted similarities.
"""

from typing import Any

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from lawful_prereg.measure.python import Call

WIDTH, BLOCKS, NEIGHBOURS, STEPS = 32, 3, 3, 150


class IsomorphismNetwork(nn.Module):
    """With no edges it is a plain MLP of the same size."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(size, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU())
            for size in (features, *[WIDTH] * (BLOCKS - 1))
        )
        self.read = nn.Linear(WIDTH, 1)

    def forward(self, nodes: Tensor, edges: Tensor) -> Tensor:
        for block in self.blocks:
            nodes = block(nodes + edges @ nodes)
        return self.read(nodes)[..., 0]


def graph(rows: pl.DataFrame) -> tuple[Tensor, Tensor, Tensor]:
    """One mechanism's node features, edges and outcomes."""
    rows = rows.sort("prompt", "layer")
    prompts = rows.unique("prompt", maintain_order=True)
    states = torch.tensor(rows["state"].to_numpy()).float().unflatten(0, (len(prompts), -1))
    states = nn.functional.normalize(states, dim=-1)
    similar = torch.einsum("ald,bld->ab", states, states).fill_diagonal_(-torch.inf)
    values, nearest = similar.topk(len(prompts) - 1)
    edges = torch.zeros_like(similar).scatter(1, nearest[:, :NEIGHBOURS], 1.0)
    known = np.column_stack([prompts["prompt.variant"].to_dummies(), prompts["prompt.change"]])
    nodes = torch.cat([torch.tensor(known).float(), (values - values.mean()) / values.std()], dim=1)
    outcomes = torch.tensor((prompts["prompt.outcome"] > 0).to_numpy()).float()
    return nodes, torch.maximum(edges, edges.T), outcomes


def held_out_accuracy(graphs: dict[str, Any], mechanism: str, network: str, seed: int) -> float:
    torch.manual_seed(seed)
    nodes, edges, outcomes = (torch.stack(part) for part in zip(*graphs.values(), strict=True))
    if network == "mlp":
        edges = torch.zeros_like(edges)
    elif network == "shuffled":
        orders = [torch.randperm(edges.shape[1]) for _ in edges]
        edges = torch.stack(
            [own[order][:, order] for own, order in zip(edges, orders, strict=True)]
        )
    held = torch.tensor([name == mechanism for name in graphs])
    model = IsomorphismNetwork(nodes.shape[-1])
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for _ in range(STEPS):
        optimiser.zero_grad()
        said = model(nodes[~held], edges[~held])
        nn.functional.binary_cross_entropy_with_logits(said, outcomes[~held]).backward()
        optimiser.step()
    return ((model(nodes[held], edges[held]) > 0) == outcomes[held]).float().mean().item()


def measure(call: Call) -> dict[str, list[float]]:
    by_mechanism = (
        call.read("states").sort("prompt.family").group_by("prompt.family", maintain_order=True)
    )
    graphs = {name: graph(rows) for (name,), rows in by_mechanism}
    rows = call.rows.select("mechanism", "network", "seed").iter_rows()
    return {"accuracy": [held_out_accuracy(graphs, *row) for row in rows]}
