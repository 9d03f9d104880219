"""Write ops of MLIR's own dialects, and work out index arithmetic where its operands are known."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from shardwright.core.ir import Builder, Region, Scalar, Type, Value
from shardwright.mlir.asm.literals import INDEX, make_constant
from shardwright.mlir.asm.syntax import assemble

# A size or an offset: a number, or a value of type index.
Extent = int | Value

_INDEX_OPERATORS = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divui": operator.floordiv,
    "remui": operator.mod,
}
# The second operand with which an op gives its first.
_RIGHT_IDENTITIES = {"addi": 0, "muli": 1, "divui": 1}


class OpBuilder(Builder):
    """Operands and attributes are given by their names in the op's `Syntax`."""

    def emit_value(self, name: str, type: Type, regions: Iterable[Region] = (), /, **given: object) -> Value:
        """Emit an op with one result, of `type`."""
        operands, attrs = assemble(name, given)
        (result,) = self.emit(name, operands, (type,), attrs, regions)
        return result

    def emit_effect(self, name: str, regions: Iterable[Region] = (), /, **given: object) -> None:
        """Emit an op without results."""
        operands, attrs = assemble(name, given)
        self.emit(name, operands, (), attrs, regions)

    def constant(self, value: Extent | Scalar, type: Type = INDEX) -> Value:
        """Return a number as a constant of `type`, which is emitted once. A value stays as it is."""
        if isinstance(value, Value):
            return value
        return self.once(
            (value, type), lambda: self.emit_value("arith.constant", type, value=make_constant(value, type))
        )

    def index_op(self, name: str, x: Extent, y: Extent) -> Extent:
        """Return the result of the arith op `name` on indices. The op is emitted only if that is not known."""
        if isinstance(x, int) and isinstance(y, int):
            return _INDEX_OPERATORS[name](x, y)
        if y == _RIGHT_IDENTITIES.get(name):
            return x
        if name == "addi" and x == 0:
            return y
        return self.once(
            (name, x, y), lambda: self.emit_value(f"arith.{name}", INDEX, x=self.constant(x), y=self.constant(y))
        )

    def index_value(self, name: str, x: Extent, y: Extent) -> Value:
        """Return the result of the arith op `name` on indices, as a value even if it is known."""
        return self.constant(self.index_op(name, x, y))

    def compare_integers(self, predicate: str, x: Value, y: Extent) -> Value:
        """Emit a comparison of integers."""
        return self.emit_value(
            "arith.cmpi", x.type.with_dtype("i1"), predicate=predicate, x=x, y=self.constant(y, x.type)
        )
