"""Write a lane's program as an OpenCL kernel with sub-groups."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Op, Region, Value
from shardwright.mlir.asm.places import errors_at, require
from shardwright.mlir.dialects.memref import VIEWS, apply_view, strides_of
from shardwright.mlir.dialects.scalars import is_scalar_op
from shardwright.mlir.dialects.scf import SCF_OPS
from shardwright.mlir.dialects.vector import MOVING
from shardwright.mlir.interpret.thread import operands_by_group
from shardwright.xegpu.accesses import ACCESSES, HINTS
from shardwright.xegpu.kernel import Launch, argument_types, is_buffer
from shardwright.xegpu.opencl import vectors
from shardwright.xegpu.opencl.across_lanes import ACROSS_LANES, AcrossLanesWriter
from shardwright.xegpu.opencl.control_flow import ControlFlowWriter
from shardwright.xegpu.opencl.memory import MemoryWriter
from shardwright.xegpu.opencl.scalars import PRELUDE, unknown_op
from shardwright.xegpu.opencl.terms import Term, as_term, scalar_array, term_array
from shardwright.xegpu.opencl.values import Buffer, DescriptorTerms, Symbolic, expect_buffer
from shardwright.xegpu.opencl.writer import CodeWriter


class Generated(NamedTuple):
    """The kernel `run` takes the buffers, and then an int. That gets the number, from 1, of an op among `faults`."""

    text: str
    faults: Sequence[Op]


def generate(kernel: Op, launch: Launch, arrays: Sequence[np.ndarray]) -> Generated:
    """The kernel for buffers of the shapes of `arrays`, and for the values of their scalars."""
    # Each attempt assumes what the one before found: which buffers change, and which carries differ between lanes.
    mutable: set[str] = set()
    varying: set[Value] = set()
    while True:
        generator = _Generator(launch, mutable, varying)
        text = generator.emit_kernel(kernel, arrays)
        if generator.memory.written == mutable and generator.varying == varying:
            return Generated(text, generator.memory.faults)
        mutable = generator.memory.written
        varying = generator.varying


class _Generator:
    def __init__(self, launch: Launch, mutable: set[str], varying: set[Value]) -> None:
        self._launch = launch
        self._code = CodeWriter(launch.lanes)
        self._values: dict[Value, Symbolic] = {}
        self._queries = _query_answers(launch, self._code.lane)
        self.varying = set(varying)
        self.memory = MemoryWriter(self._code, mutable)
        self._across_lanes = AcrossLanesWriter(self._code, self.memory.rereaders)
        self._control_flow = ControlFlowWriter(self._code, self._emit_region, self.varying)

    def emit_kernel(self, kernel: Op, arrays: Sequence[np.ndarray]) -> str:
        (body,) = kernel.regions
        with errors_at(kernel):
            require(not body.returns, "an OpenCL kernel returns nothing. Store its results.")
            args = _arguments(kernel, arrays)
            own_buffers = [self.memory.allocate(arg.type) for arg in body.args[len(args) :]]
            self._emit_region(body, args + own_buffers)
        self._code.line("if (failed) *fault = failed;")

        parameters = [f"__global char *restrict {arg.name}" for arg in args if isinstance(arg, Buffer)]
        parameters.append("__global int *restrict fault")
        lines = [
            PRELUDE,
            f"__attribute__((intel_reqd_sub_group_size({self._launch.lanes})))",
            # A subgroup is a row of the workgroup: the compiler does not know that get_sub_group_id is uniform.
            f"__attribute__((reqd_work_group_size({self._launch.lanes}, {self._launch.subgroups}, 1)))",
            f"__kernel void run({', '.join(parameters)}) {{",
            *self._code.finish(prologue=["const long lane = get_sub_group_local_id();", "int failed = 0;"]),
            "}",
        ]
        return "\n".join(lines)

    def _emit_region(self, region: Region, args: Sequence[Symbolic]) -> list[Symbolic]:
        self._values.update(zip(region.args, args, strict=True))
        for op in region.ops:
            with errors_at(op):
                results = self._emit_op(op, [self._values[operand] for operand in op.operands])
            self._values.update(zip(op.results, results, strict=True))
            self.memory.synchronize_lanes()
        return [self._values[value] for value in region.returns]

    def _emit_op(self, op: Op, operands: Sequence[Symbolic]) -> Sequence[Symbolic]:
        """Write an op, and return its results."""
        # A named barrier must have all subgroups, so waiting for it is a plain barrier, and arriving is nothing.
        if op.name in HINTS or op.name == "xegpu.nbarrier_arrive":
            return []
        if op.name in ("gpu.barrier", "xegpu.nbarrier_wait"):
            require(not self._code.lanes_may_diverge, "only some lanes get here. Let all of them reach it.")
            self._code.line("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")
            return []
        if op.name in SCF_OPS:
            return self._control_flow.emit(op, operands)
        if op.name in ACCESSES:
            return self.memory.emit_access(op, operands)
        if op.name in ACROSS_LANES:
            return self._across_lanes.emit(op, operands)
        return [self._emit_single_result(op, operands)]

    def _emit_single_result(self, op: Op, operands: Sequence[Symbolic]) -> Symbolic:
        if is_scalar_op(op.name) or op.name == "vector.fma":
            return vectors.emit_pointwise(self._code, op, operands)
        if op.name in MOVING:
            return vectors.emit_moving(self._code, op, operands)
        if op.name in VIEWS:
            return apply_view(op, operands_by_group(op, operands), as_term)
        if op.name in self._queries:
            answer = self._queries[op.name]["xyz".index(op.attr("dimension", "x"))]
            return scalar_array(Term.of(answer))
        if op.name.endswith((".alloc", ".alloca")):
            return self.memory.allocate(op.result.type)
        if op.name.startswith("xegpu."):
            return self._evaluate_xegpu(op, operands)
        return self._emit_other(op, operands)

    def _evaluate_xegpu(self, op: Op, operands: Sequence[Symbolic]) -> Symbolic:
        match op.name:
            case "xegpu.convert_layout" | "xegpu.create_mem_desc":
                return operands[0]
            case "xegpu.init_nbarrier":
                _, members = operands
                has_all = as_term(members).low == self._launch.subgroups
                require(has_all, "OpenCL has no barrier for some subgroups only. Let all take part.")
                return None
            case "xegpu.create_tdesc":
                source, offsets = operands
                return DescriptorTerms(expect_buffer(source), offsets)
            case "xegpu.update_offset":
                descriptor, added = operands
                return descriptor._replace(offsets=descriptor.offsets + added)
            case "xegpu.update_nd_offset":
                return operands[0].shifted(operands_by_group(op, operands)["const_offsets"])
            case "xegpu.create_nd_tdesc":
                return _block_descriptor(op, operands)
        raise unknown_op()

    def _emit_other(self, op: Op, operands: Sequence[Symbolic]) -> Symbolic:
        # Without the dialect, so that tensor.dim and tensor.cast count as memref's do.
        match op.name.partition(".")[2]:
            case "poison":
                return vectors.constant_terms(np.zeros(op.result.shape), op.result.dtype)
            case "step":
                return vectors.constant_terms(np.arange(op.result.type.size), op.result.dtype)
            case "constant_mask" | "create_mask":
                return vectors.emit_mask(self._code, op, operands)
            case "multi_reduction" | "reduction":
                return vectors.emit_reduction(self._code, op, *operands)
            case "bitcast":
                return vectors.emit_bitcast(self._code, op, *operands)
            case "cast":
                return operands[0]
            case "dim":
                memref, dim = operands
                if as_term(dim).constant is not None:
                    return scalar_array(Term.of(memref.shape[as_term(dim).constant]))
        raise unknown_op()


def _arguments(kernel: Op, arrays: Sequence[np.ndarray]) -> list[Symbolic]:
    args: list[Symbolic] = []
    for i, (array, type) in enumerate(zip(arrays, argument_types(kernel), strict=True)):
        if is_buffer(type):
            args.append(Buffer(f"arg{i}", "__global", array.nbytes, array.shape, strides_of(array.shape)))
        else:
            args.append(vectors.constant_terms(array, type.dtype))
    return args


def _query_answers(launch: Launch, lane: Term) -> dict[str, Sequence[Term | int]]:
    """What the ops that ask for ids and sizes give, along x, y and z. Threads lie along x."""
    workgroup = [Term(f"(long)get_group_id({d})", low=0, high=count - 1) for d, count in enumerate(launch.workgroups)]
    x, y, z = workgroup
    subgroup = Term("(long)get_local_id(1)", low=0, high=launch.subgroups - 1)
    return {
        "gpu.block_id": workgroup,
        "gpu.grid_dim": launch.workgroups,
        "gpu.thread_id": (subgroup * launch.lanes + lane, 0, 0),
        "gpu.block_dim": (launch.subgroups * launch.lanes, 1, 1),
        "gpu.global_id": ((x * launch.subgroups + subgroup) * launch.lanes + lane, y, z),
        "gpu.lane_id": (lane,),
        "gpu.subgroup_id": (subgroup,),
        "gpu.num_subgroups": (launch.subgroups,),
        "gpu.subgroup_size": (launch.lanes,),
    }


def _block_descriptor(op: Op, operands: Sequence[Symbolic]) -> DescriptorTerms:
    given = operands_by_group(op, operands)
    buffer = expect_buffer(given["source"])
    shape = [as_term(size) for size in given["const_shape"] or buffer.shape]
    strides = [as_term(stride) for stride in given["const_strides"] or buffer.strides]
    origin = term_array([Term.of(0)] * len(shape))
    return DescriptorTerms(buffer, origin, shape, strides).shifted(given["const_offsets"])
