"""The Shard dialect of LLVM 22, which LLVM 20 and 21 spell `mesh`. Both are read into ops named `shard.*`.

A *grid* is the dialect's mesh. Its axes are numbered, and an extent of None is dynamic. A collective runs in each
*group* of devices that differ only along its `grid_axes`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from shardwright.core.errors import suggestion
from shardwright.core.ir import Op, Type, Value
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.kinds import KINDS, Extents, enum_kind, format_list, rows_kind
from shardwright.mlir.asm.literals import INDEX, format_type
from shardwright.mlir.asm.parser import Reader
from shardwright.mlir.asm.places import Invalid, require
from shardwright.mlir.asm.printer import Writer
from shardwright.mlir.asm.syntax import CUSTOM, PIECES, SYNTAX, Parts, Piece, Scope, Syntax, Verifier, operand_group
from shardwright.mlir.dialects.checks import expect_shape, expect_types

T = TypeVar("T")

SHARDING = Type.scalar("!shard.sharding")
# The dialect's reductions, and what a `Sharding` calls those that it has.
REDUCTIONS = {
    "sum": "sum",
    "max": "max",
    "min": "min",
    "product": "product",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "average": None,
    "generic": None,
}
# The definitions below fill these.
AS_MESH: dict[str, str] = {}  # each op's name in the mesh spelling
COLLECTIVES: set[str] = set()


def split_runs(flat: Sequence[T], lengths: Sequence[int]) -> list[tuple[T, ...]]:
    """Cut a list into consecutive runs of these lengths.

    >>> split_runs([0, 3, 8, 0, 6], [3, 2])
    [(0, 3, 8), (0, 6)]
    """
    remaining = iter(flat)
    return [tuple(next(remaining) for _ in range(length)) for length in lengths]


# Verifiers of grids and of queries


def _grid_shape(op: Op, scope: Scope) -> Extents:
    name = op.attr("grid")
    grid = scope.symbols.get(name)
    if not grid or grid.name != "shard.grid":
        grids = [other for other, symbol in scope.symbols.items() if symbol.name == "shard.grid"]
        raise Invalid(f"there is no grid @{name}. Define it in the module.{suggestion(name, grids)}")
    return grid.attr("shape")


def _axis_sizes(op: Op, scope: Scope, axes: Sequence[int]) -> list[int | None]:
    """Return the extents of some axes of the op's grid. Refuse an axis that it lacks, or that is given twice."""
    shape = _grid_shape(op, scope)
    for axis in axes:
        if not 0 <= axis < len(shape):
            raise Invalid(f"@{op.attr('grid')} has no axis {axis}. Use axes from 0 to {len(shape) - 1}.")
        require(axes.count(axis) == 1, f"axis {axis} is used twice. Use each axis once.")
    return [shape[axis] for axis in axes]


def _device_count(sizes: Sequence[int | None]) -> int | None:
    """Return the product of some axes' extents, or None if one is dynamic."""
    return None if None in sizes else math.prod(size for size in sizes if size)


def _verify_grid(op: Op, _: Scope) -> None:
    shape = op.attr("shape")
    is_valid = shape and all(size is None or size > 0 for size in shape)
    require(is_valid, "give it at least one axis, and positive extents or ?.")


def _verify_axes_query(op: Op, scope: Scope) -> None:
    """It gives an index for each of its axes, which by default are all."""
    axes = op.attr("axes") or range(len(_grid_shape(op, scope)))
    expect_types("its results", op.results, [INDEX] * len(_axis_sizes(op, scope, axes)))


def _verify_linear_index(op: Op, scope: Scope) -> None:
    _grid_shape(op, scope)
    expect_types("its results", op.results, [INDEX])


def _verify_neighbors(op: Op, scope: Scope) -> None:
    _axis_sizes(op, scope, op.attr("split_axes"))
    expect_types("its coordinates", op.operands, [INDEX] * len(_grid_shape(op, scope)))
    expect_types("its results", op.results, [INDEX] * 2)


def _verify_shard_shape(op: Op, _: Scope) -> None:
    expect_types("its sharding", operand_group(op, "sharding"), [SHARDING])
    expect_types("its results", op.results, [INDEX] * len(op.attr("dims")))


# Verifiers of shardings. Halos and offsets are flat lists, with entries only for the dimensions that are split.


def _split_dims(op: Op) -> dict[int, tuple[int, ...]]:
    """Return the axes of each dimension that has some."""
    return {dim: axes for dim, axes in enumerate(op.attr("split_axes")) if axes}


def _verify_axes_and_halos(op: Op, scope: Scope) -> None:
    split = _split_dims(op)
    used = [axis for axes in split.values() for axis in axes]
    _axis_sizes(op, scope, [*used, *op.attr("partial_axes", ())])
    halos = op.attr("static_halo_sizes", ())
    require(
        len(halos) in (0, 2 * len(split)), f"halo_sizes needs {2 * len(split)} entries: two for each split dimension."
    )
    require(all(size is None or size >= 0 for size in halos), "a halo's size is negative. Give 0 or more.")


def _offsets_by_dim(sharding: Op, scope: Scope) -> dict[int, Extents]:
    """Return where the tiles of each split dimension start, and where the last ends; if the sharding says so."""
    offsets = sharding.attr("static_sharded_dims_offsets")
    if not offsets:
        return {}
    split = _split_dims(sharding)
    lengths = []
    for axes in split.values():
        tiles = _device_count(_axis_sizes(sharding, scope, axes))
        if tiles is None:
            raise Invalid("offsets need axes of known size. Give the grid static extents.")
        lengths.append(tiles + 1)
    if len(offsets) != sum(lengths):
        raise Invalid(f"it needs {sum(lengths)} offsets: for each split dimension, one more than it has tiles.")
    return dict(zip(split, split_runs(offsets, lengths), strict=True))


def _verify_sharding(op: Op, scope: Scope) -> None:
    _verify_axes_and_halos(op, scope)
    expect_types("its results", op.results, [SHARDING])
    if op.attr("static_halo_sizes") and op.attr("static_sharded_dims_offsets"):
        raise Invalid("it has both halo_sizes and sharded_dims_offsets. Keep one.")
    for offsets in _offsets_by_dim(op, scope).values():
        known = [0, *(offset for offset in offsets if offset is not None)]
        require(
            known == sorted(known), f"the offsets {format_list(offsets)} decrease. Give them in rising order, from 0."
        )


def _verify_rank(op: Op, x: Value) -> None:
    """The `split_axes` of `op` fit `x`. `[[]]` fits any rank."""
    split = op.attr("split_axes")
    if len(split) > x.rank and split != ((),):
        raise Invalid(
            f"split_axes = {format_list(split)} has {len(split)} entries, "
            f"and {format_type(x.type)} has {x.rank} dimensions. Give at most one each."
        )


def _verify_shard(op: Op, scope: Scope) -> None:
    x, sharding = op.operands
    require(x.type.kind == "tensor", f"it takes a ranked tensor, not {format_type(x.type)}.")
    expect_types("its sharding and its result", (sharding, op.result), (SHARDING, x.type))
    definition = scope.defining_ops.get(sharding)
    if not definition or definition.name != "shard.sharding":
        return
    _verify_rank(definition, x)
    for dim, offsets in _offsets_by_dim(definition, scope).items():
        size = x.shape[dim]
        starts_right = offsets[0] in (0, None)
        ends_right = offsets[-1] in (size, None) or size == DYNAMIC
        if not (starts_right and ends_right):
            raise Invalid(f"the offsets {format_list(offsets)} must run from 0 to {size}, the size of dimension {dim}.")


def _verify_update_halo(op: Op, scope: Scope) -> None:
    x = op.operands[0]
    _verify_rank(op, x)
    expect_types("its results", op.results, [x.type])
    _verify_axes_and_halos(op, scope)
    halos = [size or 0 for size in op.attr("static_halo_sizes", ())]
    for dim, low, high in zip(_split_dims(op), halos[::2], halos[1::2], strict=False):
        require(low + high <= x.shape[dim], f"the halos are larger than dimension {dim}. Add room.")


# The verifier of collectives

# The attributes that name a dimension which the group divides among its devices, or joins from theirs.
_DIVIDING = ("slice_axis", "scatter_axis", "split_axis")
_JOINING = ("gather_axis", "concat_axis")


def _verify_collective(op: Op, scope: Scope) -> None:
    x = op.operands[0]
    axes = op.attr("grid_axes", ())
    sizes = _axis_sizes(op, scope, axes)
    kinds = ("tensor", "memref") if op.name == "shard.all_reduce" else ("tensor",)
    require(x.type.kind in kinds and op.result.type.kind in kinds, f"it takes and gives a ranked {' or '.join(kinds)}.")
    require("reduce" in op.name or x.dtype == op.result.dtype, "its operand and its result must have one element type.")
    devices = _device_count(sizes)
    shape = _collective_result_shape(op, x, devices)
    expect_shape(op.result, shape, f"from {format_type(x.type)} on {devices or 'any number of'} devices")
    for key in ("root", "source", "destination"):
        if op.attr(key) is not None:
            _verify_peer(key, op.attr(key), sizes)
    require(op.attr("shift_axis") in (None, *axes), "its shift_axis must be one of the group's axes.")


def _collective_result_shape(op: Op, x: Value, devices: int | None) -> list[int | None]:
    shape = [None if size == DYNAMIC else size for size in x.shape]
    for key in _DIVIDING + _JOINING:
        dim = op.attr(key)
        if dim is None:
            continue
        require(0 <= dim < x.rank, f"{key} is {dim}, and {format_type(x.type)} has {x.rank} dimensions. Count from 0.")
        size = shape[dim]
        if size is None or devices is None:
            shape[dim] = None
        elif key in _JOINING:
            shape[dim] = size * devices
        elif size % devices:
            raise Invalid(f"{devices} devices cannot share dimension {dim}, of size {size}, equally. Pad it first.")
        else:
            shape[dim] = size // devices
    return shape


def _verify_peer(key: str, coordinates: Extents, sizes: Sequence[int | None]) -> None:
    """The attribute `key` names one device of a group whose axes have these sizes."""
    require(len(coordinates) == len(sizes), f"{key} needs {len(sizes)} coordinates: one for each axis of the group.")
    for coordinate, size in zip(coordinates, sizes, strict=True):
        if coordinate is not None and not 0 <= coordinate < (size or DYNAMIC):
            raise Invalid(f"{key} has {coordinate}, which is outside an axis of {size}.")


# mesh.shard_shape. LLVM 21 writes it as LLVM 22 does. LLVM 20's takes a device's number, and no extents as operands.

_SHARD_SHAPE = "dims = $dims:mixed sharding = %sharding device = $device:mixed"
_LLVM_21_SHARD_SHAPE = Syntax("shard.shard_shape", _SHARD_SHAPE)


def _parse_shard_shape(reader: Reader, parts: Parts) -> None:
    if reader.peek == "dims":
        reader.parse_elements(_LLVM_21_SHARD_SHAPE, _LLVM_21_SHARD_SHAPE.elements, parts)
        return
    _set_llvm_20_shape(parts, KINDS["extents"].parse(reader))
    parts.groups["sharding"] = [reader.parse_operand()]
    parts.groups["device"] = [reader.parse_operand()]


def _upgrade_shard_shape(parts: Parts) -> None:
    if "shape" in parts.attrs:
        _set_llvm_20_shape(parts, KINDS["extents"].read(parts.attrs.pop("shape")))


def _set_llvm_20_shape(parts: Parts, shape: Extents) -> None:
    parts.attrs["dims"] = tuple(DYNAMIC if size is None else size for size in shape)
    parts.attrs["device"] = (None,)
    parts.attrs[CUSTOM] = True


def _show_shard_shape(writer: Writer, op: Op) -> str:
    sharding = writer.format_operands(operand_group(op, "sharding"))
    if op.attr(CUSTOM):
        extents = KINDS["extents"].show([None if size == DYNAMIC else size for size in op.attr("dims")])
        return f"{extents} {sharding} {writer.format_operands(operand_group(op, 'device'))}"
    dims = writer.format_mixed(op.attr("dims", ()), operand_group(op, "dims"))
    device = writer.format_mixed(op.attr("device", ()), operand_group(op, "device"))
    return f"dims = {dims} sharding = {sharding} device = {device}"


# Definitions

for _dialect in ("shard", "mesh"):
    KINDS[f"{_dialect}_reduction"] = enum_kind(f"#{_dialect}<partial {{}}>", " ".join(REDUCTIONS))
    KINDS[f"{_dialect}_axes"] = rows_kind(f"#{_dialect}<axisarray{{}}>")
PIECES["shard_shape"] = Piece(_parse_shard_shape, _show_shard_shape)


def _define(name: str, text: str, verify: Verifier | None, **fields: Any) -> None:
    """Register an op in both spellings. In `text`, DIALECT stands for shard or mesh, and GRID for grid or mesh."""
    shard_name = f"shard.{name}"
    shard_text = text.replace("DIALECT", "shard").replace("GRID", "grid")
    SYNTAX[shard_name] = Syntax(shard_name, shard_text, verify=verify, **fields)

    mesh_name = f"mesh.{name.replace('grid', 'mesh')}"
    mesh_text = text.replace("DIALECT", "mesh").replace("GRID", "mesh")
    renamed = {"grid": "mesh", "grid_axes": "mesh_axes"}
    SYNTAX[mesh_name] = Syntax(shard_name, mesh_text, verify=verify, renamed=renamed, **fields)
    AS_MESH[shard_name] = mesh_name


def _define_collective(name: str, attributes: str) -> None:
    # A device's coordinates may be operands, and then their types are shown too.
    types = "T->T" if ":mixed" in attributes else "T(x) -> T(=)"
    text = f"%x on $grid:symbol ?( GRID_axes = $grid_axes:i16s )? {attributes} {{}} : {types}"
    _define(name, text, _verify_collective)
    COLLECTIVES.add(f"shard.{name}")


_AXES = "?( axes = $axes:i16s )?"
_SPLIT = "split_axes = $split_axes:DIALECT_axes"
_HALOS = "?( halo_sizes = $static_halo_sizes:mixed )?"
_REDUCTION = "?( reduction = $reduction:DIALECT_reduction )?"
_ROOT = "root = $root:mixed"

_define("grid", "$sym_name:name ~( shape = $shape:extents ) {}", _verify_grid, results=0)
_define("grid_shape", f"$grid:symbol {_AXES} {{}} : T(=)", _verify_axes_query, results=None)
_define("process_multi_index", f"on $grid:symbol {_AXES} {{}} : T(=)", _verify_axes_query, results=None)
_define("process_linear_index", "on $grid:symbol {} : T(=)", _verify_linear_index)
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
_define(
    "shard_shape", f"{_SHARD_SHAPE} {{}} : T(=)", _verify_shard_shape, results=None, segments="dims sharding device"
)
SYNTAX["mesh.shard_shape"] = replace(
    SYNTAX["mesh.shard_shape"],
    text="<shard_shape> {} : T(=)",
    more=_SHARD_SHAPE,
    hidden=("dims", "device"),
    upgrade=_upgrade_shard_shape,
)
_define("update_halo", f"%x on $grid:symbol {_SPLIT} {_HALOS} {{}} : T(=)", _verify_update_halo)
COLLECTIVES.add("shard.update_halo")

_define_collective("all_gather", "gather_axis = $gather_axis:index")
_define_collective("all_reduce", _REDUCTION)
_define_collective("all_slice", "slice_axis = $slice_axis:index")
_define_collective("all_to_all", "split_axis = $split_axis:index concat_axis = $concat_axis:index")
_define_collective("reduce_scatter", f"{_REDUCTION} scatter_axis = $scatter_axis:index")
_define_collective("broadcast", _ROOT)
_define_collective("gather", f"gather_axis = $gather_axis:index {_ROOT}")
_define_collective("scatter", f"scatter_axis = $scatter_axis:index {_ROOT}")
_define_collective("reduce", f"{_REDUCTION} {_ROOT}")
_define_collective("send", "destination = $destination:mixed")
_define_collective("recv", "?( source = $source:mixed )?")
_define_collective("shift", "shift_axis = $shift_axis:index offset = $offset:i64 ?( rotate $rotate:unit )?")
