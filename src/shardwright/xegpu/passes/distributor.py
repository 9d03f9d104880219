"""What the passes for subgroups, for instructions and for lanes share.

A distributor writes the program of one owner. Each vector has a planned level, which its layout gives, and an actual
one, in which its op left it. An op asks for its operands at the level that it needs, and they are moved if they differ.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.sharding import Axis
from shardwright.mlir.asm.builder import Extent
from shardwright.mlir.asm.literals import INDEX
from shardwright.mlir.asm.places import require
from shardwright.mlir.asm.syntax import SYNTAX, assemble, mixed_list, operand_group
from shardwright.xegpu.accesses import is_private, source_of
from shardwright.xegpu.descriptors import TENSOR_DESC, parse_descriptor
from shardwright.xegpu.kernel import RESULT_LAYOUT
from shardwright.xegpu.layout import Layout
from shardwright.xegpu.levels import Cut, Level, Shape
from shardwright.xegpu.passes.builder import Fields, KernelBuilder
from shardwright.xegpu.passes.rewriter import Rewriter

_PLAIN_STORES = ("memref.store", "memref.copy", "vector.store")


class _Deferred(NamedTuple):
    """An op that makes a descriptor. Its type depends on its users, so each writes it when it knows what it needs."""

    builder: KernelBuilder  # that of the region in which the op stood
    op: Op


def fits_descriptor(layout: Layout | None, shape: Shape) -> bool:
    """Whether a descriptor of that shape may have the layout."""
    if not layout or layout.sliced:
        return False
    try:
        layout.check(shape)
    except ShardingError:
        return False
    return True


class Distributor(Rewriter):
    """Distribute one `level` of the `layouts` among a number of `owners`.

    If the owners are `told_apart` by the kernel itself, an op without a layout is each one's own. Otherwise it is done
    once.
    """

    def __init__(self, level: str, layouts: dict[Value, Layout], owners: int, told_apart: bool = False) -> None:
        super().__init__()
        self.level = level
        self.layouts = layouts
        self.owners = owners
        self.told_apart = told_apart
        self.first_owner = 0  # the id of the owner that the layouts count as 0
        self.deferred: dict[Value, _Deferred] = {}
        self._actual_levels: dict[Value, Level] = {}

    # Vectors and their levels.

    def parts_at(self, b: KernelBuilder, value: Value, level: Level) -> list[Value]:
        """The parts of a vector as `level` has them."""
        raise NotImplementedError

    def as_part(self, b: KernelBuilder, whole: Value) -> Value:
        """A new value that the owner has in full, in the form that parts have."""
        return whole

    def define(self, value: Value, level: Level, parts: Sequence[Value]) -> None:
        self.parts[value] = list(parts)
        self._actual_levels[value] = level

    def whole_level(self, value: Value) -> Level:
        return Level.whole(value.shape, self.owners)

    def planned_level(self, value: Value) -> Level:
        return self.level_of(self.layouts.get(value), value.shape)

    def actual_level(self, value: Value) -> Level:
        return self._actual_levels.get(value) or self.whole_level(value)

    def level_of(self, layout: Layout | None, shape: Shape) -> Level:
        if not layout:
            return Level.whole(shape, self.owners)
        level = layout.level(self.level, shape)
        require(
            level.owners == self.owners,
            f"its layouts have {level.owners} and {self.owners} {self.level}s. Use one number.",
        )
        return level

    def whole(self, b: KernelBuilder, value: Value) -> Value:
        if value.type.kind != "vector":
            return self.single(value)
        return self.parts_at(b, value, self.whole_level(value))[0]

    def parts_to_pass(self, b: KernelBuilder, value: Value, model: Value) -> list[Value]:
        if value.type.kind != "vector":
            return self.parts[value]
        return self.parts_at(b, value, self.planned_level(model))

    def bind_passed(self, value: Value, model: Value, parts: Sequence[Value]) -> None:
        if model in self.layouts:
            self.layouts[value] = self.layouts[model]
        self.define(value, self.planned_level(value), parts)

    def rewrite_arguments(self, b: KernelBuilder, args: Sequence[Value]) -> tuple[Value, ...]:
        new_args = tuple(map(self._without_this_level, args))
        self.replace(args, new_args)
        return new_args

    def _without_this_level(self, arg: Value) -> Value:
        if arg.type.kind != TENSOR_DESC:
            return arg
        descriptor = parse_descriptor(arg.type)
        if not descriptor.layout:
            return arg
        return Value(descriptor._replace(layout=descriptor.layout.without(self.level)).type)

    def visit_default(self, b: KernelBuilder, op: Op) -> None:
        """Every owner does all of it, but only the first stores to a buffer that they share."""
        operands = [self.whole(b, operand) for operand in op.operands]

        def emit(b: KernelBuilder) -> tuple[Value, ...]:
            return b.clone(op, operands, **{RESULT_LAYOUT: None})

        if op.name in _PLAIN_STORES and not is_private(op.operands[1], self.definitions):
            self.emit_in_first_sharer(b, Level.whole((), self.owners), emit)
            return
        for old, new in zip(op.results, emit(b), strict=True):
            self.define(old, self.whole_level(old), [self.as_part(b, new)])

    # Where this owner is.

    def owner_id(self, b: KernelBuilder) -> Value:
        """This owner's number, as the layouts count."""
        id = b.once("owner id", lambda: b.emit_value(f"gpu.{self.level}_id", INDEX))
        return b.index_value("subi", id, self.first_owner) if self.first_owner else id

    def position_along(self, b: KernelBuilder, axis: Axis) -> Extent:
        if axis.size == 1:
            return 0
        position = b.index_op("divui", self.owner_id(b), axis.stride)
        is_slowest = axis.stride * axis.size == self.owners
        return position if is_slowest else b.index_op("remui", position, axis.size)

    def block_corner(self, b: KernelBuilder, level: Level, index: Shape) -> list[Extent]:
        """Where this owner's block with that index starts in the whole vector."""
        return [self._block_start(b, cut, round) for cut, round in zip(level.cuts, index, strict=True)]

    def _block_start(self, b: KernelBuilder, cut: Cut, round: int) -> Extent:
        start: Extent = 0
        if not cut.is_whole:
            start = b.index_op("muli", self.position_along(b, cut.axis), cut.data)
        if cut.blocks_per_round < cut.axis.size:  # The owners outlast the dimension, and start over.
            start = b.index_op("remui", start, cut.size)
        return b.index_op("addi", start, round * cut.round_size)

    def emit_in_first_sharer(self, b: KernelBuilder, level: Level, emit: Callable[[KernelBuilder], object]) -> None:
        """Call `emit` under the condition that this owner is the first of those that share its blocks."""
        tests = []
        for shared in level.shared_axes():
            position = b.constant(self.position_along(b, shared.axis))
            tests.append(b.compare_integers("ult", position, shared.distinct))
        is_each_owners_own = self.told_apart and all(cut.axis.size == 1 for cut in level.cuts)
        if not tests or is_each_owners_own:
            emit(b)
            return
        condition = tests.pop()
        for test in reversed(tests):
            condition = b.emit_value("arith.andi", condition.type, x=condition, y=test)
        inner = b.nested()
        emit(inner)
        b.emit_effect("scf.if", [Region((), tuple(inner.ops), ())], condition=condition)

    # Descriptors and accesses.

    def visit_xegpu_create_nd_tdesc(self, b: KernelBuilder, op: Op) -> None:
        self.deferred[op.result] = _Deferred(b, op.with_operands(map(self.single, op.operands)))
        if op.result in self.unused:
            self.parts[op.result] = [self.unused_descriptor(op.result)]

    def visit_xegpu_create_tdesc(self, b: KernelBuilder, op: Op) -> None:
        self.deferred[op.result] = _Deferred(b, op)

    def unused_descriptor(self, source: Value) -> Value:
        """What becomes of a block descriptor that no access uses."""
        layout = parse_descriptor(source.type).layout
        if not layout:
            return self.block_descriptor(source, source.shape)
        shape = source.shape
        if layout.has(self.level) and self.level != "lane":  # All lanes use one descriptor together.
            shape = layout.level(self.level, shape).block
        return self.block_descriptor(source, shape, layout.without(self.level))

    def block_descriptor(self, source: Value, shape: Shape, layout: Layout | None = None) -> Value:
        """A descriptor like `source` for blocks of `shape`, made in the region where that was."""
        if source not in self.deferred:
            require(
                shape == source.shape, "its descriptor is an argument, so its blocks are fixed. Make it in the kernel."
            )
            return self.single(source)
        if not fits_descriptor(layout, shape):
            layout = None
        descriptor = parse_descriptor(source.type)._replace(shape=shape, layout=layout)
        b, op = self.deferred[source]
        return b.once((source, descriptor), lambda: b.clone(op, op.operands, [descriptor.type])[0])

    def access_fields(self, op: Op, **changes: object) -> Fields:
        """An access's attributes without its layouts, and its new list of offsets."""
        fields = {key: value for key, value in op.attrs if not key.startswith("layout")}
        if "const_offsets" in SYNTAX[op.name].groups:
            fields["const_offsets"] = [
                x if isinstance(x, int) else self.single(x) for x in mixed_list(op, "const_offsets")
            ]
        return fields | changes

    def scattered_operands(self, op: Op) -> tuple[Value, dict[str, Value]]:
        """The new buffer of a scattered access; and its old mask, values and offsets, by their names in its syntax."""
        vectors = {name: operand_group(op, name)[0] for name in ("mask", "x") if name in SYNTAX[op.name].groups}
        if op.name == "xegpu.atomic_rmw":
            buffer, offsets = self.deferred[source_of(op)].op.operands
        else:
            buffer = source_of(op)
            (offsets,) = operand_group(op, "offsets")
        return self.single(buffer), vectors | {"offsets": offsets}

    def emit_scattered(self, b: KernelBuilder, op: Op, types: Sequence[Type], fields: Fields) -> tuple[Value, ...]:
        """An access like `op` with results of `types`. `fields` has its buffer as the source, and its new vectors."""
        fields = self.access_fields(op, **fields)
        if op.name == "xegpu.atomic_rmw":
            type = parse_descriptor(source_of(op).type)._replace(shape=fields["x"].shape).type
            offsets = fields.pop("offsets")
            fields["source"] = b.emit_value("xegpu.create_tdesc", type, source=fields["source"], offsets=offsets)
        operands, attrs = assemble(op.name, fields)
        return b.emit(op.name, operands, types, attrs)
