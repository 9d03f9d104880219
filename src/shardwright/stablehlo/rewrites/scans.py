"""Raise each `while` that counts to an `sw.scan`. No other place has to recognise such a loop.

`lax.scan`, `lax.fori_loop` and `lax.map` all arrive as a loop whose condition is `counter < stop`, and whose body adds
a constant to the counter. `core.ir.loops` describes the form that they get.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.loops import READS_SLICE, SCANNED, TRIPS, WRITES_SLICE, Carry, carries_of
from shardwright.core.ir.program import walk_all
from shardwright.core.ir.types import is_integer, limits
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rewrites.constant_indices import Producers


class _Count(NamedTuple):
    """The loop runs while `carry` is below `stop`, and each trip adds `step` to it."""

    carry: Carry
    stop: Value  # a known number, or a value from around the loop
    step: int


def raise_scans(region: Region) -> Region:
    """In all regions inside too, since loops in a `shard_map` are priced as well."""
    if not any(inner.name == "sw.while" for op in region.ops if op.regions for inner in walk_all(op)):
        return region
    used = set(region.returns).union(*(op.inputs for op in region.ops))
    b = StableHloBuilder()
    for op in region.ops:
        if op.regions:
            op = op.with_regions(map(raise_scans, op.regions))
        if op.name == "sw.while" and (count := _count_of(op)):
            b.location = op.location
            op = _as_scan(b, op, count, keeps_counter=count.carry.result in used)
        b.ops.append(op)
    return region.with_ops(b.ops)


def _producers_in(region: Region) -> dict[Value, Op]:
    return {value: op for op in region.ops for value in op.results}


def _unconverted(producers: Producers, value: Value) -> Value:
    """JAX converts a Python integer to its own type where it meets an array."""
    op = producers.get(value)
    is_identity = op and op.name == "stablehlo.convert" and op.operands[0].type == value.type
    return op.operands[0] if op and is_identity else value


def _count_of(loop: Op) -> _Count | None:
    condition, body = loop.regions
    producers = _producers_in(condition)
    test = producers.get(condition.returns[0])
    if not test or test.name != "stablehlo.compare" or "LT" not in test.attr("comparison_direction"):
        return None
    tested = _unconverted(producers, test.operands[0])
    stop = _unconverted(producers, test.operands[1])
    if tested not in condition.args or not is_integer(tested.dtype) or any(op.has_effects for op in condition.ops):
        return None
    if stop.known is None and stop not in condition.captures():
        return None
    carry = carries_of(loop)[condition.args.index(tested)]
    step = _step_of(_producers_in(body), carry.argument, carry.next)
    return _Count(carry, stop, step) if step > 0 else None


def _step_of(producers: Producers, argument: Value, following: Value) -> int:
    """The whole number that each trip adds to a carry, if that is all that happens to it. Otherwise 0."""
    add = producers.get(following)
    if not add or add.name != "stablehlo.add" or argument not in add.operands or not is_integer(argument.dtype):
        return 0
    return int(add.operands[0].known or add.operands[1].known or 0)


def _trips(count: _Count) -> int | None:
    start = count.carry.init.known
    stop = count.stop.known
    if start is None or stop is None or stop + count.step - 1 > limits(count.stop.dtype).max:  # It might wrap round.
        return None
    return len(range(int(start), int(stop), count.step))


def _as_scan(b: StableHloBuilder, loop: Op, count: _Count, keeps_counter: bool) -> Op:
    """With `keeps_counter` its last value is needed after the loop, so it is carried along too."""
    counter = count.carry.argument
    carries = [carry for carry in carries_of(loop) if carry != count.carry]
    if keeps_counter:
        carries.append(count.carry._replace(argument=Value(counter.type)))
    stop = count.stop if count.stop.known is None else b.full(count.stop.known, counter.type)
    operands = (count.carry.init, stop, b.full(count.step, counter.type), *(carry.init for carry in carries))
    args = (counter, *(carry.argument for carry in carries))
    body = Region(args, loop.regions[1].ops, tuple(carry.next for carry in carries))
    results = tuple(carry.result for carry in carries)
    attrs = loop.attrs_with(**{TRIPS: _trips(count)})
    return Op("sw.scan", operands, results, attrs, (_Slices(body).marked(body),), loop.location)


class _Slices:
    """Finds the ops of a scan's body that read a slice of an input, or write one of an output."""

    def __init__(self, body: Region) -> None:
        counter, *carries = body.args
        self._invariants = set(body.captures())
        self._unchanging = set(self._invariants)  # and what the body makes of them alone
        self._next = dict(zip(carries, body.returns, strict=True))
        self._uses = Counter([value for op in body.ops for value in op.inputs] + list(body.returns))
        # The values that the counter alone decides. A `fori_loop` has its index as a carry that goes in step with it.
        producers = _producers_in(body)
        in_step = [carry for carry in carries if not carry.rank and _step_of(producers, carry, self._next[carry])]
        self._from_counter = {counter, *in_step}

    def marked(self, region: Region) -> Region:
        ops = []
        for op in region.ops:
            if op.name == "sw.case":
                op = op.map_control_flow(self.marked)
            elif role := self._role(op):
                op = op.with_attrs({SCANNED: role})
            elif _is_index_arithmetic(op) and not self._changing(op.operands):
                self._unchanging.update(op.results)
            elif _is_index_arithmetic(op) and self._follows_counter(op.operands):
                self._from_counter.update(op.results)
            ops.append(op)
        return region.with_ops(ops)

    def _changing(self, values: Sequence[Value]) -> list[Value]:
        return [value for value in values if value.known is None and value not in self._unchanging]

    def _follows_counter(self, values: Sequence[Value]) -> bool:
        changing = self._changing(values)
        return bool(changing) and self._from_counter.issuperset(changing)

    def _role(self, op: Op) -> str | None:
        if op.name == "stablehlo.dynamic_slice":
            stack, *starts = op.operands
            if stack in self._invariants and self._follows_counter(starts):
                return READS_SLICE
        if op.name == "stablehlo.dynamic_update_slice":
            stack, _, *starts = op.operands
            is_only_written = self._next.get(stack) is op.result and self._uses[stack] == self._uses[op.result] == 1
            if is_only_written and self._follows_counter(starts):
                return WRITES_SLICE
        return None


def _is_index_arithmetic(op: Op) -> bool:
    return op.name in traits.ELEMENTWISE or op.name in traits.COPIES_ELEMENTS
