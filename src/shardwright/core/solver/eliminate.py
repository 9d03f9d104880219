"""Remove the nodes that need no search: those with one label, or with at most two neighbours.

The best label of such a node follows from its neighbours' labels, so its cost can be moved onto them. What is left is
the *core*. The best labelling of the core extends to the best labelling of the whole.

>>> chain = Problem([np.array([0.0, 1.0])] * 3, [(0, 1, 5 * np.eye(2)), (1, 2, 5 * np.eye(2))])
>>> elimination = Elimination(chain, ArrayCache())
>>> elimination.core.nodes, elimination.expand([])
([], [0, 1, 0])
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.solver.cache import ArrayCache
from shardwright.core.solver.problem import Problem

# A node's neighbours, each with the table of their edge, which has a row for each label of the node.
Neighbours = dict[int, np.ndarray]


class _Removed(NamedTuple):
    """A node, as it was when it was removed."""

    node: int
    costs: np.ndarray
    neighbours: Neighbours


class Elimination:
    """`core` has neither loops nor parallel edges, and each of its edges leads to a later node."""

    def __init__(self, problem: Problem, cache: ArrayCache) -> None:
        self._cache = cache
        self._costs = list(problem.nodes)
        self._neighbours: list[Neighbours] = [{} for _ in problem.nodes]
        self._removed: list[_Removed] = []  # in order, and without the nodes that have only one label
        for u, v, table in problem.edges:
            self._add_edge(u, v, table)
        self._kept = self._remove_all()
        self.core = subproblem(self._kept, self._costs, self._neighbours)

    def expand(self, core_labels: Sequence[int]) -> list[int]:
        """Label the whole problem, given a labelling of the core."""
        labels = [0] * len(self._costs)
        for node, label in zip(self._kept, core_labels, strict=True):
            labels[node] = label
        best: dict[tuple[int, ...], int] = {}  # Repeated layers ask the same question.
        for node, costs, neighbours in reversed(self._removed):
            question = (id(costs), *map(id, neighbours.values()), *[labels[v] for v in neighbours])
            if question not in best:
                totals = sum((table[:, labels[v]] for v, table in neighbours.items()), costs)
                best[question] = int(totals.argmin())
            labels[node] = best[question]
        return labels

    def _remove_all(self) -> list[int]:
        """Remove nodes until none can be, and return the others."""
        nodes = range(len(self._costs))
        is_kept = [True] * len(nodes)
        # Nodes with one label go first, since removing them makes no new edge.
        pending = deque(sorted(nodes, key=lambda node: len(self._costs[node]) > 1))
        while pending:
            node = pending.popleft()
            if is_kept[node] and (len(self._neighbours[node]) <= 2 or len(self._costs[node]) <= 1):
                is_kept[node] = False
                pending.extend(self._neighbours[node])
                self._remove(node)
        return [node for node in nodes if is_kept[node]]

    def _remove(self, node: int) -> None:
        apply = self._cache.apply
        costs = self._costs[node]
        neighbours = self._neighbours[node]
        for v in neighbours:
            del self._neighbours[v][node]
        if len(costs) == 1:
            for v, table in neighbours.items():
                self._add_costs(v, apply(_first_row, table))
            return
        self._removed.append(_Removed(node, costs, neighbours))
        if len(neighbours) == 1:
            [(v, table)] = neighbours.items()
            self._add_costs(v, apply(_least_beside, costs, table))
        elif len(neighbours) == 2:
            (v, left), (w, right) = neighbours.items()
            self._add_edge(v, w, apply(_least_between, costs, left, right))

    def _add_costs(self, node: int, costs: np.ndarray) -> None:
        self._costs[node] = self._cache.apply(np.add, self._costs[node], costs)

    def _add_edge(self, u: int, v: int, table: np.ndarray) -> None:
        apply = self._cache.apply
        if u == v:
            self._add_costs(u, apply(np.diagonal, table))
            return
        if v in self._neighbours[u]:
            table = apply(np.add, self._neighbours[u][v], table)
        self._neighbours[u][v] = table
        self._neighbours[v][u] = apply(np.transpose, table)


def subproblem(kept: Sequence[int], costs: Sequence[np.ndarray], neighbours: Sequence[Neighbours]) -> Problem:
    """The problem on the nodes `kept`, numbered anew in that order. They must have no other neighbours."""
    number = {node: i for i, node in enumerate(kept)}
    edges = [(number[u], number[v], table) for u in kept for v, table in neighbours[u].items() if u < v]
    return Problem([costs[node] for node in kept], edges)


def _first_row(table: np.ndarray) -> np.ndarray:
    return table[0]


def _least_beside(costs: np.ndarray, table: np.ndarray) -> np.ndarray:
    """For each label of a node's only neighbour, the least that the node and their edge can cost."""
    return (costs[:, None] + table).min(axis=0)


def _least_between(costs: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each pair of labels of a node's two neighbours, the least that the node and its edges can cost."""
    with_left = costs[:, None] + left
    return (with_left[:, :, None] + right[:, None, :]).min(axis=0)
