"""Questions about an op that accesses memory: what it moves, where that comes from, and which lane gets which part."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

import shardwright.xegpu.dialect  # noqa: F401 (registers the groups of operands)
from shardwright.core.ir import Op, Type, Value
from shardwright.mlir.asm.places import Invalid
from shardwright.mlir.asm.syntax import SYNTAX, operand_group
from shardwright.xegpu.descriptors import TENSOR_DESC, Descriptor, is_shared, parse_descriptor
from shardwright.xegpu.levels import Shape, hardware_level

# The ops that read or write memory.
ACCESSES = frozenset(
    {"xegpu.load_nd", "xegpu.store_nd", "xegpu.load_matrix", "xegpu.store_matrix"}
    | {"xegpu.load", "xegpu.store", "xegpu.atomic_rmw"}
    | {"memref.load", "memref.store", "vector.load", "vector.store"}
)
# XeGPU's own accesses and prefetches, which may have a layout.
BLOCK_OPS = frozenset(
    {"xegpu.load_nd", "xegpu.store_nd", "xegpu.prefetch_nd", "xegpu.load_matrix", "xegpu.store_matrix"}
)
SCATTERED_OPS = frozenset({"xegpu.load", "xegpu.store", "xegpu.prefetch", "xegpu.atomic_rmw"})
MEMORY_OPS = BLOCK_OPS | SCATTERED_OPS
# The ops for which neither back end has anything to do.
HINTS = frozenset({"xegpu.prefetch", "xegpu.prefetch_nd", "xegpu.fence", "xegpu.alloc_nbarrier", "memref.dealloc"})


def descriptor_of(op: Op) -> Descriptor | None:
    """The tensor descriptor among an op's operands."""
    for operand in op.operands:
        if operand.type.kind == TENSOR_DESC:
            return parse_descriptor(operand.type)
    return None


def source_of(op: Op) -> Value:
    """The descriptor, buffer or address of an access."""
    return operand_group(op, "source" if op.name.startswith("xegpu.") else "tensor")[0]


def moved_value(op: Op) -> Value | None:
    """What an access loads or stores. A prefetch has nothing."""
    if op.results:
        return op.result
    return op.operands[0] if "x" in SYNTAX[op.name].groups else None


def moved_type(op: Op) -> Type:
    """The type of what an access loads or stores."""
    return (op.results or op.operands)[0].type


def transpose_order(op: Op, rank: int) -> Shape:
    """For each dimension of a block access's vector, that of its descriptor."""
    return op.attr("transpose") or tuple(range(rank))


def chunk_size_of(op: Op) -> int:
    descriptor = descriptor_of(op)
    return descriptor.chunk_size if descriptor else op.attr("chunk_size", 1)


def lanes_per_block(op: Op, descriptor: Descriptor) -> int:
    """Among how many lanes a block access is dealt out. 1 if every thread has all of it."""
    return descriptor.size // max(moved_type(op).size, 1)


@lru_cache(maxsize=1024)
def block_coordinates(op: Op) -> np.ndarray:
    """Which elements a block access moves, counted from the block's corner: an array of [dimension, lane, slot]."""
    descriptor = descriptor_of(op)
    assert descriptor
    rank = len(descriptor.shape)
    lanes = lanes_per_block(op, descriptor)
    moved = moved_type(op)

    coordinates = np.indices(descriptor.shape).transpose(0, *(1 + d for d in transpose_order(op, rank)))
    coordinates = _deal_to_lanes(coordinates, descriptor, lanes)
    if op.attr("packed") and rank == 2 and moved.rank > 1:
        # The rows of one word become the last dimension.
        coordinates = coordinates.reshape(2, lanes, -1, moved.shape[-1], coordinates.shape[-1]).swapaxes(-1, -2)

    blocks = np.stack([coordinates.reshape(rank, lanes, -1)] * descriptor.array_length, 2)
    blocks[-1] += np.arange(descriptor.array_length)[:, None] * descriptor.shape[-1]
    return blocks.reshape(rank, lanes, -1)


def _deal_to_lanes(coordinates: np.ndarray, descriptor: Descriptor, lanes: int) -> np.ndarray:
    """From an array of [dimension, *block] to one of [dimension, lane, *a lane's part]."""
    if lanes <= 1:
        return coordinates[:, None]
    shape = coordinates.shape[1:]
    level = descriptor.layout.level("lane", shape) if descriptor.layout else hardware_level(shape, lanes)
    if not level:
        raise Invalid(
            f"{lanes} lanes cannot share rows of {shape[-1]} elements. Use a width that divides or is a multiple."
        )
    by_lane = coordinates.reshape(len(shape), -1)[:, level.table()]
    return by_lane.reshape(len(shape), lanes, *level.local_shape)


def underlying_buffer(value: Value, definitions: Mapping[Value, Op]) -> Value:
    """The buffer or address that a descriptor, view or cast comes from, as far as no choice is on the way."""
    while op := definitions.get(value):
        if not op.operands or op.regions or re.search("alloc|select|call", op.name):
            break
        value = op.operands[0]
    return value


def is_allocated(buffer: Value, definitions: Mapping[Value, Op]) -> bool:
    """Whether the kernel itself allocates it."""
    return buffer in definitions and "alloc" in definitions[buffer].name


def is_private(value: Value, definitions: Mapping[Value, Op]) -> bool:
    """Whether it leads to a buffer of which each thread has its own."""
    buffer = underlying_buffer(value, definitions)
    return is_allocated(buffer, definitions) and not is_shared(buffer.type)
