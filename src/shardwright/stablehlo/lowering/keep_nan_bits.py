"""Keep the bits of narrow floats, for a target that needs MOVE_NARROW_FLOATS_AS_BITS.

It widens bf16 and f8 for most ops that move data, and the way back replaces each NaN by one of its own.
So where the bits are *observable* afterwards, since no arithmetic comes between, those ops run on integers.
"""

from __future__ import annotations

from shardwright.core.ir import Op, Region, traits
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.stablehlo.builder import StableHloBuilder

# For each type that it widens and that has more than one NaN of each sign, the integer of the same width.
_INTEGER_OF = {"bf16": "ui16", "f8E5M2": "ui8", "f8E4M3": "ui8", "f8E3M4": "ui8"}
_MOVING_COLLECTIVES = {"sw.all_gather", "sw.all_to_all", "sw.permute"}
_MAY_OBSERVE_BITS = {*CONTROL_FLOW, "stablehlo.bitcast_convert", "stablehlo.custom_call", "sw.place"}


def keep_nan_bits(region: Region) -> Region:
    moving = traits.COPIES_ELEMENTS | _MOVING_COLLECTIVES
    observable = set(region.returns)
    backwards: list[Op] = []
    for op in reversed(region.ops):
        moves_observable = op.name in moving and not observable.isdisjoint(op.results)
        if moves_observable or op.name in _MAY_OBSERVE_BITS:
            observable.update(op.inputs)
        if op.name in CONTROL_FLOW:
            backwards.append(op.map_control_flow(keep_nan_bits))
        elif moves_observable and len(op.results) == 1 and op.result.dtype in _INTEGER_OF:
            backwards += reversed(_move_as_integers(op))
        else:
            backwards.append(op)
    return region.with_ops(reversed(backwards))


def _move_as_integers(op: Op) -> list[Op]:
    """The ops that replace it: itself on integers, between bitcasts."""
    b = StableHloBuilder()
    b.location = op.location
    dtype = op.result.dtype
    integer = _INTEGER_OF[dtype]
    operands = [b.bitcast(value, integer) if value.dtype == dtype else value for value in op.operands]
    moved = b.emit(op.name, operands, [op.result.type.with_dtype(integer)], op.attrs)
    return [*b.ops, Op("stablehlo.bitcast_convert", moved, op.results, (), (), op.location)]
