"""What can be told of an index tensor from the ops that make it."""

from __future__ import annotations

import numpy as np

from shardwright.ir import Op, Value
from shardwright.ir.types import bits, is_integer


class Indices:
    def __init__(self, makers: dict[Value, Op]) -> None:
        self.makers = makers

    def _maker(self, value: Value) -> tuple[str, Op]:
        op = self.makers.get(value, Op("", (), ()))
        return op.name.removeprefix("stablehlo."), op

    def constant(self, value: Value) -> np.ndarray | None:
        """The elements of a small tensor that is put together from literals."""
        name, op = self._maker(value)
        if value.known is not None or not value.type.size:
            return np.full(value.shape, value.known or 0, object)
        if name == "constant" and op.attr("value").values:
            return op.attr("value").array()
        if name in ("concatenate", "reshape"):
            parts = [part for operand in op.operands if (part := self.constant(operand)) is not None]
            if len(parts) == len(op.operands):
                return (
                    np.concatenate(parts, op.attr("dimension"))
                    if name == "concatenate"
                    else parts[0].reshape(value.shape)
                )
        return None

    def part(self, value: Value, vector: int, j: int) -> Value | None:
        """Component `j` of the index vectors, if they were concatenated from their components."""
        name, op = self._maker(value)
        if name == "concatenate" and op.attr("dimension") == vector and all(v.shape[vector] == 1 for v in op.operands):
            return op.operands[j]
        return None

    def counts_along(self, value: Value, vector: int, j: int) -> int | None:
        """The dimension whose own index component `j` equals, if there is one."""
        part = self.part(value, vector, j)
        return self._iota(part) if part else None

    def _iota(self, value: Value) -> int | None:
        name, op = self._maker(value)
        if not is_integer(value.dtype) or bits(value.dtype) < 32:
            return None
        if name == "iota":
            return op.attr("iota_dimension")
        if name == "select":  # JAX wraps negative indices round, and an iota has none.
            test, compare = self._maker(op.operands[0])
            negative = (
                test == "compare" and "LT" in compare.attr("comparison_direction") and compare.operands[1].known == 0
            )
            return self._iota(op.operands[2]) if negative and compare.operands[0] is op.operands[2] else None
        if name not in ("convert", "broadcast_in_dim", "reshape") or (dim := self._iota(op.operands[0])) is None:
            return None
        old = op.operands[0].shape
        if name == "broadcast_in_dim":
            return op.attr("broadcast_dimensions")[dim] if old[dim] > 1 else None
        before, after = ([d for d, size in enumerate(shape) if size != 1] for shape in (old, value.shape))
        same = [old[d] for d in before] == [value.shape[d] for d in after]
        return after[before.index(dim)] if same and dim in before else None
