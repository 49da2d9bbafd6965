"""Steps on tables of pairs, read as graphs: each row is an edge, and its value the weight."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.group_steps import require
from lawful_prereg.endpoints.matching import matches, require_comparable
from lawful_prereg.endpoints.sheet import OTHER, Sheet, codes, first_rows, group_ids
from lawful_prereg.endpoints.vector_steps import paired
from lawful_prereg.errors import InvalidInput
from lawful_prereg.spec import array_steps
from lawful_prereg.stats import graphs
from lawful_prereg.stats.arrays import Floats, Ints, per_group
from lawful_prereg.stats.vectors import members

MOST_SPLIT, MOST_MATCHED = 20, 7
"""The nodes, and the items, of a graph for which every candidate is tried."""


@dataclass(frozen=True)
class _Edges:
    """Nodes are numbered graph by graph, in the order of their names."""

    key: str
    sources: Ints
    targets: Ints
    graphs: Ints
    """Of each node."""

    @classmethod
    def of(cls, sheet: Sheet, node: str, ids: Ints) -> "_Edges":
        ends = [sheet.complete(*sheet.keys([name])) for name in (node, OTHER)]
        require_comparable(*ends)
        both = pl.DataFrame({"graph": np.tile(ids, 2), "node": pl.concat(ends)})
        nodes = group_ids(both, both.columns)
        sources, targets = nodes.reshape(2, -1)
        return cls(ends[0].name, sources, targets, np.tile(ids, 2)[first_rows(nodes)])

    def node_rows(self) -> Ints:
        """A row with each node's labels."""
        if not np.bincount(self.sources, minlength=len(self.graphs)).all():
            raise InvalidInput(
                f"some level of {OTHER} is never the {self.key} of an edge in its graph; keep "
                "ordered pairs, and only edges within a graph"
            )
        return first_rows(self.sources)

    def matrices(self, weights: Floats) -> Floats:
        """[graphs, nodes, nodes]: the weights of both directions, summed."""
        sizes = np.bincount(self.graphs)
        place = np.arange(len(self.graphs)) - (np.cumsum(sizes) - sizes)[self.graphs]
        summed = np.zeros((len(sizes), sizes.max(), sizes.max()))
        at = self.graphs[self.sources], place[self.sources], place[self.targets]
        np.add.at(summed, at, weights)
        return summed + summed.transpose(0, 2, 1)


def split(sheet: Sheet, step: array_steps.Split, context: Context) -> Sheet:
    columns, ids = context.groups(sheet, step.by)
    edges, values = _Edges.of(sheet, step.node, ids), sheet.numbers()
    sizes = np.bincount(edges.graphs)
    if step.step == "communities":
        edges.node_rows()
        weights = edges.matrices(np.abs(values) if context.simulation else values)
        sides = [graphs.fiedler_sides(w[:n, :n]) for w, n in zip(weights, sizes, strict=True)]
        keys = [*columns, edges.key]
        return context.collapse(
            sheet, keys, edges.sources, np.concatenate(sides).astype(np.float64)
        )
    small = (sizes > 2) & (sizes <= MOST_SPLIT)
    require(sheet, columns, ids, small, f"must have from 3 to {MOST_SPLIT} nodes")
    weights, counts, best = edges.matrices(values), edges.matrices(np.ones(len(ids))), sizes * 0.0
    for n in np.unique(sizes):
        best[sizes == n] = graphs.best_splits(*(m[sizes == n, :n, :n] for m in (weights, counts)))
    return context.collapse(sheet, columns, ids, best.astype(np.float64))


def graph_similarity(sheet: Sheet, step: array_steps.GraphSimilarity, context: Context) -> Sheet:
    columns, ids = context.groups(sheet, [*step.by, step.graph])
    edges, groups = _Edges.of(sheet, step.node, ids), _several(sheet, step.by, ids, context)
    labels = np.zeros_like(edges.graphs)
    if step.label:
        labels = _of_nodes(sheet, step.label, edges)
    values = graphs.weisfeiler_lehman(
        edges.sources, edges.targets, labels, edges.graphs, groups, step.height
    )
    return context.collapse(sheet, columns, ids, values)


def match_graphs(sheet: Sheet, step: array_steps.MatchGraphs, context: Context) -> Sheet:
    columns, ids = context.groups(sheet, [*step.by, step.graph])
    edges, groups = _Edges.of(sheet, step.node, ids), _several(sheet, step.by, ids, context)
    sheet.require_one_each([*columns, edges.key, OTHER], "edge")
    sheet.keys(step.fit)
    roles, items = (_of_nodes(sheet, name, edges) for name in (step.role, step.item))
    grid = np.lexsort((items, roles, edges.graphs))
    shape = (len(groups), int(roles.max()) + 1, len(grid) // (len(groups) * (roles.max() + 1)))
    if len(grid) != np.prod(shape) or not _crossed(grid.reshape(shape), edges, roles, items):
        raise InvalidInput(f"every graph needs as many of {step.item}, once in each {step.role}")
    if shape[2] > MOST_MATCHED:
        raise InvalidInput(f"a graph has {shape[2]} of {step.item}; the limit is {MOST_MATCHED}")
    item, ends = grid.argsort() % shape[2], (edges.sources, edges.targets)
    at = (ids, *(roles[end] for end in ends), *(item[end] for end in ends))
    weights, kinds = np.zeros((2, len(groups), shape[1], shape[1], shape[2], shape[2]))
    weights[at] = sheet.numbers()
    kinds[at] = np.where(matches(sheet, step.fit, bool(context.simulation)).to_numpy(), 1, 2)
    turned = (kinds[0][:, :, o][:, :, :, o] for o in _generators(shape[2]))
    if not all((kinds == each).all() for each in turned) or not {1, 2} <= {*kinds.flat}:
        raise InvalidInput(
            "some edges must be in `fit` and some outside it, alike for every graph and item"
        )
    if step.center:
        weights = graphs.double_centred(weights, kinds > 0)
    grid, found = grid.reshape(shape), []
    for a, b in (pair for own in members(groups) for pair in itertools.combinations(own, 2)):
        order, gain = graphs.best_match(weights[a], weights[b], kinds[0] == 1, kinds[0] == 2)
        one, other = grid[a].ravel(), grid[b][:, order].ravel()
        found += [(one, other, np.full(len(one), gain)), (other, one, np.full(len(one), gain))]
    left, right, gains = map(np.concatenate, zip(*found, strict=True))
    nodes = context.collapse(sheet, [*columns, edges.key], edges.sources, np.zeros(grid.size))
    nodes = replace(nodes, lost=sheet.lost)
    return paired(nodes, edges.key, left, right).with_data(gains)


def _generators(count: int) -> list[list[int]]:
    """A rotation and a swap, which together give every order."""
    return [[*range(1, count), 0], [*reversed(range(min(count, 2))), *range(2, count)]]


def _crossed(grid: Ints, edges: _Edges, roles: Ints, items: Ints) -> bool:
    """Whether [graph, role, item] is what the grid's nodes are."""
    graph, role, _ = np.indices(grid.shape)
    same = (
        (edges.graphs[grid] == graph) & (roles[grid] == role) & (items[grid] == items[grid[:, :1]])
    )
    return bool(same.all() and (np.diff(items[grid]) > 0).all())


def _several(sheet: Sheet, by: list[str], graph_ids: Ints, context: Context) -> Ints:
    """Each graph's group."""
    columns, ids = context.groups(sheet, by)
    groups = ids[first_rows(graph_ids)]
    require(sheet, columns, ids, np.bincount(groups) > 1, "has only one graph")
    return groups


def _of_nodes(sheet: Sheet, name: str, edges: _Edges) -> Ints:
    edges.node_rows()
    found = per_group(codes(sheet.complete(*sheet.keys([name]))), edges.sources)
    if found is None:
        raise InvalidInput(f"{name} varies within one {edges.key}")
    return found
