"""Sort and top-k, also along a split dimension."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Op, Region, Struct, Table, Type, Value
from shardwright.core.ir.types import bits, identity, is_float, is_integer
from shardwright.core.rules import Loop, Rule, parallel, rule
from shardwright.core.sharding import Axes, count
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.device import INDEX, DeviceBuilder, Local
from shardwright.stablehlo.rules.regions import apply_elementwise, is_elementwise

# What a device does in one round of the sorting network.
_RESTS, _KEEPS_SMALLER, _KEEPS_LARGER = range(3)


@rule("stablehlo.sort")
def sort(op: Op) -> Rule:
    """Other dimensions, for nothing; the sorted one by a network of tile swaps, about (log2 k)^2 / 2 deep."""
    x = op.operands[0]
    n = len(op.operands)
    dim = op.attr("dimension", -1) % x.rank
    loops = parallel(x.shape)
    loops[dim] = Loop(x.shape[dim], moves=True, whole=not is_elementwise(op.regions[0]))
    passes = math.log2(max(x.shape[dim], 2))
    emit = partial(_emit_sort, dim, loops[dim])
    return Rule([loops] * n, [loops] * n, emit, flops=5 * x.type.size * passes, reads=[passes] * n)


def _emit_sort(dim: int, loop: Loop, local: Local) -> Sequence[Value]:
    axes = local.axes(loop)
    if not axes:
        return local.emit()
    b = local.b
    op = local.op
    (less,) = op.regions
    tiles: Sequence[Value] = local.tiles
    is_padded = loop.size % count(axes) != 0
    if is_padded or (op.attr("is_stable") and not _ties_are_identical(op)):
        shape = tiles[0].shape
        positions = b.broadcast(b.positions(axes, shape[dim]), shape, (dim,))
        tiles = [*tiles, positions]
        less = _break_ties_by_position(b, less, positions.dtype, loop.size)

    def sort_tiles(tiles: Sequence[Value]) -> Sequence[Value]:
        return b.emit(op.name, tiles, [tile.type for tile in tiles], op.attrs_with(is_stable=None), (less,))

    tiles = sort_tiles(tiles)
    for round in merge_exchange(count(axes)):
        tiles = sort_tiles(_swap_with_partner(b, tiles, dim, axes, round, less))
    return tiles[: len(op.operands)]


def _ties_are_identical(op: Op) -> bool:
    """Whether it compares plain integers, so that no one can tell a stable sort from any other."""
    (less,) = op.regions
    if len(op.operands) != 1 or not is_integer(op.operands[0].dtype):
        return False
    return len(less.ops) == 1 and set(less.ops[0].operands) == set(less.args)


def _swap_with_partner(
    b: DeviceBuilder, tiles: Sequence[Value], dim: int, axes: Axes, round: Swaps, less: Region
) -> list[Value]:
    """Of two sorted tiles, the first device of a pair gets the smaller half and the second the larger, unsorted."""

    def is_less(xs: Sequence[Value], ys: Sequence[Value]) -> Value:
        return apply_elementwise(b, less, [value for pair in zip(xs, ys, strict=True) for value in pair])[0]

    # Against its partner's tile in reverse, each element finds which side of the median it is on.
    others = [b.reverse(b.permute(tile, axes, Table(Swaps.both_ways, (round,))), dim) for tile in tiles]
    other_is_smaller = is_less(others, tiles)
    other_is_larger = is_less(tiles, others)

    role = b.full(b.lookup(axes, Table(Swaps.roles, (round,))), INDEX)
    keeps_smaller = b.compare(role, "EQ", _KEEPS_SMALLER)
    keeps_larger = b.compare(role, "EQ", _KEEPS_LARGER)
    swaps = b.select(keeps_smaller, other_is_smaller, b.select(keeps_larger, other_is_larger, False))
    return [b.select(swaps, other, tile) for other, tile in zip(others, tiles, strict=True)]


def _break_ties_by_position(b: StableHloBuilder, less: Region, dtype: str, size: int) -> Region:
    """A strict order on elements and their positions, with padding last."""

    def compare(b: StableHloBuilder, *args: Value) -> list[Value]:
        *values, i, j = args
        swapped = [values[k ^ 1] for k in range(len(values))]  # the two sides of each operand are neighbours
        (before,) = b.inline(less, values)
        (after,) = b.inline(less, swapped)
        has_padding = b.compare(b.binary("maximum", i, j), "GE", size)
        is_tied = b.binary("or", b.compare(before, "EQ", after), has_padding)
        return [b.select(is_tied, b.compare(i, "LT", j), before)]

    return b.region([*(arg.type for arg in less.args), Type((), dtype), Type((), dtype)], compare)


class Swaps(NamedTuple):
    """A round among `devices`: each i with `i & bit == masked` is paired with `i + distance`, and gets the smaller."""

    devices: int
    bit: int
    masked: int
    distance: int

    def firsts(self) -> np.ndarray:
        return np.flatnonzero(np.arange(self.devices - self.distance) & self.bit == self.masked)

    def both_ways(self) -> np.ndarray:
        """The pairs of a permute, in the order of the senders."""
        roles = self.roles()
        senders = np.flatnonzero(roles != _RESTS)
        receivers = senders + np.where(roles[senders] == _KEEPS_SMALLER, self.distance, -self.distance)
        return np.stack([senders, receivers], axis=1)

    def roles(self) -> np.ndarray:
        firsts = self.firsts()
        roles = np.full(self.devices, _RESTS)
        roles[firsts] = _KEEPS_SMALLER
        roles[firsts + self.distance] = _KEEPS_LARGER
        return roles


def merge_exchange(n: int) -> Iterator[Swaps]:
    """The rounds of Batcher's sorting network for any `n`.

    >>> [(round.firsts().tolist(), round.distance) for round in merge_exchange(4)]
    [([0, 1], 2), ([0, 2], 1), ([1], 1)]
    """
    top_bit = 1 << ((n - 1).bit_length() - 1)
    bit = top_bit
    while bit:
        yield Swaps(n, bit, 0, bit)
        reach = top_bit
        while reach > bit:
            yield Swaps(n, bit, bit, reach - bit)
            reach //= 2
        bit //= 2


@rule("chlo.top_k")
def top_k(op: Op) -> Rule:
    """Leading dimensions, for nothing; the last by gathering each device's best k."""
    shape = op.operands[0].shape
    batch = parallel(shape[:-1])
    ranked = Loop(shape[-1], moves=True)
    return Rule([[*batch, ranked]], [[*batch, None]] * 2, partial(_emit_top_k, ranked), reads=(4,))


def _emit_top_k(ranked: Loop, local: Local) -> Sequence[Value]:
    axes = local.axes(ranked)
    if not axes:
        return local.emit()
    b = local.b
    (x,) = local.tiles
    k = local.op.attr("k")
    last = x.rank - 1
    size = local.size(ranked)

    def best(values: Value, n: int) -> Sequence[Value]:
        return local.emit([values], [values.type.with_dim(last, n), local.types[1].with_dim(last, n)], k=n)

    # Padding gets the least value there is, and loses ties by coming last. For floats that is a negative NaN, which
    # not all of the narrow ones have.
    values = b.convert(x, "f32") if is_float(x.dtype) and bits(x.dtype) < 16 else x
    values = b.mask_padding(values, last, axes, ranked.size, _least_value(b, values.dtype))
    values, indices = best(values, min(k, size))
    indices = b.convert(b.add(indices, b.offset(axes, size)), indices.dtype)
    if bits(x.dtype) == 32:
        values, indices = _all_gather_together(b, values, indices, axes)
    else:
        values = b.all_gather(values, axes, last)
        indices = b.all_gather(indices, axes, last)
    values, chosen = best(values, k)
    return b.convert(values, x.dtype), _take_along_last(b, indices, chosen)


def _least_value(b: StableHloBuilder, dtype: str) -> Value:
    if is_float(dtype):
        return b.bitcast(b.full(-1, Type((), f"i{bits(dtype)}")), dtype)
    return b.full(identity("max", dtype) or 0, Type((), dtype))


def _all_gather_together(b: DeviceBuilder, values: Value, indices: Value, axes: Axes) -> tuple[Value, Value]:
    """Two tensors of equally wide elements, gathered along their last dimension by one collective."""
    patterns = b.op("bitcast_convert", (values,), indices.type)
    stacked = b.concatenate([b.reshape(x, (1, *x.shape)) for x in (patterns, indices)], 0)
    stacked = b.all_gather(stacked, axes, stacked.rank - 1)
    shape = stacked.shape[1:]
    patterns = b.reshape(b.slice(stacked, 0, 0, 1), shape)
    indices = b.reshape(b.slice(stacked, 0, 1, 2), shape)
    return b.op("bitcast_convert", (patterns,), Type(shape, values.dtype)), indices


def _take_along_last(b: StableHloBuilder, x: Value, indices: Value) -> Value:
    """As NumPy's `take_along_axis(x, indices, -1)`."""
    last = x.rank - 1
    numbers = Struct("stablehlo.gather", ()).changed(
        collapsed_slice_dims=(last,),
        operand_batching_dims=tuple(range(last)),
        start_indices_batching_dims=tuple(range(last)),
        start_index_map=(last,),
        index_vector_dim=x.rank,
    )
    type = x.type.with_shape(indices.shape)
    return b.op("gather", (x, indices), type, dimension_numbers=numbers, slice_sizes=(1,) * x.rank)
