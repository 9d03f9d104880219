"""The memref dialect's spelling, and what its views show."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shardwright.core.ir import Op, Type
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.literals import INDEX, numpy_type
from shardwright.mlir.asm.syntax import define
from shardwright.mlir.dialects.tensor import (
    LISTS,
    SLICE,
    kept_dims,
    verify_indices,
    verify_regrouped,
    verify_sizes,
    verify_slice,
)

_VIEWS = "subview view reinterpret_cast collapse_shape expand_shape extract_aligned_pointer_as_index"
VIEWS = frozenset(f"memref.{name}" for name in _VIEWS.split())


def strides_of(shape: Sequence[Any]) -> list[Any]:
    return [math.prod(shape[d + 1 :]) for d in range(len(shape))]


def viewed(op: Op, given: Mapping[str, Any], number: Callable[[Any], Any]) -> Any:
    """What an op of `VIEWS` makes of `given["x"]`, a named tuple with a shape and strides, and with an offset and a
    base in bytes. `number` turns an operand or a constant into what they are made of."""
    x, name, size = given["x"], op.name.removeprefix("memref."), numpy_type(op.operands[0].dtype).itemsize
    offsets, sizes, steps = ([number(n) for n in given.get(key, ())] for key in LISTS.split())
    groups = op.attr("reassociation", ())
    if name == "subview":
        kept = kept_dims(op.attr("static_sizes"), op.result.shape)
        offset = x.offset + sum(i * n for i, n in zip(offsets, x.strides, strict=True)) * size
        return x._replace(
            offset=offset, shape=[sizes[d] for d in kept], strides=[steps[d] * x.strides[d] for d in kept]
        )
    if name == "view":
        rest, start = map(number, given["sizes"]), x.offset + number(given["shift"])
        sizes = [next(rest) if n == DYNAMIC else n for n in op.result.shape]
        return x._replace(offset=start, base=start, shape=sizes, strides=strides_of(sizes))
    if name == "collapse_shape":
        minor = [max((d for d in dims if op.operands[0].shape[d] != 1), default=dims[-1]) for dims in groups]
        sizes = [math.prod(x.shape[d] for d in dims) for dims in groups]
        return x._replace(shape=sizes, strides=[x.strides[d] for d in minor])
    if name == "expand_shape":
        sizes = list(map(number, given["static_output_shape"]))
        steps = [n * x.strides[g] for g, dims in enumerate(groups) for n in strides_of([sizes[d] for d in dims])]
        return x._replace(shape=sizes, strides=steps or [1] * len(sizes))
    return x._replace(offset=x.base + sum(offsets) * size, shape=sizes, strides=steps)


define(
    "memref",
    "alloc alloca",
    "~( %sizes* ) {} : T(=)",
    more="$alignment:i64",
    segments="sizes symbols",
    verify=verify_sizes,
)
define("memref", "dealloc", "%x {} : T(x)", results=0)
define("memref", "cast", "%x {} : T(x) to T(=)")
define("memref", "copy", "%x , %into {} : T(x) to T(into)", results=0)
define("memref", "dim", "{} %x , %dim : T(x)", infer=lambda _: [INDEX])
define("memref", "extract_aligned_pointer_as_index", "%x : T(x) -> T(=) {}")
define("memref", "subview", f"%x {SLICE} {{}} : T(x) to T(=)", segments=f"x {LISTS}", verify=verify_slice)
define("memref", "view", "%x ~[ %shift ] ~[ %sizes* ] {} : T(x) to T(=)", verify=verify_sizes)
define(
    "memref",
    "reinterpret_cast",
    "%x to offset ~: $static_offsets:mixed , sizes ~: $static_sizes:mixed , strides ~: $static_strides:mixed "
    "{} : T(x) to T(=)",
    segments=f"x {LISTS}",
)
define("memref", "collapse_shape", "%x $reassociation:rows {} : T(x) into T(=)", verify=verify_regrouped)
define(
    "memref",
    "expand_shape",
    "%x $reassociation:rows output_shape $static_output_shape:mixed {} : T(x) into T(=)",
    verify=verify_regrouped,
)
define("memref", "store", "%x , %tensor ~[ %indices* ] {} : T(tensor)", results=0, verify=verify_indices)
define(
    "memref",
    "load",
    "%tensor ~[ %indices* ] {} : T(tensor)",
    infer=lambda op: [Type.scalar(op.operands[0].dtype)],
    verify=verify_indices,
)
