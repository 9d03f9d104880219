"""Labelling problems, and arithmetic that is done once for equal tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Edge = tuple[int, int, np.ndarray]


class Problem(NamedTuple):
    """A cost for each label of each node, and for each edge (u, v) a table with a row for each label of u.

    Edges may be parallel or loops. Pass equal arrays as the same object: that is how repetition is found.
    """

    nodes: Sequence[np.ndarray]
    edges: Sequence[Edge]

    def cost(self, labels: Sequence[int]) -> float:
        on_nodes = sum([costs.item(label) for costs, label in zip(self.nodes, labels, strict=True)])
        return on_nodes + sum([table.item(labels[u], labels[v]) for u, v, table in self.edges])


class Solution(NamedTuple):
    labels: list[int]
    cost: float


class Tables:
    """Keeps one array for each content, so that identity can stand for equality."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[tuple[int, ...], bytes], np.ndarray] = {}
        self._results: dict[tuple[Any, ...], tuple[np.ndarray, tuple[np.ndarray, ...]]] = {}

    def __call__(self, function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
        key = (function, *map(id, arrays))
        if (found := self._results.get(key)) is None:
            result = function(*arrays)
            content = result.shape, result.tobytes()
            if content not in self._arrays:
                self._arrays[content] = np.frombuffer(content[1], result.dtype).reshape(result.shape)
            # The operands are kept too: a freed array's id could be used again.
            found = self._results[key] = self._arrays[content], arrays
        return found[0]
