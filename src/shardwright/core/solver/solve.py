"""The steps of solving, in order. Budgets count iterations and ties break by order, so the result is deterministic.

>>> same = 1.0 - np.eye(2)
>>> solve(Problem([np.array([0.0, 3.0]), np.array([0.5, 0.0])], [(0, 1, same)]))[:3]
([0, 0], 0.5, 0.5)
"""

from __future__ import annotations

from itertools import islice

import numpy as np

from shardwright.core.solver.eliminate import Reduction
from shardwright.core.solver.exact import Buckets
from shardwright.core.solver.messages import Messages
from shardwright.core.solver.problem import Problem, Solution, Tables
from shardwright.core.solver.tie import tie

_TIE_ABOVE = 150  # nodes in the core
_SWEEPS = (4, 8, 16, 32, 64, 128)  # between exact searches
_ENTRIES = 1 << 15  # in one table of an exact search
_GAP = 1e-4
_LIMITED_GAP = 3e-3
_PATIENCE = 6  # steps without a gain


def solve(problem: Problem, steps: int = 30) -> Solution:
    """Under a memory limit, the search takes at most `steps`."""
    if problem.memory and problem.nodes:
        return _within_limit(problem, steps)
    tables = Tables()
    reduction = Reduction(problem, tables)
    core = reduction.core
    if len(core.nodes) > _TIE_ABOVE:
        tied, classes = tie(core, tables)
        inner = Reduction(tied, tables)
        found, gap = _search(inner.core)
        by_class = inner.expand(found)
        start = [by_class[c] for c in classes]
        labels = _improve(core, list(start))
        gap = max(gap - core.cost(start) + core.cost(labels), 0)
    else:
        labels, gap = _search(core)
    labels = reduction.expand(labels)
    cost = problem.cost(labels)
    return Solution(labels, cost, cost - gap)


def _within_limit(problem: Problem, steps: int) -> Solution:
    from shardwright.core.solver.limited import Search  # Numba and SciPy take a second to load.

    search, ranks = Search(problem), []
    for best in islice(search, steps):
        ranks.append(best.rank)
        _, overflow, cost = ranks[max(len(ranks) - _PATIENCE, 0)]
        gained = best.cost < cost * (1 - _LIMITED_GAP) or overflow if best.fits else best.rank[1] < overflow * 0.99
        if (len(ranks) > _PATIENCE and not gained) or search.is_within(_LIMITED_GAP):
            break
    return search.solution()


def _search(problem: Problem) -> tuple[list[int], float]:
    """Pass messages, and search exactly among the labels that they favour, until the bound is met or nothing gains.

    Returns the labels, and how far their cost lies above the bound.
    """
    if not problem.nodes:
        return [], 0.0
    messages, buckets = Messages(problem), Buckets(problem)
    best, stale = Solution([], np.inf), 0
    for sweeps in _SWEEPS:
        bound = max(messages.sweep() for _ in range(sweeps))
        decoded, ranked, regrets = messages.decode(), [], []
        for u, belief in enumerate(messages.beliefs):
            regret = belief - belief.min()
            regret[[decoded[u], *best.labels[u : u + 1]]] = -1
            regret[best.labels[u : u + 1]] = -2
            order = np.argsort(regret, kind="stable")
            ranked.append(order.tolist())
            regrets.append(regret[order].tolist())
        labels = buckets.best(buckets.trimmed(ranked, regrets, _ENTRIES))
        cost = problem.cost(labels)
        stale = stale + 1 if cost >= best.cost * (1 - _GAP) else 0
        best = min(best, Solution(labels, cost), key=lambda solution: solution.cost)
        if best.cost - bound <= _GAP * abs(best.cost) or stale == 2:
            break
    return best.labels, max(best.cost - bound, 0)


def _improve(problem: Problem, labels: list[int]) -> list[int]:
    """Change one node's label at a time, for as long as that gains."""
    around: list[list[tuple[int, np.ndarray]]] = [[] for _ in labels]
    for u, v, table in problem.edges:
        around[u].append((v, table.T))
        around[v].append((u, table))
    pending = dict.fromkeys(range(len(labels)))
    while pending:
        u, _ = pending.popitem()
        costs = sum((table[labels[v]] for v, table in around[u]), problem.nodes[u])
        if costs.min() < costs[labels[u]] * (1 - 1e-9):
            labels[u] = int(costs.argmin())
            pending.update(dict.fromkeys(v for v, _ in around[u]))
    return labels
