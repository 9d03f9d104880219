"""Local search under a limit: propose labels by exact moves on trees, and adopt those parts of a proposal that help.

A *rent* has an entry for each label of each node: what that label pays for the memory that it takes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from shardwright.core.solver import kernels
from shardwright.core.solver.flat import Edges, FlatProblem

# Trees have up to 4 ** 5 nodes, and each magnitude is as likely. Small ones give parts that can be adopted one by one,
# and large ones can change a whole region.
_TREE_SIZE_BASE = 4
_TREE_SIZE_POWERS = 5
_FIRST_SURCHARGE = 0.05  # on the sum of the prices, to repair an overflow. It doubles with each try.
_FIRST_FILLING_RENT = 0.9  # as a share of the rent: a little below it, so that the best bargains are taken first


class Score(NamedTuple):
    """How good a labelling is. Less is better, field by field."""

    is_forbidden: bool
    overflow: float  # at the worst moment
    cost: float


class Candidate(NamedTuple):
    """A labelling, and what it comes to."""

    labels: np.ndarray
    excess: np.ndarray  # for each moment, how much more is held than there is room for
    score: Score

    @property
    def fits(self) -> bool:
        return not self.score.overflow

    @property
    def cost(self) -> float:
        return self.score.cost


class _Parts(NamedTuple):
    """The nodes at which two labellings differ, in connected parts. Each can be swapped without regard to the rest."""

    nodes: np.ndarray
    numbers: np.ndarray  # the part of each of `nodes`
    extra_cost: np.ndarray  # for each part, what swapping it adds
    extra_rent: np.ndarray


class LocalSearch:
    def __init__(self, flat: FlatProblem) -> None:
        self._flat = flat
        self._random = np.random.default_rng(0)
        self._scratch = np.zeros(flat.counts.max())

    def evaluate(self, labels: np.ndarray) -> Candidate:
        cost = self._flat.cost(labels)
        excess = self._flat.memory.excess(labels)
        return Candidate(labels, excess, Score(cost >= self._flat.forbidden, excess.max(initial=0), cost))

    def rent_at(self, prices: np.ndarray) -> np.ndarray:
        """The rent, given a price for each moment."""
        flat = self._flat
        rent = np.zeros(len(flat.costs))
        kernels.add_rent(rent, flat.first, flat.memory.items.records, flat.memory.sizes, np.r_[0.0, prices.cumsum()])
        return rent

    def propose(self, labels: np.ndarray, rent: np.ndarray | float, tree_size: int) -> np.ndarray:
        """`labels`, but with those that are best at this rent on a random forest. The limit is not looked at."""
        flat = self._flat
        members, contacts, parents = np.zeros((3, flat.node_count), np.int64)
        roots = self._random.permutation(flat.node_count)
        count = kernels.grow_forest(members, contacts, parents, *flat.links, roots, tree_size)
        forest = (members[:count], contacts, parents)
        proposal = labels.copy()
        kernels.label_forest(proposal, flat.costs + rent, flat.tables, flat.first, *flat.links, *forest, self._scratch)
        return proposal

    def fuse(self, current: Candidate, proposal: np.ndarray, rent: np.ndarray) -> Candidate:
        """Adopt the parts of `proposal` that lessen the overflow, or lessen the cost and do not add to the overflow."""
        if np.array_equal(current.labels, proposal):
            return current
        parts = self._differing_parts(current.labels, proposal, rent)
        # Only a forbidden label or pair changes the cost by as much as this.
        half_forbidden = self._flat.forbidden / 2
        conditions = np.full(len(parts.extra_cost), kernels.IF_LESS, np.int64)
        conditions[parts.extra_cost <= 0] = kernels.IF_NO_MORE
        conditions[parts.extra_cost < -half_forbidden] = kernels.ALWAYS

        # What saves memory is worth a price only while there is an overflow.
        is_affordable = parts.extra_cost == 0 if current.fits else parts.extra_cost < half_forbidden
        is_useful = (parts.extra_cost < 0) | ((parts.extra_rent < 0) & is_affordable)
        order = _best_bargains_first(parts)
        order = order[is_useful[order]]

        by_part = np.argsort(parts.numbers, kind="stable")
        part_starts = np.searchsorted(parts.numbers[by_part], np.arange(len(conditions) + 1))
        memory = self._flat.memory
        labels = current.labels.copy()
        kernels.adopt_parts(
            labels,
            current.excess.copy(),
            proposal,
            order,
            conditions,
            part_starts,
            parts.nodes[by_part],
            memory.items.starts,
            memory.items.records,
            memory.sizes,
            np.zeros(memory.moment_count + 1),
        )
        return self.evaluate(labels)

    def repair(self, current: Candidate, prices: np.ndarray, tries: int) -> Candidate:
        """Raise the price of the moments that overflow, each by its share of the overflow, until they do not."""
        for attempt in range(tries):
            if current.fits:
                break
            overflows = np.maximum(current.excess, 0)
            surcharge = prices.sum() / overflows.sum() * _FIRST_SURCHARGE * 2.0**attempt
            rent = self.rent_at(prices + overflows * surcharge)
            proposal = self.propose(current.labels, rent, self._draw_tree_size())
            current = self.fuse(current, proposal, rent)
        return current

    def fill(self, current: Candidate, rent: np.ndarray, passes: int) -> Candidate:
        """Spend the memory that is left, at ever lower rents."""
        for share in np.linspace(_FIRST_FILLING_RENT, 0, passes):
            proposal = self.propose(current.labels, rent * share, self._draw_tree_size())
            current = self.fuse(current, proposal, rent)
        return current

    def _draw_tree_size(self) -> int:
        return int(_TREE_SIZE_BASE ** self._random.uniform(0, _TREE_SIZE_POWERS))

    def _differing_parts(self, labels: np.ndarray, proposal: np.ndarray, rent: np.ndarray) -> _Parts:
        flat = self._flat
        differs = labels != proposal
        nodes = np.flatnonzero(differs)
        edges = flat.edges.touching(differs)
        count, node_parts, edge_parts = _connected_parts(differs, edges)

        old = flat.first[nodes] + labels[nodes]
        new = flat.first[nodes] + proposal[nodes]
        extra_rent = np.bincount(node_parts, rent[new] - rent[old], count)
        extra_cost = np.bincount(node_parts, flat.costs[new] - flat.costs[old], count)
        extra_on_edges = flat.tables[edges.entries(proposal)] - flat.tables[edges.entries(labels)]
        extra_cost += np.bincount(edge_parts, extra_on_edges, count)
        return _Parts(nodes, node_parts, extra_cost, extra_rent)


def _connected_parts(is_chosen: np.ndarray, edges: Edges) -> tuple[int, np.ndarray, np.ndarray]:
    """How many connected parts the chosen nodes form; the part of each of them; and that of each of their `edges`."""
    place = is_chosen.cumsum() - 1  # of a node among the chosen
    node_count = place[-1] + 1
    is_inside = is_chosen[edges.u] & is_chosen[edges.v]
    ends = (place[edges.u[is_inside]], place[edges.v[is_inside]])
    graph = coo_array((np.ones(is_inside.sum()), ends), shape=(node_count, node_count))
    count, node_parts = connected_components(graph, directed=False)
    chosen_ends = np.where(is_chosen[edges.u], edges.u, edges.v)
    return count, node_parts, node_parts[place[chosen_ends]]


def _best_bargains_first(parts: _Parts) -> np.ndarray:
    """First the parts that take no more memory, and then the others; each by its cost for a unit of rent."""
    least_divisor = 1e-300 + 1e-12 * np.abs(parts.extra_cost)  # The quotient stays finite where the rent is the same.
    cost_per_rent = parts.extra_cost / np.maximum(np.abs(parts.extra_rent), least_divisor)
    return np.lexsort((cost_per_rent, parts.extra_rent > 0))
