"""TOSA's elementwise ops, matmul and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from shardwright.core.ir import Op, Value
from shardwright.core.rules import Index, Loop, Rule, parallel, rule, unsplit
from shardwright.mlir.dialects.tosa import BINARY, REDUCTIONS, UNARY, elementwise_operand_count
from shardwright.mlir.shard.rules.common import Local, elementwise_rule, others_whole


@rule(*(f"tosa.{name}" for name in f"{UNARY} {BINARY} select table".split()))
def pointwise(op: Op) -> Rule:
    """Every dimension, for nothing."""
    loops = parallel(op.results[0].shape)
    indices = []
    for operand in op.operands[: elementwise_operand_count(op)]:
        # A dimension of size 1 is broadcast.
        indices.append([None if size == 1 else loop for size, loop in zip(operand.shape, loops, strict=True)])
    return elementwise_rule(op, others_whole(op, *indices), loops)


@rule("tosa.matmul")
def matmul(op: Op) -> Rule:
    """Batch, rows and columns, for nothing; the contraction leaves a partial sum."""
    batch, rows, columns = parallel(op.result.shape)
    inner = Loop(op.operands[0].shape[2], "sum")
    operands = others_whole(op, [batch, rows, inner], [batch, inner, columns])
    return Rule(operands, [[batch, rows, columns]], flops=2.0 * math.prod(op.result.shape) * inner.size, reads=(1, 1))


@rule(*(f"tosa.reduce_{name}" for name in REDUCTIONS))
def reduce(op: Op) -> Rule:
    """Other dimensions, for nothing. The axis leaves a partial value; if NaN is ignored, it gathers one a device."""
    axis = op.attr("axis")
    loops = parallel(op.operands[0].shape)
    result: list[Index] = [None if dim == axis else loop for dim, loop in enumerate(loops)]
    if "IGNORE" not in op.attr("nan_mode", ""):
        loops[axis] = Loop(loops[axis].size, REDUCTIONS[op.name.removeprefix("tosa.reduce_")])
        return Rule([loops], [result], reads=(1,))

    loops[axis] = Loop(loops[axis].size, moves=True)

    def reduce_twice(local: Local) -> Sequence[Value]:
        (own,) = local.emit()
        axes = local.axes(loops[axis])
        if not axes:
            return [own]
        return local.emit([local.b.collective("all_gather", own, axes, gather_axis=axis)])

    return Rule([loops], [result], reduce_twice, reads=(1,))


@rule("tosa.argmax", "tosa.reverse", "tosa.concat")
def along_axis(op: Op) -> Rule:
    """Every dimension but the axis, for nothing."""
    axis = op.attr("axis")
    indices: list[Index] = [None if dim == axis else Loop(size) for dim, size in enumerate(op.operands[0].shape)]
    result = [index for index in indices if index] if op.name == "tosa.argmax" else indices
    return Rule([indices] * len(op.operands), [result])


@rule("tosa.transpose")
def transpose(op: Op) -> Rule:
    """Every dimension, for nothing."""
    order = op.attr("perms")
    if order is None:
        return unsplit(op)
    loops = parallel(op.operands[0].shape)
    return Rule([loops], [[loops[dim] for dim in order]])
