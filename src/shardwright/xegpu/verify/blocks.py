"""Checks of the ops that make and use a block descriptor."""

from __future__ import annotations

from shardwright.core.ir import Op
from shardwright.mlir.asm.literals import format_type
from shardwright.mlir.asm.places import require
from shardwright.mlir.asm.syntax import operand_group
from shardwright.xegpu.accesses import moved_type, source_of, transpose_order
from shardwright.xegpu.descriptors import Descriptor, parse_descriptor
from shardwright.xegpu.verify.types import (
    check_source_dtype,
    check_source_space,
    check_source_type,
    expect_shape,
    is_vector_of_numbers,
)


def check_create(op: Op, older: bool) -> None:
    source = op.operands[0]
    descriptor = parse_descriptor(op.result.type)
    check_source_type(source, one_dimensional=False)
    check_source_space(source, descriptor)

    offsets = op.attr("const_offsets")
    shape = op.attr("const_shape")
    strides = op.attr("const_strides")
    require(source.rank or (shape and strides), "a pointer has no shape or strides of its own. Give both.")
    if older:
        require(offsets, "with sg_map it needs offsets. Give one for each dimension of the source.")
    ranks = {len(entries) for entries in (offsets, shape, strides, source.shape) if entries}
    require(len(ranks) == 1, f"its offsets, shape, strides and source have ranks {sorted(ranks)}. Make them agree.")
    (source_rank,) = ranks
    rank = len(descriptor.shape)
    require(rank <= source_rank, f"the descriptor has rank {rank}, more than its source's {source_rank}.")

    check_source_dtype(source, descriptor)
    require(not descriptor.scattered, "it makes a block descriptor, and this one is scattered. Use create_tdesc.")


def _checked_descriptor(op: Op) -> Descriptor:
    """The op's descriptor, which must be for a block, and fit the op's offsets."""
    descriptor = parse_descriptor(source_of(op).type)
    require(not descriptor.scattered, "it needs a block descriptor, and this one is scattered. Use create_nd_tdesc.")
    offsets = op.attr("const_offsets")
    if offsets is not None:
        rank = len(descriptor.shape)
        require(len(offsets) == rank, f"it has {len(offsets)} offsets, and the descriptor {rank} dimensions.")
    require(
        all(offset.dtype == "index" for offset in operand_group(op, "const_offsets")),
        "its offsets must be of type index.",
    )
    return descriptor


def check_update(op: Op, older: bool) -> None:
    _checked_descriptor(op)
    require(op.result.type == op.operands[0].type, "its result must have the type of its descriptor.")


def check_prefetch(op: Op, older: bool) -> None:
    _checked_descriptor(op)


def check_access(op: Op, older: bool) -> None:
    descriptor = _checked_descriptor(op)
    moved = moved_type(op)
    rank = len(descriptor.shape)
    require(is_vector_of_numbers(moved) and moved.rank, f"it moves a vector, not {format_type(moved)}.")
    require(moved.dtype == descriptor.dtype, f"its vector holds {moved.dtype}, and the descriptor {descriptor.dtype}.")
    require(rank <= 2, f"it moves blocks of one or two dimensions, not {rank}.")
    require(op.results or descriptor.array_length == 1, "it stores one block. Leave array_length out.")
    require(
        sorted(transpose_order(op, rank)) == list(range(rank)), f"transpose must have each of 0 to {rank - 1} once."
    )
    if not older and moved.rank == 1 and moved.size < descriptor.size:
        _check_lanes_part(moved.size, descriptor)
    else:
        _check_vector_shape(op, descriptor)


def _check_lanes_part(size: int, descriptor: Descriptor) -> None:
    require(
        not descriptor.layout,
        "a lane's part comes from a descriptor without a layout. Drop that, or move the whole block.",
    )
    require(
        descriptor.size % size == 0,
        f"expected a lane's part, but {size} does not divide the descriptor's {descriptor.size}.",
    )


def _check_vector_shape(op: Op, descriptor: Descriptor) -> None:
    """The vector is the whole block, or with an sg_map one lane's part. A message says how its shape follows."""
    moved = moved_type(op)
    rank = len(descriptor.shape)
    require(rank == 2 or not op.attr("packed"), "only a block of two dimensions can be packed.")

    shape = [descriptor.shape[d] for d in transpose_order(op, rank)]
    why = f"the descriptor's {list(descriptor.shape)}"
    if op.attr("transpose"):
        why += f", transposed to {shape}"
    lanes = 1
    if descriptor.layout and descriptor.has_sg_map:
        lanes = descriptor.layout.lanes
        grid = descriptor.layout.lane_layout
        shape = [size // count for size, count in zip(shape, grid, strict=True)]
        why += f", over wi_layout {list(grid)}"
    if op.attr("packed"):
        rows, columns = shape
        factor = moved.shape[-1]
        shape = [rows // factor, columns, factor]
        why += f", with its rows packed by {factor}"
    if descriptor.array_length > 1:
        shape = [descriptor.array_length, *shape]
        why += f", behind array_length {descriptor.array_length}"

    expect_shape("a vector", moved.shape, shape, why)
    require(moved.size * lanes == descriptor.size, f"a vector of {list(moved.shape)} leaves out part of {why}.")
