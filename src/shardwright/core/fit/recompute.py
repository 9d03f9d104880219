"""Compute values again where they are needed, rather than hold them across the moment at which memory peaks.

The ops before that *turn* are the forward pass, and the others the backward pass. Nothing here knows of gradients.
"""

from __future__ import annotations

import math
from itertools import accumulate

from shardwright.core.fit.builder import FitBuilder
from shardwright.core.fit.extremes import ops_between
from shardwright.core.fit.min_cut import Choice, choose
from shardwright.core.fit.ops import OpFacts, as_recomputed, copy_of, in_order, producers_in
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.loops import SCANNED, WRITES_SLICE

# A segment holds at least so many times what its end does, or keeping that would not pay.
_MIN_SEGMENT = 4


def recompute_after(region: Region, turn: int, price_per_byte: float, facts: OpFacts, b: FitBuilder) -> Region:
    """`price_per_byte` is in seconds. What is made at the very start is held longest, and costs twice that."""
    forward = region.with_ops(region.ops[:turn])
    backward = region.ops[turn:]
    producers = producers_in(forward)
    positions = {op: position for position, op in enumerate(forward.ops)}
    needed = {value: None for op in backward for value in op.inputs if value in producers and value.known is None}
    ends, last_start = _ends_of_segments(forward, needed)
    # The last segment would be rebuilt as soon as it was dropped.
    there_anyway = {*region.returns, *ends, *backward[0].inputs}
    # Nor is what the backward pass compares with its maximum, or what has a maximum that is returned.
    everywhere = producers_in(region)
    for position, op in enumerate(region.ops):
        between = ops_between(op, everywhere)
        is_returned = any(value in region.returns for other in between for value in other.results)
        if between and (position >= turn or is_returned):
            there_anyway.update(op.operands, between[-1].operands)
    there_anyway.update(value for op in forward.ops[last_start:] for value in op.results if value in needed)

    def price(value: Value) -> float:
        if value in there_anyway or value not in producers or value.known is not None:
            return 0.0
        return price_per_byte * value.type.bytes * (2 - positions[producers[value]] / turn)

    choice = choose(needed, producers, lambda op: facts.seconds(op) if facts.can_repeat(op) else math.inf, price)
    if not choice.recomputed:
        return region
    rebuilder = _Rebuilder(b.nested(), choice, producers, set(region.returns))
    for op in backward:
        rebuilder.add(op)
    returns = tuple(rebuilder.passed.get(value, value) for value in region.returns)
    return Region(region.args, (*forward.ops, *rebuilder.b.ops), returns)


def _ends_of_segments(forward: Region, needed: dict[Value, None]) -> tuple[list[Value], int]:
    """The values at the narrow places of the forward pass, and the position after the last of those.

    They are kept, or a long chain would be rebuilt at once.

    With s segments of equal size, the ends take s times their width and one segment the total over s. The sum is least
    where a segment takes the square root of the total times the width.
    """
    made_at = {
        value: position for position, op in enumerate(forward.ops) for value in op.results if value.known is None
    }
    last_use = {value: position for position, op in enumerate(forward.ops) for value in op.inputs if value in made_at}
    changes = [0.0] * len(forward.ops)
    for value, position in last_use.items():
        changes[made_at[value]] += value.type.bytes
        changes[position] -= value.type.bytes
    total = sum(value.type.bytes for value in needed)
    ends: list[Value] = []
    crossing: dict[Value, None] = {}
    in_segment = 0.0
    last_start = 0
    for position, (op, width) in enumerate(zip(forward.ops, accumulate(changes), strict=True)):
        in_segment += sum(value.type.bytes for value in op.results if value in needed)
        crossing.update({value: None for value in op.results if value in last_use})
        if in_segment > max(_MIN_SEGMENT * width, math.sqrt(total * max(width, 0))):
            crossing = {value: None for value in crossing if last_use[value] > position}
            ends += crossing
            in_segment = 0.0
            last_start = position + 1
    return ends, last_start


class _Rebuilder:
    """Writes the backward pass, with each value computed again just before its first user."""

    def __init__(self, b: FitBuilder, choice: Choice, producers: dict[Value, Op], returned: set[Value]) -> None:
        self.b = b
        self.passed: dict[Value, Value] = {}  # the values of the backward pass that have passed a barrier
        self._pending = set(choice.recomputed)
        self._producers = producers
        self._returned = returned
        self._copies: dict[Value, Value] = {}
        self._latest: Value | None = None  # the last tensor that the backward pass has made

    def add(self, op: Op) -> None:
        inputs = op.inputs
        if wanted := self._needs(op):
            self._rebuild(in_order(wanted, self._needs), op)
        names = {value: new for value in inputs if (new := self._copies.get(value) or self.passed.get(value))}
        if names:
            op = op.with_operands(names.get(value, value) for value in op.operands)
            op = op.map_control_flow(lambda inner: inner.renamed(names))
        self.b.ops.append(op)
        if op.attr(SCANNED) != WRITES_SLICE:  # Nothing in a loop may read a stacked output.
            tensors = (value for value in op.results if value.rank and value.known is None and value.type.is_tensor)
            self._latest = next(tensors, self._latest)

    def _needs(self, op: Op) -> list[Op]:
        producers = [self._producers.get(value) for value in op.inputs if value not in self._returned]
        return [producer for producer in producers if producer and producer in self._pending]

    def _rebuild(self, ops: list[Op], user: Op) -> None:
        """XLA would merge a copy with its original, or run it early. So each chain starts behind a barrier."""
        made = {value for op in ops for value in op.results}
        names = {value: self._copies[value] for op in ops for value in op.inputs if value in self._copies}
        entries: dict[Value, None] = {}
        for op in ops:
            inputs = [value for value in op.inputs if value.known is None and value.type.is_tensor]
            if inputs and not any(value in made or value in names or value in entries for value in inputs):
                entries[self._entry_of(inputs)] = None
        if entries:
            self.b.location = as_recomputed(user.location)
            late = [self._latest] if self._latest else []
            passed = self.b.barrier([*entries, *(self.passed.get(value, value) for value in late)])
            names.update(zip(entries, passed, strict=False))
            self.passed.update(zip(late, passed[len(entries) :], strict=True))
        self.b.ops += [copy_of(op, names, as_recomputed) for op in ops]
        self._copies.update({value: names[value] for value in made if value not in self._returned})
        self._pending.difference_update(ops)

    def _entry_of(self, inputs: list[Value]) -> Value:
        """Rather what was computed than a weight, which may then still be prefetched."""
        return min(inputs, key=lambda value: (value not in self._producers, value.type.bytes))
