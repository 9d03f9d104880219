"""Keep the back end from running a gather early, or merging it with an equal one, where memory is short.

A tile is made to depend on the latest large results. A barrier says that. XLA's CPU back end drops barriers before it
merges and schedules, so there the tile passes through a select on a condition that is never true.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Literal

from shardwright.core.ir import Value
from shardwright.core.ir.types import is_float
from shardwright.stablehlo.device import COLLECTIVES, DeviceBuilder

Pace = Literal["barrier", "select"]
# Their results exist in memory anyway, so reading one element of them costs nothing.
_HEAVY = {"stablehlo.dot_general", "stablehlo.convolution", "stablehlo.custom_call", "stablehlo.while"}
_SHRINKING = set(COLLECTIVES) - {"sw.all_gather"}


class Pacer:
    def __init__(self, b: DeviceBuilder, pace: Pace) -> None:
        self.b, self.pace, self.seen = b, pace, 0
        self.latest: tuple[Value, ...] = ()
        self.fresh: set[Value] = set()  # what depends on the latest heavy op anyway

    def _catch_up(self) -> None:
        heavy, moved = self.latest[:1], self.latest[1:]
        for op in self.b.ops[self.seen :]:
            usable = tuple(v for v in op.results if is_float(v.dtype) and v.type.size)[:1]
            if usable and op.name in _HEAVY:
                heavy, self.fresh = usable, set(op.results)
            elif not self.fresh.isdisjoint(op.operands):
                self.fresh.update(op.results)
                if usable and op.name == "stablehlo.reduce":  # It is later still, and small to keep alive.
                    heavy = usable
            if usable and op.name in _SHRINKING:
                moved = usable
        self.seen, self.latest = len(self.b.ops), heavy + moved if heavy else ()

    def now(self, tile: Value, other: int = 0) -> Value:
        """`other` is a number that the tile is not known to equal."""
        b = self.b
        self._catch_up()
        if not self.latest or tile in self.fresh or tile.known is not None or not tile.type.is_tensor:
            return tile
        if self.pace == "barrier":
            operands = (tile, *self.latest)
            return b.emit("stablehlo.optimization_barrier", operands, [v.type for v in operands])[0]
        for late in self.latest:
            never = b.once(("never", late), partial(self._never, late))
            tile = b.select(never, b.full(other, tile.type), tile)
        return tile

    def filled(self, tile: Value) -> Value:
        """A constant that is about to be written into, and so becomes a buffer."""
        self._catch_up()
        if tile.known is None or not tile.rank or not self.latest:
            return tile
        scalar = self.b.op("convert", (self.b.full(tile.known, tile.type.with_shape(())),), tile.type.with_shape(()))
        return self.b.full(self.now(scalar, int(not tile.known)), tile.type)

    def _never(self, late: Value) -> Value:
        for dim in range(late.rank):
            late = self.b.slice(late, dim, 0, 1)
        element = self.b.reshape(late, ())
        return self.b.binary("and", self.b.compare(element, "NE", element), self.b.compare(element, "EQ", element))

    def barrier(self, tiles: Sequence[Value]) -> Sequence[Value]:
        """The program's own barrier, as `jax.checkpoint` puts before what it computes again."""
        if self.pace == "select":
            return [self.now(tile) for tile in tiles]
        return self.b.emit("stablehlo.optimization_barrier", tiles, [v.type for v in tiles])
