"""The prefix tree of a set of requests.

A *node* is one token after one history of tokens and edits. An *unedited* node has no edit in its
history. Any other node has a *twin*: the unedited node with the same tokens. The two are equal up
to the earliest stage (see `sites.stage_of`) edited in that history, so the node *joins* the forward
pass only there. Nodes are numbered by the stage at which they join, and then depth first; the
nodes that a block works on are therefore always the first n.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lawful_prereg.engine.edits import covering
from lawful_prereg.engine.request import Donor, Edit, Point, Request, Tokens
from lawful_prereg.engine.sites import inside_stage, stage_of

Indices = NDArray[np.int64]
UNEDITED = -1
"""The stage at which unedited nodes join: before any other."""
_ROOT = -1
"""The parent of a first token."""


class Tile(NamedTuple):
    """A piece of the tree's attention."""

    queries: slice
    """Consecutive nodes that join at the same stage."""
    keys: Indices
    """The nodes that any of them attends to."""
    visible: NDArray[np.bool_]
    """[queries, keys]: which attends to which."""


class _Builder:
    """Makes the nodes, and numbers them in the order of their making: parents before children."""

    def __init__(self) -> None:
        self.nodes: list[tuple[int, int, int, int, int]] = []
        """Each node's parent, token, position, twin and joining stage."""
        self.edits: dict[int, tuple[Edit, ...]] = {}
        """The edits of a node's own token, for the nodes that have any."""
        self._children: dict[tuple[int, int, tuple[Edit, ...]], int] = {}
        self._unedited_paths: dict[Tokens, list[int]] = {}

    def unedited_path(self, tokens: Tokens) -> list[int]:
        """The unedited node of each token, made if it is new."""
        if tokens not in self._unedited_paths:
            node = _ROOT
            path = []
            for position, token in enumerate(tokens):
                node = self._child(node, token, position, edits=(), twin=None, stage=UNEDITED)
                path.append(node)
            self._unedited_paths[tokens] = path
        return self._unedited_paths[tokens]

    def add(self, request: Request) -> list[int]:
        """Make a request's nodes as far as its last read, and return the node of each read."""
        last_read = max(position for _, position in request.reads)
        tokens = request.tokens[: last_read + 1]
        unedited = self.unedited_path(tokens)
        first_edited = min((edit.start for edit in request.edits), default=len(tokens))
        path = unedited[:first_edited]
        for position in range(first_edited, len(tokens)):
            parent = path[-1] if path else _ROOT
            edits = covering(request.edits, position)
            stage = min(stage_of(edit.point) for edit in request.edits if edit.start <= position)
            twin = unedited[position]
            path.append(self._child(parent, tokens[position], position, edits, twin, stage))
        return [path[position] for _, position in request.reads]

    def _child(
        self,
        parent: int,
        token: int,
        position: int,
        edits: tuple[Edit, ...],
        twin: int | None,
        stage: int,
    ) -> int:
        """The parent's child with this token and these edits, made if it is new. An unedited node
        is given no `twin`, and is its own."""
        node = self._children.setdefault((parent, token, edits), len(self.nodes))
        if node == len(self.nodes):
            self.nodes.append((parent, token, position, node if twin is None else twin, stage))
            if edits:
                self.edits[node] = edits
        return node


class PrefixTree:
    """The distinct tokens that some requests and their donors need, each as one node."""

    token: Indices
    position: Indices
    twin: Indices
    """These three have an entry for each node."""
    edited_nodes: list[tuple[int, int, tuple[Edit, ...]]]
    """The node, position and edits of each token that is itself edited."""
    reads: dict[tuple[Point, int], int]
    """Numbers each distinct (point, node) that is read. The numbers are the rows of the result."""
    rows: list[list[int]]
    """For each request, the row of each of its reads."""

    def __init__(self, requests: Sequence[Request]) -> None:
        """Merge the requests, and the donor prompts that their edits name, into one tree of
        tokens."""
        builder = _Builder()
        nodes_read = {request: builder.add(request) for request in dict.fromkeys(requests)}
        donors = {
            source
            for edits in builder.edits.values()
            for edit in edits
            for source in (edit.vector, edit.reference)
            if isinstance(source, Donor)
        }
        donor_paths = {donor: builder.unedited_path(donor.tokens) for donor in sorted(donors)}
        self.has_donors = bool(donors)

        # Renumber the builder's nodes by joining stage, and then depth first.
        parent, token, position, twin, stage = np.array(builder.nodes, dtype=np.int64).T
        enter, leave = _depth_first_spans(parent.tolist())
        order = np.lexsort((enter, stage))
        new_number = order.argsort()
        self.token = token[order]
        self.position = position[order]
        self.twin = new_number[twin[order]]
        self._stage = stage[order]
        self._enter = enter[order]
        self._leave = leave[order]
        self._parent = np.where(parent == _ROOT, _ROOT, new_number[parent])[order]

        renumbered: list[int] = new_number.tolist()
        positions: list[int] = position.tolist()
        self._donor_paths = {
            donor: [renumbered[node] for node in path] for donor, path in donor_paths.items()
        }
        self.edited_nodes = [
            (renumbered[node], positions[node], edits) for node, edits in builder.edits.items()
        ]
        self.reads = {}
        rows = {
            request: self._number_reads(request, [renumbered[node] for node in nodes])
            for request, nodes in nodes_read.items()
        }
        self.rows = [rows[request] for request in requests]

    def _number_reads(self, request: Request, nodes: list[int]) -> list[int]:
        """Enter a request's reads, which are at these nodes, in `reads`, and return their rows."""
        rows = []
        for (point, _), node in zip(request.reads, nodes, strict=True):
            if stage_of(point) < self._stage.item(node):  # No edit has reached the node yet.
                node = self.twin.item(node)
            rows.append(self.reads.setdefault((point, node), len(self.reads)))
        return rows

    def donor_node(self, donor: Donor, position: int) -> int:
        """The node whose state a donor gives to an edit at this position."""
        return self._donor_paths[donor][position + donor.shift]

    def joined_by(self, stage: int) -> int:
        """The number of nodes that have joined at this stage or earlier."""
        return int(np.searchsorted(self._stage, stage, side="right"))

    def tokens_per_layer(self) -> float:
        """The mean number of nodes that a block works on, up to the deepest block that is read."""
        deepest = max(point.layer for point, _ in self.reads)
        return float(np.mean([self.joined_by(inside_stage(n)) for n in range(deepest + 1)]))

    def path_to(self, node: int) -> list[int]:
        """The nodes from the first token down to this one."""
        path = []
        while node != _ROOT:
            path.append(node)
            node = int(self._parent[node])
        return path[::-1]

    def tiles(self, window: int | None, min_queries: int) -> Iterator[Tile]:
        """Cut the tree's attention into tiles, in the order of the nodes.

        A node attends to itself and its ancestors, or with a sliding `window` to the nearest so
        many. Attention over the whole tree would cost its size squared; a tile sees little more
        than one path. A tile has `min_queries` nodes unless its stage has no more, and tiles grow
        with depth, so that gathering the keys stays cheap beside using them.
        """
        start = 0
        while start < len(self.token):
            size = max(min_queries, int(self.position[start]) // 4)
            end_of_stage = self.joined_by(int(self._stage[start]))
            queries = slice(start, min(start + size, end_of_stage))
            # A node is a query's ancestor, or the query itself, if its depth-first span holds
            # the query's depth-first number. Within a stage those numbers are sorted.
            numbers = self._enter[queries]
            first_inside = np.searchsorted(numbers, self._enter)
            first_beyond = np.searchsorted(numbers, self._leave)
            keys = np.flatnonzero(first_inside < first_beyond)
            column = numbers[:, None]
            visible = (self._enter[keys] <= column) & (column < self._leave[keys])
            if window is not None:
                visible &= self.position[queries, None] - self.position[keys] < window
                used = visible.any(axis=0)
                keys = keys[used]
                visible = visible[:, used]
            yield Tile(queries, keys, visible)
            start = queries.stop


def _depth_first_spans(parents: list[int]) -> tuple[Indices, Indices]:
    """Number a tree depth first, given each node's parent; parents must precede their children.

    Returns (enter, leave): a node has the number `enter`, and its descendants those from there up
    to but not including `leave`.
    """
    count = len(parents)
    # The lists with one more entry keep the root's there, where the index `_ROOT` finds it.
    subtree_size = [1] * (count + 1)
    for node in reversed(range(count)):
        subtree_size[parents[node]] += subtree_size[node]
    enter = [0] * count
    next_child_number = [0] * (count + 1)
    for node, parent in enumerate(parents):
        enter[node] = next_child_number[parent]
        next_child_number[parent] += subtree_size[node]
        next_child_number[node] = enter[node] + 1
    return np.array(enter), np.array(enter) + subtree_size[:count]
