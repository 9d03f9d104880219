"""Bring each `shard_map` into the form in which it is planned.

One that leaves some axes free is *opened*: it becomes a region of `core.ir.manual`, and its ops are planned over those
axes. One over all axes stays a single op, whose region is written as it is.

A sum that ends a region, as that of a replicated weight's gradient does, is left to the planner: the result leaves as
a partial sum. So it is reduce-scattered if it is wanted in tiles, and may be accumulated before it is reduced.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Region, Source, Type, Value
from shardwright.core.ir.collectives import TRANSFERS
from shardwright.core.ir.manual import FROM_MANUAL, MANUAL, MANUAL_AXES, SUMMED_AT, TO_MANUAL
from shardwright.core.ir.types import is_float
from shardwright.core.sharding import Axes, Sharding, count
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rules.regions import reduction_of

SHARD_MAP = "sdy.manual_computation"

# These do to each term what they would do to the sum.
_REARRANGEMENTS = {"stablehlo.transpose", "stablehlo.reshape"}
# These can be applied after the region instead, if their other operand is a known number.
_FINISHERS = {"stablehlo.convert", "stablehlo.divide", "stablehlo.multiply"}


def plan_manual_regions(region: Region) -> Region:
    if not any(op.name == SHARD_MAP for op in region.walk()):
        return region
    return _rewrite(_without_dead_parts(region, set()), ())


def _rewrite(region: Region, manual: Axes) -> Region:
    """`manual` are the axes that the regions around this one have made manual."""
    b = StableHloBuilder()
    for op in region.ops:
        if op.name == SHARD_MAP:
            b.location = op.location
            _add_shard_map(b, op, manual)
        else:
            b.ops.append(op.map_control_flow(lambda inner: _rewrite(inner, manual)))
    return region.with_ops(b.ops)


def manual_axes_in(shard_map: Op) -> Axes:
    return shard_map.attr("manual_axes", shard_map.attr("mesh").axes)


def _add_shard_map(b: StableHloBuilder, op: Op, manual_around: Axes) -> None:
    own = manual_axes_in(op)
    manual = manual_around + own
    has_free_axes = count(manual) < op.attr("mesh").size
    # If the module has another mesh than the plan, an axis of its own may be a mere part of ours.
    is_opened = has_free_axes and all(axis.size == axis.full for axis in own)
    body = _rewrite(op.regions[0], manual) if is_opened else _as_per_device_code(op.regions[0])
    op, finishers = _leave_sums_partial(op.with_regions([body]))
    if is_opened:
        _add_opened(b, op)
    else:
        b.ops.append(op)
    for finisher in finishers:
        numbers = [b.full(value.known, finisher.result.type) for value in finisher.operands[1:] if value.known]
        b.ops.append(finisher.with_operands([finisher.operands[0], *numbers]))


def _without_dead_parts(region: Region, used: set[Value]) -> Region:
    """Without the results of `shard_map`s that nothing needs, and then their unused operands, which would be resharded.

    `used` collects what the live ops read, also from around the region.
    """
    used.update(region.returns)
    backwards = []
    for op in reversed(region.ops):
        if used.isdisjoint(op.results) and not op.has_effects:
            continue
        if op.name == SHARD_MAP:
            op = _live_part(op, used)
        else:
            op = op.map_control_flow(lambda inner: _without_dead_parts(inner, used))
        used.update(op.operands)
        backwards.append(op)
    return region.with_ops(reversed(backwards))


def _live_part(op: Op, used: set[Value]) -> Op:
    (body,) = op.regions
    is_needed = [result in used for result in op.results]
    body = _without_dead_parts(Region(body.args, body.ops, tuple(compress(body.returns, is_needed))), used)
    is_read = [arg in used for arg in body.args]
    shardings = {
        "in_shardings": tuple(compress(op.attr("in_shardings"), is_read)),
        "out_shardings": tuple(compress(op.attr("out_shardings"), is_needed)),
    }
    op = op.with_operands(compress(op.operands, is_read)).with_results(compress(op.results, is_needed))
    return op.with_attrs(shardings).with_regions([Region(tuple(compress(body.args, is_read)), body.ops, body.returns)])


def _add_opened(b: StableHloBuilder, op: Op) -> None:
    (body,) = op.regions
    axes = (MANUAL_AXES, tuple(axis.name for axis in manual_axes_in(op)))
    for whole, tile, sharding in zip(op.operands, body.args, op.attr("in_shardings"), strict=True):
        b.ops.append(Op(TO_MANUAL, (whole,), (tile,), (axes, ("sharding", sharding)), (), op.location))
    types = [value.type for value in body.returns]
    tiles = b.emit(MANUAL, (), types, (axes, ("mesh", op.attr("mesh"))), [Region((), body.ops, body.returns)])
    for i, (tile, whole) in enumerate(zip(tiles, op.results, strict=True)):
        attrs = (axes, ("sharding", op.attr("out_shardings")[i]), (SUMMED_AT, (op.attr(SUMMED_AT)[i],)))
        b.ops.append(Op(FROM_MANUAL, (tile,), (whole,), attrs, (), op.location))


def _as_per_device_code(region: Region, same: dict[Value, Value] | None = None) -> Region:
    """Without constraints, which have no axis left to name, and with the `shard_map`s inside it inlined."""
    same = {} if same is None else same  # what stands for each value that has gone
    ops: list[Op] = []
    for op in region.ops:
        operands = [same.get(value, value) for value in op.operands]
        if op.name == "sw.copy":
            same.update(zip(op.results, operands, strict=True))
        elif op.name == SHARD_MAP:
            _refuse_if_it_splits(op)
            same.update(zip(op.regions[0].args, operands, strict=True))
            inner = _as_per_device_code(op.regions[0], same)
            ops += inner.ops
            same.update(zip(op.results, inner.returns, strict=True))
        else:
            ops.append(op.with_operands(operands).with_regions([_as_per_device_code(r, same) for r in op.regions]))
    return Region(region.args, tuple(ops), tuple(same.get(value, value) for value in region.returns))


def _refuse_if_it_splits(op: Op) -> None:
    if any(sharding.axes for sharding in op.attr("in_shardings") + op.attr("out_shardings")):
        raise ShardingError(
            f"{op.location()}: this shard_map lies inside one over a part of an axis of the mesh {op.attr('mesh')}. "
            "Plan for the program's own mesh."
        )


class _FinalSum(NamedTuple):
    """An all-reduce whose result only leaves the region, by way of the ops `after`."""

    all_reduce: Op
    after: Sequence[Op]


def _leave_sums_partial(op: Op) -> tuple[Op, list[Op]]:
    """The `shard_map` without its final all-reduces, and the ops on whole values that must then follow it."""
    (body,) = op.regions
    producers = {result: inner for inner in body.ops for result in inner.results}
    uses = Counter([value for inner in body.ops for value in inner.inputs] + list(body.returns))
    shardings = list(op.attr("out_shardings"))
    results = list(op.results)
    summed_at: list[Source | None] = [None] * len(results)
    bypassed: dict[Value, Value] = {}  # the result of each op that goes, and its operand
    retyped: dict[Op, Op] = {}
    finishers: list[Op] = []
    for i, returned in enumerate(body.returns):
        final = _find_final_sum(returned, producers, uses)
        partial = final and _as_partial(shardings[i], final.all_reduce)
        if not final or not partial:
            continue
        shardings[i] = partial
        summed_at[i] = final.all_reduce.location()
        dtype = final.all_reduce.result.dtype
        results[i] = Value(Type(op.results[i].shape, dtype)) if _has_finishers(final) else op.results[i]
        finishers += _finishers_outside(final, results[i], op.results[i])
        term = final.all_reduce.operands[0]
        for inner in final.after:
            if inner.name in _REARRANGEMENTS:
                retyped[inner] = inner.with_operands([term]).with_results([Value(Type(inner.result.shape, dtype))])
                term = retyped[inner].result
        bypassed.update(dict.fromkeys([inner.result for inner in (final.all_reduce, *final.after)], term))
    ops = [
        retyped.get(inner, inner) for inner in body.ops if inner in retyped or bypassed.keys().isdisjoint(inner.results)
    ]
    body = Region(body.args, tuple(ops), tuple(bypassed.get(value, value) for value in body.returns))
    attrs = {"out_shardings": tuple(shardings), SUMMED_AT: tuple(summed_at)}
    return op.with_results(results).with_regions([body]).with_attrs(attrs), finishers


def _find_final_sum(value: Value, producers: dict[Value, Op], uses: Counter[Value]) -> _FinalSum | None:
    after: list[Op] = []
    while uses[value] == 1 and (op := producers.get(value)) and len(op.results) == 1:
        if op.name == "stablehlo.all_reduce":
            is_sum = reduction_of(op.regions[0], op.operands) == "sum" and is_float(value.dtype)
            return _FinalSum(op, after[::-1]) if is_sum else None
        is_finisher = op.name in _FINISHERS and all(other.known for other in op.operands[1:])
        if op.name not in _REARRANGEMENTS and not is_finisher:
            break
        after.append(op)
        value = op.operands[0]
    return None


def _as_partial(sharding: Sharding, all_reduce: Op) -> Sharding | None:
    """None unless the groups are whole axes, over which the result is said to be replicated."""
    (transfer,) = all_reduce.attr(TRANSFERS)
    spans_its_axes = transfer.axes and transfer.members == count(transfer.axes)
    if not spans_its_axes or sharding.partial or any(a.clashes(b) for a in transfer.axes for b in sharding.axes):
        return None
    return Sharding.of(sharding.mesh, sharding.dims, transfer.axes, "sum")


def _has_finishers(final: _FinalSum) -> bool:
    return any(op.name in _FINISHERS for op in final.after)


def _finishers_outside(final: _FinalSum, total: Value, result: Value) -> list[Op]:
    """The finishers, from `total` to `result`. Their known operands are still those from inside."""
    inside = [op for op in final.after if op.name in _FINISHERS]
    outside = []
    for op in inside:
        finished = result if op is inside[-1] else Value(Type(result.shape, op.result.dtype))
        outside.append(op.with_operands([total, *op.operands[1:]]).with_results([finished]))
        total = finished
    return outside
