"""The tensor dialect: making, slicing, padding, joining and reshaping."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

from shardwright.core.ir import Op, Type, Value
from shardwright.core.ir.program import everything
from shardwright.core.ir.types import DYNAMIC
from shardwright.core.rules import Index, Loop, Option, Rule, Window, parallel, rule, unsplit
from shardwright.core.sharding import count
from shardwright.core.sharding.view import Line
from shardwright.mlir.asm.literals import INDEX
from shardwright.mlir.dialects.tensor import kept_dims
from shardwright.mlir.shard.layout import balanced
from shardwright.mlir.shard.moving import recut
from shardwright.mlir.shard.rules.common import Local, and_whole, emit, fields

DIM = "sw.dim"  # which dimension a tensor.dim asks for, if that is a constant
_LISTS = ("static_offsets", "static_sizes", "static_strides")


@rule("tensor.empty", "tensor.splat")
def make(op: Op) -> Rule:
    """Every dimension, for nothing."""
    loops = parallel(op.result.shape)

    def own_part(local: Local) -> Sequence[Value]:
        b, given = local.b, fields(local)
        asked = iter(given["sizes"])
        sizes = [b.share(next(asked) if loop.size == DYNAMIC else loop.size, local.axes(loop)) for loop in loops]
        (made,) = emit(local, given | {"sizes": sizes})
        return [b.knowing(made, given["x"][0].known) if "x" in given else made]

    return Rule(and_whole(op), [loops], own_part, writes=float(op.name != "tensor.empty"))


@rule("tensor.dim")
def extent(op: Op) -> Rule:
    """Every dimension. The extent of a split one, if it is dynamic, costs an all-reduce of one number."""
    if (dim := op.attr(DIM)) is None:
        return unsplit(op)
    loops = [Loop(size, moves=d == dim) for d, size in enumerate(op.operands[0].shape)]

    def summed(local: Local) -> Sequence[Value]:
        b, (own,), axes = local.b, local.emit(), local.axes(loops[dim])
        if not axes:
            return [own]
        total = b.collective(
            "all_reduce", b.emit_value("tensor.from_elements", Type((), "index"), elements=[own]), axes
        )
        return [b.emit_value("tensor.extract", INDEX, tensor=total)]

    return Rule(and_whole(op, loops), [[]], summed)


def _placed(loop: Loop, start: int, size: int) -> Window:
    """A dimension of `size` that lies from `start` on in the one that `loop` runs along."""
    return Window(((loop, 1),), Line.of(range(size)), start, loop.size - start - size)


def _margins(local: Local, window: Window) -> list[list[int]]:
    """For each tile, how many of its elements come before what `_placed` puts there, and how many after."""
    (loop, _), start = window.terms[0], window.low
    cuts, end = list(pairwise(local.b.cuts(loop.size, local.axes(loop)))), start + window.view.size
    return [[min(max(start - a, 0), z - a) for a, z in cuts], [min(max(z - end, 0), z - a) for a, z in cuts]]


@rule("tensor.extract_slice")
def extract_slice(op: Op) -> Rule:
    """What it takes whole, for nothing; what it takes a static part of, for halos or else a gather."""
    shape, kept = op.operands[0].shape, kept_dims(op.attr("static_sizes"), op.result.shape)
    source: list[Index] = [None] * len(shape)
    result: list[Index] = [None] * len(kept)
    for i, d in enumerate(kept):
        offset, size, stride = (op.attr(name)[d] for name in _LISTS)
        if None not in (offset, size, stride) and stride > 0 and shape[d] != DYNAMIC:
            result[i] = loop = Loop(size, moves=size != shape[d])
            line = Line.of(range(offset, offset + size * stride, stride))
            source[d] = Window(((loop, 1),), line) if loop.moves else loop

    def rest(local: Local) -> Sequence[Value]:
        given, extents = fields(local), local.b.extents(local.tiles[0])
        for d in (d for d, index in enumerate(source) if local.axes(index)):
            given["static_offsets"][d], given["static_sizes"][d], given["static_strides"][d] = 0, extents[d], 1
        done = given["static_sizes"] == extents and local.tiles[0].type == local.types[0] and not any(given[_LISTS[0]])
        return local.tiles[:1] if done else emit(local, given)

    return Rule(and_whole(op, source), [result], rest, writes=0.5)


@rule("tensor.insert_slice")
def insert_slice(op: Op) -> Rule:
    """What it replaces whole, for nothing; what it replaces a static stretch of, for halos or else a gather."""
    shape, kept = op.result.shape, kept_dims(op.attr("static_sizes"), op.operands[0].shape)
    source: list[Index] = [None] * len(kept)
    result: list[Index] = [None] * len(shape)
    for i, d in enumerate(kept):
        offset, size, stride = (op.attr(name)[d] for name in _LISTS)
        if None not in (offset, size) and stride == 1 and shape[d] != DYNAMIC:
            result[d] = loop = Loop(shape[d], moves=size != shape[d])
            source[i] = _placed(loop, offset, size) if loop.moves else loop

    def own_part(local: Local) -> Sequence[Value]:
        b, given = local.b, fields(local)
        for index, d, size in zip(source, kept, b.extents(local.tiles[0]), strict=True):
            if axes := local.axes(index):
                offset = b.by_device(axes, _margins(local, index)[0]) if isinstance(index, Window) else 0
                given["static_offsets"][d], given["static_sizes"][d] = offset, size
        return emit(local, given)

    return Rule(and_whole(op, source, result), [result], own_part)


@rule("tensor.pad")
def pad(op: Op) -> Rule:
    """What it leaves alone, for nothing; what it pads by static amounts, for halos or else a gather."""
    (region,), shape = op.regions, op.operands[0].shape
    used = {*region.returns, *(v for inner in region.ops for o in everything(inner) for v in o.operands)}
    source: list[Index] = [None] * len(shape)
    result: list[Index] = [None] * len(shape)
    for d, (low, high) in enumerate(zip(op.attr("static_low"), op.attr("static_high"), strict=True)):
        if region.args[d] in used or None in (low, high):
            continue
        if low == high == 0:
            source[d] = result[d] = Loop(shape[d])
        elif min(low, high) >= 0 and DYNAMIC not in (shape[d], op.result.shape[d]):
            result[d] = loop = Loop(op.result.shape[d], moves=True)
            source[d] = _placed(loop, low, shape[d])

    def own_part(local: Local) -> Sequence[Value]:
        given = fields(local)
        for d, index in enumerate(source):
            if isinstance(index, Window) and (axes := local.axes(index)):
                low, high = (local.b.by_device(axes, table) for table in _margins(local, index))
                given["static_low"][d], given["static_high"][d] = low, high
        return emit(local, given)

    return Rule(and_whole(op, source), [result], own_part)


@rule("tensor.concat")
def concat(op: Op) -> Rule:
    """Other dimensions, for nothing; the joined one for halos or else a gather."""
    dim, sizes = op.attr("dim"), [x.shape[op.attr("dim")] for x in op.operands]
    known = DYNAMIC not in (*sizes, op.result.shape[dim])
    loops = [Loop(size, moves=d == dim, whole=d == dim and not known) for d, size in enumerate(op.result.shape)]
    operands: list[list[Index]] = [list(loops) for _ in sizes]
    for indices, start, size in zip(operands, [0, *accumulate(sizes)], sizes, strict=False):
        indices[dim] = _placed(loops[dim], start, size) if known else None
    return Rule(operands, [loops])


@rule("tensor.collapse_shape", "tensor.expand_shape")
def regroup(op: Op) -> Rule:
    """The major dimension of each group, for nothing, where it divides evenly."""
    expands, groups = op.name == "tensor.expand_shape", op.attr("reassociation")
    few, many = (op.operands[0], op.result)[:: 1 if expands else -1]
    loops = parallel(many.shape)
    mixing = {d: g for g, dims in enumerate(groups) if sum(many.shape[d] != 1 for d in dims) > 1 for d in dims}
    for d, g in mixing.items():
        loops[d] = Loop(many.shape[d], even=True, whole=DYNAMIC in (few.shape[g], *(many.shape[e] for e in groups[g])))
    grouped: list[Index] = [tuple(loops[d] for d in dims) for dims in groups]
    sides = [(few, grouped, set(mixing.values())), (many, list[Index](loops), set(mixing))][:: 1 if expands else -1]

    def evenly(local: Local, x: Value, side: int) -> Value:
        """Tiles of the two shapes match only if they are equal."""
        b, (value, indices, dims) = local.b, sides[side]
        for d in dims:
            if axes := local.axes(indices[d]):
                cuts = b.cuts(value.shape[d], axes), balanced(value.shape[d], count(axes))
                x = recut(b, x, d, axes, cuts[side], cuts[1 - side])
        return x

    def reshaped(local: Local) -> Sequence[Value]:
        b, (_, indices, dims) = local.b, sides[1]
        local.tiles[0], given = evenly(local, local.tiles[0], 0), dict[str, object]()
        for d in dims:
            if axes := local.axes(indices[d]):
                local.types[0] = local.types[0].with_dim(d, op.result.shape[d] // count(axes))
        if expands:
            asked, own = fields(local)["static_output_shape"], b.extents(local.tiles[0])
            sizes = [
                own[g] if d not in mixing and loops[d].size != 1 else asked[d]
                for g, ds in enumerate(groups)
                for d in ds
            ]
            shape = zip(local.types[0].shape, sizes or asked, strict=True)
            given["static_output_shape"] = [size if n == DYNAMIC else n for n, size in shape]
        return [evenly(local, emit(local, fields(local) | given)[0], 1)]

    def whole_axes(option: Option) -> Option | None:
        return option if all(axis.size == axis.full for axis in option.placement.axes) else None

    return Rule(and_whole(op, sides[0][1]), [sides[1][1]], reshaped, writes=0.1, review=whole_axes)
