"""TOSA's spelling and verifier. Any of its ops without regions can be read and written."""

from __future__ import annotations

from shardwright.core.ir import Op
from shardwright.mlir.asm.places import need
from shardwright.mlir.asm.syntax import Scope, define
from shardwright.mlir.dialects.tensor import expect_shape, verify_concat

UNARY = """abs bitwise_not cast ceil clamp clz cos erf exp floor identity log logical_not negate reciprocal rsqrt
sigmoid sin tanh"""
BINARY = """add arithmetic_right_shift bitwise_and bitwise_or bitwise_xor equal greater greater_equal intdiv int_div
logical_and logical_left_shift logical_or logical_right_shift logical_xor maximum minimum mul pow sub"""
REDUCTIONS = {"sum": "sum", "product": "product", "max": "max", "min": "min", "all": "and", "any": "or"}
_OTHERS = """avg_pool2d conv2d conv3d depthwise_conv2d fft2d gather max_pool2d pad rescale reshape resize rfft2d scatter
slice table tile transpose_conv2d custom"""


def elementwise_operands(op: Op) -> int:
    """How many operands broadcast to the result. Any others are zero points and shifts."""
    name = op.name.removeprefix("tosa.")
    return 3 if name == "select" else 2 if name in BINARY.split() else 1


def _elementwise(op: Op, _: Scope) -> None:
    need(len(op.operands) >= (n := elementwise_operands(op)), f"it needs {n} operands.")
    need(all(x.rank == op.result.rank for x in op.operands[:n]), "its operands and its result must have one rank.")
    for x in op.operands[:n]:
        expect_shape(x, (1 if a == 1 else b for a, b in zip(x.shape, op.result.shape, strict=True)), "from the result")
    widest = (max(sizes, key=lambda n: n != 1) for sizes in zip(*(x.shape for x in op.operands[:n]), strict=True))
    expect_shape(op.result, widest, "from the operands")


def _matmul(op: Op, _: Scope) -> None:
    need(len(op.operands) in (2, 4) and op.operands[0].rank == op.result.rank == 3, "it needs two operands of rank 3.")
    batch, rows, inner = op.operands[0].shape
    expect_shape(op.operands[1], (batch, inner, op.result.shape[2]), "from the first operand and the result")
    expect_shape(op.result, (batch, rows, None), "from the first operand")


def _along(op: Op, _: Scope) -> None:
    shape, axis = op.operands[0].shape, op.attr("axis")
    need(0 <= axis < len(shape), f"its axis must lie between 0 and {len(shape) - 1}.")
    left = {"tosa.argmax": (), "tosa.reverse": (shape[axis],)}.get(op.name, (1,))
    expect_shape(op.result, shape[:axis] + left + shape[axis + 1 :], f"from the operand and axis {axis}")


def _transpose(op: Op, _: Scope) -> None:
    shape, order = op.operands[0].shape, op.attr("perms")
    if order is not None:  # Before LLVM 21 they were an operand.
        need(sorted(order) == list(range(len(shape))), "its perms must have each dimension once.")
        expect_shape(op.result, (shape[d] for d in order), "from perms")


_MANY, _ONE = "%inputs* {} : T->T", "%x {} : T->T"
define("tosa", f"{UNARY} {BINARY} select", _MANY, verify=_elementwise)
define("tosa", "matmul", _MANY, verify=_matmul)
define("tosa", " ".join(f"reduce_{n}" for n in REDUCTIONS) + " argmax reverse", _ONE, more="$axis:i32!", verify=_along)
define("tosa", "concat", _MANY, more="$axis:i32!", verify=verify_concat)
define("tosa", "transpose", "%x ?( , %order )? {} : T->T", more="$perms:i32s", verify=_transpose)
define("tosa", _OTHERS, _MANY, results=None)
define("tosa", "const_shape", _MANY, more="$values:typed $value:typed")
define("tosa", "const", "", more="$values:typed $value:typed")
