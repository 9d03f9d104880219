"""TOSA's spelling and verifiers. Any of its ops without regions can be read and written."""

from __future__ import annotations

from shardwright.core.ir import Op
from shardwright.mlir.asm.places import require
from shardwright.mlir.asm.syntax import Scope, define
from shardwright.mlir.dialects.checks import expect_shape
from shardwright.mlir.dialects.tensor import verify_concat
from shardwright.mlir.dialects.tosa_windows import CONVOLUTIONS, POOLS, verify_windows

# The elementwise ops, with select.
UNARY = """abs bitwise_not cast ceil clamp clz cos erf exp floor identity log logical_not negate reciprocal rsqrt
sigmoid sin tanh"""
BINARY = """add arithmetic_right_shift bitwise_and bitwise_or bitwise_xor equal greater greater_equal intdiv int_div
logical_and logical_left_shift logical_or logical_right_shift logical_xor maximum minimum mul pow sub"""
# For each `tosa.reduce_<name>`, what a `Sharding` calls that reduction.
REDUCTIONS = {"sum": "sum", "product": "product", "max": "max", "min": "min", "all": "and", "any": "or"}

_UNVERIFIED = "fft2d gather pad rescale reshape resize rfft2d scatter slice table tile custom"
_ARITIES = {"tosa.select": 3} | {f"tosa.{name}": 2 for name in BINARY.split()}


def elementwise_operand_count(op: Op) -> int:
    """Return how many operands broadcast to the result. Any others are zero points and shifts."""
    return _ARITIES.get(op.name, 1)


def _verify_elementwise(op: Op, _: Scope) -> None:
    """Each extent of an operand is 1 or that of the result, and the result is no larger than its operands."""
    count = elementwise_operand_count(op)
    require(len(op.operands) >= count, f"it needs {count} operands.")
    operands = op.operands[:count]
    result = op.result
    require(all(x.rank == result.rank for x in operands), "its operands and its result must have one rank.")
    for x in operands:
        allowed = [1 if own == 1 else size for own, size in zip(x.shape, result.shape, strict=True)]
        expect_shape(x, allowed, "from the result")
    broadcast = operands[0].shape
    for x in operands[1:]:
        broadcast = tuple(own if size == 1 else size for size, own in zip(broadcast, x.shape, strict=True))
    expect_shape(result, broadcast, "from the operands")


def _verify_matmul(op: Op, _: Scope) -> None:
    require(
        len(op.operands) in (2, 4) and op.operands[0].rank == op.result.rank == 3, "it needs two operands of rank 3."
    )
    batch, rows, inner = op.operands[0].shape
    columns = op.result.shape[2]
    expect_shape(op.operands[1], (batch, inner, columns), "from the first operand and the result")
    expect_shape(op.result, (batch, rows, None), "from the first operand")


def _verify_along_axis(op: Op, _: Scope) -> None:
    """A reduction leaves an extent of 1 at its axis, argmax leaves no dimension, and reverse leaves it as it is."""
    shape = list(op.operands[0].shape)
    axis = op.attr("axis")
    require(0 <= axis < len(shape), f"its axis must lie between 0 and {len(shape) - 1}.")
    if op.name == "tosa.argmax":
        del shape[axis]
    elif op.name != "tosa.reverse":
        shape[axis] = 1
    expect_shape(op.result, shape, f"from the operand and axis {axis}")


def _verify_transpose(op: Op, _: Scope) -> None:
    shape = op.operands[0].shape
    order = op.attr("perms")
    if order is not None:  # Before LLVM 21 they were an operand.
        require(sorted(order) == list(range(len(shape))), "its perms must have each dimension once.")
        expect_shape(op.result, [shape[dim] for dim in order], "from perms")


_ANY_OPERANDS = "%inputs* {} : T->T"
_ALONG_AXIS = " ".join(f"reduce_{name}" for name in REDUCTIONS) + " argmax reverse"
_WINDOWED = " ".join(name.removeprefix("tosa.") for name in CONVOLUTIONS + POOLS)
_WINDOW = "$dilation:i64s $kernel:i64s $out_pad:i64s $pad:i64s $stride:i64s"

define("tosa", f"{UNARY} {BINARY} select", _ANY_OPERANDS, verify=_verify_elementwise)
define("tosa", "matmul", _ANY_OPERANDS, verify=_verify_matmul)
define("tosa", _ALONG_AXIS, "%x {} : T->T", more="$axis:i32!", verify=_verify_along_axis)
define("tosa", "concat", _ANY_OPERANDS, more="$axis:i32!", verify=verify_concat)
define("tosa", "transpose", "%x ?( , %order )? {} : T->T", more="$perms:i32s", verify=_verify_transpose)
define("tosa", _WINDOWED, _ANY_OPERANDS, more=_WINDOW, verify=verify_windows)
define("tosa", _UNVERIFIED, _ANY_OPERANDS, results=None)
define("tosa", "const_shape", _ANY_OPERANDS, more="$values:typed $value:typed")
define("tosa", "const", "", more="$values:typed $value:typed")
