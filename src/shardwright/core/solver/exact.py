"""The best labelling among a few labels for each node, by bucket elimination.

Nodes are eliminated in turn. A node's *bucket* holds the terms of the cost in which it is the first to go. Their sum is
a table over the node and its later neighbours, which are its *scope*. The least over the node's own labels is a new
term, for the bucket of the next node in that scope. A table's size is the product of its nodes' numbers of labels, so
each node takes part with only a shortlist.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.solver.problem import Problem


class Ranking(NamedTuple):
    """A node's labels, the most promising first."""

    labels: list[int]
    regrets: list[float]  # for each of them, how much dearer it looks than the cheapest


class _Term(NamedTuple):
    """A part of the cost. `table` has an entry for each choice from the shortlists of `nodes`, which are in turn."""

    nodes: list[int]
    table: np.ndarray


class ExactSearch:
    """Fixes the order of elimination once, for any number of searches. The problem must have no loops."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        later_neighbours = _eliminate_by_least_degree(problem)
        self._turns = {node: turn for turn, node in enumerate(later_neighbours)}
        scopes = [[node, *others] for node, others in later_neighbours.items()]
        self._scopes = sorted(scopes, key=len, reverse=True)

    def shortlist(self, rankings: Sequence[Ranking], most_entries: int) -> list[list[int]]:
        """The first few labels of each node. The most regretted are dropped until no table passes `most_entries`."""
        counts = [len(ranking.labels) for ranking in rankings]

        def last_label_of(node: int) -> tuple[float, int]:
            """An entry of a heap that gives the greatest regret first."""
            return -rankings[node].regrets[counts[node] - 1], node

        for scope in self._scopes:
            entries = math.prod(counts[node] for node in scope)
            if entries <= most_entries:
                continue
            heap = sorted(last_label_of(node) for node in scope if counts[node] > 1)
            while entries > most_entries:
                _, node = heapq.heappop(heap)
                entries = entries // counts[node] * (counts[node] - 1)
                counts[node] -= 1
                if counts[node] > 1:
                    heapq.heappush(heap, last_label_of(node))
        return [ranking.labels[:count] for ranking, count in zip(rankings, counts, strict=True)]

    def best_among(self, shortlists: Sequence[list[int]]) -> list[int]:
        """The cheapest labelling that takes each node's label from its shortlist."""
        buckets = self._fill_buckets(shortlists)
        totals = []
        for node in self._turns:
            if len(shortlists[node]) == 1:
                continue
            total = self._add_up(buckets.pop(node), shortlists)
            totals.append(total)
            later = total.nodes[1:]
            if later:
                buckets[later[0]].append(_Term(later, total.table.min(axis=0)))
        places = [0] * len(shortlists)  # of each node's label in its shortlist
        for (node, *later), table in reversed(totals):
            column = table[:, *[places[other] for other in later]]
            places[node] = int(column.argmin())
        return [shortlist[place] for shortlist, place in zip(shortlists, places, strict=True)]

    def _fill_buckets(self, shortlists: Sequence[list[int]]) -> dict[int, list[_Term]]:
        """The costs of nodes and edges, cut down to the shortlists. An edge's term leaves out a node without choice."""
        has_choice = [len(shortlist) > 1 for shortlist in shortlists]
        buckets = {node: [_Term([node], costs[shortlists[node]])] for node, costs in enumerate(self._problem.nodes)}
        for u, v, whole in self._problem.edges:
            table = whole.take(shortlists[u], 0).take(shortlists[v], 1)
            if self._turns[u] > self._turns[v]:
                u, v = v, u
                table = table.T
            nodes = [node for node in (u, v) if has_choice[node]]
            if nodes:
                buckets[nodes[0]].append(_Term(nodes, table))
        return buckets

    def _add_up(self, terms: Sequence[_Term], shortlists: Sequence[list[int]]) -> _Term:
        """The sum of `terms`, with a dimension for each of their nodes."""
        scope = sorted({node for term in terms for node in term.nodes}, key=self._turns.__getitem__)
        tables = []
        for term in terms:
            shape = [len(shortlists[node]) if node in term.nodes else 1 for node in scope]
            tables.append(term.table.reshape(shape))
        tables.sort(key=np.size)  # The sum then stays small for as long as it can.
        return _Term(scope, sum(tables, np.zeros(())))


def _eliminate_by_least_degree(problem: Problem) -> dict[int, set[int]]:
    """The nodes in an order of elimination, each with the neighbours that it has when its turn comes.

    Eliminating a node joins all its neighbours to one another, so the node with the fewest goes next.
    """
    neighbours: list[set[int]] = [set() for _ in problem.nodes]
    for u, v, _ in problem.edges:
        neighbours[u].add(v)
        neighbours[v].add(u)
    heap = sorted((len(others), node) for node, others in enumerate(neighbours))
    eliminated: dict[int, set[int]] = {}
    while heap:
        degree, node = heapq.heappop(heap)
        if node in eliminated or degree != len(neighbours[node]):
            continue  # The entry is out of date.
        eliminated[node] = neighbours[node]
        for other in neighbours[node]:
            neighbours[other] |= neighbours[node]
            neighbours[other] -= {node, other}
            heapq.heappush(heap, (len(neighbours[other]), other))
    return eliminated
