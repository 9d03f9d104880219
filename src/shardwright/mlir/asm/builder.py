"""Write ops of MLIR's own dialects."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

from shardwright.core.ir import Builder, Region, Scalar, Type, Value
from shardwright.mlir.asm.literals import INDEX, literal
from shardwright.mlir.asm.syntax import assembled

Extent = int | Value
_FOLDED = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "divui": operator.floordiv,
    "remui": operator.mod,
}


class OpBuilder(Builder):
    """Operands and attributes are given by their names in the op's `Syntax`."""

    def put(self, name: str, type: Type, regions: Iterable[Region] = (), /, **given: Any) -> Value:
        operands, attrs = assembled(name, given)
        return self.emit(name, operands, (type,), attrs, regions)[0]

    def number(self, value: Extent | Scalar, type: Type = INDEX) -> Value:
        if isinstance(value, Value):
            return value
        return self.once((value, type), lambda: self.put("arith.constant", type, value=literal(value, type)))

    def do(self, name: str, regions: Iterable[Region] = (), /, **given: Any) -> None:
        """An op without results."""
        operands, attrs = assembled(name, given)
        self.emit(name, operands, (), attrs, regions)

    def folded(self, name: str, x: Extent, y: Extent) -> Extent:
        """An arith op on indices, or its result if that is known."""
        if isinstance(x, int) and isinstance(y, int):
            return _FOLDED[name](x, y)
        if y == {"addi": 0, "muli": 1, "divui": 1}.get(name) or (name, x) == ("addi", 0):
            return y if x == 0 else x
        return self.once((name, x, y), lambda: self.put(f"arith.{name}", INDEX, x=self.number(x), y=self.number(y)))

    def arithmetic(self, name: str, x: Extent, y: Extent) -> Value:
        return self.number(self.folded(name, x, y))

    def test(self, predicate: str, x: Value, y: Extent) -> Value:
        return self.put("arith.cmpi", x.type.with_dtype("i1"), predicate=predicate, x=x, y=self.number(y, x.type))
