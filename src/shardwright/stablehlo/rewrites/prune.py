"""Remove what no result needs, and give each user of a broadcast its own.

A shared broadcast would be resharded at its full size. Apart, each is made from its small operand where it is needed.
"""

from __future__ import annotations

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops


def prune(region: Region) -> Region:
    return _duplicate_broadcasts(without_dead_ops(region))


def _duplicate_broadcasts(region: Region) -> Region:
    broadcasts: dict[Value, Op] = {}
    used: set[Value] = set()
    ops: list[Op] = []

    def unshared(value: Value) -> Value:
        """The first user of a broadcast gets the original, and each later one a copy."""
        if value in used:
            ops.append(broadcasts[value].with_results([Value(value.type)]))
            return ops[-1].result
        if value in broadcasts:
            used.add(value)
        return value

    for op in region.ops:
        if op.regions:
            op = op.map_control_flow(_duplicate_broadcasts)
        if not broadcasts.keys().isdisjoint(op.operands):
            own = {value: unshared(value) for value in dict.fromkeys(op.operands)}
            op = op.with_operands([own[value] for value in op.operands])
        if op.name == "stablehlo.broadcast_in_dim":
            result = op.result
            if result.known is None and result.type.size > op.operands[0].type.size:
                broadcasts[result] = op
        ops.append(op)
    return region.with_ops(ops)
