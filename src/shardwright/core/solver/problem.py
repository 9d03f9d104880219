"""Labelling problems, and arithmetic that is done once for equal tables."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Edge = tuple[int, int, np.ndarray]


class Memory(NamedTuple):
    """Item i is held from `starts[i]` until just before `ends[i]`. Its size depends on the label of `nodes[i]`, and
    stands in `sizes[kinds[i]]`. What is held at one time must not add up to more than `limit`."""

    nodes: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    kinds: np.ndarray
    sizes: Sequence[np.ndarray]
    limit: float

    @property
    def extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """Each item's least and greatest size."""
        joined, starts = np.concatenate([*self.sizes, [0]]), np.cumsum([0, *map(len, self.sizes)])
        return np.minimum.reduceat(joined, starts)[self.kinds], np.maximum.reduceat(joined, starts)[self.kinds]

    def peak(self, labels: Sequence[int]) -> float:
        if not len(self.nodes):
            return 0.0
        offsets = np.cumsum([0, *map(len, self.sizes)])
        held = np.concatenate(self.sizes)[offsets[self.kinds] + np.asarray(labels)[self.nodes]]
        return float(np.bincount(np.r_[self.starts, self.ends], np.r_[held, -held]).cumsum().max())


class Problem(NamedTuple):
    """A cost for each label of each node, and for each edge (u, v) a table with a row for each label of u.

    Edges may be parallel or loops. Pass equal arrays as the same object: that is how repetition is found. Under a
    `memory`, no cost is negative, and an infinite cost forbids a label or a pair.
    """

    nodes: Sequence[np.ndarray]
    edges: Sequence[Edge]
    memory: Memory | None = None

    def cost(self, labels: Sequence[int]) -> float:
        on_nodes = sum([costs.item(label) for costs, label in zip(self.nodes, labels, strict=True)])
        return on_nodes + sum([table.item(labels[u], labels[v]) for u, v, table in self.edges])


class Solution(NamedTuple):
    """No labelling that fits costs less than `bound`; where nodes were tied, none that labels them alike.

    If none was found that fits, `labels` is the one with the least peak. `tempting` are cheaper, but overflow.
    """

    labels: list[int]
    cost: float
    bound: float = 0.0
    fits: bool = True
    tempting: Sequence[list[int]] = ()


class Tables:
    """Keeps one array for each content, so that identity can stand for equality."""

    def __init__(self) -> None:
        self._arrays: dict[tuple[tuple[Any, ...], bytes], np.ndarray] = {}
        self._results: dict[tuple[Any, ...], tuple[np.ndarray, tuple[np.ndarray, ...]]] = {}

    def __call__(self, function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
        key = (function, *map(id, arrays))
        if (found := self._results.get(key)) is None:
            result = function(*arrays)
            content = (result.dtype.char, *result.shape), result.tobytes()
            if content not in self._arrays:
                self._arrays[content] = np.frombuffer(content[1], result.dtype).reshape(result.shape)
            # The operands are kept too: a freed array's id could be used again.
            found = self._results[key] = self._arrays[content], arrays
        return found[0]
