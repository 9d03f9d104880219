"""Recomputation across a pair of scans.

The forward scan stacks fewer values, such as only its carry, and part of its body is copied into the backward body.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator

from shardwright.core.fit.builder import FitBuilder
from shardwright.core.fit.min_cut import Choice, choose
from shardwright.core.fit.ops import OpFacts, as_recomputed, copy_of, in_order, producers_in
from shardwright.core.fit.scan_pairs import Pair, replace_pair, rewrite_pairs
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.loops import BOUNDS, TRIPS, body_of

Price = Callable[[Value], float]  # of holding a value, in seconds


def recompute_in_scans(region: Region, price: Price, facts: OpFacts, b: FitBuilder) -> Region:
    """For every pair of scans, at any depth."""

    def rewrite(around: Region, pair: Pair) -> Region:
        choice = _choose(pair, price, facts)
        if not choice:
            return around
        forward = b.nested()
        forward.location = pair.forward.location
        stacks = add_forward(forward, pair, choice.kept)
        backward = b.nested()
        backward.location = pair.backward.location
        _add_backward(backward, pair, choice, stacks, producers_in(around))
        return replace_pair(around, pair, forward.ops, backward.ops)

    return rewrite_pairs(region, rewrite, b)


def _choose(pair: Pair, price: Price, facts: OpFacts) -> Choice | None:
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


def add_forward(b: FitBuilder, pair: Pair, kept: list[Value]) -> dict[Value, Value]:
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
    b: FitBuilder, pair: Pair, choice: Choice, stacks: dict[Value, Value], around: dict[Value, Op]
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
