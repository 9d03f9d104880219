"""The memref dialect's spelling, and which part of a buffer each of its views shows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from shardwright.core.ir import Op
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.literals import numpy_type
from shardwright.mlir.asm.syntax import define
from shardwright.mlir.dialects.checks import infer_element, infer_index
from shardwright.mlir.dialects.tensor import (
    COLLAPSE_SHAPE,
    EXPAND_SHAPE,
    SLICE,
    SLICE_GROUPS,
    kept_dims,
    verify_dynamic_sizes,
    verify_indices,
    verify_reassociation,
    verify_slice,
)

_VIEWS = "subview view reinterpret_cast collapse_shape expand_shape extract_aligned_pointer_as_index"
VIEWS = frozenset(f"memref.{name}" for name in _VIEWS.split())

# An int, or whatever else has its operators, such as an expression in generated code.
Number: TypeAlias = Any


class _View(NamedTuple):
    """Where the elements of a memref lie."""

    base: Number  # in bytes, where its buffer starts
    offset: Number  # in bytes, where its first element is
    shape: Sequence[Number]
    strides: Sequence[Number]  # in elements


def strides_of(shape: Sequence[Number]) -> list[Number]:
    """Return the strides of a row-major array, in elements."""
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def apply_view(op: Op, given: Mapping[str, Any], number: Callable[[Any], Number]) -> Any:
    """Return what an op of `VIEWS` makes of its source.

    `given` has the op's operands by group. The source, `given["x"]`, is a named tuple with at least the fields of
    `_View`, and the result is a changed copy of it. `number` turns an operand or a constant into a `Number`.
    """
    source = given["x"]
    itemsize = numpy_type(op.operands[0].dtype).itemsize

    def numbers(group: str) -> list[Number]:
        return [number(entry) for entry in given.get(group, ())]

    old = _View(source.base, source.offset, source.shape, source.strides)
    offsets = numbers("static_offsets")
    sizes = numbers("static_sizes")
    strides = numbers("static_strides")
    match op.name:
        case "memref.subview":
            kept = kept_dims(op.attr("static_sizes"), op.result.shape)
            skipped = sum(offset * stride for offset, stride in zip(offsets, old.strides, strict=True))
            new = old._replace(
                offset=old.offset + skipped * itemsize,
                shape=[sizes[dim] for dim in kept],
                strides=[strides[dim] * old.strides[dim] for dim in kept],
            )
        case "memref.view":
            start = old.offset + number(given["shift"])
            dynamic = iter(numbers("sizes"))
            shape = [next(dynamic) if size == DYNAMIC else size for size in op.result.shape]
            new = _View(start, start, shape, strides_of(shape))
        case "memref.collapse_shape":
            new = _collapse(op, old)
        case "memref.expand_shape":
            new = _expand(op, old, numbers("static_output_shape"))
        case _:
            # reinterpret_cast counts from the buffer's start. So does the aligned pointer, which has no lists.
            new = _View(old.base, old.base + sum(offsets) * itemsize, sizes, strides)
    return source._replace(**new._asdict())


def _collapse(op: Op, old: _View) -> _View:
    shape = []
    strides = []
    for dims in op.attr("reassociation", ()):
        # The stride of a dimension of size 1 means nothing, so take that of the last longer one.
        minor = max((dim for dim in dims if op.operands[0].shape[dim] != 1), default=dims[-1])
        shape.append(math.prod(old.shape[dim] for dim in dims))
        strides.append(old.strides[minor])
    return old._replace(shape=shape, strides=strides)


def _expand(op: Op, old: _View, shape: Sequence[Number]) -> _View:
    strides = []
    for source_dim, dims in enumerate(op.attr("reassociation", ())):
        within_group = strides_of([shape[dim] for dim in dims])
        strides += [stride * old.strides[source_dim] for stride in within_group]
    # A source of rank 0 has no groups.
    return old._replace(shape=shape, strides=strides or [1] * len(shape))


define(
    "memref",
    "alloc alloca",
    "~( %sizes* ) {} : T(=)",
    more="$alignment:i64",
    segments="sizes symbols",
    verify=verify_dynamic_sizes,
)
define("memref", "dealloc", "%x {} : T(x)", results=0)
define("memref", "cast", "%x {} : T(x) to T(=)")
define("memref", "copy", "%x , %into {} : T(x) to T(into)", results=0)
define("memref", "dim", "{} %x , %dim : T(x)", infer=infer_index)
define("memref", "extract_aligned_pointer_as_index", "%x : T(x) -> T(=) {}")
define("memref", "subview", f"%x {SLICE} {{}} : T(x) to T(=)", segments=f"x {SLICE_GROUPS}", verify=verify_slice)
define("memref", "view", "%x ~[ %shift ] ~[ %sizes* ] {} : T(x) to T(=)", verify=verify_dynamic_sizes)
define(
    "memref",
    "reinterpret_cast",
    "%x to offset ~: $static_offsets:mixed , sizes ~: $static_sizes:mixed , strides ~: $static_strides:mixed "
    "{} : T(x) to T(=)",
    segments=f"x {SLICE_GROUPS}",
)
define("memref", "collapse_shape", COLLAPSE_SHAPE, verify=verify_reassociation)
define("memref", "expand_shape", EXPAND_SHAPE, verify=verify_reassociation)
define("memref", "store", "%x , %tensor ~[ %indices* ] {} : T(tensor)", results=0, verify=verify_indices)
define("memref", "load", "%tensor ~[ %indices* ] {} : T(tensor)", infer=infer_element, verify=verify_indices)
