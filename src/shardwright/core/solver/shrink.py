"""Use what is forbidden to make a problem smaller, without changing its best cost.

A label's *partners* on an edge are the labels of the other node that it may be paired with. A label that has none is
dropped. If each label of a node has exactly one, that node decides the other's label, and the two are merged.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.solver.cache import ArrayCache
from shardwright.core.solver.eliminate import Neighbours, subproblem
from shardwright.core.solver.problem import Memory, Problem

# What stands for the partner of a label that does not have exactly one.
_SEVERAL = -1
_NONE = -2


def forbid_oversized_labels(problem: Problem) -> Problem:
    """Forbid the labels with which one item overflows, however small all others are. Each node keeps some."""
    memory = problem.memory
    if memory is None or not len(memory.nodes):
        return problem
    least, most = memory.size_range()
    room = memory.limit - memory.held_over_time(least)
    if room.min() < 0:
        return problem  # Nothing fits, and any label may be needed for the least peak.
    nodes = list(problem.nodes)
    may_overflow = (most - least > room.min()) & (memory.starts < memory.ends)
    for item in np.flatnonzero(may_overflow).tolist():
        largest_that_fits = least[item] + room[memory.starts[item] : memory.ends[item]].min()
        if most[item] > largest_that_fits:
            node = memory.nodes[item]
            costs = np.where(memory.sizes[memory.kinds[item]] > largest_that_fits, np.inf, nodes[node])
            if costs.min() < np.inf:
                nodes[node] = costs
    return problem._replace(nodes=nodes)


class _Substitution(NamedTuple):
    """Where `into` takes label i, `node` takes `labels[i]`. They are the same node if labels were only dropped."""

    node: int
    into: int
    labels: np.ndarray


class ShrunkProblem:
    """`problem` has the same best cost as the given one, and neither loops nor parallel edges."""

    def __init__(self, given: Problem) -> None:
        shrinker = _Shrinker(given)
        shrinker.run()
        apply = shrinker.cache.apply
        kept = [node for node in range(len(given.nodes)) if node not in shrinker.merged]
        # For each given node: the node of `problem` that decides it, and its own label for each label of that one.
        self._deciders = {node: i for i, node in enumerate(kept)}
        self._labels = {node: apply(_all_labels, shrinker.costs[node]) for node in kept}
        for node, into, labels in reversed(shrinker.substitutions):
            self._deciders[node] = self._deciders[into]
            self._labels[node] = apply(_take_rows, labels, self._labels[into])
        self.problem = subproblem(kept, shrinker.costs, shrinker.neighbours)
        if given.memory:
            self.problem = self.problem._replace(memory=self._shrink_memory(given.memory, shrinker.cache))

    def expand(self, labels: Sequence[int]) -> list[int]:
        """Label the given problem, from a labelling of the shrunk one."""
        return [self._labels[node].item(labels[self._deciders[node]]) for node in range(len(self._labels))]

    def _shrink_memory(self, memory: Memory, cache: ArrayCache) -> Memory:
        """The same items, each sized by the label of its node's decider. Each pair of node and kind is a new kind."""
        kind_count = len(memory.sizes)
        pairs, new_kinds = np.unique(memory.nodes * kind_count + memory.kinds, return_inverse=True)
        deciders = []
        sizes = []
        for pair in pairs.tolist():
            node, kind = divmod(pair, kind_count)
            deciders.append(self._deciders[node])
            sizes.append(cache.apply(_take_rows, memory.sizes[kind], self._labels[node]))
        return memory._replace(nodes=np.array(deciders, int)[new_kinds], kinds=new_kinds, sizes=sizes)


class _Shrinker:
    """A problem while it shrinks. Nodes keep their numbers; those that were merged have no neighbours."""

    def __init__(self, given: Problem) -> None:
        self.cache = ArrayCache()
        self._apply = self.cache.apply
        self.costs = list(given.nodes)
        self.neighbours: list[Neighbours] = [{} for _ in given.nodes]
        self.substitutions: list[_Substitution] = []
        self.merged: set[int] = set()
        # A heap of the edges to simplify, as (the degree of v, u, v), where v might be merged into u. Merging a node
        # takes as long as it has neighbours, so those with few go first.
        self._pending: list[tuple[int, int, int]] = []
        for u, v, table in given.edges:
            self._add_edge(u, v, table)

    def run(self) -> None:
        for node in range(len(self.costs)):
            self._drop_forbidden_labels(node)
        while self._pending:
            degree, u, v = heapq.heappop(self._pending)
            if v not in self.neighbours[u]:
                continue
            if len(self.neighbours[v]) > 2 * degree + 2:
                self._enqueue(u, v)  # It has gained so many neighbours that others should go first.
            else:
                self._simplify(u, v)

    def _enqueue(self, u: int, v: int) -> None:
        """Note the edge if a label of u has no partner on it, or each has exactly one."""
        partners = self._apply(_partners, self.neighbours[u][v])
        lowest, _ = self._apply(_min_and_max, partners).tolist()
        if lowest != _SEVERAL:
            heapq.heappush(self._pending, (len(self.neighbours[v]), u, v))

    def _simplify(self, u: int, v: int) -> None:
        table = self.neighbours[u][v]
        partners = self._apply(_partners, table)
        lowest, highest = self._apply(_min_and_max, partners).tolist()
        if len(self.costs[v]) == 1:
            del self.neighbours[u][v]
            del self.neighbours[v][u]
            self._add_costs(u, self._apply(_row_minima, table))
        elif lowest == _NONE and highest != _NONE:
            self._add_costs(u, self._apply(_forbid_unpartnered, partners))
        elif lowest >= 0 and len(self.costs[u]) >= len(self.costs[v]):
            self._merge(v, u, partners)

    def _merge(self, node: int, into: int, partners: np.ndarray) -> None:
        """Move the costs and edges of `node` to `into`, whose label i allows it only the label `partners[i]`."""
        edge_costs = self._apply(_row_minima, self.neighbours[into][node])
        for other, table in self.neighbours[node].items():
            del self.neighbours[other][node]
            if other != into:
                self._add_edge(into, other, self._apply(_take_rows, table, partners))
        self.neighbours[node] = {}
        self.merged.add(node)
        self.substitutions.append(_Substitution(node, into, partners))
        node_costs = self._apply(_take_rows, self.costs[node], partners)
        self._add_costs(into, self._apply(np.add, edge_costs, node_costs))

    def _add_costs(self, node: int, costs: np.ndarray) -> None:
        self.costs[node] = self._apply(np.add, self.costs[node], costs)
        self._drop_forbidden_labels(node)

    def _drop_forbidden_labels(self, node: int) -> None:
        """If all are forbidden they all stay, since every node needs a label."""
        allowed = self._apply(_allowed_labels, self.costs[node])
        if 0 < len(allowed) < len(self.costs[node]):
            self.costs[node] = self._apply(_take_rows, self.costs[node], allowed)
            self.substitutions.append(_Substitution(node, node, allowed))
            for other, table in self.neighbours[node].items():
                self._set_edge(node, other, self._apply(_take_rows, table, allowed))

    def _add_edge(self, u: int, v: int, table: np.ndarray) -> None:
        if u == v:
            self.costs[u] = self._apply(np.add, self.costs[u], self._apply(np.diagonal, table))
        elif v in self.neighbours[u]:
            self._set_edge(u, v, self._apply(np.add, self.neighbours[u][v], table))
        else:
            self._set_edge(u, v, table)

    def _set_edge(self, u: int, v: int, table: np.ndarray) -> None:
        self.neighbours[u][v] = table
        self.neighbours[v][u] = self._apply(np.transpose, table)
        self._enqueue(u, v)
        self._enqueue(v, u)


# The cache knows a computation by its function, so each of these needs one of its own.


def _partners(table: np.ndarray) -> np.ndarray:
    """For each row its only allowed column, or else `_SEVERAL` or `_NONE`."""
    allowed = table < np.inf
    counts = allowed.sum(axis=1)
    return np.where(counts == 1, allowed.argmax(axis=1), np.where(counts, _SEVERAL, _NONE))


def _forbid_unpartnered(partners: np.ndarray) -> np.ndarray:
    return np.where(partners == _NONE, np.inf, 0)


def _min_and_max(array: np.ndarray) -> np.ndarray:
    return np.array([array.min(), array.max()])


def _take_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return array[rows]


def _row_minima(table: np.ndarray) -> np.ndarray:
    return table.min(axis=1)


def _allowed_labels(costs: np.ndarray) -> np.ndarray:
    return np.flatnonzero(costs < np.inf)


def _all_labels(costs: np.ndarray) -> np.ndarray:
    return np.arange(len(costs))
