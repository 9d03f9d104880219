"""The options that a site is offered in one round of the search, with their costs."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.planner.option_costs import OptionCosts
from shardwright.core.planner.reshard_costs import LabelShardings, ReshardCosts
from shardwright.core.planner.sites import OpKind, Site
from shardwright.core.rules import Option, Placement, Rule
from shardwright.core.rules.options import all_options, closest_option, placements
from shardwright.core.sharding import Axes, Sharding, count, cut_axes


class RoundAxes(NamedTuple):
    """In a round the axes `free` may go anywhere, and others stay where they are.

    The axes named in `postponed` wait for a later round, and until then constraints are read without them.
    """

    free: Axes
    postponed: frozenset[str] = frozenset()


class Candidates(NamedTuple):
    """The options of a site. The solver's labels are their positions."""

    options: list[Option]
    seconds: np.ndarray
    operands: list[LabelShardings]
    results: list[LabelShardings]


class CandidateGenerator:
    """Makes the candidates of one round. Sites that are alike get the same object."""

    def __init__(self, option_costs: OptionCosts, reshard_costs: ReshardCosts, axes: RoundAxes) -> None:
        self.option_costs = option_costs
        self.reshard_costs = reshard_costs
        self.axes = axes
        self._machine = reshard_costs.machine
        self._by_current: dict[Hashable, Candidates] = {}
        self._by_bases: dict[Hashable, Candidates] = {}

    def candidates(self, site: Site, current: Option | None) -> Candidates:
        """`current` is the site's option from the rounds before."""
        key = site.key, id(current)
        if key not in self._by_current:
            bases = tuple(self._fixed_part(site.kind, rule, current) for rule in self._rules(site.kind))
            if (site.key, bases) not in self._by_bases:
                self._by_bases[site.key, bases] = self._priced(site, self._options(site, bases))
            self._by_current[key] = self._by_bases[site.key, bases]
        return self._by_current[key]

    def _rules(self, kind: OpKind) -> list[Rule]:
        return [rule for rule in kind.rules if self._machine.hardware.overlap or not rule.overlaps]

    def _fixed_part(self, kind: OpKind, rule: Rule, current: Option | None) -> Placement | None:
        """Where `rule` has the axes that this round leaves alone."""
        if current and current.rule is not rule:
            hints = zip((*rule.results, *rule.operands), current.results + current.operands, strict=True)
            current = closest_option(kind.op, rule, self._machine.mesh, hints)
        if not current:
            return None
        free = {axis.name for axis in self.axes.free}

        def fixed(axes: Axes) -> Axes:
            return tuple(axis for axis in axes if axis.name not in free)

        return Placement(tuple(map(fixed, current.placement.loops)), fixed(current.placement.passing))

    def _options(self, site: Site, bases: Sequence[Placement | None]) -> list[Option]:
        kind = site.kind
        mesh = self._machine.mesh
        if kind.constraint:
            options = list(constrained_options(kind, self.axes, bases[0]))
        else:
            options = []
            for rule, base in zip(self._rules(kind), bases, strict=True):
                options += all_options(kind.op, rule, mesh, self.axes.free, site.may_pass_sums, base)
            if not options:  # The other axes lie where no option is left. Start this site afresh.
                options += all_options(kind.op, kind.rules[0], mesh, self.axes.free, site.may_pass_sums)
        return _with_enough_tiles(options, site.min_tiles) if site.min_tiles > 1 else options

    def _priced(self, site: Site, options: list[Option]) -> Candidates:
        seconds = np.array([site.trips * self.option_costs.seconds(site.kind.op, option) for option in options])
        operands = zip(*[option.operands for option in options], strict=True)
        results = zip(*[option.results for option in options], strict=True)
        numbered = self.reshard_costs.label_shardings
        return Candidates(options, seconds, list(map(numbered, operands)), list(map(numbered, results)))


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
