"""Write propagated layouts into a kernel's attributes and descriptor types. Nothing is distributed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from shardwright.core.ir import Op, Value
from shardwright.xegpu.accesses import MEMORY_OPS, moved_value
from shardwright.xegpu.descriptors import parse_descriptor
from shardwright.xegpu.kernel import RESULT_LAYOUT
from shardwright.xegpu.layout import LEVELS, Layout
from shardwright.xegpu.levels import Level
from shardwright.xegpu.passes.anchors import default_anchors, dpas_vectors, stated_layouts
from shardwright.xegpu.passes.builder import KernelBuilder
from shardwright.xegpu.passes.distributor import Distributor
from shardwright.xegpu.passes.rewriter import Rewriter
from shardwright.xegpu.passes.transfer import merge_level


def annotate(kernel: Op, layouts: Mapping[Value, Layout | None], level: str, lanes: int) -> Op:
    """The normalized `kernel` with `layouts`. At `level`, a dpas prefers the hardware's own to those."""
    return _Annotator(layouts, level, lanes).rewrite_function(kernel)


class _Annotator(Distributor):
    """A distributor with one owner. As for any other, accesses that differ in layout get descriptors of their own."""

    def __init__(self, propagated: Mapping[Value, Layout | None], level: str, lanes: int) -> None:
        super().__init__(level, {}, owners=1)
        self._propagated = propagated
        self._lanes = lanes

    def rewrite_arguments(self, b: KernelBuilder, args: Sequence[Value]) -> tuple[Value, ...]:
        return Rewriter.rewrite_arguments(self, b, args)  # Arguments keep their layouts.

    def parts_at(self, b: KernelBuilder, value: Value, level: Level) -> list[Value]:
        return self.parts[value]

    def unused_descriptor(self, source: Value) -> Value:
        return self._descriptor(source, None)

    def visit_xegpu_create_tdesc(self, b: KernelBuilder, op: Op) -> None:
        self.visit_default(b, op)

    def visit_default(self, b: KernelBuilder, op: Op) -> None:
        attrs: dict[str, Layout | str | None] = {}
        descriptor_layout = None
        if op.name == "xegpu.dpas":
            attrs = {key: self._layout(op, value) for key, value in dpas_vectors(op).items()}
        elif op.name in MEMORY_OPS and (moved := moved_value(op)):
            layout = self._layout(op, moved)
            attrs = {"layout": layout}
            descriptor_layout = None if op.attr("transpose") else layout
        elif len(op.results) == 1 and op.name != "xegpu.convert_layout":
            layout = self._layout(op, op.result)
            attrs = {RESULT_LAYOUT: str(layout)} if layout else {}
        operands = [
            self._descriptor(operand, descriptor_layout) if operand in self.deferred else self.single(operand)
            for operand in op.operands
        ]
        self.replace(op.results, b.clone(op, operands, **attrs))

    def _descriptor(self, source: Value, layout: Layout | None) -> Value:
        return self.block_descriptor(source, source.shape, layout or parse_descriptor(source.type).layout)

    def _layout(self, op: Op, value: Value) -> Layout | None:
        """What the op states, with the levels that this lacks from what propagation found."""
        layout = next(iter(stated_layouts(op, value)), None)
        propagated = self._propagated.get(value)
        # The hardware's layouts are for a subgroup's vectors, so they cannot be merged into a workgroup's.
        is_subgroups_own = propagated and not propagated.has("subgroup")
        if op.name == "xegpu.dpas" and self.level != "subgroup" and is_subgroups_own:
            defaults = [
                anchor.layout for anchor in default_anchors(op, self.level, self._lanes) if anchor.value is value
            ]
            layout = merge_level(layout, next(iter(defaults), None), self.level)
        for level in LEVELS:
            layout = merge_level(layout, propagated, level)
        return layout
