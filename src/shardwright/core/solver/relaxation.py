"""Label a problem without its memory limit, but with a *rent* on each label for the memory that it takes.

This is Lagrangian relaxation. The steps are those of `eliminate.py` and `messages.py`, but compiled, since they are
repeated for each set of rents. Rents change only the nodes' costs, so the order of elimination is worked out once.
"""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from shardwright.core.solver import kernels
from shardwright.core.solver.flat import LINK, ByNode, FlatProblem, Link, link_both_ways, record_type, records

_MOST_WORK = 1 << 21  # additions to eliminate one node, which are made again for each set of rents
_BATCH_GROWTH = 3  # Each batch multiplies the settled nodes by this, so the sweeps grow only as their logarithm.
_LEAST_WEIGHT = 0.2  # Degrees are weighed at random, from this to 1, so that each call settles nodes in another order.

_NO_LINK = Link(other=-1, offset=0, stride=0, other_stride=0)


class Step(NamedTuple):
    """The elimination of a node that has one or two neighbours. With one, `right` and `old` are `_NO_LINK`."""

    node: int
    left: Link
    right: Link
    old: Link  # from the left neighbour to the right one, if they have an edge already
    new_offset: int  # where in `tables` the edge between them goes, with a row for each label of the left one


_STEP = np.dtype(
    [("node", np.int64), ("left", LINK), ("right", LINK), ("old", LINK), ("new_offset", np.int64)], align=True
)
_SLOT = record_type(["incoming", "outgoing"])  # where a link's two messages start


class Relaxation:
    """Eliminates what it can, and passes messages on the core that is left. Each call goes on from the last."""

    def __init__(self, flat: FlatProblem) -> None:
        self._flat = flat
        elimination = _EliminationOrder(flat)
        self._steps = np.array(elimination.steps, _STEP)
        self._tables = np.r_[flat.tables, np.zeros(elimination.tables_length - len(flat.tables))]
        self._links = elimination.remaining_links()
        self._degrees = np.diff(self._links.starts)

        remaining = np.array(elimination.remaining_nodes(), np.int64)
        self._core = remaining[self._degrees[remaining] > 0]
        self._isolated = remaining[self._degrees[remaining] == 0]

        self._slots, length = _place_messages(self._links, flat.counts)
        self._messages = np.zeros(length)
        self._labels = np.zeros(flat.node_count, np.int64)
        self._random = np.random.default_rng(0)
        self._belief, self._row, self._scratch = np.zeros((3, flat.counts.max()))

    def solve(self, rent: np.ndarray, sweeps: int) -> tuple[np.ndarray, float]:
        """Labels that are good with `rent` added to the costs; and a lower bound on that sum, for any labels."""
        first = self._flat.first
        costs = self._flat.costs + rent
        kernels.eliminate(costs, self._tables, first, self._steps, self._row, self._scratch)
        bound = self._sweep(self._isolated, costs, self._messages, 1)
        bound += self._sweep(self._core, costs, self._messages, sweeps)
        self._settle_core(costs.copy(), self._messages.copy())
        kernels.expand(self._labels, costs, self._tables, first, self._steps, self._row)
        return self._labels.copy(), bound

    def _sweep(self, nodes: np.ndarray, costs: np.ndarray, messages: np.ndarray, sweeps: int) -> float:
        """Pass messages back and forth over `nodes`, which also labels them. Returns the last lower bound."""
        graph = (self._tables, self._flat.first, self._links.starts, self._links.records, self._slots)
        scratch = (self._belief, self._row, self._scratch)
        backwards = nodes[::-1].copy()  # A view with other strides would make Numba compile the kernel twice.
        bound = 0.0
        for _ in range(sweeps):
            kernels.pass_messages(self._labels, messages, costs, *graph, backwards, -1, *scratch)
            bound = kernels.pass_messages(self._labels, messages, costs, *graph, nodes, 1, *scratch)
        return bound

    def _settle_core(self, costs: np.ndarray, messages: np.ndarray) -> None:
        """Label the core by decimation, which uses up `costs` and `messages`.

        Where labellings tie, as mirror images do, messages favour a part of each. So settle one node, let the others
        learn of it, settle the next, and so on in ever larger batches. Nodes with many neighbours tend to go first.
        """
        weights = self._degrees[self._core] * self._random.uniform(_LEAST_WEIGHT, 1, len(self._core))
        order = self._core[np.argsort(-weights)].tolist()
        # A node's incoming messages lie together, from that of its first link on.
        first = self._flat.first
        starts = self._links.starts
        incoming = self._slots["incoming"]
        settled = 0
        while settled < len(order):
            end = max(_BATCH_GROWTH * settled, 1)
            for node in order[settled:end]:
                own = costs[first[node] : first[node + 1]]
                start = incoming[starts[node]]
                received = messages[start : start + self._degrees[node] * len(own)].reshape(-1, len(own))
                label = (own + received.sum(axis=0)).argmin()
                own += self._flat.forbidden * (np.arange(len(own)) != label)
            settled = end
            self._sweep(self._core, costs, messages, 1)


class _EliminationOrder:
    """The `steps` that remove the nodes with one or two neighbours. With the tables that they add, all tables have
    `tables_length` entries."""

    def __init__(self, flat: FlatProblem) -> None:
        self.steps: list[Step] = []
        self.tables_length = len(flat.tables)
        self._counts: list[int] = flat.counts.tolist()
        self._removed: set[int] = set()
        self._links: list[dict[int, Link]] = [{} for _ in self._counts]  # each node's, by neighbour
        for u, v, offset, width in np.stack(flat.edges, axis=1).tolist():
            self._set_edge(u, v, offset, width)
        pending = deque(range(flat.node_count))
        while pending:
            node = pending.popleft()
            if self._can_remove(node):
                self._remove(node)
                pending.extend(self._links[node])

    def remaining_nodes(self) -> list[int]:
        return [node for node in range(len(self._counts)) if node not in self._removed]

    def remaining_links(self) -> ByNode:
        owners = []
        links = []
        for node in self.remaining_nodes():
            for link in self._links[node].values():
                if node < link.other:
                    owners.append(node)
                    links.append(link)
        return link_both_ways(np.array(owners, np.int64), np.array(links, LINK), len(self._counts))

    def _can_remove(self, node: int) -> bool:
        neighbours = self._links[node]
        if node in self._removed or not 0 < len(neighbours) <= 2:
            return False
        return math.prod([self._counts[v] for v in (node, *neighbours)]) <= _MOST_WORK

    def _remove(self, node: int) -> None:
        self._removed.add(node)
        for other in self._links[node]:
            del self._links[other][node]
        links = list(self._links[node].values())
        if len(links) == 1:
            self.steps.append(Step(node, links[0], _NO_LINK, _NO_LINK, self.tables_length))
            return
        left, right = links
        old = self._links[left.other].get(right.other, _NO_LINK)
        self.steps.append(Step(node, left, right, old, self.tables_length))
        width = self._counts[right.other]
        self._set_edge(left.other, right.other, self.tables_length, width)
        self.tables_length += self._counts[left.other] * width

    def _set_edge(self, u: int, v: int, offset: int, width: int) -> None:
        """The table at `offset` has a row of `width` entries for each label of u."""
        self._links[u][v] = Link(v, offset, width, 1)
        self._links[v][u] = Link(u, offset, 1, width)


def _place_messages(links: ByNode, counts: np.ndarray) -> tuple[np.ndarray, int]:
    """A `_SLOT` for each link, and the length of all messages. Those to one node lie together."""
    node_count = len(counts)
    owners = np.repeat(np.arange(node_count), np.diff(links.starts))
    others = links.records["other"]
    starts = np.r_[0, counts[owners].cumsum()]
    # What goes out along a link comes in along the link that has the same two nodes the other way round.
    pairs = owners * node_count + others
    order = np.argsort(pairs)
    reverse = order[np.searchsorted(pairs[order], others * node_count + owners)]
    return records(_SLOT, incoming=starts[:-1], outgoing=starts[reverse]), starts[-1]
