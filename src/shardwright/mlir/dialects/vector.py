"""The vector and gpu ops that kernels need: their spelling, their verifier, and how they move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwright.core.ir import Op, Type, Value
from shardwright.core.ir.types import bits, is_float
from shardwright.mlir.asm.kinds import KINDS, word
from shardwright.mlir.asm.literals import INDEX, spell
from shardwright.mlir.asm.places import Invalid, need
from shardwright.mlir.asm.syntax import Scope, define
from shardwright.mlir.dialects.arith import FAST
from shardwright.mlir.dialects.control import same_types
from shardwright.mlir.dialects.tensor import expect_shape, verify_indices

MAX_ELEMENTS = 1 << 20
_COMBINING = "add mul minui minsi minnumf maxui maxsi maxnumf and or xor minimumf maximumf"
_MOVING = """broadcast splat shape_cast transpose extract insert extract_strided_slice insert_strided_slice shuffle
from_elements"""
MOVING = frozenset(f"vector.{name}" for name in _MOVING.split())


def vector(shape: Sequence[int], dtype: str) -> Type:
    return Type(tuple(shape), dtype, "vector<{}>")


def combiner(kind: str, dtype: str) -> str:
    """The arith op of a reduction's or an atomic's kind."""
    if kind in ("add", "mul", "and", "or", "xor"):
        return f"arith.{kind}{'f' if is_float(dtype) else 'i'}"
    return f"arith.{kind}{'i' * (kind[-1] in 'su')}"


def combining(kind: str, dtype: str) -> Op:
    """That op, on two scalars."""
    value = Value(Type.scalar(dtype))
    return Op(combiner(kind, dtype), (value, value), (value,))


def moved(op: Op, xs: Sequence[Any]) -> np.ndarray:
    """What an op of `MOVING` gives, on arrays of anything: numbers, names or places."""
    name, x = op.name.removeprefix("vector."), np.asarray(xs[0])
    if name in ("broadcast", "splat"):
        return np.broadcast_to(x, op.result.shape)
    if name in ("shape_cast", "from_elements"):
        return np.reshape(x if name == "shape_cast" else np.stack(xs), op.result.shape)
    if name == "transpose":
        return x.transpose(op.attr("permutation"))
    if name == "shuffle":
        return np.concatenate(list(map(np.atleast_1d, xs)))[list(op.attr("mask"))]
    whole = np.array(xs[1]) if name.startswith("insert") else x
    if name.endswith("slice"):
        offsets, sizes = op.attr("offsets"), op.attr("sizes") or (1,) * (whole.ndim - x.ndim) + x.shape
        at: list[Any] = [slice(start, start + size) for start, size in zip(offsets, sizes, strict=True)]
        inside = all(0 <= s.start < s.stop <= n for s, n in zip(at, whole.shape, strict=False))
    else:
        rest = iter(xs[1 + (name == "insert") :])
        at = [int(next(rest)) if i is None else i for i in op.attr("static_position")]
        inside = all(0 <= i < n for i, n in zip(at, whole.shape, strict=False))
    need(
        inside and set(op.attr("strides", ())) <= {1},
        f"it must stay inside the shape {list(whole.shape)}, in steps of 1.",
    )
    if not name.startswith("insert"):
        return whole[(*at, ...)]
    whole[(*at, ...)] = x
    return whole


def _verify_moving(op: Op, _: Scope) -> None:
    need(
        all(v.type.size <= MAX_ELEMENTS for v in op.operands + op.results),
        f"keep vectors to {MAX_ELEMENTS:,} elements.",
    )
    need(
        op.operands and op.operands[0].dtype == op.result.dtype,
        "its operand and its result must have one element type.",
    )
    try:
        shape = moved(op, [np.zeros(v.shape, np.int8) for v in op.operands]).shape
    except Invalid:
        raise
    except (ValueError, IndexError):
        raise Invalid(f"{spell(op.result.type)} does not follow from {spell(op.operands[0].type)} like this.") from None
    expect_shape(op.result, shape, "from its operands")


def _verify_reduction(op: Op, _: Scope) -> None:
    x, dims = op.operands[0], op.attr("reduction_dims", (0,))
    need(len(set(dims) & set(range(x.rank))) == len(dims), f"its dimensions must lie between 0 and {x.rank - 1}.")
    left = [size for d, size in enumerate(x.shape) if d not in dims]
    type = vector(left, x.dtype) if left else Type.scalar(x.dtype)
    same_types("its accumulator and result", (*op.operands[1:], op.result), [type] * len(op.operands))
    need(combiner(op.attr("kind"), x.dtype).endswith("f") == is_float(x.dtype), f"its kind is not one for {x.dtype}.")


def _verify_bitcast(op: Op, _: Scope) -> None:
    rows = {
        (v.shape[:-1], math.prod(v.shape[-1:]) * bits(v.dtype.removeprefix("s"))) for v in (*op.operands, op.result)
    }
    need(len(rows) == 1, "only the last extent may change, so that it has as many bits as before.")


def _verify_mask(op: Op, _: Scope) -> None:
    sizes = op.attr("mask_dim_sizes", op.operands)
    need(op.result.dtype == "i1" and len(sizes) == op.result.rank, "it needs a size for each dimension of a mask.")


def _shuffled(op: Op) -> list[Type]:
    return [op.operands[0].type.with_shape((len(op.attr("mask")), *op.operands[0].shape[1:]))]


KINDS |= {
    "combining": word("#vector.kind<{}>", _COMBINING, "<{}>"),
    "reducing": word("#gpu<all_reduce_op {}>", _COMBINING),
    "axis": word("#gpu<dim {}>", "x y z"),
    "shuffling": word("#gpu<shuffle_mode {}>", "xor down up idx"),
}
_TO, _SECOND = "{} : T(x) to T(=)", {"infer": lambda op: [op.operands[1].type], "verify": _verify_moving}
_LISTS = "$offsets:list! $strides:list!"
define("vector", "broadcast shape_cast", f"%x {_TO}", verify=_verify_moving)
define("vector", "bitcast", f"%x {_TO}", verify=_verify_bitcast)
define("vector", "splat", "%x {} : T(=)", verify=_verify_moving)
define("vector", "from_elements", "%elements* {} : T(=)", verify=_verify_moving)
define("vector", "transpose", f"%x , $permutation:i64s {_TO}", verify=_verify_moving)
define("vector", "shuffle", "%x , %y $mask:i64s {} : T(*)", infer=_shuffled, verify=_verify_moving)
define("vector", "extract", "%x ~$static_position:mixed {} : T(=) from T(x)", verify=_verify_moving)
define("vector", "insert", "%x , %into $static_position:mixed {} : T(x) into T(into)", **_SECOND)
define("vector", "extract_strided_slice", f"%x {_TO}", more=f"{_LISTS} $sizes:list!", verify=_verify_moving)
define("vector", "insert_strided_slice", "%x , %into {} : T(x) into T(into)", more=_LISTS, **_SECOND)
define("vector", "load", "%tensor ~[ %indices* ] {} : T(tensor) , T(=)", verify=verify_indices)
define("vector", "store", "%x , %tensor ~[ %indices* ] {} : T(tensor) , T(x)", results=0, verify=verify_indices)
define("ub", "poison", "{} : T(=)", more="$value:text", hidden=("value",))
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
    "vector", "reduction", f"$kind:combining , %x ?( , %acc )? {FAST} {{}} : T(x) into T(=)", verify=_verify_reduction
)

_BOUND = "?( upper_bound $upper_bound:index )? {}"
define("gpu", "block_id thread_id global_id block_dim grid_dim", f"$dimension:axis {_BOUND}", infer=lambda _: [INDEX])
define("gpu", "lane_id", _BOUND, infer=lambda _: [INDEX])
define("gpu", "subgroup_id num_subgroups subgroup_size", f"{_BOUND} : T(=)")
define("gpu", "barrier", "{}", results=0)
define(
    "gpu",
    "shuffle",
    "$mode:shuffling %x , %offset , %width {} : T(x)",
    results=2,
    infer=lambda op: [op.operands[0].type, Type.scalar("i1")],
)
define(
    "gpu",
    "subgroup_reduce",
    "$op:reducing %x ?( uniform $uniform:unit )? "
    "?( cluster ~( size = $cluster_size:i32 ?( , stride = $cluster_stride:i32 )? ) )? {} : T->T",
)
