"""Write the ops of a kernel."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Self, TypeVar

from shardwright.core.ir import Op, Type, Value
from shardwright.mlir.asm.builder import Extent, OpBuilder
from shardwright.mlir.dialects.vector import vector_type
from shardwright.xegpu.levels import Shape

Fields = dict[str, Any]  # an op's groups of operands and its attributes, by their names in its syntax
_T = TypeVar("_T")


class KernelBuilder(OpBuilder):
    """Its regions may use the values from around them, so what `once` has made outside is not made again inside."""

    def __init__(self) -> None:
        super().__init__()
        self._visible: ChainMap[Hashable, Any] = ChainMap()

    def nested(self) -> Self:
        inner = super().nested()
        inner._visible = self._visible.new_child()
        return inner

    def once(self, key: Hashable, make: Callable[[], _T]) -> _T:
        if key not in self._visible:
            self._visible[key] = make()
        return self._visible[key]

    def clone(
        self, op: Op, operands: Iterable[Value], types: Iterable[Type] = (), /, **attrs: object
    ) -> tuple[Value, ...]:
        """The same op on other operands, by default with the same result types. An attribute of None is removed."""
        types = types or [result.type for result in op.results]
        return self.emit(op.name, operands, types, op.attrs_with(**attrs), op.regions)

    def as_vector(self, x: Value, shape: Shape) -> Value:
        """A vector of `shape`, from a scalar or from a vector with as many elements."""
        if x.type.kind != "vector":
            return self.emit_value("vector.broadcast", vector_type(shape, x.dtype), x=x)
        if x.shape == shape:
            return x
        return self.emit_value("vector.shape_cast", x.type.with_shape(shape), x=x)

    def extract_block(self, x: Value, corner: Sequence[int], shape: Shape) -> Value:
        if x.shape == shape:
            return x
        type = vector_type(shape, x.dtype)
        ones = (1,) * x.rank
        return self.emit_value(
            "vector.extract_strided_slice", type, x=x, offsets=tuple(corner), sizes=shape, strides=ones
        )

    def add_offsets(self, xs: Iterable[Extent], ys: Iterable[Extent]) -> list[Extent]:
        return [self.index_op("addi", x, y) for x, y in zip(xs, ys, strict=True)]

    def widen(self, x: Value, dtype: str) -> Value:
        """Indices or booleans as integers of `dtype`, for an op that takes only those."""
        name = "arith.index_cast" if x.dtype == "index" else "arith.extui"
        return self.emit_value(name, x.type.with_dtype(dtype), x=x)

    def narrow(self, x: Value, dtype: str) -> Value:
        """The inverse of `widen`."""
        name = "arith.index_cast" if dtype == "index" else "arith.trunci"
        return self.emit_value(name, x.type.with_dtype(dtype), x=x)
