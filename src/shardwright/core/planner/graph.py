"""The sites of a program, and the values that connect them.

A value that is made of constants alone has no site. Each of its users rebuilds it, in the sharding that it wants.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence

from shardwright.core.cost.host_memory import values_on_host
from shardwright.core.cost.memory import Residence
from shardwright.core.ir import Attrs, Location, Op, Region, Source, Value
from shardwright.core.ir.loops import BOUNDS, INDEPENDENT, TRIPS, Scan, body_of, carries_of
from shardwright.core.ir.manual import MANUAL, PORTS, manual_axes_of
from shardwright.core.ir.program import LOOPS
from shardwright.core.planner.boundary import Boundary, tie_by_type
from shardwright.core.planner.partial_sums import sites_that_mix_sums_and_data
from shardwright.core.planner.saved_stacks import tiles_of_saved_stacks
from shardwright.core.planner.sites import Definition, OpKind, Site, Use
from shardwright.core.sharding import Constraint, count

# What a loop counts for in planning if its trip count is unknown.
ASSUMED_TRIPS = 8
# A value on the host is resharded by way of the device. That crosses PCIe twice, at about an eighth of the rate between
# devices (64 GB/s each way beside 450 on an H100), so in planning it counts as so many reshards.
_HOST_DETOUR = 16
# About eight unrolled layers of a transformer, with their backward pass.
_LARGE_ABOVE_SITES = 3000

# What takes an operand of a slot: an op, or the end of a region.
Anchor = Op | Region


class Graph:
    """Sites are named by their positions in `sites`.

    Attributes:
        definitions, uses: where each planned value is made, and where it is read.
        trips: how often a reshard of each planned value would run.
        constants: the op and its kind, for each value that is made of constants alone.
        anchors: for each slot, an anchor for each of its operands.
        carry_sites: the slots of loops' carries.
        exits: the site of each of the program's results.
        host: the values that lie in the host's memory.
        residence: which results take the place of which arguments, and which of those lie on the host.
    """

    def __init__(self, body: Region, boundary: Boundary) -> None:
        self.body = body
        self.sites: list[Site] = []
        self.kinds: dict[Hashable, OpKind] = {}
        self.definitions: dict[Value, Definition] = {}
        self.uses: dict[Value, list[Use]] = defaultdict(list)
        self.trips: dict[Value, float] = {}
        self.constants: dict[Value, tuple[Op, OpKind]] = {}
        self.anchors: dict[int, Sequence[Anchor]] = {}
        self.carry_sites: set[int] = set()
        self.exits: dict[int, int] = {}
        self._manual: frozenset[str] = frozenset()  # the axes of the manual regions around the op that is being added

        ties = tie_by_type(body, boundary, boundary.donated)
        self.residence = Residence(ties.pairs, boundary.host_arguments)
        promises = dict(zip(body.args, ties.arguments, strict=True))
        self._may_be_partial = {arg for arg, promise in promises.items() if promise.sharding.partial}
        # How many tiles an argument is promised to have; and so too what is made of it alone, and is as large.
        self._promised_tiles = {arg: count(sum(promise.sharding.dims, ())) for arg, promise in promises.items()}

        self._add_region(body, 1.0)
        alike = {i: r for i, r in boundary.alike.items() if i not in ties.pairs and r not in ties.pairs.values()}
        self._add_boundary(ties.arguments, ties.results, ties.pairs | alike, boundary.must_be_even)
        self.host = values_on_host(body, boundary.host_arguments)
        for value in self.host & self.trips.keys():
            self.trips[value] *= _HOST_DETOUR
        for s in sites_that_mix_sums_and_data(self.sites, self.uses, self.carry_sites):
            self.sites[s] = self.sites[s]._replace(may_pass_sums=False)

    def keep_saved_stacks_split(self) -> None:
        """For a search that has no memory limit to weigh them against."""
        for stack, tiles in tiles_of_saved_stacks(self.body, self._promised_tiles).items():
            if stack in self.definitions:
                s = self.definitions[stack].site
                self.sites[s] = self.sites[s]._replace(min_tiles=max(tiles, self.sites[s].min_tiles))

    @property
    def is_large(self) -> bool:
        """Whether a plan takes seconds to write out, so that one which would probably be thrown away is not tried."""
        return len(self.sites) > _LARGE_ABOVE_SITES

    @property
    def fallbacks(self) -> list[Op]:
        """The ops that have no rule, so that every device runs all of each."""
        return [site.op for site in self.sites if site.kind.is_fallback]

    def producer(self, value: Value) -> Site:
        return self.sites[self.definitions[value].site]

    def may_take_partial_sums(self, use: Use) -> bool:
        site = self.sites[use.site]
        return site.may_pass_sums and use.operand in site.kind.linear

    def _add_boundary(
        self, arguments: Sequence[Constraint], results: Sequence[Constraint], tied: dict[int, int], must_be_even: bool
    ) -> None:
        """An argument and the result that is tied to it share one slot."""
        body = self.body

        def attrs(constraint: Constraint) -> Attrs:
            return ("constraint", constraint), ("must_be_even", must_be_even)

        for i, (arg, constraint) in enumerate(zip(body.args, arguments, strict=True)):
            returned = []
            if i in tied:
                self.exits[tied[i]] = len(self.sites)
                returned.append(body.returns[tied[i]])
            self._add_slot(returned, [body], [arg], 1.0, attrs=attrs(constraint))
        for r, (value, constraint) in enumerate(zip(body.returns, results, strict=True)):
            if r not in self.exits:
                self.exits[r] = len(self.sites)
                self._add_slot([value], [body], [], 1.0, attrs=attrs(constraint))

    def _add_region(self, region: Region, trips: float) -> None:
        for op in region.ops:
            if op.name in LOOPS:
                self._add_loop(op, trips)
            elif op.name == "sw.case":
                self._add_case(op, trips)
            elif op.name == MANUAL:
                self._add_manual(op, trips)
            elif op.name == "sw.barrier":
                for operand, result in zip(op.operands, op.results, strict=True):
                    self._add_slot([operand], [op], [result], trips, op.location)
            else:
                kind = self._kind_of(op)
                if kind.can_rebuild and all(map(self.constants.__contains__, op.operands)):
                    self.constants[op.results[0]] = op, kind
                else:
                    self._add_site(op, kind, trips)

    def _add_case(self, op: Op, trips: float) -> None:
        self._add_slot(op.operands, [op], [], trips)
        self._add_branches(op, trips)

    def _add_manual(self, op: Op, trips: float) -> None:
        around = self._manual
        self._manual = around | manual_axes_of(op)
        self._add_branches(op, trips)
        self._manual = around

    def _add_branches(self, op: Op, trips: float) -> None:
        for branch in op.regions:
            self._add_region(branch, trips)
        for i, result in enumerate(op.results):
            returned = [branch.returns[i] for branch in op.regions]
            self._add_slot(returned, op.regions, [result], trips, op.location)

    def _add_loop(self, op: Op, trips: float) -> None:
        body = body_of(op)
        carries = carries_of(op)
        inner_trips = trips * max(op.attr(TRIPS, ASSUMED_TRIPS), 1)
        self._may_be_partial.update(carry.argument for carry in carries)
        if op.name == "sw.scan":
            self._add_counter_and_inputs(op, trips)
        # The condition of an independent loop reads its flags as they lie, so there is nothing to choose.
        plans_condition = op.name == "sw.while" and not op.attr(INDEPENDENT)
        for region in op.regions if plans_condition else [body]:
            self._add_region(region, inner_trips)
        if plans_condition:
            condition = op.regions[0]
            self._add_slot(condition.returns, [condition], [], inner_trips)
        for carry in carries:
            inside = [*carry.tested, carry.argument]
            self.carry_sites.add(len(self.sites))
            self._add_slot([carry.init, carry.next], [op, body], [carry.result, *inside], trips, op.location)
            self.trips.update(dict.fromkeys(inside, inner_trips))

    def _add_counter_and_inputs(self, op: Op, trips: float) -> None:
        scan = Scan.of(op)
        self._add_slot(op.operands[:BOUNDS], [op] * BOUNDS, [], trips)
        self._add_slot([], [], [scan.counter], trips, op.location)
        for sliced in scan.inputs:
            # A loop that takes a layer at a time from a stack gathers that layer, and never the whole stack.
            if sliced.stack in self._promised_tiles and sliced.stack in self.definitions:
                s = self.definitions[sliced.stack].site
                self.sites[s] = self.sites[s]._replace(min_tiles=self._promised_tiles[sliced.stack])

    def _add_slot(
        self,
        operands: Sequence[Value],
        anchors: Sequence[Anchor],
        results: Sequence[Value],
        trips: float,
        location: Location = Source,
        attrs: Attrs = (),
    ) -> None:
        op = Op("sw.copy", tuple(operands), tuple(results), attrs, (), location)
        self.anchors[len(self.sites)] = anchors
        self._add_site(op, self._kind_of(op), trips)

    def _kind_of(self, op: Op) -> OpKind:
        manual = self._manual | manual_axes_of(op) if op.name in PORTS else self._manual
        key = op.signature(), manual
        kind = self.kinds.get(key)
        if kind is None:
            kind = self.kinds[key] = OpKind(op, manual)
        return kind

    def _add_site(self, op: Op, kind: OpKind, trips: float) -> None:
        site = len(self.sites)
        planned = []
        for i, operand in enumerate(op.operands):
            if operand in self.constants:
                continue
            self.uses[operand].append(Use(site, i))
            planned.append(operand)
            if self.trips.get(operand, trips) < trips:  # It comes from around a loop, and is resharded inside.
                self.trips[operand] = trips
        for i, result in enumerate(op.results):
            self.definitions[result] = Definition(site, i)
            self.trips[result] = trips
        may_pass_sums = self._may_pass_sums(op, kind)
        if may_pass_sums or kind.may_start_partial_sums:
            self._may_be_partial.update(op.results)
        if len(planned) == len(op.results) == 1:
            self._inherit_tiles(planned[0], op.result)
        self.sites.append(Site(op, kind, trips, may_pass_sums))

    def _may_pass_sums(self, op: Op, kind: OpKind) -> bool:
        if not op.results or kind.constraint:
            return False
        return any(op.operands[i] in self._may_be_partial for i in kind.linear)

    def _inherit_tiles(self, operand: Value, result: Value) -> None:
        if operand in self._promised_tiles and operand.type.size == result.type.size:
            self._promised_tiles[result] = self._promised_tiles[operand]
