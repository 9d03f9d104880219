"""Recomputation across two scans: a *forward* one that stacks values, and a *backward* one that reads the stacks.

The forward scan stacks fewer values, such as only its carry, and part of its body is copied into the backward body.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import numpy as np

from shardwright.core.fit.builder import FitBuilder
from shardwright.core.fit.min_cut import Choice, choose
from shardwright.core.fit.ops import OpFacts, as_recomputed, copy_of, in_order, producers_in, users_in
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.loops import BOUNDS, READS_SLICE, SCANNED, TRIPS, Scan, StackedOutput, body_of

Price = Callable[[Value], float]  # of holding a value, in seconds


class _Residual(NamedTuple):
    """A stack that only the backward scan reads."""

    output: StackedOutput
    reads: list[Op]


class _Pair(NamedTuple):
    """
    Attributes:
        indices: the values of the forward body that equal the index at which it writes.
        backward_index: the one at which the backward body reads.
    """

    forward: Op
    backward: Op
    residuals: list[_Residual]
    indices: list[Value]
    backward_index: Value


def recompute_in_scans(region: Region, price: Price, facts: OpFacts, b: FitBuilder) -> Region:
    """For every pair of scans, at any depth."""
    ops = [op.map_control_flow(lambda inner: recompute_in_scans(inner, price, facts, b)) for op in region.ops]
    region = region.with_ops(ops)
    for results in [op.results for op in ops if op.name == "sw.scan" and op.attr(TRIPS)]:
        forward = next(
            (op for op in region.ops if op.name == "sw.scan" and not set(results).isdisjoint(op.results)), None
        )
        if forward and (pair := _find_pair(region, forward, b)):
            choice = _choose(pair, price, facts)
            region = _rewrite(region, pair, choice, b) if choice else region
    return region


def _choose(pair: _Pair, price: Price, facts: OpFacts) -> Choice | None:
    """None if no less would be stacked than is now."""
    body = body_of(pair.forward)
    producers = producers_in(body)
    own = {*body.args, *producers} - set(pair.indices)

    def price_of(value: Value) -> float:
        return price(value) if value in own and value.known is None else 0.0

    slices = [residual.output.slice for residual in pair.residuals]
    choice = choose(
        dict.fromkeys(slices), producers, lambda op: facts.seconds(op) if facts.can_repeat(op) else math.inf, price_of
    )
    stacked = [value for value in choice.kept if price_of(value)]
    gains = sum(map(price, stacked)) < sum(map(price, slices))
    return Choice(choice.recomputed, stacked) if gains else None


def _find_pair(region: Region, forward: Op, b: FitBuilder) -> _Pair | None:
    """With the first scan that reads residuals. They are written in one order, and read in one."""
    users = users_in(region)
    writes = producers_in(body_of(forward))
    found: list[tuple[Op, _Residual, Value]] = []
    for output in Scan.of(forward).outputs:
        stack, reader = _only_reader(output.carry.result, users, region)
        if reader and stack.shape == (forward.attr(TRIPS), *output.slice.shape[1:]):
            reads = [op for op in body_of(reader).ops if stack in op.inputs]
            reads_slices = all(op.attr(SCANNED) == READS_SLICE and op.result.type == output.slice.type for op in reads)
            if (
                reads
                and reads_slices
                and stack not in body_of(reader).returns
                and _are_plain(reads, writes[output.carry.next])
            ):
                found.append((reader, _Residual(output, reads), writes[output.carry.next].operands[2]))
    if not found:
        return None
    backward, first, first_index = found[0]
    writing = _equal_to(first_index, _indices_by_trip(forward, b), forward.attr(TRIPS), covers=True)
    reading = _equal_to(first.reads[0].operands[1], _indices_by_trip(backward, b), forward.attr(TRIPS), covers=False)
    residuals = [
        residual
        for reader, residual, index in found
        if reader is backward and index in writing and all(op.operands[1] in reading for op in residual.reads)
    ]
    return _Pair(forward, backward, residuals, writing, reading[0]) if residuals else None


def _are_plain(reads: list[Op], write: Op) -> bool:
    """Whether none of them sees its array through a view."""
    return not any(op.attr("sw.views") for op in (*reads, write))


def _equal_to(index: Value, indices: dict[Value, np.ndarray], slices: int, covers: bool) -> list[Value]:
    """The values that equal `index` in every trip. Empty unless that lies in the stack, and if it must, `covers` it."""
    own = indices.get(index)
    if own is None or own.min() < 0 or own.max() >= slices or (covers and len(np.unique(own)) < slices):
        return []
    return [value for value, other in indices.items() if value.type == index.type and np.array_equal(other, own)]


def _only_reader(stack: Value, users: dict[Value, list[Op]], region: Region) -> tuple[Value, Op | None]:
    """The stack as it enters a scan, and that scan, if nothing else has a use for it."""
    while len(users[stack]) == 1 and stack not in region.returns:
        (user,) = users[stack]
        if user.name == "sw.scan" and stack not in user.operands and user.attr(TRIPS):
            return stack, user
        if user.name != "sw.copy" or user.attrs:
            break
        stack = user.result
    return stack, None


def _indices_by_trip(scan: Op, b: FitBuilder) -> dict[Value, np.ndarray]:
    """What each scalar that the counter decides is in each trip."""
    start, _, step = (value.known for value in scan.operands[:BOUNDS])
    if start is None or step is None:
        return {}
    body = body_of(scan)
    indices = {body.args[0]: int(start) + int(step) * np.arange(scan.attr(TRIPS))}
    for op in body.ops:
        if not indices.keys().isdisjoint(op.operands) and (found := b.evaluate(op, indices)) is not None:
            indices[op.result] = found
    return indices


def _rewrite(region: Region, pair: _Pair, choice: Choice, builder: FitBuilder) -> Region:
    b = builder.nested()
    stacks: dict[Value, Value] = {}
    for op in region.ops:
        b.location = op.location
        if op is pair.forward:
            stacks = _add_forward(b, pair, choice.kept)
        elif op is pair.backward:
            _add_backward(b, pair, choice, stacks, producers_in(region))
        else:
            b.ops.append(op)
    dropped = {residual.output.carry.result for residual in pair.residuals}
    ops = []
    for op in b.ops:
        if dropped.isdisjoint(op.operands):
            ops.append(op)
        else:
            dropped.update(op.results)
    return without_dead_ops(region.with_ops(ops))


def _add_forward(b: FitBuilder, pair: _Pair, kept: list[Value]) -> dict[Value, Value]:
    """The forward scan, with stacks of `kept` in the place of the residuals. Gives the stack of each."""
    scan = pair.forward
    body = body_of(scan)
    dropped = {residual.output.carry.result for residual in pair.residuals}
    stay = [i for i, result in enumerate(scan.results) if result not in dropped]
    types = [value.type.with_shape((scan.attr(TRIPS), *value.shape)) for value in kept]
    arguments = [Value(type) for type in types]
    inner = b.nested()
    written = [inner.write_slice(stack, value, pair.indices[0]) for stack, value in zip(arguments, kept, strict=True)]
    new_body = Region(
        (body.args[0], *(body.args[1 + i] for i in stay), *arguments),
        (*body.ops, *inner.ops),
        (*(body.returns[i] for i in stay), *written),
    )
    inits = [*(scan.operands[BOUNDS + i] for i in stay), *(b.full(0, type) for type in types)]
    stacks = {value: Value(type) for value, type in zip(kept, types, strict=True)}
    scan = scan.with_operands((*scan.operands[:BOUNDS], *inits)).with_regions(
        [_early(without_dead_ops(new_body), inner.ops)]
    )
    b.ops.append(scan.with_results((*(scan.results[i] for i in stay), *stacks.values())))
    return stacks


def _early(body: Region, writes: list[Op]) -> Region:
    """Each of `writes` right after what it needs, so that no value waits for the end of the trip."""
    producers = producers_in(body)
    late = set(writes)
    positions = {op: position for position, op in enumerate(body.ops) if op not in late}
    for op in writes:
        needed = [positions.get(producers[value], -1) for value in op.operands if value in producers]
        positions[op] = max(needed, default=-1)
    return body.with_ops(sorted(body.ops, key=positions.__getitem__))


def _add_backward(
    b: FitBuilder, pair: _Pair, choice: Choice, stacks: dict[Value, Value], around: dict[Value, Op]
) -> None:
    """The backward scan, in which each read of a residual has become its recomputation."""
    body = body_of(pair.backward)
    forward_body = body_of(pair.forward)
    inner = b.nested()
    names = dict.fromkeys(pair.indices, pair.backward_index)
    for value, stack in stacks.items():
        names[value] = inner.read_slice(b.op("sw.copy", (stack,), stack.type), pair.backward_index)
    entered = {_entering(value, around): value for value in body.captures()}
    names.update({value: entered.get(_entering(value, around), value) for value in forward_body.captures()})

    existing = {_identity(op, op.operands): op for op in body.ops if not op.regions and not op.has_effects}
    for op in forward_body.ops:
        if len(op.results) == 1 and (known := op.result.known) is not None:
            names[op.result] = inner.full(known, op.result.type)
        elif op in choice.recomputed:
            twin = existing.get(_identity(op, tuple(names.get(value, value) for value in op.operands)))
            if twin:  # Such as the slice of a weight. With one of them, it is gathered once.
                names.update(zip(op.results, twin.results, strict=True))
            else:
                inner.ops.append(copy_of(op, names, as_recomputed))

    slices = {read.result: residual.output.slice for residual in pair.residuals for read in residual.reads}
    own = body.with_ops(op for op in body.ops if slices.keys().isdisjoint(op.results))
    joined = body.with_ops((*own.ops, *inner.ops)).renamed({read: names.get(x, x) for read, x in slices.items()})
    producers = producers_in(joined)
    ordered = in_order(joined.ops[: len(own.ops)], lambda op: [producers[v] for v in op.inputs if v in producers])
    returned = in_order([producers[v] for v in joined.returns if v in producers], lambda op: _missing(op, producers))
    b.ops.append(pair.backward.with_regions([joined.with_ops(dict.fromkeys([*ordered, *returned]))]))


def _missing(op: Op, producers: dict[Value, Op]) -> Iterator[Op]:
    return (producers[value] for value in op.inputs if value in producers)


def _entering(value: Value, around: dict[Value, Op]) -> Value:
    """The value that enters a loop as this one."""
    op = around.get(value)
    return op.operands[0] if op and op.name == "sw.copy" and not op.attrs else value


def _identity(op: Op, operands: tuple[Value, ...]) -> Hashable:
    """Pure ops without regions that have the same give the same."""
    arguments = [value if value.known is None else (value.known, value.type) for value in operands]
    return op.name, op.attrs, bool(op.regions), *arguments, *(value.type for value in op.results)
