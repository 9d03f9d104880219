"""The passes on kernels, from a workgroup's program down to a lane's.

Each pass first runs those above it, and leaves a kernel alone that is below its level already. Its steps are:

    normalize      descriptors no longer move, and loads give plain blocks
    propagate      every vector gets a layout, through `rules` and `transfer`
    barriers       accesses keep their order once subgroups share the work
    blocks, lanes  each vector becomes one owner's part

`rewriter` is the walk over a kernel, and `distributor` adds what `blocks` and `lanes` share. Where an op needs
elements that its owner does not hold, `block_moves` and `fragment_moves` bring them there.
"""

from __future__ import annotations

from collections.abc import Callable

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.program import walk_all
from shardwright.mlir.asm.places import error_at, errors_at, require
from shardwright.xegpu import chips
from shardwright.xegpu.accesses import ACCESSES, SCATTERED_OPS, is_private, source_of, underlying_buffer
from shardwright.xegpu.kernel import (
    COUNT_ATTRIBUTES,
    asks_for_subgroup_id,
    defining_ops,
    is_kernel,
    lanes_written_for,
    layouts_with,
    subgroup_range,
)
from shardwright.xegpu.layout import LEVELS, Layout
from shardwright.xegpu.passes.annotate import annotate
from shardwright.xegpu.passes.barriers import insert_barriers
from shardwright.xegpu.passes.blocks import BlockDistributor
from shardwright.xegpu.passes.lanes import LaneDistributor
from shardwright.xegpu.passes.normalize import normalize
from shardwright.xegpu.passes.propagate import propagate_layouts
from shardwright.xegpu.passes.transfer import merge_level

KernelPass = Callable[[Op, int], Op]  # It gets a kernel, and how many lanes a subgroup has.


def apply_to_kernels(op: Op, rewrite: KernelPass, chip: str | None = None) -> Op:
    """Apply a pass to a kernel, or to every kernel in a module, unless it is written for lanes."""
    if op.name.endswith(".module"):
        chip = chip or chips.target_of(op)
        ops = tuple(apply_to_kernels(inner, rewrite, chip) for inner in op.regions[0].ops)
        return op.with_regions([Region((), ops, ())])
    if not is_kernel(op):
        return op
    with errors_at(op):
        if lanes_written_for(op):
            return op
        _refuse_transposed_gathers(op)
        _refuse_private_stores(op)
        layouts = layouts_with(op, "lane")
        return rewrite(op, layouts[0].lanes if layouts else chips.subgroup_size(chip))


def _refuse_transposed_gathers(kernel: Op) -> None:
    require(
        not any(op.name in SCATTERED_OPS and op.attr("transpose") for op in walk_all(kernel)),
        "it transposes a gather, as only the era of sg_map can. Write it as LLVM 22 does.",
    )


def _refuse_private_stores(kernel: Op) -> None:
    """Each owner would write only its part to its own copy, and find the rest missing."""
    definitions = defining_ops(kernel)
    buffers = {op: underlying_buffer(source_of(op), definitions) for op in walk_all(kernel) if op.name in ACCESSES}
    read = {buffer for op, buffer in buffers.items() if op.results}
    for op, buffer in buffers.items():
        is_distributed_write = op.name.startswith("xegpu.") and "load" not in op.name
        if is_distributed_write and buffer in read and is_private(buffer, definitions):
            raise error_at(
                op, f"{op.name} writes a buffer of which each thread has its own. Put that in shared memory."
            )


def to_subgroups(kernel: Op, lanes: int) -> Op:
    """Give each subgroup its blocks."""
    layouts = layouts_with(kernel, "subgroup")
    if not layouts:
        return kernel
    count = layouts[0].subgroups
    for op in walk_all(kernel):
        if ids := subgroup_range(op):
            count = max(count, ids.stop)
    told_apart = asks_for_subgroup_id(kernel)
    kernel = normalize(kernel)
    distributor = BlockDistributor("subgroup", propagate_layouts(kernel, "subgroup"), count, told_apart)
    # Subgroups that tell themselves apart may not all reach a barrier, so they place their own.
    if count > 1 and not told_apart:
        kernel = insert_barriers(kernel, distributor.access_level)
    return distributor.rewrite_function(kernel, **{COUNT_ATTRIBUTES["subgroup"]: f"{count} : i64"})


def to_instructions(kernel: Op, lanes: int) -> Op:
    """Cut vectors into the blocks of inst_data."""
    if not layouts_with(kernel, "inst"):
        return kernel
    kernel = normalize(to_subgroups(kernel, lanes))
    distributor = BlockDistributor("inst", propagate_layouts(kernel, "inst"), owners=1)
    return distributor.rewrite_function(kernel)


def to_lanes(kernel: Op, lanes: int) -> Op:
    """Give each lane its fragment of every vector."""
    kernel = to_subgroups(kernel, lanes)
    kernel = normalize(to_instructions(kernel, lanes))
    distributor = LaneDistributor("lane", propagate_layouts(kernel, "lane", lanes), lanes)
    return distributor.rewrite_function(kernel, **{COUNT_ATTRIBUTES["lane"]: f"{lanes} : i64"})


def annotate_layouts(kernel: Op, lanes: int, kind: str = "lane") -> Op:
    """Write on every vector the layouts that reach it. At the level `kind`, the hardware's own fill in."""
    kernel = normalize(kernel)
    layouts: dict[Value, Layout | None] = {}
    for level in LEVELS:
        fills_in = level == kind and level != "subgroup"  # The hardware has no layouts for subgroups.
        for value, layout in propagate_layouts(kernel, level, lanes if fills_in else None).items():
            layouts[value] = merge_level(layouts.get(value), layout, level)
    return annotate(kernel, layouts, kind, lanes)
