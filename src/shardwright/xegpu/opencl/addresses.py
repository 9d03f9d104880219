"""Which elements of which buffer a lane's access touches. `simulator.addresses` does the same with numbers."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardwright.core.ir import Op
from shardwright.mlir.interpret.thread import operands_by_group
from shardwright.xegpu.accesses import block_coordinates, chunk_size_of, descriptor_of, moved_type, source_of
from shardwright.xegpu.descriptors import Descriptor, matrix_offset
from shardwright.xegpu.opencl.terms import Term, as_term
from shardwright.xegpu.opencl.values import Buffer, DescriptorTerms, Symbolic, expect_buffer
from shardwright.xegpu.opencl.writer import CodeWriter


@dataclass(frozen=True)
class Address:
    """One element. It is skipped unless all tests of `wanted` hold, and is a fault unless those of `inside` do too."""

    buffer: Buffer
    index: Term  # from the buffer's offset
    wanted: Sequence[str] = ()
    inside: Sequence[str] = ()


def addresses_of(code: CodeWriter, op: Op, operands: Sequence[Symbolic], lane: Term) -> list[Address]:
    """That of each element that `lane` moves."""
    given = operands_by_group(op, operands)
    if "indices" in given:
        return _memref_addresses(op, given["tensor"], [as_term(index) for index in given["indices"]])
    if op.name in ("xegpu.load_matrix", "xegpu.store_matrix"):
        corner = [as_term(offset) for offset in given["const_offsets"]]
        return _matrix_addresses(op, given["source"], corner, lane, code.lanes)
    descriptor = descriptor_of(op)
    if descriptor and not descriptor.scattered:
        return _block_addresses(code, op, descriptor, given["source"].shifted(given["const_offsets"]), lane)
    return _scattered_addresses(code, op, given, lane)


def _flat_index(coordinates: Iterable[Term | int], strides: Sequence[Term | int]) -> Term:
    return sum((Term.of(i * stride) for i, stride in zip(coordinates, strides, strict=True)), Term.of(0))


def _bounds_tests(coordinates: Iterable[Term], shape: Sequence[Term | int]) -> list[str]:
    return [test for i, size in zip(coordinates, shape, strict=True) for test in i.bounds_tests(size)]


def _memref_addresses(op: Op, memref: Buffer, corner: Sequence[Term]) -> list[Address]:
    moved = moved_type(op)
    shape = (1,) * (len(memref.shape) - moved.rank) + moved.shape
    addresses = []
    for steps in np.ndindex(shape):
        coordinates = [start + step for start, step in zip(corner, steps, strict=True)]
        index = _flat_index(coordinates, memref.strides)
        addresses.append(Address(memref, index, inside=_bounds_tests(coordinates, memref.shape)))
    return addresses


def _matrix_addresses(op: Op, buffer: Buffer, corner: Sequence[Term], lane: Term, lanes: int) -> list[Address]:
    matrix = source_of(op).type
    shape = moved_type(op).shape
    steps: list[tuple[int, Term | int]]
    if op.attr("subgroup_block_io"):  # The columns go round the lanes, and a flat vector is one column.
        steps = [(i, lane + j * lanes) for i, j in np.ndindex((*shape, 1)[:2])]
    else:
        steps = [(i, j) for i, j in np.ndindex((1, 1, *shape)[-2:])]
    first_row, first_column = corner
    addresses = []
    for i, j in steps:
        row = first_row + i
        column = first_column + j
        tests = _bounds_tests((row, column), matrix.shape)
        addresses.append(Address(buffer, matrix_offset(matrix, row, column), inside=tests))
    return addresses


def _block_addresses(
    code: CodeWriter, op: Op, descriptor: Descriptor, block: DescriptorTerms, lane: Term
) -> list[Address]:
    """Every lane's elements lie as those of lane 0 do, from a corner of its own."""
    coordinates = block_coordinates(op)
    first_elements = coordinates[:, :, 0]
    own = block.shifted([code.by_lane(by_lane - by_lane[0], lane) for by_lane in first_elements])
    start = _flat_index(own.offsets, block.strides)
    last = _flat_index([size - 1 for size in block.shape], block.strides)
    goes_forward = all(stride.low >= 0 for stride in block.strides)

    addresses = []
    for steps in coordinates[:, 0].T.tolist():
        tests = _bounds_tests(own.shifted(steps).offsets, block.shape)
        index = start + _flat_index(steps, block.strides[-len(steps) :])
        if goes_forward:  # The index is only used where the tests hold.
            index = replace(index, low=max(index.low, 0), high=min(index.high, last.high))
        if descriptor.boundary_check:
            addresses.append(Address(block.buffer, index, wanted=tests))
        else:
            addresses.append(Address(block.buffer, index, inside=tests))
    return addresses


def _scattered_addresses(code: CodeWriter, op: Op, given: Mapping[str, Symbolic], lane: Term) -> list[Address]:
    source = given["source"]
    if isinstance(source, DescriptorTerms):
        buffer = source.buffer
        offsets = list(source.offsets.flat)
    else:
        buffer = expect_buffer(source)
        offsets = list(given["offsets"][0].flat)
    mask = list(given["mask"].flat)
    chunk = chunk_size_of(op)
    if moved_type(op).size < len(offsets) * chunk:  # They are those of all lanes.
        offsets = [code.look_up("index", offsets, lane)]
        mask = [code.look_up("i1", mask, lane)]
    addresses = []
    for offset, wanted in zip(offsets, mask, strict=True):
        addresses += [Address(buffer, offset + i, wanted=[wanted.text]) for i in range(chunk)]
    return addresses
