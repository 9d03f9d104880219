"""Attributes of ops.

An attribute is a bool, an int, a tuple of ints or of bools, a `Dense`, a `Table`, a `Struct`, or text in MLIR's syntax
that is written out as it came. Shardwright's own ops may hold any hashable value.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardwright.core.ir.types import DTYPES, Scalar, Type, bits, index_dtype, is_complex, is_float

Attrs = tuple[tuple[str, Any], ...]


class Dense(NamedTuple):
    """A literal tensor. `values` holds its one repeated element, or all elements of a small integer tensor."""

    type: Type
    text: str
    values: tuple[Scalar, ...] | None

    @staticmethod
    def splat(value: Scalar, type: Type) -> Dense:
        """A tensor that repeats `value`. A float is written as its bits, so that nothing is rounded.

        >>> [Dense.splat(zero, Type((), "f16")).text for zero in (0.0, -0.0)]
        ['dense<0x0>', 'dense<0x8000>']
        """
        if is_float(type.dtype):
            return Dense(type, *_float_splat(value, math.copysign(1, value.real), type.dtype))
        if is_complex(type.dtype):
            return Dense(type, f"dense<({value:.17e}, 0.0)>", (value,))
        if type.dtype == "i1":
            return Dense(type, "dense<true>" if value else "dense<false>", (value,))
        return Dense(type, f"dense<{int(value)}>", (value,))

    @staticmethod
    def ints(values: Iterable[object], dtype: str = "i64") -> Dense:
        array = np.array(list(values), np.int64)
        text = f"dense<{array.tolist() if array.size else ''}>"
        return Dense(Type(array.shape, dtype), text, tuple(array.ravel().tolist()))

    def array(self) -> np.ndarray:
        assert self.values is not None
        return np.resize(np.array(self.values), self.type.shape)


@lru_cache(maxsize=1 << 10)
def _float_splat(value: Scalar, sign: float, dtype: str) -> tuple[str, tuple[Scalar] | None]:
    """Its text and its values. The sign is given so that the cache tells 0.0 from -0.0."""
    element = np.array(value, DTYPES[dtype])
    pattern = int(element.view(f"u{element.itemsize}")) & ((1 << bits(dtype)) - 1)
    return f"dense<0x{pattern:X}>", known_values(float(element))


@dataclass(frozen=True)
class Table:
    """Integers with a row for each of what may be thousands of devices: `compute(*args)`, as elements of `dtype`.

    Most programs are only priced, and never written. So a table is hashed and compared without looking at its rows,
    and those are not worked out before they are asked for.

    >>> Table(np.arange, (3,)).array().tolist()
    [0, 1, 2]
    """

    compute: Callable[..., np.ndarray]
    args: tuple[Hashable, ...]
    dtype: str = "i32"

    @staticmethod
    def of(array: np.ndarray) -> Table:
        """The table of numbers that are at hand."""
        dtype = index_dtype(int(np.abs(array).max(initial=0)))
        return Table(_from_bytes, (array.astype(np.int64).tobytes(), array.shape), dtype)

    def array(self) -> np.ndarray:
        return self.compute(*self.args)


def _from_bytes(content: bytes, shape: tuple[int, ...]) -> np.ndarray:
    return np.frombuffer(content, np.int64).reshape(shape)


def known_values(element: Scalar) -> tuple[Scalar] | None:
    """The `values` of a splat. NaN does not equal itself and -0.0 equals 0.0, so neither can be part of a key."""
    return None if element != element or str(element) == "-0.0" else (element,)


class Struct(NamedTuple):
    """Named integers and lists of integers, such as `#stablehlo.dot<lhs_contracting_dimensions = [1]>`."""

    name: str
    fields: Attrs

    def ints(self, field: str) -> tuple[int, ...]:
        return dict(self.fields).get(field, ())

    def number(self, field: str) -> int:
        return dict(self.fields).get(field, 0)

    def changed(self, **fields: int | tuple[int, ...]) -> Struct:
        """With some fields set. An empty list is left out, as MLIR prints it."""
        changed = dict(self.fields) | fields
        return Struct(self.name, tuple((name, field) for name, field in changed.items() if field != ()))


def symbols(text: str) -> list[str]:
    """The names of the functions that an attribute refers to."""
    return [quoted or bare for quoted, bare in re.findall(r'@(?:"(.*?)"|([\w$.-]+))', text)]
