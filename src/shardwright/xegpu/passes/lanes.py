"""From a subgroup's program to a lane's. Each vector becomes the flat fragment that one lane holds.

Memory and dpas work in the hardware's own layouts. An op that only moves elements is run on their numbers, to
find which each lane must fetch.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Op, Value
from shardwright.mlir.asm.literals import is_splat
from shardwright.mlir.asm.places import Invalid
from shardwright.mlir.dialects.vector import MOVING, combiner_name, move_elements, vector_type
from shardwright.xegpu.accesses import chunk_size_of, source_of, transpose_order
from shardwright.xegpu.chips import DPAS_ROWS, dpas_depth
from shardwright.xegpu.descriptors import WORD_BITS, bit_width
from shardwright.xegpu.kernel import RESULT_LAYOUT, reduction_dims
from shardwright.xegpu.levels import Cut, Level, Shape, element_numbers, hardware_level, positions_along
from shardwright.xegpu.passes.builder import Fields, KernelBuilder
from shardwright.xegpu.passes.fragment_moves import Fragment, FragmentMover, extract_slot, select_slots
from shardwright.xegpu.passes.rules import is_pointwise


class _HardwareBlocks(NamedTuple):
    """How the hardware loads or stores a vector."""

    level: Level  # how it deals out one block
    transposed: bool  # whether it works on the vector's transpose


class LaneDistributor(FragmentMover):
    def visit_default(self, b: KernelBuilder, op: Op) -> None:
        is_static = None not in op.attr("static_position", ())
        gives_vector = op.results and op.results[0].type.kind == "vector"
        if op.name in MOVING and is_static and any(operand.rank for operand in op.operands):
            self._visit_moving(b, op)
        elif gives_vector and (is_pointwise(op) or _repeats_scalar(op)):
            self._visit_pointwise(b, op)
        else:
            super().visit_default(b, op)

    def _visit_moving(self, b: KernelBuilder, op: Op) -> None:
        """The elements of all operands are numbered in one sequence."""
        sources = []
        numbers = []
        start = 0
        for operand in op.operands:
            fragment = self.fragment(operand)
            sources.append(Fragment(fragment.value, fragment.table + start))
            numbers.append(element_numbers(operand.shape) + start)
            start += operand.type.size
        self.define_from(b, op.result, sources, move_elements(op, numbers))

    def _visit_pointwise(self, b: KernelBuilder, op: Op) -> None:
        level = self.planned_level(op.result)
        type = op.result.type.with_shape((math.prod(level.local_shape),))
        operands = [self.parts_at(b, v, level)[0] if v.type.kind == "vector" else self.single(v) for v in op.operands]
        attrs: Fields = {RESULT_LAYOUT: None}
        if constant := op.attr("value"):
            attrs["value"] = constant._replace(type=type)
        self.define(op.result, level, b.clone(op, operands, [type], **attrs))

    def visit_xegpu_convert_layout(self, b: KernelBuilder, op: Op) -> None:
        self.define_from(b, op.result, [self.fragment(op.operands[0])])

    def visit_vector_bitcast(self, b: KernelBuilder, op: Op) -> None:
        """The narrow elements that make up a wide one must be in one lane."""
        (source,) = op.operands
        old_size = source.type.size
        new_size = op.result.type.size
        if old_size > new_size:
            table = self.planned_level(op.result).table()
            x = self.fetch(b, [self.fragment(source)], _subdivide(table, old_size // new_size))
        else:
            table = _subdivide(self.actual_level(source).table(), new_size // old_size)
            x = self.single(source)
        cast = b.emit_value(op.name, vector_type(table.shape[1:], op.result.dtype), x=x)
        self.define_from(b, op.result, [Fragment(cast, table)])

    # Reductions.

    def visit_vector_multi_reduction(self, b: KernelBuilder, op: Op) -> None:
        """Each lane reduces its own elements, and then the lanes combine their results."""
        source, *accumulator = op.operands
        dims = reduction_dims(op)
        level = self.actual_level(source)
        result_level = Level(tuple(cut for d, cut in enumerate(level.cuts) if d not in dims), (), self.owners)
        name = combiner_name(op.attr("kind"), source.dtype)

        def combine(x: Value, y: Value) -> Value:
            return b.emit_value(name, x.type, x=x, y=y)

        slots = np.moveaxis(element_numbers(level.local_shape), dims, range(len(dims)))
        rows = slots.reshape(-1, math.prod(result_level.local_shape)).tolist()
        total = reduce(combine, (select_slots(b, self.single(source), row) for row in rows))
        for d in dims:
            for partners in self._reduction_steps(level.cuts[d]):
                partial = Fragment(total, element_numbers((self.owners, total.type.size)))
                total = reduce(combine, (self.fetch(b, [partial], partial.table[lanes]) for lanes in partners))

        if not op.result.rank:
            total = extract_slot(b, total, 0)
        for value in accumulator:
            initial = self.parts_at(b, value, result_level)[0] if value.rank else self.single(value)
            total = combine(initial, total)
        self.define(op.result, result_level, [total])

    visit_vector_reduction = visit_vector_multi_reduction

    def _reduction_steps(self, cut: Cut) -> Iterator[list[np.ndarray]]:
        """For each step, the partial results that a lane combines. Each array gives a lane for every lane.

        It is a butterfly where it can be one. Otherwise each lane asks all the others, in one order.
        """
        everyone = np.arange(self.owners)
        position = positions_along(cut.axis, everyone)
        count = cut.blocks_per_round

        def lanes_at(other: np.ndarray | int) -> np.ndarray:
            return everyone + (other - position) * cut.axis.stride

        if count.bit_count() == 1 and cut.axis.size % count == 0:
            for bit in range(count.bit_length() - 1):
                yield [everyone, lanes_at(position ^ (1 << bit))]
        else:
            yield [lanes_at(other) for other in range(count)]

    # dpas.

    def visit_xegpu_dpas(self, b: KernelBuilder, op: Op) -> None:
        """In the hardware's steps. Where one overhangs, rows and columns are repeated, and the depth has zeros."""
        left, right, *accumulator = op.operands
        lanes = self.owners
        depth = dpas_depth(left.dtype)
        rows = _dpas_rows(left.shape[0], depth, lanes)
        lefts = self._dpas_operand(b, left, (rows, depth), depth_dim=1)
        rights = self._dpas_operand(b, right, (depth, lanes), depth_dim=0)

        type = vector_type((rows,), op.result.dtype)
        sums = []
        for (i, j), table in _dpas_tables(op.result.shape, (rows, lanes), lanes).items():
            total = self.fetch(b, [self.fragment(accumulator[0])], table) if accumulator else None
            for k in range(0, left.shape[1], depth):
                total = b.emit_value(op.name, type, a=lefts[i, k], b=rights[k, j], acc=total)
            assert total
            sums.append(Fragment(total, table))
        self.define_from(b, op.result, sums)

    def _dpas_operand(self, b: KernelBuilder, value: Value, block: Shape, depth_dim: int) -> dict[Shape, Value]:
        """The fragment of each block, by its corner."""
        zero = Fragment(b.constant(0, vector_type((1,), value.dtype)), np.full((self.owners, 1), value.type.size))
        sources = [self.fragment(value), zero]
        tables = _dpas_tables(value.shape, block, self.owners, depth_dim)
        return {corner: self.fetch(b, sources, table) for corner, table in tables.items()}

    # Block accesses.

    def visit_xegpu_prefetch_nd(self, b: KernelBuilder, op: Op) -> None:
        b.emit_effect(op.name, **self._whole_block_fields(op))

    def visit_xegpu_load_nd(self, b: KernelBuilder, op: Op) -> None:
        value = op.result
        level = self.planned_level(value)
        is_narrow = bit_width(value.dtype) < WORD_BITS
        lanes_go_down = value.rank == 2 and self.owners > 1 and level.cuts[0].axis.size == self.owners
        blocks = self._hardware_blocks(level, transposed=lanes_go_down and not is_narrow)
        if not blocks:  # Every lane loads all of it.
            loaded = b.emit_value(op.name, value.type, **self._whole_block_fields(op))
            self.define(value, self.whole_level(value), [self.as_part(b, loaded)])
            return
        rows_fill_word = is_narrow and level.block[0] * bit_width(value.dtype) == WORD_BITS
        packed = rows_fill_word and transpose_order(op, value.rank) == (0, 1)
        fragments = []
        for fields, table in self._block_accesses(b, op, value, blocks, packed):
            loaded = b.emit_value(op.name, vector_type(table.shape[1:], value.dtype), **fields)
            fragments.append(Fragment(loaded, table))
        self.define_from(b, value, fragments)

    def visit_xegpu_store_nd(self, b: KernelBuilder, op: Op) -> None:
        value = op.operands[0]
        blocks = self._hardware_blocks(self.actual_level(value), transposed=False)
        if not blocks:  # The first lane stores all of it.
            whole = self._whole_block_fields(op) | {"x": self.whole(b, value)}
            self.emit_in_first_sharer(b, self.whole_level(value), lambda inner: inner.emit_effect(op.name, **whole))
            return
        for fields, table in self._block_accesses(b, op, value, blocks, packed=False):
            b.emit_effect(op.name, x=self.fetch(b, [self.fragment(value)], table), **fields)

    def _whole_block_fields(self, op: Op) -> Fields:
        source = source_of(op)
        return self.access_fields(op, source=self.block_descriptor(source, source.shape))

    def _hardware_blocks(self, level: Level, transposed: bool) -> _HardwareBlocks | None:
        """Those in which the lanes have the vector already, or else one for all of it. None if neither can be."""
        shape = level.shape[::-1] if transposed else level.shape
        dealt = None
        if len(shape) == 2:
            across_lanes = level.cuts[0 if transposed else 1]
            dealt = hardware_level((shape[0], across_lanes.round_size), self.owners)
        dealt = dealt or hardware_level(shape, self.owners)
        return _HardwareBlocks(dealt, transposed) if dealt else None

    def _block_accesses(
        self, b: KernelBuilder, op: Op, value: Value, blocks: _HardwareBlocks, packed: bool
    ) -> Iterator[tuple[Fields, np.ndarray]]:
        """For each block, the fields of its access, and the table of the fragment that this moves."""
        order = transpose_order(op, value.rank)
        numbers = element_numbers(value.shape)
        if blocks.transposed:
            order = order[::-1]
            numbers = numbers.T
        block_dims = np.argsort(order).tolist()  # for each dimension of the descriptor
        descriptor = self.block_descriptor(source_of(op), tuple(blocks.level.shape[d] for d in block_dims))
        transpose = order if order == (1, 0) else None
        fields = self.access_fields(op, source=descriptor, transpose=transpose, packed=packed or None)
        for corner, table in _block_tables(numbers, blocks.level).items():
            offsets = b.add_offsets(fields["const_offsets"], [corner[d] for d in block_dims])
            yield fields | {"const_offsets": offsets}, table

    # Matrices in shared memory, of which each lane moves its own blocks.

    def visit_xegpu_load_matrix(self, b: KernelBuilder, op: Op) -> None:
        level = _with_whole_dims_uncut(self.planned_level(op.result))
        type = vector_type(_matrix_shape(level), op.result.dtype)
        fragments = []
        for index, table in zip(level.block_indices(), _tables_by_block(level), strict=True):
            loaded = b.emit_value(op.name, type, **self._matrix_fields(b, op, level, index))
            fragments.append(Fragment(self.as_part(b, loaded), table))
        self.define_from(b, op.result, fragments)

    def visit_xegpu_store_matrix(self, b: KernelBuilder, op: Op) -> None:
        value = op.operands[0]
        level = _with_whole_dims_uncut(self.actual_level(value))
        blocks = []
        for table in _tables_by_block(level):
            flat = self.fetch(b, [self.fragment(value)], table)
            blocks.append(b.as_vector(flat, _matrix_shape(level)))

        def emit_stores(b: KernelBuilder) -> None:
            for index, block in zip(level.block_indices(), blocks, strict=True):
                b.emit_effect(op.name, x=block, **self._matrix_fields(b, op, level, index))

        self.emit_in_first_sharer(b, level, emit_stores)

    def _matrix_fields(self, b: KernelBuilder, op: Op, level: Level, index: Shape) -> Fields:
        fields = self.access_fields(op, source=self.single(source_of(op)), subgroup_block_io=None)
        corner = [0, 0, *self.block_corner(b, level, index)][-2:]
        return fields | {"const_offsets": b.add_offsets(fields["const_offsets"], corner)}

    # Scattered accesses.

    def visit_xegpu_load(self, b: KernelBuilder, op: Op) -> None:
        """The offsets go round the lanes, and each access moves one chunk a lane."""
        buffer, vectors = self.scattered_operands(op)
        chunk = chunk_size_of(op)
        # An atomic's vector has the shape of its descriptor.
        shape = (1, chunk) if chunk > 1 and op.name == "xegpu.atomic_rmw" else (chunk,)
        types = [vector_type(shape, result.dtype) for result in op.results]
        count = vectors["offsets"].type.size
        fragments = []
        for start in range(0, count, self.owners):
            active = min(count - start, self.owners)  # The other lanes repeat these, and are masked off.
            rows = (start + np.arange(self.owners) % active)[:, None]
            table = rows * chunk + np.arange(chunk)
            fields = {
                name: self.fetch(b, [self.fragment(value)], table if name == "x" else rows)
                for name, value in vectors.items()
            }
            if active < self.owners and "mask" in fields:
                is_active = b.as_vector(b.compare_integers("ult", self.owner_id(b), active), (1,))
                fields["mask"] = b.emit_value("arith.andi", is_active.type, x=fields["mask"], y=is_active)
                table[active:] = count * chunk  # the number of no element
            if "x" in fields:
                fields["x"] = b.as_vector(fields["x"], shape)
            for loaded in self.emit_scattered(b, op, types, fields | {"source": buffer}):
                fragments.append(Fragment(self.as_part(b, loaded), table))
        if op.results:
            self.define_from(b, op.result, fragments)

    visit_xegpu_store = visit_xegpu_prefetch = visit_xegpu_atomic_rmw = visit_xegpu_load


def _repeats_scalar(op: Op) -> bool:
    if op.name == "arith.constant":
        return is_splat(op.attr("value"))
    return op.name in ("vector.broadcast", "vector.splat") and not op.operands[0].type.kind


def _subdivide(table: np.ndarray, ratio: int) -> np.ndarray:
    """From a table of wide elements to that of the narrow ones, of which each has `ratio`."""
    return np.add.outer(table * ratio, np.arange(ratio)).reshape(len(table), -1)


def _blocks_of(numbers: np.ndarray, block: Shape) -> dict[Shape, np.ndarray]:
    """The blocks of an array, flat, by their corners."""
    blocks = {}
    for corner in Level.one_owner(numbers.shape, block).local_corners():
        window = tuple(slice(start, start + size) for start, size in zip(corner, block, strict=True))
        blocks[corner] = numbers[window].ravel()
    return blocks


def _block_tables(numbers: np.ndarray, level: Level) -> dict[Shape, np.ndarray]:
    """The table of each block of `numbers`, by its corner, if `level` deals out each."""
    table = level.table()
    return {corner: block[table] for corner, block in _blocks_of(numbers, level.shape).items()}


def _dpas_rows(rows: int, depth: int, lanes: int) -> int:
    """How many rows one step has: the fewest that cover `rows` as far as it can, and that the lanes can share."""
    for count in range(min(rows, DPAS_ROWS), DPAS_ROWS + 1):
        if hardware_level((count, depth), lanes):
            return count
    raise Invalid(f"{lanes} lanes cannot multiply in steps of {depth}. Use 8 or 16 lanes.")


def _dpas_tables(shape: Shape, block: Shape, lanes: int, depth_dim: int | None = None) -> dict[Shape, np.ndarray]:
    """The table of each block of a matrix that is padded to whole blocks. The number after its last stands for zero."""
    numbers = element_numbers(shape)
    for dim in range(2):
        padding = [(0, 0), (0, 0)]
        padding[dim] = (0, -shape[dim] % block[dim])
        if dim == depth_dim:
            numbers = np.pad(numbers, padding, constant_values=math.prod(shape))
        else:
            numbers = np.pad(numbers, padding, mode="edge")
    level = hardware_level(block, lanes)
    assert level
    return _block_tables(numbers, level)


def _with_whole_dims_uncut(level: Level) -> Level:
    """A dimension that a lane has in full needs only one access."""
    return level.with_whole([d for d, cut in enumerate(level.cuts) if cut.is_whole])


def _matrix_shape(level: Level) -> Shape:
    return (1, 1, *level.block)[-2:]


def _tables_by_block(level: Level) -> list[np.ndarray]:
    """For each of a lane's blocks, the table of a fragment that has only that."""
    table = level.table()
    return [table[:, slots] for slots in _blocks_of(element_numbers(level.local_shape), level.block).values()]
