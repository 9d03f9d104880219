"""Local search under a limit: propose labels by exact moves on trees, and adopt those parts of a proposal that help."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from shardwright.core.solver import kernels
from shardwright.core.solver.flat import Flat


class State(NamedTuple):
    """Compared by `rank`: first whether all is allowed, then the overflow, and then the cost."""

    labels: np.ndarray
    excess: np.ndarray
    rank: tuple[bool, float, float]

    @property
    def fits(self) -> bool:
        return not self.rank[1]

    @property
    def cost(self) -> float:
        return self.rank[2]


class Moves:
    def __init__(self, flat: Flat) -> None:
        self.flat, self.random, self.spare = flat, np.random.default_rng(0), np.zeros(flat.counts.max())

    def state(self, labels: np.ndarray) -> State:
        cost, excess = self.flat.cost(labels), self.flat.excess(labels)
        return State(labels, excess, (cost >= self.flat.forbidden, excess.max(initial=0), cost))

    def rent(self, prices: np.ndarray) -> np.ndarray:
        """What each label pays for its memory."""
        flat, out = self.flat, np.zeros(len(self.flat.costs))
        kernels.weigh(out, flat.first, flat.item_nodes, flat.items[1], flat.sizes, np.r_[0.0, prices.cumsum()])
        return out

    def propose(self, labels: np.ndarray, rent: np.ndarray | float, size: int) -> np.ndarray:
        flat, labels, work = self.flat, labels.copy(), np.zeros((3, len(labels)), np.int64)
        roots = self.random.permutation(len(labels))
        kernels.forests(labels, flat.costs + rent, flat.first, flat.tables, roots, *flat.graph, size, work, self.spare)
        return labels

    def fuse(self, state: State, other: np.ndarray, rent: np.ndarray) -> State:
        """Where two labellings differ, each connected part can be swapped alone. The best bargains go first."""
        flat, labels = self.flat, state.labels.copy()
        differs = labels != other
        nodes = np.flatnonzero(differs)
        if not len(nodes):
            return state
        u, v, offsets, rows, _ = flat.edges[differs[flat.edges[:, 0]] | differs[flat.edges[:, 1]]].T
        inside, number = differs[u] & differs[v], differs.cumsum() - 1
        links = coo_array((np.ones(inside.sum()), (number[u[inside]], number[v[inside]])), (len(nodes),) * 2)
        count, part = connected_components(links, directed=False)
        old, new = flat.first[nodes] + labels[nodes], flat.first[nodes] + other[nodes]
        dearer, larger = (np.bincount(part, values[new] - values[old], count) for values in (flat.costs, rent))
        before, after = (flat.tables[offsets + x[u] * rows + x[v]] for x in (labels, other))
        dearer += np.bincount(part[number[np.where(differs[u], u, v)]], after - before, count)
        useful = (dearer < 0) | ((larger < 0) & (dearer < flat.forbidden / 2) & (dearer == 0 if state.fits else True))
        order = np.lexsort((dearer / np.maximum(np.abs(larger), 1e-300 + 1e-12 * np.abs(dearer)), larger > 0))
        order, by_part = order[useful[order]], np.argsort(part, kind="stable")
        ends = np.searchsorted(part[by_part], np.arange(count + 1))
        groups = np.stack([ends[order], ends[order + 1]], axis=1)
        wanted = (dearer[order] <= 0).astype(np.int64) + (dearer[order] < -flat.forbidden / 2)
        excess, change = state.excess.copy(), np.zeros(len(state.excess) + 1)
        kernels.adopt(labels, other, nodes[by_part], groups, wanted, *flat.items, flat.sizes, excess, change)
        return self.state(labels)

    def size(self) -> int:
        return int(4 ** self.random.uniform(0, 5))

    def repair(self, state: State, prices: np.ndarray, tries: int) -> State:
        """Raise the price of the moments that overflow until they do not."""
        for attempt in range(tries):
            if state.fits:
                break
            over = np.maximum(state.excess, 0)
            rent = self.rent(prices + over * (prices.sum() / over.sum() * 0.05 * 2.0**attempt))
            state = self.fuse(state, self.propose(state.labels, rent, self.size()), rent)
        return state

    def fill(self, state: State, rent: np.ndarray, passes: int) -> State:
        """Spend the memory that is left, at ever lower prices."""
        for share in np.linspace(0.9, 0, passes):
            state = self.fuse(state, self.propose(state.labels, rent * share, self.size()), rent)
        return state
