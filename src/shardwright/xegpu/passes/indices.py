"""A kernel's indices as linear sums of unknowns, so that the offsets of two accesses can be compared."""

from __future__ import annotations

from shardwright.core.ir import Op, Value
from shardwright.core.ir.program import walk_all
from shardwright.mlir.asm.builder import Extent
from shardwright.mlir.asm.literals import constant_array
from shardwright.xegpu.kernel import defining_ops

# A value about which nothing is known; a loop, which stands for the number of its trip; or None, which stands for 1.
Unknown = Value | Op | None
LinearSum = dict[Unknown, int]  # the factor of each unknown


def _add(x: LinearSum, y: LinearSum) -> LinearSum:
    total = {unknown: x.get(unknown, 0) + y.get(unknown, 0) for unknown in x | y}
    return {unknown: factor for unknown, factor in total.items() if factor}


def _scale(x: LinearSum, by: int) -> LinearSum:
    return {unknown: factor * by for unknown, factor in x.items() if factor * by}


def _as_constant(x: LinearSum) -> int | None:
    return x.get(None, 0) if x.keys() <= {None} else None


def _constant_value(op: Op) -> int:
    return int(constant_array(op.attr("value")))


class IndexSums:
    def __init__(self, kernel: Op) -> None:
        self._definitions = defining_ops(kernel)
        self._sums: dict[Value, LinearSum] = {}
        for op in walk_all(kernel):
            if op.name == "scf.for":
                self._learn_loop(op)
            elif len(op.results) == 1 and op.result.dtype == "index" and not op.result.type.kind:
                self._sums[op.result] = self._evaluate(op)

    def of(self, index: Extent) -> LinearSum:
        if isinstance(index, int):
            return {None: index}
        return self._sums.get(index, {index: 1})

    def _evaluate(self, op: Op) -> LinearSum:
        if op.name == "arith.constant":
            return self.of(_constant_value(op))
        if op.name in ("arith.addi", "arith.subi"):
            x, y = map(self.of, op.operands)
            return _add(x, y if op.name == "arith.addi" else _scale(y, -1))
        if op.name == "arith.muli":
            x, y = map(self.of, op.operands)
            for scaled, other in ((x, y), (y, x)):
                factor = _as_constant(other)
                if factor is not None:
                    return _scale(scaled, factor)
        return {op.result: 1}

    def _learn_loop(self, loop: Op) -> None:
        """The counter, and each carry that grows by a constant, is its first value plus a multiple of the trip."""
        (body,) = loop.regions
        low, _, step, *inits = loop.operands
        increments = [step, *map(self._increment, body.args[1:], body.returns)]
        for arg, first, increment in zip(body.args, (low, *inits), increments, strict=True):
            constant = None if increment is None else _as_constant(self.of(increment))
            if constant is not None:
                self._sums[arg] = _add(self.of(first), {loop: constant})

    def _increment(self, carry: Value, next_carry: Value) -> Extent | None:
        """What a trip adds to a carry, if that is all that it does."""
        if next_carry is carry:
            return 0
        op = self._definitions.get(next_carry)
        if not op or op.name != "arith.addi" or op.operands[0] is not carry or carry.type.kind:
            return None
        added = op.operands[1]
        # A constant inside the loop has no sum yet.
        definition = self._definitions.get(added)
        return _constant_value(definition) if definition and definition.name == "arith.constant" else added
