"""When each value is made and used, counted in ops; and the stages into which long waits cut its uses."""

from __future__ import annotations

from itertools import pairwise
from typing import NamedTuple

from shardwright.core.cost.memory import folded
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.planner.graph import Graph, Use

# A wait is long if so many ops pass, or so many that are heavy, as matmuls are.
_LONG_OPS, _LONG_HEAVY = 64, 2


class Span(NamedTuple):
    """Uses that lie close together, the times of the first and the last, and the op that ends them."""

    uses: list[Use]
    first: int
    last: int
    op: Op | None


class Timeline:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.when: dict[Op | Region, int] = {}  # an op starts, or a region ends
        self.ends: dict[Op, int] = {}  # of loops and branches
        self.inside: dict[Op | Region, Op | None] = {}
        self.born: dict[Value, tuple[int, Op | None, Op | None]] = {}  # the time, the op, and the op around it
        self.folded: set[Value] = set()
        self.read: dict[Value, int] = {}  # when it is last read, also by way of folded values
        self._heavy = {site.op for site in graph.sites if site.kind.rules[0].flops}
        self._passed = [0]  # for each time, the heavy ops so far
        self._walk(graph.body, None)
        self.end = len(self._passed)

    def _tick(self, heavy: bool = False) -> int:
        self._passed.append(self._passed[-1] + heavy)
        return len(self._passed) - 1

    def _walk(self, region: Region, outer: Op | None) -> None:
        self.born.update(dict.fromkeys(region.args, (len(self._passed) - 1, None, outer)))
        for op in region.ops:
            self.when[op] = time = self._tick(op in self._heavy)
            self.inside[op] = outer
            if op.name in CONTROL_FLOW:
                for inner in op.regions:
                    self._walk(inner, op)
                self.ends[op] = time = self._tick()
            for value in op.results:
                self.born[value] = time, op, outer
        self.when[region], self.inside[region] = self._tick(), outer
        self.folded |= folded(region)
        self.read.update(dict.fromkeys(region.returns, self.when[region]))
        for op in reversed(region.ops):
            # One that waits long is stored after all, so that it can be resharded first.
            self.folded -= {v for v in op.results if self._is_long(self.when[op], self.read.get(v, 0))}
            later = [self.read.get(v, 0) for v in op.results if v in self.folded]
            for value in op.operands:
                self.read[value] = max(self.read.get(value, 0), self.when[op], *later)

    def _is_long(self, start: int, end: int) -> bool:
        return end - start > _LONG_OPS or self._passed[max(end - 1, 0)] - self._passed[start] >= _LONG_HEAVY

    def anchor(self, use: Use) -> Op | Region:
        anchors = self.graph.anchors.get(use[0])
        return anchors[use[1]] if anchors else self.graph.sites[use[0]].op

    def spans(self, value: Value, uses: list[Use]) -> list[Span]:
        """The first span starts where the value is made, and may have no uses. An argument's starts at a use."""
        born, maker, home = self.born[value]
        events: list[tuple[int, Use | None, Op | Region | None]] = [(born, None, maker)] if maker else []
        nested = False
        for use in uses:
            anchor = self.anchor(use)
            time = self.when[anchor]
            while (outer := self.inside[anchor]) is not home and outer:  # A use in a loop lasts as long as the loop.
                anchor, time, nested = outer, self.ends[outer], True
            events.append((time, use, anchor))
        events.sort(key=lambda event: event[0])
        cuts = [0]
        for i, ((before, _, _), (time, _, _)) in enumerate(pairwise(events), 1):
            if not nested and self._is_long(before, time):
                cuts.append(i)
        parts = (events[start:stop] for start, stop in pairwise([*cuts, len(events)]))
        return [
            Span([use for _, use, _ in part if use], part[0][0], part[-1][0], op if isinstance(op, Op) else None)
            for part in parts
            for op in [part[-1][2]]
        ]
