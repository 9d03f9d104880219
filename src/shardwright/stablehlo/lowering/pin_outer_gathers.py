"""Keep XLA:GPU's pipeliner from moving an all-gather out of a loop that has other loops inside it.

To move one it peels a trip, and the copies of the inner loops share their bodies with the originals. Its analysis of
data flow then never ends. It only moves a gather that depends on no carry, so each is made to depend on one.
"""

from __future__ import annotations

from shardwright.core.ir import Region, Value
from shardwright.core.ir.loops import body_of
from shardwright.core.ir.program import LOOPS
from shardwright.stablehlo.builder import StableHloBuilder

_GATHERS = ("sw.all_gather", "stablehlo.all_gather")


def pin_outer_gathers(region: Region) -> Region:
    ops = []
    for op in region.ops:
        if op.regions:
            op = op.map_control_flow(pin_outer_gathers)
        if op.name == "sw.scan" and any(inner.name in LOOPS for inner in body_of(op).walk()):
            op = op.with_regions([_pin_gathers(body_of(op))])
        ops.append(op)
    return region.with_ops(ops)


def _pin_gathers(body: Region) -> Region:
    _, *carries = body.args
    read = {value for op in body.ops for value in op.inputs}
    carry = next((value for value in carries if value in read and value.type.is_tensor), None)
    if carry is None:
        return body
    from_carries: set[Value] = set(carries)
    b = StableHloBuilder()
    for op in body.ops:
        if op.name in _GATHERS and from_carries.isdisjoint(op.operands):
            b.location = op.location
            *operands, _ = b.barrier([*op.operands, carry])  # XLA leaves the carry there, since other ops read it.
            from_carries.update(operands)
            op = op.with_operands(operands)
        if not from_carries.isdisjoint(op.inputs):
            from_carries.update(op.results)
        b.ops.append(op)
    return body.with_ops(b.ops)
