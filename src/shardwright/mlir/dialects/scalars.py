"""What the arith, math, index and affine ops compute, on arrays of NumPy or of JAX.

MLIR's integers have no sign. They are held signed, and `i1` as a boolean.

>>> from shardwright.core.ir import Type, Value
>>> x = Value(Type.scalar("i8"))
>>> print(compute(np, Op("arith.maxui", (x, x), (x,)), np.int8(-1), np.int8(5)))
-1
"""

from __future__ import annotations

import importlib
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from shardwright.core.ir import Op
from shardwright.core.ir.types import is_float
from shardwright.mlir.asm.literals import affine_map, array, evaluate, numpy_type
from shardwright.mlir.asm.places import need


def signed(x: Any) -> Any:
    return -x.astype("i1") if x.dtype == bool else x.astype(f"i{x.dtype.itemsize}")


def unsigned(x: Any) -> Any:
    return x.astype(f"u{x.dtype.itemsize}")


def _quotient(x: Any, y: Any) -> Any:
    return x // y + ((x % y != 0) & ((x < 0) != (y < 0))).astype(x.dtype)


def _special(name: str) -> Callable[..., Any]:
    def function(xp: Any, x: Any) -> Any:
        module = importlib.import_module("scipy.special" if xp is np else "jax.scipy.special")
        return getattr(module, name)(x if x.dtype.itemsize > 2 else x.astype("f4"))

    return function


def _leading_zeros(xp: Any, x: Any) -> Any:
    for shift in (1, 2, 4, 8, 16, 32)[: (8 * x.dtype.itemsize).bit_length() - 1]:
        x = x | x >> shift
    return xp.bitwise_count(~x)


def _power(xp: Any, x: Any, n: Any) -> Any:
    return xp.where((n >= 0) | (xp.abs(x) == 1), xp.power(x, xp.abs(n)), 0)


def _named(name: str) -> Callable[..., Any]:
    return lambda xp, *args: getattr(xp, name)(*args)


_NUMPY = """addi=add addf=add subi=subtract subf=subtract muli=multiply mulf=multiply divf=divide remf=fmod
negf=negative floordivsi=floor_divide divui=floor_divide remsi=fmod remui=remainder andi=bitwise_and ori=bitwise_or
xori=bitwise_xor shli=left_shift shrsi=right_shift shrui=right_shift maxsi=maximum maxui=maximum maximumf=maximum
maxnumf=fmax minsi=minimum minui=minimum minimumf=minimum minnumf=fmin absf=abs absi=abs acos acosh asin asinh atan
atanh atan2 cbrt ceil copysign cos cosh exp exp2 expm1 floor isfinite isinf isnan log log10 log1p log2 powf=power
roundeven=rint sin sinh sqrt tan tanh trunc ctpop=bitwise_count clampf=clip"""
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{pair.partition("=")[0]: _named(pair.rpartition("=")[2]) for pair in _NUMPY.split()},
    "divsi": lambda _, x, y: _quotient(x, y),
    "ceildivsi": lambda _, x, y: x // y + (x % y != 0).astype(x.dtype),
    "ceildivui": lambda _, x, y: x // y + (x % y != 0).astype(x.dtype),
    "erf": _special("erf"),
    "erfc": _special("erfc"),
    "rsqrt": lambda xp, x: 1 / xp.sqrt(x),
    "round": lambda xp, x: xp.where(xp.abs(x - xp.trunc(x)) == 0.5, xp.trunc(x) + xp.sign(x), xp.rint(x)),
    "fma": lambda _, x, y, z: x * y + z,
    "fpowi": lambda xp, x, n: xp.power(x, n.astype(x.dtype)),
    "ipowi": _power,
    "ctlz": _leading_zeros,
    "cttz": lambda xp, x: xp.bitwise_count(~x & (x - 1)),
    "isnormal": lambda xp, x: xp.isfinite(x) & (xp.abs(x) >= importlib.import_module("ml_dtypes").finfo(x.dtype).tiny),
}
_CASTS = "extf truncf extsi extui trunci sitofp uitofp fptosi fptoui index_cast index_castui"
_UNSIGNED = "divui remui ceildivui shrui maxui minui extui uitofp index_castui ctlz cttz ctpop"
UNSIGNED = frozenset(_UNSIGNED.split())
FUNCTIONS |= dict.fromkeys(_CASTS.split(), lambda _, x: x)
_ORDERS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def as_arith(name: str) -> str:
    """What the arith dialect calls an op of the index dialect; and any other's own name."""
    dialect, _, name = name.partition(".")
    return name if dialect != "index" else {"casts": "index_cast", "castu": "index_castui"}.get(name, f"{name}i")


def is_scalar_op(name: str) -> bool:
    own = name.startswith(("arith.", "math.", "index.", "affine."))
    others = ("constant", "constanti", "select", "cmpi", "cmpf", "bitcast", "apply", "min", "max")
    return own and (as_arith(name) in FUNCTIONS or as_arith(name) in others)


def compute(xp: Any, op: Op, *args: Any) -> Any:
    """`xp` is numpy or jax.numpy. The operands may have any shapes that broadcast."""
    name, dtype = as_arith(op.name), numpy_type(op.result.dtype)
    if name in ("constant", "constanti"):
        return array(op.attr("value")) if name == "constant" else np.int64(op.attr("value"))
    if name == "select":
        return xp.where(*args)
    if name == "bitcast":
        return xp.asarray(args[0]).view(dtype)
    if op.name.startswith("affine."):
        map = affine_map(op.attr("map"))
        values = (xp.asarray(evaluate(own, args[: map.num_dims], args[map.num_dims :]), dtype) for own in map.results)
        return reduce(xp.minimum if name == "min" else xp.maximum, values)
    if name in ("cmpi", "cmpf"):
        return _compare(xp, op.attr("predicate"), name == "cmpf", *args)
    need(op.attr("roundingmode") in (None, "to_nearest_even"), "only to_nearest_even can be run. Use that rounding.")
    view = unsigned if name in UNSIGNED else signed
    result = FUNCTIONS[name](xp, *(x if is_float(v.dtype) else view(x) for x, v in zip(args, op.operands, strict=True)))
    if name == "fptoui":
        result = result.astype(f"u{dtype.itemsize}")
    return (result.astype("i1") & 1 if dtype == np.bool_ else result).astype(dtype)


def _compare(xp: Any, predicate: str, floats: bool, x: Any, y: Any) -> Any:
    if not floats:
        view = unsigned if predicate[0] == "u" else signed
        return _ORDERS[predicate[-2:]](view(x), view(y))
    unordered = xp.isnan(x) | xp.isnan(y)
    if predicate in ("true", "false", "ord", "uno"):
        return xp.where(unordered, predicate in ("true", "uno"), predicate in ("true", "ord"))
    return xp.where(unordered, predicate[0] == "u", _ORDERS[predicate[1:]](x, y))
