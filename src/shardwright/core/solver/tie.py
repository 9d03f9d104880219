"""Tie nodes that look alike, as those of repeated layers do, so that they are labelled once.

In a path of five nodes, one round tells the ends from the rest, and a second sets the middle apart.

>>> path = [(u, v, 0) for u in range(5) for v in range(5) if abs(u - v) == 1]
>>> refine_colours([0] * 5, path, rounds=1), refine_colours([0] * 5, path, rounds=2)
([0, 1, 1, 1, 0], [0, 1, 2, 1, 0])
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from shardwright.core.solver.cache import ArrayCache
from shardwright.core.solver.problem import Problem

_RADIUS = 2  # Nodes are tied if all is the same within so many edges. A greater radius ties fewer.


def number_distinct(keys: Iterable[Hashable]) -> list[int]:
    """A number for each key, the same for equal ones, counting up in order of appearance.

    >>> number_distinct("abac")
    [0, 1, 0, 2]
    """
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def refine_colours(colours: Sequence[int], arcs: Sequence[tuple[int, int, int]], rounds: int) -> list[int]:
    """Each node's class. Nodes share one if `rounds` of colour refinement cannot tell them apart.

    An arc is a node, a neighbour, and the colour of the edge as the node sees it. Classes are numbered in order of
    appearance.
    """
    nodes, neighbours, arc_colours = np.array(arcs, np.int64).reshape(-1, 3).T
    node_hashes = _hash(np.array(colours, np.uint64))
    arc_hashes = _hash(_hash(arc_colours.astype(np.uint64)))  # twice, so that it cannot cancel an equal node's hash
    for _ in range(rounds):
        from_neighbours = _hash(node_hashes[neighbours] ^ arc_hashes)
        node_hashes = _hash(node_hashes)
        np.add.at(node_hashes, nodes, from_neighbours)  # A sum does not depend on the order of the arcs.
    return number_distinct(zip(colours, node_hashes.tolist(), strict=True))


def tie_alike_nodes(problem: Problem, cache: ArrayCache) -> tuple[Problem, list[int]]:
    """A problem with one node for each class of nodes that are `refine_colours`; and the class of each given node."""
    colours = number_distinct(map(id, problem.nodes))
    classes = refine_colours(colours, _coloured_arcs(problem, cache), _RADIUS)

    class_costs = dict(zip(classes, problem.nodes, strict=True))
    nodes = [class_costs[number] * members for number, members in Counter(classes).items()]

    tables = {id(table): table for _, _, table in problem.edges}
    repeats = Counter((classes[u], classes[v], id(table)) for u, v, table in problem.edges)
    edges = [(u, v, tables[table_id] * count) for (u, v, table_id), count in repeats.items()]
    return Problem(nodes, edges), classes


def _coloured_arcs(problem: Problem, cache: ArrayCache) -> list[tuple[int, int, int]]:
    """Each edge in both directions, with a colour for each distinct table."""
    colours: dict[int, int] = {}

    def colour_of(table: np.ndarray) -> int:
        return colours.setdefault(id(table), len(colours))

    arcs = []
    for u, v, table in problem.edges:
        arcs.append((u, v, colour_of(table)))
        arcs.append((v, u, colour_of(cache.apply(np.transpose, table))))
    return arcs


def _hash(numbers: np.ndarray) -> np.ndarray:
    """Mix the bits of each 64-bit number."""
    for shift, factor in ((31, 0x9E3779B97F4A7C15), (29, 0xD6E8FEB86659FD93)):
        mixed = numbers ^ (numbers >> np.uint64(shift))
        numbers = mixed * np.uint64(factor) + np.uint64(shift)
    return numbers
