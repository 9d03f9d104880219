"""Use what is forbidden: drop labels that have no partner, and merge a node into one whose label decides its own."""

from __future__ import annotations

import heapq
from collections.abc import Sequence

import numpy as np

from shardwright.core.solver.problem import Memory, Problem, Tables


def _rows(table: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    return table[chosen]


def _partners(table: np.ndarray) -> np.ndarray:
    """For each row its only allowed column; -1 if it has several, and -2 if it has none."""
    allowed = table < np.inf
    counts = allowed.sum(axis=1)
    return np.where(counts == 1, allowed.argmax(axis=1), np.where(counts, -1, -2))


def _least_and_most(partners: np.ndarray) -> np.ndarray:
    return np.array([partners.min(), partners.max()])


def _unpartnered(partners: np.ndarray) -> np.ndarray:
    return np.where(partners == -2, np.inf, 0)


def _least(table: np.ndarray) -> np.ndarray:
    return table.min(axis=1)


def _allowed(costs: np.ndarray) -> np.ndarray:
    return np.flatnonzero(costs < np.inf)


def _all(costs: np.ndarray) -> np.ndarray:
    return np.arange(len(costs))


def without_oversized(problem: Problem) -> Problem:
    """Forbid labels with which one item overflows, however small all others are. Each node keeps some."""
    nodes, memory = list(problem.nodes), problem.memory
    if memory is None or not len(memory.nodes):
        return problem
    least, most = memory.extremes
    room = memory.limit - np.bincount(np.r_[memory.starts, memory.ends], np.r_[least, -least]).cumsum()
    suspects = (most - least > room.min()) & (memory.starts < memory.ends) & (room.min() >= 0)
    for i in np.flatnonzero(suspects).tolist():
        spare = least[i] + room[memory.starts[i] : memory.ends[i]].min()
        if most[i] > spare:
            costs = np.where(memory.sizes[memory.kinds[i]] > spare, np.inf, nodes[memory.nodes[i]])
            nodes[memory.nodes[i]] = costs if costs.min() < np.inf else nodes[memory.nodes[i]]
    return problem._replace(nodes=nodes)


class Shrunk:
    """`problem` has the same best cost as the given one, and neither loops nor parallel edges."""

    def __init__(self, given: Problem) -> None:
        self.do, self.nodes = Tables(), list(given.nodes)
        self.around: list[dict[int, np.ndarray]] = [{} for _ in self.nodes]
        self.steps: list[tuple[int, int, np.ndarray]] = []  # a node, what it became, and its label for each of that
        self.merged: set[int] = set()
        self.pending: list[tuple[int, int, int]] = []  # pairs to look at, by the degree of the one that might merge
        for u, v, table in given.edges:
            self._join(u, v, table)
        for u in range(len(self.nodes)):
            self._add(u, None)
        while self.pending:
            degree, u, v = heapq.heappop(self.pending)
            if v in self.around[u] and len(self.around[v]) > 2 * degree + 2:
                self._look(u, v)
            elif v in self.around[u]:
                self._simplify(u, v)
        kept = [u for u in range(len(self.nodes)) if u not in self.merged]
        self.home = {u: i for i, u in enumerate(kept)}
        self.labels = {u: self.do(_all, self.nodes[u]) for u in kept}
        edges = [(self.home[u], self.home[v], t) for u in kept for v, t in self.around[u].items() if u < v]
        for u, into, labels in reversed(self.steps):
            self.home[u], self.labels[u] = self.home[into], self.do(_rows, labels, self.labels[into])
        self.problem = Problem([self.nodes[u] for u in kept], edges, given.memory and self._memory(given.memory))

    def _look(self, u: int, v: int) -> None:
        """Merging a node takes as long as it has neighbours, so those with few go first."""
        if self.do(_least_and_most, self.do(_partners, self.around[u][v])).item(0) != -1:
            heapq.heappush(self.pending, (len(self.around[v]), u, v))

    def _set(self, u: int, v: int, table: np.ndarray) -> None:
        self.around[u][v], self.around[v][u] = table, self.do(np.transpose, table)
        self._look(u, v)
        self._look(v, u)

    def _join(self, u: int, v: int, table: np.ndarray) -> None:
        if u == v:
            self.nodes[u] = self.do(np.add, self.nodes[u], self.do(np.diagonal, table))
        else:
            self._set(u, v, self.do(np.add, self.around[u][v], table) if v in self.around[u] else table)

    def _add(self, u: int, costs: np.ndarray | None) -> None:
        """Add to a node's costs, and drop the labels that are then forbidden."""
        self.nodes[u] = self.nodes[u] if costs is None else self.do(np.add, self.nodes[u], costs)
        if 0 < len(labels := self.do(_allowed, self.nodes[u])) < len(self.nodes[u]):
            self.nodes[u] = self.do(_rows, self.nodes[u], labels)
            self.steps.append((u, u, labels))
            for v, table in self.around[u].items():
                self._set(u, v, self.do(_rows, table, labels))

    def _simplify(self, u: int, v: int) -> None:
        do, nodes, around, table = self.do, self.nodes, self.around, self.around[u][v]
        least, most = do(_least_and_most, partners := do(_partners, table)).tolist()
        if len(nodes[v]) == 1:
            del around[u][v], around[v][u]
            self._add(u, do(_least, table))
        elif least == -2 < most:
            self._add(u, do(_unpartnered, partners))
        elif least >= 0 and len(nodes[u]) >= len(nodes[v]):
            for w, other in around[v].items():
                del around[w][v]
                if w != u:
                    self._join(u, w, do(_rows, other, partners))
            around[v] = {}
            self.merged.add(v)
            self.steps.append((v, u, partners))
            self._add(u, do(np.add, do(_least, table), do(_rows, nodes[v], partners)))

    def _memory(self, memory: Memory) -> Memory:
        pairs, inverse = np.unique(memory.nodes * len(memory.sizes) + memory.kinds, return_inverse=True)
        nodes, kinds = (part.tolist() for part in np.divmod(pairs, max(len(memory.sizes), 1)))
        sizes = [self.do(_rows, memory.sizes[kind], self.labels[u]) for u, kind in zip(nodes, kinds, strict=True)]
        homes = np.array([self.home[u] for u in nodes], int)
        return memory._replace(nodes=homes[inverse], kinds=inverse, sizes=sizes)

    def expand(self, labels: Sequence[int]) -> list[int]:
        return [self.labels[u].item(labels[self.home[u]]) for u in range(len(self.nodes))]
