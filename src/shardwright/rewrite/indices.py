"""What can be told of an index tensor from the ops that make it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.ir import Op, Value
from shardwright.ir.types import bits, is_integer

_MAX_DEPTH = 16


class Ramp(NamedTuple):
    """Elements that are `start`, and `step` more for each place along `dim`."""

    start: int
    step: int = 0
    dim: int = -1

    def over(self, shape: Sequence[int]) -> range:
        size, step = (shape[self.dim], self.step) if self.step else (1, 1)
        return range(self.start, self.start + step * size, step)


class Indices:
    def __init__(self, makers: dict[Value, Op]) -> None:
        self.makers = makers

    def maker(self, value: Value) -> tuple[str, Op]:
        op = self.makers.get(value, Op("", (), ()))
        return op.name.removeprefix("stablehlo."), op

    def constant(self, value: Value) -> np.ndarray | None:
        """The elements of a small tensor that is put together from literals."""
        name, op = self.maker(value)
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
        name, op = self.maker(value)
        if name == "concatenate" and op.attr("dimension") == vector and all(v.shape[vector] == 1 for v in op.operands):
            return op.operands[j]
        return None

    def component(self, value: Value, vector: int, j: int) -> Ramp | None:
        """Component `j` of the index vectors, if it is a ramp."""
        part = value if value.shape[vector : vector + 1] in ((), (1,)) else self.part(value, vector, j)
        return self._ramp(part, _MAX_DEPTH) if part else None

    def _ramp(self, value: Value, depth: int) -> Ramp | None:
        if not (depth and value.type.size and is_integer(value.dtype) and bits(value.dtype) >= 32):
            return None
        found = Ramp(int(value.known)) if value.known is not None else self._made(value, depth - 1)
        if not found:
            return None
        values = found.over(value.shape)
        if not all(-(1 << 31) * (value.dtype[0] != "u") <= end < 1 << 31 for end in (values[0], values[-1])):
            return None  # It may have wrapped round.
        return found if len(values) > 1 else Ramp(found.start)

    def _made(self, value: Value, depth: int) -> Ramp | None:
        name, op = self.maker(value)
        if name == "iota":
            return Ramp(0, 1, op.attr("iota_dimension"))
        if name == "select":  # JAX wraps negative indices round.
            (test, compare), x = self.maker(op.operands[0]), op.operands[2]
            wraps = test == "compare" and "LT" in compare.attr("comparison_direction") and compare.operands[0] is x
            own = self._ramp(x, depth) if wraps and compare.operands[1].known == 0 else None
            return own if own and min(own.start, own.over(x.shape)[-1]) >= 0 else None
        if name in ("add", "multiply"):
            x, y = sorted(op.operands, key=lambda v: v.known is not None)
            if y.known is None or not (own := self._ramp(x, depth)):
                return None
            n = int(y.known)
            return own._replace(start=own.start + n) if name == "add" else Ramp(own.start * n, own.step * n, own.dim)
        passes = name in ("convert", "broadcast_in_dim", "reshape", "reverse")
        if not (own := self._ramp(op.operands[0], depth) if passes else None) or not own.step:
            return own
        old = op.operands[0].shape
        if name == "reverse":
            return Ramp(own.over(old)[-1], -own.step, own.dim) if own.dim in op.attr("dimensions") else own
        if name == "broadcast_in_dim":
            return own._replace(dim=op.attr("broadcast_dimensions")[own.dim])
        before, after = ([d for d, size in enumerate(shape) if size != 1] for shape in (old, value.shape))
        same = [old[d] for d in before] == [value.shape[d] for d in after]
        return own._replace(dim=after[before.index(own.dim)]) if same else None
