"""What the ops of the tensor and memref dialects compute.

They only make or rearrange elements, so they run in NumPy on the host: XLA would compile each for each shape. A tensor
is never changed, and a memref is changed in place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardwright.core.ir import Op, Value
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.literals import numpy_type
from shardwright.mlir.asm.places import Invalid, require
from shardwright.mlir.dialects.scalars import Array
from shardwright.mlir.dialects.tensor import kept_dims
from shardwright.mlir.interpret.loops import run_scalar_region
from shardwright.mlir.interpret.thread import Content, operands_by_group


def run_tensor_op(op: Op, operands: Sequence[Array], outer: Mapping[Value, Content]) -> list[Array]:
    """Return the results of an op of either dialect. `outer` has the values that its region may use."""
    function = _FUNCTIONS.get(op.name.partition(".")[2])
    if not function:
        raise Invalid("this op cannot be run. Lower it first.")
    result = function(_Call(op, operands_by_group(op, [np.asarray(x) for x in operands]), outer))
    return [result] if op.results else []


def as_ints(numbers: Iterable[Array]) -> list[int]:
    return [int(number) for number in numbers]


def checked_index(shape: Sequence[int], indices: Iterable[Array]) -> tuple[int, ...]:
    """Return the index of one element, which must lie inside `shape`."""
    index = as_ints(indices)
    if not all(0 <= i < extent for i, extent in zip(index, shape, strict=True)):
        raise Invalid(f"{index} is outside the shape {list(shape)}.")
    return tuple(index)


@dataclass
class _Call:
    """An op that is being run. Indexing gives a group of its operands."""

    op: Op
    groups: Mapping[str, Content]
    outer: Mapping[Value, Content]

    def __getitem__(self, group: str) -> Content:
        return self.groups[group]

    def result_shape(self) -> list[int]:
        """Return the result's shape, with the operands "sizes" for its dynamic extents."""
        dynamic = iter(self["sizes"])
        return [int(next(dynamic)) if size == DYNAMIC else size for size in self.op.result.shape]

    def element_index(self) -> tuple[int, ...]:
        return checked_index(self["tensor"].shape, self["indices"])

    def slices(self, shape: Sequence[int]) -> tuple[slice, ...]:
        """Return the op's slice of an array of this shape."""
        offsets = as_ints(self["static_offsets"])
        sizes = as_ints(self["static_sizes"])
        strides = as_ints(self["static_strides"])
        return tuple(_checked_slice(*dim) for dim in zip(shape, offsets, sizes, strides, strict=True))

    def generate(self, shape: Sequence[int]) -> np.ndarray:
        """Return the array whose elements the op's region gives from their indices."""
        (region,) = self.op.regions
        values = {value: self.outer[value] for value in region.captures()}
        values.update(zip(region.args, np.indices(shape, sparse=True), strict=True))
        return np.broadcast_to(run_scalar_region(region, values)[0], shape)


def _checked_slice(extent: int, offset: int, size: int, stride: int) -> slice:
    if size == 0:
        return slice(0, 0)
    last = offset + (size - 1) * stride
    if not (size > 0 and stride and 0 <= offset < extent and 0 <= last < extent):
        raise Invalid(
            f"{size} elements from {offset} on do not lie inside an extent of {extent}. Keep the slice inside."
        )
    # Going backwards, a negative stop would count from the end.
    stop = last + stride
    return slice(offset, stop if stop >= 0 else None, stride)


def _updated(x: np.ndarray, index: tuple[int | slice, ...], part: np.ndarray) -> np.ndarray:
    changed = x.copy()
    changed[index] = part
    return changed


def _zeros(call: _Call) -> np.ndarray:
    return np.zeros(call.result_shape(), numpy_type(call.op.result.dtype))


def _dim(call: _Call) -> np.int64:
    (dim,) = checked_index([call["x"].ndim], [call["dim"]])
    return np.int64(call["x"].shape[dim])


def _extract(call: _Call) -> np.ndarray:
    return np.array(call["tensor"][call.element_index()])


def _store(call: _Call) -> None:
    call["tensor"][call.element_index()] = call["x"]


def _copy(call: _Call) -> None:
    call["into"][...] = call["x"]


def _collapse_shape(call: _Call) -> np.ndarray:
    x = call["x"]
    return x.reshape([math.prod(x.shape[dim] for dim in dims) for dims in call.op.attr("reassociation")])


def _extract_slice(call: _Call) -> np.ndarray:
    x = call["x"]
    part = x[call.slices(x.shape)]
    kept = kept_dims(call.op.attr("static_sizes"), call.op.result.shape)
    return part.reshape([part.shape[dim] for dim in kept])


def _insert_slice(call: _Call) -> np.ndarray:
    whole = call["into"]
    slices = call.slices(whole.shape)
    return _updated(whole, slices, call["x"].reshape(as_ints(call["static_sizes"])))


def _pad(call: _Call) -> np.ndarray:
    x = call["x"]
    lows = as_ints(call["static_low"])
    highs = as_ints(call["static_high"])
    require(all(size >= 0 for size in lows + highs), "its padding is negative. Use tensor.extract_slice for that.")
    padding = call.generate([low + size + high for low, size, high in zip(lows, x.shape, highs, strict=True)])
    interior = tuple(slice(low, low + size) for low, size in zip(lows, x.shape, strict=True))
    return _updated(padding, interior, x)


# By an op's name without its dialect.
_FUNCTIONS: dict[str, Callable[[_Call], Array]] = {
    "empty": _zeros,
    "alloc": _zeros,
    "alloca": _zeros,
    "dealloc": lambda call: None,
    "splat": lambda call: np.full(call.result_shape(), call["x"]),
    "generate": lambda call: call.generate(call.result_shape()),
    "from_elements": lambda call: np.array(call["elements"]).reshape(call.op.result.shape),
    "cast": lambda call: call["x"],
    "bitcast": lambda call: call["x"].view(numpy_type(call.op.result.dtype)),
    "dim": _dim,
    "extract": _extract,
    "load": _extract,
    "insert": lambda call: _updated(call["tensor"], call.element_index(), call["x"]),
    "store": _store,
    "copy": _copy,
    "concat": lambda call: np.concatenate(call["inputs"], call.op.attr("dim")),
    "reshape": lambda call: call["x"].reshape(as_ints(call["shape"])),
    "expand_shape": lambda call: call["x"].reshape(as_ints(call["static_output_shape"])),
    "collapse_shape": _collapse_shape,
    "extract_slice": _extract_slice,
    "insert_slice": _insert_slice,
    "pad": _pad,
}
