"""What one device does between collectives.

A tensor is a JAX array on that device. Scalars stay on the host, and a memref is a NumPy array that is changed in
place.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from shardwright.core.ir import Op, Type, Value
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.literals import format_type, numpy_type
from shardwright.mlir.asm.places import Invalid, require
from shardwright.mlir.asm.syntax import SYNTAX
from shardwright.mlir.dialects.linalg import STRUCTURED
from shardwright.mlir.dialects.scalars import Array, compute, is_scalar_op
from shardwright.mlir.dialects.shard import COLLECTIVES
from shardwright.mlir.dialects.structured import structure_of
from shardwright.mlir.interpret.grid import GridPosition
from shardwright.mlir.interpret.loops import compile_structure
from shardwright.mlir.interpret.tensors import as_ints, checked_index, run_tensor_op
from shardwright.mlir.interpret.thread import Content, Thread, operands_by_group
from shardwright.mlir.interpret.tosa import compile_tosa_op
from shardwright.mlir.shard.grid_sharding import GridSharding, mesh_of, tile_lengths

GridShapes = Mapping[str, Sequence[int]]


def fits(shape: Sequence[int], type: Type) -> bool:
    """Return whether an array of this shape can have that type."""
    if len(shape) != type.rank:
        return False
    return all(wanted in (size, DYNAMIC) for size, wanted in zip(shape, type.shape, strict=True))


class Device(Thread):
    """One device of a program. Its `number` counts row-major on each grid, and it computes on `jax_device`."""

    waits = COLLECTIVES

    def __init__(self, functions: Mapping[str, Op], grids: GridShapes, number: int, jax_device: jax.Device) -> None:
        super().__init__(functions)
        self.grids = grids
        self.number = number
        self._jax_device = jax_device
        self._shardings: dict[Value, GridSharding] = {}  # of the operands and results of `shard.shard` so far

    def position(self, grid: str) -> GridPosition:
        return GridPosition.of(self.grids[grid], self.number)

    def convert(self, x: Content, type: Type) -> Content:
        """Return `x` as the device holds a value of `type`."""
        if isinstance(x, GridSharding) or type.dtype.startswith("!"):
            return x
        dtype = numpy_type(type.dtype)
        if not fits(np.shape(x), type):
            raise Invalid(f"its result has the shape {list(np.shape(x))}, and not that of {format_type(type)}.")
        if type.kind == "tensor":
            return jax.device_put(x.astype(dtype), self._jax_device)
        return np.asarray(x).astype(dtype, copy=False)

    def evaluate(self, op: Op, operands: Sequence[Content]) -> Sequence[Content]:
        with jax.default_device(self._jax_device), np.errstate(all="ignore"):
            results = self._compute(op, operands)
            return [self.convert(x, value.type) for x, value in zip(results, op.results, strict=True)]

    def _compute(self, op: Op, operands: Sequence[Content]) -> Sequence[Content]:
        dialect = op.name.partition(".")[0]
        if is_scalar_op(op.name):
            return [compute(jnp if op.result.type.kind else np, op, *operands)]
        if op.name in STRUCTURED or op.name == "linalg.softmax":
            return self._run_linalg_op(op, operands)
        if dialect == "tosa" and (function := compile_tosa_op(op)):
            return [function(*operands)]
        if dialect == "shard":
            return self._run_shard_op(op, operands)
        if dialect in ("tensor", "memref") and op.name in SYNTAX:
            return run_tensor_op(op, operands, self.values)
        raise Invalid("this op cannot be run. Lower it to linalg, tensor, arith, math and scf first.")

    def _run_linalg_op(self, op: Op, operands: Sequence[Array]) -> Sequence[Array]:
        outputs: Sequence[Array]
        if op.name == "linalg.softmax":
            x = operands[0]
            outputs = [jax.nn.softmax(x, op.attr("dimension")) if x.size else x]
        else:
            compiled = compile_structure(structure_of(op))
            outputs = compiled.function(operands, [self.values[value] for value in compiled.captures])
        if op.results:
            return outputs[: len(op.results)]
        for memref, output in zip(operands[-len(outputs) :], outputs, strict=True):
            memref[...] = output
        return []

    def _run_shard_op(self, op: Op, operands: Sequence[Content]) -> list[Content]:
        """Run an op of the Shard dialect that needs no other device."""
        given = operands_by_group(op, operands)
        match op.name:
            case "shard.shard":
                self._shardings[op.operands[0]] = given["sharding"]
                self._shardings[op.result] = given["sharding"]
                return [given["x"]]
            case "shard.get_sharding":
                require(op.operands[0] in self._shardings, "its operand has no sharding. Annotate that first.")
                return [self._shardings[op.operands[0]]]
            case "shard.sharding":
                halos = tuple(as_ints(given["static_halo_sizes"]))
                offsets = tuple(as_ints(given["static_sharded_dims_offsets"]))
                return [GridSharding(op.attr("grid"), op.attr("split_axes"), halos, offsets)]
            case "shard.shard_shape":
                indices = self._tile_shape(given["sharding"], as_ints(given["dims"]), as_ints(given["device"]))
            case "shard.neighbors_linear_indices":
                indices = self._neighbors(op, given["device"])
            case "shard.process_linear_index":
                indices = [self.position(op.attr("grid")).number]
            case _:
                position = self.position(op.attr("grid"))
                by_axis = position.shape if op.name == "shard.grid_shape" else position.coordinates
                indices = [by_axis[axis] for axis in op.attr("axes") or range(len(by_axis))]
        return [np.int64(index) for index in indices]

    def _neighbors(self, op: Op, coordinates: Sequence[Array]) -> list[int]:
        """Return the numbers of the devices before and after one in its group, or -1 past an end."""
        shape = self.grids[op.attr("grid")]
        position = GridPosition(shape, checked_index(shape, coordinates))
        group = position.group(op.attr("split_axes"))
        own = group.index(position.number)
        return [group[index] if 0 <= index < len(group) else -1 for index in (own - 1, own + 1)]

    def _tile_shape(self, sharding: GridSharding, shape: Sequence[int], device: Sequence[int]) -> list[int]:
        """Return the shape of a device's tile with its halos. `device` is its coordinates, or only its number."""
        grid = self.grids[sharding.grid]
        require(DYNAMIC not in shape, "an extent is not known. Give it as an operand.")
        coordinates = device if len(device) == len(grid) else np.unravel_index(device[0], grid)
        position = GridPosition(grid, checked_index(grid, coordinates))
        tile_shape = list(shape)
        for dim, cuts in sharding.cuts(mesh_of({sharding.grid: grid}), shape).items():
            tile = position.index_in_group(sharding.split_axes[dim])
            tile_shape[dim] = tile_lengths(cuts)[tile] + sum(sharding.halos.get(dim, ()))
        return tile_shape
