"""The cost search. It places the mesh's axes in rounds, and the solver labels the cost graph once in each."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from shardwright.core.ir import Value
from shardwright.core.planner.candidates import CandidateGenerator, Habits, RoundAxes, has_few_placements
from shardwright.core.planner.cost_graph import CostGraph
from shardwright.core.planner.decisions import Assignment, UseGroup
from shardwright.core.planner.graph import Graph
from shardwright.core.planner.hiding import hideable_values
from shardwright.core.planner.merged_graph import MergedGraph
from shardwright.core.planner.option_costs import OptionCosts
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


class Search:
    """`builder` writes the local programs that are priced. `report` is told what the search is doing."""

    def __init__(self, graph: Graph, builder: TileBuilder, report: Callable[[str], object] = str) -> None:
        machine = builder.machine
        self._graph = graph
        self._mesh = machine.mesh
        self._report = report
        rounds = list(_rounds_over_axes(graph, machine.mesh))
        if machine.target.has_sub_axes:
            rounds += _rounds_over_sub_axes(graph, machine.mesh)
        option_costs = OptionCosts(builder)
        reshard_costs = ReshardCosts(machine)
        habits = Habits.of(graph.kinds.values(), machine.mesh)
        self._generators = [CandidateGenerator(option_costs, reshard_costs, axes, habits) for axes in rounds]
        self._best_limited: Round | None = None
        self._exposed_shares: Mapping[Value, float] = {}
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
        search._exposed_shares = dict.fromkeys(hideable_values(self._graph), share)
        return search if search._exposed_shares else None

    def with_windows(self) -> Search | None:
        """A search that also offers the strategies which hide their own transfers, unless this one does."""
        has_any = any(rule.overlaps for kind in self._graph.kinds.values() for rule in kind.rules)
        if not has_any or self._generators[0].offers_windows:
            return None
        search = self._with_same_prices()
        search._generators = [generator.with_windows() for generator in self._generators]
        return search

    def starting_from(self, assignment: Assignment, exposed_s: Mapping[str, float]) -> Search:
        """If this search is slow, one that moves only the two axes of `assignment` that are longest waited for."""
        if not self.is_slow:
            return self
        worst = sorted(self._mesh.axes, key=lambda axis: -exposed_s.get(axis.name, 0.0))[:2]
        by_axes = {generator.axes: generator for generator in self._generators}
        search = self._with_same_prices()
        search._start = assignment
        search._generators = [by_axes[RoundAxes((axis,))] for axis in worst]
        return search

    def first_placement(self) -> Search:
        """A search that stops once each axis has a place. It shows roughly what the whole one would find."""
        search = self._with_same_prices()
        complete = next(i for i, generator in enumerate(self._generators) if not generator.axes.postponed)
        search._generators = self._generators[: complete + 1]
        return search

    def _with_same_prices(self) -> Search:
        search = copy.copy(self)
        search._best_limited = None
        return search

    def unlimited(self) -> Assignment:
        """The cheapest options, whatever memory they take."""
        merged = MergedGraph(CostGraph(self._graph, None, self._exposed_shares))
        best = self._solve_rounds(merged, None)
        labels = _labels_of_nodes(merged, best.solution.labels)
        return _assignment(best.round, labels, _gap(best.solution.cost, best.solution.bound), 0.0)

    def within(self, limit: float) -> Assignment:
        """The cheapest that fit by the solver's count, or else the least peak.

        Later calls repeat only the best round, if its axes alone can make the plan fit.
        """
        if self._best_limited:
            best = _solve_round(self._best_limited, limit)
            if best.excess_bytes and len(self._generators) > 1:
                best = min(best, self._solve_rounds(best.round.merged, limit), key=lambda solved: solved.rank)
        else:
            graph = CostGraph(self._graph, limit * _NEGLIGIBLE_MEMORY, self._exposed_shares)
            best = self._solve_rounds(MergedGraph(graph), limit)
        self._best_limited = best.round
        merged = best.round.merged
        problem = best.round.unmerged_problem(limit)
        labels = _labels_of_nodes(merged, best.solution.labels)
        if best.solution.fits and merged.is_merged:
            from shardwright.core.solver.limited import polish  # Numba takes a second to load.

            # Some layers may keep what not all of them can.
            labels = polish(problem, labels, [_labels_of_nodes(merged, other) for other in best.solution.tempting])
        assert problem.memory
        gap = _gap(problem.cost(labels), best.solution.bound)
        return _assignment(best.round, labels, gap, problem.memory.peak(labels))

    def _solve_rounds(self, merged: MergedGraph, limit: float | None) -> _SolvedRound:
        best: _SolvedRound | None = None  # of the rounds that had all axes
        current: dict[int, Option] = {}
        if self._start:
            nodes = enumerate(merged.representatives)
            current = {group: self._start.options[node.site] for group, node in nodes if node.value is None}
        doing = "searching" if limit is None else "searching under the memory limit"
        patience = self._patience(merged)
        fruitless = 0
        for number, generator in enumerate(self._generators, 1):
            if fruitless == patience and self._is_over_a_pair(generator.axes):
                continue
            self._report(f"{doing}, round {number} of {len(self._generators)}")
            solved = _solve_round(Round(merged, generator, current), self._limit_in(generator.axes, limit))
            if best and self._is_over_a_pair(generator.axes):
                fruitless = 0 if _is_fruitful(best, solved) else fruitless + 1
            if best is None or solved.rank < best.rank:
                current = solved.round.options(solved.solution.labels)
                best = None if generator.axes.postponed else solved
        assert best
        return best

    def _limit_in(self, axes: RoundAxes, limit: float | None) -> float | None:
        """The axes that are still to come are trusted to split everything evenly."""
        if limit is None:
            return None
        return limit * math.prod(axis.size for axis in self._mesh.axes if axis.name in axes.postponed)

    def _patience(self, merged: MergedGraph) -> int:
        """After so many fruitless rounds in a row, the other pairs are passed over."""
        axes = len(self._mesh.axes)
        if len(self._graph.sites) > _MANY_SITES:
            return max(axes - 3, 1)
        return max(axes - 2, 1) if merged.is_merged else axes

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


def _assignment(round: Round, labels: Sequence[int], gap: float, peak: float) -> Assignment:
    """`labels` has one for each node of the cost graph."""
    graph = round.merged.graph

    def sharding(node: int | None) -> Sharding | None:
        return None if node is None else round.sharding_at(node, labels[node])

    use_groups = {
        value: [UseGroup(span.uses, sharding(hub), sharding(store), span.op) for span, hub, store in served]
        for value, served in graph.served.items()
    }
    return Assignment([round.option_at(node, labels[node]) for node in graph.node_of], use_groups, gap, peak)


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
