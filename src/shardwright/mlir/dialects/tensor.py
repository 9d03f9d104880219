"""The tensor dialect's spelling and verifier."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from shardwright.core.ir import Op, Type, Value
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.literals import INDEX, spell
from shardwright.mlir.asm.places import need
from shardwright.mlir.asm.syntax import Scope, define, group
from shardwright.mlir.dialects.control import same_types


def expect_shape(value: Value, shape: Iterable[int | None], why: str) -> None:
    """A dynamic extent agrees with any."""
    wanted = value.type.with_shape(DYNAMIC if n is None or n >= DYNAMIC else n for n in shape)
    pairs = zip(value.shape, wanted.shape, strict=False)
    if value.rank != wanted.rank or any(a != b and DYNAMIC not in (a, b) for a, b in pairs):
        need(False, f"expected {spell(wanted)}, {why}, but found {spell(value.type)}.")


def kept_dims(sizes: Sequence[int | None], shape: Sequence[int]) -> list[int]:
    """Which of a slice's dimensions its type has: it may drop some of size 1."""
    kept: list[int] = []
    for dim, size in enumerate(sizes):
        if size != 1 or shape[len(kept) : len(kept) + 1] == (1,):
            kept.append(dim)
    return kept


def verify_sizes(op: Op, _: Scope) -> None:
    kind = op.name.partition(".")[0]
    need(op.result.type.kind == kind, f"its result must be a ranked {kind}.")
    same_types("its sizes", group(op, "sizes"), [INDEX] * op.result.shape.count(DYNAMIC))


def verify_slice(op: Op, _: Scope) -> None:
    part, whole = op.operands[:2] if op.name == "tensor.insert_slice" else (op.result, op.operands[0])
    offsets, sizes, strides = (op.attr(f"static_{name}") for name in ("offsets", "sizes", "strides"))
    need(len(offsets) == len(sizes) == len(strides) == whole.rank, f"each of its lists needs {whole.rank} entries.")
    expect_shape(part, [sizes[d] for d in kept_dims(sizes, part.shape)], "from the slice's sizes")
    for dim, (offset, size, stride) in enumerate(zip(offsets, sizes, strides, strict=True)):
        if None not in (offset, size, stride) and size:
            inside = size > 0 and all(0 <= end < whole.shape[dim] for end in (offset, offset + (size - 1) * stride))
            need(inside, f"the slice runs past dimension {dim} of {spell(whole.type)}. Keep it inside.")


def _pad(op: Op, _: Scope) -> None:
    x, lows, highs = op.operands[0], op.attr("static_low"), op.attr("static_high")
    need(len(lows) == len(highs) == x.rank and op.regions, f"it needs a region, and {x.rank} entries in low and high.")
    sizes = (None if None in parts else sum(parts) for parts in zip(lows, x.shape, highs, strict=True))
    expect_shape(op.result, sizes, "the operand with its padding")
    same_types("its region's arguments", op.regions[0].args, [INDEX] * x.rank)
    same_types("the values that it yields", op.regions[0].returns, [Type.scalar(x.dtype)])


def verify_concat(op: Op, _: Scope) -> None:
    dim, shape = op.attr("dim", op.attr("axis")), op.result.shape
    need(op.operands and 0 <= dim < len(shape), "it needs operands, and a dimension that they have.")
    for x in op.operands:
        expect_shape(x, op.result.type.with_dim(dim, DYNAMIC).shape, "from the result")
    expect_shape(op.result, op.result.type.with_dim(dim, sum(x.shape[dim] for x in op.operands)).shape, "their sum")


def verify_regrouped(op: Op, _: Scope) -> None:
    ends, groups = (op.operands[0], op.result), op.attr("reassociation")
    few, many = ends if "expand" in op.name else ends[::-1]
    covered = [d for dims in groups for d in dims] == list(range(many.rank)) or (not groups and many.type.size == 1)
    need(covered and all(groups), f"its groups must list dimensions 0 to {many.rank - 1} in order.")
    expect_shape(few, (math.prod(many.shape[d] for d in dims) for dims in groups), "the product of each group")


def verify_indices(op: Op, _: Scope) -> None:
    same_types("its indices", group(op, "indices"), [INDEX] * group(op, "tensor")[0].rank)


SLICE = "~$static_offsets:mixed $static_sizes:mixed $static_strides:mixed"
LISTS = "static_offsets static_sizes static_strides"
define("tensor", "empty", "~( %sizes* ) {} : T(=)", verify=verify_sizes)
define("tensor", "splat", "%x ?( ~[ %sizes* ] )? {} : T(=)", verify=verify_sizes)
define("tensor", "generate", "%sizes* R {} : T(=)", terminator="tensor.yield", verify=verify_sizes)
define("tensor", "from_elements", "%elements* {} : T(=)")
define(
    "tensor",
    "cast",
    "%x {} : T(x) to T(=)",
    verify=lambda op, _: expect_shape(op.result, op.operands[0].shape, "as it is"),
)
define("tensor", "bitcast", "%x {} : T(x) to T(=)")
define("tensor", "dim", "{} %x , %dim : T(x)", infer=lambda _: [INDEX])
define("tensor", "reshape", "%x ~( %shape ) {} : T->T")
define("tensor", "concat", "dim ~( $dim:i64 ) %inputs* {} : T->T", verify=verify_concat)
define(
    "tensor",
    "extract",
    "%tensor ~[ %indices* ] {} : T(tensor)",
    infer=lambda op: [Type.scalar(op.operands[0].dtype)],
    verify=verify_indices,
)
define(
    "tensor",
    "insert",
    "%x into %tensor ~[ %indices* ] {} : T(tensor)",
    infer=lambda op: [op.operands[1].type],
    verify=verify_indices,
)
define("tensor", "extract_slice", f"%x {SLICE} {{}} : T(x) to T(=)", segments=f"x {LISTS}", verify=verify_slice)
define(
    "tensor",
    "insert_slice",
    f"%x into %into {SLICE} {{}} : T(x) into T(into)",
    segments=f"x into {LISTS}",
    infer=lambda op: [op.operands[1].type],
    verify=verify_slice,
)
define(
    "tensor",
    "pad",
    "%x ?( nofold $nofold:unit )? low ~$static_low:mixed high ~$static_high:mixed R {} : T(x) to T(=)",
    segments="x static_low static_high",
    terminator="tensor.yield",
    verify=_pad,
)
define("tensor", "collapse_shape", "%x $reassociation:rows {} : T(x) into T(=)", verify=verify_regrouped)
define(
    "tensor",
    "expand_shape",
    "%x $reassociation:rows output_shape $static_output_shape:mixed {} : T(x) into T(=)",
    verify=verify_regrouped,
)
