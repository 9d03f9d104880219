"""The Shard dialect as the driver sees it."""

from __future__ import annotations

from shardwright.core.ir import Type, Value
from shardwright.core.rules import Padding
from shardwright.core.rules.builder import WindowRead
from shardwright.core.sharding import Sharding
from shardwright.core.target import Ordering, Target
from shardwright.mlir.shard.builder import GridBuilder
from shardwright.mlir.shard.movement import emit_reshard, fetch_window

SHARD = Target(name="shard", has_permute=False, has_sub_axes=False, pads_tiles=False, ordering=Ordering.PROGRAM_ORDER)


class ShardTileBuilder(GridBuilder):
    def reshard(self, tile: Value, type: Type, source: Sharding, destination: Sharding, owned: bool = False) -> Value:
        return emit_reshard(self, tile, type, source, destination)

    def fetch_window(self, read: WindowRead) -> tuple[Value, Padding]:
        return fetch_window(self, read), Padding()
