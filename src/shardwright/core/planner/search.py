"""The cost search. It places the mesh's axes in rounds, and the solver labels the network once in each."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from shardwright.core.cost.timeline import OptionCosts
from shardwright.core.planner.candidates import Menus
from shardwright.core.planner.cost_graph import Network
from shardwright.core.planner.decisions import Picks, Stage
from shardwright.core.planner.graph import Graph
from shardwright.core.planner.merged_graph import Folded, Round
from shardwright.core.planner.reshard_costs import Prices
from shardwright.core.rules.options import Option
from shardwright.core.sharding import Axes, Mesh, Sharding, cut_axes
from shardwright.core.solver import Solution, solve
from shardwright.core.target.hardware import GridHardware, Hardware

# Up to this many sites, three axes are placed at once. The options of an op grow sevenfold with the third.
_FEW_SITES = 12
# Values that take less than this share of the limit, even whole, are left out of the solver's count of memory.
_NEGLIGIBLE = 1e-4
_SETTLED = 0.01  # In a large program, a round over two axes that gains less than this is the last.
_STEPS = 24  # of the solver, under a limit


class _Solved(NamedTuple):
    excess: float
    solution: Solution
    round: Round


class Search:
    """`say` is told what the search is doing."""

    def __init__(
        self,
        graph: Graph,
        mesh: Mesh,
        hardware: Hardware,
        say: Callable[[str], object] = str,
        costs: OptionCosts | None = None,
    ) -> None:
        self.graph, self.mesh, self.say = graph, mesh, say
        prices, costs = Prices(mesh, hardware), costs or OptionCosts(mesh, hardware)
        rounds = _rounds(graph, mesh, not isinstance(hardware, GridHardware))
        self.menus = [Menus(prices, costs, free, hidden) for free, hidden in rounds]
        self._pairs = set(combinations(mesh.axes, 2))
        self._limited: _Solved | None = None

    def free(self) -> Picks:
        """The cheapest options, whatever memory they take."""
        _, solution, round = self._in_rounds(Folded(Network(self.graph)), None)
        return _picks(round, [solution.labels[c] for c in round.folded.classes], solution, 0.0)

    def within(self, limit: float) -> Picks:
        """The cheapest that fit by the solver's count, or else the least peak. Later calls repeat only one round."""
        if self._limited:
            self._limited = _solved(self._limited.round, limit)
        else:
            self._limited = self._in_rounds(Folded(Network(self.graph, limit * _NEGLIGIBLE)), limit)
        _, solution, round = self._limited
        labels, whole = [solution.labels[c] for c in round.folded.classes], round.unfolded(limit)
        if solution.fits and len(labels) > len(solution.labels):
            from shardwright.core.solver.limited import polish

            # Some layers may keep what not all of them can.
            labels = polish(
                whole, labels, [np.take(other, round.folded.classes).tolist() for other in solution.tempting]
            )
        assert whole.memory
        return _picks(round, labels, solution._replace(cost=whole.cost(labels)), whole.memory.peak(labels))

    def _in_rounds(self, folded: Folded, limit: float | None) -> _Solved:
        best: _Solved | None = None
        current: dict[int, Option] = {}
        for i, menus in enumerate(self.menus, 1):
            self.say(f"searching{'' if limit is None else ' under the memory limit'}, round {i} of {len(self.menus)}")
            # The axes that are still to come are trusted to split everything evenly.
            later = math.prod(axis.size for axis in self.mesh.axes if axis.name in menus.hidden)
            found = _solved(Round(folded, menus, current), limit and limit * later)
            settled = best and not best.excess and found.solution.cost > best.solution.cost * (1 - _SETTLED)
            if not best or (found.excess, found.solution.cost) < (best.excess, best.solution.cost):
                best, current = None if menus.hidden else found, found.round.options(found.solution.labels)
            if settled and len(folded.firsts) < len(folded.classes) and menus.free in self._pairs:
                break
        assert best
        return best


def _solved(round: Round, limit: float | None) -> _Solved:
    problem = round.problem(limit)
    solution = solve(problem, _STEPS // 3 if round.is_early else _STEPS)
    excess = problem.memory.peak(solution.labels) - problem.memory.limit if problem.memory else 0.0
    return _Solved(max(excess, 0), solution, round)


def _picks(round: Round, labels: Sequence[int], solution: Solution, peak: float) -> Picks:
    network, classes = round.network, round.folded.classes

    def sharding(node: int) -> Sharding | None:
        return round.choices[classes[node]].shardings[labels[node]] if node >= 0 else None

    stages = {
        value: [Stage(leg.uses, sharding(leg.hub), sharding(leg.store), leg.after) for leg in legs]
        for value, legs in network.legs.items()
    }
    options = [round.menus[classes[node]].options[labels[node]] for node in network.node_of]
    return Picks(options, stages, max(1 - solution.bound / solution.cost, 0) if solution.cost else 0.0, peak)


def _rounds(graph: Graph, mesh: Mesh, sub_axes: bool) -> Iterator[tuple[Axes, frozenset[str]]]:
    """The axes that each round places, and the names of those that are not yet planned."""
    axes = mesh.axes
    if len(axes) <= 2 or (len(axes) == 3 and len(graph.sites) <= _FEW_SITES):
        yield axes, frozenset()
    else:
        for i, axis in enumerate(axes):
            yield (axis,), frozenset(later.name for later in axes[i + 1 :])
        for pair in reversed(list(combinations(axes, 2))):
            yield pair, frozenset()
    # An axis is worth cutting in two where a constraint does, or where it would straddle two factors of a reshape.
    majors = {
        i[0].size for kind in graph.kinds.values() for i in kind.rules[0].indices if isinstance(i, tuple) and len(i) > 1
    }
    promised = {axis for kind in graph.kinds.values() if kind.constraint for axis in kind.constraint.sharding.axes}
    for axis in axes if sub_axes else ():
        cuts = {end for a in promised if a.name == axis.name for end in (a.pre, a.pre * a.size)} | majors
        for cut in sorted(cut for cut in cuts if 1 < cut < axis.size and axis.size % cut == 0):
            yield cut_axes([axis], [axis.part(1, cut)]) or (), frozenset()
