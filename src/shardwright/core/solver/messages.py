"""Sequential tree-reweighted message passing (Kolmogorov's TRW-S).

A *message* shifts cost from an edge to one of its nodes, without changing any labelling's total. A node's *belief* is
its own costs plus the messages to it. Passing messages raises a lower bound, and makes the beliefs say which labels are
promising.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.solver.problem import Problem


class _Arc(NamedTuple):
    """An edge, as one of its nodes sees it."""

    other: int
    table: np.ndarray  # with a row for each label of this node
    incoming: np.ndarray  # the message to this node
    outgoing: np.ndarray  # the message to the other, which is the very array that it has as `incoming`


class MessagePassing:
    """For a problem without loops or parallel edges, whose edges all lead to a later node."""

    def __init__(self, problem: Problem) -> None:
        self.beliefs = [np.array(costs, float) for costs in problem.nodes]
        self._to_later: list[list[_Arc]] = [[] for _ in problem.nodes]
        self._to_earlier: list[list[_Arc]] = [[] for _ in problem.nodes]
        for u, v, table in problem.edges:
            to_u = np.zeros(table.shape[0])
            to_v = np.zeros(table.shape[1])
            self._to_later[u].append(_Arc(v, table, incoming=to_u, outgoing=to_v))
            self._to_earlier[v].append(_Arc(u, np.ascontiguousarray(table.T), incoming=to_v, outgoing=to_u))
        # TRW-S covers the edges with chains of rising nodes, and shares a node's belief among the chains through it.
        both_ways = zip(self._to_later, self._to_earlier, strict=True)
        self._chains = [max(len(later), len(earlier), 1) for later, earlier in both_ways]

    def sweep(self) -> float:
        """Pass messages once forward and once back, and return the lower bound."""
        nodes = range(len(self.beliefs))
        self._send(nodes, self._to_later)
        self._send(reversed(nodes), self._to_earlier)
        return self._bound()

    def decode(self) -> list[int]:
        """Label the nodes in order, each by the labels before it and the messages from after it."""
        labels: list[int] = []
        for belief, arcs in zip(self.beliefs, self._to_earlier, strict=True):
            costs = sum((arc.table[:, labels[arc.other]] - arc.incoming for arc in arcs), belief)
            labels.append(int(costs.argmin()))
        return labels

    def _send(self, nodes: Iterable[int], arcs: Sequence[list[_Arc]]) -> None:
        beliefs = self.beliefs
        column_minima = np.minimum.reduce  # On small tables, `min` spends much of its time on the way to this.
        for node in nodes:
            share = beliefs[node] / self._chains[node]
            for other, table, incoming, outgoing in arcs[node]:
                message = column_minima(table + (share - incoming)[:, None])
                beliefs[other] += message - outgoing
                outgoing[:] = message

    def _bound(self) -> float:
        """After a pass back, each chain's least cost has arrived in the belief of its first node."""
        least_costs = []
        for belief, arcs, chains in zip(self.beliefs, self._to_earlier, self._chains, strict=True):
            share_starting_here = 1 - len(arcs) / chains
            if share_starting_here:
                least_costs.append(share_starting_here * belief.min())
        return float(sum(least_costs))
