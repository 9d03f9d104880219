"""Sequential tree-reweighted message passing (Kolmogorov's TRW-S).

Messages shift cost between edges and nodes without changing any labelling's total. That raises a lower bound, and makes
each node's own costs say which of its labels are promising.
"""

from __future__ import annotations

import numpy as np

from shardwright.core.solver.problem import Problem


class Messages:
    """For a problem without loops or parallel edges, whose edges all lead to a later node."""

    def __init__(self, problem: Problem) -> None:
        self.beliefs = [np.array(costs, float) for costs in problem.nodes]
        # For each direction and node: the other node, the table with this node's rows, the messages in and out.
        self.edges: list[list[list[tuple[int, np.ndarray, np.ndarray, np.ndarray]]]] = [
            [[] for _ in problem.nodes] for _ in range(2)
        ]
        for u, v, table in problem.edges:
            to_u, to_v = np.zeros(table.shape[0]), np.zeros(table.shape[1])
            self.edges[0][u].append((v, table, to_u, to_v))
            self.edges[1][v].append((u, np.ascontiguousarray(table.T), to_v, to_u))
        self.chains = [max(len(later), len(earlier), 1) for later, earlier in zip(*self.edges, strict=True)]

    def sweep(self) -> float:
        """Once forward and once back. Returns the lower bound."""
        beliefs, least, order = self.beliefs, np.minimum.reduce, range(len(self.beliefs))
        for edges, nodes in zip(self.edges, (order, reversed(order)), strict=True):
            for u in nodes:
                share = beliefs[u] / self.chains[u]
                for v, table, inward, outward in edges[u]:
                    message = least(table + (share - inward)[:, None])
                    beliefs[v] += message - outward
                    outward[:] = message
        kept = (1 - len(sent) / chains for sent, chains in zip(self.edges[1], self.chains, strict=True))
        return float(sum(share * belief.min() for share, belief in zip(kept, beliefs, strict=True) if share))

    def decode(self) -> list[int]:
        """Label the nodes in order, each by the labels before it and the messages from after it."""
        labels: list[int] = []
        for belief, earlier in zip(self.beliefs, self.edges[1], strict=True):
            labels.append(int(sum((table[:, labels[v]] - inward for v, table, inward, _ in earlier), belief).argmin()))
        return labels
