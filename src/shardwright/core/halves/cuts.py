"""Find the dimension along which a per-device region is best cut in two, and the ops that can run on a half.

A half has every second row. So it has a share of each device's rows, whatever a collective does to that dimension.
"""

from __future__ import annotations

from collections.abc import Iterator

from shardwright.core.cost import prices
from shardwright.core.fit.builder import Cut
from shardwright.core.fit.cuts import Cutter, OpCut, RegionGraph
from shardwright.core.fit.ops import bytes_of
from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.collectives import COLLECTIVES, transfers_of
from shardwright.core.ir.loops import SCANNED
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.sharding import count
from shardwright.core.target import Hardware

HALVES = 2

# Two halves pay a collective's latency twice. One is *long* if it takes so many times as much as that.
_LONG = 3


def critical_collectives(region: Region, hardware: Hardware) -> dict[Op, float]:
    """The seconds of the long collectives that lie between two long kernels, or between one and a loop's carry."""
    after_kernel = set(region.args[1:])
    for op in region.ops:
        if _is_long_kernel(op) or not after_kernel.isdisjoint(op.operands):
            after_kernel.update(op.results)
    before_kernel = set(region.returns)
    seconds = {}
    for op in reversed(region.ops):
        is_needed = not before_kernel.isdisjoint(op.results) and op.name not in traits.UPDATES_IN_PLACE
        if is_needed or _is_long_kernel(op):
            before_kernel.update(op.inputs)
        if is_needed and op.name in COLLECTIVES and op.operands[0] in after_kernel:
            (transfer,) = transfers_of(op)
            own_s = prices.collective_seconds(hardware, transfer) if transfer.axes else 0.0
            if own_s and own_s > _LONG * prices.link_over(hardware, transfer.axes, transfer.kind).latency_s:
                seconds[op] = own_s
    return seconds


def _is_long_kernel(op: Op) -> bool:
    return op.name in traits.OWN_KERNEL or op.name in CONTROL_FLOW


class HalfCutter(Cutter):
    """Cuts collectives too, and leaves whole what would be slower in halves."""

    def best_cuts(self, region: Region, critical: dict[Op, float]) -> dict[Op, OpCut]:
        """Those that reach most of the `critical` collectives, for the fewest copies. Empty if none gains."""
        graph = RegionGraph(region)
        longest = max(critical, key=critical.__getitem__)
        seed = min(longest.operands[0], longest.result, key=lambda value: value.type.size)
        best: dict[Op, OpCut] = {}
        best_gain_s = 0.0
        for cut in _cuts_of(seed):
            cuts = self.reach(graph, seed, cut)
            hidden_s = sum(seconds for op, seconds in critical.items() if op in cuts)
            gain_s = hidden_s - prices.memory_seconds(self._facts.hardware, _copied_bytes(graph, cuts))
            if gain_s > best_gain_s:
                best = cuts
                best_gain_s = gain_s
        return best

    def reach(self, graph: RegionGraph, seed: Value, cut: Cut) -> dict[Op, OpCut]:
        """The ops that run on halves if `seed` is cut so."""
        reached = self.spread(graph, seed, cut, HALVES, 0)
        return {op: op_cut for op, op_cut in reached.items() if op.name != "sw.barrier" or _passes(op, op_cut)}

    def _cut(self, op: Op, value: Value, cut: Cut, rows: int) -> OpCut | None:
        if op.name in COLLECTIVES:
            return _cut_collective(op, value, cut)
        if op.name in CONTROL_FLOW or _works_on_a_stack(op) or self._builder.is_marked(op):
            return None
        if self._builder.leaves_alone(op, cut.dim):
            return OpCut({op.operands[0]: cut, op.result: cut})
        op_cut = super()._cut(op, value, cut, rows)
        if op_cut and bytes_of(op_cut.partial) > 2 * bytes_of(op_cut.cuts):
            return None  # Joining its operands is cheaper than adding up its results.
        return op_cut


def _cuts_of(value: Value) -> Iterator[Cut]:
    """Not along the last dimension, whose elements must stay next to each other."""
    for dim, size in enumerate(value.shape[:-1]):
        if size % HALVES == 0:
            yield Cut(dim, outer=size // HALVES)


def _passes(barrier: Op, op_cut: OpCut) -> bool:
    """Whether each value leaves as it came. One that stands twice may have been reached only once."""
    pairs = zip(barrier.operands, barrier.results, strict=True)
    return all(op_cut.cuts.get(operand) == op_cut.cuts.get(result) for operand, result in pairs)


def _works_on_a_stack(op: Op) -> bool:
    """Halves of the whole stack would have to be copied."""
    takes_a_part = op.name in traits.COPIES_ELEMENTS and bytes_of(op.operands[:1]) > 4 * bytes_of(op.results)
    return takes_a_part or op.name in traits.UPDATES_IN_PLACE or bool(op.attr(SCANNED))


def _cut_collective(op: Op, value: Value, cut: Cut) -> OpCut | None:
    """The members' number is the major factor of a dimension that is scattered or gathered."""
    (operand,) = op.operands
    kind = COLLECTIVES[op.name]
    scattered = op.attr("dim") if kind == "reduce_scatter" else op.attr("split")
    gathered = op.attr("dim") if kind == "all_gather" else op.attr("concat")
    other = op.result if value is operand else operand
    shrinking, growing = (scattered, gathered) if value is operand else (gathered, scattered)
    members = count(op.attr("axes"))
    outer = cut.outer
    if cut.dim == shrinking:
        if outer % members:
            return None
        outer //= members
    if cut.dim == growing:
        outer *= members
    return OpCut({value: cut, other: cut._replace(outer=outer)})


def _copied_bytes(graph: RegionGraph, cuts: dict[Op, OpCut]) -> float:
    """What long kernels and collectives need joined or cut, and the partial results. Light ops fuse such copies."""

    def cut_in(op: Op | None, value: Value) -> Cut | None:
        return cuts[op].cuts.get(value) if op in cuts else None

    copied: set[Value] = set()
    for op in graph.region.ops:
        if _is_long_kernel(op) or op.name in COLLECTIVES:
            copied.update(x for x in op.inputs if cut_in(op, x) != cut_in(graph.producers.get(x), x))
    return bytes_of(copied) + sum(bytes_of(op_cut.partial) for op_cut in cuts.values())
