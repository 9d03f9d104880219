"""The text of types, constants and affine maps, and what it stands for.

>>> spell(type_of("vector<2 x 3 x f16>")), array(Dense(type_of("tensor<2xf32>"), "dense<0xFF800000>", None))
('vector<2x3xf16>', array([-inf, -inf], dtype=float32))
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.ir.affine import AffineBinaryOpExpr, AffineConstantExpr, AffineDimExpr, AffineExpr, AffineMap
from xdsl.parser import Parser

from shardwright.core.ir import Dense, Scalar, Type
from shardwright.core.ir.types import DTYPES, DYNAMIC, bits, is_float
from shardwright.mlir.asm.places import Invalid, need

INDEX = Type.scalar("index")
_SHAPED = re.compile(
    r"(tensor|vector|memref|!xegpu\.(?:tensor|mem)_desc)<((?:(?:\d+|\?) ?x ?)*)([a-z]\w*(?:<\w+>)?)(, .*)?>"
)
_ELEMENT = re.compile(r"true|false|-?0x[0-9a-fA-F]+|[-+]?\d+\.?\d*(?:[eE][-+]?\d+)?")


@lru_cache(maxsize=4096)
def type_of(text: str) -> Type:
    """What has no shape that we use, such as an unranked tensor, counts as a scalar of that spelling."""
    if not (found := _SHAPED.fullmatch(text)):
        return Type.scalar(text)
    sizes = re.findall(r"\d+|\?", found[2])
    need(all(s == "?" or (len(s) < 11 and int(s) < DYNAMIC) for s in sizes), f"Keep every extent below {DYNAMIC:,}.")
    return Type(tuple(DYNAMIC if s == "?" else int(s) for s in sizes), found[3], f"{found[1]}<{{}}{found[4] or ''}>")


@lru_cache(maxsize=4096)
def spell(type: Type) -> str:
    return type.form.replace("{}", "".join(f"{'?' if n == DYNAMIC else n}x" for n in type.shape) + type.dtype, 1)


def numpy_type(dtype: str) -> np.dtype:
    """tf32 is held, and computed, as f32."""
    dtype = "f32" if dtype == "tf32" else dtype.replace("si", "i")
    need(dtype in DTYPES, f"{dtype} has no type in NumPy. Use a float, an integer of 8 to 64 bits, i1 or index.")
    return DTYPES[dtype]


def literal(value: Scalar | Sequence[int], type: Type) -> Dense:
    """A scalar, a repeated number or a row of integers."""
    if not isinstance(value, Sequence):
        text = Dense.splat(value, Type((), type.dtype.replace("tf32", "f32"))).text[6:-1]
        text = f"{value:.1f}" if is_float(type.dtype) and value in (0, 1) and str(value) != "-0.0" else text
    else:
        text = str(list(value))
    return Dense(type, f"dense<{text}>" if type.kind else text, None)


def is_splat(dense: Dense) -> bool:
    return not dense.text.startswith(('dense<"', "dense<[", "dense<(", "dense<>", "dense_", "sparse"))


def array(dense: Dense) -> np.ndarray:
    """A repeated element takes no memory."""
    type, text, dtype = dense.type, dense.text, numpy_type(dense.type.dtype)
    need(not text.startswith(("dense_", "sparse")), "the constant's elements are not in its text. Write it as dense<>.")
    try:
        if text.startswith('dense<"'):
            raw = np.frombuffer(bytes.fromhex(text[9:-2]), np.uint8)
            packed = type.dtype == "i1" and len(raw) != type.size
            flat = np.unpackbits(raw, bitorder="little")[: type.size].astype(bool) if packed else raw.view(dtype)
        elif dtype.kind == "c":
            flat = np.array(_ELEMENT.findall(text), float).view(complex).astype(dtype)
        else:
            flat = np.array([_element(word, type.dtype) for word in _ELEMENT.findall(text)], dtype)
        return np.broadcast_to(flat[0], type.shape) if flat.size == 1 else flat.reshape(type.shape)
    except (ValueError, OverflowError):
        raise Invalid(f"the constant's elements do not fit {spell(type)}. Give one, or all {type.size}.") from None


def _element(word: str, dtype: str) -> Any:
    if word in ("true", "false"):
        return word == "true"
    if is_float(dtype) and "x" not in word:
        return float(word)
    number = int(word, 16 if "x" in word else 10)
    if not -(1 << bits(dtype) - 1) <= number < 1 << bits(dtype):
        raise OverflowError
    return np.array(number % (1 << bits(dtype)), f"u{DTYPES[dtype].itemsize}").view(DTYPES[dtype])[()]


@lru_cache(maxsize=4096)
def affine_map(text: str) -> AffineMap:
    """From what stands inside `affine_map<>`."""
    return Parser(Context(), text).parse_affine_map()


def linear(expr: AffineExpr) -> dict[int, int] | None:
    """The coefficient of each dimension, and the constant under -1; or None if the expression is not linear."""
    if isinstance(expr, AffineConstantExpr):
        return {-1: expr.value}
    if isinstance(expr, AffineDimExpr):
        return {expr.position: 1}
    if not isinstance(expr, AffineBinaryOpExpr) or (x := linear(expr.lhs)) is None or (y := linear(expr.rhs)) is None:
        return None
    if expr.kind.name == "Add":
        return {d: x.get(d, 0) + y.get(d, 0) for d in x | y}
    x, y = (y, x) if x.keys() == {-1} else (x, y)
    return {d: c * y[-1] for d, c in x.items()} if expr.kind.name == "Mul" and y.keys() == {-1} else None


def evaluate(expr: AffineExpr, dims: Sequence[Any], symbols: Sequence[Any] = ()) -> Any:
    """On numbers, arrays, or whatever else has their operators."""
    if isinstance(expr, AffineConstantExpr):
        return expr.value
    if not isinstance(expr, AffineBinaryOpExpr):
        return (dims if isinstance(expr, AffineDimExpr) else symbols)[expr.position]  # type: ignore[attr-defined]
    x, y, kind = evaluate(expr.lhs, dims, symbols), evaluate(expr.rhs, dims, symbols), expr.kind.name
    if kind in ("Add", "Mul"):
        return x + y if kind == "Add" else x * y
    return x % y if kind == "Mod" else x // y if kind == "FloorDiv" else (x + y - 1) // y
