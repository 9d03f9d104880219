"""The decisions that a program leaves open, and the values that connect them.

Each op is a *site*. So is each argument, result, loop carry, result of a branch and value behind a barrier: those are
stated as `sw.copy` ops that exist only here. Values made of constants alone are no sites; each user rebuilds them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

from shardwright.core.cost.host_memory import on_host
from shardwright.core.ir import Attrs, Location, Op, Region, Source, Value
from shardwright.core.planner.partial_sums import mixing_sites
from shardwright.core.rules.rule import Rule, rules_for, unsplit
from shardwright.core.sharding import Constraint, count

# What a loop counts for in planning if its trip count is unknown.
ASSUMED_TRIPS = 8
# A value on the host is resharded by way of the device. That crosses PCIe twice, at about an eighth of the rate between
# devices (64 GB/s each way beside 450 on an H100), so in planning it counts as so many reshards.
_HOST_DETOUR = 16


Use = tuple[int, int]  # a site, and which of its operands


class Boundary(NamedTuple):
    """`ties` maps arguments to the results that must get the same sharding. Their constraints must be equal.

    Such an argument is donated, and the result takes its place, unless it is one of those `kept`.
    """

    arguments: Sequence[Constraint]
    results: Sequence[Constraint]
    ties: dict[int, int]
    kept: Collection[int] = ()
    even: bool = True  # whether what the planner chooses there must be even
    from_host: Collection[int] = ()  # the arguments that lie in the host's memory


class Kind:
    """What all ops of one signature share."""

    def __init__(self, op: Op) -> None:
        found = rules_for(op)
        self.op, self.is_fallback = op, not found
        self.rules: Sequence[Rule] = found or (unsplit(op),)
        self.constraint: Constraint | None = op.attr("constraint") if op.name == "sw.copy" else None
        first = self.rules[0]
        self.linear = first.linear
        self.sums = any(loop.reduction == "sum" for rule in self.rules for loop in rule.loops)
        promised = [self.constraint.sharding] if self.constraint else first.pinned[1] if first.pinned else ()
        self.sums |= any(sharding.partial for sharding in promised)
        plain = not (first.flops or first.pinned or op.regions or op.has_effects or self.constraint)
        # Cheap enough, and sure enough to repeat itself, that every user can have its own.
        self.can_rebuild = bool(found) and plain and len(op.results) == 1 and op.name != "stablehlo.rng"


class Site(NamedTuple):
    op: Op
    kind: Kind
    trips: float
    passing: bool  # whether partial sums may reach it, and so options that pass them on are worth having
    tiles: int  # the fewest tiles into which an option may cut the result


class Graph:
    def __init__(self, body: Region, boundary: Boundary) -> None:
        self.sites: list[Site] = []
        self.makers: dict[Value, tuple[int, int]] = {}  # the site, and which of its results
        self.uses: dict[Value, list[tuple[int, int]]] = defaultdict(list)
        self.trips: dict[Value, float] = {}
        self.anchors: dict[int, Sequence[Op | Region]] = {}  # the op, or the region's end, that takes a slot's operands
        self.body, self.replaced = body, {i: r for i, r in boundary.ties.items() if i not in boundary.kept}
        self.constants: dict[Value, tuple[Op, Kind]] = {}
        self.kinds: dict[Hashable, Kind] = {}
        self._partial: set[Value] = set()
        self._tiles = {
            arg: count(sum(c.sharding.dims, ())) for arg, c in zip(body.args, boundary.arguments, strict=True)
        }
        self._partial.update(arg for arg, c in zip(body.args, boundary.arguments, strict=True) if c.sharding.partial)
        self._region(body, 1.0)
        self.exits: dict[int, int] = {}  # the site of each result
        for i, (arg, constraint) in enumerate(zip(body.args, boundary.arguments, strict=True)):
            tied = [boundary.ties[i]] if i in boundary.ties else []
            self.exits.update(dict.fromkeys(tied, len(self.sites)))
            self._slot([body.returns[r] for r in tied], [body], [arg], 1.0, _on_boundary(constraint, boundary))
        for r, (value, constraint) in enumerate(zip(body.returns, boundary.results, strict=True)):
            if r not in self.exits:
                self.exits[r] = len(self.sites)
                self._slot([value], [body], [], 1.0, _on_boundary(constraint, boundary))
        self.host = on_host(body, [body.args[i] for i in boundary.from_host])
        for value in self.host & self.trips.keys():
            self.trips[value] *= _HOST_DETOUR
        for s in mixing_sites(self):
            self.sites[s] = self.sites[s]._replace(passing=False)

    def _kind(self, op: Op) -> Kind:
        key = op.signature()
        if (kind := self.kinds.get(key)) is None:
            kind = self.kinds[key] = Kind(op)
        return kind

    def _region(self, region: Region, trips: float) -> None:
        constants = self.constants
        for op in region.ops:
            if op.name == "stablehlo.while":
                self._loop(op, trips)
            elif op.name == "stablehlo.case":
                self._slot(op.operands, [op], [], trips)
                for branch in op.regions:
                    self._region(branch, trips)
                for i, result in enumerate(op.results):
                    returns = [branch.returns[i] for branch in op.regions]
                    self._slot(returns, op.regions, [result], trips, location=op.location)
            elif op.name == "stablehlo.optimization_barrier":
                for operand, result in zip(op.operands, op.results, strict=True):
                    self._slot([operand], [op], [result], trips, location=op.location)
            elif (kind := self._kind(op)).can_rebuild and all(map(constants.__contains__, op.operands)):
                constants[op.results[0]] = op, kind
            else:
                self._add(op, kind, trips)

    def _loop(self, op: Op, trips: float) -> None:
        (cond, body), inner = op.regions, trips * max(op.attr("sw.trips", ASSUMED_TRIPS), 1)
        self._partial.update(body.args)
        for region in op.regions:
            self._region(region, inner)
        self._slot(cond.returns, [cond], [], inner)
        for init, last, *results in zip(op.operands, body.returns, op.results, cond.args, body.args, strict=True):
            self._slot([init, last], [op, body], results, trips, location=op.location)
            self.trips.update(dict.fromkeys(results[1:], inner))

    def _slot(
        self,
        operands: Sequence[Value],
        anchors: Sequence[Op | Region],
        results: Sequence[Value],
        trips: float,
        attrs: Attrs = (),
        location: Location = Source,
    ) -> None:
        op = Op("sw.copy", tuple(operands), tuple(results), attrs, (), location)
        self.anchors[len(self.sites)] = anchors
        self._add(op, self._kind(op), trips)

    def _add(self, op: Op, kind: Kind, trips: float) -> None:
        site, planned = len(self.sites), []
        for i, operand in enumerate(op.operands):
            if operand not in self.constants:
                self.uses[operand].append((site, i))
                planned.append(operand)
                if self.trips.get(operand, trips) < trips:  # It comes from around a loop, and is resharded inside.
                    self.trips[operand] = trips
        for i, result in enumerate(op.results):
            self.makers[result], self.trips[result] = (site, i), trips
        passing = bool(op.results) and not kind.constraint and any(op.operands[i] in self._partial for i in kind.linear)
        if passing or kind.sums:
            self._partial.update(op.results)
        tiles = 1
        if (
            len(planned) == len(op.results) == 1
            and planned[0] in self._tiles
            and planned[0].type.size == op.result.type.size
        ):
            # A loop that takes a layer at a time from a stack gathers that layer, and never the whole stack.
            self._tiles[op.result] = self._tiles[planned[0]]
            tiles = self._tiles[op.result] if op.attr("stacked") else 1
        self.sites.append(Site(op, kind, trips, passing, tiles))


def _on_boundary(constraint: Constraint, boundary: Boundary) -> Attrs:
    return ("constraint", constraint), ("boundary", boundary.even)
