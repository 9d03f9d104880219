"""Which values can be resharded behind compute, judged from the program for one device.

A value is *early* if no long kernel leads to it, as to a weight: it can be fetched while earlier kernels run. It is
*late* if it leads to none, as a gradient does: it can be reduced while later ones run. All others are on the
critical path.
"""

from __future__ import annotations

from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.loops import Scan
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.planner.graph import Graph


def hideable_values(graph: Graph) -> set[Value]:
    finder = _Finder()
    finder.visit(graph.body, early=set(graph.body.args), needed=set(), repeats=False)
    return finder.hideable - _with_sources(finder.around_loops, graph.body) - graph.host


def _with_sources(stacks: set[Value], body: Region) -> set[Value]:
    """Also what they are cast or copied from, since that could be resharded in their place."""
    found = set(stacks)
    for op in reversed(list(body.walk())) if stacks else ():
        if not _is_long(op) and not found.isdisjoint(op.results):
            found.update(operand for operand in op.operands if operand.type.size == op.results[0].type.size)
    return found


def _is_long(op: Op) -> bool:
    if op.name in CONTROL_FLOW:
        return any(_is_long(inner) for region in op.regions for inner in region.ops)
    return op.name in traits.OWN_KERNEL


def _dependences(op: Op) -> list[tuple[list[Value], list[Value]]]:
    """Inputs, each with the results that depend on them. A weight behind a barrier is still there before its user."""
    if op.name == "sw.barrier":
        return [([operand], [result]) for operand, result in zip(op.operands, op.results, strict=True)]
    return [(list(op.inputs), list(op.results))]


class _Finder:
    def __init__(self) -> None:
        self.hideable: set[Value] = set()
        # A stack is resharded for all trips at once, outside the loop, where there is too little to hide it.
        self.around_loops: set[Value] = set()

    def visit(self, region: Region, early: set[Value], needed: set[Value], repeats: bool) -> None:
        """`early` has the early values from around the region, and `needed` what it returns that is not late.

        If the region `repeats`, the kernels of its other trips can hide a transfer too.
        """
        long = {op for op in region.ops if _is_long(op)}
        if not long:
            return
        for op in region.ops:
            for inputs, results in _dependences(op):
                if op not in long and early.issuperset(inputs):
                    early.update(results)
        kernels_after = 0
        for op in reversed(region.ops):
            kernels_after += op in long
            has_kernel_before = repeats or kernels_after < len(long)
            has_kernel_after = repeats or kernels_after > (op in long)
            self.hideable.update(value for value in op.results if has_kernel_after and value not in needed)
            for inputs, results in _dependences(op):
                if op in long or not needed.isdisjoint(results):
                    needed.update(inputs)
                    self.hideable.update(value for value in inputs if has_kernel_before and value in early)
            if op.name in CONTROL_FLOW:
                self._visit_regions(op)

    def _visit_regions(self, op: Op) -> None:
        for region in op.regions:
            early = set(region.captures())
            needed = set(region.returns)
            if op.name == "sw.scan":
                scan = Scan.of(op)
                early.add(scan.counter)
                needed -= {output.carry.next for output in scan.outputs}
                self.around_loops.update(sliced.stack for sliced in scan.inputs)
            self.visit(region, early, needed, repeats=op.name == "sw.scan")
