"""The prefix tree of a set of requests.

A node is one token after one history of tokens and edits. A *clean* node has no edit in its
history. Any other node equals its clean *twin* up to the earliest stage edited in its history, so
it *joins* the computation only there. Nodes are numbered by the stage at which
they join, and then depth first; the nodes that a block works on are therefore always the first n.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lawful_prereg.engine.request import Donor, Edit, Point, Request

Indices = NDArray[np.int64]
CLEAN = -1
_ROOT = -1
_Kind = tuple[int, str, bool, bool]
"""An edit's turn at its node, its operation, and whether it has a donor and a reference."""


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
            join = min(e.point.stage for e in request.edits if e.start <= position)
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
        donors = {
            d for edits in growth.edits.values() for e in edits for d in (e.vector, e.reference)
        }
        self.has_donors = any(isinstance(d, Donor) for d in donors)
        donated = {
            d: growth.clean_path(d.tokens)
            for d in sorted(d for d in donors if isinstance(d, Donor))
        }
        parent, token, position, twin, join = np.array(growth.nodes, dtype=np.int64).T
        enter, leave = _depth_first(parent.tolist())
        order = np.lexsort((enter, join))
        number = order.argsort()
        self.token, self.position, self.join = token[order], position[order], join[order]
        self.twin: Indices = number[twin[order]]
        self._enter, self._leave = enter[order], leave[order]

        self._parent = np.append(number, _ROOT)[parent[order]]
        numbers, twins, joins = number.tolist(), self.twin.tolist(), self.join.tolist()

        def source(edit: Edit, origin: int | Donor | None, at: int) -> int:
            if isinstance(origin, Donor):
                return int(numbers[donated[origin][at + origin.shift]])
            return (origin or 0) + (at - edit.start) * (edit.op == "replace")

        self.edits: dict[Point, dict[_Kind, list[tuple[int, int, int, float]]]] = {}
        """Each edited node with its vector, reference and amount, by point and kind."""
        for node, edits in growth.edits.items():
            at = growth.nodes[node][2]
            for turn, e in enumerate(edits):
                kind = turn, e.op, isinstance(e.vector, Donor), e.reference is not None
                self.edits.setdefault(e.point, defaultdict(list))[kind].append(
                    (numbers[node], source(e, e.vector, at), source(e, e.reference, at), e.amount)
                )

        self.reads: dict[tuple[Point, int], int] = {}
        """Each distinct (point, node) that is read, to its row."""

        def row(point: Point, node: int) -> int:
            node = node if joins[node] <= point.stage else twins[node]
            return self.reads.setdefault((point, node), len(self.reads))

        rows = {
            request: [row(at[0], numbers[n]) for at, n in zip(request.reads, nodes, strict=True)]
            for request, nodes in read.items()
        }
        self.rows = [rows[request] for request in requests]

    def joined_by(self, stage: int) -> int:
        """The number of nodes that exist at this stage."""
        return int(np.searchsorted(self.join, stage, side="right"))

    def tokens_per_layer(self) -> float:
        """The mean number of nodes that a block works on, up to the deepest that is read."""
        deepest = max(point.layer for point, _ in self.reads)
        return float(np.mean([self.joined_by(2 * layer) for layer in range(deepest + 1)]))

    def path_to(self, node: int) -> list[int]:
        path = [node]
        while (above := int(self._parent[path[-1]])) != _ROOT:
            path.append(above)
        return path[::-1]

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
