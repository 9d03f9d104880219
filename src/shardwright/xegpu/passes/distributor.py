"""What the passes for subgroups, for instructions and for lanes share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.sharding import Axis
from shardwright.mlir.asm.builder import Extent
from shardwright.mlir.asm.literals import INDEX
from shardwright.mlir.asm.places import need
from shardwright.mlir.asm.syntax import SYNTAX, group, mixed
from shardwright.mlir.dialects.vector import vector
from shardwright.xegpu.descriptors import descriptor
from shardwright.xegpu.kernel import RESULT, is_private
from shardwright.xegpu.layout import Layout
from shardwright.xegpu.levels import Cut, Level, Shape
from shardwright.xegpu.passes.rewriter import KernelBuilder, Rewriter

_STORES = ("memref.store", "memref.copy", "vector.store")


def is_valid(layout: Layout | None, shape: Shape) -> bool:
    """Whether a descriptor of that shape may have the layout."""
    if not layout or layout.sliced:
        return False
    try:
        layout.check(shape)
    except ShardingError:
        return False
    return True


class Distributor(Rewriter):
    """`levels` says how each vector's parts lie.

    If owners are `told_apart` by the kernel itself, an op without a layout is each one's own, and else done once.
    """

    def __init__(self, level: str, layouts: dict[Value, Layout], owners: int, told_apart: bool = False) -> None:
        super().__init__()
        self.level, self.layouts, self.owners, self.told_apart = level, layouts, owners, told_apart
        self.levels: dict[Value, Level] = {}
        self.creators: dict[Value, tuple[KernelBuilder, Op]] = {}
        self.first = 0  # the id of the owner that the layouts count as 0

    def planned(self, value: Value) -> Level:
        return self.cut_by(self.layouts.get(value), value.shape)

    def cut_by(self, layout: Layout | None, shape: Shape) -> Level:
        if not layout:
            return Level.whole(shape, self.owners)
        found = layout.level(self.level, shape)
        need(
            found.owners == self.owners,
            f"its layouts have {found.owners} and {self.owners} {self.level}s. Use one number.",
        )
        return found

    def actual(self, value: Value) -> Level:
        return self.levels.get(value) or Level.whole(value.shape, self.owners)

    def get(self, b: KernelBuilder, value: Value, level: Level) -> list[Value]:
        """The parts of a vector as `level` has them."""
        raise NotImplementedError

    def give(self, value: Value, level: Level, parts: Sequence[Value]) -> None:
        self.parts[value], self.levels[value] = list(parts), level

    def carried(self, b: KernelBuilder, value: Value, like: Value) -> list[Value]:
        return self.get(b, value, self.planned(like)) if value.type.kind == "vector" else self.parts[value]

    def bind(self, value: Value, like: Value, parts: Sequence[Value]) -> None:
        self.layouts.update({value: self.layouts[like]} if like in self.layouts else {})
        self.give(value, self.planned(value), parts)

    def whole(self, b: KernelBuilder, value: Value) -> Value:
        return (
            self.get(b, value, Level.whole(value.shape, self.owners))[0]
            if value.type.kind == "vector"
            else self.one(value)
        )

    def shaped(self, b: KernelBuilder, x: Value, shape: Shape) -> Value:
        if x.type.kind != "vector":
            return b.put("vector.broadcast", vector(shape, x.dtype), x=x)
        return x if x.shape == shape else b.put("vector.shape_cast", x.type.with_shape(shape), x=x)

    def me(self, b: KernelBuilder) -> Value:
        own = b.once("me", lambda: b.put(f"gpu.{self.level}_id", INDEX))
        return b.arithmetic("subi", own, self.first) if self.first else own

    def place(self, b: KernelBuilder, axis: Axis) -> Extent:
        if axis.size == 1:
            return 0
        major = b.folded("divui", self.me(b), axis.stride)
        return major if axis.stride * axis.size == self.owners else b.folded("remui", major, axis.size)

    def origin(self, b: KernelBuilder, level: Level, block: Shape) -> list[Extent]:
        def start(cut: Cut, k: int) -> Extent:
            own = 0 if cut.is_whole else b.folded("muli", self.place(b, cut.axis), cut.data)
            return b.folded(
                "addi", own if cut.axis.size * cut.data == cut.unit else b.folded("remui", own, cut.size), k * cut.unit
            )

        return list(map(start, level.cuts, block))

    def as_first(self, b: KernelBuilder, level: Level, write: Callable[[KernelBuilder], object]) -> None:
        """Of the owners that share a block, only one writes it."""
        tests = [b.test("ult", b.number(self.place(b, axis)), first) for axis, first in level.sharers()]
        if not tests or (self.told_apart and all(cut.axis.size == 1 for cut in level.cuts)):
            write(b)
            return
        while len(tests) > 1:
            tests.append(b.put("arith.andi", tests[0].type, x=tests.pop(), y=tests.pop()))
        write(inner := b.nested())
        b.do("scf.if", [Region((), tuple(inner.ops), ())], condition=tests[0])

    def fields(self, op: Op, **changes: Any) -> dict[str, Any]:
        """Its attributes and its list of offsets. Layouts are left out."""
        given = {key: value for key, value in op.attrs if not key.startswith("layout")}
        if "const_offsets" in SYNTAX[op.name].groups:
            given["const_offsets"] = [x if isinstance(x, int) else self.one(x) for x in mixed(op, "const_offsets")]
        return given | changes

    def xegpu_create_nd_tdesc(self, b: KernelBuilder, op: Op) -> None:
        self.creators[op.result] = b, op.with_operands(map(self.one, op.operands))
        if op.result in self.unused:
            self.parts[op.result] = [self.idle(op.result)]

    def idle(self, source: Value) -> Value:
        """What becomes of a descriptor that no access uses."""
        layout = descriptor(source.type).layout
        cuts = layout and layout.has(self.level) and self.level != "lane"
        shape = layout.level(self.level, source.shape).block if layout and cuts else source.shape
        return self.window(source, shape, layout and layout.without(self.level))

    def xegpu_create_tdesc(self, b: KernelBuilder, op: Op) -> None:
        self.creators[op.result] = b, op

    def window(self, source: Value, shape: Shape, layout: Layout | None = None) -> Value:
        """A block descriptor like `source`, made where that was."""
        own = descriptor(source.type)._replace(shape=shape, layout=layout if is_valid(layout, shape) else None)
        if source not in self.creators:
            need(
                own.shape == source.shape,
                "its descriptor is an argument, so its blocks are fixed. Make it in the kernel.",
            )
            return self.one(source)
        b, op = self.creators[source]
        return b.once((source, own), lambda: b.again(op, op.operands, [own.type])[0])

    def enter(self, b: KernelBuilder, args: Sequence[Value]) -> tuple[Value, ...]:
        def changed(arg: Value) -> Value:
            own = descriptor(arg.type) if "tensor_desc" in arg.type.form else None
            return Value(own._replace(layout=own.layout.without(self.level)).type) if own and own.layout else arg

        self.parts.update((arg, [changed(arg)]) for arg in args)
        return tuple(map(self.one, args))

    def addresses(self, op: Op) -> tuple[Value, Value]:
        """The buffer of a gather, rewritten, and its offsets, as they were."""
        (source,) = group(op, "source")
        if op.name != "xegpu.atomic_rmw":
            return self.one(source), group(op, "offsets")[0]
        buffer, offsets = self.creators[source][1].operands
        return self.one(buffer), offsets

    def gather(
        self, b: KernelBuilder, op: Op, type: Type | None, source: Value, offsets: Value, **given: Any
    ) -> Value | None:
        if op.name == "xegpu.atomic_rmw":
            own = descriptor(op.operands[0].type)._replace(shape=given["x"].shape)
            given["source"] = b.put("xegpu.create_tdesc", own.type, source=source, offsets=offsets)
        else:
            given |= {"source": source, "offsets": offsets}
        return b.put(op.name, type, **self.fields(op, **given)) if type else b.do(op.name, **self.fields(op, **given))  # type: ignore[func-returns-value]

    def other(self, b: KernelBuilder, op: Op) -> None:
        """Every owner does all of it."""
        operands, attrs = [self.whole(b, value) for value in op.operands], {RESULT: None}
        if op.name in _STORES and not is_private(op.operands[1], self.makers):
            self.as_first(b, Level.whole((), self.owners), lambda inner: inner.again(op, operands, **attrs))
        else:
            for old, new in zip(op.results, b.again(op, operands, **attrs), strict=True):
                self.give(old, Level.whole(old.shape, self.owners), [self.part(b, new)])

    def part(self, b: KernelBuilder, whole: Value) -> Value:
        return whole
