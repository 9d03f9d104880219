"""The tensor dialect: making, slicing, padding, joining and reshaping."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.types import DYNAMIC
from shardwright.core.rules import Index, Loop, Option, Rule, Window, parallel, rule, unsplit
from shardwright.core.sharding import Axes, count
from shardwright.core.sharding.view import Line
from shardwright.mlir.asm.builder import Extent
from shardwright.mlir.asm.literals import INDEX
from shardwright.mlir.dialects.tensor import kept_dims
from shardwright.mlir.shard.grid_sharding import balanced_cuts
from shardwright.mlir.shard.movement import recut
from shardwright.mlir.shard.notes import CONSTANT_DIM
from shardwright.mlir.shard.rules.common import Local, emit_changed, local_list, others_whole


@rule("tensor.empty", "tensor.splat")
def make(op: Op) -> Rule:
    """Every dimension, for nothing."""
    loops = parallel(op.result.shape)
    is_splat = op.name == "tensor.splat"

    def make_tile(local: Local) -> Sequence[Value]:
        sizes = _tile_extents(local, loops, local.tiles[1:] if is_splat else local.tiles)
        (tile,) = emit_changed(local, sizes=sizes)
        return [local.b.mark_known(tile, local.tiles[0].known) if is_splat else tile]

    return Rule(others_whole(op), [loops], make_tile, writes=1.0 if is_splat else 0.0)


def _tile_extents(local: Local, loops: Sequence[Loop], dynamic_sizes: Sequence[Value]) -> list[Extent]:
    """Return this device's share of each loop. `dynamic_sizes` starts with the sizes of those that are dynamic."""
    remaining = iter(dynamic_sizes)
    wholes = [next(remaining) if loop.size == DYNAMIC else loop.size for loop in loops]
    return [local.b.tile_extent(whole, local.axes(loop)) for whole, loop in zip(wholes, loops, strict=True)]


@rule("tensor.generate")
def generate(op: Op) -> Rule:
    """Every dimension, for nothing. The indices stay global, so a dynamic dimension whose index is used stays whole."""
    counted = _dims_read_by_region(op)
    loops = [Loop(size, whole=size == DYNAMIC and dim in counted) for dim, size in enumerate(op.result.shape)]

    def generate_tile(local: Local) -> Sequence[Value]:
        b = local.b
        (region,) = op.regions
        args = list(region.args)
        additions = []
        for dim in sorted(counted):
            if axes := local.axes(loops[dim]):
                start = b.constant(b.by_device(axes, b.cuts(loops[dim].size, axes)[:-1]))
                args[dim] = Value(INDEX)
                additions.append(Op("arith.addi", (args[dim], start), (region.args[dim],)))
        local.op = op.with_regions([Region(tuple(args), (*additions, *region.ops), region.returns)])
        return emit_changed(local, sizes=_tile_extents(local, loops, local.tiles))

    return Rule(others_whole(op), [loops], generate_tile)


@rule("tensor.dim")
def extent(op: Op) -> Rule:
    """Every dimension. The extent of a split one, if it is dynamic, costs an all-reduce of one number."""
    asked = op.attr(CONSTANT_DIM)
    if asked is None:
        return unsplit(op)
    loops = [Loop(size, moves=dim == asked) for dim, size in enumerate(op.operands[0].shape)]

    def sum_extents(local: Local) -> Sequence[Value]:
        b = local.b
        (own,) = local.emit()
        axes = local.axes(loops[asked])
        if not axes:
            return [own]
        as_tensor = b.emit_value("tensor.from_elements", Type((), "index"), elements=[own])
        total = b.collective("all_reduce", as_tensor, axes)
        return [b.emit_value("tensor.extract", INDEX, tensor=total)]

    return Rule(others_whole(op, loops), [[]], sum_extents)


def _placed_at(loop: Loop, start: int, size: int) -> Window:
    """Return the index of a dimension of `size` that lies from `start` on in the one that `loop` runs along."""
    return Window(((loop, 1),), Line.of(range(size)), start, loop.size - start - size)


def _margins(local: Local, window: Window) -> tuple[list[int], list[int]]:
    """For each tile, how many of its elements come before what `_placed_at` puts there, and how many after."""
    ((loop, _),) = window.terms
    placed_end = window.low + window.view.size
    before = []
    after = []
    for start, end in pairwise(local.b.cuts(loop.size, local.axes(loop))):
        before.append(min(max(window.low - start, 0), end - start))
        after.append(min(max(end - placed_end, 0), end - start))
    return before, after


def _static_slice(op: Op, dim: int) -> tuple[int, int, int] | None:
    """Return the offset, size and stride of a slice along one dimension, if none of them is an operand."""
    offset = op.attr("static_offsets")[dim]
    size = op.attr("static_sizes")[dim]
    stride = op.attr("static_strides")[dim]
    return None if None in (offset, size, stride) else (offset, size, stride)


@rule("tensor.extract_slice")
def extract_slice(op: Op) -> Rule:
    """What it takes whole, for nothing; what it takes a static part of, for halos or else a gather."""
    shape = op.operands[0].shape
    kept = kept_dims(op.attr("static_sizes"), op.result.shape)
    source: list[Index] = [None] * len(shape)
    result: list[Index] = [None] * len(kept)
    for result_dim, dim in enumerate(kept):
        static = _static_slice(op, dim)
        if static is None or shape[dim] == DYNAMIC:
            continue
        offset, size, stride = static
        if stride > 0:
            loop = Loop(size, moves=size != shape[dim])
            taken = Line.of(range(offset, offset + size * stride, stride))
            source[dim] = Window(((loop, 1),), taken) if loop.moves else loop
            result[result_dim] = loop

    def slice_unsplit_dims(local: Local) -> Sequence[Value]:
        """Along a split dimension, the tile that arrives has just the wanted elements."""
        tile = local.tiles[0]
        extents = local.b.extents(tile)
        offsets = local_list(local, "static_offsets")
        sizes = local_list(local, "static_sizes")
        strides = local_list(local, "static_strides")
        for dim, index in enumerate(source):
            if local.axes(index):
                offsets[dim] = 0
                sizes[dim] = extents[dim]
                strides[dim] = 1
        if sizes == extents and tile.type == local.types[0] and not any(offsets):
            return [tile]
        return emit_changed(local, static_offsets=offsets, static_sizes=sizes, static_strides=strides)

    return Rule(others_whole(op, source), [result], slice_unsplit_dims, writes=0.5)


@rule("tensor.insert_slice")
def insert_slice(op: Op) -> Rule:
    """What it replaces whole, for nothing; what it replaces a static stretch of, for halos or else a gather."""
    shape = op.result.shape
    kept = kept_dims(op.attr("static_sizes"), op.operands[0].shape)
    source: list[Index] = [None] * len(kept)
    result: list[Index] = [None] * len(shape)
    for source_dim, dim in enumerate(kept):
        static = _static_slice(op, dim)
        if static is None or shape[dim] == DYNAMIC:
            continue
        offset, size, stride = static
        if stride == 1:
            loop = Loop(shape[dim], moves=size != shape[dim])
            source[source_dim] = _placed_at(loop, offset, size) if loop.moves else loop
            result[dim] = loop

    def insert_own_part(local: Local) -> Sequence[Value]:
        offsets = local_list(local, "static_offsets")
        sizes = local_list(local, "static_sizes")
        for index, dim, size in zip(source, kept, local.b.extents(local.tiles[0]), strict=True):
            axes = local.axes(index)
            if not axes:
                continue
            sizes[dim] = size
            offsets[dim] = 0
            if isinstance(index, Window):
                before, _ = _margins(local, index)
                offsets[dim] = local.b.by_device(axes, before)
        return emit_changed(local, static_offsets=offsets, static_sizes=sizes)

    return Rule(others_whole(op, source, result), [result], insert_own_part)


@rule("tensor.pad")
def pad(op: Op) -> Rule:
    """What it leaves alone, for nothing; what it pads by static amounts, for halos or else a gather."""
    shape = op.operands[0].shape
    position_dependent = _dims_read_by_region(op)
    source: list[Index] = [None] * len(shape)
    result: list[Index] = [None] * len(shape)
    for dim, (low, high) in enumerate(zip(op.attr("static_low"), op.attr("static_high"), strict=True)):
        if dim in position_dependent or None in (low, high):
            continue
        if low == high == 0:
            source[dim] = result[dim] = Loop(shape[dim])
        elif min(low, high) >= 0 and DYNAMIC not in (shape[dim], op.result.shape[dim]):
            loop = Loop(op.result.shape[dim], moves=True)
            source[dim] = _placed_at(loop, low, shape[dim])
            result[dim] = loop

    def pad_own_part(local: Local) -> Sequence[Value]:
        lows = local_list(local, "static_low")
        highs = local_list(local, "static_high")
        for dim, index in enumerate(source):
            axes = local.axes(index)
            if axes and isinstance(index, Window):
                before, after = _margins(local, index)
                lows[dim] = local.b.by_device(axes, before)
                highs[dim] = local.b.by_device(axes, after)
        return emit_changed(local, static_low=lows, static_high=highs)

    return Rule(others_whole(op, source), [result], pad_own_part)


def _dims_read_by_region(op: Op) -> set[int]:
    """Return the dimensions whose index the region of a `tensor.pad` or a `tensor.generate` uses."""
    (region,) = op.regions
    used = set(Region((), region.ops, region.returns).captures())
    return {dim for dim, index in enumerate(region.args[: op.result.rank]) if index in used}


@rule("tensor.concat")
def concat(op: Op) -> Rule:
    """Other dimensions, for nothing; the joined one for halos or else a gather."""
    joined = op.attr("dim")
    is_static = all(value.shape[joined] != DYNAMIC for value in op.operands + op.results)
    loops = parallel(op.result.shape)
    loops[joined] = Loop(op.result.shape[joined], moves=True, whole=not is_static)
    operands = []
    start = 0
    for operand in op.operands:
        indices: list[Index] = list(loops)
        indices[joined] = _placed_at(loops[joined], start, operand.shape[joined]) if is_static else None
        operands.append(indices)
        start += operand.shape[joined]
    return Rule(operands, [loops])


class _ReshapeSide(NamedTuple):
    """The operand or the result of a reshape."""

    shape: tuple[int, ...]
    indices: Sequence[Index]
    regrouped: set[int]  # the dimensions in groups that have several longer than 1

    def split_regrouped(self, local: Local) -> list[tuple[int, Axes]]:
        return [(dim, axes) for dim in self.regrouped if (axes := local.axes(self.indices[dim]))]


@rule("tensor.collapse_shape", "tensor.expand_shape")
def regroup(op: Op) -> Rule:
    """The major dimension of each group, for nothing, where it divides evenly."""
    expands = op.name == "tensor.expand_shape"
    groups = op.attr("reassociation")
    if expands:
        source, result = _reshape_sides(op.operands[0].shape, op.result.shape, groups)
    else:
        result, source = _reshape_sides(op.result.shape, op.operands[0].shape, groups)

    def reshape_tile(local: Local) -> Sequence[Value]:
        """Tiles of the two shapes match only if they are equal, so other cuts are left for the while."""
        b = local.b
        for dim, axes in source.split_regrouped(local):
            size = source.shape[dim]
            local.tiles[0] = recut(b, local.tiles[0], dim, axes, b.cuts(size, axes), balanced_cuts(size, count(axes)))
        for dim, axes in result.split_regrouped(local):
            local.types[0] = local.types[0].with_dim(dim, result.shape[dim] // count(axes))
        if expands:
            (tile,) = emit_changed(local, static_output_shape=_expanded_extents(local, result, groups))
        else:
            (tile,) = emit_changed(local)
        for dim, axes in result.split_regrouped(local):
            size = result.shape[dim]
            tile = recut(b, tile, dim, axes, balanced_cuts(size, count(axes)), b.cuts(size, axes))
        return [tile]

    return Rule(others_whole(op, source.indices), [result.indices], reshape_tile, writes=0.1, review=_refuse_sub_axes)


def _reshape_sides(
    collapsed: tuple[int, ...], expanded: tuple[int, ...], groups: Sequence[Sequence[int]]
) -> tuple[_ReshapeSide, _ReshapeSide]:
    """Return the collapsed side and the expanded one. Each dimension of the latter is a loop."""
    loops = parallel(expanded)
    merged = {number for number, group in enumerate(groups) if sum(expanded[dim] != 1 for dim in group) > 1}
    for number in merged:
        is_dynamic = collapsed[number] == DYNAMIC or any(expanded[dim] == DYNAMIC for dim in groups[number])
        for dim in groups[number]:
            loops[dim] = Loop(expanded[dim], even=True, whole=is_dynamic)
    grouped = [tuple(loops[dim] for dim in group) for group in groups]
    parts = {dim for number in merged for dim in groups[number]}
    return _ReshapeSide(collapsed, grouped, merged), _ReshapeSide(expanded, loops, parts)


def _expanded_extents(local: Local, result: _ReshapeSide, groups: Sequence[Sequence[int]]) -> list[Extent]:
    """Return the `output_shape` of a `tensor.expand_shape` on tiles."""
    extents = local_list(local, "static_output_shape")
    operand_extents = local.b.extents(local.tiles[0])
    for number, group in enumerate(groups):
        for dim in group:
            if dim not in result.regrouped and result.shape[dim] != 1:
                extents[dim] = operand_extents[number]
    return [extent if size == DYNAMIC else size for size, extent in zip(local.types[0].shape, extents, strict=True)]


def _refuse_sub_axes(option: Option) -> Option | None:
    """The dialect has no way to name a part of an axis."""
    return option if all(axis.size == axis.full for axis in option.placement.axes) else None
