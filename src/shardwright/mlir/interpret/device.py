"""What one device does between collectives. Tensors are JAX arrays, and are computed on that device.

Scalars stay on the host, and so does the work of ops that only rearrange: XLA would compile each for each shape.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shardwright.core.ir import Op, Type
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.literals import numpy_type, spell
from shardwright.mlir.asm.places import Invalid, need
from shardwright.mlir.asm.syntax import SYNTAX
from shardwright.mlir.dialects.linalg import STRUCTURED
from shardwright.mlir.dialects.scalars import compute, is_scalar_op
from shardwright.mlir.dialects.shard import COLLECTIVES
from shardwright.mlir.dialects.structured import structure
from shardwright.mlir.dialects.tensor import kept_dims
from shardwright.mlir.interpret import tosa
from shardwright.mlir.interpret.loops import compiled, elementwise
from shardwright.mlir.interpret.thread import Thread, fields
from shardwright.mlir.shard.layout import Layout, lengths, mesh_of

Shapes = Mapping[str, Sequence[int]]  # of the grids


def fits(shape: Sequence[int], type: Type) -> bool:
    return len(shape) == type.rank and all(n in (size, DYNAMIC) for size, n in zip(shape, type.shape, strict=True))


def _ints(values: Sequence[Any]) -> list[int]:
    return list(map(int, values))


def _sized(type: Type, sizes: Sequence[Any]) -> list[int]:
    rest = iter(sizes)
    return [int(next(rest)) if size == DYNAMIC else size for size in type.shape]


def _window(shape: Sequence[int], given: Mapping[str, Any]) -> tuple[slice, ...]:
    lists, slices = (_ints(given[f"static_{name}"]) for name in ("offsets", "sizes", "strides")), []
    for extent, offset, size, stride in zip(shape, *lists, strict=True):
        last = offset + (size - 1) * stride
        inside = size == 0 or (size > 0 and stride and 0 <= offset < extent and 0 <= last < extent)
        need(
            inside, f"{size} elements from {offset} on do not lie inside an extent of {extent}. Keep the slice inside."
        )
        slices.append(slice(offset, last + stride if last + stride >= 0 else None, stride) if size else slice(0, 0))
    return tuple(slices)


def _with(x: np.ndarray, at: Any, part: Any) -> np.ndarray:
    changed = x.copy()
    changed[at] = part
    return changed


def _index(shape: Sequence[int], indices: Sequence[Any]) -> tuple[int, ...]:
    at = tuple(_ints(indices))
    need(all(0 <= i < n for i, n in zip(at, shape, strict=True)), f"{list(at)} is outside the shape {list(shape)}.")
    return at


class Device(Thread):
    """`number` counts row-major on each grid. A memref is a NumPy array, which is changed in place."""

    waits = COLLECTIVES

    def __init__(self, functions: Mapping[str, Op], grids: Shapes, number: int, home: Any) -> None:
        super().__init__(functions)
        self.grids, self.index, self.home = grids, number, home
        self.shardings: dict[Any, Layout] = {}

    def coordinates(self, grid: str) -> list[int]:
        return _ints(np.unravel_index(self.index % math.prod(self.grids[grid]), self.grids[grid]))

    def held(self, x: Any, type: Type) -> Any:
        if isinstance(x, Layout) or type.dtype.startswith("!"):
            return x
        dtype = numpy_type(type.dtype)
        need(fits(np.shape(x), type), f"its result has the shape {list(np.shape(x))}, and not that of {spell(type)}.")
        return (
            jax.device_put(x.astype(dtype), self.home)
            if type.kind == "tensor"
            else np.asarray(x).astype(dtype, copy=False)
        )

    def evaluate(self, op: Op, operands: Sequence[Any]) -> Sequence[Any]:
        dialect, _, name = op.name.partition(".")
        with jax.default_device(self.home), np.errstate(all="ignore"):
            if is_scalar_op(op.name):
                results = [compute(jnp if op.result.type.kind else np, op, *operands)]
            elif op.name in STRUCTURED or op.name == "linalg.softmax":
                results = self.linalg(op, operands)
            elif dialect == "tosa" and (function := tosa.function(op)):
                results = [function(*operands)]
            elif dialect == "shard":
                results = self.query(op, name, operands)
            elif dialect in ("tensor", "memref") and op.name in SYNTAX:
                results = [self.tensor(op, name, fields(op, list(map(np.asarray, operands))))][: len(op.results)]
            else:
                raise Invalid("this op cannot be run. Lower it to linalg, tensor, arith, math and scf first.")
            return [self.held(x, value.type) for x, value in zip(results, op.results, strict=True)]

    def linalg(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        if op.name == "linalg.softmax":
            results = [jax.nn.softmax(operands[0], op.attr("dimension")) if operands[0].size else operands[0]]
        else:
            captures, function = compiled(structure(op))
            results = list(function(operands, [self.values[v] for v in captures]))
        for buffer, result in zip(operands[-len(results) :], results, strict=True) if not op.results else ():
            buffer[...] = result
        return results[: len(op.results)]

    def generated(self, op: Op, shape: Sequence[int]) -> Any:
        (region,) = op.regions
        values = {v: self.values[v] for v in region.captures()}
        values.update(zip(region.args, np.indices(shape, sparse=True), strict=True))
        return np.broadcast_to(elementwise(region, values)[0], shape)

    def tensor(self, op: Op, name: str, given: dict[str, Any]) -> Any:
        x: Any = given.get("x", given.get("tensor"))
        type = op.results[0].type if op.results else Type((), "")
        match name:
            case "empty" | "alloc" | "alloca":
                return np.zeros(_sized(type, given["sizes"]), numpy_type(type.dtype))
            case "splat":
                return np.full(_sized(type, given["sizes"]), x)
            case "generate":
                return self.generated(op, _sized(type, given["sizes"]))
            case "from_elements":
                return np.array(given["elements"]).reshape(type.shape)
            case "cast" | "dealloc":
                return x
            case "bitcast":
                return x.view(numpy_type(type.dtype))
            case "dim":
                return np.int64(x.shape[_index([x.ndim], [given["dim"]])[0]])
            case "extract" | "load":
                return np.array(x[_index(x.shape, given["indices"])])
            case "insert":
                return _with(given["tensor"], _index(given["tensor"].shape, given["indices"]), x)
            case "store":
                given["tensor"][_index(given["tensor"].shape, given["indices"])] = x
                return None
            case "copy":
                given["into"][...] = x
                return None
            case "concat":
                return np.concatenate(given["inputs"], op.attr("dim"))
            case "reshape":
                return x.reshape(_ints(given["shape"]))
            case "expand_shape":
                return x.reshape(_ints(given["static_output_shape"]))
            case "collapse_shape":
                return x.reshape([math.prod(x.shape[d] for d in dims) for dims in op.attr("reassociation")])
            case "extract_slice":
                part = x[_window(x.shape, given)]
                return part.reshape([part.shape[d] for d in kept_dims(op.attr("static_sizes"), type.shape)])
            case "insert_slice":
                return _with(
                    given["into"], _window(given["into"].shape, given), x.reshape(_ints(given["static_sizes"]))
                )
            case "pad":
                lows, highs = _ints(given["static_low"]), _ints(given["static_high"])
                need(min([0, *lows, *highs]) == 0, "its padding is negative. Use tensor.extract_slice for that.")
                filled = self.generated(op, list(map(sum, zip(lows, x.shape, highs, strict=True))))
                return _with(filled, tuple(slice(low, low + n) for low, n in zip(lows, x.shape, strict=True)), x)
        raise Invalid("this op cannot be run. Lower it first.")

    def query(self, op: Op, name: str, operands: Sequence[Any]) -> list[Any]:
        if name == "shard":
            self.shardings[op.result] = self.shardings[op.operands[0]] = operands[1]
            return [operands[0]]
        if name == "get_sharding":
            need(op.operands[0] in self.shardings, "its operand has no sharding. Annotate that first.")
            return [self.shardings[op.operands[0]]]
        given = fields(op, operands)
        if name == "sharding":
            lists = (tuple(_ints(given[f"static_{key}"])) for key in ("halo_sizes", "sharded_dims_offsets"))
            return [Layout(op.attr("grid"), op.attr("split_axes"), next(lists), next(lists))]
        if name == "shard_shape":
            return list(map(np.int64, self.tile_shape(given["sharding"], _ints(given["dims"]), _ints(given["device"]))))
        shape = self.grids[op.attr("grid")]
        if name == "process_linear_index":
            return [np.int64(self.index % math.prod(shape))]
        if name == "neighbors_linear_indices":
            at = _index(shape, given["device"])
            members = members_of(shape, at, op.attr("split_axes"))
            own = members.index(int(np.ravel_multi_index(at, shape)))
            return [np.int64(members[i] if 0 <= i < len(members) else -1) for i in (own - 1, own + 1)]
        row = shape if name == "grid_shape" else self.coordinates(op.attr("grid"))
        return [np.int64(row[axis]) for axis in op.attr("axes") or range(len(shape))]

    def tile_shape(self, layout: Layout, sizes: list[int], device: Sequence[int]) -> list[int]:
        shape = self.grids[layout.grid]
        need(DYNAMIC not in sizes, "an extent is not known. Give it as an operand.")
        at = _index(shape, device if len(device) == len(shape) else np.unravel_index(device[0], shape))
        for dim, cuts in layout.cuts(mesh_of({layout.grid: shape}), sizes).items():
            sizes[dim] = lengths(cuts)[rank_of(shape, at, layout.split_axes[dim])] + sum(layout.halos.get(dim, ()))
        return sizes


def rank_of(shape: Sequence[int], at: Sequence[int], axes: Sequence[int]) -> int:
    """A device's place in its group over `axes`."""
    return int(np.ravel_multi_index([at[a] for a in axes], [shape[a] for a in axes])) if axes else 0


def members_of(shape: Sequence[int], at: Sequence[int], axes: Sequence[int]) -> list[int]:
    """The numbers of the devices in that group, in order."""
    numbers = np.arange(math.prod(shape)).reshape(shape)
    group = numbers[tuple(slice(None) if a in axes else c for a, c in enumerate(at))]
    return np.transpose(group, [sorted(axes).index(a) for a in axes]).ravel().tolist()
