"""The text of types, constants and affine maps, and what it stands for.

>>> format_type(parse_type("vector<2 x 3 x f16>"))
'vector<2x3xf16>'
>>> constant_array(Dense(parse_type("tensor<2xf32>"), "dense<0xFF800000>", None))
array([-inf, -inf], dtype=float32)
"""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.ir.affine import (
    AffineBinaryOpExpr,
    AffineBinaryOpKind,
    AffineConstantExpr,
    AffineDimExpr,
    AffineExpr,
    AffineMap,
    AffineSymExpr,
)
from xdsl.parser import Parser

from shardwright.core.ir import Dense, Scalar, Type
from shardwright.core.ir.types import DTYPES, DYNAMIC, bits, is_float
from shardwright.mlir.asm.places import Invalid, require

INDEX = Type.scalar("index")
I1 = Type.scalar("i1")

_SHAPED_TYPE = re.compile(
    r"(?P<kind>tensor|vector|memref|!xegpu\.(?:tensor|mem)_desc)"
    r"<(?P<shape>(?:(?:\d+|\?) ?x ?)*)(?P<dtype>[a-z]\w*(?:<\w+>)?)(?P<encoding>, .*)?>"
)


@lru_cache(maxsize=4096)
def parse_type(text: str) -> Type:
    """Parse a type. One without a shape that we use, such as an unranked tensor, is a scalar of that spelling."""
    match = _SHAPED_TYPE.fullmatch(text)
    if not match:
        return Type.scalar(text)
    shape = tuple(_parse_extent(word) for word in re.findall(r"\d+|\?", match["shape"]))
    encoding = match["encoding"] or ""
    return Type(shape, match["dtype"], match["kind"] + "<{}" + encoding + ">")


def _parse_extent(word: str) -> int:
    if word == "?":
        return DYNAMIC
    # The length comes first, as Python refuses to convert thousands of digits.
    if len(word) > len(str(DYNAMIC)) or int(word) >= DYNAMIC:
        raise Invalid(f"Keep every extent below {DYNAMIC:,}.")
    return int(word)


@lru_cache(maxsize=4096)
def format_type(type: Type) -> str:
    """Return a type's text."""
    extents = "".join("?x" if size == DYNAMIC else f"{size}x" for size in type.shape)
    return type.form.replace("{}", extents + type.dtype, 1)


def numpy_type(dtype: str) -> np.dtype:
    """Return the NumPy type that holds an element type. tf32 is held, and computed, as f32."""
    dtype = "f32" if dtype == "tf32" else dtype.replace("si", "i")
    require(dtype in DTYPES, f"{dtype} has no type in NumPy. Use a float, an integer of 8 to 64 bits, i1 or index.")
    return DTYPES[dtype]


# Constants

_ELEMENT = re.compile(r"true|false|-?0x[0-9a-fA-F]+|[-+]?\d+\.?\d*(?:[eE][-+]?\d+)?")
_HEX_START = 'dense<"'
_NOT_IN_TEXT = ("dense_", "sparse")


def make_constant(value: Scalar | Sequence[int], type: Type) -> Dense:
    """Return the constant of `type` that is one number, repeated if need be, or a row of integers."""
    text = str(list(value)) if isinstance(value, Sequence) else _format_number(value, type.dtype)
    return Dense(type, f"dense<{text}>" if type.kind else text, None)


def _format_number(value: Scalar, dtype: str) -> str:
    if is_float(dtype) and value in (0, 1) and str(value) != "-0.0":
        return f"{value:.1f}"
    splat = Dense.splat(value, Type((), dtype.replace("tf32", "f32")))
    return splat.text.removeprefix("dense<").removesuffix(">")


def is_splat(dense: Dense) -> bool:
    """Return whether a constant is written as one number for all of its elements."""
    return not dense.text.startswith((_HEX_START, "dense<[", "dense<(", "dense<>", *_NOT_IN_TEXT))


def constant_array(dense: Dense) -> np.ndarray:
    """Return a constant's elements. A repeated element takes no memory."""
    type = dense.type
    dtype = numpy_type(type.dtype)
    if dense.text.startswith(_NOT_IN_TEXT):
        raise Invalid("the constant's elements are not in its text. Write it as dense<>.")
    try:
        flat = _parse_elements(dense.text, type, dtype)
        return np.broadcast_to(flat[0], type.shape) if flat.size == 1 else flat.reshape(type.shape)
    except (ValueError, OverflowError):
        raise Invalid(
            f"the constant's elements do not fit {format_type(type)}. Give one, or all {type.size}."
        ) from None


def _parse_elements(text: str, type: Type, dtype: np.dtype) -> np.ndarray:
    """Return the elements that the text has, in one row."""
    if text.startswith(_HEX_START):
        digits = text[len('dense<"0x') : -len('">')]
        raw = np.frombuffer(bytes.fromhex(digits), np.uint8)
        if type.dtype == "i1" and len(raw) != type.size:
            return np.unpackbits(raw, bitorder="little")[: type.size].astype(bool)
        return raw.view(dtype)
    words = _ELEMENT.findall(text)
    if dtype.kind == "c":
        return np.array(words, float).view(complex).astype(dtype)
    return np.array([_parse_element(word, type.dtype) for word in words], dtype)


def _parse_element(word: str, dtype: str) -> Scalar | np.ndarray:
    if word in ("true", "false"):
        return word == "true"
    is_hex = "x" in word
    if is_float(dtype) and not is_hex:
        return float(word)
    # What is left gives the element's bits, as a signed or an unsigned number.
    number = int(word, 16 if is_hex else 10)
    width = bits(dtype)
    if not -(1 << (width - 1)) <= number < (1 << width):
        raise OverflowError
    unsigned = np.array(number % (1 << width), f"u{DTYPES[dtype].itemsize}")
    return unsigned.view(DTYPES[dtype])[()]


# Affine maps

CONSTANT_TERM = -1  # its key among the dimensions of a linear expression
_AFFINE_OPERATORS = {
    AffineBinaryOpKind.Add: operator.add,
    AffineBinaryOpKind.Mul: operator.mul,
    AffineBinaryOpKind.Mod: operator.mod,
    AffineBinaryOpKind.FloorDiv: operator.floordiv,
    AffineBinaryOpKind.CeilDiv: lambda x, y: (x + y - 1) // y,
}


@lru_cache(maxsize=4096)
def parse_affine_map(text: str) -> AffineMap:
    """Parse what stands inside `affine_map<>`."""
    return Parser(Context(), text).parse_affine_map()


def linear_coefficients(expr: AffineExpr) -> dict[int, int] | None:
    """Return the coefficient of each dimension and of `CONSTANT_TERM`, or None if the expression is not linear.

    >>> linear_coefficients(parse_affine_map("(i, j) -> (2 * i + j + 5)").results[0])
    {0: 2, 1: 1, -1: 5}
    """
    if isinstance(expr, AffineConstantExpr):
        return {CONSTANT_TERM: expr.value}
    if isinstance(expr, AffineDimExpr):
        return {expr.position: 1}
    if not isinstance(expr, AffineBinaryOpExpr):
        return None
    left = linear_coefficients(expr.lhs)
    right = linear_coefficients(expr.rhs)
    if left is None or right is None:
        return None
    if expr.kind is AffineBinaryOpKind.Add:
        return {dim: left.get(dim, 0) + right.get(dim, 0) for dim in left | right}
    if left.keys() == {CONSTANT_TERM}:
        left, right = right, left
    if expr.kind is AffineBinaryOpKind.Mul and right.keys() == {CONSTANT_TERM}:
        return {dim: coefficient * right[CONSTANT_TERM] for dim, coefficient in left.items()}
    return None


def evaluate_affine(expr: AffineExpr, dims: Sequence[object], symbols: Sequence[object] = ()) -> Any:
    """Compute an affine expression on numbers, on arrays, or on whatever else has their operators."""
    if isinstance(expr, AffineConstantExpr):
        return expr.value
    if isinstance(expr, AffineDimExpr):
        return dims[expr.position]
    if isinstance(expr, AffineSymExpr):
        return symbols[expr.position]
    assert isinstance(expr, AffineBinaryOpExpr)
    left = evaluate_affine(expr.lhs, dims, symbols)
    right = evaluate_affine(expr.rhs, dims, symbols)
    return _AFFINE_OPERATORS[expr.kind](left, right)
