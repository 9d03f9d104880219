"""The cost search. It places the mesh's axes in rounds, and the solver labels the cost graph once in each."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from shardwright.core.ir import Value
from shardwright.core.planner.candidates import CandidateGenerator, Habits, RoundAxes, has_few_placements
from shardwright.core.planner.cost_graph import CostGraph
from shardwright.core.planner.decisions import Assignment, Times, UseGroup
from shardwright.core.planner.graph import Graph
from shardwright.core.planner.hiding import hideable_values
from shardwright.core.planner.merged_graph import MergedGraph
from shardwright.core.planner.option_costs import OptionCosts, risk_seconds
from shardwright.core.planner.reshard_costs import ReshardCosts
from shardwright.core.planner.round import Round
from shardwright.core.rules import Option
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.sharding import Mesh, Sharding, count, cut_axes
from shardwright.core.solver import Solution, solve

# Up to this many sites, three axes are placed at once. The options of an op grow sevenfold with the third.
_FEW_SITES = 12
# Values that take less than this share of the limit, even whole, are left out of the solver's count of memory.
_NEGLIGIBLE_MEMORY = 1e-4
# A round over two axes that gains less than this share is *fruitless*.
_NEGLIGIBLE_GAIN = 0.01
# Past so many sites, a round over two axes takes about a second.
_MANY_SITES = 500
# Past so many groups it takes five, and seldom gains a hundredth. That is too much where another plan is at hand.
_MANY_GROUPS = 5000
# The solver's steps under a limit; and in a round whose result later axes will overturn in part.
_STEPS = 24
_EARLY_STEPS = 8


class _SolvedRound(NamedTuple):
    round: Round
    solution: Solution
    excess_bytes: float  # over the limit

    @property
    def rank(self) -> tuple[float, float]:
        """The lower the better."""
        return self.excess_bytes, self.solution.cost

    @property
    def options(self) -> dict[int, Option]:
        return self.round.options(self.solution.labels)

    @property
    def labels_of_nodes(self) -> list[int]:
        return _labels_of_nodes(self.round.merged, self.solution.labels)

    @property
    def times(self) -> Times:
        return self.round.times(self.labels_of_nodes)


class _Graphs:
    """The cost graphs of one program, with memory and without. All of its searches share them."""

    def __init__(self, graph: Graph, hideable: Collection[Value]) -> None:
        self.hideable = hideable
        self._graph = graph
        self._merged: dict[bool, MergedGraph] = {}

    def merged(self, limit: float | None) -> MergedGraph:
        """The first limit that is given decides which values are too small to count."""
        is_limited = limit is not None
        if is_limited not in self._merged:
            counted_above = None if limit is None else limit * _NEGLIGIBLE_MEMORY
            self._merged[is_limited] = MergedGraph(CostGraph(self._graph, counted_above, self.hideable))
        return self._merged[is_limited]


class Search:
    """`builder` writes the local programs that are priced. `report` is told what the search is doing.

    The rounds that move two axes or parts are left out if they could not bring the plan down to the time `rival_s`.
    """

    def __init__(
        self, graph: Graph, builder: TileBuilder, report: Callable[[str], object] = str, rival_s: float = math.inf
    ) -> None:
        self._rival_s = rival_s
        machine = builder.machine
        self._graph = graph
        self._mesh = machine.mesh
        self._report = report
        rounds = list(_rounds_over_axes(graph, machine.mesh))
        if machine.target.has_sub_axes:
            rounds += _rounds_over_sub_axes(graph, machine.mesh)
        option_costs = OptionCosts(builder, risk_seconds(graph.sites, machine))
        reshard_costs = ReshardCosts(machine)
        habits = Habits.of(graph.kinds.values(), machine.mesh)
        self._generators = [CandidateGenerator(option_costs, reshard_costs, axes, habits) for axes in rounds]
        self._graphs = _Graphs(graph, hideable_values(graph) if machine.can_overlap else ())
        self._placed: dict[float | None, _SolvedRound] = {}  # by the limit
        self._best_limited: Round | None = None
        self._exposed_share = 1.0
        self._start: Assignment | None = None

    @property
    def starts_under_a_limit(self) -> bool:
        return self._start is not None and self._start.peak > 0

    @property
    def is_slow(self) -> bool:
        """Whether it places the axes of a large program one by one."""
        return len(self._graph.sites) > _MANY_SITES and bool(self._generators[0].axes.postponed)

    def with_exposed_share(self, share: float) -> Search | None:
        """A search that counts only this share of the reshards that compute could hide, if there are any."""
        search = self._with_same_prices()
        search._exposed_share = share
        return search if self._graphs.hideable else None

    def with_windows(self) -> Search | None:
        """A search that also offers the strategies which hide their own transfers, unless this one does."""
        has_any = any(rule.overlaps for kind in self._graph.kinds.values() for rule in kind.rules)
        if not has_any or self._generators[0].offers_windows:
            return None
        search = self._with_same_prices()
        search._generators = [generator.with_windows() for generator in self._generators]
        return search

    def starting_from(self, assignment: Assignment, exposed_s: Mapping[str, float]) -> Search:
        """If this search is slow, one that moves only the two axes of `assignment` that are longest waited for.

        Windows make any search in rounds slow, since each of their options is priced by writing it.
        """
        first = self._generators[0]
        if not (self.is_slow or (first.offers_windows and first.axes.postponed)):
            return self
        worst = sorted(self._mesh.axes, key=lambda axis: -exposed_s.get(axis.name, 0.0))[:2]
        by_axes = {generator.axes: generator for generator in self._generators}
        search = self._with_same_prices()
        search._start = assignment
        search._generators = [by_axes[RoundAxes((axis,))] for axis in worst]
        return search

    def _with_same_prices(self) -> Search:
        search = copy.copy(self)
        search._placed = {}
        search._best_limited = None
        return search

    def first_placement(self) -> Assignment:
        """Once each axis has a place, whatever memory that takes. It shows roughly what `unlimited` would find."""
        return _as_it_is(self._place(None))

    def first_times(self, limit: float | None) -> Times:
        """Those of the options once each axis has a place. The search will go on from there."""
        return self._place(limit).times

    def unlimited(self) -> Assignment:
        """The cheapest options, whatever memory they take."""
        return _as_it_is(self._solve_rounds(None))

    def within(self, limit: float) -> Assignment:
        """The cheapest that fit by the solver's count, or else the least peak.

        Later calls repeat only the best round, if its axes alone can make the plan fit.
        """
        if self._best_limited:
            best = _solve_round(self._best_limited, limit)
            if best.excess_bytes and len(self._generators) > 1:
                best = min(best, self._solve_rounds(limit), key=lambda solved: solved.rank)
        else:
            best = self._solve_rounds(limit)
        self._best_limited = best.round
        merged = best.round.merged
        problem = best.round.unmerged_problem(limit)
        labels = best.labels_of_nodes
        if best.solution.fits and merged.is_merged:
            from shardwright.core.solver.limited import polish  # Numba takes a second to load.

            # Some layers may keep what not all of them can.
            labels = polish(problem, labels, [_labels_of_nodes(merged, other) for other in best.solution.tempting])
        assert problem.memory
        gap = _gap(problem.cost(labels), best.solution.bound)
        return _assignment(best.round, labels, gap, problem.memory.peak(labels))

    def _place(self, limit: float | None) -> _SolvedRound:
        """The rounds until each axis has a place."""
        if limit not in self._placed:
            merged = self._graphs.merged(limit)
            current: dict[int, Option] = {}
            if self._start:
                nodes = enumerate(merged.representatives)
                current = {group: self._start.options[node.site] for group, node in nodes if node.value is None}
            for number in range(self._placing_rounds):
                solved = self._solve(number, merged, current, limit)
                current = solved.options
            self._placed[limit] = solved
        return self._placed[limit]

    def _solve_rounds(self, limit: float | None) -> _SolvedRound:
        best = self._place(limit)
        merged = best.round.merged
        patience = self._patience(merged)
        fruitless = 0
        for number in range(self._placing_rounds, len(self._generators)):
            axes = self._generators[number].axes
            is_over_a_pair = self._is_over_a_pair(axes)
            if (is_over_a_pair and fruitless == patience) or (len(axes.free) > 1 and not self._may_reach_rival(best)):
                continue
            solved = self._solve(number, merged, best.options, limit)
            if is_over_a_pair:
                fruitless = 0 if _is_fruitful(best, solved) else fruitless + 1
            if solved.rank < best.rank:
                best = solved
        return best

    def _solve(
        self, number: int, merged: MergedGraph, current: Mapping[int, Option], limit: float | None
    ) -> _SolvedRound:
        doing = "searching" if limit is None else "searching under the memory limit"
        self._report(f"{doing}, round {number + 1} of {len(self._generators)}")
        generator = self._generators[number]
        round = Round(merged, generator, current, self._exposed_share)
        return _solve_round(round, self._limit_in(generator.axes, limit))

    @property
    def _placing_rounds(self) -> int:
        return 1 + sum(bool(generator.axes.postponed) for generator in self._generators)

    def _limit_in(self, axes: RoundAxes, limit: float | None) -> float | None:
        """The axes that are still to come are trusted to split everything evenly."""
        if limit is None:
            return None
        return limit * math.prod(axis.size for axis in self._mesh.axes if axis.name in axes.postponed)

    def _patience(self, merged: MergedGraph) -> int:
        """After so many fruitless rounds in a row, the other pairs are passed over."""
        axes = len(self._mesh.axes)
        if len(merged.representatives) > _MANY_GROUPS and self._rival_s < math.inf:
            return 0
        if len(self._graph.sites) > _MANY_SITES:
            return max(axes - 3, 1) if self._rival_s == math.inf else 1
        return max(axes - 2, 1) if merged.is_merged else axes

    def _may_reach_rival(self, solved: _SolvedRound) -> bool:
        return self._rival_s == math.inf or solved.times.may_reach(self._rival_s)

    def _is_over_a_pair(self, axes: RoundAxes) -> bool:
        return len({axis.name for axis in axes.free}) == 2


def _is_fruitful(best: _SolvedRound, latest: _SolvedRound) -> bool:
    """While nothing fits, every round is worth trying."""
    return best.excess_bytes > 0 or latest.solution.cost <= best.solution.cost * (1 - _NEGLIGIBLE_GAIN)


def _solve_round(round: Round, limit: float | None) -> _SolvedRound:
    problem = round.problem(limit)
    solution = solve(problem, _EARLY_STEPS if round.axes.postponed else _STEPS)
    excess = problem.memory.peak(solution.labels) - problem.memory.limit if problem.memory else 0.0
    return _SolvedRound(round, solution, max(excess, 0))


def _labels_of_nodes(merged: MergedGraph, labels_of_groups: Sequence[int]) -> list[int]:
    return [labels_of_groups[group] for group in merged.group_of]


def _gap(cost: float, bound: float) -> float:
    return max(1 - bound / cost, 0) if cost else 0.0


def _as_it_is(solved: _SolvedRound) -> Assignment:
    """Of a round without a limit."""
    return _assignment(solved.round, solved.labels_of_nodes, _gap(solved.solution.cost, solved.solution.bound), 0.0)


def _assignment(round: Round, labels: Sequence[int], gap: float, peak: float) -> Assignment:
    """`labels` has one for each node of the cost graph."""
    graph = round.merged.graph

    def sharding(node: int | None) -> Sharding | None:
        return None if node is None else round.sharding_at(node, labels[node])

    use_groups = {
        value: [UseGroup(span.uses, sharding(hub), sharding(store), span.op) for span, hub, store in served]
        for value, served in graph.served.items()
    }
    options = [round.option_at(node, labels[node]) for node in graph.node_of]
    return Assignment(options, use_groups, gap, peak, round.times(labels))


def _rounds_over_axes(graph: Graph, mesh: Mesh) -> Iterator[RoundAxes]:
    """All axes at once if there are few. Otherwise one at a time, each again beside the rest, and then pairs."""
    axes = mesh.axes
    has_few_axes = len(axes) <= 2 or (len(axes) == 3 and len(graph.sites) <= _FEW_SITES)
    if has_few_axes and all(has_few_placements(kind, len(axes)) for kind in graph.kinds.values()):
        yield RoundAxes(axes)
        return
    # The axes and the pairs that span the most devices have the most to gain.
    by_size = sorted(axes, key=lambda axis: -axis.size)
    for i, axis in enumerate(by_size):
        yield RoundAxes((axis,), frozenset(later.name for later in by_size[i + 1 :]))
    for axis in by_size[:-1]:
        yield RoundAxes((axis,))
    for pair in sorted(combinations(by_size, 2), key=count, reverse=True):
        yield RoundAxes(pair)


def _rounds_over_sub_axes(graph: Graph, mesh: Mesh) -> Iterator[RoundAxes]:
    """An axis is worth cutting in two where a constraint does, or where it would straddle two factors of a reshape."""
    kinds = graph.kinds.values()
    indices = [index for kind in kinds for index in kind.rules[0].indices]
    major_factors = {index[0].size for index in indices if isinstance(index, tuple) and len(index) > 1}
    promised = {axis for kind in kinds if kind.constraint for axis in kind.constraint.sharding.axes}
    for axis in mesh.axes:
        promised_cuts = {end for p in promised if p.name == axis.name for end in (p.pre, p.pre * p.size)}
        for cut in sorted(promised_cuts | major_factors):
            if 1 < cut < axis.size and axis.size % cut == 0:
                yield RoundAxes(cut_axes([axis], [axis.part(1, cut)]) or ())
