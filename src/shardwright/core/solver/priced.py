"""Give each moment's memory a price, and label without the limit. Any prices give a lower bound."""

from __future__ import annotations

import numpy as np
from scipy.optimize import linprog

from shardwright.core.solver import kernels
from shardwright.core.solver.flat import Flat

_KEPT = 80  # labellings that the prices are worked out from


class Relaxation:
    """Elimination, and then TRW-S on the core. Each call goes on from the messages of the last."""

    def __init__(self, flat: Flat) -> None:
        self.flat = flat
        self.steps, length, left, self.starts, self.links = flat.elimination
        linked = np.diff(self.starts)[left] > 0
        self.core, self.alone, self.random = left[linked], left[~linked], np.random.default_rng(0)
        self.belief, self.row, self.spare = np.zeros((3, flat.counts.max()))
        self.tables = np.r_[flat.tables, np.zeros(length - len(flat.tables))]
        owners = np.repeat(np.arange(len(flat.counts)), np.diff(self.starts))
        incoming = np.r_[0, flat.counts[owners].cumsum()]
        keys, mirrored = owners * len(flat.counts) + self.links[:, 0], self.links[:, 0] * len(flat.counts) + owners
        by_key = np.argsort(keys)
        self.slots = np.stack([incoming[:-1], incoming[by_key[np.searchsorted(keys[by_key], mirrored)]]], axis=1)
        self.messages, self.labels = np.zeros(incoming[-1]), np.zeros(len(flat.counts), np.int64)

    def __call__(self, rent: np.ndarray, sweeps: int) -> tuple[np.ndarray, float]:
        """Labels that are good with `rent` added to the costs, and a bound on that sum."""
        first, costs = self.flat.first, self.flat.costs + rent
        kernels.eliminate(costs, first, self.tables, self.steps, self.row, self.spare)
        bound = self._sweep(self.alone, costs, self.messages, 1) + self._sweep(self.core, costs, self.messages, sweeps)
        self._decimate(costs.copy(), self.messages.copy())
        kernels.expand(self.labels, costs, first, self.tables, self.steps, self.row)
        return self.labels.copy(), bound

    def _sweep(self, nodes: np.ndarray, costs: np.ndarray, messages: np.ndarray, times: int) -> float:
        graph, bound = (self.starts, self.links, messages, self.slots, self.belief, self.row, self.spare), 0.0
        for order, direction in [(nodes[::-1].copy(), -1), (nodes, 1)] * times:
            bound = kernels.sweep(self.labels, costs, self.flat.first, self.tables, order, *graph, direction)
        return bound

    def _decimate(self, costs: np.ndarray, messages: np.ndarray) -> None:
        """Where labellings tie, as mirror images do, messages favour a part of each. So settle one node, let the others
        learn of it, settle the next, and so on in ever larger batches."""
        first, degrees, done = self.flat.first, np.diff(self.starts), 0
        order = self.core[np.argsort(-degrees[self.core] * self.random.uniform(0.2, 1, len(self.core)))].tolist()
        while done < len(order):
            for u in order[done : (done := 3 * done or 1)]:
                own, at = costs[first[u] : first[u + 1]], self.slots[self.starts[u], 0]
                label = (own + messages[at : at + degrees[u] * len(own)].reshape(-1, len(own)).sum(axis=0)).argmin()
                own += self.flat.forbidden * (np.arange(len(own)) != label)
            self._sweep(self.core, costs, messages, 1)


class Prices:
    """Cutting planes. The cheapest mixture of the labellings seen that fits on average is a linear program, and its
    dual values are prices. Those swing widely, so each step goes only part of the way from the best prices so far."""

    def __init__(self, moments: int) -> None:
        self.values = self.centre = np.zeros(moments)
        self.costs: list[float] = []
        self.excesses: list[np.ndarray] = []
        self.watched: dict[int, None] = {}  # the moments that have a row
        self.ceiling = 0.0  # on the sum of the prices, for as long as nothing fits

    def add(self, cost: float, excess: np.ndarray) -> None:
        self.costs, self.excesses = [*self.costs[-_KEPT:], cost], [*self.excesses[-_KEPT:], excess]
        self.watched[int(excess.argmax())] = None

    def update(self) -> None:
        costs, excesses = np.array(self.costs), np.array(self.excesses)
        unit, span = max(costs.min(), costs.max() * 1e-6) or 1.0, max(np.abs(excesses).max(), 1)
        self.ceiling = self.ceiling or unit / span
        self.centre = max((self.centre, self.values), key=lambda prices: (costs + excesses @ prices).min())
        for _ in range(8):
            rows = list(self.watched)[-_KEPT * 2 :]
            found = linprog(
                np.r_[costs, self.ceiling * span] / unit,
                A_ub=np.c_[excesses[:, rows].T / span, -np.ones(len(rows))],
                b_ub=np.zeros(len(rows)),
                A_eq=[[1] * len(costs) + [0]],
                b_eq=[1],
            )
            if not found.success:
                return
            for row in np.array(rows)[found.ineqlin.marginals < 0].tolist():
                self.watched[row] = self.watched.pop(row)
            if (worst := int((found.x[:-1] @ excesses).argmax())) in rows:
                break
            self.watched.pop(worst, None)
            self.watched[worst] = None
        dual = np.zeros(len(self.values))
        dual[rows] = np.maximum(-found.ineqlin.marginals, 0) * unit / span
        if found.x[-1] > 0:
            self.ceiling = min(self.ceiling * 4, 1e9 * unit / span)
        self.values = (self.centre + dual) / 2
