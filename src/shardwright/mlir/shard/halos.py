"""Tiles as an annotation describes them, with halos and explicit offsets.

Ops work on *inner* tiles, which have no halos and are cut as the builder cuts them. An *outer* tile is one under a
`GridSharding`. It exists on the boundary of a function, and where an annotation asks for halos.
"""

from __future__ import annotations

from typing import NamedTuple

from shardwright.core.ir import Type, Value
from shardwright.core.ir.types import DYNAMIC
from shardwright.core.sharding import Axes, count
from shardwright.mlir.asm.places import require
from shardwright.mlir.shard.builder import GridBuilder, HaloedTile
from shardwright.mlir.shard.grid_sharding import Cuts, GridSharding, tile_lengths
from shardwright.mlir.shard.movement import recut


class _SplitDim(NamedTuple):
    dim: int
    axes: Axes
    inner: Cuts
    outer: Cuts


def outer_type(b: GridBuilder, type: Type, sharding: GridSharding) -> Type:
    """Return the type of an outer tile of a tensor of `type`."""
    shape = list(b.tile_type(type, sharding.on_mesh(b.mesh, type.rank)).shape)
    for split in _dims_to_recut(b, type, sharding):
        lengths = set(tile_lengths(split.outer))
        shape[split.dim] = lengths.pop() if len(lengths) == 1 else DYNAMIC
    for dim, halo in sharding.halos.items():
        shape[dim] = min(shape[dim] + halo.low + halo.high, DYNAMIC)
    return type.with_shape(shape)


def to_outer_tile(b: GridBuilder, x: Value, type: Type, sharding: GridSharding) -> Value:
    """From an inner tile of a tensor of `type` to the outer one, with fresh halos."""
    if sharding.halos:
        ready = _haloed_origin(b, x, sharding) or _recompute_on_halos(b, x, type, sharding)
        if ready:
            return ready
    for split in _dims_to_recut(b, type, sharding):
        x = recut(b, x, split.dim, split.axes, split.inner, split.outer)
    for dim, halo in sharding.halos.items():
        axes = sharding.axes_of(b.mesh, dim)
        if b.has_static_cuts(type.shape[dim], axes) and count(axes) > 1:
            shortest = type.shape[dim] // count(axes)
            message = f"a halo of {max(halo)} is wider than a tile of {shortest}. Make it narrower."
            require(max(halo) <= shortest, message)
        x = b.pad_dim(x, dim, halo.low, halo.high)
    return b.update_halo(x, sharding) if sharding.halos else x


def to_inner_tile(b: GridBuilder, outer: Value, type: Type, sharding: GridSharding, has_fresh_halos: bool) -> Value:
    """The inverse of `to_outer_tile`. What the halos hold is used again only if they are fresh."""
    moved = [split for split in _dims_to_recut(b, type, sharding) if split.inner != split.outer]
    x = outer
    for dim, halo in sharding.halos.items():
        size = b.index_op("subi", b.extents(x)[dim], halo.low + halo.high)
        x = b.slice_dim(x, dim, halo.low, size)
        b.droppable.add(x)
    for split in moved:
        x = recut(b, x, split.dim, split.axes, split.outer, split.inner)
    if has_fresh_halos and sharding.halos and not moved:
        b.haloed[x] = HaloedTile(outer, sharding)
    return x


def _dims_to_recut(b: GridBuilder, type: Type, sharding: GridSharding) -> list[_SplitDim]:
    """Return the dimensions that `sharding` may cut otherwise than the builder does."""
    if not (sharding.sharded_dims_offsets or b.custom_cuts):
        return []
    dims = sharding.on_mesh(b.mesh, type.rank).dims
    outer_cuts = sharding.cuts(b.mesh, type.shape)
    return [
        _SplitDim(dim, dims[dim], b.cuts(type.shape[dim], dims[dim]), cuts)
        for dim, cuts in outer_cuts.items()
        if dims[dim]
    ]


def _haloed_origin(b: GridBuilder, x: Value, sharding: GridSharding) -> Value | None:
    """Return the outer tile that `x` was cut from, if that has the halos of `sharding`."""
    origin = b.haloed.get(x)
    return origin.value if origin and origin.sharding == sharding else None


def _recompute_on_halos(b: GridBuilder, x: Value, type: Type, sharding: GridSharding) -> Value | None:
    """If an elementwise op gives `x` from tiles that have these halos, run it again on those. That sends nothing."""
    if x not in b.elementwise:
        return None
    op, operand_indices = b.elementwise[x]
    operands = []
    for operand, indices in zip(op.operands, operand_indices, strict=True):
        needs_halos = any(dim < len(indices) and indices[dim] for dim in sharding.halos)
        widened = _haloed_origin(b, operand, sharding) if needs_halos else operand
        if widened is None:
            return None
        operands.append(widened)
    if tuple(operands) == op.operands:
        return None
    b.droppable.add(x)
    (result,) = b.emit(op.name, operands, [outer_type(b, type, sharding)], op.attrs)
    return result
