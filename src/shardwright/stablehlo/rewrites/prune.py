"""Remove what no result needs, and give each user of a broadcast its own.

A shared broadcast would be resharded at its full size. Apart, each is made from its small operand where it is needed.
"""

from __future__ import annotations

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.program import CONTROL_FLOW


def prune(region: Region) -> Region:
    return _own_broadcasts(without_dead_ops(region))


def _own_broadcasts(region: Region) -> Region:
    broadcasts: dict[Value, Op] = {}
    taken: set[Value] = set()
    ops: list[Op] = []

    def own(value: Value) -> Value:
        if value not in broadcasts or value not in taken:
            taken.add(value)
            return value
        op = broadcasts[value]
        ops.append(Op(op.name, op.operands, (Value(value.type),), op.attrs, (), op.location))
        return ops[-1].result

    for op in region.ops:
        if op.name in CONTROL_FLOW:
            op = op.with_regions(map(_own_broadcasts, op.regions))
        if not broadcasts.keys().isdisjoint(op.operands):
            owned = {value: own(value) for value in dict.fromkeys(op.operands)}
            op = op.with_operands(map(owned.__getitem__, op.operands))
        if (
            op.name == "stablehlo.broadcast_in_dim"
            and op.result.known is None
            and op.result.type.size > op.operands[0].type.size
        ):
            broadcasts[op.result] = op
        ops.append(op)
    return Region(region.args, tuple(ops), region.returns)
