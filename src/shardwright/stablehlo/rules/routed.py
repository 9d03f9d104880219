"""Gather and scatter where the same axes split both the operand and the indices.

Each index goes to the device that owns its row, and the row comes back or goes with it: see `reshard.routing`. A *row*
is the window of one index. Rows move about once, where the plain rule would have every device go through all indices.

A *route* is a loop whose axes split an indexed dimension of the operand and a batch dimension of the indices at once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import islice, product

from shardwright.core.ir import Op, Type, Value
from shardwright.core.ir.types import identity, index_dtype
from shardwright.core.rules import Index, Joined, Loop, Rule
from shardwright.core.sharding import count
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.reshard.routing import Requests, Round, Router
from shardwright.stablehlo.rules.indexing import Indexing, make_loops, signed_index
from shardwright.stablehlo.rules.regions import reduction_of

# Every loop multiplies the options of the search. The major dimensions, which get these, are the ones that are split.
_MAX_ROUTES = 4

_IN_ROUNDS = "in all-to-alls of a fixed capacity that repeat until none is left (once, if they are spread evenly)"

# In place of a reduction: of the updates to one row, the last stays.
_LAST = "last"


def routed_gather(op: Op, plain: Rule) -> list[Rule]:
    """No rule, if there is nothing to route."""
    loops = _RoutedLoops(Indexing(op), None)
    if not loops.routes:
        return []
    routed = Rule(
        [loops.operand, loops.indices],
        [loops.block],
        partial(_emit_gather, loops),
        strategy="routed",
        linear=plain.linear,
        writes=0,
        priced_in_full=True,
        allows=loops.allows,
        sends=f"sends each index to the device that owns its row, and gets the row back, {_IN_ROUNDS}",
    )
    return [routed]


def routed_scatter(op: Op, plain: Rule) -> list[Rule]:
    """No rule, unless updates to one row can be merged before they reach it."""
    if len(op.results) > 1:
        return []
    merge = _merge_of(op)
    loops = _RoutedLoops(Indexing(op), reduction_of(op.regions[0], op.operands[:1]))
    if not merge or not loops.routes:
        return []
    routed = Rule(
        [loops.operand, loops.indices, loops.block],
        [loops.operand],
        partial(_emit_overwrite, loops) if merge == _LAST else partial(_emit_combine, loops, merge),
        strategy="routed",
        linear=plain.linear,
        once=plain.once,
        writes=plain.writes,
        priced_in_full=True,
        allows=loops.allows,
        sends=f"sends each update to the device that owns its row, {_IN_ROUNDS}",
    )
    return [routed]


def _merge_of(scatter: Op) -> str | None:
    """The reduction that makes one update of two to the same row."""
    (combine,) = scatter.regions
    dtype = scatter.result.dtype
    if any(value.dtype != dtype for value in (scatter.operands[0], scatter.operands[2], *combine.args)):
        return None
    if combine.returns == combine.args[1:]:
        return _LAST
    last = combine.ops[-1] if combine.ops else None
    subtracts = last and (last.name, last.operands, last.results) == (
        "stablehlo.subtract",
        combine.args,
        combine.returns,
    )
    reduction = "sum" if subtracts else reduction_of(combine, scatter.operands[:1])
    return reduction if reduction and identity(reduction, dtype) is not None else None


class _RoutedLoops:
    """The plain rule's loops, with routes in the place of those on the operand's indexed dimensions.

    A batch dimension may have further axes, before or after those of its routes. Along those the operand is repeated.
    """

    def __init__(self, dims: Indexing, reduction: str | None) -> None:
        self.dims = dims
        plain = make_loops(dims, reduction)
        routable = [d for d in plain.indexed if dims.sizes[d] == 1]
        free = [d for d in dims.batch if d not in dims.indices_batching and dims.indices.shape[d] > 1]
        # By the dimension of the indices and that of the operand.
        self.routes = {
            (along, d): Loop(min(dims.indices.shape[along], dims.operand.shape[d]), moves=True)
            for along, d in islice(product(free, routable), _MAX_ROUTES)
        }
        self.operand = list(plain.operand)
        for d in plain.indexed:
            self.operand[d] = Joined(tuple(loop for (_, end), loop in self.routes.items() if end == d))
        self.indices = list(plain.indices)
        self._first_routes: Sequence[Loop] = ()
        self._minor: Loop | None = None
        for along in free:
            self.indices[along] = self._with_routes(along, plain.indices[along], is_first=along == free[0])
        self.block = list(plain.block)
        for along, in_block in zip(dims.batch, dims.block_batch, strict=True):
            self.block[in_block] = self.indices[along]

    def _with_routes(self, along: int, major: Index, is_first: bool) -> Index:
        assert isinstance(major, Loop)
        routes = [loop for (start, _), loop in self.routes.items() if start == along]
        if not is_first:
            return Joined((major, *routes))
        self._first_routes = routes
        self._minor = Loop(major.size, major.reduction, whole=major.whole)
        return Joined((major, *routes, self._minor))

    def allows(self, counts: dict[Loop, int]) -> bool:
        """Some route must be split. And without one before it, a minor axis would be a major one."""
        needed = self._first_routes if self._minor in counts else self.routes.values()
        return any(counts.get(route, 1) > 1 for route in needed)


class _Tile:
    """One device's part of a routed op. Its indices are a flat list of requests, and its block a list of rows.

    An address counts the places in a tile of the operand at which a window can start.
    """

    def __init__(self, loops: _RoutedLoops, local: Local) -> None:
        self._local = local
        self._dims = dims = loops.dims
        self._addressed = [*dims.indexed, *dims.batching]
        self._operand_axes = {d: local.axes(loops.operand[d]) for d in dims.indexed if d not in self._covered()}
        self._batch_axes = [local.axes(loops.indices[d]) for d in dims.batch]
        self._batch_shape = [local.tiles[1].shape[d] for d in dims.batch]
        self._extents = [self._count_starts(d) for d in self._addressed]
        self.addresses = math.prod(self._extents)

        axes = sum(self._operand_axes.values(), ())
        other_axes = tuple(axis for axis in sum(self._batch_axes, ()) if axis not in axes)
        self._dtype = index_dtype(count(axes) * max(self.addresses + 1, dims.indices.type.size))
        self.router = Router(local.b, axes, other_axes, self._requests())

    def _covered(self) -> list[int]:
        """The dimensions of the operand that a window takes whole."""
        dims = self._dims
        return [d for d in dims.window_of if dims.sizes[d] == dims.operand.shape[d]]

    def _count_starts(self, d: int) -> int:
        return 1 if d in self._covered() else self._local.tiles[0].shape[d] - self._dims.sizes[d] + 1

    def _requests(self) -> Requests:
        """A gather clamps an index that is out of range, and a scatter drops it. Both leave out padding."""
        b = self._local.b
        dims = self._dims
        owner = address = b.full(0, Type(tuple(self._batch_shape), self._dtype))
        is_valid = b.full(True, owner.type.with_dtype("i1"))
        for position, d in enumerate(dims.batch):
            is_valid = b.mask_padding(is_valid, position, self._batch_axes[position], dims.indices.shape[d], False)
        for d, extent in zip(self._addressed, self._extents, strict=True):
            start = self._start(d)
            clamped = b.clamp(start, 0, dims.operand.shape[d] - dims.sizes[d])
            if not dims.is_gather:
                is_valid = b.binary("and", is_valid, b.compare(start, "EQ", clamped))
            start = b.convert(clamped, self._dtype)
            if axes := self._operand_axes.get(d):
                owner = b.add(b.multiply(owner, count(axes)), b.binary("divide", start, extent))
                start = b.binary("remainder", start, extent)
            address = b.add(b.multiply(address, extent), start)
        return Requests(self._flat(owner), self._flat(address), self._flat(is_valid), self.addresses)

    def _start(self, d: int) -> Value:
        """Where each index points along a dimension of the operand. Along a batching one, that is in the tile."""
        b = self._local.b
        dims = self._dims
        if d in dims.batching:
            along = dims.indices_batching[dims.batching.index(d)]
            return b.iota(self._batch_shape, dims.batch.index(along), self._dtype)
        indices = self._local.tiles[1]
        if dims.vector_dim < indices.rank:
            component = dims.indexed.index(d)
            indices = b.reshape(b.slice(indices, dims.vector_dim, component, component + 1), self._batch_shape)
        return signed_index(b, indices, dims.operand.shape[d])

    def _flat(self, x: Value) -> Value:
        return self._local.b.reshape(x, (x.type.size,))

    def positions(self) -> Value:
        """The place of each request among those of all devices, in the order in which one device would take them."""
        b = self._local.b
        position = b.full(0, Type(tuple(self._batch_shape), self._dtype))
        for i, d in enumerate(self._dims.batch):
            along = b.convert(b.positions(self._batch_axes[i], self._batch_shape[i]), self._dtype)
            position = b.add(
                b.multiply(position, self._dims.indices.shape[d]), b.broadcast(along, position.shape, (i,))
            )
        return self._flat(position)

    def as_rows(self, block: Value) -> Value:
        b = self._local.b
        dims = self._dims
        window = [block.shape[d] for d in dims.window]
        return b.reshape(b.transpose(block, [*dims.block_batch, *dims.window]), (math.prod(self._batch_shape), *window))

    def as_block(self, rows: Value) -> Value:
        b = self._local.b
        order = [*self._dims.block_batch, *self._dims.window]
        unflattened = b.reshape(rows, (*self._batch_shape, *rows.shape[1:]))
        return b.transpose(unflattened, [order.index(d) for d in range(len(order))])

    def read(self, b: DeviceBuilder, addresses: Value) -> Value:
        """The gather itself, for a list of addresses."""
        op = self._local.op
        x = self._local.tiles[0]
        sizes = tuple(map(min, op.attr("slice_sizes"), x.shape))
        type = x.type.with_shape((addresses.type.size, *(sizes[d] for d in self._dims.window_of)))
        attrs = op.attrs_with(slice_sizes=sizes, **self._attrs_for_rows())
        return b.emit(op.name, (x, self._as_indices(b, addresses)), (type,), attrs)[0]

    def write(self, b: DeviceBuilder, target: Value, addresses: Value, rows: Value) -> Value:
        """The scatter itself, for a list of addresses."""
        op = self._local.op
        if addresses.type.size == 1:  # XLA would not clamp its read of the old value, as under the plain rule.
            (target,) = b.barrier([target])
        attrs = op.attrs_with(unique_indices=None, **self._attrs_for_rows())
        return b.emit(op.name, (target, self._as_indices(b, addresses), rows), (target.type,), attrs, op.regions)[0]

    def _attrs_for_rows(self) -> dict[str, object]:
        dims = self._dims
        window = range(1, 1 + len(dims.window))
        return dims.attrs(window, sorted(dims.collapsed + dims.batching), (), (), self._addressed, 1)

    def _as_indices(self, b: DeviceBuilder, addresses: Value) -> Value:
        """An address that is out of range gives an index that is."""
        rest = b.reshape(addresses, (addresses.type.size, 1))
        minor: list[Value] = []
        for extent in reversed(self._extents[1:]):
            minor.insert(0, b.binary("remainder", rest, extent))
            rest = b.binary("divide", rest, extent)
        return b.concatenate([rest, *minor], 1)


def _emit_gather(loops: _RoutedLoops, local: Local) -> Sequence[Value]:
    tile = _Tile(loops, local)
    router = tile.router

    def fetch(round: Round, rows: Value) -> list[Value]:
        b = round.b
        answers = router.exchange(round, tile.read(b, round.addresses))
        return [b.select_along(0, round.is_sent, b.take(answers, round.slots), rows)]

    def read_own(b: DeviceBuilder, addresses: Value, _: Value) -> list[Value]:
        return [tile.read(b, addresses)]

    nothing = tile.as_rows(local.b.full(0, local.types[0]))
    (rows,) = router.in_rounds(fetch, router.if_any_stay(read_own, [nothing]))
    return [tile.as_block(rows)]


def _emit_combine(loops: _RoutedLoops, reduction: str, local: Local) -> Sequence[Value]:
    """Updates that share a slot are reduced before they travel."""
    tile = _Tile(loops, local)
    router = tile.router
    target, _, block = local.tiles
    rows = tile.as_rows(block)
    neutral = identity(reduction, rows.dtype)
    assert neutral is not None

    def deliver(round: Round, target: Value) -> list[Value]:
        b = round.b
        message = b.put(b.full(neutral, rows.type.with_dim(0, router.slots)), round.slots, rows, reduction)
        return [tile.write(b, target, round.addresses, router.exchange(round, message))]

    def write_own(b: DeviceBuilder, addresses: Value, target: Value) -> list[Value]:
        return [tile.write(b, target, addresses, rows)]

    return router.in_rounds(deliver, router.if_any_stay(write_own, [target]))


def _emit_overwrite(loops: _RoutedLoops, local: Local) -> Sequence[Value]:
    """Updates arrive in any order. So that the last stays, each address has the position of the `latest` so far."""
    tile = _Tile(loops, local)
    router = tile.router
    target, _, block = local.tiles
    rows = tile.as_rows(block)
    positions = tile.positions()

    def overwrite(
        b: DeviceBuilder, target: Value, latest: Value, addresses: Value, positions: Value, rows: Value
    ) -> list[Value]:
        latest = b.put(latest, addresses, positions, "max")
        is_latest = b.compare(b.take(latest, addresses), "EQ", positions)
        return [tile.write(b, target, b.select(is_latest, addresses, tile.addresses), rows), latest]

    def deliver(round: Round, target: Value, latest: Value) -> list[Value]:
        b = round.b
        assert round.priorities
        numbers = b.iota(positions.shape, 0, positions.dtype)
        last_in_slot = b.put(b.full(0, numbers.type.with_shape((router.slots,))), round.slots, numbers, "max")
        arrived = router.exchange(round, b.take(rows, last_in_slot))
        return overwrite(b, target, latest, round.addresses, round.priorities, arrived)

    def write_own(b: DeviceBuilder, addresses: Value, target: Value, latest: Value) -> list[Value]:
        return overwrite(b, target, latest, addresses, positions, rows)

    unwritten = local.b.full(-1, positions.type.with_shape((tile.addresses,)))
    return router.in_rounds(deliver, router.if_any_stay(write_own, [target, unwritten]), positions)[:1]
