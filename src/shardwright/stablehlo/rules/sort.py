"""Sort and top-k, also along a split dimension."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Op, Region, Scalar, Struct, Table, Type, Value
from shardwright.core.ir.types import bits, identity, index_dtype, is_float, is_integer
from shardwright.core.rules import Loop, Rule, parallel, rule
from shardwright.core.sharding import Axes, count
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.device import INDEX, DeviceBuilder, Local
from shardwright.stablehlo.rules.regions import apply_elementwise, is_elementwise

# On a sort: the number of an operand that holds each element's position along the sorted dimension, as in an argsort.
POSITIONS = "sw.positions"

# What a device does in one round of the sorting network.
_RESTS, _KEEPS_SMALLER, _KEEPS_LARGER = range(3)


@rule("stablehlo.sort")
def sort(op: Op) -> list[Rule]:
    """Other dimensions, for nothing; the sorted one by columnsort, in two all-to-alls, or by a network of tile swaps,
    about (log2 k)^2 / 2 deep. Neither is offered where gathering the operands would move less."""
    return _Sort(op).rules()


class _Sort:
    """A *tag* is a number that goes with each element, and puts ties in order and padding last.

    Plain integers need none. Columnsort needs them for all else, stable or not, since neighbours sort some of the same
    elements and must agree on their order.
    """

    def __init__(self, op: Op) -> None:
        self.op = op
        self.dim = op.attr("dimension", -1) % op.operands[0].rank
        self.loops = parallel(op.operands[0].shape)
        self.size = op.operands[0].shape[self.dim]
        self.sorted = self.loops[self.dim] = Loop(self.size, moves=True, whole=not is_elementwise(op.regions[0]))
        self.positions: int | None = op.attr(POSITIONS)
        self.last = _last_integer(op)
        self.element_bits = sum(max(bits(x.dtype), 8) for x in op.operands)
        # What a tag adds to those.
        self.tag_bits = bits(index_dtype(self.size)) if self.positions is None else 0

    def rules(self) -> list[Rule]:
        n = len(self.op.operands)
        passes = math.log2(max(self.size, 2))
        flops = 5 * self.op.operands[0].type.size * passes
        common = Rule([self.loops] * n, [self.loops] * n, flops=flops, reads=[passes] * n)
        columnsort = replace(
            common,
            local=self._emit_columnsort,
            allows=self._allows_columnsort,
            sends="deals each sorted tile round the devices, and then sends each element to its place",
        )
        network = replace(common, local=self._emit_network, strategy="network", allows=self._allows_network)
        return [columnsort, network]

    def _gathered_bits(self, devices: int) -> int:
        """What one device would receive of one row, if it gathered all operands but the positions."""
        known = 0 if self.positions is None else bits(self.op.operands[self.positions].dtype)
        return (devices - 1) * math.ceil(self.size / devices) * (self.element_bits - known)

    def _allows_columnsort(self, counts: dict[Loop, int]) -> bool:
        devices = counts.get(self.sorted, 1)
        columns = _Columns(devices, math.ceil(self.size / devices))
        tag_bits = self.tag_bits if self.last is None else 0
        to_each = columns.share * self.element_bits + columns.window * (self.element_bits + tag_bits)
        return (devices - 1) * to_each <= self._gathered_bits(devices)

    def _allows_network(self, counts: dict[Loop, int]) -> bool:
        devices = counts.get(self.sorted, 1)
        if devices == 1:
            return False
        tag_bits = self.tag_bits if self._network_needs_tags(devices) else 0
        swapped = len(list(merge_exchange(devices))) * math.ceil(self.size / devices)
        return swapped * (self.element_bits + tag_bits) <= self._gathered_bits(devices)

    def _network_needs_tags(self, devices: int) -> bool:
        return self.last is None and (self.size % devices != 0 or self.op.attr("is_stable", False))

    def _own_tiles(self, local: Local) -> list[Value]:
        if self.last is None:
            return local.tiles
        return [local.b.mask_padding(local.tiles[0], self.dim, local.axes(self.sorted), self.size, self.last)]

    def _with_tags(self, b: DeviceBuilder, tiles: Sequence[Value], tags: Value) -> list[Value]:
        """`tags` is a vector. They come after the operands, or else take the place of the positions."""
        tags = b.broadcast(tags, tiles[0].shape, (self.dim,))
        if self.positions is None:
            return [*tiles, tags]
        return [b.convert(tags, x.dtype) if i == self.positions else x for i, x in enumerate(tiles)]

    def _order_of(self, b: DeviceBuilder, tagged: Sequence[Value]) -> Region:
        tag = len(tagged) - 1 if self.positions is None else self.positions
        return _break_ties_by_tag(b, self.op.regions[0], [x.dtype for x in tagged], tag, self.size)

    def _emit_columnsort(self, local: Local) -> Sequence[Value]:
        axes = local.axes(self.sorted)
        if not axes:
            return local.emit()
        b = local.b
        dim = self.dim
        columns = _Columns(count(axes), local.size(self.sorted))
        (less,) = self.op.regions

        tiles = self._sort_own_tile(local)
        tiles = [b.pad(x, dim, 0, columns.height - columns.tile, fill=self.last or 0) for x in tiles]
        if self.positions is not None:
            is_padding = b.compare(b.iota((columns.height,), 0, index_dtype(columns.height)), "GE", columns.tile)
            positions = tiles[self.positions]
            tiles[self.positions] = b.select_along(dim, is_padding, b.full(self.size, positions.type), positions)
        tiles = b.all_to_all_together([columns.dealt(b, tile, dim) for tile in tiles], axes, dim)
        if self.last is None:
            if self.positions is None:
                tiles = self._with_tags(b, tiles, columns.origins(b, axes, self.size))
            less = self._order_of(b, tiles)

        column = b.sort(tiles, dim, less)
        windows = b.all_to_all_together([columns.windows(b, x, dim) for x in column], axes, dim)
        around = b.sort(windows, dim, less)[: len(self.op.operands)]
        return [b.window(x, dim, columns.start_in_window(b, axes), columns.tile) for x in around]

    def _sort_own_tile(self, local: Local) -> Sequence[Value]:
        """Stably, and with padding last."""
        b = local.b
        axes = local.axes(self.sorted)
        if self.size % count(axes) == 0 or self.last is not None:
            return b.sort(self._own_tiles(local), self.dim, self.op.regions[0], is_stable=self.last is None)
        tagged = self._with_tags(b, local.tiles, b.positions(axes, local.size(self.sorted)))
        return b.sort(tagged, self.dim, self._order_of(b, tagged))[: len(local.tiles)]

    def _emit_network(self, local: Local) -> Sequence[Value]:
        b = local.b
        axes = local.axes(self.sorted)
        (less,) = self.op.regions
        tiles: Sequence[Value] = self._own_tiles(local)
        if self._network_needs_tags(count(axes)):
            tiles = self._with_tags(b, tiles, b.positions(axes, local.size(self.sorted)))
            less = self._order_of(b, tiles)
        tiles = b.sort(tiles, self.dim, less)
        for round in merge_exchange(count(axes)):
            tiles = b.sort(_swap_with_partner(b, tiles, self.dim, axes, round, less), self.dim, less)
        return tiles[: len(self.op.operands)]


class _Columns(NamedTuple):
    """Leighton's columnsort among `devices`, each of which has a sorted `tile` of so many elements.

    Each deals its elements round the devices, as cards, and sorts those that it gets into a *column*. If the result is
    written across the columns row by row, no element is then more than `devices - 1` rows from its place. So a device
    needs only a *window* of each column: the rows of its own tile, and that many on either side.
    """

    devices: int
    tile: int

    @property
    def share(self) -> int:
        """How many elements one device deals to another."""
        return math.ceil(self.tile / self.devices)

    @property
    def height(self) -> int:
        return self.share * self.devices

    @property
    def window(self) -> int:
        straddled = self.share + (self.tile % self.devices != 0)
        return min(straddled + 2 * (self.devices - 1), self.height)

    def dealt(self, b: DeviceBuilder, x: Value, dim: int) -> Value:
        """With the elements for the first device first, and so on."""
        rows = b.reshape(x, (*x.shape[:dim], self.share, self.devices, *x.shape[dim + 1 :]))
        return b.reshape(b.move_dim(rows, dim + 1, dim), x.shape)

    def origins(self, b: DeviceBuilder, axes: Axes, size: int) -> Value:
        """Where each element that this device was dealt stood among the sorted tiles. Padding gets `size` or more."""
        arrived = b.iota((self.height,), 0, index_dtype(self.height * self.devices))
        dealer = b.binary("divide", arrived, self.share)
        in_tile = b.add(b.multiply(b.binary("remainder", arrived, self.share), self.devices), b.axis_index(axes))
        return b.select(b.compare(in_tile, "LT", self.tile), b.add(b.multiply(dealer, self.tile), in_tile), size)

    def windows(self, b: DeviceBuilder, column: Value, dim: int) -> Value:
        """That of each device, one after another."""
        sent = b.iota((self.devices * self.window,), 0, index_dtype(self.height * self.devices))
        starts = b.multiply(b.binary("divide", sent, self.window), self.tile)
        rows = b.add(self._first_row(b, starts), b.binary("remainder", sent, self.window))
        return b.move_dim(b.take(b.move_dim(column, dim, 0), rows), 0, dim)

    def start_in_window(self, b: DeviceBuilder, axes: Axes) -> Value:
        """Where this device's tile starts, once its windows of all columns are sorted together."""
        start = b.offset(axes, self.tile)
        return b.subtract(start, b.multiply(self._first_row(b, start), self.devices))

    def _first_row(self, b: DeviceBuilder, start: Value) -> Value:
        """Of the window for the tile that has this `start` in the result."""
        row = b.subtract(b.binary("divide", start, self.devices), self.devices - 1)
        return b.clamp(row, 0, self.height - self.window)


def _last_integer(op: Op) -> Scalar | None:
    """If it compares plain integers, the one that comes last. No one can then tell one tie from another."""
    (less,) = op.regions
    dtype = op.operands[0].dtype
    if len(op.operands) != 1 or not is_integer(dtype) or [inner.name for inner in less.ops] != ["stablehlo.compare"]:
        return None
    (compare,) = less.ops
    direction = compare.attr("comparison_direction").split()[-1].rstrip(">")
    if compare.operands != less.args or direction not in ("LT", "GT"):
        return None
    return identity("min" if direction == "LT" else "max", dtype)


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


def _break_ties_by_tag(b: StableHloBuilder, less: Region, dtypes: Sequence[str], tag: int, size: int) -> Region:
    """A strict order on elements of `dtypes`, whose operand `tag` is `size` or more for padding."""

    def compare(b: StableHloBuilder, *args: Value) -> list[Value]:
        values = args[: len(less.args)]
        i, j = args[2 * tag : 2 * tag + 2]
        swapped = [values[k ^ 1] for k in range(len(values))]  # the two sides of each operand are neighbours
        (before,) = b.inline(less, values)
        (after,) = b.inline(less, swapped)
        has_padding = b.compare(b.binary("maximum", i, j), "GE", size)
        is_tied = b.binary("or", b.compare(before, "EQ", after), has_padding)
        return [b.select(is_tied, b.compare(i, "LT", j), before)]

    return b.region([Type((), dtype) for dtype in dtypes for _ in range(2)], compare)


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
