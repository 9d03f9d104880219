"""A ragged dot whose rows and groups are split by the same axes, as the tokens and the experts of a mixture are.

The rows are in the order of their groups. So if the groups are of like sizes, nearly all rows of a tile belong to that
device's own groups, and stay. The *strays* go to the owners of their groups, and their products come back, in
all-to-alls of a fixed capacity that repeat until none is left. The matrices never move.

Every device has all the sizes, and the strays from one device to another are one run of rows, so no indices are sent.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from shardwright.core.ir import Op, Value, traits
from shardwright.core.ir.types import index_dtype
from shardwright.core.rules import Index, Joined, Loop, Rule, rule, splits_any
from shardwright.core.sharding import count
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.rules import dot
from shardwright.stablehlo.rules.indexing import signed_index
from shardwright.stablehlo.rules.opaque import FLOPS

# Where rows fall into groups at random, the end of a group is this many standard deviations from its mean at most, but
# for one time in a hundred. A round has room for so many strays.
_DEVIATIONS = 2.6

_SENDS = (
    "sends the rows whose groups lie elsewhere to their owners, in all-to-alls of a fixed capacity that repeat until"
    " none is left (once, if the groups are of like sizes)"
)


@rule("chlo.ragged_dot", traits=[traits.OWN_KERNEL])
def ragged_dot(op: Op) -> list[Rule]:
    """As `dot_general`. Along the ragged dimension, each device clips the group sizes to its tile. Along the groups,
    each multiplies the rows of its own, which leaves a partial sum unless the result has the groups too. Along both,
    the rows that lie in another tile than their group are routed there by all-to-alls."""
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
        partial(_emit, route, both),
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

    def part(self, b: DeviceBuilder, skipped: Value, length: int) -> _Runs:
        starts = b.add(self.starts, skipped)
        return _Runs(starts, b.binary("minimum", self.stops, b.add(starts, length)))

    def broadcast(self, b: DeviceBuilder, shape: Sequence[int], dim: int) -> _Runs:
        return _Runs(b.broadcast(self.starts, shape, (dim,)), b.broadcast(self.stops, shape, (dim,)))


class _Strays:
    """Which rows this device sends to each member of its group, and which it gets. A member has `capacity` slots."""

    def __init__(self, local: Local, route: Loop, rows: Joined) -> None:
        b = local.b
        total = rows.loops[1].size
        dtype = index_dtype(2 * total)
        self.axes = local.axes(route)
        members = count(self.axes)
        tiles = count(local.axes(rows))
        self.tile_size = math.ceil(total / tiles)
        self.capacity = min(math.ceil(_DEVIATIONS * math.sqrt(total) / 2), self.tile_size)
        self.slots = members * self.capacity

        sizes = signed_index(b, local.tiles[2], total)
        ends = b.convert(b.clamp(b.accumulate(sizes, 0, "sum"), 0, total), dtype)
        bounds = b.pad(ends, 0, 1, 0)
        own_groups = local.size(route)
        own_bounds = b.window(bounds, 0, b.offset(self.axes, own_groups), own_groups + 1)
        self.groups = _Runs(b.slice(own_bounds, 0, 0, own_groups), b.slice(own_bounds, 0, 1, own_groups + 1))
        self.owned = _Runs(*(b.reshape(b.slice(own_bounds, 0, i, i + 1), ()) for i in (0, own_groups)))
        start = b.convert(b.offset(local.axes(rows), self.tile_size), dtype)
        self.tile = _Runs(start, b.add(start, self.tile_size))

        away = b.subtract(b.iota((members,), 0, dtype), b.axis_index(self.axes))
        their_starts = b.add(b.multiply(away, self.tile_size * (tiles // members)), start)
        their_tiles = _Runs(their_starts, b.add(their_starts, self.tile_size))
        theirs = _Runs(
            b.slice(bounds, 0, 0, route.size, own_groups), b.slice(ends, 0, own_groups - 1, route.size, own_groups)
        )

        def but_own(runs: _Runs) -> _Runs:
            return _Runs(runs.starts, b.select(b.compare(away, "NE", 0), runs.stops, 0))

        self.outgoing = but_own(theirs.within(b, self.tile))
        self.incoming = but_own(their_tiles.within(b, self.owned))
        self.longest = b.all_reduce(b.reduce_with(self.outgoing.lengths(b), (0,), "max"), local.axes(rows), "max")


class _Round:
    """The strays after the first `skipped` of each run. Those that arrive are packed, since groups leave no gaps."""

    def __init__(self, b: DeviceBuilder, strays: _Strays, skipped: Value) -> None:
        self._b = b
        self._strays = strays
        outgoing = strays.outgoing.part(b, skipped, strays.capacity)
        incoming = strays.incoming.part(b, skipped, strays.capacity)
        # For each slot, the row of the tile that leaves in it, and the place of the row that arrives in it.
        self._leaving = self._by_slot(b.subtract(outgoing.starts, strays.tile.starts), outgoing, strays.tile_size)
        lengths = incoming.lengths(b)
        self._places = self._by_slot(b.subtract(b.accumulate(lengths, 0, "sum"), lengths), incoming, strays.slots)
        slots = b.iota((strays.slots,), 0, skipped.dtype)
        self._packed_slots = b.put(slots, self._places, slots)

        pairs = (*lengths.shape, *strays.groups.starts.shape)
        overlaps = incoming.broadcast(b, pairs, 0).within(b, strays.groups.broadcast(b, pairs, 1))
        self.sizes = b.reduce_with(overlaps.lengths(b), (0,), "sum")

    def _by_slot(self, firsts: Value, runs: _Runs, empty: int) -> Value:
        """Count on from each of `firsts`, for as long as its run is."""
        b = self._b
        shape = (*firsts.shape, self._strays.capacity)
        place = b.iota(shape, 1, firsts.dtype)
        is_filled = b.compare(place, "LT", b.broadcast(runs.lengths(b), shape, (0,)))
        numbers = b.select(is_filled, b.add(b.broadcast(firsts, shape, (0,)), place), empty)
        return b.reshape(numbers, (self._strays.slots,))

    def send(self, tile: Value, dim: int) -> Value:
        """The rows of other tiles that belong to this device's groups. Rows lie along `dim`."""
        b = self._b
        arrived = b.all_to_all(b.take(b.move_dim(tile, dim, 0), self._leaving), self._strays.axes, 0, 0)
        return b.move_dim(b.take(arrived, self._packed_slots), 0, dim)

    def send_back(self, products: Value, tile: Value, dim: int) -> Value:
        """`tile`, with the products of the rows that it sent."""
        b = self._b
        arrived = b.all_to_all(b.take(b.move_dim(products, dim, 0), self._places), self._strays.axes, 0, 0)
        return b.move_dim(b.put(b.move_dim(tile, dim, 0), self._leaving, arrived), 0, dim)


def _emit(route: Loop, rows: Joined, local: Local) -> Sequence[Value]:
    b = local.b
    strays = _Strays(local, route, rows)
    x, y, _ = local.tiles
    # Where the rows are, in the tensors that have them.
    x_dim, y_dim, result_dim = (_dim_of(rows, local.option.rule.tensors[i]) for i in (0, 1, 3))
    assert x_dim is not None
    result_type = local.types[0]
    others = [loop for loop in local.option.rule.loops if loop not in rows.loops]
    flops_a_row = 2.0 * math.prod(map(local.size, others))

    def multiply(b: DeviceBuilder, x: Value, y: Value, sizes: Value, busy_rows: int) -> Value:
        type = result_type if result_dim is None else result_type.with_dim(result_dim, x.shape[x_dim])
        attrs = local.op.attrs_with(**{FLOPS: flops_a_row * busy_rows})
        return b.emit(local.op.name, (x, y, b.convert(sizes, local.tiles[2].dtype)), (type,), attrs)[0]

    def has_strays(b: DeviceBuilder, skipped: Value, _: Value) -> list[Value]:
        return [b.compare(skipped, "LT", strays.longest)]

    def run_round(b: DeviceBuilder, skipped: Value, result: Value) -> list[Value]:
        round = _Round(b, strays, skipped)
        right = y if y_dim is None else round.send(y, y_dim)
        product = multiply(b, round.send(x, x_dim), right, round.sizes, strays.capacity)
        result = b.add(result, product) if result_dim is None else round.send_back(product, result, result_dim)
        return [b.add(skipped, strays.capacity), result]

    # Groups start at row 0, so the first one also takes the rows before it. Their products are replaced, or are zero.
    is_first = b.compare(b.iota(strays.groups.starts.shape, 0), "EQ", 0)
    from_row_0 = strays.groups._replace(
        starts=b.select(is_first, b.full(0, strays.groups.starts.type), strays.groups.starts)
    )
    own = [x, y]
    if y_dim is not None:
        is_owned = b.compare(b.positions(local.axes(rows), strays.tile_size), "GE", strays.owned.starts)
        own = [b.select_along(x_dim, is_owned, x, 0), b.select_along(y_dim, is_owned, y, 0)]
    product = multiply(b, own[0], own[1], from_row_0.within(b, strays.tile).lengths(b), strays.tile_size)
    return b.loop([b.full(0, strays.longest.type), product], has_strays, run_round)[1:]


def _dim_of(rows: Joined, tensor: Sequence[Index]) -> int | None:
    return next((dim for dim, index in enumerate(tensor) if index is rows), None)
