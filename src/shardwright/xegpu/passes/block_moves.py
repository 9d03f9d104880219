"""Bring a subgroup the blocks of a vector that an op needs: out of what it holds, or else through shared memory.

The parts of a vector are an owner's blocks, in the order of `Level.block_indices`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.mlir.asm.builder import Extent
from shardwright.mlir.asm.places import require
from shardwright.mlir.dialects.vector import vector_type
from shardwright.xegpu.descriptors import MEM_DESC, bit_width
from shardwright.xegpu.kernel import subgroup_range
from shardwright.xegpu.levels import Cut, Level, Shape, element_numbers
from shardwright.xegpu.passes.builder import KernelBuilder
from shardwright.xegpu.passes.distributor import Distributor

_STORED_AS = {"index": "i64", "i1": "i8"}  # A matrix cannot hold these types.


def join_blocks(b: KernelBuilder, level: Level, blocks: Sequence[Value]) -> Value:
    """One vector with an owner's blocks side by side."""
    if len(blocks) == 1:
        return blocks[0]
    joined = b.constant(0, vector_type(level.local_shape, blocks[0].dtype))
    ones = (1,) * joined.rank
    for corner, block in zip(level.local_corners(), blocks, strict=True):
        joined = b.emit_value(
            "vector.insert_strided_slice", joined.type, x=block, into=joined, offsets=corner, strides=ones
        )
    return joined


def split_blocks(b: KernelBuilder, level: Level, joined: Value) -> list[Value]:
    """The inverse of `join_blocks`."""
    return [b.extract_block(joined, corner, level.block) for corner in level.local_corners()]


class BlockMover(Distributor):
    # Inside an scf.if with sg_id_range, the vectors from around it of which other subgroups hold parts. Else None.
    _out_of_reach: frozenset[Value] | None = None

    def rewrite_branch(self, op: Op, region: Region, b: KernelBuilder) -> list[Value]:
        """In the first region of an scf.if with sg_id_range, the owners are the subgroups of that range."""
        ids = subgroup_range(op)
        if not ids or self.level != "subgroup" or region is not op.regions[0]:
            return super().rewrite_branch(op, region, b)
        saved = (self.first_owner, self.owners, self._out_of_reach)
        self._out_of_reach = frozenset(value for value in region.captures() if self._is_split(value))
        self.first_owner = ids.start
        self.owners = len(ids)
        yielded = super().rewrite_branch(op, region, b)
        self.first_owner, self.owners, self._out_of_reach = saved
        return yielded

    def _is_split(self, value: Value) -> bool:
        return not all(cut.is_whole for cut in self.actual_level(value).cuts)

    def planned_level(self, value: Value) -> Level:
        layout = self.layouts.get(value)
        if layout and layout.subgroups < self.owners and self.told_apart:
            return self.whole_level(value)  # Its layout is that of a range, which takes its blocks.
        return super().planned_level(value)

    def parts_at(self, b: KernelBuilder, value: Value, level: Level) -> list[Value]:
        if self._out_of_reach:
            require(
                value not in self._out_of_reach,
                "other subgroups hold part of its operand. Make that inside sg_id_range.",
            )
        actual = self.actual_level(value)
        blocks = self.parts[value]
        if actual.holds_same(level) and actual.block == level.block:
            return blocks
        return b.once((value, level, self.first_owner), lambda: self._move(b, blocks, actual, level))

    def _move(self, b: KernelBuilder, blocks: Sequence[Value], old: Level, new: Level) -> list[Value]:
        differing = [d for d, cut in enumerate(old.cuts) if not cut.holds_same(new.cuts[d], self.owners)]
        if not all(old.cuts[d].is_whole for d in differing):
            return self.move_through_shared_memory(b, blocks, old, new)
        joined = join_blocks(b, old, blocks)
        for d in differing:
            joined = self._select_own(b, joined, d, new.cuts[d])
        return split_blocks(b, new, joined)

    def _select_own(self, b: KernelBuilder, x: Value, dim: int, cut: Cut) -> Value:
        """This owner's blocks along a dimension that it has whole.

        No vector op takes a slice at a dynamic offset, so each round's blocks are all extracted, and one is selected.
        """
        block_shape = x.type.with_dim(dim, cut.data).shape
        position = b.index_value("remui", self.position_along(b, cut.axis), cut.blocks_per_round)

        def extract(start: int) -> Value:
            return b.extract_block(x, [start if d == dim else 0 for d in range(x.rank)], block_shape)

        blocks = []
        for round_start in range(0, cut.size, cut.round_size):
            selected, *others = map(extract, range(round_start, round_start + cut.round_size, cut.data))
            for i, other in enumerate(others, 1):
                is_own = b.compare_integers("eq", position, i)
                selected = b.emit_value("arith.select", selected.type, condition=is_own, x=other, y=selected)
            blocks.append(selected)
        local_shape = x.type.with_dim(dim, cut.rounds * cut.data).shape
        return join_blocks(b, Level.one_owner(local_shape, block_shape), blocks)

    def move_through_shared_memory(
        self, b: KernelBuilder, blocks: Sequence[Value], old: Level, new: Level
    ) -> list[Value]:
        """Store the old blocks in a matrix that has the vector's rows one below the other, and load the new ones."""
        require(
            self._out_of_reach is None,
            "it needs a barrier, which would wait for subgroups outside sg_id_range. Use one layout.",
        )
        dtype = blocks[0].dtype
        matrix = _allocate_matrix(b, old.shape, _STORED_AS.get(dtype, dtype))

        def store_blocks(b: KernelBuilder) -> None:
            for index, block in zip(old.block_indices(), blocks, strict=True):
                self._store_block(b, matrix, old, index, block)

        self.emit_in_first_sharer(b, old, store_blocks)
        b.emit_effect("gpu.barrier")
        loaded = [self._load_block(b, matrix, new, index, dtype) for index in new.block_indices()]
        b.emit_effect("gpu.barrier")  # A loop may come round to the stores.
        return loaded

    def _plane_offsets(self, b: KernelBuilder, level: Level, index: Shape) -> dict[Shape, list[Extent]]:
        """Where each plane of a block lies in the matrix. A plane is its last two dimensions, at a leading position."""
        *row_starts, column = self.block_corner(b, level, index)
        row_shape = level.shape[:-1]
        first_row: Extent = 0
        for start, size in zip(row_starts, row_shape, strict=True):
            first_row = b.index_op("addi", b.index_op("muli", first_row, size), start)
        row_numbers = element_numbers(row_shape)
        offsets = {}
        for position in np.ndindex(*level.block[:-2]):
            rows_above = int(row_numbers[position].flat[0])
            offsets[position] = [b.index_op("addi", first_row, rows_above), column]
        return offsets

    def _store_block(self, b: KernelBuilder, matrix: Value, level: Level, index: Shape, block: Value) -> None:
        if block.dtype != matrix.dtype:
            block = b.widen(block, matrix.dtype)
        for position, offsets in self._plane_offsets(b, level, index).items():
            plane = block
            if position:
                plane = b.emit_value(
                    "vector.extract", vector_type(block.shape[-2:], block.dtype), x=block, static_position=position
                )
            plane = b.as_vector(plane, _plane_shape(block.shape))
            b.emit_effect("xegpu.store_matrix", x=plane, source=matrix, const_offsets=offsets)

    def _load_block(self, b: KernelBuilder, matrix: Value, level: Level, index: Shape, dtype: str) -> Value:
        block = b.constant(0, vector_type(level.block, matrix.dtype))
        plane_type = vector_type(_plane_shape(level.block), matrix.dtype)
        for position, offsets in self._plane_offsets(b, level, index).items():
            plane = b.emit_value("xegpu.load_matrix", plane_type, source=matrix, const_offsets=offsets)
            plane = b.as_vector(plane, level.block[-2:])
            if position:
                block = b.emit_value("vector.insert", block.type, x=plane, into=block, static_position=position)
            else:
                block = plane
        return block if dtype == matrix.dtype else b.narrow(block, dtype)


def _plane_shape(shape: Shape) -> Shape:
    return (1, *shape)[-2:]


def _allocate_matrix(b: KernelBuilder, shape: Shape, dtype: str) -> Value:
    *rows, columns = (1, *shape)
    size = math.prod(shape) * bit_width(dtype) // 8
    buffer = b.emit_value("memref.alloca", Type((size,), "i8", "memref<{}, 3>"))
    type = Type((math.prod(rows), columns), dtype, f"{MEM_DESC}<{{}}>")
    return b.emit_value("xegpu.create_mem_desc", type, source=buffer)
