"""Let partial sums pass through the conversions, scalings and writes that lie on the way to an addition.

In `total + grad.astype(f32) / (i + 1)` each device can add up its own terms of the gradient, and one reduction serves
all microbatches. Three kinds of op are linear only under a condition, and get the attribute `sw.linear` here:

- A conversion that keeps every number. One that rounds would round each term, and terms that cancel would be lost.
- A scaling by a number that is not a constant, if it is finite. Otherwise terms of both signs would add up to NaN.
- The write of a slice, by which a scan over layers stacks their gradients.

They get it only if their result is *summed*: all that is ever done with it, or with a copy of it, is to add it to
something. So data that is only moved keeps its bits, and no other op has more options for the search to try.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.loops import carries_of
from shardwright.core.ir.program import CONTROL_FLOW, LOOPS
from shardwright.core.ir.types import is_float, limits
from shardwright.stablehlo.rewrites.bounds import Bounds
from shardwright.stablehlo.rules.elementwise import LINEAR_IN
from shardwright.stablehlo.rules.regions import reduction_of
from shardwright.stablehlo.rules.views import view_of

_SCALINGS = ("stablehlo.multiply", "stablehlo.divide")

# For the result of each op that is linear under a condition, the positions of the operands in which it is.
_Linear = Mapping[Value, tuple[int, ...]]


def mark_accumulation(region: Region) -> Region:
    bounds = Bounds(region)
    linear = {op.result: positions for op in region.walk() if (positions := _linear_positions(op, bounds))}
    unsummed = _unsummed_values(region, linear)
    return _marked(region, {value: positions for value, positions in linear.items() if value not in unsummed})


def _marked(region: Region, linear: _Linear) -> Region:
    ops = []
    for op in region.ops:
        if op.regions:
            op = op.map_control_flow(lambda inner: _marked(inner, linear))
        elif op.results and op.results[0] in linear and not _scales_by_a_constant(op):
            op = op.with_attrs({LINEAR_IN: linear[op.result]})
        ops.append(op)
    return region.with_ops(ops)


def _scales_by_a_constant(op: Op) -> bool:
    """Its rule sees to that, wherever it stands."""
    return op.name in _SCALINGS and any(operand.known is not None for operand in op.operands)


def _linear_positions(op: Op, bounds: Bounds) -> tuple[int, ...]:
    if op.name == "stablehlo.convert":
        return (0,) if _holds_every_number(op.result.dtype, op.operands[0].dtype) else ()
    if op.name == "stablehlo.dynamic_update_slice":
        return () if view_of(op, 1).fill else (0, 1)
    if op.name not in _SCALINGS or not is_float(op.result.dtype):
        return ()
    left, right = map(bounds.of, op.operands)
    if op.name == "stablehlo.divide":
        return (0,) if right and not right.has_zero else ()
    if right:
        return (0,)
    return (1,) if left else ()


def _holds_every_number(wide: str, narrow: str) -> bool:
    """A sum of narrow integers wraps round, so a wider one would not do.

    >>> [narrow for narrow in ("f8E5M2", "f16", "bf16", "f32", "i8") if _holds_every_number("bf16", narrow)]
    ['f8E5M2', 'bf16']
    """
    if wide == narrow or not (is_float(wide) and is_float(narrow)):
        return wide == narrow
    new = limits(wide)
    old = limits(narrow)
    # Floats of fewer than 16 bits may lack infinities.
    return new.bits >= 16 and new.nmant >= old.nmant and new.maxexp >= old.maxexp and new.minexp <= old.minexp


def _unsummed_values(region: Region, linear: _Linear) -> set[Value]:
    """Those that are returned, or read by anything but an addition; and all that these are copied or scaled from."""
    sources: dict[Value, list[Value]] = defaultdict(list)
    pending = list(region.returns)
    for op in region.walk():
        if flows := list(_flows(op, linear)):
            for source, destination in flows:
                sources[destination].append(source)
        elif not _adds(op):
            pending += op.operands
    found = set(pending)
    for value in pending:
        fresh = [source for source in sources.pop(value, ()) if source not in found]
        found.update(fresh)
        pending += fresh
    return found


def _flows(op: Op, linear: _Linear) -> Iterator[tuple[Value, Value]]:
    """The pairs of values of which the op copies, converts or scales the first into the second."""
    if op.name in LOOPS:
        for carry in carries_of(op):
            yield from _each_to_each((carry.init, carry.next), (carry.argument, carry.result, *carry.tested))
    elif op.name in CONTROL_FLOW:
        for region in op.regions:
            yield from zip(region.returns, op.results, strict=True)
    elif op.name in ("sw.copy", "sw.barrier"):
        yield from zip(op.operands, op.results, strict=True)
    elif op.name in traits.COPIES_ELEMENTS or op.name == "stablehlo.negate":
        yield from _each_to_each(op.operands, op.results)
    elif op.results and op.results[0] in linear:
        yield from _each_to_each([op.operands[i] for i in linear[op.result]], op.results)


def _each_to_each(sources: Iterable[Value], destinations: tuple[Value, ...]) -> list[tuple[Value, Value]]:
    return [(source, destination) for source in sources for destination in destinations]


def _adds(op: Op) -> bool:
    if op.name in ("stablehlo.reduce", "stablehlo.scatter"):
        return reduction_of(op.regions[0], op.operands[: len(op.results)]) == "sum"
    return op.name in ("stablehlo.add", "stablehlo.subtract")
