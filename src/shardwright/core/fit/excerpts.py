"""Rewrite a long region place by place, each at the cost of that place alone.

An *excerpt* is a region with some ops and their surroundings. Each long run of other ops is one opaque op in it, a
*gap*, which needs the gap before it and all that is made between the two for ops outside the excerpt.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

from shardwright.core.ir import Op, Region, Source, Type, Value, traits
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.program import CONTROL_FLOW

# The surroundings of an op: the light ops within so many steps of it, and so many ops before and after each of those.
_MARGIN = 50
_STEPS = 10


class Excerpts:
    """Holds a region while it is rewritten."""

    def __init__(self, region: Region) -> None:
        self._region = region
        self._ops = list(region.ops)
        self._positions = _positions_of(self._ops)
        self._returned = set(region.returns)
        self._producers: dict[Value, Op] = {}
        self._users: dict[Value, set[Op]] = defaultdict(set)
        self._index(region.ops)
        self._shown: dict[Op, None] = {}  # of the last excerpt
        self._gaps: dict[Op, list[Op]] = {}

    def whole(self) -> Region:
        return without_dead_ops(self._region.with_ops(self._ops))

    def around(self, ops: Iterable[Op]) -> Region:
        """Ops that an earlier rewrite has removed are passed over."""
        spans = self._spans_around([op for op in ops if op in self._positions])
        self._shown = dict.fromkeys(op for span in spans for op in self._ops[span.start : span.stop])
        self._gaps = {}
        read = dict.fromkeys(value for op in self._shown for value in op.inputs if value in self._producers)
        excerpt: list[Op] = []
        handed_on: list[Value] = []
        for before, span in pairwise([range(0), *spans, range(len(self._ops), len(self._ops))]):
            if before.stop < span.start:
                gap = self._gap(range(before.stop, span.start), handed_on, read)
                excerpt.append(gap)
                handed_on = [gap.results[0]]
            shown = self._ops[span.start : span.stop]
            excerpt += shown
            handed_on += [value for op in shown for value in op.results if self._is_needed_elsewhere(value)]
        return Region(self._region.args, tuple(excerpt), tuple(handed_on))

    def replace(self, rewritten: Region) -> None:
        """Put this in the place of the last excerpt."""
        for op in self._shown:
            for value in op.inputs:
                self._users[value].discard(op)
        self._index(op for op in rewritten.ops if op not in self._gaps)
        self._ops = []
        for op in rewritten.ops:
            self._ops += self._gaps.get(op, [op])
        self._positions = _positions_of(self._ops)

    def _is_needed_elsewhere(self, value: Value) -> bool:
        return value in self._returned or any(user not in self._shown for user in self._users[value])

    def _gap(self, hidden: range, operands: Sequence[Value], read: Iterable[Value]) -> Op:
        """Its first result only orders it."""
        made = [value for value in read if self._positions[self._producers[value]] in hidden]
        gap = Op("sw.gap", tuple(operands), (Value(Type((), "i1")), *made), (), (), Source)
        self._gaps[gap] = self._ops[hidden.start : hidden.stop]
        return gap

    def _spans_around(self, ops: Sequence[Op]) -> list[range]:
        spans: list[range] = []
        nearby = self._reached(ops, self._producers_of) | self._reached(ops, self._sole_users_of)
        for position in sorted(self._positions[op] for op in nearby):
            start = max(position - _MARGIN, 0)
            if spans and start <= spans[-1].stop:
                start = spans.pop().start
            spans.append(range(start, min(position + _MARGIN + 1, len(self._ops))))
        return spans

    def _reached(self, ops: Sequence[Op], step: Callable[[Op], Iterable[Op]]) -> set[Op]:
        """`ops`, and the light ops to which a few steps lead."""
        found = set(ops)
        latest = set(ops)
        for _ in range(_STEPS):
            nearby = {other for op in latest for other in step(op)}
            latest = {op for op in nearby - found if op.name not in traits.OWN_KERNEL and op.name not in CONTROL_FLOW}
            found |= latest
        return found

    def _producers_of(self, op: Op) -> list[Op]:
        return [self._producers[value] for value in op.operands if value in self._producers]

    def _sole_users_of(self, op: Op) -> list[Op]:
        return [user for value in op.results if len(self._users[value]) == 1 for user in self._users[value]]

    def _index(self, ops: Iterable[Op]) -> None:
        for op in ops:
            self._producers.update(dict.fromkeys(op.results, op))
            for value in op.inputs:
                self._users[value].add(op)


def _positions_of(ops: Sequence[Op]) -> dict[Op, int]:
    return dict(zip(ops, range(len(ops)), strict=True))
