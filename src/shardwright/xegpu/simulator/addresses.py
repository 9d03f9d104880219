"""Which elements of which buffer one thread's access touches. `opencl.addresses` does the same with C expressions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from shardwright.core.ir import Op
from shardwright.mlir.asm.places import require
from shardwright.mlir.interpret.thread import operands_by_group
from shardwright.xegpu.accesses import block_coordinates, chunk_size_of, descriptor_of, moved_type, source_of
from shardwright.xegpu.descriptors import Descriptor, matrix_offset
from shardwright.xegpu.simulator.memory import Access, Pointer
from shardwright.xegpu.simulator.values import LiveDescriptor, Runtime


def resolve_access(op: Op, operands: Sequence[Runtime], thread: str, lane: int, lanes: int) -> Access:
    """That of the thread with this name, which is one of so many `lanes`."""
    given = operands_by_group(op, operands)
    source = given["source"] if "source" in given else given["tensor"]
    require(
        isinstance(source, Pointer | LiveDescriptor), "its source is a number, and no address. Pass an array there."
    )
    if "indices" in given:
        return _memref_access(op, thread, source, given["indices"])
    if op.name in ("xegpu.load_matrix", "xegpu.store_matrix"):
        return _matrix_access(op, thread, source, given["const_offsets"], lane, lanes)
    descriptor = descriptor_of(op)
    if descriptor and not descriptor.scattered:
        return _block_access(op, thread, descriptor, source.shifted(given["const_offsets"]), lane)
    return _scattered_access(op, thread, given, lane)


def _memref_access(op: Op, thread: str, memref: Pointer, corner: Sequence[int]) -> Access:
    moved = moved_type(op)
    rank = len(memref.shape)
    shape = (1,) * (rank - moved.rank) + moved.shape
    coordinates = np.indices(shape).reshape(rank, moved.size).T + np.array(corner, int)
    outside = ((coordinates < 0) | (coordinates >= memref.shape)).any(1)
    return Access(thread, memref, coordinates @ np.array(memref.strides, int), outside=outside)


def _matrix_access(op: Op, thread: str, pointer: Pointer, corner: Sequence[int], lane: int, lanes: int) -> Access:
    shape = moved_type(op).shape
    if op.attr("subgroup_block_io") and lanes > 1:  # The columns go round the lanes, and a flat vector is one column.
        rows, columns = np.indices((*shape, 1)[:2])
        columns = columns * lanes + lane
    else:
        rows, columns = np.indices((1, 1, *shape)[-2:])
    first_row, first_column = map(int, corner)
    rows = rows + first_row
    columns = columns + first_column
    matrix = source_of(op).type
    height, width = matrix.shape
    outside = (rows < 0) | (columns < 0) | (rows >= height) | (columns >= width)
    return Access(thread, pointer, matrix_offset(matrix, rows, columns), outside=outside)


def _block_access(op: Op, thread: str, descriptor: Descriptor, block: LiveDescriptor, lane: int) -> Access:
    in_block = block_coordinates(op)
    rank, lanes, slots = in_block.shape
    coordinates = np.repeat(block.offsets[:, None], slots, 1)
    coordinates[-rank:] += in_block[:, lane % lanes]
    outside = np.any((coordinates < 0) | (coordinates >= np.array(block.shape)[:, None]), axis=0)
    wanted = ~outside if descriptor.boundary_check else True
    return Access(thread, block.pointer, np.array(block.strides) @ coordinates, wanted, outside)


def _scattered_access(op: Op, thread: str, given: Mapping[str, Runtime], lane: int) -> Access:
    source = given["source"]
    if isinstance(source, LiveDescriptor):
        pointer = source.pointer
        offsets = source.offsets
    else:
        pointer = source
        (offsets,) = given["offsets"]
    offsets = np.reshape(offsets, (-1, 1))
    mask = np.reshape(given["mask"], (-1, 1))
    chunk = chunk_size_of(op)
    if moved_type(op).size < offsets.size * chunk:  # They are those of all lanes.
        offsets = offsets[lane : lane + 1]
        mask = mask[lane : lane + 1]
    indices = offsets + np.arange(chunk)
    if op.attr("transpose"):
        return Access(thread, pointer, indices.T, mask.T)
    return Access(thread, pointer, indices, mask)
