"""Bring a kernel into the form that the other passes expect, without changing what it does.

In that form, descriptors do not move: each access has its own offsets, and a loop carries those. A load gives one
unpacked block, and a gather takes its buffer directly.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from shardwright.core.ir import Attrs, Op, Value
from shardwright.mlir.asm.builder import Extent
from shardwright.mlir.asm.places import require
from shardwright.mlir.asm.syntax import SYNTAX, assemble, mixed_list, operand_group
from shardwright.mlir.dialects.vector import vector_type
from shardwright.xegpu.accesses import descriptor_of, source_of, transpose_order
from shardwright.xegpu.descriptors import TENSOR_DESC, Descriptor, bit_width, parse_descriptor
from shardwright.xegpu.kernel import RESULT_LAYOUT, result_layout
from shardwright.xegpu.layout import Layout
from shardwright.xegpu.passes.builder import Fields, KernelBuilder
from shardwright.xegpu.passes.rewriter import Rewriter
from shardwright.xegpu.passes.transfer import transpose_layout

_LISTS = ("const_offsets", "const_shape", "const_strides")


class _Base(NamedTuple):
    """What of a descriptor does not move."""

    entries: tuple[Extent, ...]  # its buffer, and then for a block the entries of all the `_LISTS`
    lengths: tuple[int, ...] = ()  # of the `_LISTS`; empty for a gather, and for a descriptor that is an argument
    attrs: Attrs = ()

    @property
    def buffer(self) -> Value:
        buffer = self.entries[0]
        assert isinstance(buffer, Value)
        return buffer

    def lists(self) -> Fields:
        remaining = iter(self.entries[1:])
        return {key: tuple(islice(remaining, n)) for key, n in zip(_LISTS, self.lengths, strict=True) if n}


class _Entry(NamedTuple):
    """One of the entries of the base of a descriptor that control flow passes on."""

    model: Value
    position: int


def normalize(kernel: Op) -> Op:
    """Each attempt makes control flow pass the entries that the attempts before it found to vary."""
    passed: set[_Entry] = set()
    while True:
        normalizer = _Normalizer(passed)
        normalized = normalizer.rewrite_function(kernel)
        if normalizer.varying <= passed:
            return normalized
        passed |= normalizer.varying


class _Normalizer(Rewriter):
    """A descriptor's parts are its offsets. Control flow passes those on, after the `passed` entries of its base."""

    def __init__(self, passed: set[_Entry]) -> None:
        super().__init__()
        self.varying: set[_Entry] = set()  # the entries that differ between the bases that may reach a model
        self._passed = passed
        self._bases: dict[Value, _Base] = {}
        self._extents: dict[Value, Extent] = {}  # of new offsets, so that constants can be added up
        self._array_blocks: dict[Value, list[Value]] = {}  # of what stands for a load with array_length
        self._unpacked: dict[Value, Value] = {}  # of what stands for a packed load

    def rewrite_arguments(self, b: KernelBuilder, args: Sequence[Value]) -> tuple[Value, ...]:
        super().rewrite_arguments(b, args)
        for arg in args:
            if arg.type.kind == TENSOR_DESC:
                descriptor = parse_descriptor(arg.type)
                is_one_block = not descriptor.scattered and descriptor.array_length == 1
                require(is_one_block, "make this descriptor inside the kernel.")
                self._bases[arg] = _Base((arg,))
                self.parts[arg] = self._offset_values(b, [0] * arg.rank)
        return tuple(args)

    def visit_default(self, b: KernelBuilder, op: Op) -> None:
        require(
            self._bases.keys().isdisjoint(op.operands),
            "it takes a descriptor, which cannot be distributed. Pass its buffer.",
        )
        self.replace(op.results, b.clone(op, map(self.single, op.operands)))

    def _fields(self, op: Op) -> Fields:
        """The op's attributes and its new operands."""
        rewritten = op.with_operands(map(self.single, op.operands))
        fields = dict(op.attrs)
        for name, kind in SYNTAX[op.name].groups.items():
            fields[name] = mixed_list(rewritten, name) if kind == "mixed" else operand_group(rewritten, name)
        return fields

    # Control flow.

    def parts_to_pass(self, b: KernelBuilder, value: Value, model: Value) -> list[Value]:
        if value not in self._bases:
            return self.parts[value]
        base = self._bases[value]
        first = self._bases.setdefault(model, base)
        require(
            base.lengths == first.lengths and base.buffer.type == first.buffer.type,
            "a descriptor comes from buffers of different types here. Cast them to one.",
        )
        passed = []
        for position, entry in enumerate(base.entries):
            if entry != first.entries[position]:
                self.varying.add(_Entry(model, position))
            if _Entry(model, position) in self._passed:
                passed.append(b.constant(entry))
        return passed + self.parts[value]

    def bind_passed(self, value: Value, model: Value, parts: Sequence[Value]) -> None:
        remaining = iter(parts)
        if base := self._bases.get(model):
            entries = list(base.entries)
            for position in range(len(entries)):
                if _Entry(model, position) in self._passed:
                    entries[position] = next(remaining)
            self._bases[value] = base._replace(entries=tuple(entries))
        self.parts[value] = list(remaining)

    def visit_scf_while(self, b: KernelBuilder, op: Op) -> None:
        super().visit_scf_while(b, op)
        # What its test defines cannot be seen from its body, and must be passed.
        new_test = b.ops[-1].regions[0]
        hidden = {*new_test.args, *(result for inner in new_test.ops for result in inner.results)}
        test, body = op.regions
        for model, value in zip(body.args, test.returns[1:], strict=True):
            if base := self._bases.get(value):
                self.varying.update(_Entry(model, i) for i, entry in enumerate(base.entries) if entry in hidden)

    # Block descriptors.

    def _emit_base(self, b: KernelBuilder, value: Value) -> Value:
        """A block descriptor at offset 0 in the dimensions of its block, or a gather's buffer."""
        base = self._bases[value]
        if not base.lengths:
            return base.buffer
        type = parse_descriptor(value.type)._replace(array_length=1).type
        fields = base.lists() | dict(base.attrs)
        return b.once((base, type), lambda: b.emit_value("xegpu.create_nd_tdesc", type, source=base.buffer, **fields))

    def _offset_values(self, b: KernelBuilder, extents: Sequence[Extent]) -> list[Value]:
        values = [b.constant(extent) for extent in extents]
        self._extents.update(zip(values, extents, strict=True))
        return values

    def _define_descriptor(self, b: KernelBuilder, value: Value, base: _Base, offsets: Sequence[Extent]) -> None:
        self._bases[value] = base
        emitted = self._emit_base(b, value)  # Here, and not in the loop that uses it.
        self.parts[value] = [emitted] if value in self.unused else self._offset_values(b, offsets)

    def _total_offsets(self, b: KernelBuilder, op: Op) -> list[Extent]:
        """Those of the op's descriptor, plus its own."""
        current = [self._extents.get(offset, offset) for offset in self.parts[source_of(op)]]
        added = self._fields(op)["const_offsets"] or [0] * len(current)
        return b.add_offsets(current, added)

    def visit_xegpu_create_nd_tdesc(self, b: KernelBuilder, op: Op) -> None:
        fields = self._fields(op)
        rank = op.result.rank
        offsets = fields["const_offsets"]
        # An access has offsets only for the dimensions of its block. Those before them stay in the base.
        leading = offsets[:-rank]
        base_offsets = leading + [0] * rank if leading else []
        shape = fields["const_shape"]
        strides = fields["const_strides"]
        base = _Base(
            entries=(*fields["source"], *base_offsets, *shape, *strides),
            lengths=(len(base_offsets), len(shape), len(strides)),
            attrs=op.attrs_with(**dict.fromkeys(_LISTS)),
        )
        self._define_descriptor(b, op.result, base, offsets[-rank:] or [0] * rank)

    def visit_xegpu_update_nd_offset(self, b: KernelBuilder, op: Op) -> None:
        self._define_descriptor(b, op.result, self._bases[op.operands[0]], self._total_offsets(b, op))

    def visit_xegpu_store_nd(self, b: KernelBuilder, op: Op) -> None:
        fields = self._fields(op)
        fields["source"] = self._emit_base(b, source_of(op))
        fields["const_offsets"] = self._total_offsets(b, op)
        b.emit_effect(op.name, **fields)

    visit_xegpu_prefetch_nd = visit_xegpu_store_nd

    def visit_xegpu_load_nd(self, b: KernelBuilder, op: Op) -> None:
        """One plain load for each block, and then the ops that give the old result from those."""
        source = op.operands[0]
        descriptor = parse_descriptor(source.type)
        *rows, column = self._total_offsets(b, op)
        shape = [descriptor.shape[d] for d in transpose_order(op, source.rank)]
        fields = dict(op.attrs_with(packed=None, layout=_block_layout(op, descriptor), **{RESULT_LAYOUT: None}))
        fields["source"] = self._emit_base(b, source)

        blocks = []
        for i in range(descriptor.array_length):
            fields["const_offsets"] = [*rows, b.index_op("addi", column, i * descriptor.shape[-1])]
            block = b.emit_value(op.name, op.result.type.with_shape(shape), **fields)
            blocks.append(self._pack(b, block, op.result.shape[-1]) if op.attr("packed") else block)
        if len(blocks) == 1:
            self.parts[op.result] = blocks
            return
        stacked = b.constant(0, op.result.type)
        for i, block in enumerate(blocks):
            stacked = b.emit_value("vector.insert", stacked.type, x=block, into=stacked, static_position=[i])
        self.parts[op.result] = [stacked]
        self._array_blocks[stacked] = blocks

    def _pack(self, b: KernelBuilder, block: Value, factor: int) -> Value:
        """Move each `factor` rows into a last dimension. If only dpas uses the result, these ops end up dead."""
        rows, columns = block.shape
        grouped = b.emit_value("vector.shape_cast", block.type.with_shape((rows // factor, factor, columns)), x=block)
        packed = _swap_last_dims(b, grouped)
        self._unpacked[packed] = block
        return packed

    def visit_vector_extract(self, b: KernelBuilder, op: Op) -> None:
        blocks = self._array_blocks.get(self.single(op.operands[0]))
        position = op.attr("static_position")
        if blocks and len(position) == 1 and position[0] is not None:
            self.parts[op.result] = [blocks[position[0]]]
        else:
            self.visit_default(b, op)

    def visit_xegpu_dpas(self, b: KernelBuilder, op: Op) -> None:
        left, right, *accumulator = map(self.single, op.operands)
        if right in self._unpacked:
            right = self._unpacked[right]
        elif right.rank == 3:
            words, columns, factor = right.shape
            right = b.emit_value(
                "vector.shape_cast", vector_type((words * factor, columns), right.dtype), x=_swap_last_dims(b, right)
            )
        self.replace(op.results, b.clone(op, (left, right, *accumulator)))

    # Scattered descriptors.

    def visit_xegpu_create_tdesc(self, b: KernelBuilder, op: Op) -> None:
        buffer, offsets = op.operands
        self._bases[op.result] = _Base((self.single(buffer),))
        self.parts[op.result] = self.parts[offsets]

    def visit_xegpu_update_offset(self, b: KernelBuilder, op: Op) -> None:
        current, added = map(self.single, op.operands)
        self._bases[op.result] = self._bases[op.operands[0]]
        self.parts[op.result] = [b.emit_value("arith.addi", current.type, x=current, y=added)]

    def visit_xegpu_load(self, b: KernelBuilder, op: Op) -> None:
        fields = self._fields(op)
        if descriptor := descriptor_of(op):
            fields |= self._without_descriptor(b, op, descriptor)
        operands, attrs = assemble(op.name, fields)
        self.replace(op.results, b.emit(op.name, operands, [result.type for result in op.results], attrs))

    visit_xegpu_store = visit_xegpu_prefetch = visit_xegpu_atomic_rmw = visit_xegpu_load

    def _without_descriptor(self, b: KernelBuilder, op: Op, descriptor: Descriptor) -> Fields:
        """The fields that say what the op's scattered descriptor did."""
        buffer = self._emit_base(b, source_of(op))
        offsets = self.single(source_of(op))
        layout = op.attr("layout", descriptor.layout)
        if op.name == "xegpu.atomic_rmw":  # It has no form without a descriptor, so it gets one of its own.
            type = descriptor._replace(layout=None).type
            return {
                "source": b.emit_value("xegpu.create_tdesc", type, source=buffer, offsets=offsets),
                "layout": layout,
            }
        fields: Fields = {"source": buffer, "offsets": offsets, "layout": layout}
        if op.name == "xegpu.prefetch":
            fields["layout"] = None
            fields["offset_align_byte"] = None if buffer.rank else bit_width(descriptor.dtype) // 8
        elif descriptor.chunk_size > 1:
            fields["chunk_size"] = descriptor.chunk_size
        return fields


def _block_layout(load: Op, descriptor: Descriptor) -> Layout | None:
    """The first layout that a load states which fits one unpacked block."""
    rank = len(descriptor.shape)
    candidates = [load.attr("layout"), result_layout(load)]
    if descriptor.layout:
        candidates.append(transpose_layout(descriptor.layout, transpose_order(load, rank)))
    return next((layout for layout in candidates if layout and layout.rank == rank), None)


def _swap_last_dims(b: KernelBuilder, x: Value) -> Value:
    first, second, third = x.shape
    return b.emit_value("vector.transpose", x.type.with_shape((first, third, second)), x=x, permutation=(0, 2, 1))
