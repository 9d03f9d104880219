"""Ops of arith and math on tensors, and constants."""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Dense, Op, Type, Value
from shardwright.core.ir.types import DTYPES, DYNAMIC
from shardwright.core.rules import Rule, parallel, rule, unsplit
from shardwright.mlir.asm.literals import constant_array, is_splat
from shardwright.mlir.asm.syntax import SYNTAX
from shardwright.mlir.dialects.scalars import is_scalar_op
from shardwright.mlir.shard.rules.common import Local, elementwise


@rule(*(name for name in SYNTAX if is_scalar_op(name) and name != "arith.constant"), "tensor.cast", "tensor.bitcast")
def pointwise(op: Op) -> Rule:
    """Every dimension, for nothing."""
    if op.result.type.kind != "tensor" or any(v.rank not in (0, op.result.rank) for v in op.operands):
        return unsplit(op)
    loops = parallel(op.result.shape)
    return (
        elementwise(op, [loops if v.rank else [] for v in op.operands], loops) if op.operands[-1].rank else unsplit(op)
    )


@rule("arith.constant", "tosa.const")
def constant(op: Op) -> Rule:
    """A repeated number is made in any sharding. Every device has any other literal, and cuts its tile from it."""
    key, type = "value" if op.attr("value") else "values", op.result.type
    dense = op.attr(key)
    if not dense or not is_splat(dense) or type.kind not in ("tensor", "") or type.dtype not in DTYPES:
        return unsplit(op)
    loops, element = (
        parallel(type.shape),
        Dense(Type.scalar(type.dtype), dense.text.removeprefix("dense<").rstrip(">"), None),
    )

    def repeated(local: Local) -> Sequence[Value]:
        b, (tile,) = local.b, local.types
        if DYNAMIC in tile.shape:
            extents = [b.share(loop.size, local.axes(loop)) for loop in loops]
            made = b.repeated(b.emit_value("arith.constant", element.type, value=element), extents)
        else:
            (made,) = local.emit(**{key: dense._replace(type=tile)})
        return [b.knowing(made, constant_array(element).item())]

    return Rule([], [loops], repeated)


@rule(
    "shard.sharding", "shard.grid_shape", "tosa.const_shape", "tensor.from_elements", "tensor.extract", "tensor.insert"
)
def whole(op: Op) -> Rule:
    """None."""
    return unsplit(op)
