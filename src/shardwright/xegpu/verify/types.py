"""Checks of types, which the checks of ops share."""

from __future__ import annotations

import re
from collections.abc import Sequence

from shardwright.core.ir import Type, Value
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.literals import format_type
from shardwright.mlir.asm.places import require
from shardwright.xegpu.descriptors import WORD_BITS, Descriptor, bit_width, elements_per_word, is_shared

_NUMBER = re.compile(r"[su]?i(1|8|16|32|64)|i4|f(16|32|64)|bf16|tf32")
_ADDRESS_DTYPES = ("ui64", "ui32", "i64", "i32")
_OLDER_CHUNK_SIZES = (1, 2, 3, 4, 8, 16, 32, 64, 128, 256)


def is_number(dtype: str) -> bool:
    """Whether XeGPU takes it as the type of an element."""
    return bool(_NUMBER.fullmatch(dtype))


def is_vector_of_numbers(type: Type) -> bool:
    return type.kind == "vector" and is_number(type.dtype)


def expect_shape(what: str, given: Sequence[int], wanted: Sequence[int], why: str) -> None:
    require(
        tuple(given) == tuple(wanted),
        f"expected {what} of shape {list(wanted)}, but found {list(given)}. That is {why}.",
    )


def check_descriptor_type(descriptor: Descriptor, older: bool) -> None:
    rank = len(descriptor.shape)
    is_static = all(0 < size < DYNAMIC for size in descriptor.shape)
    require(rank and is_static, "a descriptor needs at least one extent, all static and positive.")
    if older:
        require(rank <= 2, f"with sg_map a descriptor has rank 1 or 2, not {rank}.")
    if descriptor.memory_space == "slm" and not descriptor.scattered:
        require(rank == 1, "a block in slm must have one dimension.")
    require(descriptor.array_length > 0 and descriptor.chunk_size > 0, "array_length and chunk_size must be positive.")
    if descriptor.chunk_size > 1:
        _check_chunks(descriptor, older)
    _check_layout(descriptor)


def _check_chunks(descriptor: Descriptor, older: bool) -> None:
    shape = descriptor.shape
    chunk = descriptor.chunk_size
    require(len(shape) > 1, f"a chunk_size of {chunk} needs a second dimension. Write [lanes, {chunk}].")
    expect_shape("a descriptor", shape, (*shape[:-1], chunk), "one that ends in chunk_size")
    require(
        chunk * bit_width(descriptor.dtype) % WORD_BITS == 0,
        f"{chunk} elements of {descriptor.dtype} do not fill 32-bit words. Use more.",
    )
    if older:
        sizes = ", ".join(map(str, _OLDER_CHUNK_SIZES))
        require(chunk in _OLDER_CHUNK_SIZES, f"with sg_map, chunk_size is one of {sizes}.")


def _check_layout(descriptor: Descriptor) -> None:
    layout = descriptor.layout
    if not layout or layout.sliced:
        return
    if descriptor.has_sg_map:
        layout.check(descriptor.shape)
        return
    rank = len(descriptor.shape)
    require(layout.rank == rank, f"the layout has rank {layout.rank}, and the tile {rank}.")
    layout.check(descriptor.shape)
    if descriptor.chunk_size > 1 and layout.lane_data:
        packing = elements_per_word(descriptor.dtype)
        require(layout.lane_data[-1] % packing == 0, f"lane_data must end in a multiple of {packing}: a word.")


def check_source_type(source: Value, one_dimensional: bool) -> None:
    """It must be a memref or an address."""
    fits_rank = source.rank == 1 if one_dimensional else source.rank > 0
    is_memref = source.type.kind == "memref" and is_number(source.dtype) and fits_rank
    is_address = not source.type.kind and source.dtype in _ADDRESS_DTYPES
    memref = "a one-dimensional memref" if one_dimensional else "a memref"
    require(is_memref or is_address, f"its source must be {memref} or a pointer, not {format_type(source.type)}.")


def check_source_space(source: Value, descriptor: Descriptor) -> None:
    space = "slm" if is_shared(source.type) else "global"
    require(
        space == descriptor.memory_space,
        f"its source is in {space} memory, and the descriptor in {descriptor.memory_space}.",
    )


def check_source_dtype(source: Value, descriptor: Descriptor) -> None:
    if source.rank:
        require(
            source.dtype == descriptor.dtype, f"its source holds {source.dtype}, and the descriptor {descriptor.dtype}."
        )
