"""Put the ops that came from a marked call back into a function, since XLA looks for such marks on calls.

What involves other devices stays outside, so a call whose inside had to be resharded becomes several. Marked calls may
nest: `depth` is the number of them that lie around a region already.
"""

from __future__ import annotations

from shardwright.core.ir import Attrs, Op, Program, Region, Value
from shardwright.core.ir.collectives import COLLECTIVES
from shardwright.core.ir.program import walk_all
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.marks import CALLS

_INVOLVE_OTHER_DEVICES = {*COLLECTIVES, "sw.axis_index"}


def outline_marked_calls(program: Program) -> Program:
    if not any(op.attr(CALLS) for op in program.body.walk()):
        return program
    functions = list(program.functions)
    body = _outline(program.body, 0, functions)
    return Program(body, program.name, tuple(functions))


def _outline(region: Region, depth: int, functions: list[tuple[str, Region]]) -> Region:
    """The region with calls in place of its marked ops. Their functions are appended to `functions`."""
    used_later = set(region.returns)
    backwards = []
    for group in reversed(_group_by_call(region.ops, depth)):
        first = group[0]
        marks = _call_marks(first, depth)
        if marks is None:
            op = first.map_control_flow(lambda inner: _outline(inner, depth, functions))
        else:
            results = tuple(value for member in group for value in member.results if value in used_later)
            operands, body = _make_function(group, results)
            body = _outline(body, depth + 1, functions)
            name = f"marked_{len(functions)}"
            functions.append((name, body))
            op = Op("func.call", operands, results, (("callee", f"@{name}"), *marks), (), first.location)
        used_later.update(op.inputs)
        backwards.append(op)
    return region.with_ops(reversed(backwards))


def _call_marks(op: Op, depth: int) -> Attrs | None:
    """The attributes of the call that the op goes into, or None if it stays outside."""
    calls = op.attr(CALLS, ())
    if len(calls) <= depth or any(inner.name in _INVOLVE_OTHER_DEVICES for inner in walk_all(op)):
        return None
    return calls[depth]


def _group_by_call(ops: tuple[Op, ...], depth: int) -> list[list[Op]]:
    """Consecutive ops of one call together, and each other op alone.

    An op that stays outside is moved ahead of the open group if it can be, so that it does not cut the call in two.
    """
    groups: list[list[Op]] = []
    open_group: list[Op] = []
    open_results: set[Value] = set()
    for op in ops:
        marks = _call_marks(op, depth)
        can_go_ahead = marks is None and open_results.isdisjoint(op.inputs) and not op.has_effects
        if open_group and not can_go_ahead and marks != _call_marks(open_group[0], depth):
            groups.append(open_group)
            open_group = []
            open_results = set()
        if marks is None:
            groups.append([op])
        else:
            open_group.append(op)
            open_results.update(op.results)
    return [*groups, open_group] if open_group else groups


def _make_function(ops: list[Op], results: tuple[Value, ...]) -> tuple[tuple[Value, ...], Region]:
    """The operands of a call that replaces `ops`, and its function, which makes its own constants."""
    body = Region((), tuple(ops), results)
    b = StableHloBuilder()
    args: dict[Value, Value] = {}
    constants: dict[Value, Value] = {}
    for value in body.captures():
        if value.known is None:
            args[value] = Value(value.type)
        else:
            constants[value] = b.full(value.known, value.type)
    body = body.renamed(args | constants)
    return tuple(args), Region(tuple(args.values()), (*b.ops, *body.ops), body.returns)
