"""Write StableHLO ops, with result types worked out and steps that change nothing left out.

>>> b = StableHloBuilder()
>>> x = Value(Type((2, 3), "f32"))
>>> print(b.transpose(b.reshape(x, (2, 3)), (1, 0)).type, len(b.ops))
f32[3,2] 1
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Self

from shardwright.core.ir import Attrs, Builder, Dense, Op, Region, Scalar, Struct, Type, Value
from shardwright.core.ir.types import identity, with_item

# The op of each kind of reduction.
COMBINERS = {
    "sum": "add",
    "product": "multiply",
    "max": "maximum",
    "min": "minimum",
    "and": "and",
    "or": "or",
    "xor": "xor",
}
_ON_BOOLEANS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}

# Where a number may stand for a value, it is repeated to the shape and type of the value beside it.
Operand = Value | Scalar


class StableHloBuilder(Builder):
    def op(self, name: str, operands: Iterable[Value], type: Type, **attrs: object) -> Value:
        """A StableHLO op with one result, unless `name` has another dialect."""
        return self.emit(name if "." in name else f"stablehlo.{name}", operands, (type,), tuple(attrs.items()))[0]

    # Constants. Each is written once, however often it is asked for.

    def literal(self, dense: Dense) -> Value:
        def emit() -> Value:
            known = dense.values[0] if dense.values and len(dense.values) == 1 else None
            result = Value(dense.type, known)
            self.ops.append(Op("stablehlo.constant", (), (result,), (("value", dense),), (), self.location))
            return result

        return self.once(dense, emit)

    def full(self, value: Operand, type: Type) -> Value:
        """A tensor of `type` that repeats a number or a value of rank 0. Any other value stays as it is."""
        if isinstance(value, Value):
            return value if value.rank else self.broadcast(self.convert(value, type.dtype), type.shape, ())
        if not type.shape:
            return self.literal(Dense.splat(value, type))
        element = self.literal(Dense.splat(value, Type((), type.dtype)))
        return self.once((element, type), lambda: self.full(element, type))

    def iota(self, shape: Sequence[int], dim: int, dtype: str = "i32") -> Value:
        type = Type(tuple(shape), dtype)
        return self.once(("iota", type, dim), lambda: self.op("iota", (), type, iota_dimension=dim))

    # Elementwise ops.

    def _promote(self, x: Value, y: Operand) -> tuple[Value, Value]:
        """Both as values of one type. That is the type of `x`, unless an index would wrap in it."""
        if x.dtype == "i32" and _needs_64_bits(y):
            x = self.convert(x, "i64")
        elif x.dtype == "i64" and isinstance(y, Value) and y.dtype == "i32":
            y = self.convert(y, "i64")
        return x, self.full(y, x.type)

    def binary(self, name: str, x: Value, y: Operand) -> Value:
        x, y = self._promote(x, y)
        return self.op(name, (x, y), x.type)

    def add(self, x: Value, y: Operand) -> Value:
        return x if y == 0 else self.binary("add", x, y)

    def subtract(self, x: Value, y: Operand) -> Value:
        return x if y == 0 else self.binary("subtract", x, y)

    def multiply(self, x: Value, y: Operand) -> Value:
        return x if y == 1 else self.binary("multiply", x, y)

    def clamp(self, x: Value, low: int, high: int) -> Value:
        return self.binary("minimum", self.binary("maximum", x, low), high)

    def compare(self, x: Value, direction: str, y: Operand) -> Value:
        """`direction` is EQ, NE, LT, LE, GT or GE."""
        attribute = f"#stablehlo<comparison_direction {direction}>"
        return self.op("compare", self._promote(x, y), Type(x.shape, "i1"), comparison_direction=attribute)

    def within(self, x: Value, low: Operand, high: Operand) -> Value:
        """Where low <= x < high."""
        return self.binary("and", self.compare(x, "GE", low), self.compare(x, "LT", high))

    def select(self, mask: Value, x: Value, otherwise: Operand) -> Value:
        return self.op("select", (mask, x, self.full(otherwise, x.type)), x.type)

    def select_along(self, dim: int, mask: Value, x: Value, otherwise: Operand) -> Value:
        """`select` with a mask that has only the dimension `dim`."""
        return self.select(self.broadcast(mask, x.shape, (dim,)), x, otherwise)

    def convert(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.op("convert", (x,), Type(x.shape, dtype))

    def bitcast(self, x: Value, dtype: str) -> Value:
        """The same bits, as elements of another type that is as wide."""
        return x if x.dtype == dtype else self.op("bitcast_convert", (x,), x.type.with_dtype(dtype))

    # Ops that move elements.

    def broadcast(self, x: Value, shape: Sequence[int], dims: Iterable[int]) -> Value:
        """`dims` says where in `shape` each dimension of `x` goes."""
        dims = tuple(dims)
        if x.shape == tuple(shape) and dims == tuple(range(x.rank)):
            return x
        result = Value(x.type.with_shape(shape), x.known)
        attrs = (("broadcast_dimensions", dims),)
        self.ops.append(Op("stablehlo.broadcast_in_dim", (x,), (result,), attrs, (), self.location))
        return result

    def reshape(self, x: Value, shape: Iterable[int]) -> Value:
        type = x.type.with_shape(shape)
        return x if type == x.type else self.op("reshape", (x,), type)

    def transpose(self, x: Value, order: Iterable[int]) -> Value:
        order = tuple(order)
        type = x.type.with_shape(x.shape[dim] for dim in order)
        long_dims = [dim for dim in order if x.shape[dim] != 1]
        if long_dims == sorted(long_dims):
            return self.reshape(x, type.shape)
        return self.op("transpose", (x,), type, permutation=order)

    def move_dim(self, x: Value, source: int, destination: int) -> Value:
        order = [dim for dim in range(x.rank) if dim != source]
        order.insert(destination, source)
        return self.transpose(x, order)

    def pieces_first(self, x: Value, dim: int, pieces: int) -> Value:
        """Cut a dimension into equal pieces, and stack them along a new first dimension."""
        shape = (*x.shape[:dim], pieces, x.shape[dim] // pieces, *x.shape[dim + 1 :])
        return self.move_dim(self.reshape(x, shape), dim, 0)

    def reverse(self, x: Value, dim: int) -> Value:
        return x if x.shape[dim] < 2 else self.op("reverse", (x,), x.type, dimensions=(dim,))

    def concatenate(self, parts: Sequence[Value], dim: int) -> Value:
        parts = [part for part in parts if part.shape[dim]] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        type = parts[0].type.with_dim(dim, sum(part.shape[dim] for part in parts))
        return self.op("concatenate", parts, type, dimension=dim)

    def slice(self, x: Value, dim: int, start: int, stop: int, step: int = 1) -> Value:
        type = x.type.with_dim(dim, len(range(start, stop, step)))
        if type == x.type:
            return x
        starts = with_item([0] * x.rank, dim, start)
        limits = with_item(x.shape, dim, stop)
        strides = with_item([1] * x.rank, dim, step)
        return self.op("slice", (x,), type, start_indices=starts, limit_indices=limits, strides=strides)

    def pad(self, x: Value, dim: int, low: int, high: int, between: int = 0, fill: Operand = 0) -> Value:
        size = low + high + x.shape[dim] + between * max(x.shape[dim] - 1, 0)
        if low == high == 0 and size == x.shape[dim]:
            return x
        zeros = [0] * x.rank
        return self.op(
            "pad",
            (x, self.full(fill, Type((), x.dtype))),
            x.type.with_dim(dim, size),
            edge_padding_low=with_item(zeros, dim, low),
            edge_padding_high=with_item(zeros, dim, high),
            interior_padding=with_item(zeros, dim, between),
        )

    def resize(self, x: Value, dim: int, size: int) -> Value:
        """Cut a dimension short, or pad it at the end."""
        return self.slice(x, dim, 0, size) if size <= x.shape[dim] else self.pad(x, dim, 0, size - x.shape[dim])

    def dynamic_slice(self, x: Value, starts: dict[int, Value], shape: Sequence[int]) -> Value:
        """Dimensions that `starts` leaves out start at 0."""
        if tuple(shape) == x.shape:
            return x
        operands = (x, *self._start_indices(starts, x.rank))
        return self.op("dynamic_slice", operands, x.type.with_shape(shape), slice_sizes=tuple(shape))

    def window(self, x: Value, dim: int, start: Value | int, size: int) -> Value:
        """`size` elements from `start`, which must leave room for them."""
        if isinstance(start, int):
            return self.slice(x, dim, start, start + size)
        return self.dynamic_slice(x, {dim: start}, with_item(x.shape, dim, size))

    def dynamic_update(self, x: Value, update: Value, starts: dict[int, Value]) -> Value:
        if update.shape == x.shape:
            return update
        return self.op("dynamic_update_slice", (x, update, *self._start_indices(starts, x.rank)), x.type)

    def _start_indices(self, starts: dict[int, Value], rank: int) -> list[Value]:
        """One for each dimension, all of one type."""
        dtype = "i64" if any(start.dtype == "i64" for start in starts.values()) else "i32"
        return [self.convert(starts[d], dtype) if d in starts else self.full(0, Type((), dtype)) for d in range(rank)]

    def take(self, x: Value, indices: Value) -> Value:
        """The rows of `x` at a vector of indices. One that is out of range is clamped."""
        numbers = Struct("stablehlo.gather", ()).changed(
            offset_dims=tuple(range(1, x.rank)), collapsed_slice_dims=(0,), start_index_map=(0,), index_vector_dim=1
        )
        type = x.type.with_dim(0, indices.type.size)
        return self.op("gather", (x, indices), type, dimension_numbers=numbers, slice_sizes=(1, *x.shape[1:]))

    # Ops with regions.

    def put(self, x: Value, indices: Value, rows: Value, reduction: str | None = None) -> Value:
        """`x` with `rows` written at a vector of indices, or reduced into it. One that is out of range is dropped."""
        numbers = Struct("stablehlo.scatter", ()).changed(
            update_window_dims=tuple(range(1, x.rank)),
            inserted_window_dims=(0,),
            scatter_dims_to_operand_dims=(0,),
            index_vector_dim=1,
        )
        if reduction:
            combine = self.combiner(reduction, x.dtype)
        else:
            combine = self.region([Type((), x.dtype)] * 2, lambda b, old, new: [new])
        attrs = (("scatter_dimension_numbers", numbers),)
        return self.emit("stablehlo.scatter", (x, indices, rows), (x.type,), attrs, (combine,))[0]

    def accumulate(self, x: Value, dim: int, reduction: str) -> Value:
        """Each element reduced with all before it along `dim`, as in a cumulative sum."""
        neutral = identity(reduction, x.dtype)
        assert neutral is not None
        padding = [(size - 1 if d == dim else 0, 0) for d, size in enumerate(x.shape)]
        attrs = (("window_dimensions", with_item([1] * x.rank, dim, x.shape[dim])), ("padding", Dense.ints(padding)))
        operands = (x, self.full(neutral, Type((), x.dtype)))
        return self.emit("stablehlo.reduce_window", operands, (x.type,), attrs, (self.combiner(reduction, x.dtype),))[0]

    def sort(self, xs: Sequence[Value], dim: int, less: Region, is_stable: bool = False) -> tuple[Value, ...]:
        attrs = (("dimension", dim), ("is_stable", is_stable))
        return self.emit("stablehlo.sort", xs, [x.type for x in xs], attrs, (less,))

    def loop(
        self,
        inits: Sequence[Value],
        goes_on: Callable[..., Iterable[Value]],
        body: Callable[..., Iterable[Value]],
        attrs: Attrs = (),
    ) -> tuple[Value, ...]:
        """A `while`. Both functions get a builder and the carries."""
        types = [init.type for init in inits]
        return self.emit("sw.while", inits, types, attrs, (self.region(types, goes_on), self.region(types, body)))

    def combiner(self, reduction: str, dtype: str) -> Region:
        """The region that reduces two elements to one."""
        name = COMBINERS[reduction]
        if dtype == "i1":
            name = _ON_BOOLEANS.get(name, name)
        return self.region([Type((), dtype)] * 2, lambda b, x, y: [b.binary(name, x, y)])

    def reduce(
        self, xs: Sequence[Value], inits: Sequence[Value], dims: Iterable[int], body: Region
    ) -> tuple[Value, ...]:
        dims = tuple(dims)
        shape = tuple(size for d, size in enumerate(xs[0].shape) if d not in dims)
        types = [Type(shape, value.dtype) for value in body.returns]
        return self.emit("stablehlo.reduce", (*xs, *inits), types, (("dimensions", dims),), (body,))

    def case(self, index: Value, branches: Sequence[Callable[[Self], Iterable[Value]]]) -> tuple[Value, ...]:
        if len(branches) == 1:
            return tuple(branches[0](self))
        regions = [self.region((), branch) for branch in branches]
        return self.emit("sw.case", (index,), [value.type for value in regions[0].returns], (), regions)


def _needs_64_bits(index: Operand) -> bool:
    if isinstance(index, Value):
        return index.dtype == "i64"
    return not -(1 << 31) <= index < 1 << 31
