"""Checks of gathers, scatters and atomics. They take a scattered descriptor, or else a buffer and offsets."""

from __future__ import annotations

import math

from shardwright.core.ir import Op, Value
from shardwright.mlir.asm.literals import format_type
from shardwright.mlir.asm.places import require
from shardwright.mlir.asm.syntax import operand_group
from shardwright.xegpu.accesses import descriptor_of, moved_type, source_of
from shardwright.xegpu.descriptors import Descriptor, bit_width, parse_descriptor
from shardwright.xegpu.levels import Shape
from shardwright.xegpu.verify.types import (
    check_source_dtype,
    check_source_space,
    check_source_type,
    expect_shape,
    is_number,
)

_OLDER_MAX_BYTES = 512  # the most that one access moves in the era of sg_map


def _expect_dtype(what: str, value: Value, dtype: str) -> None:
    fits = value.dtype == dtype and value.type.kind in ("vector", "")
    require(fits, f"its {what} must hold {dtype}, not {format_type(value.type)}.")


def _check_scattered(descriptor: Descriptor) -> None:
    require(descriptor.scattered, "it needs a scattered descriptor, and this one is a block. Use create_tdesc.")


def _offsets_shape(descriptor: Descriptor) -> Shape:
    """The descriptor's shape without its chunks."""
    return descriptor.shape[:-1] if descriptor.chunk_size > 1 else descriptor.shape


def check_create_or_update(op: Op, older: bool) -> None:
    descriptor = parse_descriptor(op.result.type)
    source, offsets = op.operands
    _expect_dtype("offsets", offsets, "index")
    _check_scattered(descriptor)
    why = f"the descriptor's {list(descriptor.shape)} without its chunks"
    expect_shape("offsets", offsets.shape, _offsets_shape(descriptor), why)
    if op.name == "xegpu.create_tdesc":
        check_source_type(source, one_dimensional=True)
        check_source_space(source, descriptor)
        check_source_dtype(source, descriptor)
    if older:
        size = math.prod(descriptor.shape) * bit_width(descriptor.dtype) // 8
        require(size <= _OLDER_MAX_BYTES, f"with sg_map it covers at most {_OLDER_MAX_BYTES} bytes, not {size}.")
        require(offsets.rank == 1, "with sg_map its shape is [lanes] or [lanes, chunk].")


def _checked_descriptor(op: Op) -> Descriptor | None:
    """The op's scattered descriptor, or None if it has a buffer and offsets."""
    descriptor = descriptor_of(op)
    offsets = operand_group(op, "offsets")
    for vector in offsets:
        _expect_dtype("offsets", vector, "index")
    require(bool(offsets) != bool(descriptor), "give it a scattered descriptor, or else a buffer and offsets.")
    if descriptor:
        _check_scattered(descriptor)
    else:
        check_source_type(source_of(op), one_dimensional=True)
    return descriptor


def check_prefetch(op: Op, older: bool) -> None:
    _checked_descriptor(op)
    is_address = not op.operands[0].type.kind
    has_alignment = op.attr("offset_align_byte") is not None
    require(is_address == has_alignment, "give offset_align_byte with a pointer, and only then.")


def check_access(op: Op, older: bool) -> None:
    descriptor = _checked_descriptor(op)
    moved = moved_type(op)
    source = source_of(op)
    (mask,) = operand_group(op, "mask")
    _expect_dtype("mask", mask, "i1")
    require(moved.kind in ("vector", "") and is_number(moved.dtype), f"it moves a vector, not {format_type(moved)}.")
    if source.rank:
        require(source.dtype == moved.dtype, f"its vector holds {moved.dtype}, and its source {source.dtype}.")
    if not descriptor:
        _check_shapes_with_offsets(op, mask)
        return
    require(moved.rank and mask.rank, "with a descriptor, its value and its mask are vectors.")
    if older:
        _check_older_shapes(op, mask, descriptor)
    else:
        _check_shapes_with_descriptor(op, mask, descriptor)


def _check_shapes_with_offsets(op: Op, mask: Value) -> None:
    moved = moved_type(op)
    (offsets,) = operand_group(op, "offsets")
    chunk = op.attr("chunk_size", 1)
    require(chunk > 0, "chunk_size must be positive.")
    expect_shape("offsets", offsets.shape, mask.shape, "that of the mask")
    is_one_lanes_chunk = mask.type.size == 1 and moved.size == chunk and (moved.rank or not mask.rank)
    if not is_one_lanes_chunk:
        wanted = (*mask.shape, chunk) if chunk > 1 else mask.shape
        expect_shape("a vector", moved.shape, wanted, f"the mask's {list(mask.shape)} with chunks of {chunk}")


def _check_shapes_with_descriptor(op: Op, mask: Value, descriptor: Descriptor) -> None:
    moved = moved_type(op)
    chunk = descriptor.chunk_size
    why = f"the descriptor's {list(descriptor.shape)}"
    expect_shape("a mask", mask.shape, _offsets_shape(descriptor), f"{why} without its chunks")
    if moved.shape == (chunk,) and descriptor.shape != (chunk,):
        require(not descriptor.layout, "a lane's part comes from a descriptor without a layout. Drop that.")
    else:
        expect_shape("a vector", moved.shape, descriptor.shape, f"{why}; a lane's would be [{chunk}]")


def _check_older_shapes(op: Op, mask: Value, descriptor: Descriptor) -> None:
    why = f"the descriptor's {list(descriptor.shape)}"
    expect_shape("a mask", mask.shape[:1], _offsets_shape(descriptor), f"the first of {why}")
    wanted = descriptor.shape[::-1]
    if len(wanted) > 1:
        require(op.attr("transpose"), "with sg_map, chunks must be transposed. Add transpose.")
        why += ", transposed"
    if descriptor.layout:
        chunk = descriptor.chunk_size
        require(math.prod(descriptor.layout.lane_data) == chunk, f"wi_data must hold a chunk of {chunk}.")
        wanted = (*wanted[:-1], 1)
        why += ", for one lane"
    expect_shape("a vector", moved_type(op).shape, wanted, why)


def check_atomic(op: Op, older: bool) -> None:
    source, mask, update = op.operands
    descriptor = parse_descriptor(source.type)
    _expect_dtype("mask", mask, "i1")
    for value in (update, op.result):
        _expect_dtype("values", value, descriptor.dtype)
    for value in (update, op.result):
        expect_shape("a vector", value.shape, descriptor.shape, "the descriptor's")
    _check_scattered(descriptor)
    expect_shape("a mask", mask.shape, _offsets_shape(descriptor), "the descriptor's without its chunks")
    kind = op.attr("kind")
    if kind != "assign":
        require(kind.endswith("f") == ("f" in descriptor.dtype), f"its kind is not one for {descriptor.dtype}.")
