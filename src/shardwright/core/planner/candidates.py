"""The options that a site is offered in one round of the search, with their costs.

Tables grow with the square of their number, and the solver's work with its cube. So some are left out before anything
is priced: cuts that leave most devices idle; and, where there would be too many, unusual orders of the axes on a loop,
and then changes of several axes at once.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from shardwright.core.planner.option_costs import OptionCosts
from shardwright.core.planner.reshard_costs import LabelShardings, ReshardCosts
from shardwright.core.planner.sites import OpKind, Site
from shardwright.core.planner.sub_axes import options_with_sub_axes
from shardwright.core.rules import Option, Placement, Rule
from shardwright.core.rules.options import closest_option, make_option, placements
from shardwright.core.sharding import Axes, Mesh, Sharding, count, cut_axes
from shardwright.core.sharding.sharding import without_axes

# About the most options that one rule of a site is offered. Two axes on 12 loops come under it, and three on four.
_MAX_PLACEMENTS = 210

# Past so many, the axes on a loop are offered only in their usual order.
_MAX_IN_ANY_ORDER = 60

# A loop is *overcut* if it has more than so many devices for each of its trips.
_MAX_DEVICES_A_TRIP = 8


class RoundAxes(NamedTuple):
    """In a round the axes `free` may go anywhere, and others stay where they are.

    The axes named in `postponed` wait for a later round, and until then constraints are read without them.
    """

    free: Axes
    postponed: frozenset[str] = frozenset()


class _Change(NamedTuple):
    """Some axes that may go anywhere, and for each rule of a site where the others stay."""

    free: Axes
    bases: tuple[Placement | None, ...]
    in_usual_order: bool = False


class Habits(NamedTuple):
    """What the user's constraints show. It may be cheapest to go on so, and such options are never left out."""

    overcuts: bool
    splits_single_elements: bool  # whether one splits a dimension of size 1
    orders: frozenset[tuple[str, str]]  # the usual ones: pairs of axes, of which the first may be the major
    with_sub_axes: Mapping[OpKind, Sequence[Option]]

    @staticmethod
    def of(kinds: Collection[OpKind], mesh: Mesh) -> Habits:
        """Two axes that no constraint puts on one dimension have the order of the mesh."""
        overcuts = False
        splits_single_elements = False
        orders: set[tuple[str, str]] = set()
        for kind in kinds:
            if kind.constraint:
                dims = kind.constraint.sharding.dims
                shape = (kind.op.operands + kind.op.results)[0].shape
                overcuts |= _is_overcut(shape, dims)
                splits_single_elements |= any(axes and size == 1 for size, axes in zip(shape, dims, strict=True))
                orders.update((major.name, minor.name) for axes in dims for major, minor in combinations(axes, 2))
        orders |= {(major, minor) for major, minor in combinations(mesh.names, 2) if (minor, major) not in orders}
        return Habits(overcuts, splits_single_elements, frozenset(orders), options_with_sub_axes(kinds, mesh))

    def is_usual(self, placement: Placement, free: Axes) -> bool:
        """Whether each of the axes `free` lies in its usual order with those on the same loop."""
        for axes in placement.loops:
            for major, minor in combinations(axes, 2):
                is_in_order = (major.name, minor.name) in self.orders or (major.name == minor.name and major < minor)
                if not is_in_order and (major in free or minor in free):
                    return False
        return True


class Candidates(NamedTuple):
    """The options of a site. The solver's labels are their positions."""

    options: list[Option]
    seconds: np.ndarray
    operands: list[LabelShardings]
    results: list[LabelShardings]


class CandidateGenerator:
    """Makes the candidates of one round. Sites that are alike get the same object."""

    def __init__(self, option_costs: OptionCosts, reshard_costs: ReshardCosts, axes: RoundAxes, habits: Habits) -> None:
        self._habits = habits
        self.option_costs = option_costs
        self.reshard_costs = reshard_costs
        self.axes = axes
        self._machine = reshard_costs.machine
        self.offers_windows = self._machine.hardware.overlap
        self._by_current: dict[Hashable, Candidates] = {}
        self._by_changes: dict[Hashable, Candidates] = {}

    def with_windows(self) -> CandidateGenerator:
        generator = CandidateGenerator(self.option_costs, self.reshard_costs, self.axes, self._habits)
        generator.offers_windows = True
        return generator

    def candidates(self, site: Site, current: Option | None) -> Candidates:
        """`current` is the site's option from the rounds before."""
        key = site.key, id(current)
        if key not in self._by_current:
            changes = tuple(self._changes(site.kind, current))
            if (site.key, changes) not in self._by_changes:
                options = {option[:2]: option for change in changes for option in self._options(site, change)}
                self._by_changes[site.key, changes] = self._priced(site, list(options.values()))
            self._by_current[key] = self._by_changes[site.key, changes]
        return self._by_current[key]

    def _changes(self, kind: OpKind, current: Option | None) -> Iterator[_Change]:
        together = self._change(kind, current, tuple(axis for axis in self.axes.free if axis.name not in kind.manual))
        free = len(together.free)
        placed = max(len(base.axes) if base else 0 for base in together.bases)
        if not current or free < 2 or _count_placements(kind, free, placed) <= _MAX_IN_ANY_ORDER:
            yield together
            return
        if has_few_placements(kind, free):
            yield together._replace(in_usual_order=placed > 0)
        # Each axis by itself, which keeps the current option among them.
        for name in dict.fromkeys(axis.name for axis in together.free):
            yield self._change(kind, current, (self._machine.mesh.axis(name),))

    def _change(self, kind: OpKind, current: Option | None, free: Axes) -> _Change:
        return _Change(free, tuple(self._fixed_part(kind, rule, current, free) for rule in self._rules(kind)))

    def _rules(self, kind: OpKind) -> list[Rule]:
        rules = [rule for rule in kind.rules if self.offers_windows or not rule.overlaps]
        return [rule for rule in rules if self._habits.splits_single_elements or not rule.splits_single_elements]

    def _fixed_part(self, kind: OpKind, rule: Rule, current: Option | None, free: Axes) -> Placement | None:
        """Where `rule` has the axes that are not `free`."""
        if current and current.rule is not rule:
            hints = zip((*rule.results, *rule.operands), current.results + current.operands, strict=True)
            current = closest_option(kind.op, rule, self._machine.mesh.with_manual(kind.manual), hints)
        if not current:
            return None
        free_names = {axis.name for axis in free}

        def fixed(axes: Axes) -> Axes:
            return tuple(axis for axis in axes if axis.name not in free_names)

        return Placement(tuple(map(fixed, current.placement.loops)), fixed(current.placement.passing))

    def _options(self, site: Site, change: _Change) -> list[Option]:
        kind = site.kind
        if kind.constraint:
            options = list(constrained_options(kind, self.axes._replace(free=change.free), change.bases[0]))
        else:
            options = []
            for rule, base in zip(self._rules(kind), change.bases, strict=True):
                options += self._options_of_rule(site, rule, change, base)
            if not options:  # The other axes lie where no option is left. Start this site afresh.
                options += self._options_of_rule(site, kind.rules[0], change, None)
            options += self._options_with_sub_axes(kind)
        return _with_enough_tiles(options, site.min_tiles) if site.min_tiles > 1 else options

    def _options_with_sub_axes(self, kind: OpKind) -> list[Option]:
        """They make a round slower, so only those that move several axes or parts at once offer them."""
        free = self.axes.free
        if len(free) < 2 or self.axes.postponed or not self._machine.target.has_sub_axes:
            return []
        return [option for option in self._habits.with_sub_axes.get(kind, ()) if cut_axes(free, option.placement.axes)]

    def _options_of_rule(self, site: Site, rule: Rule, change: _Change, base: Placement | None) -> Iterator[Option]:
        mesh = self._machine.mesh.with_manual(site.kind.manual)
        sizes = [loop.size for loop in rule.loops]
        may_overcut = self._habits.overcuts or mesh.size <= _MAX_DEVICES_A_TRIP * min(sizes, default=1)
        base = base or Placement.empty(len(sizes))
        for placement in placements(base, change.free, site.may_pass_sums and bool(rule.linear)):
            if change.in_usual_order and not self._habits.is_usual(placement, change.free):
                continue
            if not may_overcut and _is_overcut(sizes, placement.loops):
                continue
            if option := make_option(site.kind.op, rule, mesh, placement):
                yield option

    def _priced(self, site: Site, options: list[Option]) -> Candidates:
        seconds = np.array([site.trips * self.option_costs.seconds(site.kind.op, option) for option in options])
        seen = list(map(self._without_postponed, options)) if site.kind.is_pinned and self.axes.postponed else options
        operands = zip(*[option.operands for option in seen], strict=True)
        results = zip(*[option.results for option in seen], strict=True)
        numbered = self.reshard_costs.label_shardings
        return Candidates(options, seconds, list(map(numbered, operands)), list(map(numbered, results)))

    def _without_postponed(self, option: Option) -> Option:
        """A pinned sharding is read as a constraint is."""
        shardings = tuple(without_axes(sharding, self.axes.postponed) for sharding in option.shardings)
        return option._replace(operands=shardings[: len(option.operands)], results=shardings[len(option.operands) :])


def has_few_placements(kind: OpKind, free: int) -> bool:
    """Whether a site can be offered every way to place so many axes at once."""
    return free < 2 or _count_placements(kind, free, 0) <= _MAX_PLACEMENTS


def _count_placements(kind: OpKind, free: int, placed: int) -> int:
    """About how many ways there are to add `free` axes to the `placed` ones."""
    loops = len(kind.constraint.open) if kind.constraint else max(len(rule.loops) for rule in kind.rules)
    places = loops + placed + 1
    return math.prod(range(places, places + free))


def _is_overcut(sizes: Sequence[int], splits: Sequence[Axes]) -> bool:
    return any(axes and count(axes) > _MAX_DEVICES_A_TRIP * size for size, axes in zip(sizes, splits, strict=True))


def _with_enough_tiles(options: list[Option], min_tiles: int) -> list[Option]:
    """Those that cut the result into `min_tiles`, or else into as many as this round can."""
    tiles = [count(sum(option.results[0].dims, ())) for option in options]
    enough = min(min_tiles, max(tiles))
    return [option for option, own in zip(options, tiles, strict=True) if own >= enough]


def constrained_options(kind: OpKind, axes: RoundAxes, base: Placement | None = None) -> Iterator[Option]:
    """The options that keep a constraint. Their placements hold what they append to each of its open dimensions."""
    assert kind.constraint
    op = kind.op
    promised = kind.constraint.sharding
    open_dims = sorted(kind.constraint.open)
    shape = (op.operands + op.results)[0].shape

    def planned(some: Axes) -> Axes:
        return tuple(axis for axis in some if axis.name not in axes.postponed)

    taken = promised.axes + kind.constraint.barred
    spare = () if 0 in shape else _unused_parts(axes.free, taken)
    nothing = Placement.empty(len(open_dims))
    for placement in dict.fromkeys([nothing, *placements(base or nothing, spare, False)]):
        added = {dim: more for dim, more in zip(open_dims, placement.loops, strict=True) if more}
        dims = tuple(planned(own) + added.get(dim, ()) for dim, own in enumerate(promised.dims))
        sharding = Sharding.of(promised.mesh, dims, planned(promised.partial), promised.reduction)
        if not op.attr("must_be_even") or all(_is_even(shape[dim], sharding.dims[dim]) for dim in added):
            yield Option(kind.rules[0], placement, (sharding,) * len(op.operands), (sharding,) * len(op.results))


def _unused_parts(axes: Axes, taken: Axes) -> Axes:
    parts = cut_axes(axes, taken) or ()
    return tuple(part for part in parts if not any(map(part.clashes, taken)))


def _is_even(size: int, axes: Axes) -> bool:
    return size % count(axes) == 0 and all(axis.size == axis.full for axis in axes)
