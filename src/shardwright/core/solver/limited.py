"""The search under a memory limit.

Each step prices memory, labels the problem without its limit, repairs what overflows, and spends what is left.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

import numpy as np

from shardwright.core.solver.flat import FlatProblem
from shardwright.core.solver.moves import Candidate, LocalSearch, Score
from shardwright.core.solver.prices import Prices
from shardwright.core.solver.problem import Problem, Solution
from shardwright.core.solver.relaxation import Relaxation
from shardwright.core.solver.shrink import ShrunkProblem, forbid_oversized_labels

# When to stop.
_GAP = 3e-3  # A gain of less than this share of the cost is not worth searching for.
_OVERFLOW_GAIN = 0.99  # While nothing fits, the overflow must fall below this share to count as a gain.
_PATIENCE = 6  # steps without a gain

# The effort in one step.
_SWEEPS = 6  # of messages, which go on from those of the step before
_FIRST_SWEEPS = 24  # in the first step, whose messages start from nothing
_FOREST_MOVES = 2  # on the labels that the messages give
_REPAIR_TRIES = 6
_FILLING_PASSES = 4
_REFILLING_PASSES = 2  # on the best labels, which have been filled before
_RECENT = 4  # labellings of earlier steps, whose parts are tried again

_OVERFLOWING = 24  # labellings that are kept for `Solution.tempting` to be chosen from
_TEMPTING = 4
_POLISHING_TREE_SIZES = (4, 16, 8, 64)


def solve_within_limit(problem: Problem, steps: int) -> Solution:
    """Search until the bound is met, nothing gains, or `steps` have been taken."""
    search = LimitedSearch(problem)
    scores: deque[Score] = deque(maxlen=_PATIENCE)
    for step in range(1, steps + 1):
        search.step()
        scores.append(search.best.score)
        has_stalled = step > _PATIENCE and not _is_gain(scores[0], scores[-1])
        if has_stalled or search.is_within(_GAP):
            break
    return search.solution()


def _is_gain(before: Score, after: Score) -> bool:
    if after.overflow:
        return after.overflow < before.overflow * _OVERFLOW_GAIN
    return before.overflow > 0 or after.cost < before.cost * (1 - _GAP)


class LimitedSearch:
    """A search that can be stopped after any `step`. The caller sets the budget.

    Attributes:
        best: the best so far. Its labels are those of a smaller problem; `solution` gives the real ones.
        bound: no labelling that fits costs less.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._shrunk = ShrunkProblem(forbid_oversized_labels(problem))
        flat = FlatProblem(self._shrunk.problem)
        self._memory = flat.memory
        self._moves = LocalSearch(flat)
        self._relaxation = Relaxation(flat)
        self._prices = Prices(flat.memory.moment_count)
        self._recent: deque[np.ndarray] = deque(maxlen=_RECENT)
        self._overflowing: deque[Candidate] = deque(maxlen=_OVERFLOWING)
        self.best = self._moves.evaluate(np.zeros(flat.node_count, np.int64))
        self.bound = 0.0

    def step(self) -> None:
        prices = self._prices.values
        rent = self._moves.rent_at(prices)
        relaxed = self._label_without_limit(prices, rent)
        fitted = self._fit_to_limit(relaxed, prices, rent)
        self._offer(fitted, rent)
        self._offer(self._moves.fill(self.best, rent, _REFILLING_PASSES), rent)

        self._recent.append(relaxed.labels)
        if not relaxed.fits:
            self._overflowing.append(relaxed)
        if self._memory.moment_count:
            self._prices.add_plane(relaxed.cost, relaxed.excess)
            self._prices.add_plane(fitted.cost, fitted.excess)
            self._prices.update()

    def is_within(self, gap: float) -> bool:
        """Whether the best labels are proved to cost at most this share more than any that fit."""
        return self.best.fits and self.best.cost - self.bound <= gap * self.best.cost

    def solution(self) -> Solution:
        labels = self._shrunk.expand(self.best.labels.tolist())
        cost = self._problem.cost(labels)
        fits = self.best.fits and cost < np.inf
        return Solution(labels, cost, min(self.bound, cost), fits, self._tempting())

    def _label_without_limit(self, prices: np.ndarray, rent: np.ndarray) -> Candidate:
        """Find labels that are cheap with their rent, and raise the bound."""
        labels, bound_with_rent = self._relaxation.solve(rent, _SWEEPS if self._recent else _FIRST_SWEEPS)
        # A labelling that fits pays no more rent than all the room is worth.
        self.bound = max(self.bound, bound_with_rent - prices @ self._memory.room)
        for _ in range(_FOREST_MOVES):
            labels = self._moves.propose(labels, rent, tree_size=len(labels))
        return self._moves.evaluate(labels)

    def _fit_to_limit(self, candidate: Candidate, prices: np.ndarray, rent: np.ndarray) -> Candidate:
        """Try to end the overflow, and then to use all the memory that there is."""
        if not candidate.fits and prices.any():
            candidate = self._moves.fuse(candidate, self.best.labels, rent)
            candidate = self._moves.repair(candidate, prices, _REPAIR_TRIES)
        for labels in self._recent:
            candidate = self._moves.fuse(candidate, labels, rent)
        return self._moves.fill(candidate, rent, _FILLING_PASSES)

    def _offer(self, candidate: Candidate, rent: np.ndarray) -> None:
        """Keep the better of it and the best so far, with those parts of the other that help."""
        better, worse = self.best, candidate
        if worse.score < better.score:
            better, worse = worse, better
        fused = self._moves.fuse(better, worse.labels, rent)
        self.best = fused if fused.score < better.score else better

    def _tempting(self) -> list[list[int]]:
        """The labellings that save most for each unit by which they overflow."""
        cheaper = {seen.score: seen for seen in self._overflowing if seen.cost < self.best.cost}
        bargains = sorted(cheaper.values(), key=lambda seen: (seen.cost - self.best.cost) / seen.score.overflow)
        return [self._shrunk.expand(bargain.labels.tolist()) for bargain in bargains[:_TEMPTING]]


def polish(problem: Problem, labels: Sequence[int], tempting: Sequence[Sequence[int]]) -> list[int]:
    """Spend the memory that `labels` leave, first on parts of the `tempting` labellings. No edge may be a loop."""
    flat = FlatProblem(problem)
    moves = LocalSearch(flat)
    rent = moves.rent_at(np.ones(flat.memory.moment_count))
    best = moves.evaluate(np.array(labels, np.int64))
    for other in tempting:
        best = moves.fuse(best, np.array(other, np.int64), rent)
    for tree_size in _POLISHING_TREE_SIZES:
        proposal = moves.propose(best.labels, rent=0.0, tree_size=tree_size)
        best = moves.fuse(best, proposal, rent)
    return best.labels.tolist()
