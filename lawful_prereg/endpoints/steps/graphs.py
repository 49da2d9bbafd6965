"""Steps on tables of pairs, read as graphs: each row is an edge, and its value the weight."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from lawful_prereg.endpoints.context import Context
from lawful_prereg.endpoints.frame import OTHER, Frame, codes, first_rows, group_ids
from lawful_prereg.endpoints.matching import matches, require_comparable
from lawful_prereg.endpoints.steps.groups import require_of_groups
from lawful_prereg.endpoints.steps.registry import implements
from lawful_prereg.endpoints.steps.vectors import paired
from lawful_prereg.errors import InvalidInput
from lawful_prereg.spec import array_steps
from lawful_prereg.stats import graphs
from lawful_prereg.stats.arrays import Floats, Ints, per_group
from lawful_prereg.stats.vectors import members

MOST_SPLIT = 20
"""The most nodes of a graph for which every halving is tried."""
MOST_MATCHED = 7
"""The most items of a graph for which every match is tried."""
_FIT = 1
"""The mark of an edge on which a match is fitted."""
_TEST = 2
"""The mark of an edge on which a match is judged."""


@dataclass(frozen=True)
class _Edges:
    """A table's rows as edges. Nodes are numbered graph by graph, in the order of their names."""

    key: str
    sources: Ints
    targets: Ints
    graphs: Ints
    """The graph of each node. `sources` and `targets` give the two nodes of each row."""

    @classmethod
    def of(cls, frame: Frame, node: str, ids: Ints) -> "_Edges":
        """Read edges from the column `node` to the column `other`. `ids` is each row's graph."""
        ends = [frame.column_without_gaps(frame.key(name)) for name in (node, OTHER)]
        require_comparable(*ends)
        both = pl.DataFrame({"graph": np.tile(ids, 2), "node": pl.concat(ends)})
        nodes = group_ids(both, both.columns)
        sources, targets = nodes.reshape(2, -1)
        return cls(ends[0].name, sources, targets, np.tile(ids, 2)[first_rows(nodes)])

    def node_rows(self) -> Ints:
        """For each node, the first row that starts at it, and so holds its labels. Raises
        InvalidInput if a node has none."""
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


@implements("communities")
def communities(frame: Frame, step: array_steps.Split, context: Context) -> Frame:
    """Give each node a row, whose value is its half (0 or 1) of its group's graph."""
    columns, ids = context.groups(frame, step.by)
    edges = _Edges.of(frame, step.node, ids)
    values = frame.numbers()
    edges.node_rows()  # It refuses a node that starts no edge.
    weights = edges.matrices(np.abs(values) if context.simulation else values)
    sizes = np.bincount(edges.graphs)
    halves = [graphs.fiedler_sides(w[:n, :n]) for w, n in zip(weights, sizes, strict=True)]
    half_of_node = np.concatenate(halves).astype(np.float64)
    return context.collapse(frame, [*columns, edges.key], edges.sources, half_of_node)


@implements("best_split")
def best_split(frame: Frame, step: array_steps.Split, context: Context) -> Frame:
    """Reduce each graph to its best halving's mean weight within halves less that between them."""
    columns, ids = context.groups(frame, step.by)
    edges = _Edges.of(frame, step.node, ids)
    values = frame.numbers()
    sizes = np.bincount(edges.graphs)
    small = (sizes > 2) & (sizes <= MOST_SPLIT)
    require_of_groups(frame, columns, ids, small, f"must have from 3 to {MOST_SPLIT} nodes")
    weights = edges.matrices(values)
    counts = edges.matrices(np.ones(len(ids)))
    best = np.zeros(len(sizes))
    for n in np.unique(sizes):
        of_size = sizes == n
        best[of_size] = graphs.best_splits(weights[of_size, :n, :n], counts[of_size, :n, :n])
    return context.collapse(frame, columns, ids, best)


@implements("graph_similarity")
def graph_similarity(frame: Frame, step: array_steps.GraphSimilarity, context: Context) -> Frame:
    """Reduce each graph to its mean Weisfeiler-Lehman cosine with the others of its group."""
    columns, ids = context.groups(frame, [*step.by, step.graph])
    edges = _Edges.of(frame, step.node, ids)
    groups = _group_of_each_graph(frame, step.by, ids, context)
    labels = np.zeros_like(edges.graphs)
    if step.label:
        labels = _node_labels(frame, step.label, edges)
    values = graphs.weisfeiler_lehman(
        edges.sources, edges.targets, labels, edges.graphs, groups, step.height
    )
    return context.collapse(frame, columns, ids, values)


@implements("match_graphs")
def match_graphs(frame: Frame, step: array_steps.MatchGraphs, context: Context) -> Frame:
    """Match the items of every two graphs of a group on the edges in `step.fit`.

    Each matched pair of nodes gets a row in both directions. Its value is the match's gain: the
    graphs' correlation on the other edges under this match, less the mean under all matches.
    """
    columns, ids = context.groups(frame, [*step.by, step.graph])
    edges = _Edges.of(frame, step.node, ids)
    groups = _group_of_each_graph(frame, step.by, ids, context)
    frame.require_one_each([*columns, edges.key, OTHER], "edge")
    frame.keys(step.fit)  # The data must not decide which edges are fitted.
    grid = _node_grid(frame, step, edges)
    graph_count, role_count, item_count = grid.shape

    # Each edge's cell in [graph, source role, target role, source item, target item].
    _, role, item = np.unravel_index(grid.ravel().argsort(), grid.shape)
    cells = (
        ids,
        role[edges.sources],
        role[edges.targets],
        item[edges.sources],
        item[edges.targets],
    )
    weights, marks = np.zeros((2, graph_count, role_count, role_count, item_count, item_count))
    weights[cells] = frame.numbers()
    in_fit = matches(frame, step.fit, strict=bool(context.simulation)).to_numpy()
    marks[cells] = np.where(in_fit, _FIT, _TEST)
    reordered = (marks[0][:, :, order][:, :, :, order] for order in _generators(item_count))
    if not all((marks == each).all() for each in reordered) or not {_FIT, _TEST} <= {*marks.flat}:
        raise InvalidInput(
            "some edges must be in `fit` and some outside it, alike for every graph and item"
        )
    if step.center:
        weights = graphs.double_centred(weights, marks > 0)

    found = []
    for group in members(groups):
        for a, b in itertools.combinations(group, 2):
            order, gain = graphs.best_match(
                weights[a], weights[b], marks[0] == _FIT, marks[0] == _TEST
            )
            one = grid[a].ravel()
            other = grid[b][:, order].ravel()
            gains = np.full(len(one), gain)
            found += [(one, other, gains), (other, one, gains)]
    left, right, values = map(np.concatenate, zip(*found, strict=True))
    nodes = context.collapse(frame, [*columns, edges.key], edges.sources, np.zeros(grid.size))
    nodes = replace(nodes, lost=frame.lost)
    return paired(nodes, edges.key, left, right).with_data(values)


def _node_grid(frame: Frame, step: array_steps.MatchGraphs, edges: _Edges) -> Ints:
    """The nodes' numbers as [graph, role, item]. Each graph must have each item in each role."""
    roles = _node_labels(frame, step.role, edges)
    items = _node_labels(frame, step.item, edges)
    nodes = np.lexsort((items, roles, edges.graphs))
    graph_count = int(edges.graphs.max()) + 1
    role_count = int(roles.max()) + 1
    item_count, left_over = divmod(len(nodes), graph_count * role_count)
    shape = (graph_count, role_count, item_count)
    if left_over or not _fully_crossed(nodes.reshape(shape), edges, roles, items):
        raise InvalidInput(f"every graph needs as many of {step.item}, once in each {step.role}")
    if item_count > MOST_MATCHED:
        raise InvalidInput(f"a graph has {item_count} of {step.item}; the limit is {MOST_MATCHED}")
    return nodes.reshape(shape)


def _generators(count: int) -> list[list[int]]:
    """Two orders of `count` items, a rotation and a swap. What neither changes, no order does."""
    return [[*range(1, count), 0], [*reversed(range(min(count, 2))), *range(2, count)]]


def _fully_crossed(grid: Ints, edges: _Edges, roles: Ints, items: Ints) -> bool:
    """Whether the node at each place of `grid`, [graph, role, item], has that graph and role, and
    every role of a graph lists the same distinct items."""
    graph, role, _ = np.indices(grid.shape)
    same = (
        (edges.graphs[grid] == graph) & (roles[grid] == role) & (items[grid] == items[grid[:, :1]])
    )
    return bool(same.all() and (np.diff(items[grid]) > 0).all())


def _group_of_each_graph(frame: Frame, by: list[str], graph_ids: Ints, context: Context) -> Ints:
    """Each graph's group by the columns `by`, given each row's graph. A group needs two graphs."""
    columns, ids = context.groups(frame, by)
    groups = ids[first_rows(graph_ids)]
    require_of_groups(frame, columns, ids, np.bincount(groups) > 1, "has only one graph")
    return groups


def _node_labels(frame: Frame, name: str, edges: _Edges) -> Ints:
    """Each node's code in the column `name`, which must be the same in all its rows."""
    edges.node_rows()  # It refuses a node that starts no edge.
    found = per_group(codes(frame.column_without_gaps(frame.key(name))), edges.sources)
    if found is None:
        raise InvalidInput(f"{name} varies within one {edges.key}")
    return found
