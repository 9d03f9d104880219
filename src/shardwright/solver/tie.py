"""Tie nodes that look alike, as those of repeated layers do, so that they are labelled once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np

from shardwright.solver.problem import Problem, Tables


def _numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def tie(problem: Problem, tables: Tables, rounds: int = 2) -> tuple[Problem, list[int]]:
    """The problem over classes of nodes that `rounds` of colour refinement cannot tell apart; and each node's class."""
    around: list[list[tuple[int, int]]] = [[] for _ in problem.nodes]
    for u, v, table in problem.edges:
        around[u].append((id(table), v))
        around[v].append((id(tables(np.transpose, table)), u))
    classes = _numbered(map(id, problem.nodes))
    for _ in range(rounds):
        classes = _numbered(
            (own, *sorted([(t, classes[v]) for t, v in edges])) for own, edges in zip(classes, around, strict=True)
        )
    sizes, costs = Counter(classes), dict(zip(classes, problem.nodes, strict=True))
    by_id = {id(table): table for _, _, table in problem.edges}
    edges = Counter((classes[u], classes[v], id(table)) for u, v, table in problem.edges)
    tied = Problem(
        [costs[c] * sizes[c] for c in range(len(sizes))], [(u, v, by_id[t] * n) for (u, v, t), n in edges.items()]
    )
    return tied, classes
