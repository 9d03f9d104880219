"""Which values lie in the host's memory. The same holds of a program for one device and of a per-device program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import permutations

from shardwright.core.ir import Builder, Op, Region, Value, traits
from shardwright.core.ir.loops import carries_of
from shardwright.core.ir.program import DEVICE, LOOPS

ON_HOST = "sw.on_host"  # an attribute of the ops that the user has the host compute


def values_on_host(body: Region, arguments: Iterable[int]) -> set[Value]:
    """`arguments` are the positions of those that come in there. What is copied from such a value stays there too."""
    ops = list(body.walk())
    pending = [body.args[i] for i in arguments]
    pending += [op.result for op in ops if op.name == "sw.place" and op.attr("memory") != DEVICE]
    pending += _inside_host_computations(body, ops)
    found = set(pending)
    if not found:
        return found
    copies_of: dict[Value, list[Value]] = defaultdict(list)
    for op in ops:
        for original, copy in _copies(op):
            copies_of[original].append(copy)
    for value in pending:
        fresh = [copy for copy in copies_of[value] if copy not in found]
        found.update(fresh)
        pending += fresh
    return found


def place_results(body: Region, host_arguments: Iterable[int], memories: Mapping[int, str]) -> Region:
    """Make each result end in the kind of memory that `memories` has for it, or else in the device's."""
    b = Builder()
    host = values_on_host(body, host_arguments)
    returns = []
    for i, value in enumerate(body.returns):
        memory = memories.get(i, DEVICE)
        is_there = (value in host) == (memory != DEVICE)
        returns.append(value if is_there else b.place(value, memory))
    return Region(body.args, (*body.ops, *b.ops), tuple(returns))


def _inside_host_computations(body: Region, ops: list[Op]) -> list[Value]:
    computed = [value for op in ops if op.attrs and op.attr(ON_HOST) for value in op.results]
    if not computed:
        return []
    on_device = [op for op in ops if op.name != "sw.place" and not op.attr(ON_HOST)]
    leaving = {value for op in on_device for value in op.operands} | set(body.returns)
    return [value for value in computed if value not in leaving]


def _copies(op: Op) -> Iterator[tuple[Value, Value]]:
    """Pairs of values of which the second lies on the host if the first does."""
    if op.name in LOOPS:
        for carry in carries_of(op):
            yield from permutations([carry.init, carry.argument, carry.next, carry.result, *carry.tested], 2)
    elif op.name in ("sw.case", "sw.manual"):
        for branch in op.regions:
            yield from zip(branch.returns, op.results, strict=True)
    elif op.name in ("sw.copy", "sw.barrier", "sw.to_manual", "sw.from_manual"):
        yield from zip(op.operands, op.results, strict=True)
    elif op.name not in traits.COPIES_ELEMENTS:
        return
    elif op.name in traits.UPDATES_IN_PLACE:
        whole, update = op.operands[:2]
        yield from ((whole, op.result), (update, op.result), (op.result, whole))
    elif op.name not in traits.ELEMENTWISE or len(op.operands) == 1:  # The host cannot select between tensors.
        yield from ((op.operands[0], result) for result in op.results)
