"""The search under a memory limit.

Each step prices memory, labels the problem without its limit, repairs what overflows, and spends what is left.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from shardwright.core.solver.flat import Flat
from shardwright.core.solver.moves import Moves, State
from shardwright.core.solver.priced import Prices, Relaxation
from shardwright.core.solver.problem import Problem, Solution
from shardwright.core.solver.shrink import Shrunk, without_oversized

_SWEEPS = 6  # for each set of prices


class Search:
    """Iterating takes steps without end, and gives the best state after each. The caller sets the budget."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.shrunk = problem, Shrunk(without_oversized(problem))
        self.flat = Flat(self.shrunk.problem)
        self.moves, self.bound = Moves(self.flat), 0.0
        self.overflowing: deque[State] = deque(maxlen=24)
        self.best = self.moves.state(np.zeros(len(self.flat.counts), np.int64))

    def solution(self) -> Solution:
        labels = self.shrunk.expand(self.best.labels.tolist())
        cost, cheaper = self.problem.cost(labels), {s.rank: s for s in self.overflowing if s.cost < self.best.cost}
        bargains = sorted(cheaper.values(), key=lambda s: (s.cost - self.best.cost) / s.rank[1])
        tempting = [self.shrunk.expand(state.labels.tolist()) for state in bargains[:4]]
        return Solution(labels, cost, min(self.bound, cost), self.best.fits and cost < np.inf, tempting)

    def is_within(self, gap: float) -> bool:
        """Whether the best labels are proved to cost at most this share more than any that fit."""
        return self.best.fits and self.best.cost - self.bound <= gap * self.best.cost

    def _offer(self, state: State, rent: np.ndarray) -> None:
        better, worse = sorted((self.best, state), key=lambda s: s.rank)
        self.best = min(better, self.moves.fuse(better, worse.labels, rent), key=lambda s: s.rank)

    def __iter__(self) -> Iterator[State]:
        flat, moves, relax = self.flat, self.moves, Relaxation(self.flat)
        recent: deque[np.ndarray] = deque(maxlen=4)
        prices = Prices(len(flat.room))
        while True:
            values = prices.values
            rent = moves.rent(values)
            labels, bound = relax(rent, _SWEEPS if recent else 4 * _SWEEPS)
            self.bound = max(self.bound, bound - values @ flat.room)
            for _ in range(2):
                labels = moves.propose(labels, rent, len(labels))
            state = relaxed = moves.state(labels)
            if not state.fits:
                self.overflowing.append(state)
            if not state.fits and values.any():
                state = moves.fuse(state, self.best.labels, rent)
                state = moves.repair(state, values, 6)
            for other in recent:
                state = moves.fuse(state, other, rent)
            self._offer(state := moves.fill(state, rent, 4), rent)
            self._offer(moves.fill(self.best, rent, 2), rent)
            recent.append(labels)
            if len(flat.room):
                for seen in (relaxed, state):
                    prices.add(seen.cost, seen.excess)
                prices.update()
            yield self.best


def polish(problem: Problem, labels: Sequence[int], tempting: Sequence[Sequence[int]]) -> list[int]:
    """Spend the memory that `labels` leave, on a problem without loops."""
    flat = Flat(problem)
    moves = Moves(flat)
    best, rent = moves.state(np.array(labels, np.int64)), moves.rent(np.ones(len(flat.room)))
    for other in tempting:
        best = moves.fuse(best, np.array(other, np.int64), rent)
    for size in (4, 16, 8, 64):
        best = moves.fuse(best, moves.propose(best.labels, 0.0, size), rent)
    return best.labels.tolist()
