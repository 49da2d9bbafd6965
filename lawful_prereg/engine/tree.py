"""The prefix tree of a set of requests.

A node is one token after one history of tokens and edits. A *clean* node has no edit in its
history. Any other node equals its clean *twin* up to the lowest layer edited in its history, so
it *joins* the computation only at that layer's output. Nodes are numbered by the layer at which
they join, and then depth first; the nodes that a block works on are therefore always the first n.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lawful_prereg.engine.request import Edit, Request

Indices = NDArray[np.int64]
CLEAN = -1
_ROOT = -1


class _Growth:
    """The nodes in the order of their making, in which a parent precedes its children."""

    def __init__(self) -> None:
        self.nodes: list[tuple[int, int, int, int, int]] = []
        self.edits: dict[int, tuple[Edit, ...]] = {}
        self._children: dict[tuple[int, int, tuple[Edit, ...]], int] = {}
        self._clean: dict[tuple[int, ...], list[int]] = {}

    def clean_path(self, tokens: tuple[int, ...]) -> list[int]:
        if tokens not in self._clean:
            node, path = _ROOT, []
            for position, token in enumerate(tokens):
                node = self._child(node, token, position, (), None, CLEAN)
                path.append(node)
            self._clean[tokens] = path
        return self._clean[tokens]

    def add(self, request: Request) -> list[int]:
        """The node of each of the request's reads."""
        tokens = request.tokens[: max(position for _, position in request.reads) + 1]
        clean = self.clean_path(tokens)
        first = min([len(tokens), *(edit.start for edit in request.edits)])
        node, path = clean[first - 1] if first else _ROOT, []
        for position in range(first, len(tokens)):
            here = tuple(e for e in request.edits if e.start <= position < e.stop)
            join = min(e.layer for e in request.edits if e.start <= position)
            node = self._child(node, tokens[position], position, here, clean[position], join)
            path.append(node)
        return [clean[at] if at < first else path[at - first] for _, at in request.reads]

    def _child(
        self,
        parent: int,
        token: int,
        position: int,
        edits: tuple[Edit, ...],
        twin: int | None,
        join: int,
    ) -> int:
        node = self._children.setdefault((parent, token, edits), len(self.nodes))
        if node == len(self.nodes):
            self.nodes.append((parent, token, position, node if twin is None else twin, join))
            if edits:
                self.edits[node] = edits
        return node


class Tree:
    def __init__(self, requests: Sequence[Request]) -> None:
        growth = _Growth()
        read = {request: growth.add(request) for request in dict.fromkeys(requests)}
        parent, token, position, twin, join = np.array(growth.nodes, dtype=np.int64).T
        enter, leave = _depth_first(parent.tolist())
        order = np.lexsort((enter, join))
        number = order.argsort()
        self.token, self.position, self.join = token[order], position[order], join[order]
        self.twin: Indices = number[twin[order]]
        self._enter, self._leave = enter[order], leave[order]

        self.edits: dict[tuple[int, int], list[tuple[int, Edit]]] = defaultdict(list)
        """(layer, turn) to the nodes edited: a node's edits at one layer apply in turn."""
        numbers, twins, joins = number.tolist(), self.twin.tolist(), self.join.tolist()
        for node, edits in growth.edits.items():
            for turn, edit in enumerate(edits):
                self.edits[edit.layer, turn].append((numbers[node], edit))

        self.reads: dict[tuple[int, int], int] = {}
        """Each distinct (layer, node) that is read, to its row."""

        def row(layer: int, node: int) -> int:
            node = node if joins[node] <= layer else twins[node]
            return self.reads.setdefault((layer, node), len(self.reads))

        rows = {
            request: [row(at[0], numbers[n]) for at, n in zip(request.reads, nodes, strict=True)]
            for request, nodes in read.items()
        }
        self.rows = [rows[request] for request in requests]

    def joined_by(self, layer: int) -> int:
        """The number of nodes that exist after this layer."""
        return int(np.searchsorted(self.join, layer, side="right"))

    def tiles(
        self, window: int | None, least: int
    ) -> Iterator[tuple[slice, Indices, NDArray[np.bool_]]]:
        """Runs of nodes, each with the nodes that any of them attends to and who sees whom.

        Attention over the whole tree would cost its size squared; a tile sees little more than
        one path. Tiles grow with depth, so that gathering the keys stays cheap beside using them.
        """
        start = 0
        while start < len(self.join):
            size = max(least, int(self.position[start]) // 4)
            run = slice(start, min(start + size, self.joined_by(int(self.join[start]))))
            enter = self._enter[run]
            above = np.searchsorted(enter, self._enter) < np.searchsorted(enter, self._leave)
            keys = np.flatnonzero(above)
            sees = (self._enter[keys] <= enter[:, None]) & (enter[:, None] < self._leave[keys])
            if window is not None:
                sees &= self.position[run, None] - self.position[keys] < window
                used = sees.any(axis=0)
                keys, sees = keys[used], sees[:, used]
            yield run, keys, sees
            start = run.stop


def _depth_first(parent: list[int]) -> tuple[Indices, Indices]:
    """For each node, the span of depth-first numbers that it and its descendants take."""
    size = [1] * (len(parent) + 1)  # The last slot is the root's.
    for node in reversed(range(len(parent))):
        size[parent[node]] += size[node]
    enter, free = [0] * len(parent), [0] * (len(parent) + 1)
    for node, above in enumerate(parent):
        enter[node] = free[above]
        free[above] += size[node]
        free[node] = enter[node] + 1
    return np.array(enter), np.array(enter) + size[:-1]
