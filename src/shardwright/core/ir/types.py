"""Types of values, with element types in MLIR's spelling.

>>> t = Type.parse("bf16[8, 4]")
>>> t.bytes, identity("max", t.dtype)
(64.0, -inf)
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from shardwright.core.errors import ShardingError

Scalar = bool | int | float

_NUMPY_NAMES = {
    "i1": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "index": "int64",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
    **{f"f8{form}": f"float8_{form.lower()}" for form in ("E3M4", "E4M3", "E4M3FN", "E4M3FNUZ", "E4M3B11FNUZ")},
    **{f"f8{form}": f"float8_{form.lower()}" for form in ("E5M2", "E5M2FNUZ", "E8M0FNU")},
    **{f"f{form}": f"float{form[0]}_{form[1:].lower()}" for form in ("4E2M1FN", "6E2M3FN", "6E3M2FN")},
}


def _module_with(dtype: str) -> ModuleType:
    """Importing ml_dtypes takes as long as all the rest of a short command, so it waits until a type needs it."""
    return np if hasattr(np, _NUMPY_NAMES[dtype]) else import_module("ml_dtypes")


class _Dtypes(Mapping[str, np.dtype]):
    def __getitem__(self, name: str) -> np.dtype:
        return np.dtype(getattr(_module_with(name), _NUMPY_NAMES[name]))

    def __iter__(self) -> Iterator[str]:
        return iter(_NUMPY_NAMES)

    def __len__(self) -> int:
        return len(_NUMPY_NAMES)


DTYPES = _Dtypes()

# An extent that only the running program knows, which MLIR writes as "?". Planning takes it for a long one.
DYNAMIC = (1 << 31) - 1


@cache
def bits(dtype: str) -> int:
    """What one element takes in memory. A token takes nothing."""
    if dtype not in _NUMPY_NAMES:
        return 0
    whole_bytes = dtype in ("i1", "index") or is_complex(dtype)
    return DTYPES[dtype].itemsize * 8 if whole_bytes else int(re.findall(r"\d+", dtype)[0])


def limits(dtype: str) -> Any:
    """Its `finfo` or `iinfo`."""
    return getattr(_module_with(dtype), "finfo" if is_float(dtype) else "iinfo")(DTYPES[dtype])


def is_float(dtype: str) -> bool:
    return dtype.startswith(("f", "bf", "tf"))


def is_complex(dtype: str) -> bool:
    return dtype.startswith("complex")


def is_integer(dtype: str) -> bool:
    return dtype.startswith(("i", "ui")) and dtype != "i1"


def index_dtype(largest: int) -> str:
    """With room to spare, so that the sum of two such indices fits too."""
    return "i32" if largest < 1 << 30 else "i64"


@cache
def identity(reduction: str, dtype: str) -> Scalar | None:
    """The element that `reduction` ignores, or None if `dtype` has none."""
    if dtype not in DTYPES or dtype == "f8E8M0FNU":
        return None
    if dtype == "i1":
        return reduction in ("product", "min", "and")
    if reduction in ("sum", "product"):
        return int(reduction == "product")
    if is_integer(dtype):
        info = limits(dtype)
        all_ones = -1 if info.min else int(info.max)
        return {"max": int(info.min), "min": int(info.max), "and": all_ones, "or": 0, "xor": 0}[reduction]
    if is_float(dtype) and reduction in ("max", "min"):
        largest = float(limits(dtype).max) if "FN" in dtype else math.inf
        return -largest if reduction == "max" else largest
    return None


class Type(NamedTuple):
    """A tensor. A token or a tuple has no dimensions, and its whole spelling as `dtype`.

    MLIR's other dialects also have vectors, buffers and scalars: `form` spells the type around its shape and `dtype`.
    """

    shape: tuple[int, ...]
    dtype: str
    form: str = "tensor<{}>"

    @staticmethod
    def scalar(dtype: str) -> Type:
        return Type((), dtype, "{}")

    @property
    def kind(self) -> str:
        """Such as "tensor", "vector" or "memref". A scalar has none."""
        return self.form.partition("<")[0].strip("{}")

    @staticmethod
    def parse(text: str) -> Type:
        found = re.fullmatch(r"\s*([\w<>]+)\[(\s*(?:\d{1,18}\s*(?:,\s*\d{1,18}\s*)*)?)\]\s*", text)
        if not found or found[1] not in DTYPES:
            raise ShardingError(f'"{text}" is not a tensor type. Write an element type and sizes, as in "f32[8,128]".')
        return Type(tuple(map(int, re.findall(r"\d+", found[2]))), found[1])

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> float:
        return math.prod(self.shape) * bits(self.dtype) / 8

    @property
    def is_tensor(self) -> bool:
        return self.dtype in DTYPES

    def with_shape(self, shape: Iterable[int]) -> Type:
        return Type(tuple(shape), self.dtype, self.form)

    def with_dim(self, dim: int, size: int) -> Type:
        return Type(with_item(self.shape, dim, size), self.dtype, self.form)

    def with_dtype(self, dtype: str) -> Type:
        return Type(self.shape, dtype, self.form)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]" if self.is_tensor else self.dtype


def with_item(values: Iterable[int], index: int, value: int) -> tuple[int, ...]:
    """`values`, with `value` at `index`."""
    return tuple(value if i == index else old for i, old in enumerate(values))
