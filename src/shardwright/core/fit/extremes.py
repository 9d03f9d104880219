"""The gradient of a maximum looks for the elements that equal it.

An operand that is computed again may differ in its last bits, if it is split or fused in another way. Then none would
equal the maximum that was kept, and the gradient would be 0 or NaN. So both must come from the same copy.
"""

from __future__ import annotations

from collections.abc import Mapping

from shardwright.core.ir import Op, Value, traits
from shardwright.core.ir.types import is_float

# From an operand to its maximum, and on through a few broadcasts and reshapes.
_MAX_OPS_BETWEEN = 6


def ops_between(test: Op, producers: Mapping[Value, Op]) -> list[Op]:
    """If `test` compares floats of which one is made of the other: the ops that make it. Otherwise none."""
    if len(test.operands) != 2 or len(test.results) != 1 or test.result.dtype != "i1":
        return []
    first, second = test.operands
    if not is_float(first.dtype) or first.known is not None or second.known is not None:
        return []
    return _path(first, second, producers) or _path(second, first, producers)


def _path(source: Value, extreme: Value, producers: Mapping[Value, Op]) -> list[Op]:
    """One op that computes, between others that only copy."""
    sources = {source, *(op.operands[0] for op in _copies_behind(source, producers))}
    copies = _copies_behind(extreme, producers)
    maker = producers.get(copies[-1].operands[0] if copies else extreme)
    return [*copies, maker] if maker and not sources.isdisjoint(maker.operands) else []


def _copies_behind(value: Value, producers: Mapping[Value, Op]) -> list[Op]:
    copies: list[Op] = []
    while len(copies) < _MAX_OPS_BETWEEN and (op := producers.get(value)):
        if op.name not in traits.COPIES_ELEMENTS or len(op.operands) != 1:
            break
        copies.append(op)
        value = op.operands[0]
    return copies
