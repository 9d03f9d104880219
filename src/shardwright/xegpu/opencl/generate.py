"""Write a lane's program as an OpenCL kernel with sub-groups.

A vector is an array of names, so ops that only move elements cost nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.literals import numpy_type
from shardwright.mlir.asm.places import Invalid, at, need
from shardwright.mlir.dialects.memref import VIEWS, strides_of, viewed
from shardwright.mlir.dialects.scalars import is_scalar_op
from shardwright.mlir.dialects.scf import SCF
from shardwright.mlir.dialects.vector import MOVING, combining
from shardwright.mlir.interpret.thread import fields
from shardwright.xegpu.descriptors import is_shared, value_of
from shardwright.xegpu.kernel import ACCESSES, Launch, argument_types
from shardwright.xegpu.opencl.across_lanes import Across
from shardwright.xegpu.opencl.addresses import Window, buffer_of, places, scalar, shifted, term_array
from shardwright.xegpu.opencl.control_flow import Flow
from shardwright.xegpu.opencl.scalars import PRELUDE, Term, expression
from shardwright.xegpu.opencl.vectors import bitcast, constants, moving, pointwise, reduced
from shardwright.xegpu.opencl.writer import Buffer, Source
from shardwright.xegpu.simulator.thread import HINTS


class Generated(NamedTuple):
    """The kernel `run` takes the buffers, and then an int. That gets the number, from 1, of an op among `faults`."""

    text: str
    faults: Sequence[Op]
    written: set[str]


def generate(kernel: Op, launch: Launch, arrays: Sequence[np.ndarray]) -> Generated:
    """For buffers of the shapes of `arrays`, and for their scalars."""
    # Each round assumes what the one before found: which buffers change, and which carries differ between lanes.
    written, varying = set[str](), set[Value]()
    while True:
        generator = _Generator(launch, written, set(varying))
        found = generator.kernel(kernel, arrays)
        if (found.written, generator.flow.varying) == (written, varying):
            return found
        written, varying = found.written, generator.flow.varying


class _Generator:
    def __init__(self, launch: Launch, written: set[str], varying: set[Value]) -> None:
        self.launch, self.c, self.values = launch, Source(launch.lanes, written), dict[Value, Any]()
        self.across, self.flow = Across(self.c), Flow(self.c, self.region, varying)

    def kernel(self, kernel: Op, arrays: Sequence[np.ndarray]) -> Generated:
        (body,), args, lanes = kernel.regions, list[Any](), self.launch.lanes
        with at(kernel):
            need(not body.returns, "an OpenCL kernel returns nothing. Store its results.")
            for i, (x, type) in enumerate(zip(arrays, argument_types(kernel), strict=True)):
                own = type.kind in ("memref", "*")
                args.append(
                    Buffer(f"arg{i}", "__global", x.nbytes, x.shape, strides_of(x.shape)) if own else constants(x, type)
                )
            self.region(body, args + [self.allocate(v.type) for v in body.args[len(args) :]])
        self.c.line("")
        buffers = [f"__global char *restrict {arg.name}" for arg in args if isinstance(arg, Buffer)]
        head = f"__attribute__((intel_reqd_sub_group_size({lanes})))\n"
        # A subgroup is a row of the workgroup: the compiler does not know that get_sub_group_id is uniform.
        head += f"__attribute__((reqd_work_group_size({lanes}, {self.launch.subgroups}, 1)))\n"
        head += f"__kernel void run({', '.join([*buffers, '__global int *restrict fault'])}) {{"
        lines = [PRELUDE, head, *self.c.heading, "  const long lane = get_sub_group_local_id();", "  int failed = 0;"]
        lines += [*self.c.lines, "  if (failed) *fault = failed;", "}"]
        return Generated("\n".join(lines), self.c.faults, self.c.writes)

    def allocate(self, type: Type) -> Buffer:
        need(DYNAMIC not in type.shape, "OpenCL needs its size to be static.")
        size, space = type.size * numpy_type(type.dtype).itemsize, "__local" if is_shared(type) else "__private"
        self.c.heading.append(f"  {space} long {(name := self.c.name())}[{size // 8 + 1}];")
        return Buffer(name, space, size, type.shape, strides_of(type.shape))

    def region(self, region: Region, args: Sequence[Any]) -> list[Any]:
        self.values.update(zip(region.args, args, strict=True))
        for op in region.ops:
            with at(op):
                made = self.op(op, [self.values[v] for v in op.operands])
            self.values.update(zip(op.results, made if isinstance(made, list) else [made], strict=False))
            self.c.settle()
        return [self.values[v] for v in region.returns]

    def op(self, op: Op, xs: list[Any]) -> Any:
        c, name, launch = self.c, op.name.partition(".")[2], self.launch
        if op.name in HINTS or name in ("init_nbarrier", "nbarrier_arrive"):
            whole = name != "init_nbarrier" or scalar(xs[1]).low == launch.subgroups
            return need(whole, "OpenCL has no barrier for some subgroups only. Let all take part.")
        if is_scalar_op(op.name) or op.name == "vector.fma":
            return pointwise(c, op, xs)
        if op.name in VIEWS:
            return viewed(op, fields(op, xs), scalar)
        if op.name in SCF:
            return getattr(self.flow, f"scf_{name}")(op, xs)
        if op.name == "vector.bitcast":
            return bitcast(c, xs[0], op.operands[0].dtype, op.result.type)
        if op.name in MOVING:
            return moving(c, op, xs)
        if op.name in ACCESSES:
            return self.access(op, xs)
        axis = "xyz".find(op.attr("dimension", "x"))
        group = Term(f"(long)get_group_id({axis})", False, 0, launch.workgroups[axis] - 1)
        subgroup = Term("(long)get_local_id(1)", False, 0, launch.subgroups - 1)
        known = {
            "block_id": group,
            "grid_dim": launch.workgroups[axis],
            "thread_id": (subgroup * launch.lanes + c.lane, 0, 0)[axis],
            "global_id": group if axis else (group * launch.subgroups + subgroup) * launch.lanes + c.lane,
            "block_dim": (launch.subgroups * launch.lanes, 1, 1)[axis],
            "lane_id": c.lane,
            "subgroup_id": subgroup,
            "num_subgroups": launch.subgroups,
            "subgroup_size": launch.lanes,
        }
        match name:
            case _ if name in known:
                return term_array([Term.of(known[name])], ())
            case "poison":
                return constants(np.zeros(op.result.shape), op.result.type)
            case "barrier" | "nbarrier_wait":
                need(not c.parted, "only some lanes get here. Let all of them reach it.")
                return c.line("barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);")
            case "dpas" | "shuffle" | "subgroup_reduce":
                need(not c.parted, "only some lanes get here. It needs all.")
                return getattr(self.across, name)(op, *xs)
            case "step":
                return constants(np.arange(op.result.type.size), op.result.type)
            case "constant_mask" | "create_mask":
                sizes = list(map(scalar, op.attr("mask_dim_sizes", xs)))
                tests = (
                    " && ".join(f"{i} < {n}" for i, n in zip(k, sizes, strict=True))
                    for k in np.ndindex(*op.result.shape)
                )
                return term_array((c.let("i1", test, any(n.varies for n in sizes)) for test in tests), op.result.shape)
            case "multi_reduction" | "reduction":
                dims = op.attr("reduction_dims", (0,))
                rows = np.moveaxis(xs[0], dims, range(len(dims))).reshape(-1, *op.result.shape)
                return reduced(
                    c, op.attr("kind"), op.result.dtype, [*xs[1:], *(rows[i, ...] for i in range(len(rows)))]
                )
            case "alloc" | "alloca":
                return self.allocate(op.result.type)
            case "dim" if scalar(xs[1]).low == scalar(xs[1]).high:
                return term_array([Term.of(xs[0].shape[int(scalar(xs[1]).low)])], ())
            case "convert_layout" | "cast" | "create_mem_desc":
                return xs[0]
            case "create_tdesc":
                return Window(buffer_of(xs[0]), xs[1])
            case "update_offset":
                return xs[0]._replace(offsets=xs[0].offsets + xs[1])
            case "update_nd_offset":
                return shifted(xs[0], fields(op, xs)["const_offsets"])
            case "create_nd_tdesc":
                given, buffer = fields(op, xs), buffer_of(xs[0])
                shape = list(map(scalar, given["const_shape"] or buffer.shape))
                strides = list(map(scalar, given["const_strides"] or buffer.strides))
                return shifted(
                    Window(buffer, term_array([Term.of(0)] * len(shape), [-1]), shape, strides), given["const_offsets"]
                )
        raise Invalid("the OpenCL back end does not know this op. Run it in the simulator.")

    def access(self, op: Op, xs: Sequence[Any]) -> Any:
        c, type, own = self.c, value_of(op), places(self.c, op, xs, self.c.lane)
        if op.name == "xegpu.atomic_rmw":

            def combined(x: Term, old: Term) -> str:
                return (
                    str(x)
                    if op.attr("kind") == "assign"
                    else expression(combining(op.attr("kind"), type.dtype), [old, x])
                )

            pairs = zip(own, xs[2].flat, strict=True)
            return term_array((c.update(op, place, type.dtype, partial(combined, x)) for place, x in pairs), type.shape)
        if not op.results:
            return [c.store(op, place, type.dtype, x) for place, x in zip(own, xs[0].flat, strict=True)]  # type: ignore[func-returns-value]
        if (
            op.name != "xegpu.load_nd"
            or own[0].buffer.name in c.written
            or any(c.may_fail(place, type.dtype) for place in own)
        ):
            # A gather's mask may differ between lanes, and so may what each keeps in a buffer of its own.
            alike = op.name != "xegpu.load" and own[0].buffer.space != "__private"
            loads = (c.let(type.dtype, c.load(op, p, type.dtype), p.index.varies or not alike) for p in own)
            return term_array(loads, type.shape)
        # It is read where it is used.
        terms = [Term(c.load(op, place, type.dtype), True) for place in own]
        if not places(self.c, op, xs, Term.of(0))[0].index.varies:
            theirs = [places(self.c, op, xs, Term.of(lane)) for lane in range(c.lanes)]
            for slot, term in enumerate(terms):
                self.across.elsewhere[term] = lambda lane, slot=slot: c.load(op, theirs[lane][slot], type.dtype)  # type: ignore[misc]
        return term_array(terms, type.shape)
