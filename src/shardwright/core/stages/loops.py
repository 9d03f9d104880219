"""Find the scans that can be staged: one loop runs in parallel through the whole body, and has the microbatches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from shardwright.core.cost import prices
from shardwright.core.fit.blocks import BLOCKS
from shardwright.core.fit.builder import Cut
from shardwright.core.fit.cuts import Cutter, OpCut, RegionGraph
from shardwright.core.fit.ops import OpFacts, bytes_of, copy_of, producers_in
from shardwright.core.fit.scan_pairs import indices_by_trip
from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.loops import READS_SLICE, SCANNED, TRIPS, WRITES_SLICE, Carry, body_of, carries_of
from shardwright.core.ir.program import LOOPS
from shardwright.core.stages.builder import StageBuilder

_CARRIES_TRIED = 3  # for the dimension of the microbatches, the largest first


@dataclass(frozen=True)
class LayerLoop:
    """A scan whose trips are layers.

    Attributes:
        cut: how it runs on a microbatch. All microbatches together have so many `rows`.
        descends: whether its first trip has the last slice of each stack.
        reads: the ops that take a layer's slice of a stack. Each stage holds only its own slices.
        writes: those that put one, each with its carry. The slices stay where they were made.
        sums: the carries to which each trip only adds. Each stage adds up its own terms.
        travelling: the other carries, which go from stage to stage.
        fixed_s: the time of a trip that every microbatch takes again, as for reading the weights.
    """

    scan: Op
    cut: OpCut
    rows: int
    descends: bool
    reads: list[Op]
    writes: dict[Op, Carry]
    sums: list[Carry]
    travelling: list[Carry]
    fixed_s: float

    @property
    def layers(self) -> int:
        return self.scan.attr(TRIPS)

    @property
    def constrained_axes(self) -> set[str]:
        """The axes that the user's constraints give a job inside a layer."""
        constraints = [op.attr("constraint") for op in body_of(self.scan).walk()]
        return {axis.name for constraint in constraints if constraint for axis in constraint.sharding.axes}


def with_broadcasts_inside(region: Region) -> Region:
    """Each scan repeats for itself what it took repeated from around it. Or every stage would hold all of that."""
    producers = producers_in(region)

    def broadcast_for(value: Value) -> Op | None:
        op = producers.get(value)
        if op and op.name == "sw.copy" and not op.attrs:
            return broadcast_for(op.operands[0])
        return op if op and op.name in traits.BROADCASTS and value.known is None else None

    def inside(body: Region) -> Region:
        names: dict[Value, Value] = {}
        ops: list[Op] = []

        def sink(value: Value) -> Value:
            if value not in names and (op := broadcast_for(value)):
                ops.append(copy_of(op.with_operands([sink(operand) for operand in op.operands]), {}))
                names[value] = ops[-1].result
            return names.get(value, value)

        stacks = {op.operands[0] for op in body.walk() if op.attr(SCANNED) == READS_SLICE}
        for value in body.captures():
            if value not in stacks:
                sink(value)
        body = body.renamed(names)
        return with_broadcasts_inside(body.with_ops((*ops, *body.ops)))

    return region.with_ops(op.map_control_flow(inside) if op.name == "sw.scan" else op for op in region.ops)


class LoopFinder:
    def __init__(self, cutter: Cutter, facts: OpFacts, builder: StageBuilder) -> None:
        self._cutter = cutter
        self._facts = facts
        self._builder = builder

    def find(self, region: Region, runs: int = 1) -> Iterator[tuple[LayerLoop, int]]:
        """At any depth of other loops, each with how often it runs."""
        for op in region.ops:
            if loop := self._as_layers(op):
                yield loop, runs
            elif op.name in LOOPS:
                yield from self.find(body_of(op), runs * op.attr(TRIPS, 1))

    def _as_layers(self, scan: Op) -> LayerLoop | None:
        """An idle stage computes too, and throws its results away. So all that is in the scan must be repeatable."""
        if scan.name != "sw.scan" or scan.attr(TRIPS, 0) < 2 or scan.attr(BLOCKS) or not self._facts.can_repeat(scan):
            return None
        indices = indices_by_trip(scan, self._builder, self._counters(scan))
        ascending = np.arange(scan.attr(TRIPS))
        up = self._slicing_ops(scan, {value for value, own in indices.items() if np.array_equal(own, ascending)})
        down = self._slicing_ops(
            scan, {value for value, own in indices.items() if np.array_equal(own, ascending[::-1])}
        )
        slicing = max(up, down, key=lambda ops: bytes_of(op.operands[0] for op in ops))
        reads = [op for op in slicing if op.attr(SCANNED) == READS_SLICE]
        if not reads:
            return None
        by_argument = {carry.argument: carry for carry in carries_of(scan)}
        writes = {op: by_argument[op.operands[0]] for op in slicing if op not in reads}
        others = [carry for carry in carries_of(scan) if carry not in writes.values()]
        cuts = list(self._cuts(scan, others, [op.operands[0] for op in reads] + [c.result for c in writes.values()]))
        if not cuts:
            return None
        cut, rows = min(cuts, key=lambda found: (self._fixed_seconds(scan, found[0]), -found[1]))
        sums = self._sums(scan, [carry for carry in others if carry.result in cut.partial])
        travelling = [carry for carry in others if carry not in sums]
        fixed_s = self._fixed_seconds(scan, cut)
        return LayerLoop(scan, cut, rows, slicing is down, reads, writes, sums, travelling, fixed_s)

    def _counters(self, scan: Op) -> dict[Value, np.ndarray]:
        """The carries that go in step with the counter, as the index of a `fori_loop` does."""
        producers = producers_in(body_of(scan))
        counters = {}
        for carry in carries_of(scan):
            add = producers.get(carry.next)
            is_counted = add and self._builder.is_sum(add) and add.operands[0] is carry.argument
            if add and is_counted and carry.argument.type.dtype in ("i32", "i64") and not carry.argument.rank:
                start, step = carry.init.known, add.operands[1].known
                if start is not None and step is not None:
                    counters[carry.argument] = int(start) + int(step) * np.arange(scan.attr(TRIPS))
        return counters

    def _slicing_ops(self, scan: Op, indices: set[Value]) -> list[Op]:
        """Those that read or write one whole slice at one of `indices`, in a stack with a slice for each trip."""
        found = []
        for op in body_of(scan).ops:
            if op.attr(SCANNED) and self._builder.is_plain_slice(op):
                is_write = op.attr(SCANNED) == WRITES_SLICE
                piece, index = op.operands[1:3] if is_write else (op.result, op.operands[1])
                is_whole = piece.shape[0] == 1 and op.operands[0].shape == (scan.attr(TRIPS), *piece.shape[1:])
                if is_whole and index in indices:
                    found.append(op)
        return found

    def _cuts(self, scan: Op, carries: list[Carry], stacks: list[Value]) -> Iterator[tuple[OpCut, int]]:
        graph = RegionGraph(Region((), (scan,), ()))
        for carry in sorted(carries, key=lambda carry: -carry.result.type.bytes)[:_CARRIES_TRIED]:
            for dim, rows in enumerate(carry.result.shape):
                cut = self._cutter.spread(graph, carry.result, Cut(dim), rows, 0).get(scan) if rows > 1 else None
                if cut and all(cut.cuts[stack].dim for stack in stacks if stack in cut.cuts):
                    yield cut, rows

    def _fixed_seconds(self, scan: Op, cut: OpCut) -> float:
        seconds = 0.0
        for op in body_of(scan).ops:
            if op not in cut.body:
                seconds += self._facts.seconds(op)
            else:
                own = cut.body[op]
                read = bytes_of(value for value in op.inputs if value not in own.cuts and value.known is None)
                seconds += prices.memory_seconds(self._facts.hardware, read + 3 * bytes_of(own.partial))
        return seconds

    def _sums(self, scan: Op, partial: list[Carry]) -> list[Carry]:
        body = body_of(scan)
        producers = producers_in(body)
        uses = Counter([value for op in body.ops for value in op.inputs] + list(body.returns))

        def is_only_added_to(carry: Carry) -> bool:
            add = producers.get(carry.next)
            is_added_to = add is not None and self._builder.is_sum(add) and carry.argument in add.operands
            return is_added_to and uses[carry.argument] == uses[carry.next] == 1

        return list(filter(is_only_added_to, partial))
