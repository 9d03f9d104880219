"""Where a tile must have a given sharding, halos and offsets included."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from shardwright.core.ir import Op, Value
from shardwright.core.rules import Pinned, Rule, rule, unsplit
from shardwright.mlir.shard.halos import outer_type, to_inner_tile, to_outer_tile
from shardwright.mlir.shard.notes import PORTS, Ports
from shardwright.mlir.shard.rules.common import Local


@rule("func.call", "sw.halos")
def call(op: Op) -> list[Rule]:
    """As the callee's own boundary says. A callee without annotations is inlined."""
    ports: Ports | None = op.attr(PORTS)
    if ports is None:
        return []
    inputs = [(value.type, sharding) for value, sharding in zip(op.operands, ports.inputs, strict=True)]
    outputs = [(value.type, sharding) for value, sharding in zip(op.results, ports.outputs, strict=True)]

    def on_outer_tiles(local: Local) -> Sequence[Value]:
        b = local.b
        tiles = [to_outer_tile(b, x, *port) for x, port in zip(local.tiles, inputs, strict=True)]
        if op.name == "func.call":
            tiles = list(local.emit(tiles, [outer_type(b, *port) for port in outputs]))
        return [to_inner_tile(b, x, *port, has_fresh_halos=True) for x, port in zip(tiles, outputs, strict=True)]

    pinned = Pinned(
        operands=[sharding.on_mesh(ports.mesh, type.rank) for type, sharding in inputs],
        results=[sharding.on_mesh(ports.mesh, type.rank) for type, sharding in outputs],
    )
    return [replace(unsplit(op), local=on_outer_tiles, pinned=pinned)]
