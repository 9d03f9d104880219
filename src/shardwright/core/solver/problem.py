"""Labelling problems and their solutions.

Nodes are numbered from 0, and so are the labels of each node. A *labelling* is a list with one label for each node.

>>> unless_equal = np.array([[0.0, 1.0], [1.0, 0.0]])
>>> problem = Problem(nodes=[np.array([0.0, 3.0]), np.array([0.5, 0.0])], edges=[(0, 1, unless_equal)])
>>> problem.cost([0, 0]), problem.cost([0, 1])
(0.5, 1.0)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Two nodes u and v, and a table of costs with a row for each label of u and a column for each label of v.
Edge = tuple[int, int, np.ndarray]


class Memory(NamedTuple):
    """Items that are held for a time, and a limit on the sum of the sizes of those that are held at once.

    Item i is held from `starts[i]` until just before `ends[i]`. Its size is `sizes[kinds[i]][label]`, where `label`
    is that of the node `nodes[i]`.
    """

    nodes: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    kinds: np.ndarray
    sizes: Sequence[np.ndarray]
    limit: float

    def size_range(self) -> tuple[np.ndarray, np.ndarray]:
        """Each item's least size, and each item's greatest."""
        joined = np.concatenate([*self.sizes, [0]])  # The last offset must point at something.
        offsets = self._size_offsets()
        least = np.minimum.reduceat(joined, offsets)
        most = np.maximum.reduceat(joined, offsets)
        return least[self.kinds], most[self.kinds]

    def held_over_time(self, item_sizes: np.ndarray) -> np.ndarray:
        """How much is held at each time, given a size for each item."""
        changes = np.bincount(np.r_[self.starts, self.ends], np.r_[item_sizes, -item_sizes])
        return changes.cumsum()

    def peak(self, labels: Sequence[int]) -> float:
        """The most that is held at one time."""
        if not len(self.nodes):
            return 0.0
        positions = self._size_offsets()[self.kinds] + np.asarray(labels)[self.nodes]
        item_sizes = np.concatenate(self.sizes)[positions]
        return float(self.held_over_time(item_sizes).max())

    def _size_offsets(self) -> np.ndarray:
        """Where each of `sizes` starts when they are laid end to end, and then their whole length."""
        return np.cumsum([0, *map(len, self.sizes)])


class Problem(NamedTuple):
    """A cost for each label of each node, and for each edge a cost for each pair of labels.

    Edges may be parallel or loops. Pass equal arrays as the same object: that is how repetition is found. Under a
    `memory`, no cost is negative, and an infinite cost forbids a label or a pair.
    """

    nodes: Sequence[np.ndarray]
    edges: Sequence[Edge]
    memory: Memory | None = None

    def cost(self, labels: Sequence[int]) -> float:
        on_nodes = sum([costs.item(label) for costs, label in zip(self.nodes, labels, strict=True)])
        on_edges = sum([table.item(labels[u], labels[v]) for u, v, table in self.edges])
        return on_nodes + on_edges


class Solution(NamedTuple):
    """The best labelling that a search found.

    Attributes:
        bound: no labelling that fits costs less. Where nodes were tied, none that labels them alike does.
        fits: whether `labels` keep to the memory limit. If nothing was found that does, they have the least peak.
        tempting: labellings that are cheaper, but overflow.
    """

    labels: list[int]
    cost: float
    bound: float = 0.0
    fits: bool = True
    tempting: Sequence[list[int]] = ()
