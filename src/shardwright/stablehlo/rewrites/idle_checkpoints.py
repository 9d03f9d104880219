"""Remove the barrier of a `jax.checkpoint` where it is the first thing that a trip of a scan does.

The barrier keeps what is computed again apart from the forward pass, and makes it wait for the gradient. A loop of its
own does both. There the barrier only makes XLA copy each slice out of its stack, and stops weights being prefetched.
"""

from __future__ import annotations

import re
from collections import Counter

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.loops import READS_SLICE, SCANNED

_CHECKPOINT = re.compile(r"(^|/)(checkpoint|remat2?)(/optimization_barrier)?$")


def remove_idle_checkpoints(region: Region) -> Region:
    ops = []
    for op in region.ops:
        if op.regions:
            op = op.map_control_flow(remove_idle_checkpoints)
        if op.name == "sw.scan":
            op = op.map_control_flow(_without_idle_barriers)
        ops.append(op)
    return region.with_ops(ops)


def _without_idle_barriers(body: Region) -> Region:
    barriers = [op for op in body.ops if op.name == "sw.barrier" and _CHECKPOINT.search(op.location().scope)]
    if not barriers:
        return body
    producers = {value: op for op in body.ops for value in op.results}
    uses = Counter([value for op in body.ops for value in set(op.inputs)])

    def is_there_from_the_start(value: Value) -> bool:
        """And is used by the barrier alone, or else something that is made of it could be merged."""
        while uses[value] == 1:
            producer = producers.get(value)
            if not producer or producer.attr(SCANNED) == READS_SLICE:
                return True
            if producer.name not in ("stablehlo.reshape", "sw.copy"):
                break
            value = producer.operands[0]
        return value.known is not None

    idle: list[Op] = [op for op in barriers if all(map(is_there_from_the_start, op.operands))]
    same = {result: operand for op in idle for result, operand in zip(op.results, op.operands, strict=True)}
    return body.with_ops(op for op in body.ops if op not in idle).renamed(same)
