"""Move collectives from one trip of a scan into another, by way of new carries.

Nothing inside a trip can hide its first gathers, or its last reductions. So a gather that needs only the counter is
*prefetched* by the trip before, and by a prologue for the first trip. A reduction whose result is only stacked is
*deferred* to the trip after, and to an epilogue for the last.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.loops import Carry, body_of, carries_of
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.schedule.tasks import Tasks, is_reduction


class CounterCode:
    """The values of a scan's body that follow from the counter and from what is around the loop, without an anchor."""

    def __init__(self, tasks: Tasks) -> None:
        _, *carries = tasks.region.args
        self._body = tasks.region
        self._others = set(carries)
        for op in tasks.region.ops:
            if op in tasks.anchors or op.name in traits.NONDETERMINISTIC or not all(map(self.has, op.operands)):
                self._others.update(op.results)

    def has(self, value: Value) -> bool:
        return value not in self._others

    def emit(self, b: TileBuilder, values: Sequence[Value], counter: Value) -> list[Value]:
        """Append the ops that give `values` for another value of the counter."""
        return _emit_again(b, self._body, values, {self._body.args[0]: counter})


def ops_that_give(region: Region, values: Iterable[Value]) -> list[Op]:
    """Their producers and all that those need, in the region's order."""
    needed = set(values)
    backwards = []
    for op in reversed(region.ops):
        if not needed.isdisjoint(op.results):
            backwards.append(op)
            needed.update(op.inputs)
    return backwards[::-1]


def _emit_again(b: TileBuilder, body: Region, values: Sequence[Value], arguments: Mapping[Value, Value]) -> list[Value]:
    """Append the ops of `body` that give `values`, with others in the place of its `arguments`."""
    names = _copy_ops(b, ops_that_give(body, values), dict(arguments))
    return [names.get(value, value) for value in values]


def prefetchable(tasks: Tasks) -> list[Op]:
    """In the order in which they are needed."""
    code = CounterCode(tasks)
    return [op for op in tasks.on_link if all(map(code.has, op.operands))]


def prefetch(b: TileBuilder, scan: Op, early: Collection[Op]) -> Op:
    """The scan with the ops `early` a trip ahead, and their prologue in `b`. What the last trip fetches is not used.

    Whatever else they need is computed twice, and must be light.
    """
    start, _, step, *inits = scan.operands
    body = body_of(scan)
    rest = without_dead_ops(body.with_ops(op for op in body.ops if op not in early))
    used = set(rest.returns).union(*(op.inputs for op in rest.ops))
    fetched = [value for op in early for value in op.results if value in used]
    inner = b.nested()
    next_arguments = dict(zip(body.args, (inner.advance(body.args[0], step), *body.returns), strict=True))
    following = _emit_again(inner, body, fetched, next_arguments)
    first = _emit_again(b, body, fetched, dict(zip(body.args, (start, *inits), strict=True)))
    rotated = Region((*body.args, *fetched), (*rest.ops, *inner.ops), (*body.returns, *following))
    return _with_more_carries(scan, first, rotated)


class Tail(NamedTuple):
    """Ops that reduce what a trip has computed, and write it into the stacks `carries`. Nothing else needs them."""

    ops: list[Op]
    carries: list[Carry]


def deferrable(scan: Op, tasks: Tasks) -> dict[Op, Tail]:
    """The reductions that start a tail, in order."""
    body = tasks.region
    code = CounterCode(tasks)
    users: dict[Value, list[Op]] = defaultdict(list)
    for op in body.ops:
        for value in op.inputs:
            users[value].append(op)
    returned = Counter(body.returns)
    writes = {}
    for carry in carries_of(scan):
        write = tasks.producers.get(carry.next)
        is_unread = users[carry.argument] == [write] and not users[carry.next] and returned[carry.next] == 1
        if write and is_unread and not returned[carry.argument] and _only_stacks(write, carry, code):
            writes[write] = carry
    tails: dict[Op, Tail] = {}
    taken: set[Op] = set()
    for op in filter(is_reduction, tasks.on_link):
        ops = None if op in taken else _descendants(op, users, tasks)
        if ops and all(other in writes or returned.keys().isdisjoint(other.results) for other in ops):
            tails[op] = Tail(ops, [writes[other] for other in ops if other in writes])
            taken.update(ops)
    return tails


def _only_stacks(write: Op, carry: Carry, code: CounterCode) -> bool:
    """Whether it replaces a slice of the carry, at a place that the counter decides."""
    is_update = write.name in traits.UPDATES_IN_PLACE and not write.regions and write.operands[0] is carry.argument
    return is_update and all(map(code.has, write.operands[2:]))


def _descendants(op: Op, users: Mapping[Value, Sequence[Op]], tasks: Tasks) -> list[Op] | None:
    """With `op` itself. None if an anchor is among them."""
    found = {op: None}
    pending = [op]
    for current in pending:
        fresh = [user for value in current.results for user in users.get(value, ()) if user not in found]
        if not tasks.anchors.isdisjoint(fresh):
            return None
        found.update(dict.fromkeys(fresh))
        pending += fresh
    return list(found)


def defer(b: TileBuilder, scan: Op, tasks: Tasks, tails: Iterable[Tail]) -> None:
    """Append the scan with `tails` a trip behind, and their epilogue.

    The first trip has nothing to reduce. It reduces zeros, and writes them where the second trip then writes for it.
    """
    body = tasks.region
    counter = body.args[0]
    code = CounterCode(tasks)
    late = {op for tail in tails for op in tail.ops}
    ops = [op for op in body.ops if op in late]
    stacks = [carry for carry in carries_of(scan) if tasks.producers.get(carry.next) in late]
    own = {value for op in ops for value in op.results} | {carry.argument for carry in stacks}
    inputs = [value for value in dict.fromkeys(value for op in ops for value in op.operands) if value not in own]
    derived = [value for value in inputs if code.has(value)]
    carried = [value for value in inputs if not code.has(value)]

    def emit_tails(b: TileBuilder, held: Sequence[Value], arrays: Sequence[Value]) -> list[Value]:
        """`held` are the counter and the carried values of the trip before."""
        names = dict(zip(derived, code.emit(b, derived, held[0]), strict=True))
        names.update(zip(carried, held[1:], strict=True))
        names.update(zip([carry.argument for carry in stacks], arrays, strict=True))
        names = _copy_ops(b, ops, names)
        return [names[carry.next] for carry in stacks]

    inner = b.nested()
    held = [Value(value.type) for value in (counter, *carried)]
    written = emit_tails(inner, held, [carry.argument for carry in stacks])
    returned = dict(zip([carry.next for carry in stacks], written, strict=True))
    returns = (*(returned.get(value, value) for value in body.returns), counter, *carried)
    new_body = Region((*body.args, *held), (*inner.ops, *(op for op in body.ops if op not in late)), returns)

    inits = [scan.operands[0], *(b.full(0, value.type) for value in carried)]
    unfinished = {carry.result: Value(carry.result.type) for carry in stacks}
    scan = scan.with_results(unfinished.get(result, result) for result in scan.results)
    scan = _with_more_carries(scan, inits, without_dead_ops(new_body))
    b.ops.append(scan)
    first = len(b.ops)
    finished = emit_tails(b, scan.results[-len(held) :], list(unfinished.values()))
    originals = dict(zip(finished, unfinished, strict=True))
    b.ops[first:] = [op.with_results(originals.get(value, value) for value in op.results) for op in b.ops[first:]]


def _with_more_carries(scan: Op, inits: Sequence[Value], body: Region) -> Op:
    assert len(body.args) == len(body_of(scan).args) + len(inits)
    results = (*scan.results, *(Value(init.type) for init in inits))
    return scan.with_operands((*scan.operands, *inits)).with_results(results).with_regions([body])


def _copy_ops(b: TileBuilder, ops: Iterable[Op], names: dict[Value, Value]) -> dict[Value, Value]:
    """Append copies that keep their causes. `names` has what stands for each value, and gets the new ones."""
    for op in ops:
        operands = [names.get(value, value) for value in op.operands]
        results = [Value(value.type, value.known) for value in op.results]
        b.ops.append(op.with_operands(operands).with_results(results))
        names.update(zip(op.results, results, strict=True))
    return names
