"""Scalars in OpenCL C: their types, their ops, and what is known of an index before the kernel runs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardwright.core.ir import Op
from shardwright.core.ir.types import is_float
from shardwright.mlir.asm.places import Invalid, need
from shardwright.mlir.dialects.scalars import UNSIGNED, as_arith
from shardwright.xegpu.descriptors import width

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
_NARROW = ("f16", "bf16")
_INTEGERS = {1: "char", 8: "char", 16: "short", 32: "int", 64: "long"}


def ctype(dtype: str) -> str:
    need(
        dtype in ("f16", "bf16", "tf32", "f32", "f64") or (not is_float(dtype) and width(dtype) in _INTEGERS),
        f"OpenCL has no {dtype}.",
    )
    return "double" if dtype == "f64" else "float" if is_float(dtype) else _INTEGERS[width(dtype)]


@dataclass(frozen=True)
class Term:
    """A C expression. It lies between `low` and `high`, and is the same in all lanes unless it `varies`."""

    text: str
    varies: bool = False
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def of(value: Term | Any) -> Term:
        return value if isinstance(value, Term) else Term(f"{int(value)}L", False, int(value), int(value))

    def __str__(self) -> str:
        return self.text

    def _with(self, other: Term, sign: str, *ends: float) -> Term:
        known = all(abs(end) < 1 << 62 for end in ends)
        if known and min(ends) == max(ends):
            return Term.of(ends[0])
        bounds = (min(ends), max(ends)) if known else ()
        return Term(f"({self} {sign} {other})", self.varies or other.varies, *bounds)

    def __add__(self, value: Any) -> Term:
        other = Term.of(value)
        if self.low == self.high == 0:
            return other
        return (
            self
            if other.low == other.high == 0
            else self._with(other, "+", self.low + other.low, self.high + other.high)
        )

    def __sub__(self, value: Any) -> Term:
        other = Term.of(value)
        return self._with(other, "-", self.low - other.high, self.high - other.low)

    def __mul__(self, value: Any) -> Term:
        other = Term.of(value)
        ends = (x * y for x in (self.low, self.high) for y in (other.low, other.high))
        return self if other.low == other.high == 1 else self._with(other, "*", *ends)

    def __floordiv__(self, n: int) -> Term:
        whole = self if self.low >= 0 else self - self % n
        return whole._with(Term.of(n), "/", self.low // n, self.high // n)

    def __mod__(self, n: int) -> Term:
        rest = self._with(Term.of(n), "%", 0 if self.low >= 0 else 1 - n, n - 1)
        return rest if self.low >= 0 else (rest + n) % n

    __radd__, __rmul__ = __add__, __mul__

    def inside(self, size: Term | int) -> list[str]:
        """The tests that it is an index into so many elements, but for those that cannot fail."""
        return [f"{self} >= 0"] * (self.low < 0) + [f"{self} < {size}"] * (self.high >= Term.of(size).low)


def constant(value: Any, dtype: str) -> Term:
    if not is_float(dtype):
        number = int(np.asarray(value).astype("i8" if width(dtype) in (1, 64) else f"i{width(dtype) // 8}"))
        return (
            Term.of(number)
            if dtype == "index"
            else Term(f"(({ctype(dtype)}){number % (1 << 64)}UL)", False, number, number)
        )
    wide = np.asarray(value).astype("f8" if dtype == "f64" else "f4")
    return Term(f"as_{ctype(dtype)}({int(wide.view(f'u{wide.itemsize}')):#x}U{'L' * (dtype == 'f64')})")


_DIVISOR = "({1} ? {1} : 1)"  # A division by zero would stop a CPU runtime.
_OPS = {
    **{
        f"{name}{kind}": f"{{0}} {sign} {{1}}"
        for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))
        for kind in "if"
    },
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (("divf", "/"), ("andi", "&"), ("ori", "|"), ("xori", "^"))},
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (("shli", "<<"), ("shrsi", ">>"), ("shrui", ">>"))},
    **{f"{name}{s}i": f"{{0}} {sign} {_DIVISOR}" for name, sign in (("div", "/"), ("rem", "%")) for s in "su"},
    **{f"{name}{s}i": f"{name}({{0}}, {{1}})" for name in ("max", "min") for s in "su"},
    **{
        f"{name}imumf": f"isnan({{0}}) || isnan({{1}}) ? {{0}} + {{1}} : f{name}({{0}}, {{1}})"
        for name in ("max", "min")
    },
    "floordivsi": f"{{0}} / {_DIVISOR} - ({{0}} % {_DIVISOR} != 0 && ({{0}} < 0) != ({{1}} < 0))",
    **{f"ceildiv{s}i": f"{{0}} / {_DIVISOR} + ({{0}} % {_DIVISOR} != 0 && ({{0}} < 0) == ({{1}} < 0))" for s in "su"},
    "negf": "-{0}",
    "select": "{0} ? {1} : {2}",
}
_CALLS = """absf=fabs absi=abs maxnumf=fmax minnumf=fmin remf=fmod powf=pow roundeven=rint ctlz=clz cttz=ctz
ctpop=popcount clampf=clamp fpowi=pown acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp
exp2 expm1 floor fma isfinite isinf isnan isnormal log log10 log1p log2 round rsqrt sin sinh sqrt tan tanh trunc"""
_FUNCTIONS = {pair.partition("=")[0]: pair.rpartition("=")[2] for pair in _CALLS.split()}
_ORDERS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


def expression(op: Op, args: list[Term]) -> str:
    """An op of arith or math, on one element."""
    name, dtype, predicate = as_arith(op.name), op.result.dtype, op.attr("predicate", "")
    wraps = name in ("addi", "subi", "muli", "shli")
    unsigned = wraps or name in UNSIGNED or (name == "cmpi" and predicate[0] == "u")

    def seen(x: Term, own: str) -> str:
        if is_float(own) or name == "select":
            return x.text
        return (
            f"(ulong)(u{ctype(own)}){x}"
            if wraps
            else f"(u{ctype(own)}){x}"
            if unsigned
            else f"-{x}"
            if own == "i1"
            else x.text
        )

    xs = [f"({seen(x, v.dtype)})" for x, v in zip(args, op.operands, strict=True)]
    if name in _OPS:
        text = _OPS[name].format(*xs)
    elif name in _FUNCTIONS:
        text = f"{_FUNCTIONS[name]}({', '.join(xs)})"
    elif name == "cmpi":
        text = f"{xs[0]} {_ORDERS[predicate[-2:]]} {xs[1]}"
    elif name == "cmpf":
        sign = _ORDERS.get(predicate[1:])
        order = f" {sign} ".join(xs) if sign else int(predicate in ("true", "ord"))
        text = f"isunordered({', '.join(xs)}) ? {int(predicate[0] in 'ut')} : {order}"
    elif name == "bitcast":
        given = f"to_{op.operands[0].dtype}{xs[0]}" if op.operands[0].dtype in _NARROW else xs[0]
        text = f"from_{dtype}({given})" if dtype in _NARROW else f"as_{ctype(dtype)}({given})"
    elif name == "fptoui":
        text = f"(u{ctype(dtype)}){xs[0]}"
    elif "cast" in name.replace("bitcast", "") or name.startswith(("ext", "trunc", "fpto")) or name.endswith("tofp"):
        text = xs[0]
    else:
        raise Invalid("the OpenCL back end does not know this op. Run it in the simulator.")
    return rounded(f"({ctype(dtype)})({text})" + " & 1" * (dtype == "i1"), dtype)


def rounded(text: str, dtype: str) -> str:
    return f"round_{dtype}({text})" if dtype in _NARROW else text
