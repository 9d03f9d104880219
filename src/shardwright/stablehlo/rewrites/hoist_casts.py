"""Cast weights to a narrower type once, before a loop over microbatches, and not in each of its trips.

Only a cast that an inner loop reads is moved. That is stored whole during the trip anyway, so little more is held, and
the search can then also gather it once for all trips.
"""

from __future__ import annotations

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.loops import TRIPS, body_of
from shardwright.core.ir.program import LOOPS
from shardwright.stablehlo.marks import marks_of


def hoist_casts(region: Region) -> Region:
    """Values enter a loop by a `sw.copy`. A cast is put before that copy of its operand."""
    entering = _sources_of_copies(region)
    ops: list[Op] = []
    for op in region.ops:
        op = op.map_control_flow(hoist_casts)
        if op.name == "sw.scan" and op.attr(TRIPS, 0) > 1:
            body = body_of(op)
            casts = [cast for cast in _casts_for_inner_loops(body) if cast.operands[0] in entering]
            for cast in casts:
                narrow = Value(cast.result.type)
                ops.append(cast.with_operands([entering[cast.operands[0]]]).with_results([narrow]))
                ops.append(Op("sw.copy", (narrow,), cast.results, (), (), op.location))
            op = op.with_regions([body.with_ops(inner for inner in body.ops if inner not in casts)])
        ops.append(op)
    return region.with_ops(ops)


def _sources_of_copies(region: Region) -> dict[Value, Value]:
    plain = [op for op in region.ops if op.name == "sw.copy" and not op.attrs and len(op.results) == 1]
    return {op.result: op.operands[0] for op in plain if op.operands}


def _casts_for_inner_loops(body: Region) -> list[Op]:
    sources = _sources_of_copies(body)
    read = {sources.get(value) for op in body.ops if op.name in LOOPS for value in op.inputs}
    casts = [op for op in body.ops if op.name == "stablehlo.convert" and op.result in read and not marks_of(op)]
    return [cast for cast in casts if cast.result.type.bytes < cast.operands[0].type.bytes]
