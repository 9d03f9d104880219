"""Bounds on the numbers that a program makes of constants, loop counters and whole numbers.

A value that has bounds holds no infinity and no NaN. They are safe and not tight: their use is to show that a factor
is finite, or that a divisor is not zero.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from itertools import product
from typing import NamedTuple

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.loops import BOUNDS, TRIPS, body_of, carries_of
from shardwright.core.ir.types import is_float, is_integer, limits
from shardwright.stablehlo.rules.views import view_of

# Each is monotonic in either operand, so its extremes lie at the corners. For a division, if the divisor has one sign.
_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "stablehlo.add": operator.add,
    "stablehlo.subtract": operator.sub,
    "stablehlo.multiply": operator.mul,
    "stablehlo.divide": operator.truediv,
    "stablehlo.maximum": max,
    "stablehlo.minimum": min,
}
_KEEP_NUMBERS = {"stablehlo.broadcast_in_dim", "stablehlo.reshape", "stablehlo.convert", "sw.copy"}
_ROUNDING_ULPS = 4  # A GPU's division is off by up to two.


class Interval(NamedTuple):
    low: float
    high: float

    @property
    def has_zero(self) -> bool:
        return self.low <= 0 <= self.high


class Bounds:
    """Those of the values of a region, and of the loops and branches in it."""

    def __init__(self, region: Region) -> None:
        self._intervals: dict[Value, Interval] = {}
        for op in region.walk():
            if op.name == "sw.scan":
                self._bound_counters(op)
            elif len(op.results) == 1 and op.result.known is None:
                self._record(op.result, self._extremes(op))

    def of(self, value: Value) -> Interval | None:
        """None if nothing is known."""
        if value.known is not None:
            is_finite = isinstance(value.known, int | float) and math.isfinite(value.known)
            return Interval(value.known, value.known) if is_finite else None
        if value in self._intervals:
            return self._intervals[value]
        if not value.rank and is_integer(value.dtype):
            return Interval(int(limits(value.dtype).min), int(limits(value.dtype).max))
        return Interval(0, 1) if not value.rank and value.dtype == "i1" else None

    def _extremes(self, op: Op) -> Iterable[float]:
        """Numbers among which are the least and the greatest of the exact result. None at all, if it has no bounds."""
        if op.name == "stablehlo.iota":
            return 0, op.result.shape[op.attr("iota_dimension")]
        if op.name == "stablehlo.constant":
            return op.attr("value").values or ()
        if op.name in _KEEP_NUMBERS or (op.name == "stablehlo.dynamic_slice" and not view_of(op, 0).has_gaps):
            return self.of(op.operands[0]) or ()
        if op.name not in _ARITHMETIC:
            return ()
        left, right = map(self.of, op.operands)
        if not left or not right or (op.name == "stablehlo.divide" and right.has_zero):
            return ()
        return [_ARITHMETIC[op.name](*corner) for corner in product(left, right)]

    def _bound_counters(self, loop: Op) -> None:
        """The loop's own counter, and each carry to which every trip adds a positive constant."""
        trips = loop.attr(TRIPS)
        if trips is None:
            return
        body = body_of(loop)
        start, stop, _ = map(self.of, loop.operands[:BOUNDS])
        if start and stop:
            self._record(body.args[0], (start.low, stop.high))
        additions = {op.result: op.operands for op in body.ops if op.name == "stablehlo.add"}
        for carry in carries_of(loop):
            terms = additions.get(carry.next, ())
            steps = [term.known for term in terms if term is not carry.argument]
            first = self.of(carry.init)
            if first and len(steps) == 1 and isinstance(steps[0], int | float) and steps[0] > 0:
                # Rounding at most doubles a step.
                self._record(carry.argument, (first.low, first.high + 2 * trips * steps[0]))

    def _record(self, value: Value, extremes: Iterable[float]) -> None:
        """Allow for rounding to the value's type. What may overflow it has no bounds."""
        numbers = list(extremes)
        dtype = value.dtype
        if not numbers or not (is_float(dtype) or is_integer(dtype)) or not all(map(math.isfinite, numbers)):
            return
        info = limits(dtype)
        if is_integer(dtype):
            interval = Interval(math.floor(min(numbers)), math.ceil(max(numbers)))
        else:
            interval = Interval(min(numbers) - _slack(min(numbers), dtype), max(numbers) + _slack(max(numbers), dtype))
        if float(info.min) <= interval.low and interval.high <= float(info.max):
            self._intervals[value] = interval


def _slack(number: float, dtype: str) -> float:
    """How far rounding may move it, or flushing a subnormal to zero."""
    info = limits(dtype)
    return abs(number) * _ROUNDING_ULPS * float(info.eps) + float(info.tiny)
