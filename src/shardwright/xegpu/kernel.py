"""Questions about a whole kernel: the level at which it is written, how many threads run it, and what it takes.

A thread runs the kernel's text once. It is a lane, a subgroup or a whole workgroup, as the kernel's level says.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from shardwright.core.ir import Op, Type, Value
from shardwright.core.ir.program import walk_all
from shardwright.mlir.asm.kinds import KINDS
from shardwright.mlir.asm.places import errors_at, require
from shardwright.mlir.asm.syntax import SYNTAX
from shardwright.xegpu.accesses import descriptor_of, lanes_per_block, moved_type, source_of, underlying_buffer
from shardwright.xegpu.chips import DEFAULT_LANES
from shardwright.xegpu.descriptors import TENSOR_DESC, parse_descriptor
from shardwright.xegpu.layout import Layout

# The attributes in which the passes record how many run a function. Without one, the code is for all of them at once.
COUNT_ATTRIBUTES = {"subgroup": "shardwright.subgroups", "lane": "shardwright.lanes"}
RESULT_LAYOUT = "layout_result_0"  # the attribute in which any op may give the layout of its result
MAX_THREADS = 1 << 14  # of a workgroup; the simulator keeps them all alive at once
_POINTER = "*"  # the form of an argument's type, if it is an address
_LANE_OPS = {"gpu.lane_id", "gpu.thread_id", "gpu.global_id", "gpu.shuffle", "gpu.subgroup_reduce"}


def is_kernel(op: Op) -> bool:
    """Whether it is a function with a body that is for a GPU."""
    if not (op.name.endswith(".func") and op.regions):
        return False
    return op.name == "gpu.func" or any(inner.name.startswith("xegpu.") for inner in walk_all(op))


def defining_ops(function: Op) -> dict[Value, Op]:
    return {result: op for op in walk_all(function) for result in op.results}


def defined_values(op: Op) -> list[Value]:
    """Its results, and the arguments of its regions."""
    return [*op.results, *(arg for region in op.regions for arg in region.args)]


def reduction_dims(op: Op) -> tuple[int, ...]:
    """Those of a vector.multi_reduction, or the one of a vector.reduction."""
    return op.attr("reduction_dims", (0,))


def result_layout(op: Op) -> Layout | None:
    text = op.attr(RESULT_LAYOUT)
    return Layout.parse(text) if text else None


def layouts_with(function: Op, level: str) -> list[Layout]:
    """The layouts in a function's types and attributes that describe a level."""
    return [layout for op in walk_all(function) for layout in _layouts_on(op) if layout and layout.has(level)]


def _layouts_on(op: Op) -> Iterator[Layout | None]:
    for value in defined_values(op):
        if value.type.kind == TENSOR_DESC:
            yield parse_descriptor(value.type).layout
    for _, attribute in op.attrs:
        if isinstance(attribute, Layout):
            yield attribute
    yield result_layout(op)


def asks_for_subgroup_id(function: Op) -> bool:
    return any(op.name == "gpu.subgroup_id" for op in walk_all(function))


def subgroup_range(op: Op) -> range | None:
    """The subgroups among which the layouts inside a branch deal out their blocks, if they are not all."""
    found = re.fullmatch(r"#xegpu.range<\[(\d+), (\d+)\]>", op.attr("sg_id_range", ""))
    return range(int(found[1]), int(found[2])) if found and op.name == "scf.if" else None


def _recorded_count(function: Op, level: str) -> int | None:
    text = function.attr(COUNT_ATTRIBUTES[level])
    return KINDS["i64"].read(text) if text else None


def _lanes_sharing(op: Op) -> int:
    """Among how many lanes an access through a descriptor is dealt out. 1 for any other op."""
    descriptor = descriptor_of(op)
    if descriptor and op.name in ("xegpu.load_nd", "xegpu.store_nd"):
        return lanes_per_block(op, descriptor)
    if descriptor and op.name in ("xegpu.load", "xegpu.store"):
        return math.prod(descriptor.shape) // moved_type(op).size
    return 1


def _is_for_one_lane(op: Op) -> bool:
    return op.name in _LANE_OPS or (op.name == "xegpu.dpas" and op.result.rank == 1)


def lanes_written_for(function: Op, subgroup_size: int = DEFAULT_LANES) -> int | None:
    """How many lanes run it, or None if it is not written for lanes."""
    ops = list(walk_all(function))
    counts = {_lanes_sharing(op) for op in ops}
    recorded = _recorded_count(function, "lane")
    counts.add(recorded or 1)
    counts.discard(1)
    require(len(counts) < 2, f"it is written for {' and for '.join(map(str, sorted(counts)))} lanes. Use one number.")
    if counts:
        return counts.pop()
    if recorded:
        return recorded
    return subgroup_size if any(map(_is_for_one_lane, ops)) else None


def lacks_subgroup_count(function: Op) -> bool:
    """Whether it tells subgroups apart without saying how many there are."""
    if _recorded_count(function, "subgroup") or function.attr("known_block_size"):
        return False
    return asks_for_subgroup_id(function) and not layouts_with(function, "subgroup")


class Launch(NamedTuple):
    """How many threads run a kernel."""

    workgroups: tuple[int, ...]  # along x, y and z
    subgroups: int  # 1 if a thread stands for a whole workgroup
    lanes: int  # 1 if a thread stands for a whole subgroup

    @staticmethod
    def of(
        function: Op,
        workgroups: tuple[int, ...] = (),
        subgroups: int | None = None,
        subgroup_size: int = DEFAULT_LANES,
    ) -> Launch:
        """What is not given comes from the function's attributes, or else is 1."""
        with errors_at(function):
            lanes = lanes_written_for(function, subgroup_size)
            if layouts_with(function, "subgroup"):
                subgroups = 1
            elif not subgroups:
                threads = math.prod(function.attr("known_block_size", ()))
                subgroups = _recorded_count(function, "subgroup") or max(threads // (lanes or subgroup_size), 1)
            workgroups = workgroups or function.attr("known_grid_size", ())
            grid = (*workgroups, 1, 1, 1)[:3]
            lanes = lanes or 1
            require(min(*grid, subgroups, lanes) > 0, "it needs at least one workgroup, subgroup and lane.")
            require(subgroups * lanes <= MAX_THREADS, f"a workgroup can have at most {MAX_THREADS:,} threads.")
        return Launch(grid, subgroups, lanes)


def _pointee_dtypes(function: Op) -> dict[Value, str]:
    """For each integer that is used as an address, the type of what lies there."""
    definitions = defining_ops(function)
    dtypes: dict[Value, str] = {}
    for op in walk_all(function):
        has_source = op.name in SYNTAX and "source" in SYNTAX[op.name].groups
        if not has_source or op.name == "xegpu.prefetch" or source_of(op).type.kind:
            continue
        address = underlying_buffer(source_of(op), definitions)
        if not address.type.kind:
            dtypes.setdefault(address, moved_type(op).dtype)
    return dtypes


def argument_types(function: Op) -> list[Type]:
    """The types of what a caller passes. That of an address has the form "*", and takes an array of any shape."""
    pointees = _pointee_dtypes(function)
    # The body's further arguments are the workgroup's own buffers.
    args = function.regions[0].args[: len(function.attr("function_type").inputs)]
    return [Type((), pointees[arg], _POINTER) if arg in pointees else arg.type for arg in args]


def is_buffer(argument_type: Type) -> bool:
    return argument_type.kind in ("memref", _POINTER)
