"""The passes on kernels. Each leaves a kernel alone that is below its level already."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.program import everything
from shardwright.mlir.asm.places import at, need, refusal
from shardwright.xegpu import chips
from shardwright.xegpu.descriptors import descriptor
from shardwright.xegpu.kernel import (
    ACCESSES,
    COUNTS,
    RESULT,
    id_range,
    is_kernel,
    is_private,
    is_told_apart,
    lanes_shown,
    layouts,
    moved_value,
    origin_of,
    source_of,
)
from shardwright.xegpu.layout import LEVELS, Layout
from shardwright.xegpu.passes.barriers import ordered
from shardwright.xegpu.passes.blocks import Blocks
from shardwright.xegpu.passes.distributor import Distributor
from shardwright.xegpu.passes.lanes import Lanes
from shardwright.xegpu.passes.normalize import Plain
from shardwright.xegpu.passes.propagate import BLOCKS, DPAS, GATHERS, defaults, infer, merged, stated
from shardwright.xegpu.passes.rewriter import KernelBuilder, Rewriter

Pass = Callable[[Op, int], Op]  # It gets a kernel, and how many lanes a subgroup has.


def on_kernels(op: Op, rewrite: Pass, chip: str | None = None) -> Op:
    if op.name.endswith(".module"):
        chip = chip or chips.of(op)
        return op.with_regions([Region((), tuple(on_kernels(inner, rewrite, chip) for inner in op.regions[0].ops), ())])
    if not (op.name.endswith(".func") and op.regions and is_kernel(op)):
        return op
    with at(op):
        if lanes_shown(op):
            return op
        need(
            not any(o.name in GATHERS and o.attr("transpose") for o in everything(op)),
            "it transposes a gather, as only the era of sg_map can. Write it as LLVM 22 does.",
        )
        _refuse_private(op)
        counts = [layout.lanes for layout in layouts(op) if layout.has("lane")]
        return rewrite(op, counts[0] if counts else chips.LANES.get(chip or "", 16))


def _refuse_private(kernel: Op) -> None:
    """Each owner would write only its part to its own copy, and find the rest missing."""
    makers = {v: op for op in everything(kernel) for v in op.results}
    accesses = {op: origin_of(source_of(op), makers) for op in everything(kernel) if op.name in ACCESSES}
    read = {buffer for op, buffer in accesses.items() if op.results}
    for op, buffer in accesses.items():
        if op.name.startswith("xegpu.") and "load" not in op.name and buffer in read and is_private(buffer, makers):
            raise refusal(op, f"{op.name} writes a buffer of which each thread has its own. Put that in shared memory.")


def to_subgroups(kernel: Op, _: int) -> Op:
    if not (counts := [layout.subgroups for layout in layouts(kernel) if layout.has("subgroup")]):
        return kernel
    count = max([counts[0], *(own.stop for own in map(id_range, everything(kernel)) if own)])
    apart, kernel = is_told_apart(kernel), Plain().function(kernel)
    blocks = Blocks("subgroup", infer(kernel, "subgroup"), count, apart)
    # Subgroups that tell themselves apart may not all reach a barrier, so they place their own.
    kernel = kernel if apart or count == 1 else ordered(kernel, blocks.wanted)
    return blocks.function(kernel, **{COUNTS["subgroup"]: f"{count} : i64"})


def to_instructions(kernel: Op, lanes: int) -> Op:
    if not any(layout.has("inst") for layout in layouts(kernel)):
        return kernel
    kernel = Plain().function(to_subgroups(kernel, lanes))
    return Blocks("inst", infer(kernel, "inst"), 1).function(kernel)


def to_lanes(kernel: Op, lanes: int) -> Op:
    kernel = Plain().function(to_instructions(to_subgroups(kernel, lanes), lanes))
    return Lanes("lane", infer(kernel, "lane", lanes), lanes).function(kernel, **{COUNTS["lane"]: f"{lanes} : i64"})


def propagated(kernel: Op, lanes: int, kind: str = "lane") -> Op:
    """Every vector gets the layouts that reach it. The level `kind` falls back on the hardware's own."""
    kernel = Plain().function(kernel)
    found: dict[Value, Layout | None] = {}
    for level in LEVELS:
        for value, layout in infer(kernel, level, lanes if level == kind != "subgroup" else None).items():
            found[value] = merged(found.get(value), layout, level)
    return _Annotator(found, kind, lanes).function(kernel)


class _Annotator(Distributor):
    def __init__(self, found: dict[Value, Layout | None], kind: str, lanes: int) -> None:
        super().__init__(kind, {}, 1)
        self.found, self.lanes = found, lanes

    def enter(self, b: KernelBuilder, args: Sequence[Value]) -> tuple[Value, ...]:
        return Rewriter.enter(self, b, args)  # Arguments keep their layouts.

    def get(self, b: KernelBuilder, value: Value, level: object) -> list[Value]:
        return self.parts[value]

    def idle(self, source: Value) -> Value:
        return self.window(source, source.shape, descriptor(source.type).layout)

    def xegpu_create_tdesc(self, b: KernelBuilder, op: Op) -> None:
        self.other(b, op)

    def layout(self, op: Op, value: Value) -> Layout | None:
        said = next((layout for own, layout in stated(op) if own is value), None)
        if op.name == "xegpu.dpas" and self.level != "subgroup":
            own = next((layout for own, layout in defaults(op, self.level, self.lanes) if own is value), None)
            if not (self.found.get(value) or Layout((1,))).has("subgroup"):
                said = merged(said, own, self.level)
        for level in LEVELS:
            said = merged(said, self.found.get(value), level)
        return said

    def other(self, b: KernelBuilder, op: Op) -> None:
        attrs: dict[str, object] = {}
        moved = moved_value(op) if op.name in BLOCKS + GATHERS else None
        if op.name == "xegpu.dpas":
            attrs = {key: self.layout(op, v) for key, v in zip(DPAS, (*op.operands[:2], op.result), strict=True)}
        elif moved:
            attrs = {"layout": self.layout(op, moved)}
        elif len(op.results) == 1 and op.name != "xegpu.convert_layout" and (layout := self.layout(op, op.result)):
            attrs = {RESULT: str(layout)}
        own = None if op.attr("transpose") else attrs.get("layout")
        assert own is None or isinstance(own, Layout)
        operands = [
            self.window(v, v.shape, own or descriptor(v.type).layout) if v in self.creators else self.one(v)
            for v in op.operands
        ]
        self.parts.update((old, [new]) for old, new in zip(op.results, b.again(op, operands, **attrs), strict=True))
