"""The Shard dialect of LLVM 22, which LLVM 20 and 21 spell `mesh`. Both are read into ops named `shard.*`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from shardwright.core.errors import suggestion
from shardwright.core.ir import Op, Type, Value
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.kinds import KINDS, listed, rows, word
from shardwright.mlir.asm.literals import INDEX, spell
from shardwright.mlir.asm.parser import Reader
from shardwright.mlir.asm.places import Invalid, need
from shardwright.mlir.asm.printer import Writer
from shardwright.mlir.asm.syntax import CUSTOM, PIECES, SYNTAX, Parts, Piece, Scope, Syntax, group, mixed
from shardwright.mlir.dialects.control import same_types
from shardwright.mlir.dialects.tensor import expect_shape

SHARDING = Type.scalar("!shard.sharding")
# The dialect's reductions, and what `sharding` calls those that it has.
REDUCTIONS = {
    **{name: name for name in ("sum", "max", "min", "product")},
    **{f"bitwise_{name}": name for name in ("and", "or", "xor")},
    "average": None,
    "generic": None,
}
AS_MESH: dict[str, str] = {}
COLLECTIVES: set[str] = set()


def _grid(op: Op, scope: Scope) -> tuple[int | None, ...]:
    name, grids = op.attr("grid"), {n: found for n, found in scope.symbols.items() if found.name == "shard.grid"}
    if name not in grids:
        raise Invalid(f"there is no grid @{name}. Define it in the module.{suggestion(name, grids)}")
    return grids[name].attr("shape")


def _sizes(op: Op, scope: Scope, axes: Sequence[int]) -> list[int | None]:
    shape = _grid(op, scope)
    for axis in axes:
        if not 0 <= axis < len(shape):
            raise Invalid(f"@{op.attr('grid')} has no axis {axis}. Use axes from 0 to {len(shape) - 1}.")
        need(axes.count(axis) == 1, f"axis {axis} is used twice. Use each axis once.")
    return [shape[axis] for axis in axes]


def _product(sizes: Sequence[int | None]) -> int | None:
    return None if None in sizes else math.prod(filter(None, sizes))


def _verify_grid(op: Op, _: Scope) -> None:
    shape = op.attr("shape")
    need(shape and all(n is None or n > 0 for n in shape), "give it at least one axis, and positive extents or ?.")


def _verify_query(op: Op, scope: Scope) -> None:
    axes = op.attr("axes") or range(len(_grid(op, scope)))
    same_types("its results", op.results, [INDEX] * (1 if "linear" in op.name else len(_sizes(op, scope, axes))))


def _verify_neighbors(op: Op, scope: Scope) -> None:
    _sizes(op, scope, op.attr("split_axes"))
    same_types("its coordinates", op.operands, [INDEX] * len(_grid(op, scope)))
    same_types("its results", op.results, [INDEX] * 2)


def _verify_split(op: Op, scope: Scope) -> list[tuple[int, ...]]:
    split, halos = [axes for axes in op.attr("split_axes") if axes], op.attr("static_halo_sizes", ())
    _sizes(op, scope, [axis for axes in (*split, op.attr("partial_axes", ())) for axis in axes])
    need(len(halos) in (0, 2 * len(split)), f"halo_sizes needs {2 * len(split)} entries: two for each split dimension.")
    need(all(n is None or n >= 0 for n in halos), "a halo's size is negative. Give 0 or more.")
    return split


def _verify_sharding(op: Op, scope: Scope) -> None:
    split, offsets = _verify_split(op, scope), op.attr("static_sharded_dims_offsets", ())
    same_types("its results", op.results, [SHARDING])
    if not offsets:
        return
    need(not op.attr("static_halo_sizes"), "it has both halo_sizes and sharded_dims_offsets. Keep one.")
    counts = [_product(_sizes(op, scope, axes)) for axes in split]
    need(None not in counts, "offsets need axes of known size. Give the grid static extents.")
    wanted = sum(n + 1 for n in counts if n)
    need(len(offsets) == wanted, f"it needs {wanted} offsets: for each split dimension, one more than it has tiles.")
    for cuts in each_dim(offsets, [n + 1 for n in counts if n]):
        known = [0, *(cut for cut in cuts if cut is not None)]
        need(known == sorted(known), f"the offsets {listed(cuts)} decrease. Give them in rising order, from 0.")


def each_dim(flat: Sequence[Any], lengths: Sequence[int]) -> list[tuple[Any, ...]]:
    rest = iter(flat)
    return [tuple(next(rest) for _ in range(n)) for n in lengths]


def _fits(op: Op, x: Value) -> None:
    split = op.attr("split_axes")
    if len(split) > x.rank and split != ((),):
        raise Invalid(
            f"split_axes = {listed(split)} has {len(split)} entries, and {spell(x.type)} has {x.rank} dimensions. "
            "Give at most one each."
        )


def _verify_shard(op: Op, scope: Scope) -> None:
    x, sharding = op.operands
    need(x.type.kind == "tensor", f"it takes a ranked tensor, not {spell(x.type)}.")
    same_types("its sharding and its result", (sharding, op.result), (SHARDING, x.type))
    if (made := scope.makers.get(sharding)) and made.name == "shard.sharding":
        _fits(made, x)
        if offsets := made.attr("static_sharded_dims_offsets"):
            split = {
                d: _product(_sizes(made, scope, axes)) or 0 for d, axes in enumerate(made.attr("split_axes")) if axes
            }
            for d, cuts in zip(split, each_dim(offsets, [n + 1 for n in split.values()]), strict=True):
                spans = cuts[0] in (0, None) and (cuts[-1] in (x.shape[d], None) or x.shape[d] == DYNAMIC)
                need(spans, f"the offsets {listed(cuts)} must run from 0 to {x.shape[d]}, the size of dimension {d}.")


def _verify_halo(op: Op, scope: Scope) -> None:
    _fits(op, op.operands[0])
    same_types("its results", op.results, [op.operands[0].type])
    dims, halos = [d for d, axes in enumerate(op.attr("split_axes")) if axes], op.attr("static_halo_sizes", ())
    _verify_split(op, scope)
    for d, low, high in zip(dims, halos[::2], halos[1::2], strict=False):
        need((low or 0) + (high or 0) <= op.result.shape[d], f"the halos are larger than dimension {d}. Add room.")


def _verify_shape(op: Op, _: Scope) -> None:
    same_types("its sharding", group(op, "sharding"), [SHARDING])
    same_types("its results", op.results, [INDEX] * len(op.attr("dims")))


def _verify_collective(op: Op, scope: Scope) -> None:
    x, axes = op.operands[0], op.attr("grid_axes", ())
    sizes, kinds = _sizes(op, scope, axes), ("tensor", "memref")[: 1 + (op.name == "shard.all_reduce")]
    need(x.type.kind in kinds and op.result.type.kind in kinds, f"it takes and gives a ranked {' or '.join(kinds)}.")
    need("reduce" in op.name or x.dtype == op.result.dtype, "its operand and its result must have one element type.")
    n, shape = _product(sizes), [None if size == DYNAMIC else size for size in x.shape]
    for key in ("slice_axis", "scatter_axis", "split_axis", "gather_axis", "concat_axis"):
        if (dim := op.attr(key)) is not None:
            need(0 <= dim < x.rank, f"{key} is {dim}, and {spell(x.type)} has {x.rank} dimensions. Count from 0.")
            size, joins = shape[dim], key in ("gather_axis", "concat_axis")
            even = joins or not (size and n and size % n)
            need(even, f"{n} devices cannot share dimension {dim}, of size {size}, equally. Pad it first.")
            shape[dim] = None if size is None or n is None else size * n if joins else size // n
    expect_shape(op.result, shape, f"from {spell(x.type)} on {n or 'any number of'} devices")
    for key in ("root", "source", "destination"):
        if (peer := op.attr(key)) is not None:
            need(len(peer) == len(axes), f"{key} needs {len(axes)} coordinates: one for each axis of the group.")
            for at, size in zip(peer, sizes, strict=True):
                need(at is None or 0 <= at < (size or DYNAMIC), f"{key} has {at}, which is outside an axis of {size}.")
    need(op.attr("shift_axis") in (None, *axes), "its shift_axis must be one of the group's axes.")


def _parse_shape(reader: Reader, parts: Parts) -> None:
    if reader.peek == "dims":
        reader.elements(SYNTAX["shard.shard_shape"], SYNTAX["shard.shard_shape"].elements[:-3], parts)
        return
    _numbered(parts, KINDS["extents"].parse(reader))
    parts.groups |= {"sharding": [reader.operand()], "device": [reader.operand()]}


def _update_shape(parts: Parts) -> None:
    if "shape" in parts.attrs:
        _numbered(parts, KINDS["extents"].read(parts.attrs.pop("shape")))


def _numbered(parts: Parts, shape: Sequence[int | None]) -> None:
    """LLVM 20's shard_shape takes a device's number, and no extents as operands."""
    parts.attrs |= {"dims": tuple(DYNAMIC if n is None else n for n in shape), "device": (None,), CUSTOM: True}


def _show_shape(writer: Writer, op: Op) -> str:
    def shown(name: str) -> str:
        return listed(writer.names[v] if isinstance(v, Value) else v for v in mixed(op, name))

    sharding = writer.operands(group(op, "sharding"))
    if op.attr(CUSTOM):
        extents = KINDS["extents"].show([None if n == DYNAMIC else n for n in op.attr("dims")])
        return f"{extents} {sharding} {writer.operands(op.operands[-1:])}"
    return f"dims = {shown('dims')} sharding = {sharding} device = {shown('device')}"


PIECES["shard_shape"] = Piece(_parse_shape, _show_shape)


def _define(names: str, text: str, verify: Callable[[Op, Scope], object] | None, **rest: Any) -> None:
    for name in names.split():
        AS_MESH[f"shard.{name}"] = older = f"mesh.{name.replace('grid', 'mesh')}"
        for spelled, own in ((f"shard.{name}", "shard"), (older, "mesh")):
            renamed = {"grid": "mesh", "grid_axes": "mesh_axes"} if own == "mesh" else {}
            shown = text.replace("AXES", "mesh_axes" if renamed else "grid_axes").replace("DIALECT", own)
            SYNTAX[spelled] = Syntax(f"shard.{name}", shown, verify=verify, renamed=renamed, **rest)


def _collective(names: str, text: str) -> None:
    types = "T->T" if ":mixed" in text else "T(x) -> T(=)"
    _define(names, f"%x on $grid:symbol ?( AXES = $grid_axes:i16s )? {text} {{}} : {types}", _verify_collective)
    COLLECTIVES.update(f"shard.{name}" for name in names.split())


for _dialect in ("shard", "mesh"):
    KINDS[f"{_dialect}_reduction"] = word(f"#{_dialect}<partial {{}}>", " ".join(REDUCTIONS))
    KINDS[f"{_dialect}_axes"] = rows(f"#{_dialect}<axisarray{{}}>")

_SOME = "?( axes = $axes:i16s )? {} : T(=)"
_SPLIT = "split_axes = $split_axes:DIALECT_axes"
_HALOS = "?( halo_sizes = $static_halo_sizes:mixed )?"
_REDUCTION = "?( reduction = $reduction:DIALECT_reduction )?"
_ROOT = "root = $root:mixed"
_SHAPE = "dims = $dims:mixed sharding = %sharding device = $device:mixed"

_define("grid", "$sym_name:name ~( shape = $shape:extents ) {}", _verify_grid, results=0)
_define("grid_shape", f"$grid:symbol {_SOME}", _verify_query, results=None)
_define("process_multi_index", f"on $grid:symbol {_SOME}", _verify_query, results=None)
_define("process_linear_index", "on $grid:symbol {} : T(=)", _verify_query)
_define(
    "neighbors_linear_indices",
    "on $grid:symbol ~[ %device* ] split_axes = $split_axes:i16s {} : T(=)",
    _verify_neighbors,
    results=2,
)
_define(
    "sharding",
    f"$grid:symbol {_SPLIT} ?( partial = $partial_type:DIALECT_reduction $partial_axes:i16s )? {_HALOS} "
    "?( sharded_dims_offsets = $static_sharded_dims_offsets:mixed )? {} : T(=)",
    _verify_sharding,
    segments="static_sharded_dims_offsets static_halo_sizes",
)
_define("get_sharding", "%x {} : T(x) -> T(=)", None)
_define("shard", "%x to %sharding ?( annotate_for_users $annotate_for_users:unit )? {} : T(=)", _verify_shard)
_define("shard_shape", f"{_SHAPE} {{}} : T(=)", _verify_shape, results=None, segments="dims sharding device")
SYNTAX["mesh.shard_shape"] = replace(
    SYNTAX["mesh.shard_shape"],
    text="<shard_shape> {} : T(=)",
    more=_SHAPE,
    hidden=("dims", "device"),
    updated=_update_shape,
)
_define("update_halo", f"%x on $grid:symbol {_SPLIT} {_HALOS} {{}} : T(=)", _verify_halo)
COLLECTIVES.add("shard.update_halo")
_collective("all_gather", "gather_axis = $gather_axis:index")
_collective("all_reduce", _REDUCTION)
_collective("all_slice", "slice_axis = $slice_axis:index")
_collective("all_to_all", "split_axis = $split_axis:index concat_axis = $concat_axis:index")
_collective("reduce_scatter", f"{_REDUCTION} scatter_axis = $scatter_axis:index")
_collective("broadcast", _ROOT)
_collective("gather", f"gather_axis = $gather_axis:index {_ROOT}")
_collective("scatter", f"scatter_axis = $scatter_axis:index {_ROOT}")
_collective("reduce", f"{_REDUCTION} {_ROOT}")
_collective("send", "destination = $destination:mixed")
_collective("recv", "?( source = $source:mixed )?")
_collective("shift", "shift_axis = $shift_axis:index offset = $offset:i64 ?( rotate $rotate:unit )?")
