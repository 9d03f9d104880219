"""The two kinds of loop.

A counted loop is an `sw.scan`, whatever front end it came from:

    results = sw.scan(start, stop, step, *inits) { body(counter, *carries) -> carries }

The counter runs from `start` while it is below `stop`, and `step` is positive. The attribute `sw.trips` has the number
of trips, if that is known before the program runs. An op in the body that reads a slice of an array, or writes one, at
a place that changes only with the counter, has the attribute `sw.scanned`. `Scan` sorts the loop's values by
these roles.

Any other loop is an `sw.while`:

    results = sw.while(*inits) { condition(*carries) -> goes_on }, { body(*carries) -> carries }

It is *independent*, and has the attribute `sw.independent`, if its last carry has a flag for each row of the others,
the body changes only rows whose flag is true, and the condition is one reduction that asks whether any is.

One with the attribute `sw.overflow` only takes what did not fit a fixed capacity, and is expected to run no trip.

In both, a value that no trip changes is no carry: the regions use it from around the loop.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from shardwright.core.ir.program import Op, Region, Value

TRIPS = "sw.trips"
INDEPENDENT = "sw.independent"
OVERFLOW = "sw.overflow"
SCANNED = "sw.scanned"
# The values of SCANNED. Either op has the whole array as its first operand, and a write has the slice as its second.
READS_SLICE = "input"
WRITES_SLICE = "output"

BOUNDS = 3  # the operands of a scan that come before its inits


class Carry(NamedTuple):
    """One value that is handed from trip to trip. All of these have one type, and get one sharding."""

    init: Value
    argument: Value  # of the body
    next: Value  # what the body returns for it
    result: Value
    tested: tuple[Value, ...]  # the argument of the condition, if the loop has one


def body_of(loop: Op) -> Region:
    return loop.regions[-1]


def carries_of(loop: Op) -> list[Carry]:
    """Those of an `sw.while` or an `sw.scan`, with a scan's stacked outputs among them."""
    body = body_of(loop)
    if loop.name == "sw.scan":
        columns = zip(loop.operands[BOUNDS:], body.args[1:], body.returns, loop.results, strict=True)
        return [Carry(*column, ()) for column in columns]
    rows = zip(loop.operands, body.args, body.returns, loop.results, loop.regions[0].args, strict=True)
    return [Carry(init, argument, following, result, (tested,)) for init, argument, following, result, tested in rows]


class SlicedInput(NamedTuple):
    """An array from around the loop of which each trip reads a slice, as of a stack of layers."""

    stack: Value
    slice: Value


class StackedOutput(NamedTuple):
    """An array of which each trip writes a slice, and which no trip reads."""

    carry: Carry
    slice: Value


@dataclass(frozen=True)
class Scan:
    """The values of an `sw.scan`, by their roles."""

    counter: Value
    carries: list[Carry]
    inputs: list[SlicedInput]
    outputs: list[StackedOutput]
    invariants: list[Value]  # what the body uses from around the loop, apart from the stacks of `inputs`

    @staticmethod
    def of(loop: Op) -> Scan:
        body = body_of(loop)
        captured = dict.fromkeys(body.captures())
        reads = [op for op in body.walk() if op.attr(SCANNED) == READS_SLICE]
        inputs = [SlicedInput(op.operands[0], op.result) for op in reads if op.operands[0] in captured]
        stacks = {sliced.stack for sliced in inputs}
        written = {op.operands[0]: op.operands[1] for op in body.ops if op.attr(SCANNED) == WRITES_SLICE}
        every = carries_of(loop)
        return Scan(
            counter=body.args[0],
            carries=[carry for carry in every if carry.argument not in written],
            inputs=inputs,
            outputs=[StackedOutput(carry, written[carry.argument]) for carry in every if carry.argument in written],
            invariants=[value for value in captured if value not in stacks],
        )
