"""The steps of solving, in order, and when each stops.

>>> unless_equal = 1.0 - np.eye(2)
>>> solve(Problem([np.array([0.0, 3.0]), np.array([0.5, 0.0])], [(0, 1, unless_equal)]))
Solution(labels=[0, 0], cost=0.5, bound=0.5, fits=True, tempting=())
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.solver.cache import ArrayCache
from shardwright.core.solver.eliminate import Elimination
from shardwright.core.solver.exact import ExactSearch, Ranking
from shardwright.core.solver.messages import MessagePassing
from shardwright.core.solver.problem import Problem, Solution
from shardwright.core.solver.tie import tie_alike_nodes

_TIE_ABOVE = 150  # nodes in the core. Tying may lose the best labelling, so it is kept for where it saves time.
_SWEEPS = (12, 12, 24, 48, 96)  # of messages before each exact search: few at first, which settles easy problems
_MOST_ENTRIES = 1 << 15  # in one table of an exact search, whose time grows with them
_GAP = 1e-4  # A gain of less than this share of the cost is not worth searching for.
_PATIENCE = 2  # exact searches in a row without such a gain
_ROUNDING = 1e-9  # A gain of less than this share may be an error of rounding, and could be chased in a circle.


class _Found(NamedTuple):
    labels: list[int]
    gap: float  # how far their cost lies above the lower bound


def solve(problem: Problem, steps: int = 30) -> Solution:
    """Find a cheap labelling. Under a memory limit, the search takes at most `steps`."""
    if problem.memory and problem.nodes:
        # Numba and SciPy take a second to load.
        from shardwright.core.solver.limited import solve_within_limit

        return solve_within_limit(problem, steps)
    cache = ArrayCache()
    elimination = Elimination(problem, cache)
    core = elimination.core
    found = _search_tied(core, cache) if len(core.nodes) > _TIE_ABOVE else _search(core)
    labels = elimination.expand(found.labels)
    cost = problem.cost(labels)
    return Solution(labels, cost, bound=cost - found.gap)


def _search_tied(problem: Problem, cache: ArrayCache) -> _Found:
    """Give nodes that look alike one label, and then let each of them depart from it where that gains."""
    tied, classes = tie_alike_nodes(problem, cache)
    elimination = Elimination(tied, cache)
    found = _search(elimination.core)
    class_labels = elimination.expand(found.labels)
    tied_labels = [class_labels[number] for number in classes]
    labels = _improve_node_by_node(problem, tied_labels)
    gap = found.gap - problem.cost(tied_labels) + problem.cost(labels)
    return _Found(labels, max(gap, 0))


def _search(problem: Problem) -> _Found:
    """Pass messages, and search exactly among the labels that they favour, until the bound is met or nothing gains."""
    if not problem.nodes:
        return _Found([], 0.0)
    messages = MessagePassing(problem)
    exact = ExactSearch(problem)
    best = Solution([], np.inf)
    bound = -np.inf
    fruitless = 0
    for sweeps in _SWEEPS:
        bound = max(bound, *(messages.sweep() for _ in range(sweeps)))
        known = sorted(filter(None, [best.labels, messages.decode()]), key=problem.cost)
        shortlists = exact.shortlist(_rank_labels(messages.beliefs, known), _MOST_ENTRIES)
        labels = exact.best_among(shortlists)
        cost = problem.cost(labels)
        fruitless = fruitless + 1 if cost >= best.cost * (1 - _GAP) else 0
        if cost < best.cost:
            best = Solution(labels, cost)
        if best.cost - bound <= _GAP * abs(best.cost) or fruitless == _PATIENCE:
            break
    return _Found(best.labels, max(best.cost - bound, 0))


def _rank_labels(beliefs: Sequence[np.ndarray], known: Sequence[list[int]]) -> list[Ranking]:
    """Order each node's labels by how promising they are.

    Those of the `known` labellings go first. Only the first of these is sure to stay whole in the shortlists, so it
    must be the cheapest.
    """
    rankings = []
    for node, belief in enumerate(beliefs):
        regrets = belief - belief.min()
        for preference, labels in enumerate(reversed(known), 1):
            regrets[labels[node]] = -preference
        order = np.argsort(regrets, kind="stable")
        rankings.append(Ranking(order.tolist(), regrets[order].tolist()))
    return rankings


def _improve_node_by_node(problem: Problem, start: list[int]) -> list[int]:
    """Change one node's label at a time, for as long as that gains."""
    labels = list(start)
    # For each node its neighbours, each with a table that has a row for each label of the neighbour.
    neighbours: list[list[tuple[int, np.ndarray]]] = [[] for _ in labels]
    for u, v, table in problem.edges:
        neighbours[u].append((v, table.T))
        neighbours[v].append((u, table))
    pending = dict.fromkeys(range(len(labels)))  # a set that keeps its order
    while pending:
        u, _ = pending.popitem()
        costs = sum((table[labels[v]] for v, table in neighbours[u]), problem.nodes[u])
        if costs.min() < costs[labels[u]] * (1 - _ROUNDING):
            labels[u] = int(costs.argmin())
            pending.update(dict.fromkeys(v for v, _ in neighbours[u]))
    return labels
