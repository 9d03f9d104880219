"""Find a price for each moment's memory, by cutting planes.

At any prices, the least of `cost + prices @ excess` over all labellings is a lower bound on the cost of those that
fit. The best prices make it greatest. Each labelling that has been seen is a *plane* that limits it from above.

The cheapest mixture of those labellings that fits on average is a linear program, with a row for each moment, and its
dual values are prices. They swing widely, so each update goes only half of the way from the best prices so far.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np
from scipy.optimize import linprog

# The program is kept small, since it is solved several times in each step of the search.
_MOST_PLANES = 81
_MOST_ROWS = 160
_MOST_PROGRAMS = 8  # in one update. Each adds the row of the moment at which the last mixture overflows most.

# Both keep the program's coefficients within what floating point can tell apart.
_LEAST_COST_UNIT = 1e-6  # as a share of the greatest cost
_MOST_PENALTY = 1e9  # in the program's units

_PENALTY_GROWTH = 4  # in each update that finds it cheaper to overflow than to fit


class _Planes(NamedTuple):
    """The labellings seen, and the units in which the program measures them."""

    costs: np.ndarray
    excesses: np.ndarray  # a row for each labelling, and a column for each moment
    cost_unit: float
    size_unit: float

    def least_at(self, prices: np.ndarray) -> float:
        return (self.costs + self.excesses @ prices).min()


class _Mixture(NamedTuple):
    """The solution of the program."""

    weights: np.ndarray  # of each labelling
    overflows: bool
    moments: list[int]  # those that had a row
    duals: np.ndarray  # for each row, in the program's units. One is positive if its row binds.


class Prices:
    """`values` has the price of a unit of memory at each moment."""

    def __init__(self, moment_count: int) -> None:
        self.values = np.zeros(moment_count)
        self._best_values = self.values
        self._costs: deque[float] = deque(maxlen=_MOST_PLANES)
        self._excesses: deque[np.ndarray] = deque(maxlen=_MOST_PLANES)
        self._watched: dict[int, None] = {}  # moments in order, of which the last get a row
        # The mixture may overflow at this price, so that there is a solution while nothing fits. That also makes it
        # a ceiling on the sum of the prices.
        self._penalty = 0.0

    def add_plane(self, cost: float, excess: np.ndarray) -> None:
        """Take note of a labelling."""
        self._costs.append(cost)
        self._excesses.append(excess)
        self._watched.setdefault(int(excess.argmax()))

    def update(self) -> None:
        """Work out the next `values`. They stay as they are if the program cannot be solved."""
        planes = self._planes()
        if not self._penalty:
            self._penalty = planes.cost_unit / planes.size_unit
        if planes.least_at(self.values) > planes.least_at(self._best_values):
            self._best_values = self.values
        mixture = self._mix_adding_rows(planes)
        if mixture is None:
            return
        duals = np.zeros(len(self.values))
        duals[mixture.moments] = np.maximum(mixture.duals, 0) * planes.cost_unit / planes.size_unit
        if mixture.overflows:
            most = _MOST_PENALTY * planes.cost_unit / planes.size_unit
            self._penalty = min(self._penalty * _PENALTY_GROWTH, most)
        self.values = (self._best_values + duals) / 2

    def _planes(self) -> _Planes:
        costs = np.array(self._costs)
        excesses = np.array(self._excesses)
        cost_unit = max(costs.min(), costs.max() * _LEAST_COST_UNIT) or 1.0
        size_unit = max(np.abs(excesses).max(), 1)
        return _Planes(costs, excesses, cost_unit, size_unit)

    def _mix_adding_rows(self, planes: _Planes) -> _Mixture | None:
        """Solve the program again and again, until the moment at which the mixture holds most has a row."""
        for _ in range(_MOST_PROGRAMS):
            mixture = self._mix(planes, list(self._watched)[-_MOST_ROWS:])
            if mixture is None:
                break
            for moment, dual in zip(mixture.moments, mixture.duals.tolist(), strict=True):
                if dual > 0:
                    self._watch(moment)
            worst = int((mixture.weights @ planes.excesses).argmax())
            if worst in mixture.moments:
                break
            self._watch(worst)
        return mixture

    def _watch(self, moment: int) -> None:
        """Put the moment last in line for losing its row."""
        self._watched.pop(moment, None)
        self._watched[moment] = None

    def _mix(self, planes: _Planes, moments: list[int]) -> _Mixture | None:
        """The program's variables are a weight for each labelling, and then the overflow."""
        solved = linprog(
            np.r_[planes.costs, self._penalty * planes.size_unit] / planes.cost_unit,
            # At each of the moments, the mixture's excess is at most the overflow.
            A_ub=np.c_[planes.excesses[:, moments].T / planes.size_unit, -np.ones(len(moments))],
            b_ub=np.zeros(len(moments)),
            # The weights add up to 1.
            A_eq=[[1] * len(planes.costs) + [0]],
            b_eq=[1],
        )
        if not solved.success:
            return None
        return _Mixture(solved.x[:-1], solved.x[-1] > 0, moments, duals=-solved.ineqlin.marginals)
