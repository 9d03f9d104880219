"""Scalars in OpenCL C: their types, their constants, and the ops of arith and math.

Integers are kept in signed types, and are cast where an op reads them as unsigned. An i1 is a char that is 0 or 1.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardwright.core.ir import Op
from shardwright.core.ir.types import is_float
from shardwright.mlir.asm.places import Invalid
from shardwright.mlir.dialects.scalars import UNSIGNED, as_arith
from shardwright.xegpu.descriptors import bit_width
from shardwright.xegpu.opencl.terms import Term

# Narrow floats are computed as float and rounded after each op.
PRELUDE = """\
#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define load_f16(p, i) (float)(p)[i]
#define store_f16(p, i, x) (p)[i] = (half)(x)
#define round_f16(x) (float)(half)(x)
#else
#define load_f16(p, i) vload_half(i, p)
#define store_f16(p, i, x) vstore_half(x, i, p)
#define round_f16(x) from_f16(to_f16(x))
#endif
ushort to_f16(float x) { ushort h; vstore_half(x, 0, (half *)&h); return h; }
float from_f16(ushort h) { return vload_half(0, (half *)&h); }
ushort to_bf16(float x) { uint u = as_uint(x); return isnan(x) ? 0x7FC0 : (u + 0x7FFF + (u >> 16 & 1)) >> 16; }
float from_bf16(ushort h) { return as_float((uint)h << 16); }
float round_bf16(float x) { return from_bf16(to_bf16(x)); }
"""
_NARROW_FLOATS = ("f16", "bf16")
_FLOAT_TYPES = {"f16": "float", "bf16": "float", "tf32": "float", "f32": "float", "f64": "double"}
_INTEGER_TYPES = {1: "char", 8: "char", 16: "short", 32: "int", 64: "long"}

_DIVISOR = "({1} ? {1} : 1)"  # A division by zero would stop a CPU runtime.
_QUOTIENT = "{0} / " + _DIVISOR
_REMAINDER = "{0} % " + _DIVISOR
# For the names of some ops, the formats of their expressions.
_FORMATS_BY_NAMES = {
    "addi addf": "{0} + {1}",
    "subi subf": "{0} - {1}",
    "muli mulf": "{0} * {1}",
    "divf": "{0} / {1}",
    "negf": "-{0}",
    "andi": "{0} & {1}",
    "ori": "{0} | {1}",
    "xori": "{0} ^ {1}",
    "shli": "{0} << {1}",
    "shrsi shrui": "{0} >> {1}",
    "divsi divui": _QUOTIENT,
    "remsi remui": _REMAINDER,
    "floordivsi": _QUOTIENT + " - (" + _REMAINDER + " != 0 && ({0} < 0) != ({1} < 0))",
    "ceildivsi ceildivui": _QUOTIENT + " + (" + _REMAINDER + " != 0 && ({0} < 0) == ({1} < 0))",
    "maxsi maxui": "max({0}, {1})",
    "minsi minui": "min({0}, {1})",
    "maximumf": "isnan({0}) || isnan({1}) ? {0} + {1} : fmax({0}, {1})",
    "minimumf": "isnan({0}) || isnan({1}) ? {0} + {1} : fmin({0}, {1})",
    "select": "{0} ? {1} : {2}",
}
_FORMATS = {name: format for names, format in _FORMATS_BY_NAMES.items() for name in names.split()}

# The ops that are one call of a built-in function.
_SAME_NAMES = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp2 expm1 floor fma
isfinite isinf isnan isnormal log log10 log1p log2 round rsqrt sin sinh sqrt tan tanh trunc"""
_FUNCTIONS = {name: name for name in _SAME_NAMES.split()} | {
    "absf": "fabs",
    "absi": "abs",
    "maxnumf": "fmax",
    "minnumf": "fmin",
    "remf": "fmod",
    "powf": "pow",
    "fpowi": "pown",
    "roundeven": "rint",
    "ctlz": "clz",
    "cttz": "ctz",
    "ctpop": "popcount",
    "clampf": "clamp",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_WRAPPING = ("addi", "subi", "muli", "shli")  # In C these may not overflow a signed type.


def unknown_op() -> Invalid:
    return Invalid("the OpenCL back end does not know this op. Run it in the simulator.")


def c_type(dtype: str) -> str:
    """The type in which a lane computes with it."""
    found = _FLOAT_TYPES.get(dtype) if is_float(dtype) else _INTEGER_TYPES.get(bit_width(dtype))
    if not found:
        raise Invalid(f"OpenCL has no {dtype}.")
    return found


def constant(value: np.generic, dtype: str) -> Term:
    """It is written by its bits, which is exact for any float and for the least integer."""
    if dtype == "f64":
        return Term(f"as_double({int(np.asarray(value).astype('f8').view('u8')):#x}UL)")
    if is_float(dtype):
        return Term(f"as_{c_type(dtype)}({int(np.asarray(value).astype('f4').view('u4')):#x}U)")
    size = 8 if bit_width(dtype) == 1 else bit_width(dtype) // 8
    number = int(np.asarray(value).astype(f"i{size}"))
    if dtype == "index":
        return Term.of(number)
    return Term(f"(({c_type(dtype)}){number % (1 << 64)}UL)", False, number, number)


def rounded(text: str, dtype: str) -> str:
    return f"round_{dtype}({text})" if dtype in _NARROW_FLOATS else text


def expression(op: Op, args: Sequence[Term]) -> str:
    """An op of arith or math, on one element."""
    dtype = op.result.dtype
    operands = [f"({_as_operand(op, arg, value.dtype)})" for arg, value in zip(args, op.operands, strict=True)]
    computed = _compute(op, operands)
    text = f"({c_type(dtype)})({computed})"
    return f"{text} & 1" if dtype == "i1" else rounded(text, dtype)


def _as_operand(op: Op, x: Term, dtype: str) -> str:
    """`x`, as the op reads it."""
    name = as_arith(op.name)
    if is_float(dtype) or name == "select":
        return x.text
    if name in _WRAPPING:
        return f"(ulong)(u{c_type(dtype)}){x}"
    if name in UNSIGNED or (name == "cmpi" and op.attr("predicate").startswith("u")):
        return f"(u{c_type(dtype)}){x}"
    return f"-{x}" if dtype == "i1" else x.text  # As a signed number, true is -1.


def _compute(op: Op, operands: Sequence[str]) -> str:
    """The expression, before it is cast to the type of the result."""
    name = as_arith(op.name)
    if name in _FORMATS:
        return _FORMATS[name].format(*operands)
    if name in _FUNCTIONS:
        return f"{_FUNCTIONS[name]}({', '.join(operands)})"
    if name == "cmpi":
        x, y = operands
        return f"{x} {_COMPARISONS[op.attr('predicate')[-2:]]} {y}"
    if name == "cmpf":
        return _compare_floats(op.attr("predicate"), *operands)
    if name == "bitcast":
        return _bitcast(operands[0], op.operands[0].dtype, op.result.dtype)
    if name == "fptoui":
        return f"(u{c_type(op.result.dtype)}){operands[0]}"
    if "cast" in name or name.startswith(("ext", "trunc", "fpto")) or name.endswith("tofp"):
        return operands[0]
    raise unknown_op()


def _compare_floats(predicate: str, x: str, y: str) -> str:
    """A predicate is true, false, ord or uno, or else a comparison after o or u. With u it holds for a NaN."""
    with_nan = int(predicate == "true" or predicate.startswith("u"))
    operator = _COMPARISONS.get(predicate[1:])
    without_nan = f"{x} {operator} {y}" if operator else int(predicate in ("true", "ord"))
    return f"isunordered({x}, {y}) ? {with_nan} : {without_nan}"


def _bitcast(x: str, old: str, new: str) -> str:
    bits = f"to_{old}{x}" if old in _NARROW_FLOATS else x
    return f"from_{new}({bits})" if new in _NARROW_FLOATS else f"as_{c_type(new)}({bits})"
