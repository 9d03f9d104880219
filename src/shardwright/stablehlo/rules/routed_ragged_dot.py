"""A ragged dot whose rows and groups are split by the same axes, as the tokens and the experts of a mixture are.

The rows are in the order of their groups. So if the groups are of like sizes, nearly all rows of a tile belong to that
device's own groups, and stay. The *strays* go to the owners of their groups, and their products come back. Neighbours
swap a fixed number of them, which is then enough. Any that are left over go in all-to-alls, which repeat until none is
left. So the result is exact for any sizes, and the matrices never move.

Every device has all the sizes, and the strays from one device to another are one run of rows, so no indices are sent.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Op, Table, Value, traits
from shardwright.core.ir.loops import OVERFLOW
from shardwright.core.ir.types import index_dtype
from shardwright.core.rules import Index, Joined, Loop, Rule, rule, splits_any
from shardwright.core.sharding import Axes, count, tile_size
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.rules import dot
from shardwright.stablehlo.rules.indexing import signed_index
from shardwright.stablehlo.rules.opaque import FLOPS

# Where rows fall into groups at random, no group ends further from its mean than so many standard deviations, but for
# about one time in a hundred. Neighbours swap at least so many strays.
_DEVIATIONS = 3
# Real groups are less alike than random ones, so they also swap at least one in so many rows of a tile.
_TILE_SHARE = 32

_SENDS = (
    "sends the rows whose groups lie elsewhere to their owners: a fixed number to each neighbour, and any that are left"
    " over in all-to-alls that repeat until none is (not at all, if the groups are of like sizes)"
)


@rule("chlo.ragged_dot", traits=[traits.OWN_KERNEL])
def ragged_dot(op: Op) -> list[Rule]:
    """As `dot_general`. Along the ragged dimension, each device clips the group sizes to its tile. Along the groups,
    each multiplies the rows of its own, which leaves a partial sum unless the result has the groups too. Along both,
    the rows that lie in another tile than their group are routed there."""
    plain = dot.ragged_dot(op)
    numbers = op.attr("ragged_dot_dimension_numbers")
    rows = plain.operands[0][numbers.ints("lhs_ragged_dimensions")[0]]
    assert isinstance(rows, Loop)
    matrices = [plain.operands[1][d] for d in numbers.ints("rhs_group_dimensions")]
    if op.operands[2].rank != 1 or numbers.ints("lhs_batching_dimensions") or not (matrices or rows.reduction):
        return [plain]
    groups = matrices[0] if matrices else plain.results[0][0]
    route = Loop(op.operands[2].shape[0], even=True, moves=True)
    both = Joined((route, rows))

    def rerouted(tensor: Sequence[Index]) -> list[Index]:
        return [both if index is rows else route if index is groups else index for index in tensor]

    routed = Rule(
        list(map(rerouted, plain.operands)),
        [rerouted(plain.results[0])],
        lambda local: [_Product(route, both, local).emit()],
        strategy="routed",
        masked=plain.masked,
        writes=0,
        priced_in_full=True,
        allows=splits_any([route]),
        sends=_SENDS,
    )
    return [plain, routed]


class _Runs(NamedTuple):
    """Runs of rows, which are numbered as on one device. One that stops before it starts is empty."""

    starts: Value
    stops: Value

    def within(self, b: DeviceBuilder, other: _Runs) -> _Runs:
        """The parts that lie in `other`, which has as many runs, or one of rank 0."""
        return _Runs(b.binary("maximum", self.starts, other.starts), b.binary("minimum", self.stops, other.stops))

    def lengths(self, b: DeviceBuilder) -> Value:
        return b.binary("maximum", b.subtract(self.stops, self.starts), 0)

    def first(self, b: DeviceBuilder, length: int) -> _Runs:
        return _Runs(self.starts, b.binary("minimum", self.stops, b.add(self.starts, length)))

    def broadcast(self, b: DeviceBuilder, shape: Sequence[int], dim: int) -> _Runs:
        return _Runs(b.broadcast(self.starts, shape, (dim,)), b.broadcast(self.stops, shape, (dim,)))


class _Layout:
    """Which rows this device holds, in its `tile`, and which it must multiply: its `groups`, together `owned`."""

    def __init__(self, local: Local, route: Loop, rows: Joined) -> None:
        self._b = b = local.b
        self.axes = local.axes(route)
        self.total = rows.loops[1].size
        self.tile_size = tile_size(self.total, local.axes(rows))
        self._stride = self.tile_size * count(local.axes(rows.loops[1]))  # from one member's tile to the next one's
        self._own_groups = own = local.size(route)
        self.dtype = index_dtype(2 * self.total)

        ends = b.accumulate(signed_index(b, local.tiles[2], self.total), 0, "sum")
        self._bounds = b.pad(b.convert(b.clamp(ends, 0, self.total), self.dtype), 0, 1, 0)
        bounds = b.window(self._bounds, 0, b.offset(self.axes, own), own + 1)
        self.groups = _Runs(b.slice(bounds, 0, 0, own), b.slice(bounds, 0, 1, own + 1))
        self.owned = _Runs(b.reshape(b.slice(bounds, 0, 0, 1), ()), b.reshape(b.slice(bounds, 0, own, own + 1), ()))
        start = b.convert(b.offset(local.axes(rows), self.tile_size), self.dtype)
        self.tile = _Runs(start, b.add(start, self.tile_size))

    def strays(self, away: Value) -> _Strays:
        """Those between this device and the members that are so far `away`. There are none beyond either end."""
        b = self._b
        members = b.add(away, b.axis_index(self.axes))
        is_other = b.binary("and", b.within(members, 0, count(self.axes)), b.compare(away, "NE", 0))
        first_groups = b.multiply(members, self._own_groups)
        their_stops = b.take(self._bounds, b.add(first_groups, self._own_groups))
        they_own = _Runs(b.take(self._bounds, first_groups), b.select(is_other, their_stops, 0))
        their_starts = b.add(b.multiply(away, self._stride), self.tile.starts)
        they_hold = _Runs(their_starts, b.add(their_starts, b.select(is_other, b.full(self.tile_size, away.type), 0)))
        return _Strays(they_own.within(b, self.tile), they_hold.within(b, self.owned))


class _Strays(NamedTuple):
    """For each of some members, the rows that this device sends to it, and those that it gets."""

    outgoing: _Runs
    incoming: _Runs

    def after(self, b: DeviceBuilder, skipped: Value) -> _Strays:
        return _Strays(*(_Runs(b.add(runs.starts, skipped), runs.stops) for runs in self))


class _Round:
    """Moves the first `capacity` of each run of `strays`. `exchange` swaps the slots of a message with their members.

    The rows that arrive are packed, since a ragged dot's groups leave no gaps.
    """

    def __init__(
        self, b: DeviceBuilder, layout: _Layout, strays: _Strays, capacity: int, exchange: Callable[[Value], Value]
    ) -> None:
        self.b = b
        self.capacity = capacity
        self._exchange = exchange
        outgoing = strays.outgoing.first(b, capacity)
        incoming = strays.incoming.first(b, capacity)
        lengths = incoming.lengths(b)
        slots = b.iota((lengths.type.size * capacity,), 0, layout.dtype)
        # For each slot, the row of the tile that leaves in it, and the place of the row that arrives in it.
        self._leaving = self._by_slot(b.subtract(outgoing.starts, layout.tile.starts), outgoing, layout.tile_size)
        self._places = self._by_slot(b.subtract(b.accumulate(lengths, 0, "sum"), lengths), incoming, slots.type.size)
        self._packed_slots = b.put(slots, self._places, slots)

        pairs = (*lengths.shape, *layout.groups.starts.shape)
        overlaps = incoming.broadcast(b, pairs, 0).within(b, layout.groups.broadcast(b, pairs, 1))
        self.sizes = b.reduce_with(overlaps.lengths(b), (0,), "sum")

    def _by_slot(self, firsts: Value, runs: _Runs, empty: int) -> Value:
        """Count on from each of `firsts`, for as long as its run is."""
        b = self.b
        shape = (*firsts.shape, self.capacity)
        place = b.iota(shape, 1, firsts.dtype)
        is_filled = b.compare(place, "LT", b.broadcast(runs.lengths(b), shape, (0,)))
        numbers = b.select(is_filled, b.add(b.broadcast(firsts, shape, (0,)), place), empty)
        return b.reshape(numbers, (numbers.type.size,))

    def send(self, tile: Value, dim: int) -> Value:
        """The rows of other tiles that belong to this device's groups. Rows lie along `dim`."""
        b = self.b
        arrived = self._exchange(b.take(b.move_dim(tile, dim, 0), self._leaving))
        return b.move_dim(b.take(arrived, self._packed_slots), 0, dim)

    def send_back(self, products: Value, tile: Value, dim: int) -> Value:
        """`tile`, with the products of the rows that it sent."""
        b = self.b
        arrived = self._exchange(b.take(b.move_dim(products, dim, 0), self._places))
        return b.move_dim(b.put(b.move_dim(tile, dim, 0), self._leaving, arrived), 0, dim)


class _Product:
    """The local program. Its rows lie in the left operand, and either in the result or, if contracted, in the right."""

    def __init__(self, route: Loop, rows: Joined, local: Local) -> None:
        self._local = local
        self._row_axes = local.axes(rows)
        self._layout = _Layout(local, route, rows)
        left, right, _, result = local.option.rule.tensors
        self._is_contracted = rows in right
        self._left_dim = list(left).index(rows)
        self._other_dim = list(right if self._is_contracted else result).index(rows)
        others = [loop for loop in local.option.rule.loops if loop not in rows.loops]
        self._flops_a_row = 2.0 * math.prod(map(local.size, others))

    def emit(self) -> Value:
        b = self._local.b
        layout = self._layout
        likely = math.ceil(_DEVIATIONS * math.sqrt(layout.total) / 2)
        capacity = min(max(likely, layout.tile_size // _TILE_SHARE), layout.tile_size)
        neighbours = b.subtract(b.multiply(b.iota((2,), 0, layout.dtype), 2), 1)
        round = _Round(b, layout, layout.strays(neighbours), capacity, partial(_swap_with_neighbours, b, layout.axes))
        return self._with_overflow(self._with_strays(round, self._own_product()), capacity)

    def _own_product(self) -> Value:
        """Groups start at row 0, so the first also takes the rows before it. Those are masked, or replaced later."""
        b = self._local.b
        layout = self._layout
        x, y, _ = self._local.tiles
        if self._is_contracted:
            is_owned = b.compare(b.positions(self._row_axes, layout.tile_size), "GE", layout.owned.starts)
            x = b.select_along(self._left_dim, is_owned, x, 0)
            y = b.select_along(self._other_dim, is_owned, y, 0)
        starts = layout.groups.starts
        starts = b.select(b.compare(b.iota(starts.shape, 0), "GT", 0), starts, 0)
        sizes = _Runs(starts, layout.groups.stops).within(b, layout.tile).lengths(b)
        return self._multiply(b, x, y, sizes, layout.tile_size)

    def _with_strays(self, round: _Round, so_far: Value) -> Value:
        b = round.b
        x, y, _ = self._local.tiles
        x = round.send(x, self._left_dim)
        if self._is_contracted:
            y = round.send(y, self._other_dim)
        product = self._multiply(b, x, y, round.sizes, round.capacity)
        return b.add(so_far, product) if self._is_contracted else round.send_back(product, so_far, self._other_dim)

    def _with_overflow(self, result: Value, capacity: int) -> Value:
        """Neighbours have exchanged their first `capacity` strays."""
        b = self._local.b
        layout = self._layout
        away = b.subtract(b.iota((count(layout.axes),), 0, layout.dtype), b.axis_index(layout.axes))
        done = b.select(b.within(away, -1, 2), b.full(capacity, away.type), 0)
        left_over = layout.strays(away).after(b, done)
        longest = b.all_reduce(b.reduce_with(left_over.outgoing.lengths(b), (0,), "max"), self._row_axes, "max")
        # A message is no larger than a tile.
        capacity = math.ceil(layout.tile_size / count(layout.axes))

        def goes_on(b: DeviceBuilder, skipped: Value, _: Value) -> list[Value]:
            return [b.compare(skipped, "LT", longest)]

        def run_round(b: DeviceBuilder, skipped: Value, result: Value) -> list[Value]:
            exchange = partial(b.all_to_all, axes=layout.axes, split=0, concat=0)
            round = _Round(b, layout, left_over.after(b, skipped), capacity, exchange)
            return [b.add(skipped, capacity), self._with_strays(round, result)]

        return b.loop([b.full(0, longest.type), result], goes_on, run_round, ((OVERFLOW, True),))[1]

    def _multiply(self, b: DeviceBuilder, x: Value, y: Value, sizes: Value, likely_rows: int) -> Value:
        local = self._local
        type = local.types[0]
        if not self._is_contracted:
            type = type.with_dim(self._other_dim, x.shape[self._left_dim])
        attrs = local.op.attrs_with(**{FLOPS: self._flops_a_row * likely_rows})
        return b.emit(local.op.name, (x, y, b.convert(sizes, local.tiles[2].dtype)), (type,), attrs)[0]


def _swap_with_neighbours(b: DeviceBuilder, axes: Axes, message: Value) -> Value:
    """The first half goes to the member before, and the second to the one after. Theirs come in their places."""
    half = message.shape[0] // 2
    from_after = b.permute(b.slice(message, 0, 0, half), axes, Table(_shift, (count(axes), -1)))
    from_before = b.permute(b.slice(message, 0, half, 2 * half), axes, Table(_shift, (count(axes), 1)))
    return b.concatenate([from_before, from_after], 0)


def _shift(members: int, step: int) -> np.ndarray:
    """The pairs of a permute to the next member, or to the one before, that does not go round."""
    senders = np.arange(members - 1) + (step < 0)
    return np.stack([senders, senders + step], axis=1)
