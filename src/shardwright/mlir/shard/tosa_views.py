"""TOSA's slice and pad as ops of the tensor dialect. Those take amounts that differ from device to device."""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Op, Type
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.builder import OpBuilder
from shardwright.mlir.asm.literals import INDEX
from shardwright.mlir.asm.places import require
from shardwright.mlir.dialects.checks import expect_shape


def slice_ops(op: Op, starts: Sequence[int]) -> tuple[Op, ...]:
    """Return the ops that give the result of a `tosa.slice`. None if that has a dynamic extent."""
    x = op.operands[0]
    sizes = op.result.shape
    if DYNAMIC in sizes:
        return ()
    require(len(starts) == len(sizes) == x.rank, f"it needs {x.rank} starts, and a result of that rank.")
    is_inside = all(0 <= start <= whole - size for start, size, whole in zip(starts, sizes, x.shape, strict=True))
    require(is_inside, "the slice runs past its operand. Keep it inside.")
    b = _builder_at(op)
    strides = [1] * x.rank
    b.emit_value(
        "tensor.extract_slice", op.result.type, x=x, static_offsets=starts, static_sizes=sizes, static_strides=strides
    )
    return _with_results_of(op, b.ops)


def pad_ops(op: Op, padding: Sequence[int]) -> tuple[Op, ...]:
    """Return the ops that give the result of a `tosa.pad`. `padding` has the low and the high of each dimension."""
    x, _, fill = op.operands
    require(len(padding) == 2 * x.rank and min(padding) >= 0, f"it needs {2 * x.rank} amounts, none of them negative.")
    lows = padding[::2]
    highs = padding[1::2]
    expect_shape(op.result, map(sum, zip(lows, x.shape, highs, strict=True)), "the operand with its padding")
    b = _builder_at(op)
    element = b.emit_value("tensor.extract", Type.scalar(x.dtype), tensor=fill, indices=[b.constant(0)] * fill.rank)
    region = b.region([INDEX] * x.rank, lambda *_: [element])
    b.emit_value("tensor.pad", op.result.type, [region], x=x, static_low=lows, static_high=highs)
    return _with_results_of(op, b.ops)


def _builder_at(op: Op) -> OpBuilder:
    b = OpBuilder()
    b.location = op.location
    return b


def _with_results_of(op: Op, ops: Sequence[Op]) -> tuple[Op, ...]:
    return (*ops[:-1], ops[-1].with_results(op.results))
