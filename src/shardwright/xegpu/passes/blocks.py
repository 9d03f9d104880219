"""Cut a kernel's vectors into blocks: those of each subgroup, or those of each instruction.

Both are one pass. For instructions there is a single owner, which has all the blocks.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from shardwright.core.ir import Op, Value
from shardwright.core.rules import Index, Loop, Rule
from shardwright.mlir.asm.literals import is_splat
from shardwright.mlir.asm.places import require
from shardwright.mlir.dialects.vector import combiner_name
from shardwright.xegpu.accesses import moved_value, source_of, transpose_order
from shardwright.xegpu.descriptors import MEM_DESC, parse_descriptor
from shardwright.xegpu.kernel import RESULT_LAYOUT
from shardwright.xegpu.layout import Layout
from shardwright.xegpu.levels import Cut, Level, Shape
from shardwright.xegpu.passes.anchors import dpas_vectors, stated_layouts
from shardwright.xegpu.passes.block_moves import BlockMover, join_blocks, split_blocks
from shardwright.xegpu.passes.builder import Fields, KernelBuilder
from shardwright.xegpu.passes.distributor import fits_descriptor
from shardwright.xegpu.passes.rules import has_loops, is_pointwise, vector_rule
from shardwright.xegpu.passes.transfer import transpose_layout


class BlockDistributor(BlockMover):
    def access_level(self, op: Op, value: Value) -> Level:
        """How an access or a dpas cuts one of its vectors: as it says itself, or else as is planned."""
        for layout in stated_layouts(op, value):
            if layout.has(self.level):
                return self.level_of(layout, value.shape)
        return self.planned_level(value)

    def _remaining_layout(self, op: Op, value: Value) -> Layout | None:
        """The levels that are left for later passes, for a vector that the op makes or takes."""
        stated = stated_layouts(op, value)
        layout = stated[0] if stated else self.layouts.get(value)
        return layout.without(self.level) if layout else None

    def _result_attrs(self, op: Op) -> Fields:
        layout = self._remaining_layout(op, op.result) if op.result.rank else None
        return {RESULT_LAYOUT: str(layout) if layout else None}

    def _clone(self, b: KernelBuilder, op: Op, operands: Sequence[Value], shape: Shape, **attrs: object) -> Value:
        """The op with a result of another shape, and with the layout that remains."""
        (result,) = b.clone(op, operands, [op.result.type.with_shape(shape)], **attrs, **self._result_attrs(op))
        return result

    # Accesses.

    def visit_xegpu_load_nd(self, b: KernelBuilder, op: Op) -> None:
        level = self.access_level(op, op.result)
        fields = self._block_access_fields(op, level, self._remaining_layout(op, op.result))
        type = op.result.type.with_shape(level.block)
        blocks = [b.emit_value(op.name, type, **self._at_block(b, op, fields, level, i)) for i in level.block_indices()]
        self.define(op.result, level, blocks)

    def visit_xegpu_store_nd(self, b: KernelBuilder, op: Op) -> None:
        value = op.operands[0]
        level = self.access_level(op, value)
        fields = self._block_access_fields(op, level, self._remaining_layout(op, value))
        blocks = self.parts_at(b, value, level)

        def emit_stores(b: KernelBuilder) -> None:
            for index, block in zip(level.block_indices(), blocks, strict=True):
                b.emit_effect(op.name, x=block, **self._at_block(b, op, fields, level, index))

        self.emit_in_first_sharer(b, level, emit_stores)

    visit_xegpu_load_matrix = visit_xegpu_load_nd
    visit_xegpu_store_matrix = visit_xegpu_store_nd

    def visit_xegpu_prefetch_nd(self, b: KernelBuilder, op: Op) -> None:
        source = source_of(op)
        layout = op.attr("layout") or parse_descriptor(source.type).layout
        is_cut = layout and layout.has(self.level) and layout.rank == source.rank
        level = self.level_of(layout if is_cut else None, source.shape)
        fields = self._block_access_fields(op, level, layout.without(self.level) if layout else None)

        def emit_prefetches(b: KernelBuilder) -> None:
            for index in level.block_indices():
                b.emit_effect(op.name, **self._at_block(b, op, fields, level, index))

        self.emit_in_first_sharer(b, level, emit_prefetches)

    def _block_access_fields(self, op: Op, level: Level, layout: Layout | None) -> Fields:
        """Those of an access to one block, at the offsets of the whole access."""
        source = source_of(op)
        if source.type.kind == MEM_DESC:
            new_source = self.single(source)
        else:
            dims = _vector_dims(op, level)
            shape = tuple(level.block[d] for d in dims)
            new_source = self.block_descriptor(source, shape, transpose_layout(layout, dims) if layout else None)
        return self.access_fields(op, source=new_source, layout=layout, subgroup_block_io=None)

    def _at_block(self, b: KernelBuilder, op: Op, fields: Fields, level: Level, index: Shape) -> Fields:
        """`fields`, with the offsets moved to one of this owner's blocks."""
        corner = self.block_corner(b, level, index)
        offsets = fields["const_offsets"]
        shift = [0] * (len(offsets) - len(corner)) + [corner[d] for d in _vector_dims(op, level)]
        return fields | {"const_offsets": b.add_offsets(offsets, shift)}

    def visit_xegpu_load(self, b: KernelBuilder, op: Op) -> None:
        buffer, vectors = self.scattered_operands(op)
        moved = moved_value(op)
        level, offsets_level = self._scattered_levels(op, vectors["offsets"])
        if op.name == "xegpu.atomic_rmw":
            require(not level.shared_axes(), "subgroups that share an element would each update it. Give each its own.")
        parts = {}
        for name, value in vectors.items():
            own_level = level if name == "x" else offsets_level
            parts[name] = self.parts_at(b, value, own_level) if value.rank else [self.single(value)]
        types = [result.type.with_shape(level.block) for result in op.results]
        common = {"source": buffer, "layout": self._remaining_layout(op, moved) if moved else None}

        def emit_accesses(b: KernelBuilder) -> list[Value]:
            results: list[Value] = []
            for blocks in zip(*parts.values(), strict=True):
                results += self.emit_scattered(b, op, types, common | dict(zip(parts, blocks, strict=True)))
            return results

        if op.results:
            self.define(op.result, level, emit_accesses(b))
        else:
            self.emit_in_first_sharer(b, level, emit_accesses)

    visit_xegpu_store = visit_xegpu_prefetch = visit_xegpu_atomic_rmw = visit_xegpu_load

    def _scattered_levels(self, op: Op, offsets: Value) -> tuple[Level, Level]:
        """That of what a scattered access moves, and that of its offsets and its mask."""
        moved = moved_value(op)
        level = self.access_level(op, moved) if moved else self.planned_level(offsets)
        if not moved or moved.shape == offsets.shape:
            return level, level
        if moved.rank <= offsets.rank:  # a single chunk
            return self.whole_level(moved), self.whole_level(offsets)
        level = level.with_whole([moved.rank - 1])  # A chunk stays in one piece.
        *rows, chunk = level.cuts
        return level, Level(tuple(rows), (*level.replicated, chunk.axis), level.owners)

    # Ops that have no rule.

    def visit_xegpu_dpas(self, b: KernelBuilder, op: Op) -> None:
        """A subgroup takes the whole depth at once, and instructions take it in steps."""
        left, right, *accumulator = op.operands
        level = self.access_level(op, op.result)
        rows, columns = level.cuts
        _, stated_depth = self.access_level(op, left).cuts
        step = stated_depth.data if self.level == "inst" else stated_depth.size
        (depth,) = Level.one_owner((stated_depth.size,), (step,)).cuts

        lefts = self.parts_at(b, left, Level((rows, depth), (*level.replicated, columns.axis), level.owners))
        rights = self.parts_at(b, right, Level((depth, columns), (*level.replicated, rows.axis), level.owners))
        sums: dict[Shape, Value] = {}
        if accumulator:
            sums = dict(zip(level.block_indices(), self.parts_at(b, accumulator[0], level), strict=True))

        type = op.result.type.with_shape(level.block)
        layouts = {key: self._remaining_layout(op, value) for key, value in dpas_vectors(op).items()}
        for k in range(depth.rounds):
            for i, j in level.block_indices():
                left_block = lefts[i * depth.rounds + k]
                right_block = rights[k * columns.rounds + j]
                sums[i, j] = b.emit_value(op.name, type, a=left_block, b=right_block, acc=sums.get((i, j)), **layouts)
        self.define(op.result, level, list(sums.values()))

    def visit_xegpu_convert_layout(self, b: KernelBuilder, op: Op) -> None:
        (source,) = op.operands
        level = self.planned_level(op.result)
        old = self._remaining_layout(op, source)
        new = self._remaining_layout(op, op.result)
        blocks = self.parts_at(b, source, level)
        if old != new and fits_descriptor(old, level.block) and fits_descriptor(new, level.block):
            blocks = [
                b.emit_value(op.name, block.type, x=block, input_layout=old, target_layout=new) for block in blocks
            ]
        self.define(op.result, level, blocks)

    def visit_arith_constant(self, b: KernelBuilder, op: Op) -> None:
        if op.result.type.kind != "vector" or not is_splat(op.attr("value")):
            super().visit_default(b, op)
            return
        level = self.planned_level(op.result)
        value = op.attr("value")._replace(type=op.result.type.with_shape(level.block))
        block = self._clone(b, op, (), level.block, value=value)
        self.define(op.result, level, [block] * level.block_count)

    def visit_vector_step(self, b: KernelBuilder, op: Op) -> None:
        level = self.planned_level(op.result)
        steps = self._clone(b, op, (), level.block)
        blocks = []
        for index in level.block_indices():
            (start,) = self.block_corner(b, level, index)
            starts = b.emit_value("vector.broadcast", steps.type, x=b.constant(start))
            blocks.append(b.emit_value("arith.addi", steps.type, x=steps, y=starts))
        self.define(op.result, level, blocks)

    def visit_vector_bitcast(self, b: KernelBuilder, op: Op) -> None:
        if op.result not in self.layouts:
            super().visit_default(b, op)
            return
        (source,) = op.operands
        level = self.planned_level(op.result)
        old_size = source.shape[-1]
        new_size = op.result.shape[-1]
        if level.block[-1] * old_size % new_size:  # A block would end inside an element of the source.
            level = level.with_whole([source.rank - 1])
        *rows, last = level.cuts
        source_level = level._replace(cuts=(*rows, Cut(old_size, last.axis, last.data * old_size // new_size)))
        blocks = [self._clone(b, op, [block], level.block) for block in self.parts_at(b, source, source_level)]
        self.define(op.result, level, blocks)

    def visit_vector_create_mask(self, b: KernelBuilder, op: Op) -> None:
        if op.result not in self.layouts:
            super().visit_default(b, op)
            return
        level = self.planned_level(op.result)
        type = op.result.type.with_shape(level.block)
        ends = op.attr("mask_dim_sizes") or [self.single(operand) for operand in op.operands]
        blocks = []
        for index in level.block_indices():
            corner = self.block_corner(b, level, index)
            sizes = [b.index_value("subi", end, start) for end, start in zip(ends, corner, strict=True)]
            blocks.append(b.emit_value("vector.create_mask", type, sizes=sizes, **self._result_attrs(op)))
        self.define(op.result, level, blocks)

    visit_vector_constant_mask = visit_vector_create_mask

    # Ops that have a rule.

    def visit_default(self, b: KernelBuilder, op: Op) -> None:
        rule = vector_rule(op)
        if not has_loops(rule) or not any(value in self.layouts for value in op.results + op.operands):
            super().visit_default(b, op)
            return
        result_level, *levels = self._levels_by_rule(op, rule)
        parts = [
            self.parts_at(b, operand, level) if operand.rank else self.parts[operand]
            for operand, level in zip(op.operands, levels, strict=True)
        ]
        if is_pointwise(op):
            self._emit_for_each_block(b, op, result_level, parts)
            return

        # Any other op runs once, on the owner's blocks side by side.
        operands = [join_blocks(b, level, blocks) for level, blocks in zip(levels, parts, strict=True)]
        reduced = [d for d, index in enumerate(rule.operands[0]) if isinstance(index, Loop) and index.reduction]
        if any(levels[0].cuts[d].blocks_per_round > 1 for d in reduced):
            operands[0] = self._gather_partial_results(b, op.attr("kind"), operands[0], levels[0], reduced)
        shape = result_level.local_shape
        sizes = shape[: len(op.attr("sizes"))] if op.attr("sizes") else None
        result = self._clone(b, op, operands, shape, sizes=sizes)
        self.define(op.result, result_level, split_blocks(b, result_level, result))

    def _levels_by_rule(self, op: Op, rule: Rule) -> list[Level]:
        """Those of the result and of each operand. Each loop is cut as the vector that has all loops is planned."""
        if "reduction" in op.name or not op.result.rank:
            leader = op.operands[0]
            leader_indices = rule.operands[0]
        else:
            leader = op.result
            leader_indices = rule.results[0]
        level = self.planned_level(leader).with_whole([d for d, index in enumerate(leader_indices) if not index])
        cuts: dict[Index, Cut] = {index: cut for index, cut in zip(leader_indices, level.cuts, strict=True) if index}
        vectors = zip((*rule.results, *rule.operands), op.results + op.operands, strict=True)
        return [_following_level(level, cuts, indices, value.shape) for indices, value in vectors]

    def _emit_for_each_block(self, b: KernelBuilder, op: Op, level: Level, parts: Sequence[Sequence[Value]]) -> None:
        blocks = []
        for i in range(level.block_count):
            operands = [own[i % len(own)] for own in parts]  # A scalar has one part, which all blocks use.
            blocks.append(self._clone(b, op, operands, level.block))
        self.define(op.result, level, blocks)

    def _gather_partial_results(
        self, b: KernelBuilder, kind: str, x: Value, level: Level, dims: Sequence[int]
    ) -> Value:
        """Each subgroup reduces `dims` to one element, and then gets those of the others beside its own."""
        for d in dims:
            x = _reduce_to_one(b, kind, x, d)
        cuts = [Cut(cut.blocks_per_round, cut.axis, 1) if d in dims else cut for d, cut in enumerate(level.cuts)]
        spread = level._replace(cuts=tuple(cuts))
        gathered = spread.with_whole(dims)
        blocks = self.move_through_shared_memory(b, split_blocks(b, spread, x), spread, gathered)
        return join_blocks(b, gathered, blocks)


def _vector_dims(op: Op, level: Level) -> list[int]:
    """For each dimension of a block access's descriptor, that of its vector."""
    return np.argsort(transpose_order(op, len(level.cuts))).tolist()


def _following_level(leader: Level, cuts: Mapping[Index, Cut], indices: Sequence[Index], shape: Shape) -> Level:
    """The level of a vector that `indices` index, in an op whose loops the `leader` cuts as `cuts` says."""
    whole = Level.whole(shape, 1).cuts
    own = tuple(cuts.get(index, uncut) for index, uncut in zip(indices, whole, strict=True))
    unused_axes = tuple(cut.axis for cut in leader.cuts if not any(cuts.get(index) is cut for index in indices))
    return Level(own, leader.replicated + unused_axes, leader.owners)


def _reduce_to_one(b: KernelBuilder, kind: str, x: Value, dim: int) -> Value:
    """Combine halves, or else slices, until the dimension has size 1. That needs no neutral element."""
    while x.shape[dim] > 1:
        size = x.shape[dim]
        piece_shape = x.type.with_dim(dim, size // 2 if size % 2 == 0 else 1).shape
        x, *others = split_blocks(b, Level.one_owner(x.shape, piece_shape), x)
        for other in others:
            x = b.emit_value(combiner_name(kind, x.dtype), x.type, x=x, y=other)
    return x
