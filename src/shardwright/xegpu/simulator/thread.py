"""One thread of a kernel, in NumPy: a lane, a subgroup or a whole workgroup, as the kernel's level says."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from shardwright.core.ir import Op, Type
from shardwright.core.ir.types import DYNAMIC, is_float
from shardwright.mlir.asm.literals import numpy_type
from shardwright.mlir.asm.places import Invalid, need
from shardwright.mlir.dialects.memref import VIEWS, viewed
from shardwright.mlir.dialects.scalars import compute, is_scalar_op
from shardwright.mlir.dialects.vector import MOVING, combining, moved
from shardwright.mlir.interpret.thread import Thread, fields
from shardwright.xegpu.descriptors import block_places, chunk_of, descriptor_of, is_shared, matrix_offset, value_of
from shardwright.xegpu.kernel import ACCESSES, Launch
from shardwright.xegpu.simulator.memory import Access, Pointer

ACROSS_LANES = {"xegpu.dpas", "gpu.shuffle", "gpu.subgroup_reduce"}
BARRIERS = {"gpu.barrier", "xegpu.nbarrier_arrive", "xegpu.nbarrier_wait"}
HINTS = {"xegpu.prefetch", "xegpu.prefetch_nd", "xegpu.fence", "xegpu.alloc_nbarrier", "memref.dealloc"}


class Window(NamedTuple):
    """A block descriptor. A scattered one has only `offsets`."""

    pointer: Pointer
    offsets: np.ndarray
    shape: Sequence[int] = ()
    strides: Sequence[int] = ()


def combined(kind: str, dtype: str, x: Any, y: Any) -> Any:
    return y if kind == "assign" else compute(np, combining(kind, dtype), x, y)


def product(a: np.ndarray, b: np.ndarray, acc: Sequence[np.ndarray], dtype: str) -> np.ndarray:
    wide = ("f8" if dtype == "f64" else "f4") if is_float(dtype) else "i8"
    return sum((x.astype(wide) for x in acc), a.astype(wide) @ b.astype(wide)).astype(numpy_type(dtype))


class KernelThread(Thread):
    """`shared` has the workgroup's own buffers. `width` is the hardware's number of lanes."""

    waits = ACCESSES | ACROSS_LANES | BARRIERS

    def __init__(
        self,
        functions: Mapping[str, Op],
        launch: Launch,
        place: tuple[tuple[int, ...], int, int],
        shared: dict[Any, Pointer],
        width: int,
    ) -> None:
        super().__init__(functions)
        self.launch, (self.workgroup, self.subgroup, self.lane), self.shared, self.width = launch, place, shared, width
        self.name = (
            f"lane {self.lane} of " * (launch.lanes > 1)
            + f"subgroup {self.subgroup} of workgroup {list(self.workgroup)}"
        )

    def allocate(self, key: object, type: Type, sizes: Sequence[Any] = ()) -> Pointer:
        rest = iter(sizes)
        shape = [int(next(rest)) if n == DYNAMIC else n for n in type.shape]
        own = self.shared if is_shared(type) else {}
        if key not in own:
            own[key] = Pointer.to(
                "shared memory" if is_shared(type) else "a buffer", np.zeros(shape, numpy_type(type.dtype))
            )
        return own[key]

    def evaluate(self, op: Op, operands: Sequence[Any]) -> Sequence[Any]:
        if op.name in HINTS:
            return []
        if is_scalar_op(op.name) and operands and isinstance(operands[0], Pointer):
            need("cast" in op.name or "add" in op.name, "only casts and additions can be done to an address.")
            return [operands[0]._replace(offset=operands[0].offset + sum(map(int, operands[1:])))]
        if is_scalar_op(op.name) or op.name == "vector.fma":
            return [compute(np, replace(op, name="math.fma") if op.name == "vector.fma" else op, *operands)]
        if op.name in VIEWS:
            return [viewed(op, fields(op, operands), int)]
        return [moved(op, operands) if op.name in MOVING else self.made(op, op.name.partition(".")[2], operands)]

    def made(self, op: Op, name: str, xs: Sequence[Any]) -> Any:
        launch, axis, lanes = self.launch, "xyz".find(op.attr("dimension", "x")), self.launch.lanes
        match name:
            case "block_id" | "grid_dim":
                return np.int64((self.workgroup if name == "block_id" else launch.workgroups)[axis])
            case "thread_id" | "block_dim":
                return np.int64(
                    (self.subgroup * lanes + self.lane, 0, 0)[axis]
                    if name == "thread_id"
                    else (launch.subgroups * self.width, 1, 1)[axis]
                )
            case "global_id":
                width = launch.subgroups * self.width
                return np.int64(
                    self.workgroup[axis] if axis else (self.workgroup[0] * width + self.subgroup * lanes + self.lane)
                )
            case "poison":
                return np.zeros(op.result.shape, numpy_type(op.result.dtype))
            case "lane_id" | "subgroup_id" | "num_subgroups" | "subgroup_size":
                return np.int64(
                    {"lane_id": self.lane, "subgroup_id": self.subgroup, "num_subgroups": launch.subgroups}.get(
                        name, self.width
                    )
                )
            case "step":
                return np.arange(op.result.type.size)
            case "constant_mask" | "create_mask":
                sizes = op.attr("mask_dim_sizes", xs)
                return np.all([row < size for row, size in zip(np.indices(op.result.shape), sizes, strict=True)], 0)
            case "multi_reduction" | "reduction":
                dims = op.attr("reduction_dims", (0,))
                rows = np.moveaxis(xs[0], dims, range(len(dims))).reshape(-1, *op.result.shape)
                return reduce(lambda x, y: combined(op.attr("kind"), op.result.dtype, x, y), [*xs[1:], *rows])
            case "bitcast":
                return np.ascontiguousarray(xs[0]).view(numpy_type(op.result.dtype))
            case "alloc" | "alloca":
                return self.allocate(op, op.result.type, xs)
            case "dim":
                return np.int64(xs[0].shape[int(xs[1])])
            case "convert_layout" | "cast" | "create_mem_desc":
                return xs[0]
            case "init_nbarrier":
                return tuple(map(int, xs))
            case "create_tdesc":
                return Window(*xs)
            case "update_offset":
                return xs[0]._replace(offsets=xs[0].offsets + xs[1])
            case "update_nd_offset":
                return _moved(xs[0], fields(op, xs)["const_offsets"])
            case "create_nd_tdesc":
                given = fields(op, xs)
                shape = list(map(int, given["const_shape"] or xs[0].shape))
                strides = list(map(int, given["const_strides"] or xs[0].strides))
                return _moved(Window(xs[0], np.zeros(len(shape), int), shape, strides), given["const_offsets"])
        raise Invalid("the simulator does not know this op. Use those that docs/xegpu.md lists.")

    def access(self, op: Op, operands: Sequence[Any]) -> Access:
        given, own, value = fields(op, operands), descriptor_of(op), value_of(op)
        source: Any = given.get("source", given.get("tensor"))
        need(isinstance(source, Pointer | Window), "its source is a number, and no address. Pass an array there.")
        if "indices" in given:
            at = (
                np.indices((1,) * (len(source.shape) - value.rank) + value.shape)
                .reshape(len(source.shape), value.size)
                .T
            )
            at += np.array(given["indices"], int)
            return Access(source, at @ np.array(source.strides, int), True, ((at < 0) | (at >= source.shape)).any(1))
        if "matrix" in op.name:
            type = op.operands[not op.results].type
            block = bool(op.attr("subgroup_block_io")) and self.launch.lanes > 1
            rows, columns = np.indices((*value.shape, 1)[:2] if block else (1, 1, *value.shape)[-2:])
            rows, columns = (
                rows + int(given["const_offsets"][0]),
                columns * (self.launch.lanes if block else 1) + self.lane * block + int(given["const_offsets"][1]),
            )
            outside = (np.minimum(rows, columns) < 0) | (rows >= type.shape[0]) | (columns >= type.shape[1])
            return Access(source, matrix_offset(type, rows, columns), True, outside)
        if own and not own.scattered:
            window, places = _moved(source, given["const_offsets"]), block_places(op)
            at = np.repeat(window.offsets[:, None], places.shape[2], 1)
            at[-len(places) :] += places[:, self.lane % places.shape[1]]
            outside = ((at < 0) | (at >= np.array(window.shape)[:, None])).any(0)
            return Access(window.pointer, np.array(window.strides) @ at, ~outside | (not own.boundary_check), outside)
        pointer, offsets = source[:2] if own else (source, given["offsets"][0])
        offsets, mask, chunk = np.reshape(offsets, (-1, 1)), np.reshape(given["mask"], (-1, 1)), chunk_of(op)
        if value.size < offsets.size * chunk:
            offsets, mask = offsets[self.lane : self.lane + 1], mask[self.lane : self.lane + 1]
        indices = offsets + np.arange(chunk)
        return Access(pointer, indices.T, mask.T) if op.attr("transpose") else Access(pointer, indices, mask)


def _moved(window: Window, by: Sequence[Any]) -> Window:
    return window._replace(offsets=window.offsets + np.array([0] * (len(window.offsets) - len(by)) + list(by), int))
