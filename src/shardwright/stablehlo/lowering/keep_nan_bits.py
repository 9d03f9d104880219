"""Keep the bits of narrow floats, for a target that needs MOVE_NARROW_FLOATS_AS_BITS.

It widens bf16 and f8 for most ops that move data, and the way back replaces each NaN by one of its own.
So where the bits can still be seen afterwards, those ops run on integers.
"""

from __future__ import annotations

from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.stablehlo.builder import StableHloBuilder

# The types that it widens and that have more than one NaN of each sign.
_PATTERNS = {"bf16": "ui16", "f8E5M2": "ui8", "f8E4M3": "ui8", "f8E3M4": "ui8"}
_MOVING_COLLECTIVES = {"sw.all_gather", "sw.all_to_all", "sw.permute"}
_SHOWING = {*CONTROL_FLOW, "stablehlo.bitcast_convert", "stablehlo.custom_call", "sw.place"}


def with_bits_kept(region: Region) -> Region:
    moving = traits.COPIES_ELEMENTS | _MOVING_COLLECTIVES
    seen = set(region.returns)
    backwards: list[Op] = []
    for op in reversed(region.ops):
        is_seen = not seen.isdisjoint(op.results)
        if op.name in _SHOWING or (is_seen and op.name in moving):
            seen.update(op.operands)
        if op.name in CONTROL_FLOW:
            seen.update(value for inner in op.regions for value in inner.captures())
            backwards.append(op.with_regions(map(with_bits_kept, op.regions)))
        elif is_seen and op.name in moving and len(op.results) == 1 and op.result.dtype in _PATTERNS:
            backwards += reversed(_on_patterns(op))
        else:
            backwards.append(op)
    return Region(region.args, tuple(reversed(backwards)), region.returns)


def _on_patterns(op: Op) -> list[Op]:
    b = StableHloBuilder()
    b.location = op.location
    pattern = _PATTERNS[op.result.dtype]

    def as_bits(value: Value) -> Value:
        return b.bitcast(value, pattern) if value.dtype == op.result.dtype else value

    moved = b.emit(op.name, list(map(as_bits, op.operands)), [op.result.type.with_dtype(pattern)], op.attrs)
    return [*b.ops, Op("stablehlo.bitcast_convert", moved, op.results, (), (), op.location)]
