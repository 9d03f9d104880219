"""One thread of a kernel, and the ops that it can run alone. It is a lane, a subgroup or a whole workgroup."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial, reduce

import numpy as np

from shardwright.core.ir import Op, Type
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.literals import numpy_type
from shardwright.mlir.asm.places import Invalid, require
from shardwright.mlir.dialects.memref import VIEWS, apply_view
from shardwright.mlir.dialects.scalars import compute, is_scalar_op
from shardwright.mlir.dialects.vector import MOVING, move_elements
from shardwright.mlir.interpret.thread import Thread, operands_by_group
from shardwright.xegpu.accesses import ACCESSES, HINTS
from shardwright.xegpu.descriptors import is_shared
from shardwright.xegpu.kernel import Launch, reduction_dims
from shardwright.xegpu.simulator.across_lanes import ACROSS_LANES
from shardwright.xegpu.simulator.memory import Pointer
from shardwright.xegpu.simulator.values import LiveDescriptor, NamedBarrier, Runtime, ThreadId, combine

_BARRIERS = {"gpu.barrier", "xegpu.nbarrier_arrive", "xegpu.nbarrier_wait"}


class KernelThread(Thread):
    """All threads of a workgroup get the same dictionary `shared`, for the buffers in its own memory."""

    waits = ACCESSES | set(ACROSS_LANES) | _BARRIERS

    def __init__(
        self,
        functions: Mapping[str, Op],
        launch: Launch,
        subgroup_size: int,
        id: ThreadId,
        shared: dict[Hashable, Pointer],
    ) -> None:
        super().__init__(functions)
        self.id = id
        self.name = f"subgroup {id.subgroup} of workgroup {list(id.workgroup)}"
        if launch.lanes > 1:
            self.name = f"lane {id.lane} of {self.name}"
        self._shared = shared
        self._queries = _query_answers(launch, subgroup_size, id)

    def allocate(self, key: Hashable, type: Type, dynamic_sizes: Sequence[int] = ()) -> Pointer:
        """A buffer of zeros. One in shared memory is made only once for each `key`."""
        if is_shared(type) and key in self._shared:
            return self._shared[key]
        sizes = iter(dynamic_sizes)
        shape = [int(next(sizes)) if size == DYNAMIC else size for size in type.shape]
        zeros = np.zeros(shape, numpy_type(type.dtype))
        if not is_shared(type):
            return Pointer.to("a buffer", zeros)
        self._shared[key] = Pointer.to("shared memory", zeros)
        return self._shared[key]

    def evaluate(self, op: Op, operands: Sequence[Runtime]) -> Sequence[Runtime]:
        return [] if op.name in HINTS else [self._result(op, operands)]

    def _result(self, op: Op, operands: Sequence[Runtime]) -> Runtime:
        if is_scalar_op(op.name):
            if not operands:
                return _constant(op)
            if isinstance(operands[0], Pointer):
                return _move_address(op, *operands)
            return compute(np, op, *operands)
        if op.name in MOVING:
            return move_elements(op, operands)
        if op.name in VIEWS:
            return apply_view(op, operands_by_group(op, operands), int)
        if op.name in self._queries:
            return np.int64(self._queries[op.name]["xyz".index(op.attr("dimension", "x"))])
        if op.name.endswith((".alloc", ".alloca")):
            return self.allocate(op, op.result.type, operands)
        if op.name.startswith("xegpu."):
            return _evaluate_xegpu(op, operands)
        return _evaluate_other(op, operands)


def _query_answers(launch: Launch, subgroup_size: int, id: ThreadId) -> dict[str, Sequence[int]]:
    """What the ops that ask for ids and sizes give, along x, y and z. Threads lie along x."""
    threads = launch.subgroups * subgroup_size
    thread = id.subgroup * launch.lanes + id.lane
    x, y, z = id.workgroup
    return {
        "gpu.block_id": id.workgroup,
        "gpu.grid_dim": launch.workgroups,
        "gpu.thread_id": (thread, 0, 0),
        "gpu.block_dim": (threads, 1, 1),
        "gpu.global_id": (x * threads + thread, y, z),
        "gpu.lane_id": (id.lane,),
        "gpu.subgroup_id": (id.subgroup,),
        "gpu.num_subgroups": (launch.subgroups,),
        "gpu.subgroup_size": (subgroup_size,),
    }


@lru_cache(maxsize=1024)
def _constant(op: Op) -> np.ndarray:
    """Its literal is read once, and not by every lane. No op changes an array in place."""
    return compute(np, op)


def _unknown_op() -> Invalid:
    return Invalid("the simulator does not know this op. Use those that docs/xegpu.md lists.")


def _move_address(op: Op, address: Pointer, *added: int) -> Pointer:
    require("cast" in op.name or "add" in op.name, "only casts and additions can be done to an address.")
    return address._replace(offset=address.offset + sum(map(int, added)))


def _evaluate_xegpu(op: Op, operands: Sequence[Runtime]) -> Runtime:
    match op.name:
        case "xegpu.convert_layout" | "xegpu.create_mem_desc":
            return operands[0]
        case "xegpu.init_nbarrier":
            return NamedBarrier(*map(int, operands))
        case "xegpu.create_tdesc":
            return LiveDescriptor(*operands)
        case "xegpu.update_offset":
            descriptor, added = operands
            return descriptor._replace(offsets=descriptor.offsets + added)
        case "xegpu.update_nd_offset":
            return operands[0].shifted(operands_by_group(op, operands)["const_offsets"])
        case "xegpu.create_nd_tdesc":
            given = operands_by_group(op, operands)
            source = given["source"]
            shape = list(map(int, given["const_shape"] or source.shape))
            strides = list(map(int, given["const_strides"] or source.strides))
            return LiveDescriptor(source, np.zeros(len(shape), int), shape, strides).shifted(given["const_offsets"])
    raise _unknown_op()


def _evaluate_other(op: Op, operands: Sequence[Runtime]) -> Runtime:
    # Without the dialect, so that tensor.dim and tensor.cast count as memref's do.
    match op.name.partition(".")[2]:
        case "poison":
            return np.zeros(op.result.shape, numpy_type(op.result.dtype))
        case "step":
            return np.arange(op.result.type.size)
        case "fma":
            return compute(np, replace(op, name="math.fma"), *operands)
        case "constant_mask" | "create_mask":
            bounds = zip(np.indices(op.result.shape), op.attr("mask_dim_sizes", operands), strict=True)
            return np.all([indices < size for indices, size in bounds], 0)
        case "multi_reduction" | "reduction":
            return _reduce(op, *operands)
        case "bitcast":
            return np.ascontiguousarray(operands[0]).view(numpy_type(op.result.dtype))
        case "dim":
            memref, dim = operands
            return np.int64(memref.shape[int(dim)])
        case "cast":
            return operands[0]
    raise _unknown_op()


def _reduce(op: Op, source: np.ndarray, *accumulator: np.ndarray) -> np.ndarray:
    dims = reduction_dims(op)
    rows = np.moveaxis(source, dims, range(len(dims))).reshape(-1, *op.result.shape)
    return reduce(partial(combine, op.attr("kind"), op.result.dtype), [*accumulator, *rows])
