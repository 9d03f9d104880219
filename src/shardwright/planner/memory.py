"""The most bytes that a per-device program holds at once, if its ops run in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from shardwright.ir import Op, Region, Value
from shardwright.ir.program import CONTROL_FLOW
from shardwright.rules.elementwise import ELEMENTWISE

# Ops that the back end folds into their users, so that they hold nothing and keep their operands alive instead.
_FOLDED = {
    f"stablehlo.{name}"
    for name in ("broadcast_in_dim", "iota", "reshape", "transpose", "slice", "pad", "dynamic_slice")
}
_FUSING = ELEMENTWISE | _FOLDED | {"stablehlo.reduce", "stablehlo.concatenate", "stablehlo.dynamic_update_slice"}


def peak_bytes(body: Region, donated: Sequence[int] = ()) -> float:
    """Arguments are held throughout, unless they are donated."""
    kept = [arg for i, arg in enumerate(body.args) if i not in donated]
    return _peak(body, set(kept))


def _inputs(op: Op) -> Sequence[Value]:
    return (
        [*op.operands, *(v for region in op.regions for v in region.captures())]
        if op.name in CONTROL_FLOW
        else op.operands
    )


def _peak(region: Region, kept: set[Value]) -> float:
    uses = Counter([v for op in region.ops for v in dict.fromkeys(_inputs(op))] + list(region.returns))
    solid = {v for op in region.ops if op.name not in _FUSING for v in _inputs(op)} | set(region.returns)
    buffers: dict[Value, set[Value]] = {arg: {arg} for arg in region.args}
    last: dict[Value, int] = {}
    for time, op in enumerate(region.ops):
        held = set().union(*(buffers.get(v, ()) for v in _inputs(op)))
        last.update(dict.fromkeys(held, time))
        for v in op.results:
            folded = op.name == "stablehlo.reshape" or (
                v not in solid and (op.name in _FOLDED or (op.name in ELEMENTWISE and uses[v] == 1))
            )
            buffers[v] = held if folded else {v}
    for value in kept.union(*(buffers.get(v, ()) for v in region.returns)):
        last[value] = len(region.ops)
    freed = [0.0] * (len(region.ops) + 1)
    for value, time in last.items():
        freed[time] += value.type.bytes
    peak = live = sum(arg.type.bytes for arg in region.args if arg in last)
    for time, op in enumerate(region.ops):
        made = sum(v.type.bytes for v in op.results if v in last)
        if op.name in CONTROL_FLOW:
            during = max(max(_peak(inner, set()) for inner in op.regions), made) - (
                freed[time] if op.name == "stablehlo.while" else 0
            )
        else:
            during = max(made - freed[time], 0) if op.name in _FUSING or op.name == "stablehlo.scatter" else made
        peak, live = max(peak, live + during), live + made - freed[time]
    return peak
