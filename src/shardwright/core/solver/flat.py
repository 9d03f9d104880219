"""A problem as flat arrays, for the compiled kernels.

A *link* is a row (other node, offset, stride, other stride): the cost of label a beside the other node's label b is
`tables[offset + a * stride + b * other stride]`.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from shardwright.core.solver.problem import Memory, Problem

Link = tuple[int, int, int]
_MOST_WORK = 1 << 21  # in eliminating one node


def _packed(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each distinct array once, end to end; and where each of `arrays` starts."""
    distinct = {id(array): array for array in arrays}
    offsets = dict(zip(distinct, np.cumsum([0, *(a.size for a in distinct.values())]).tolist(), strict=False))
    joined = np.concatenate([np.zeros(0), *(array.ravel() for array in distinct.values())])
    return joined, np.array([offsets[id(array)] for array in arrays], np.int64)


def _by_node(owners: np.ndarray, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.argsort(owners, kind="stable")
    return np.searchsorted(owners[order], np.arange(count + 1)), np.ascontiguousarray(rows[order], np.int64)


class Flat:
    """For a problem with a memory. Time counts only the moments that could be the peak, and could overflow."""

    def __init__(self, problem: Problem) -> None:
        assert problem.memory
        self.counts = np.array([len(costs) for costs in problem.nodes], np.int64)
        self.first = np.r_[0, self.counts.cumsum()]
        costs, (tables, offsets) = np.concatenate(problem.nodes, dtype=float), _packed([t for _, _, t in problem.edges])
        # What is forbidden costs more than all that is allowed, but not so much more that sums lose their last digits.
        dearest = [np.where(part < np.inf, part, 0) for part in (costs, tables)]
        starts, uses = np.unique(offsets, return_counts=True)
        self.forbidden = 1 + 2 * np.maximum.reduceat(dearest[0], self.first[:-1]).sum()
        self.forbidden += 2 * np.maximum.reduceat(dearest[1], starts) @ uses if len(starts) else 0
        self.costs, self.tables = np.minimum(costs, self.forbidden), np.minimum(np.r_[tables, 0], self.forbidden)
        u, v = (np.array([edge[side] for edge in problem.edges], np.int64) for side in range(2))
        self.edges = np.stack([u, v, offsets, self.counts[v], np.ones_like(u)], axis=1)
        self.graph = self._graph(self.edges)
        self._time(problem.memory)

    def _graph(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each node's links start, and the links."""
        both = np.concatenate([edges, edges[:, [1, 0, 2, 4, 3]]])
        return _by_node(both[:, 0], both[:, 1:], len(self.counts))

    def _time(self, memory: Memory) -> None:
        self.sizes, offsets = _packed(memory.sizes)
        least, most = memory.extremes
        moments, bounds = np.unique(np.r_[memory.starts, memory.ends], return_inverse=True)
        starts, ends = bounds.reshape(2, -1)
        held = memory.starts < memory.ends

        def over_time(amounts: np.ndarray) -> np.ndarray:
            return np.bincount(bounds, np.r_[amounts * held, -amounts * held], len(moments)).cumsum()

        opens, closes = (np.bincount(at[held], minlength=len(moments) + 1) > 0 for at in (starts, ends))
        kept = np.flatnonzero(closes[1:] & (over_time(most) > memory.limit))
        since = opens.cumsum()[kept]  # Unless something has started since the last moment kept, that one holds more.
        kept = kept[np.r_[True, since[1:] > since[:-1]][: len(kept)]]
        varies = held & (least < most)
        self.room = memory.limit - over_time(least * ~varies)[kept]
        rows = np.stack([np.searchsorted(kept, starts), np.searchsorted(kept, ends), offsets[memory.kinds]], axis=1)
        varies &= rows[:, 0] < rows[:, 1]
        self.items = _by_node(memory.nodes[varies], rows[varies], len(self.counts))
        self.item_nodes = np.repeat(np.arange(len(self.counts)), np.diff(self.items[0]))

    def cost(self, labels: np.ndarray) -> float:
        u, v, offsets, rows, _ = self.edges.T
        on_edges = self.tables[offsets + labels[u] * rows + labels[v]].sum()
        return float(self.costs[self.first[:-1] + labels].sum() + on_edges)

    def excess(self, labels: np.ndarray) -> np.ndarray:
        """For each moment, how much more is held than there is room for."""
        (starts, ends, offsets), count = self.items[1].T, len(self.room) + 1
        held = self.sizes[offsets + labels[self.item_nodes]]
        return (np.bincount(starts, held, count) - np.bincount(ends, held, count)).cumsum()[:-1] - self.room

    @cached_property
    def elimination(self) -> tuple[np.ndarray, int, np.ndarray, np.ndarray, np.ndarray]:
        """Steps that fold away the nodes with one or two neighbours, and the length of tables with those they make.

        A step is: the node; its two links, the second to -1 if there is none; the offset and strides of the table that
        its neighbours had, or -1; and the offset of their new one. Then come the core's nodes and its graph.
        """
        counts, length, steps = self.counts.tolist(), len(self.tables), []
        around: list[dict[int, Link]] = [{} for _ in counts]
        for u, v, offset, rows, columns in self.edges.tolist():
            around[u][v], around[v][u] = (offset, rows, columns), (offset, columns, rows)
        pending, gone = deque(range(len(counts))), set()
        while pending:
            links = around[u := pending.popleft()]
            if u in gone or not 0 < len(links) <= 2 or math.prod([counts[v] for v in (u, *links)]) > _MOST_WORK:
                continue
            (v, left), (w, right) = (*links.items(), (-1, (0, 0, 0)))[:2]
            steps.append((u, v, *left, w, *right, *around[v].get(w, (-1, 0, 0)), length))
            for other in links:
                del around[other][u]
            if w >= 0:
                around[v][w], around[w][v] = (length, counts[w], 1), (length, 1, counts[w])
                length += counts[v] * counts[w]
            gone.add(u)
            pending.extend(links)
        core = [u for u in range(len(counts)) if u not in gone]
        edges = np.array([(u, v, *link) for u in core for v, link in around[u].items() if u < v], np.int64)
        graph = self._graph(edges.reshape(-1, 5))
        return np.array(steps, np.int64).reshape(-1, 13), length, np.array(core, np.int64), *graph
