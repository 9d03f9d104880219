"""When each value of the one-device program is made and used, counted in ops. The search counts memory by this."""

from __future__ import annotations

from typing import NamedTuple

from shardwright.core.cost.memory import fused_values
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.planner.graph import Anchor, Graph
from shardwright.core.planner.sites import Use

# A value may be resharded to wait between two uses if so many ops pass, or so many that are heavy, as matmuls are.
_LONG_WAIT_OPS = 64
_LONG_WAIT_HEAVY_OPS = 2


class Birth(NamedTuple):
    time: int
    op: Op | None  # None for a region's argument
    inside: Op | None  # the loop or branch around it


class Span(NamedTuple):
    """Uses of a value with no long wait between them, the times of the first and the last, and the last op."""

    uses: list[Use]
    first: int = 0
    last: int = 0
    op: Op | None = None


class _Touch(NamedTuple):
    """A value is used, or without a `use` it is made."""

    time: int
    use: Use | None
    anchor: Anchor


class Lifetimes:
    """
    Attributes:
        time: when an op starts, or a region ends.
        end_time: when a loop or a branch ends.
        fused: the values that are never stored.
        last_read: when a value is last read, also by way of fused ones.
        invariants: the values for which `spans` has found long waits inside a trip of a loop, each with that loop. Like
            an argument, such a value stays as it is while copies of it come and go.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.time: dict[Anchor, int] = {}
        self.end_time: dict[Op, int] = {}
        self.births: dict[Value, Birth] = {}
        self.fused: set[Value] = set()
        self.last_read: dict[Value, int] = {}
        self.invariants: dict[Value, Op] = {}
        self._inside: dict[Anchor, Op | None] = {}
        self._heavy = {site.op for site in graph.sites if site.kind.rules[0].flops}
        self._heavy_so_far = [0]  # for each time
        self._visit(graph.body, None)
        self.end = len(self._heavy_so_far)

    def time_of(self, use: Use) -> int:
        return self.time[self._anchor(use)]

    def spans(self, value: Value, uses: list[Use]) -> list[Span]:
        """The first span starts where the value is made, and may have no uses. An argument's starts at a use."""
        birth = self.births[value]
        places = {self._inside[self._anchor(use)] for use in uses}
        loop = next(iter(places))
        if len(places) == 1 and loop and loop.name == "sw.scan" and self._inside[loop] is birth.inside:
            spans = self._between_waits([self._touch(use, loop) for use in uses])
            if len(spans) > 1:
                self.invariants[value] = loop
                return spans
        touches = [_Touch(birth.time, None, birth.op)] if birth.op else []
        touches += [self._touch(use, birth.inside) for use in uses]
        return self._between_waits(touches, may_wait=places == {birth.inside})

    def _between_waits(self, touches: list[_Touch], may_wait: bool = True) -> list[Span]:
        touches.sort(key=lambda touch: touch.time)
        groups = [[touches[0]]]
        for touch in touches[1:]:
            if may_wait and self._is_long_wait(groups[-1][-1].time, touch.time):
                groups.append([])
            groups[-1].append(touch)
        return list(map(_span, groups))

    def _touch(self, use: Use, home: Op | None) -> _Touch:
        """A use in a loop or a branch that lies inside `home` lasts as long as that does."""
        anchor = self._anchor(use)
        time = self.time[anchor]
        outer = self._inside[anchor]
        while outer is not None and outer is not home:
            anchor = outer
            time = self.end_time[outer]
            outer = self._inside[outer]
        return _Touch(time, use, anchor)

    def _anchor(self, use: Use) -> Anchor:
        anchors = self.graph.anchors.get(use.site)
        return anchors[use.operand] if anchors else self.graph.sites[use.site].op

    def _tick(self, is_heavy: bool = False) -> int:
        self._heavy_so_far.append(self._heavy_so_far[-1] + is_heavy)
        return len(self._heavy_so_far) - 1

    def _is_long_wait(self, start: int, end: int) -> bool:
        heavy_ops = self._heavy_so_far[max(end - 1, 0)] - self._heavy_so_far[start]
        return end - start > _LONG_WAIT_OPS or heavy_ops >= _LONG_WAIT_HEAVY_OPS

    def _visit(self, region: Region, outer: Op | None) -> None:
        now = len(self._heavy_so_far) - 1
        self.births.update(dict.fromkeys(region.args, Birth(now, None, outer)))
        for op in region.ops:
            now = self.time[op] = self._tick(op in self._heavy)
            self._inside[op] = outer
            if op.name in CONTROL_FLOW:
                for inner in op.regions:
                    self._visit(inner, op)
                now = self.end_time[op] = self._tick()
            for value in op.results:
                self.births[value] = Birth(now, op, outer)
        self.time[region] = self._tick()
        self._inside[region] = outer
        self._find_last_reads(region)

    def _find_last_reads(self, region: Region) -> None:
        last_read = self.last_read
        self.fused |= fused_values(region)
        last_read.update(dict.fromkeys(region.returns, self.time[region]))
        for op in reversed(region.ops):
            read_until = self.time[op]
            for value in op.results:
                if value not in self.fused:
                    continue
                if self._is_long_wait(self.time[op], last_read.get(value, 0)):
                    self.fused.remove(value)  # It is stored after all, so that it can be resharded while it waits.
                else:
                    read_until = max(read_until, last_read.get(value, 0))
            for value in op.operands:
                last_read[value] = max(last_read.get(value, 0), read_until)


def _span(touches: list[_Touch]) -> Span:
    last = touches[-1]
    uses = [touch.use for touch in touches if touch.use]
    return Span(uses, touches[0].time, last.time, last.anchor if isinstance(last.anchor, Op) else None)
