"""Give each target of a scatter a buffer of its own, for a target that needs SEPARATE_SCATTER_TARGETS.

XLA merges equal values first, and looks through barriers and copies. So each target that has the type of an earlier one
passes a select, on a condition that is false, that differs from the others, and that XLA cannot see through.
"""

from __future__ import annotations

from shardwright.core.ir import Op, Region, Type
from shardwright.stablehlo.builder import StableHloBuilder


def separate_scatter_targets(region: Region) -> Region:
    b = StableHloBuilder()
    for op in region.ops:
        if op.name == "stablehlo.scatter" and len(op.results) > 1:
            b.location = op.location
            op = _with_own_targets(b, op)
        b.ops.append(op.map_control_flow(separate_scatter_targets))
    return region.with_ops(b.ops)


def _with_own_targets(b: StableHloBuilder, scatter: Op) -> Op:
    operands = list(scatter.operands)
    for i, target in enumerate(operands[: len(scatter.results)]):
        if any(earlier.type == target.type for earlier in operands[:i]):
            (zero,) = b.barrier([b.full(0, Type((), "i32"))])
            other = b.full(1 if target.known == 0 else 0, target.type)
            operands[i] = b.select(b.compare(zero, "EQ", i), other, target)
    return scatter.with_operands(operands)
