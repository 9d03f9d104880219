"""Exact reduction: a node with one label, or with at most two neighbours, can be folded into them."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import numpy as np

from shardwright.core.solver.problem import Problem, Tables


def _leaf(costs: np.ndarray, table: np.ndarray) -> np.ndarray:
    return (costs[:, None] + table).min(axis=0)


def _link(costs: np.ndarray, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return ((costs[:, None] + left)[:, :, None] + right[:, None, :]).min(axis=0)


def _first_row(table: np.ndarray) -> np.ndarray:
    return table[0]


class Reduction:
    """`core` is what is left of a problem, and `expand` labels the whole from a labelling of the core."""

    def __init__(self, problem: Problem, tables: Tables) -> None:
        self.tables, self.nodes = tables, list(problem.nodes)
        self.around: list[dict[int, np.ndarray]] = [{} for _ in self.nodes]
        self.folded: list[tuple[int, np.ndarray, dict[int, np.ndarray]]] = []
        for u, v, table in problem.edges:
            self._join(u, v, table)
        nodes, around, alive = self.nodes, self.around, [True] * len(self.nodes)
        pending = deque(sorted(range(len(nodes)), key=lambda u: len(nodes[u]) > 1))
        while pending:
            u = pending.popleft()
            costs, edges = nodes[u], around[u]
            if not alive[u] or (len(edges) > 2 and len(costs) > 1):
                continue
            alive[u] = False
            for v in edges:
                del around[v][u]
            pending.extend(edges)
            if len(costs) == 1:
                for v, table in edges.items():
                    nodes[v] = tables(np.add, nodes[v], tables(_first_row, table))
                continue
            self.folded.append((u, costs, edges))
            if len(edges) == 1:
                ((v, table),) = edges.items()
                nodes[v] = tables(np.add, nodes[v], tables(_leaf, costs, table))
            elif edges:
                (v, left), (w, right) = edges.items()
                self._join(v, w, tables(_link, costs, left, right))
        self.kept = [u for u in range(len(nodes)) if alive[u]]
        number = {u: i for i, u in enumerate(self.kept)}
        links = [(number[u], number[v], table) for u in self.kept for v, table in around[u].items() if u < v]
        self.core = Problem([nodes[u] for u in self.kept], links)

    def _join(self, u: int, v: int, table: np.ndarray) -> None:
        if u == v:
            self.nodes[u] = self.tables(np.add, self.nodes[u], self.tables(np.diagonal, table))
            return
        if v in self.around[u]:
            table = self.tables(np.add, self.around[u][v], table)
        self.around[u][v], self.around[v][u] = table, self.tables(np.transpose, table)

    def expand(self, core: Sequence[int]) -> list[int]:
        labels, best = [0] * len(self.nodes), dict[tuple[int, ...], int]()
        for u, label in zip(self.kept, core, strict=True):
            labels[u] = label
        for u, costs, edges in reversed(self.folded):
            key = (id(costs), *map(id, edges.values()), *[labels[v] for v in edges])
            if key not in best:
                best[key] = int(sum((table[:, labels[v]] for v, table in edges.items()), costs).argmin())
            labels[u] = best[key]
        return labels
