"""Put the ops that came from a marked call back into a function, since XLA looks for such marks on calls.

What involves other devices stays outside, so a call whose inside had to be resharded becomes several.
"""

from __future__ import annotations

from dataclasses import replace

from shardwright.core.ir import Attrs, Op, Program, Region, Value
from shardwright.core.ir.collectives import COLLECTIVES
from shardwright.core.ir.program import CONTROL_FLOW, everything
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.marks import CALLS


def outlined(program: Program) -> Program:
    if not any(op.attr(CALLS) for op in program.body.walk()):
        return program
    functions = list(program.functions)
    return Program(_outlined(program.body, 0, functions), program.name, tuple(functions))


def _call_of(op: Op, depth: int) -> Attrs | None:
    calls = op.attr(CALLS, ())
    if len(calls) <= depth or any(inner.name in (*COLLECTIVES, "sw.axis_index") for inner in everything(op)):
        return None
    return calls[depth]


def _runs(ops: tuple[Op, ...], depth: int) -> list[list[Op]]:
    """Consecutive ops of one call, and other ops one by one. One of those that need not end a run goes ahead of it."""
    runs: list[list[Op]] = []
    current: list[Op] = []
    made: set[Value] = set()
    for op in ops:
        call = _call_of(op, depth)
        if call is None and made.isdisjoint(op.inputs) and not op.has_effects:
            runs.append([op])
            continue
        if current and call != _call_of(current[0], depth):
            runs.append(current)
            current, made = [], set()
        if call is None:
            runs.append([op])
        else:
            current.append(op)
            made.update(op.results)
    return [*runs, current] if current else runs


def _outlined(region: Region, depth: int, functions: list[tuple[str, Region]]) -> Region:
    """`depth` calls lie around the region already."""
    needed = set(region.returns)
    backwards = []
    for run in reversed(_runs(region.ops, depth)):
        op = run[0]
        if (attrs := _call_of(op, depth)) is not None:
            results = tuple(value for inner in run for value in inner.results if value in needed)
            operands, body = _closed(run, results)
            body = _outlined(body, depth + 1, functions)
            functions.append((f"marked_{len(functions)}", body))
            op = Op("func.call", operands, results, (("callee", f"@{functions[-1][0]}"), *attrs), (), op.location)
        elif op.name in CONTROL_FLOW:
            op = op.with_regions(_outlined(inner, depth, functions) for inner in op.regions)
        needed.update(op.inputs)
        backwards.append(op)
    return replace(region, ops=tuple(reversed(backwards)))


def _closed(ops: list[Op], results: tuple[Value, ...]) -> tuple[tuple[Value, ...], Region]:
    """What `ops` take from outside, and their function. It makes its own constants."""
    b, body = StableHloBuilder(), Region((), tuple(ops), results)
    used = body.captures()
    operands = tuple(value for value in used if value.known is None)
    names = {value: Value(value.type) if value.known is None else b.full(value.known, value.type) for value in used}
    body = body.renamed(names)
    return operands, Region(tuple(names[value] for value in operands), (*b.ops, *body.ops), body.returns)
