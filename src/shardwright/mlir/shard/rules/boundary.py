"""Where a tile must have a given layout, halos and offsets included."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from shardwright.core.ir import Op, Value
from shardwright.core.rules import Pinned, Rule, rule, unsplit
from shardwright.mlir.shard.moving import laid_out, outer_type, taken_in
from shardwright.mlir.shard.rules.common import Local

PORTS = "sw.ports"  # the mesh, and the layouts of an op's operands and of its results


@rule("func.call", "sw.halos")
def call(op: Op) -> list[Rule]:
    """As the callee's own boundary says. A callee without annotations is inlined."""
    if not op.attr(PORTS):
        return []
    mesh, ins, outs = op.attr(PORTS)

    def through(local: Local) -> Sequence[Value]:
        b = local.b
        tiles = [laid_out(b, x, v.type, at) for x, v, at in zip(local.tiles, op.operands, ins, strict=True)]
        if op.name == "func.call":
            tiles = list(local.emit(tiles, [outer_type(b, v.type, at) for v, at in zip(op.results, outs, strict=True)]))
        return [taken_in(b, x, v.type, at, True) for x, v, at in zip(tiles, op.results, outs, strict=True)]

    operands, results = (
        [at.sharding(mesh, v.rank) for v, at in zip(*side, strict=True)]
        for side in ((op.operands, ins), (op.results, outs))
    )
    return [replace(unsplit(op), local=through, pinned=Pinned(operands, results))]
