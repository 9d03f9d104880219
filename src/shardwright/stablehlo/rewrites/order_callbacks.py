"""Make each host callback wait for the one before it, through loops and branches too.

A callback hands a number, the *turn*, to the next. It is 0 until one of them raises. No device may stop there, as the
others would wait for it at the next collective. So the program runs on without further callbacks, and all devices raise
at its end. A loop that does not count is left at once, as it might never end on what a failed callback returns.

All devices share one turn, except inside a manual region, where each has its own. `is_shared` says which.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.manual import FROM_MANUAL, MANUAL, MANUAL_AXES, TO_MANUAL
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.sharding import Sharding
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rewrites.manual_regions import manual_axes_in
from shardwright.stablehlo.rules.custom import CALLBACK, LAST_TURN

_TURN = Type((), "i32")


def order_callbacks(region: Region) -> Region:
    if not _have_callback(region.ops):
        return region
    b = StableHloBuilder()
    turn = _thread_ops(b, region.ops, b.full(0, _TURN), is_shared=True)
    b.emit("stablehlo.custom_call", (turn,), (), (("call_target_name", f'"{LAST_TURN}"'), ("has_side_effect", True)))
    return region.with_ops(b.ops)


def _is_callback(op: Op) -> bool:
    return op.name == "stablehlo.custom_call" and CALLBACK in op.attr("call_target_name")


def _have_callback(ops: Iterable[Op]) -> bool:
    """Whether one of them is a callback, or has one in a region."""
    for op in ops:
        if _is_callback(op) or (op.regions and any(_have_callback(region.ops) for region in op.regions)):
            return True
    return False


def _thread_ops(b: StableHloBuilder, ops: Iterable[Op], turn: Value, is_shared: bool) -> Value:
    """Append `ops` with the turn passed through them, and give the last turn."""
    for op in ops:
        b.location = op.location
        # After a callback that may have raised, even a loop without callbacks must be able to stop.
        may_stop = is_shared and turn.known is None and op.name in CONTROL_FLOW
        if _is_callback(op):
            op = op.with_operands((turn, *op.operands[1:]))
            turn = op.results[0]
        elif op.name == MANUAL and _have_callback([op]):
            turn = _thread_opened(b, op, turn)
            continue
        elif op.name in _THREADERS and (may_stop or _have_callback([op])):
            op = _THREADERS[op.name](b, op, turn, is_shared)
            turn = Value(_TURN)
            op = op.with_results((*op.results, turn))
        b.ops.append(op)
    return turn


def _thread_region(b: StableHloBuilder, region: Region, is_shared: bool, captured_turn: Value | None = None) -> Region:
    """The region, returning its last turn too. Its first is `captured_turn`, or else one more argument."""
    turn = captured_turn or Value(_TURN)
    args = region.args if captured_turn else (*region.args, turn)
    inner = b.nested()
    last = _thread_ops(inner, region.ops, turn, is_shared)
    return Region(args, tuple(inner.ops), (*region.returns, last))


def _thread_case(b: StableHloBuilder, op: Op, turn: Value, is_shared: bool) -> Op:
    return op.with_regions(_thread_region(b, branch, is_shared, turn) for branch in op.regions)


def _thread_manual(b: StableHloBuilder, op: Op, turn: Value, is_shared: bool) -> Op:
    """The turn that comes out is the greatest of any device, so all learn if one has raised."""
    mesh = op.attr("mesh")
    axes = manual_axes_in(op)
    turn_in = Sharding.replicated(mesh, 0)
    turn_out = Sharding.of(mesh, (), axes, "max" if axes else "sum")
    shardings = {
        "in_shardings": (*op.attr("in_shardings"), turn_in),
        "out_shardings": (*op.attr("out_shardings"), turn_out),
    }
    body = _thread_region(b, op.regions[0], is_shared=False)
    return op.with_operands((*op.operands, turn)).with_attrs(shardings).with_regions([body])


def _thread_opened(b: StableHloBuilder, op: Op, turn: Value) -> Value:
    """Append a manual region that has free axes, with ports for the turn, and give the turn that comes out."""
    mesh = op.attr("mesh")
    names = op.attr(MANUAL_AXES)
    greatest = Sharding.of(mesh, (), tuple(map(mesh.axis, names)), "max")
    turn = b.op(TO_MANUAL, (turn,), _TURN, **{MANUAL_AXES: names, "sharding": greatest.reduced()})
    body = _thread_region(b, op.regions[0], is_shared=False, captured_turn=turn)
    turn = Value(_TURN)
    b.ops.append(op.with_regions([body]).with_results((*op.results, turn)))
    return b.op(FROM_MANUAL, (turn,), _TURN, **{MANUAL_AXES: names, "sharding": greatest})


def _thread_scan(b: StableHloBuilder, op: Op, turn: Value, is_shared: bool) -> Op:
    body = _thread_region(b, op.regions[0], is_shared)
    return op.with_operands((*op.operands, turn)).with_regions([body])


def _thread_while(b: StableHloBuilder, op: Op, turn: Value, is_shared: bool) -> Op:
    if _have_callback(op.regions[0].ops):
        first_test, op = _rotate_loop(op)
        turn = _thread_ops(b, first_test, turn, is_shared)
    condition, body = op.regions
    tested_turn = Value(_TURN)
    inner = b.nested()
    inner.ops += condition.ops
    (goes_on,) = condition.returns
    if is_shared:
        goes_on = inner.binary("and", goes_on, inner.compare(tested_turn, "EQ", 0))
    condition = Region((*condition.args, tested_turn), tuple(inner.ops), (goes_on,))
    body = _thread_region(b, body, is_shared)
    return op.with_operands((*op.operands, turn)).with_regions([condition, body])


# Each gives the op with the turn passed through its regions. The caller adds the result for the last turn.
_THREADERS = {
    "sw.case": _thread_case,
    "sw.while": _thread_while,
    "sw.scan": _thread_scan,
    "sdy.manual_computation": _thread_manual,
}


def _rotate_loop(loop: Op) -> tuple[tuple[Op, ...], Op]:
    """The ops of the condition, to run before the loop; and a loop that runs them at the end of each trip.

    A condition cannot hand on a turn. The new one only reads the outcome, which is one more carry.
    """
    condition, body = loop.regions
    first_test = _clone(condition, dict(zip(condition.args, loop.operands, strict=True)))
    next_test = _clone(condition, dict(zip(condition.args, body.returns, strict=True)))
    flag = condition.returns[0].type
    goes_on = Value(flag)
    condition = Region((*condition.args, goes_on), (), (goes_on,))
    body = Region((*body.args, Value(flag)), body.ops + next_test.ops, body.returns + next_test.returns)
    loop = loop.with_operands(loop.operands + first_test.returns).with_results((*loop.results, Value(flag)))
    return first_test.ops, loop.with_regions([condition, body])


def _clone(region: Region, copies: dict[Value, Value]) -> Region:
    """A copy with values of its own, except where `copies` already has one to stand for a value."""
    args = tuple(copies.setdefault(arg, replace(arg)) for arg in region.args)
    ops = []
    for op in region.ops:
        operands = tuple(copies.get(value, value) for value in op.operands)
        regions = tuple(_clone(inner, copies) for inner in op.regions)
        results = tuple(map(replace, op.results))
        copies.update(zip(op.results, results, strict=True))
        ops.append(Op(op.name, operands, results, op.attrs, regions, op.location))
    return Region(args, tuple(ops), tuple(copies.get(value, value) for value in region.returns))
