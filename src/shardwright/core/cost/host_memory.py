"""Which values lie in the host's memory. The same holds of a program for one device and of a per-device program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from shardwright.core.ir import Builder, Op, Region, Value
from shardwright.core.ir.program import COPYING, DEVICE
from shardwright.stablehlo.marks import runs_on_host


def on_host(body: Region, placed: Iterable[Value]) -> set[Value]:
    """`placed` are the arguments that come in there. As in XLA, what is copied from such a value stays there too."""
    ops = list(body.walk())
    pending = [*placed, *(op.result for op in ops if op.name == "sw.place" and op.attr("memory") != DEVICE)]
    pending += _inside_host_calls(body, ops)
    found = set(pending)
    followers: dict[Value, list[Value]] = defaultdict(list)
    for op in ops if pending else ():
        for source, follower in _copies(op):
            followers[source].append(follower)
    for value in pending:
        fresh = [follower for follower in followers[value] if follower not in found]
        found.update(fresh)
        pending += fresh
    return found


def with_results_placed(body: Region, from_host: Iterable[int], memories: Mapping[int, str]) -> Region:
    """Each result ends in the kind of memory that `memories` has for it, or else in the device's."""
    b, host = Builder(), on_host(body, [body.args[i] for i in from_host])
    returns = []
    for i, value in enumerate(body.returns):
        memory = memories.get(i, DEVICE)
        returns.append(value if (value in host) == (memory != DEVICE) else b.place(value, memory))
    return Region(body.args, (*body.ops, *b.ops), tuple(returns))


def _inside_host_calls(body: Region, ops: list[Op]) -> list[Value]:
    computed = [value for op in ops if op.attrs and runs_on_host(op) for value in op.results]
    if not computed:
        return []
    leaving = {value for op in ops if op.name != "sw.place" and not runs_on_host(op) for value in op.operands}
    return [value for value in computed if value not in leaving and value not in body.returns]


def _copies(op: Op) -> Iterator[tuple[Value, Value]]:
    """Pairs of which the second lies on the host if the first does."""
    if op.name == "stablehlo.while":
        cond, body = op.regions
        for carry in zip(op.operands, cond.args, body.args, body.returns, op.results, strict=True):
            yield from ((a, b) for a in carry for b in carry)
    elif op.name == "stablehlo.case":
        for branch in op.regions:
            yield from zip(branch.returns, op.results, strict=True)
    elif op.name in ("sw.copy", "stablehlo.optimization_barrier"):
        yield from zip(op.operands, op.results, strict=True)
    elif op.name == "stablehlo.dynamic_update_slice":
        yield from ((op.operands[0], op.result), (op.operands[1], op.result), (op.result, op.operands[0]))
    elif op.name in COPYING and op.name != "stablehlo.select":
        yield from ((op.operands[0], result) for result in op.results)
