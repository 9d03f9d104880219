"""The vector and gpu ops that kernels need: their spelling, their verifiers, and how they move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from shardwright.core.ir import Op, Type, Value
from shardwright.core.ir.types import bits, is_float
from shardwright.mlir.asm.kinds import KINDS, enum_kind
from shardwright.mlir.asm.literals import I1, format_type
from shardwright.mlir.asm.places import Invalid, require
from shardwright.mlir.asm.syntax import Scope, define, fill_dynamic
from shardwright.mlir.dialects.arith import FASTMATH
from shardwright.mlir.dialects.checks import expect_shape, expect_types, infer_destination, infer_index
from shardwright.mlir.dialects.scalars import Array
from shardwright.mlir.dialects.tensor import verify_indices, view_at

# An op that moves elements is verified by running it, so its vectors must fit in memory.
MAX_ELEMENTS = 1 << 20
_MOVING = """broadcast splat shape_cast transpose extract insert extract_strided_slice insert_strided_slice shuffle
from_elements"""
MOVING = frozenset(f"vector.{name}" for name in _MOVING.split())  # each element of the result is one of an operand


def vector_type(shape: Sequence[int], dtype: str) -> Type:
    return Type(tuple(shape), dtype, "vector<{}>")


def combiner_name(kind: str, dtype: str) -> str:
    """Return the name of the arith op for a reduction's or an atomic's kind.

    >>> combiner_name("add", "f32"), combiner_name("maxs", "i32"), combiner_name("minnumf", "f32")
    ('arith.addf', 'arith.maxsi', 'arith.minnumf')
    """
    if kind in ("add", "mul", "and", "or", "xor"):
        return f"arith.{kind}f" if is_float(dtype) else f"arith.{kind}i"
    return f"arith.{kind}i" if kind.endswith(("s", "u")) else f"arith.{kind}"


def combiner_op(kind: str, dtype: str) -> Op:
    """Return the arith op for a reduction's or an atomic's kind, on two scalars."""
    value = Value(Type.scalar(dtype))
    return Op(combiner_name(kind, dtype), (value, value), (value,))


# Moving elements


def move_elements(op: Op, xs: Sequence[Array]) -> np.ndarray:
    """Return the result of an op of `MOVING` on `xs`, which are arrays of anything: numbers, names or places."""
    x = np.asarray(xs[0])
    match op.name.removeprefix("vector."):
        case "broadcast" | "splat":
            return np.broadcast_to(x, op.result.shape)
        case "shape_cast":
            return np.reshape(x, op.result.shape)
        case "from_elements":
            return np.reshape(np.stack(xs), op.result.shape)
        case "transpose":
            return x.transpose(op.attr("permutation"))
        case "shuffle":
            rows = np.concatenate([np.atleast_1d(operand) for operand in xs])
            return rows[list(op.attr("mask"))]
        case "extract":
            return _view_at_position(op, x, dynamic=xs[1:])
        case "extract_strided_slice":
            return _view_of_slice(op, x, op.attr("sizes") or x.shape)
        case "insert":
            result = np.array(xs[1])
            _view_at_position(op, result, dynamic=xs[2:])[...] = x
            return result
        case _:
            assert op.name == "vector.insert_strided_slice"
            result = np.array(xs[1])
            sizes = (1,) * (result.ndim - x.ndim) + x.shape
            _view_of_slice(op, result, sizes)[...] = x
            return result


def _view_at_position(op: Op, whole: np.ndarray, dynamic: Sequence[Array]) -> np.ndarray:
    position = fill_dynamic(op.attr("static_position"), map(int, dynamic))
    if not all(0 <= index < extent for index, extent in zip(position, whole.shape, strict=False)):
        raise _outside(whole)
    return view_at(whole, position)


def _view_of_slice(op: Op, whole: np.ndarray, sizes: Sequence[int]) -> np.ndarray:
    slices = [slice(start, start + size) for start, size in zip(op.attr("offsets"), sizes, strict=True)]
    is_inside = all(0 <= part.start < part.stop <= extent for part, extent in zip(slices, whole.shape, strict=False))
    if not is_inside or any(stride != 1 for stride in op.attr("strides", ())):
        raise _outside(whole)
    return view_at(whole, slices)


def _outside(whole: np.ndarray) -> Invalid:
    return Invalid(f"it must stay inside the shape {list(whole.shape)}, in steps of 1.")


# Verifiers and result types


def _verify_moving(op: Op, _: Scope) -> None:
    if any(value.type.size > MAX_ELEMENTS for value in op.operands + op.results):
        raise Invalid(f"keep vectors to {MAX_ELEMENTS:,} elements.")
    if not op.operands or op.operands[0].dtype != op.result.dtype:
        raise Invalid("its operand and its result must have one element type.")
    try:
        result = move_elements(op, [np.zeros(operand.shape, np.int8) for operand in op.operands])
    except Invalid:
        raise
    except (ValueError, IndexError):
        raise Invalid(
            f"{format_type(op.result.type)} does not follow from {format_type(op.operands[0].type)} like this."
        ) from None
    expect_shape(op.result, result.shape, "from its operands")


def _verify_reduction(op: Op, _: Scope) -> None:
    x, *accumulator = op.operands
    dims = op.attr("reduction_dims", (0,))
    if len(set(dims)) != len(dims) or not all(dim in range(x.rank) for dim in dims):
        raise Invalid(f"its dimensions must lie between 0 and {x.rank - 1}.")
    kept = [size for dim, size in enumerate(x.shape) if dim not in dims]
    type = vector_type(kept, x.dtype) if kept else Type.scalar(x.dtype)
    expect_types("its accumulator and result", [*accumulator, op.result], [type] * len(op.operands))
    is_for_floats = combiner_name(op.attr("kind"), x.dtype).endswith("f")
    require(is_for_floats == is_float(x.dtype), f"its kind is not one for {x.dtype}.")


def _verify_bitcast(op: Op, _: Scope) -> None:
    def bits_per_row(value: Value) -> int:
        return math.prod(value.shape[-1:]) * bits(value.dtype.removeprefix("s"))

    (x,) = op.operands
    if x.shape[:-1] != op.result.shape[:-1] or bits_per_row(x) != bits_per_row(op.result):
        raise Invalid("only the last extent may change, so that it has as many bits as before.")


def _verify_mask(op: Op, _: Scope) -> None:
    sizes = op.attr("mask_dim_sizes", op.operands)
    require(op.result.dtype == "i1" and len(sizes) == op.result.rank, "it needs a size for each dimension of a mask.")


def _infer_shuffled(op: Op) -> list[Type]:
    type = op.operands[0].type
    return [type.with_shape((len(op.attr("mask")), *type.shape[1:]))]


# Definitions

_REDUCTION_KINDS = "add mul minui minsi minnumf maxui maxsi maxnumf and or xor minimumf maximumf"
KINDS["combining"] = enum_kind("#vector.kind<{}>", _REDUCTION_KINDS, "<{}>")
KINDS["reducing"] = enum_kind("#gpu<all_reduce_op {}>", _REDUCTION_KINDS)
KINDS["axis"] = enum_kind("#gpu<dim {}>", "x y z")
KINDS["shuffling"] = enum_kind("#gpu<shuffle_mode {}>", "xor down up idx")

_TO = "{} : T(x) to T(=)"
_INTO = "{} : T(x) into T(into)"
_STRIDED = "$offsets:list! $strides:list!"

define("vector", "broadcast shape_cast", f"%x {_TO}", verify=_verify_moving)
define("vector", "bitcast", f"%x {_TO}", verify=_verify_bitcast)
define("vector", "splat", "%x {} : T(=)", verify=_verify_moving)
define("vector", "from_elements", "%elements* {} : T(=)", verify=_verify_moving)
define("vector", "transpose", f"%x , $permutation:i64s {_TO}", verify=_verify_moving)
define("vector", "shuffle", "%x , %y $mask:i64s {} : T(*)", infer=_infer_shuffled, verify=_verify_moving)
define("vector", "extract", "%x ~$static_position:mixed {} : T(=) from T(x)", verify=_verify_moving)
define("vector", "insert", f"%x , %into $static_position:mixed {_INTO}", infer=infer_destination, verify=_verify_moving)
define("vector", "extract_strided_slice", f"%x {_TO}", more=f"{_STRIDED} $sizes:list!", verify=_verify_moving)
define(
    "vector",
    "insert_strided_slice",
    f"%x , %into {_INTO}",
    more=_STRIDED,
    infer=infer_destination,
    verify=_verify_moving,
)
define("vector", "load", "%tensor ~[ %indices* ] {} : T(tensor) , T(=)", verify=verify_indices)
define("vector", "store", "%x , %tensor ~[ %indices* ] {} : T(tensor) , T(x)", results=0, verify=verify_indices)
define("vector", "step", "{} : T(=)")
define("vector", "fma", "%x , %y , %z {} : T(=)")
define("vector", "constant_mask", "$mask_dim_sizes:i64s {} : T(=)", verify=_verify_mask)
define("vector", "create_mask", "%sizes* {} : T(=)", verify=_verify_mask)
define(
    "vector",
    "multi_reduction",
    "$kind:combining , %x , %acc {} $reduction_dims:i64s : T(x) to T(=)",
    verify=_verify_reduction,
)
define(
    "vector",
    "reduction",
    f"$kind:combining , %x ?( , %acc )? {FASTMATH} {{}} : T(x) into T(=)",
    verify=_verify_reduction,
)
define("ub", "poison", "{} : T(=)", more="$value:text", hidden=("value",))

_BOUND = "?( upper_bound $upper_bound:index )? {}"

define("gpu", "block_id thread_id global_id block_dim grid_dim", f"$dimension:axis {_BOUND}", infer=infer_index)
define("gpu", "lane_id", _BOUND, infer=infer_index)
define("gpu", "subgroup_id num_subgroups subgroup_size", f"{_BOUND} : T(=)")
define("gpu", "barrier", "{}", results=0)
define(
    "gpu",
    "shuffle",
    "$mode:shuffling %x , %offset , %width {} : T(x)",
    results=2,
    infer=lambda op: [op.operands[0].type, I1],
)
define(
    "gpu",
    "subgroup_reduce",
    "$op:reducing %x ?( uniform $uniform:unit )? "
    "?( cluster ~( size = $cluster_size:i32 ?( , stride = $cluster_stride:i32 )? ) )? {} : T->T",
)
