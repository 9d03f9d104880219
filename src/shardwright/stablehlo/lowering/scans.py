"""StableHLO has no counted loop, so each `sw.scan` becomes a `while` that carries its counter."""

from __future__ import annotations

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.loops import BOUNDS, body_of
from shardwright.stablehlo.builder import StableHloBuilder


def lower_scans(region: Region) -> Region:
    ops = []
    for op in region.ops:
        if op.regions:
            op = op.with_regions(map(lower_scans, op.regions))
        ops.append(_as_while(op) if op.name == "sw.scan" else op)
    return region.with_ops(ops)


def _as_while(scan: Op) -> Op:
    start, stop, step = scan.operands[:BOUNDS]
    body = body_of(scan)
    counter = body.args[0]
    b = StableHloBuilder()
    b.location = scan.location

    def goes_on(b: StableHloBuilder, counter: Value, *carries: Value) -> list[Value]:
        return [b.compare(counter, "LT", _made_here(b, stop))]

    condition = b.region([arg.type for arg in body.args], goes_on)
    following = b.binary("add", counter, _made_here(b, step))
    body = Region(body.args, (*body.ops, *b.ops), (following, *body.returns))
    operands = (start, *scan.operands[BOUNDS:])
    return Op("sw.while", operands, (Value(counter.type), *scan.results), scan.attrs, (condition, body), scan.location)


def _made_here(b: StableHloBuilder, bound: Value) -> Value:
    """XLA finds the number of trips from constants inside the loop."""
    return bound if bound.known is None else b.full(bound.known, bound.type)
