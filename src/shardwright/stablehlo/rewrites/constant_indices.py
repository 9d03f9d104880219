"""Evaluate the index tensors of gathers and scatters, where they are made only of constants.

An array here has the size 1 along a dimension in which its tensor is known to repeat. None stands for a tensor that
cannot be evaluated, or not cheaply, or not exactly as every back end would.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Op, Value
from shardwright.core.ir.types import DTYPES, bits, is_float

Producers = Mapping[Value, Op]

# These bound the time and the memory that one index tensor may cost while planning.
_MAX_DEPTH = 32
_MAX_ELEMENTS = 1 << 22
# Back ends may disagree on a float by this share of it, which is some 30 units in the last place of an f32.
_FLOAT_ERROR = 4e-6

_NUMPY_DTYPES = {"i1", "f32", "f64", "i8", "i16", "i32", "i64", "ui8", "ui16", "ui32", "ui64"}
_ELEMENTWISE: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": lambda x, y: (x - np.fmod(x, y)) // y,  # towards zero
    "remainder": np.fmod,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "abs": np.abs,
    "sign": np.sign,
    "negate": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.bitwise_not,
    "select": np.where,
    "convert": lambda x: x,
}
_COMPARISONS: dict[str, Callable[..., np.ndarray]] = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


class Component(NamedTuple):
    """One component of all index vectors, which changes along at most one dimension of the index tensor."""

    dim: int | None
    values: np.ndarray  # along that dimension; a single one if there is none


class IndexVectors:
    """The `tensor` of indices of a gather or a scatter. Its vectors lie along `vector_dim`."""

    def __init__(self, tensor: Value, vector_dim: int, producers: Producers) -> None:
        self._tensor = tensor
        self._vector_dim = vector_dim
        self._producers = producers
        self._arrays: dict[Value, np.ndarray | None] = {}

    def concatenated_part(self, position: int) -> Value | None:
        """The component at `position`, if the vectors were concatenated from their components."""
        tensor = self._tensor
        while tensor in self._producers and self._producers[tensor].attr("constraint"):  # HLO has one on every op.
            tensor = self._producers[tensor].operands[0]
        if self._producer_name(tensor) != "concatenate":
            return None
        op = self._producers[tensor]
        dim = op.attr("dimension")
        if dim == self._vector_dim and all(part.shape[dim] == 1 for part in op.operands):
            return op.operands[position]
        return None

    def component(self, position: int) -> Component | None:
        """The component at `position`, if it is constant and changes along at most one dimension."""
        array = self._evaluate(self.concatenated_part(position) or self._tensor, _MAX_DEPTH)
        if array is None:
            return None
        if self._vector_dim < array.ndim:
            array = array.take([min(position, array.shape[self._vector_dim] - 1)], self._vector_dim)
        changing = [dim for dim, size in enumerate(array.shape) if size > 1]
        if len(changing) > 1:
            return None
        if array.dtype == np.uint64:
            array = np.minimum(array, 1 << 62)  # Still out of range, and not negative as an int64.
        return Component(changing[0] if changing else None, array.ravel().astype(np.int64))

    def _producer_name(self, value: Value) -> str:
        return self._producers[value].name.removeprefix("stablehlo.") if value in self._producers else ""

    def _evaluate(self, value: Value, depth_left: int) -> np.ndarray | None:
        if not depth_left or not value.type.size or value.dtype not in _NUMPY_DTYPES:
            return None
        dtype = DTYPES[value.dtype]
        if value.known is not None:
            return np.full((1,) * value.rank, value.known).astype(dtype)
        if value not in self._arrays:
            array = self._evaluate_producer(value, depth_left)
            self._arrays[value] = None if array is None else np.asarray(array).astype(dtype, copy=False)
        return self._arrays[value]

    def _evaluate_producer(self, value: Value, depth_left: int) -> np.ndarray | None:
        name = self._producer_name(value)
        if name not in _SUPPORTED:
            return None
        op = self._producers[value]
        arrays = []
        for operand in op.operands:
            array = self._evaluate(operand, depth_left - 1)
            if array is None:
                return None
            arrays.append(array)
        if name in _SHAPE_OPS:
            return _SHAPE_OPS[name](op, *arrays)
        if math.prod(np.broadcast_shapes(*(array.shape for array in arrays))) > _MAX_ELEMENTS:
            return None
        with np.errstate(all="ignore"):
            if any(is_float(operand.dtype) for operand in op.operands):
                return self._float_arithmetic(name, op, arrays)
            return _integer_arithmetic(name, op, arrays)

    def _float_arithmetic(self, name: str, op: Op, arrays: list[np.ndarray]) -> np.ndarray | None:
        """A back end may round floats otherwise, so they count only where that cannot change a whole number."""
        if not all(array.min() >= 0 and array.max() < 1 << 31 for array in arrays):
            return None
        x = arrays[0]
        if name == "floor":
            is_clear_of_whole_numbers = (np.abs(x - np.rint(x)) > _FLOAT_ERROR * x).all()
            return np.floor(x) if is_clear_of_whole_numbers else None
        if name == "convert":
            is_exact = self._producer_name(op.operands[0]) == "floor" and bits(op.result.dtype) >= 32
            return x if is_exact else None
        return getattr(np, name)(*arrays) if name in ("add", "multiply", "divide") else None


def _integer_arithmetic(name: str, op: Op, arrays: list[np.ndarray]) -> np.ndarray | None:
    if name == "compare":
        direction = re.findall("EQ|NE|[LG][TE]", op.attr("comparison_direction"))[0]
        return _COMPARISONS[direction](*arrays)
    if op.result.dtype == "i1" and name not in ("and", "or", "not", "select"):
        return None
    if name in ("divide", "remainder") and arrays[1].min() < 1:
        return None
    return _ELEMENTWISE[name](*arrays)


def _constant(op: Op) -> np.ndarray | None:
    literal = op.attr("value")
    return literal.array() if literal.values else None


def _iota(op: Op) -> np.ndarray | None:
    shape = [size if dim == op.attr("iota_dimension") else 1 for dim, size in enumerate(op.result.shape)]
    size = math.prod(shape)
    return np.arange(size).reshape(shape) if size <= _MAX_ELEMENTS else None


def _broadcast(op: Op, x: np.ndarray) -> np.ndarray:
    kept = op.attr("broadcast_dimensions")
    added = tuple(dim for dim in range(op.result.rank) if dim not in kept)
    return np.expand_dims(x.transpose(np.argsort(kept)), added)


def _reshape(op: Op, x: np.ndarray) -> np.ndarray | None:
    old = op.operands[0].shape
    new = op.result.shape
    if [size for size in old if size > 1] == [size for size in new if size > 1]:
        # Only dimensions of size 1 come or go, so those that repeat need not be written out.
        stored = (own for own, size in zip(x.shape, old, strict=True) if size > 1)
        return x.reshape([next(stored) if size > 1 else 1 for size in new])
    return np.broadcast_to(x, old).reshape(new) if op.result.type.size <= _MAX_ELEMENTS else None


def _slice(op: Op, x: np.ndarray) -> np.ndarray:
    cuts = map(slice, op.attr("start_indices"), op.attr("limit_indices"), op.attr("strides"))
    return x[tuple(cut if size > 1 else slice(1) for cut, size in zip(cuts, x.shape, strict=True))]


def _concatenate(op: Op, *arrays: np.ndarray) -> np.ndarray | None:
    if op.result.type.size > _MAX_ELEMENTS:
        return None
    parts = [np.broadcast_to(array, operand.shape) for array, operand in zip(arrays, op.operands, strict=True)]
    return np.concatenate(parts, op.attr("dimension"))


# The ops that do no arithmetic. Each function takes the op, and an array for each operand.
_SHAPE_OPS: dict[str, Callable[..., np.ndarray | None]] = {
    "constant": _constant,
    "iota": _iota,
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "reverse": lambda op, x: np.flip(x, op.attr("dimensions")),
    "slice": _slice,
    "concatenate": _concatenate,
}
_SUPPORTED = {*_ELEMENTWISE, *_SHAPE_OPS, "compare", "floor"}
