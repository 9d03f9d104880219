"""Work out the index tensors that are made only of constants.

An array here has the size 1 along a dimension in which its tensor is known to repeat.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from shardwright.core.ir import Op, Value
from shardwright.core.ir.types import DTYPES, bits, is_float

_MAX_DEPTH, _MAX_ELEMENTS = 32, 1 << 22
_TYPES = {"i1", "f32", "f64", *(f"{sign}i{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "maximum", "minimum", "abs", "sign")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "not")},
    "negate": np.negative,
    "select": np.where,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "remainder": np.fmod,
    "divide": lambda x, y: (x - np.fmod(x, y)) // y,
    "convert": lambda x: x,
}
_ORDERS = {
    **{"EQ": np.equal, "LT": np.less, "LE": np.less_equal},
    **{"NE": np.not_equal, "GT": np.greater, "GE": np.greater_equal},
}


class Indices:
    def __init__(self, makers: dict[Value, Op]) -> None:
        self.makers, self._arrays = makers, dict[Value, np.ndarray | None]()

    def maker(self, value: Value) -> tuple[str, Op]:
        op = self.makers.get(value, Op("", (), ()))
        return op.name.removeprefix("stablehlo."), op

    def part(self, value: Value, vector: int, j: int) -> Value | None:
        """Component `j` of the index vectors, if they were concatenated from their components."""
        name, op = self.maker(value)
        if name == "concatenate" and op.attr("dimension") == vector and all(v.shape[vector] == 1 for v in op.operands):
            return op.operands[j]
        return None

    def component(self, value: Value, vector: int, j: int) -> tuple[int | None, np.ndarray] | None:
        """If component `j` of the index vectors changes along at most one dimension: that, and its values there."""
        if (x := self._array(self.part(value, vector, j) or value, _MAX_DEPTH)) is None:
            return None
        x = x.take([min(j, x.shape[vector] - 1)], vector) if vector < x.ndim else x
        dims = [d for d, size in enumerate(x.shape) if size > 1]
        values = (np.minimum(x, 1 << 62) if x.dtype == np.uint64 else x).ravel().astype(np.int64)
        return (next(iter(dims), None), values) if len(dims) < 2 else None

    def _array(self, value: Value, depth: int) -> np.ndarray | None:
        if not (depth and value.type.size and value.dtype in _TYPES):
            return None
        if value.known is not None:
            return np.full((1,) * value.rank, value.known).astype(DTYPES[value.dtype])
        if value not in self._arrays:
            (name, op), xs = self.maker(value), []
            for operand in op.operands if name in _ELEMENTWISE or name in _OTHERS else ():
                if (x := self._array(operand, depth - 1)) is None:
                    return self._arrays.setdefault(value, None)
                xs.append(x)
            with np.errstate(all="ignore"):
                made = self._made(name, op, xs) if xs or name in ("iota", "constant") else None
            self._arrays[value] = None if made is None else np.asarray(made).astype(DTYPES[value.dtype], copy=False)
        return self._arrays[value]

    def _made(self, name: str, op: Op, xs: list[np.ndarray]) -> Any:
        if name in _LAYOUTS:
            return _LAYOUTS[name](op, *xs)
        if math.prod(np.broadcast_shapes(*(x.shape for x in xs))) > _MAX_ELEMENTS:
            return None
        if any(is_float(v.dtype) for v in op.operands):
            return self._rounded(name, op, xs)
        if name == "compare":
            return _ORDERS[re.findall("EQ|NE|[LG][TE]", op.attr("comparison_direction"))[0]](*xs)
        if op.result.dtype == "i1" and name not in ("and", "or", "not", "select"):
            return None
        return None if name in ("divide", "remainder") and xs[1].min() < 1 else _ELEMENTWISE[name](*xs)

    def _rounded(self, name: str, op: Op, xs: list[np.ndarray]) -> Any:
        """A back end may round floats otherwise, so they count only where that cannot change a whole number."""
        x = xs[0]
        if not all(own.min() >= 0 and own.max() < 1 << 31 for own in xs):
            return None
        if name == "floor":
            return np.floor(x) if (np.abs(x - np.rint(x)) > 4e-6 * x).all() else None
        if name == "convert":
            return x if self.maker(op.operands[0])[0] == "floor" and bits(op.result.dtype) >= 32 else None
        return getattr(np, name)(*xs) if name in ("add", "multiply", "divide") else None


def _iota(op: Op) -> Any:
    shape = [size if d == op.attr("iota_dimension") else 1 for d, size in enumerate(op.result.shape)]
    return np.arange(math.prod(shape)).reshape(shape) if math.prod(shape) <= _MAX_ELEMENTS else None


def _broadcast(op: Op, x: np.ndarray) -> Any:
    dims = op.attr("broadcast_dimensions")
    return np.expand_dims(x.transpose(np.argsort(dims)), tuple(d for d in range(op.result.rank) if d not in dims))


def _reshape(op: Op, x: np.ndarray) -> Any:
    old, new = op.operands[0].shape, op.result.shape
    if [n for n in old if n > 1] == [n for n in new if n > 1]:
        sizes = (own for own, n in zip(x.shape, old, strict=True) if n > 1)
        return x.reshape([next(sizes) if n > 1 else 1 for n in new])
    return np.broadcast_to(x, old).reshape(new) if op.result.type.size <= _MAX_ELEMENTS else None


def _slice(op: Op, x: np.ndarray) -> Any:
    cuts = map(slice, *map(op.attr, ("start_indices", "limit_indices", "strides")))
    return x[(*(cut if size > 1 else slice(1) for cut, size in zip(cuts, x.shape, strict=True)), ...)]


def _concatenate(op: Op, *xs: np.ndarray) -> Any:
    if op.result.type.size > _MAX_ELEMENTS:
        return None
    return np.concatenate(list(map(np.broadcast_to, xs, (v.shape for v in op.operands))), op.attr("dimension"))


_LAYOUTS: dict[str, Callable[..., Any]] = {
    "constant": lambda op: op.attr("value").array() if op.attr("value").values else None,
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "reverse": lambda op, x: np.flip(x, op.attr("dimensions")),
    "slice": _slice,
    "concatenate": _concatenate,
}
_OTHERS = {*_LAYOUTS, "compare", "floor"}
