"""Ops of arith and math on tensors, and constants."""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Dense, Op, Type, Value
from shardwright.core.ir.types import DTYPES, DYNAMIC
from shardwright.core.rules import Rule, parallel, rule, unsplit
from shardwright.mlir.asm.literals import constant_array, is_splat
from shardwright.mlir.asm.syntax import SYNTAX
from shardwright.mlir.dialects.scalars import is_scalar_op
from shardwright.mlir.shard.rules.common import Local, elementwise_rule

_SCALAR_OPS = [name for name in SYNTAX if is_scalar_op(name) and name != "arith.constant"]


@rule(*_SCALAR_OPS, "tensor.cast", "tensor.bitcast")
def pointwise(op: Op) -> Rule:
    """Every dimension, for nothing."""
    ranks_agree = all(operand.rank in (0, op.result.rank) for operand in op.operands)
    if op.result.type.kind != "tensor" or not ranks_agree or not op.operands[-1].rank:
        return unsplit(op)
    loops = parallel(op.result.shape)
    return elementwise_rule(op, [loops if operand.rank else [] for operand in op.operands], loops)


@rule("arith.constant", "tosa.const")
def constant(op: Op) -> Rule:
    """A repeated number is made in any sharding. Every device has any other literal, and cuts its tile from it."""
    key = "value" if op.attr("value") else "values"
    dense = op.attr(key)
    type = op.result.type
    if not dense or not is_splat(dense) or type.kind not in ("tensor", "") or type.dtype not in DTYPES:
        return unsplit(op)
    loops = parallel(type.shape)
    element = Dense(Type.scalar(type.dtype), dense.text.removeprefix("dense<").rstrip(">"), None)

    def repeat_element(local: Local) -> Sequence[Value]:
        b = local.b
        (tile_type,) = local.types
        if DYNAMIC in tile_type.shape:
            extents = [b.tile_extent(loop.size, local.axes(loop)) for loop in loops]
            tile = b.splat(b.emit_value("arith.constant", element.type, value=element), extents)
        else:
            (tile,) = local.emit(**{key: dense._replace(type=tile_type)})
        return [b.mark_known(tile, constant_array(element).item())]

    return Rule([], [loops], repeat_element)


@rule(
    "shard.sharding", "shard.grid_shape", "tosa.const_shape", "tensor.from_elements", "tensor.extract", "tensor.insert"
)
def whole(op: Op) -> Rule:
    """None."""
    return unsplit(op)
