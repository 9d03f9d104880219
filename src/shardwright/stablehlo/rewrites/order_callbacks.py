"""Make each host callback wait for the one before it, through loops and branches too.

A callback hands a number, the *turn*, to the next. It is 0 until one of them raises. No device may stop there, as the
others would wait for it at the next collective. So the program runs on without further callbacks, and all devices raise
at its end. A loop that does not count is left at once, as it might never end on what a failed callback returns.
"""

from __future__ import annotations

from dataclasses import replace

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.program import CONTROL_FLOW, everything
from shardwright.core.sharding import Sharding
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rules.custom import CALLBACK, LAST_TURN

_TURN = Type((), "i32")


def _is_callback(op: Op) -> bool:
    return op.name == "stablehlo.custom_call" and CALLBACK in op.attr("call_target_name")


def _calls_back(*ops: Op) -> bool:
    return any(_is_callback(inner) for op in ops for inner in (everything(op) if op.regions else (op,)))


def in_turn(region: Region) -> Region:
    if not _calls_back(*region.ops):
        return region
    b = StableHloBuilder()
    turn = _thread(b, region.ops, b.full(0, _TURN), is_shared=True)
    b.emit("stablehlo.custom_call", (turn,), (), (("call_target_name", f'"{LAST_TURN}"'), ("has_side_effect", True)))
    return Region(region.args, tuple(b.ops), region.returns)


def _thread(b: StableHloBuilder, ops: tuple[Op, ...], turn: Value, is_shared: bool) -> Value:
    """Append `ops`, and give the last turn. Inside a manual region, each device has a turn of its own."""
    for op in ops:
        b.location = op.location
        may_stop = is_shared and turn.known is None and op.name in CONTROL_FLOW
        if _is_callback(op):
            b.ops.append(op.with_operands((turn, *op.operands[1:])))
            turn = op.results[0]
        elif op.name in _THREADERS and (may_stop or _calls_back(op)):
            op = _THREADERS[op.name](b, op, turn, is_shared)
            turn = Value(_TURN)
            b.ops.append(replace(op, results=(*op.results, turn)))
        else:
            b.ops.append(op)
    return turn


def _threaded(
    b: StableHloBuilder, region: Region, turn: Value, is_shared: bool, args: tuple[Value, ...] = ()
) -> Region:
    """It takes `args` too, and returns the last turn too."""
    inner = b.nested()
    last = _thread(inner, region.ops, turn, is_shared)
    return Region((*region.args, *args), tuple(inner.ops), (*region.returns, last))


def _case(b: StableHloBuilder, op: Op, turn: Value, is_shared: bool) -> Op:
    return op.with_regions(_threaded(b, branch, turn, is_shared) for branch in op.regions)


def _manual(b: StableHloBuilder, op: Op, turn: Value, _: bool) -> Op:
    mesh, arg = op.attr("mesh"), Value(_TURN)
    ins = (*op.attr("in_shardings"), Sharding.replicated(mesh, 0))
    outs = (*op.attr("out_shardings"), Sharding.of(mesh, (), mesh.axes, "max" if mesh.axes else "sum"))
    body = _threaded(b, op.regions[0], arg, False, (arg,))
    attrs = op.attrs_with(in_shardings=ins, out_shardings=outs)
    return replace(op, operands=(*op.operands, turn), attrs=attrs, regions=(body,))


def _scan(b: StableHloBuilder, op: Op, turn: Value, is_shared: bool) -> Op:
    carried = Value(_TURN)
    body = _threaded(b, op.regions[0], carried, is_shared, (carried,))
    return replace(op, operands=(*op.operands, turn), regions=(body,))


def _loop(b: StableHloBuilder, op: Op, turn: Value, is_shared: bool) -> Op:
    if _calls_back(*op.regions[0].ops):
        first, op = _tested_ahead(op)
        turn = _thread(b, first, turn, is_shared)
    cond, body = op.regions
    tested, carried, inner = Value(_TURN), Value(_TURN), b.nested()
    inner.ops += cond.ops
    (goes_on,) = cond.returns
    if is_shared:
        goes_on = inner.binary("and", goes_on, inner.compare(tested, "EQ", 0))
    cond = Region((*cond.args, tested), tuple(inner.ops), (goes_on,))
    body = _threaded(b, body, carried, is_shared, (carried,))
    return replace(op, operands=(*op.operands, turn), regions=(cond, body))


def _tested_ahead(op: Op) -> tuple[tuple[Op, ...], Op]:
    """A condition cannot hand on a turn. So it runs before the loop and at the end of each trip, and is carried."""
    cond, body = op.regions
    first = _cloned(cond, dict(zip(cond.args, op.operands, strict=True)))
    again = _cloned(cond, dict(zip(cond.args, body.returns, strict=True)))
    tested, unused, final = (Value(cond.returns[0].type) for _ in range(3))
    cond = Region((*cond.args, tested), (), (tested,))
    body = Region((*body.args, unused), body.ops + again.ops, body.returns + again.returns)
    loop = replace(op, operands=op.operands + first.returns, results=(*op.results, final), regions=(cond, body))
    return first.ops, loop


def _cloned(region: Region, names: dict[Value, Value]) -> Region:
    """A copy with values of its own, and with `names` in place of those that it has already."""
    args = tuple(names.setdefault(arg, replace(arg)) for arg in region.args)
    ops = []
    for op in region.ops:
        operands = tuple(names.get(value, value) for value in op.operands)
        regions = tuple(_cloned(inner, names) for inner in op.regions)
        results = tuple(map(replace, op.results))
        names.update(zip(op.results, results, strict=True))
        ops.append(Op(op.name, operands, results, op.attrs, regions, op.location))
    return Region(args, tuple(ops), tuple(names.get(value, value) for value in region.returns))


_THREADERS = {"sw.case": _case, "sw.while": _loop, "sw.scan": _scan, "sdy.manual_computation": _manual}
