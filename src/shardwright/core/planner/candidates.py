"""The options that a site is offered in one round of the search, with their costs."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from shardwright.core.cost.timeline import OptionCosts
from shardwright.core.planner.graph import Kind, Site
from shardwright.core.planner.reshard_costs import Prices, Side
from shardwright.core.rules.options import Option, Placement, follow, options, placements
from shardwright.core.rules.rule import Rule
from shardwright.core.sharding import Axes, Axis, Sharding, count, cut_axes


class Menu(NamedTuple):
    options: list[Option]
    seconds: np.ndarray
    operands: list[Side]
    results: list[Side]


class Menus:
    """In a round, the axes `free` may go anywhere, and others stay where they are. Axes named in `hidden` wait for a
    later round, and until then the constraints are read without them."""

    def __init__(self, prices: Prices, costs: OptionCosts, free: Axes, hidden: frozenset[str]) -> None:
        self.prices, self.costs, self.mesh, self.free, self.hidden = prices, costs, prices.mesh, free, hidden
        self._by_option: dict[Hashable, Menu] = {}
        self._by_base: dict[Hashable, Menu] = {}

    def __call__(self, site: Site, current: Option | None) -> Menu:
        key = (site[1:], id(current))
        if (found := self._by_option.get(key)) is None:
            bases = tuple(self._base(site.kind, rule, current) for rule in self._rules(site.kind))
            if (menu := self._by_base.get((site[1:], bases))) is None:
                menu = self._by_base[site[1:], bases] = self._menu(site, bases)
            found = self._by_option[key] = menu
        return found

    def _rules(self, kind: Kind) -> list[Rule]:
        return [rule for rule in kind.rules if self.prices.hardware.overlap or not rule.overlaps]

    def _base(self, kind: Kind, rule: Rule, current: Option | None) -> Placement:
        if current and current.rule is not rule:
            hints = zip((*rule.results, *rule.operands), current.results + current.operands, strict=True)
            current = follow(kind.op, rule, self.mesh, hints)
        names = {axis.name for axis in self.free}
        return tuple(tuple(a for a in axes if a.name not in names) for axes in current.placement) if current else ()

    def _menu(self, site: Site, bases: tuple[Placement, ...]) -> Menu:
        kind, op = site.kind, site.kind.op
        if kind.constraint:
            found = list(constrained(kind, self.free, bases[0], self.hidden))
        else:
            found = [
                o
                for rule, base in zip(self._rules(kind), bases, strict=True)
                for o in options(op, rule, self.mesh, self.free, site.passing, base)
            ]
            found = found or list(options(op, kind.rules[0], self.mesh, self.free, site.passing))
        if site.tiles > 1:
            most = min(site.tiles, max(count(sum(o.results[0].dims, ())) for o in found))
            found = [o for o in found if count(sum(o.results[0].dims, ())) >= most]
        seconds = np.array([site.trips * self.costs(op, o) for o in found])
        operands, results = (
            [self.prices.side(column) for column in zip(*rows, strict=True)]
            for rows in ([o.operands for o in found], [o.results for o in found])
        )
        return Menu(found, seconds, operands, results)


def constrained(kind: Kind, free: Axes, base: Placement = (), hidden: frozenset[str] = frozenset()) -> Iterator[Option]:
    """The options that keep a constraint. Their placements hold what they append to each open dimension."""
    assert kind.constraint
    op, promised = kind.op, kind.constraint.sharding
    open_dims, value = sorted(kind.constraint.open), (op.operands + op.results)[0]
    taken = promised.axes + kind.constraint.barred

    def visible(axes: Axes) -> Axes:
        return tuple(axis for axis in axes if axis.name not in hidden)

    def spare(axis: Axis) -> bool:
        return not any(map(axis.clashes, taken))

    free = tuple(filter(spare, cut_axes(free, taken) or ())) if value.type.size else ()
    for added in dict.fromkeys(
        [((),) * (len(open_dims) + 1), *placements(base or ((),) * (len(open_dims) + 1), free, False)]
    ):
        extra = dict(zip(open_dims, added, strict=False))
        dims = tuple(visible(axes) + extra.get(d, ()) for d, axes in enumerate(promised.dims))
        sharding = Sharding.of(promised.mesh, dims, visible(promised.partial), promised.reduction)
        grown = [d for d in open_dims if extra[d]]
        # What we choose for the boundary must be something that JAX can hold.
        if op.attr("boundary") and any(
            value.shape[d] % count(dims[d]) or any(a.size < a.full for a in sharding.dims[d]) for d in grown
        ):
            continue
        yield Option(kind.rules[0], added, (sharding,) * len(op.operands), (sharding,) * len(op.results))
