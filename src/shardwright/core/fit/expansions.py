"""Make each *expansion* anew beside its user. That is a large value made cheaply of far smaller ones, such as a mask.

JAX shares one between all layers, and hoists it out of loops. It would then be held throughout, and could not be cut.
"""

from __future__ import annotations

from typing import NamedTuple

from shardwright.core.fit.ops import copy_of, in_order
from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.program import CONTROL_FLOW

_MIN_GROWTH = 16  # of its elements over those of its sources
_MAX_OPS = 24  # to make one


class _Expansion(NamedTuple):
    op: Op
    source_size: float
    ops: int


def unshare_expansions(region: Region, above_bytes: float, max_ops: int = _MAX_OPS) -> Region:
    """Only those of more than `above_bytes`."""
    return without_dead_ops(_unshare(region, {}, above_bytes, max_ops))


def _unshare(region: Region, expansions: dict[Value, _Expansion], above_bytes: float, max_ops: int) -> Region:
    def needs(op: Op) -> list[Op]:
        return [expansions[value].op for value in op.operands if value in expansions]

    ops: list[Op] = []
    for op in region.ops:
        if expansion := _as_expansion(op, expansions, max_ops):
            expansions[op.result] = expansion
        elif op.name in CONTROL_FLOW:
            op = op.map_control_flow(lambda inner: _unshare(inner, expansions, above_bytes, max_ops))
        elif large := [value for value in op.operands if value in expansions and value.type.bytes > above_bytes]:
            names: dict[Value, Value] = {}
            ops += [copy_of(other, names) for other in in_order([expansions[value].op for value in large], needs)]
            op = op.with_operands(names[value] if value in large else value for value in op.operands)
        ops.append(op)
    return region.with_ops(ops)


def _as_expansion(op: Op, expansions: dict[Value, _Expansion], max_ops: int) -> _Expansion | None:
    is_cheap = op.name in traits.ELEMENTWISE or op.name in traits.FUSES_INTO_USERS
    if not (is_cheap or (op.name == "sw.copy" and not op.attrs)) or len(op.results) != 1:
        return None
    source_size = 0.0
    ops = 1
    for value in op.operands:
        if value in expansions:
            source_size += expansions[value].source_size
            ops += expansions[value].ops
        elif value.known is None:
            source_size += value.type.size
    is_expansion = op.result.rank and source_size * _MIN_GROWTH <= op.result.type.size and ops <= max_ops
    return _Expansion(op, source_size, ops) if is_expansion else None
