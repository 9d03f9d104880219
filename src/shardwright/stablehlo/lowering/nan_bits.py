"""Keep the bits of narrow floats on the CPU.

Its back end widens bf16 and f8 for most ops that move data, and the way back replaces each NaN by one of its own.
So where the bits can still be seen afterwards, those ops run on integers.
"""

from __future__ import annotations

from shardwright.core.ir import Builder, Op, Region, Value
from shardwright.core.ir.program import CONTROL_FLOW, COPYING

# The types that it widens and that have more than one NaN of each sign.
_PATTERNS = {"bf16": "ui16", "f8E5M2": "ui8", "f8E4M3": "ui8", "f8E3M4": "ui8"}
_MOVING = COPYING | {f"sw.{name}" for name in ("all_gather", "all_to_all", "permute")}
_SHOWING = {*CONTROL_FLOW, "stablehlo.bitcast_convert", "stablehlo.custom_call", "sw.place"}


def with_bits_kept(region: Region) -> Region:
    seen = set(region.returns)
    backwards: list[Op] = []
    for op in reversed(region.ops):
        is_seen = not seen.isdisjoint(op.results)
        if op.name in _SHOWING or (is_seen and op.name in _MOVING):
            seen.update(op.operands)
        if op.name in CONTROL_FLOW:
            seen.update(value for inner in op.regions for value in inner.captures())
            backwards.append(op.with_regions(map(with_bits_kept, op.regions)))
        elif is_seen and op.name in _MOVING and len(op.results) == 1 and op.result.dtype in _PATTERNS:
            backwards += reversed(_on_patterns(op))
        else:
            backwards.append(op)
    return Region(region.args, tuple(reversed(backwards)), region.returns)


def _on_patterns(op: Op) -> list[Op]:
    b = Builder()
    b.location = op.location
    pattern = _PATTERNS[op.result.dtype]

    def as_bits(value: Value) -> Value:
        return b.bitcast(value, pattern) if value.dtype == op.result.dtype else value

    moved = b.emit(op.name, list(map(as_bits, op.operands)), [op.result.type.with_dtype(pattern)], op.attrs)
    return [*b.ops, Op("stablehlo.bitcast_convert", moved, op.results, (), (), op.location)]
