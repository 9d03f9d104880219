"""TOSA's elementwise ops, matmul and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from shardwright.core.ir import Op, Value
from shardwright.core.rules import Index, Loop, Rule, parallel, rule, unsplit
from shardwright.mlir.dialects.tosa import BINARY, REDUCTIONS, UNARY, elementwise_operand_count
from shardwright.mlir.shard.rules.common import Local, and_whole, elementwise


@rule(*(f"tosa.{name}" for name in f"{UNARY} {BINARY} select table".split()))
def pointwise(op: Op) -> Rule:
    """Every dimension, for nothing."""
    loops = parallel(op.results[0].shape)
    spread = op.operands[: elementwise_operand_count(op)]
    indices = ([None if size == 1 else loop for size, loop in zip(x.shape, loops, strict=True)] for x in spread)
    return elementwise(op, and_whole(op, *indices), loops)


@rule("tosa.matmul")
def matmul(op: Op) -> Rule:
    """Batch, rows and columns, for nothing; the contraction leaves a partial sum."""
    (batch, rows, columns), inner = parallel(op.result.shape), Loop(op.operands[0].shape[2], "sum")
    operands = and_whole(op, [batch, rows, inner], [batch, inner, columns])
    return Rule(operands, [[batch, rows, columns]], flops=2.0 * math.prod(op.result.shape) * inner.size, reads=(1, 1))


@rule(*(f"tosa.reduce_{name}" for name in REDUCTIONS))
def reduce(op: Op) -> Rule:
    """Other dimensions, for nothing. The axis leaves a partial value; if NaN is ignored, it gathers one a device."""
    axis, skips = op.attr("axis"), "IGNORE" in op.attr("nan_mode", "")
    loops, kind = parallel(op.operands[0].shape), REDUCTIONS[op.name.removeprefix("tosa.reduce_")]
    loops[axis] = Loop(loops[axis].size, None if skips else kind, moves=skips)

    def twice(local: Local) -> Sequence[Value]:
        (part,), axes = local.emit(), local.axes(loops[axis])
        return local.emit([local.b.collective("all_gather", part, axes, gather_axis=axis)]) if axes else [part]

    result: list[Index] = [None if d == axis else loop for d, loop in enumerate(loops)]
    return Rule([loops], [result], twice if skips else None, reads=(1,))


@rule("tosa.argmax", "tosa.reverse", "tosa.concat")
def along(op: Op) -> Rule:
    """Every dimension but the axis, for nothing."""
    axis = op.attr("axis")
    loops: list[Index] = [None if d == axis else Loop(size) for d, size in enumerate(op.operands[0].shape)]
    return Rule([loops] * len(op.operands), [list(filter(None, loops)) if op.name == "tosa.argmax" else loops])


@rule("tosa.transpose")
def transpose(op: Op) -> Rule:
    """Every dimension, for nothing."""
    loops, order = parallel(op.operands[0].shape), op.attr("perms")
    return unsplit(op) if order is None else Rule([loops], [[loops[d] for d in order]])
