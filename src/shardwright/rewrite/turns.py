"""Make each host callback wait for the one before it, through loops and branches too."""

from __future__ import annotations

from dataclasses import replace

from shardwright.ir import Builder, Op, Region, Type, Value
from shardwright.ir.program import CONTROL_FLOW
from shardwright.rules.custom import CALLBACK

_TURN = Type((), "i32")


def _is_callback(op: Op) -> bool:
    return op.name == "stablehlo.custom_call" and CALLBACK in op.attr("call_target_name")


def in_turn(region: Region) -> Region:
    if not any(map(_is_callback, region.walk())):
        return region
    b = Builder()
    threaded = _threaded(region, b.full(0, _TURN))
    return Region(region.args, (*b.ops, *threaded.ops), region.returns)


def _threaded(region: Region, turn: Value) -> Region:
    """It returns the last turn too."""
    ops = []
    for op in region.ops:
        if _is_callback(op):
            op, turn = op.with_operands((turn, *op.operands[1:])), op.results[0]
        elif op.name in CONTROL_FLOW and any(_is_callback(inner) for r in op.regions for inner in r.walk()):
            if op.name == "stablehlo.case":
                op = op.with_regions(_threaded(branch, turn) for branch in op.regions)
            else:
                carried = [(r, Value(_TURN)) for r in op.regions]
                cond, body = (replace(_threaded(r, arg), args=(*r.args, arg)) for r, arg in carried)
                op = replace(op, operands=(*op.operands, turn), regions=(replace(cond, returns=cond.returns[:1]), body))
            op = replace(op, results=(*op.results, turn := Value(_TURN)))
        ops.append(op)
    return Region(region.args, tuple(ops), (*region.returns, turn))
