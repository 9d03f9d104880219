"""The tensor dialect's spelling and verifiers. Like ops of the memref, vector and tosa dialects share the verifiers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import EllipsisType

import numpy as np

from shardwright.core.ir import Op, Type
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.literals import INDEX, format_type
from shardwright.mlir.asm.places import Invalid, require
from shardwright.mlir.asm.syntax import Scope, define, operand_group
from shardwright.mlir.dialects.checks import (
    expect_shape,
    expect_types,
    infer_destination,
    infer_element,
    infer_index,
)
from shardwright.mlir.dialects.control import RETURN


def kept_dims(sizes: Sequence[int | None], shape: Sequence[int]) -> list[int]:
    """Return which dimensions of a slice its type has. It may drop some of size 1.

    >>> kept_dims(sizes=[1, 4, 1], shape=(4, 1))
    [1, 2]
    """
    kept: list[int] = []
    for dim, size in enumerate(sizes):
        type_has_one_here = len(kept) < len(shape) and shape[len(kept)] == 1
        if size != 1 or type_has_one_here:
            kept.append(dim)
    return kept


def view_at(x: np.ndarray, index: Sequence[int | slice]) -> np.ndarray:
    """Return `x[index]` as a view that can be written to, even if it is a single element."""
    with_ellipsis: tuple[int | slice | EllipsisType, ...] = (*index, ...)
    return x[with_ellipsis]


def verify_dynamic_sizes(op: Op, _: Scope) -> None:
    """The op makes a tensor or a memref, and has an operand for each dynamic extent."""
    kind = op.name.partition(".")[0]
    require(op.result.type.kind == kind, f"its result must be a ranked {kind}.")
    expect_types("its sizes", operand_group(op, "sizes"), [INDEX] * op.result.shape.count(DYNAMIC))


def verify_indices(op: Op, _: Scope) -> None:
    (tensor,) = operand_group(op, "tensor")
    expect_types("its indices", operand_group(op, "indices"), [INDEX] * tensor.rank)


def verify_slice(op: Op, _: Scope) -> None:
    if op.name == "tensor.insert_slice":
        part, whole = op.operands[:2]
    else:
        part = op.result
        whole = op.operands[0]
    offsets = op.attr("static_offsets")
    sizes = op.attr("static_sizes")
    strides = op.attr("static_strides")
    require(len(offsets) == len(sizes) == len(strides) == whole.rank, f"each of its lists needs {whole.rank} entries.")
    expect_shape(part, [sizes[dim] for dim in kept_dims(sizes, part.shape)], "from the slice's sizes")
    for dim, (offset, size, stride) in enumerate(zip(offsets, sizes, strides, strict=True)):
        if None in (offset, size, stride) or size == 0:
            continue
        last = offset + (size - 1) * stride
        if not (size > 0 and 0 <= offset < whole.shape[dim] and 0 <= last < whole.shape[dim]):
            raise Invalid(f"the slice runs past dimension {dim} of {format_type(whole.type)}. Keep it inside.")


def verify_concat(op: Op, _: Scope) -> None:
    dim = op.attr("dim", op.attr("axis"))
    type = op.result.type
    require(op.operands and 0 <= dim < type.rank, "it needs operands, and a dimension that they have.")
    for x in op.operands:
        expect_shape(x, type.with_dim(dim, DYNAMIC).shape, "from the result")
    total = sum(x.shape[dim] for x in op.operands)
    expect_shape(op.result, type.with_dim(dim, total).shape, "their sum")


def verify_reassociation(op: Op, _: Scope) -> None:
    """For collapse_shape and expand_shape: each group of expanded dimensions is one collapsed dimension."""
    collapsed = op.result
    expanded = op.operands[0]
    if op.name.endswith("expand_shape"):
        collapsed, expanded = expanded, collapsed
    groups = op.attr("reassociation")
    lists_every_dim = [dim for dims in groups for dim in dims] == list(range(expanded.rank))
    collapses_to_scalar = not groups and expanded.type.size == 1
    if not (lists_every_dim or collapses_to_scalar) or not all(groups):
        raise Invalid(f"its groups must list dimensions 0 to {expanded.rank - 1} in order.")
    products = [math.prod(expanded.shape[dim] for dim in dims) for dims in groups]
    expect_shape(collapsed, products, "the product of each group")


def _verify_cast(op: Op, _: Scope) -> None:
    expect_shape(op.result, op.operands[0].shape, "as it is")


def _verify_pad(op: Op, _: Scope) -> None:
    x = op.operands[0]
    lows = op.attr("static_low")
    highs = op.attr("static_high")
    require(
        len(lows) == len(highs) == x.rank and op.regions, f"it needs a region, and {x.rank} entries in low and high."
    )
    sizes = [None if None in parts else sum(parts) for parts in zip(lows, x.shape, highs, strict=True)]
    expect_shape(op.result, sizes, "the operand with its padding")
    expect_types("its region's arguments", op.regions[0].args, [INDEX] * x.rank)
    expect_types("the values that it yields", op.regions[0].returns, [Type.scalar(x.dtype)])


# The memref dialect has these spellings too.
SLICE = "~$static_offsets:mixed $static_sizes:mixed $static_strides:mixed"
SLICE_GROUPS = "static_offsets static_sizes static_strides"
COLLAPSE_SHAPE = "%x $reassociation:rows {} : T(x) into T(=)"
EXPAND_SHAPE = "%x $reassociation:rows output_shape $static_output_shape:mixed {} : T(x) into T(=)"

define("tensor", "yield", RETURN, results=0)
define("tensor", "empty", "~( %sizes* ) {} : T(=)", verify=verify_dynamic_sizes)
define("tensor", "splat", "%x ?( ~[ %sizes* ] )? {} : T(=)", verify=verify_dynamic_sizes)
define("tensor", "generate", "%sizes* R {} : T(=)", terminator="tensor.yield", verify=verify_dynamic_sizes)
define("tensor", "from_elements", "%elements* {} : T(=)")
define("tensor", "cast", "%x {} : T(x) to T(=)", verify=_verify_cast)
define("tensor", "bitcast", "%x {} : T(x) to T(=)")
define("tensor", "dim", "{} %x , %dim : T(x)", infer=infer_index)
define("tensor", "reshape", "%x ~( %shape ) {} : T->T")
define("tensor", "concat", "dim ~( $dim:i64 ) %inputs* {} : T->T", verify=verify_concat)
define("tensor", "extract", "%tensor ~[ %indices* ] {} : T(tensor)", infer=infer_element, verify=verify_indices)
define(
    "tensor", "insert", "%x into %tensor ~[ %indices* ] {} : T(tensor)", infer=infer_destination, verify=verify_indices
)
define("tensor", "extract_slice", f"%x {SLICE} {{}} : T(x) to T(=)", segments=f"x {SLICE_GROUPS}", verify=verify_slice)
define(
    "tensor",
    "insert_slice",
    f"%x into %into {SLICE} {{}} : T(x) into T(into)",
    segments=f"x into {SLICE_GROUPS}",
    infer=infer_destination,
    verify=verify_slice,
)
define(
    "tensor",
    "pad",
    "%x ?( nofold $nofold:unit )? low ~$static_low:mixed high ~$static_high:mixed R {} : T(x) to T(=)",
    segments="x static_low static_high",
    terminator="tensor.yield",
    verify=_verify_pad,
)
define("tensor", "collapse_shape", COLLAPSE_SHAPE, verify=verify_reassociation)
define("tensor", "expand_shape", EXPAND_SHAPE, verify=verify_reassociation)
