"""Tie nodes that look alike, as those of repeated layers do, so that they are labelled once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from shardwright.core.solver.problem import Problem, Tables


def numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    for shift, factor in ((31, 0x9E3779B97F4A7C15), (29, 0xD6E8FEB86659FD93)):
        numbers = (numbers ^ numbers >> np.uint64(shift)) * np.uint64(factor) + np.uint64(shift)
    return numbers


def alike(colours: Sequence[int], arcs: Sequence[tuple[int, int, int]], rounds: int) -> list[int]:
    """Classes of the nodes that `rounds` of colour refinement cannot tell apart, numbered in order of appearance.

    An arc is a node, a neighbour, and the colour of the edge as the node sees it.
    """
    nodes, others, seen = np.array(arcs, np.int64).reshape(-1, 3).T
    marks, edges = _scrambled(np.array(colours, np.uint64)), _scrambled(_scrambled(seen.astype(np.uint64)))
    for _ in range(rounds):
        heard, marks = _scrambled(marks[others] ^ edges), _scrambled(marks)
        np.add.at(marks, nodes, heard)
    return numbered(zip(colours, marks.tolist(), strict=True))


def tie(problem: Problem, tables: Tables, rounds: int = 2) -> tuple[Problem, list[int]]:
    """The problem over classes of nodes that are `alike`; and each node's class."""
    ends = [end for u, v, t in problem.edges for end in ((u, v, t), (v, u, tables(np.transpose, t)))]
    arcs = [(u, v, colour) for (u, v, _), colour in zip(ends, numbered(id(t) for _, _, t in ends), strict=True)]
    classes = alike(numbered(map(id, problem.nodes)), arcs, rounds)
    sizes, costs = Counter(classes), dict(zip(classes, problem.nodes, strict=True))
    by_id = {id(table): table for _, _, table in problem.edges}
    edges = Counter((classes[u], classes[v], id(table)) for u, v, table in problem.edges)
    tied = Problem(
        [costs[c] * sizes[c] for c in range(len(sizes))], [(u, v, by_id[t] * n) for (u, v, t), n in edges.items()]
    )
    return tied, classes
