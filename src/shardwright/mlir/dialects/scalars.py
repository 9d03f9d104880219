"""What the arith, math, index and affine ops compute, on arrays of NumPy or of JAX.

MLIR's integers have no sign. They are held signed, and `i1` as a boolean. Throughout, `xp` is numpy or jax.numpy.

>>> from shardwright.core.ir import Type, Value
>>> x = Value(Type.scalar("i8"))
>>> print(compute(np, Op("arith.maxui", (x, x), (x,)), np.int8(-1), np.int8(5)))
-1
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from importlib import import_module
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from shardwright.core.ir import Op
from shardwright.core.ir.types import is_float
from shardwright.mlir.asm.literals import constant_array, evaluate_affine, numpy_type, parse_affine_map
from shardwright.mlir.asm.places import require

# An array or a scalar of NumPy's or of JAX's. They share no type, and reading MLIR must not wait for JAX's import.
Array: TypeAlias = Any


def as_signed(x: Array) -> Array:
    """Return integers as signed ones. True is then -1."""
    return -x.astype("i1") if x.dtype == bool else x.astype(f"i{x.dtype.itemsize}")


def as_unsigned(x: Array) -> Array:
    return x.astype(f"u{x.dtype.itemsize}")


def divide_toward_zero(x: Array, y: Array) -> Array:
    was_rounded_away = (x % y != 0) & ((x < 0) != (y < 0))
    return x // y + was_rounded_away.astype(x.dtype)


def _divide_upward(_: ModuleType, x: Array, y: Array) -> Array:
    return x // y + (x % y != 0).astype(x.dtype)


def _round_half_away(xp: ModuleType, x: Array) -> Array:
    whole = xp.trunc(x)
    return xp.where(xp.abs(x - whole) == 0.5, whole + xp.sign(x), xp.rint(x))


def _count_leading_zeros(xp: ModuleType, x: Array) -> Array:
    # Set every bit below the highest one. The zeros that are left are the leading ones.
    shift = 1
    while shift < 8 * x.dtype.itemsize:
        x = x | (x >> shift)
        shift *= 2
    return xp.bitwise_count(~x)


def _integer_power(xp: ModuleType, x: Array, exponent: Array) -> Array:
    """A negative power is a fraction, and so gives 0, unless it is one of 1 or -1."""
    return xp.where((exponent >= 0) | (xp.abs(x) == 1), xp.power(x, xp.abs(exponent)), 0)


def _is_normal(xp: ModuleType, x: Array) -> Array:
    smallest = import_module("ml_dtypes").finfo(x.dtype).tiny
    return xp.isfinite(x) & (xp.abs(x) >= smallest)


def _from_numpy(name: str) -> Callable[..., Array]:
    return lambda xp, *args: getattr(xp, name)(*args)


def _from_scipy(name: str) -> Callable[..., Array]:
    def function(xp: ModuleType, x: Array) -> Array:
        special = import_module("scipy.special" if xp is np else "jax.scipy.special")
        return getattr(special, name)(x if x.dtype.itemsize > 2 else x.astype("f4"))

    return function


_NAMED_AS_IN_NUMPY = """acos acosh asin asinh atan atanh atan2 cbrt ceil copysign cos cosh exp exp2 expm1 floor isfinite
isinf isnan log log10 log1p log2 sin sinh sqrt tan tanh trunc"""
# The ops that each of NumPy's other functions computes.
_OPS_OF_NUMPY = {
    "add": "addi addf",
    "subtract": "subi subf",
    "multiply": "muli mulf",
    "divide": "divf",
    "floor_divide": "floordivsi divui",
    "fmod": "remf remsi",
    "remainder": "remui",
    "negative": "negf",
    "abs": "absf absi",
    "power": "powf",
    "rint": "roundeven",
    "clip": "clampf",
    "maximum": "maxsi maxui maximumf",
    "minimum": "minsi minui minimumf",
    "fmax": "maxnumf",
    "fmin": "minnumf",
    "bitwise_and": "andi",
    "bitwise_or": "ori",
    "bitwise_xor": "xori",
    "bitwise_count": "ctpop",
    "left_shift": "shli",
    "right_shift": "shrsi shrui",
}
_CASTS = "extf truncf extsi extui trunci sitofp uitofp fptosi fptoui index_cast index_castui"

# By an op's name without its dialect. Each takes `xp` and the operands, and `compute` converts what it returns.
_FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{name: _from_numpy(name) for name in _NAMED_AS_IN_NUMPY.split()},
    **{name: _from_numpy(function) for function, names in _OPS_OF_NUMPY.items() for name in names.split()},
    **dict.fromkeys(_CASTS.split(), lambda _, x: x),
    "divsi": lambda _, x, y: divide_toward_zero(x, y),
    "ceildivsi": _divide_upward,
    "ceildivui": _divide_upward,
    "erf": _from_scipy("erf"),
    "erfc": _from_scipy("erfc"),
    "rsqrt": lambda xp, x: 1 / xp.sqrt(x),
    "round": _round_half_away,
    "fma": lambda _, x, y, z: x * y + z,
    "fpowi": lambda xp, x, exponent: xp.power(x, exponent.astype(x.dtype)),
    "ipowi": _integer_power,
    "ctlz": _count_leading_zeros,
    "cttz": lambda xp, x: xp.bitwise_count(~x & (x - 1)),
    "isnormal": _is_normal,
}
# `compute` has a case for each of these.
_OTHER_OPS = ("constant", "constanti", "select", "cmpi", "cmpf", "bitcast", "apply", "min", "max")
_KNOWN_OPS = frozenset([*_FUNCTIONS, *_OTHER_OPS])
_UNSIGNED = "divui remui ceildivui shrui maxui minui extui uitofp index_castui ctlz cttz ctpop"
UNSIGNED = frozenset(_UNSIGNED.split())  # the ops that take their operands as unsigned
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_INDEX_CASTS = {"casts": "index_cast", "castu": "index_castui"}


def as_arith(name: str) -> str:
    """Return an op's name without its dialect. For one of the index dialect, that is what arith calls it.

    >>> as_arith("math.exp"), as_arith("index.divs")
    ('exp', 'divsi')
    """
    dialect, _, name = name.partition(".")
    if dialect == "index":
        return _INDEX_CASTS.get(name, f"{name}i")
    return name


def is_scalar_op(name: str) -> bool:
    """Return whether `compute` knows the op."""
    return name.startswith(("arith.", "math.", "index.", "affine.")) and as_arith(name) in _KNOWN_OPS


def compute(xp: ModuleType, op: Op, *args: Array) -> Array:
    """Return the result of `op` on `args`, which may have any shapes that broadcast."""
    name = as_arith(op.name)
    dtype = numpy_type(op.result.dtype)
    if name == "constant":
        return constant_array(op.attr("value"))
    if name == "constanti":  # index.constant
        return np.int64(op.attr("value"))
    if name == "select":
        return xp.where(*args)
    if name == "bitcast":
        return xp.asarray(args[0]).view(dtype)
    if name == "cmpi":
        return _compare_integers(op.attr("predicate"), *args)
    if name == "cmpf":
        return _compare_floats(xp, op.attr("predicate"), *args)
    if op.name.startswith("affine."):
        return _apply_map(xp, op, args, dtype)

    require(op.attr("roundingmode") in (None, "to_nearest_even"), "only to_nearest_even can be run. Use that rounding.")
    as_integer = as_unsigned if name in UNSIGNED else as_signed
    inputs = [x if is_float(operand.dtype) else as_integer(x) for x, operand in zip(args, op.operands, strict=True)]
    result = _FUNCTIONS[name](xp, *inputs)
    if name == "fptoui":
        result = result.astype(f"u{dtype.itemsize}")
    if dtype == np.bool_:
        result = result.astype("i1") & 1  # An i1 is the lowest bit, and not whether any is set.
    return result.astype(dtype)


def _apply_map(xp: ModuleType, op: Op, args: Sequence[Array], dtype: np.dtype) -> Array:
    """Compute affine.min or affine.max; or affine.apply, whose map has one result."""
    map = parse_affine_map(op.attr("map"))
    dims = args[: map.num_dims]
    symbols = args[map.num_dims :]
    results = [xp.asarray(evaluate_affine(expr, dims, symbols), dtype) for expr in map.results]
    return reduce(xp.minimum if op.name == "affine.min" else xp.maximum, results)


def _compare_integers(predicate: str, x: Array, y: Array) -> Array:
    as_integer = as_unsigned if predicate.startswith("u") else as_signed
    return _COMPARISONS[predicate[-2:]](as_integer(x), as_integer(y))


def _compare_floats(xp: ModuleType, predicate: str, x: Array, y: Array) -> Array:
    """Where there is a NaN, a predicate that starts with u holds, and one that starts with o does not."""
    unordered = xp.isnan(x) | xp.isnan(y)
    if predicate in ("true", "false", "ord", "uno"):
        return xp.where(unordered, predicate in ("true", "uno"), predicate in ("true", "ord"))
    return xp.where(unordered, predicate.startswith("u"), _COMPARISONS[predicate[1:]](x, y))
