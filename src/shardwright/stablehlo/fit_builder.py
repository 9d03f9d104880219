"""The StableHLO ops of loops over blocks, and of the stacks of a scan. See `core.fit.builder`."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

import numpy as np

from shardwright.core.fit.builder import Blocks, Cut, FitBuilder
from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.loops import READS_SLICE, SCANNED, WRITES_SLICE
from shardwright.core.ir.types import is_float, is_integer, with_item
from shardwright.core.rules import rules_for
from shardwright.core.sharding.view import Line, View
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.marks import marks_of
from shardwright.stablehlo.rewrites.accumulation import mark_accumulation
from shardwright.stablehlo.rewrites.prune import prune
from shardwright.stablehlo.rules.elementwise import LINEAR_IN
from shardwright.stablehlo.rules.views import VIEWS, emit_view, view_of

_INDEX_ARITHMETIC = {
    "stablehlo.add": operator.add,
    "stablehlo.subtract": operator.sub,
    "stablehlo.multiply": operator.mul,
    "stablehlo.select": np.where,
    "stablehlo.convert": np.asarray,
}


class StableHloFitBuilder(StableHloBuilder, FitBuilder):
    def combine(self, x: Value, y: Value, reduction: str) -> Value:
        (combiner,) = self.combiner(reduction, x.dtype).ops
        return self.op(combiner.name, (x, y), x.type)

    def can_resize(self, op: Op, cuts: Mapping[Value, Cut]) -> bool:
        """A custom call may have its shapes anywhere in its configuration, and a convolution counts its groups."""
        if op.name == "stablehlo.convolution":
            has_groups = op.attr("feature_group_count", 1) * op.attr("batch_group_count", 1) > 1
            return not (has_groups and op.operands[1] in cuts and op.result in cuts)
        return op.name not in ("stablehlo.custom_call", "stablehlo.constant", "sw.halos", "sw.place")

    def emit_resized(self, op: Op, operands: Sequence[Value], results: Sequence[Value]) -> None:
        """An attribute with a size for each dimension of an operand has the whole of a dimension that is cut."""
        changes: dict[str, object] = {}
        if views := op.attr(VIEWS):
            changes[VIEWS] = tuple(map(resized_view, views, op.operands, operands))
        if sizes := op.attr("slice_sizes"):
            old_and_new = zip(sizes, op.operands[0].shape, operands[0].shape, strict=True)
            changes["slice_sizes"] = tuple(size if new == old else min(size, new) for size, old, new in old_and_new)
        if limits := op.attr("limit_indices"):
            old_and_new = zip(limits, op.operands[0].shape, operands[0].shape, strict=True)
            changes["limit_indices"] = tuple(limit if new == old else new for limit, old, new in old_and_new)
        attrs = op.attrs_with(**changes) if changes else op.attrs
        self.ops.append(Op(op.name, tuple(operands), tuple(results), attrs, op.regions, self.location))

    def passes_terms(self, op: Op) -> Sequence[int]:
        if op.name == "stablehlo.convert":
            return (0,) if is_float(op.operands[0].dtype) and is_float(op.result.dtype) else ()
        if op.name == "stablehlo.dynamic_update_slice":
            return () if view_of(op, 1).fill else (0, 1)
        return next((rule.linear for rule in rules_for(op)), ())

    def dealt_type(self, type: Type, cut: Cut, blocks: Blocks) -> Type:
        return _with_factors(type, cut, _above(cut, blocks), blocks.count, cut.inner)

    def deal(self, x: Value, cut: Cut, blocks: Blocks) -> Value:
        dealt_type = self.dealt_type(x.type, cut, blocks)
        if blocks.rest:
            x = self._rows(x, cut, blocks, range(blocks.rows - blocks.rest))
        return self.reshape(x, dealt_type.shape)

    def take_block(self, dealt: Value, type: Type, cut: Cut, blocks: Blocks, number: Value) -> Value:
        return self.reshape(self.window(dealt, number_dim(cut, blocks), number, 1), type.shape)

    def take_rest(self, x: Value, cut: Cut, blocks: Blocks) -> Value:
        rest = self._rows(x, cut, blocks, range(blocks.rows - blocks.rest, blocks.rows))
        return self.reshape(rest, cut.with_rows(x.type, blocks.rest).shape)

    def put_block(self, dealt: Value, block: Value, cut: Cut, blocks: Blocks, number: Value) -> Value:
        dim = number_dim(cut, blocks)
        update = self.reshape(block, with_item(dealt.shape, dim, 1))
        return self._with_attrs(self.dynamic_update(dealt, update, {dim: number}), {SCANNED: WRITES_SLICE})

    def undeal(self, dealt: Value, rest: Value | None, type: Type, cut: Cut, blocks: Blocks) -> Value:
        if rest is None:
            return self.reshape(dealt, type.shape)
        parts = [
            self.reshape(part, _with_factors(type, cut, cut.outer, rows, cut.inner).shape)
            for part, rows in ((dealt, blocks.rows - blocks.rest), (rest, blocks.rest))
        ]
        return self.reshape(self.concatenate(parts, cut.dim + (cut.outer > 1)), type.shape)

    def _rows(self, x: Value, cut: Cut, blocks: Blocks, rows: range) -> Value:
        x = self.reshape(x, _with_factors(x.type, cut, cut.outer, blocks.rows, cut.inner).shape)
        return emit_view(self, x, View.whole(x.shape).with_line(cut.dim + (cut.outer > 1), Line.of(rows)))

    def take_half(self, x: Value, cut: Cut, half: int) -> Value:
        dealt = self.reshape(x, _with_factors(x.type, cut, cut.outer, 2, cut.inner).shape)
        return self.reshape(
            self.slice(dealt, cut.dim + (cut.outer > 1), half, half + 1), cut.with_rows(x.type, 1).shape
        )

    def join_halves(self, first: Value, second: Value, cut: Cut) -> Value:
        shape = _with_factors(first.type, cut, cut.outer, 1, cut.inner).shape
        dealt = self.concatenate([self.reshape(first, shape), self.reshape(second, shape)], cut.dim + (cut.outer > 1))
        return self.reshape(dealt, cut.with_rows(first.type, 2).shape)

    def leaves_alone(self, op: Op, dim: int) -> bool:
        if op.name == "stablehlo.slice":
            return op.result.shape[dim] == op.operands[0].shape[dim]
        if op.name == "stablehlo.pad":
            return not any(op.attr(name)[dim] for name in ("edge_padding_low", "edge_padding_high", "interior_padding"))
        return op.name == "stablehlo.reverse" and dim not in op.attr("dimensions")

    def is_marked(self, op: Op) -> bool:
        return bool(marks_of(op))

    def read_slice(self, stack: Value, index: Value) -> Value:
        piece = self.window(stack, 0, index, 1)
        return self.reshape(
            piece if piece is stack else self._with_attrs(piece, {SCANNED: READS_SLICE}), stack.shape[1:]
        )

    def write_slice(self, stack: Value, x: Value, index: Value) -> Value:
        update = self.reshape(x, (1, *x.shape))
        written = self.dynamic_update(stack, update, {0: index})
        return written if written is update else self._with_attrs(written, {SCANNED: WRITES_SLICE})

    def _with_attrs(self, result: Value, attrs: dict[str, object]) -> Value:
        """Of the last op, whose `result` it is."""
        self.ops[-1] = self.ops[-1].with_attrs(attrs)
        return result

    def evaluate(self, op: Op, operands: Mapping[Value, np.ndarray]) -> np.ndarray | None:
        arguments = [operands.get(value, value.known) for value in op.operands]
        if any(argument is None for argument in arguments) or len(op.results) != 1 or op.result.rank:
            return None
        if op.name == "stablehlo.compare" and " LT>" in op.attr("comparison_direction"):
            return np.less(*arguments)  # type: ignore[arg-type]
        is_index = is_integer(op.result.dtype) and op.result.dtype in ("i32", "i64")
        return _INDEX_ARITHMETIC[op.name](*arguments) if is_index and op.name in _INDEX_ARITHMETIC else None  # type: ignore[operator]

    def before_fitting(self, region: Region) -> Region:
        """An iota counts along one dimension, and is broadcast along the others. So only a line of it has positions."""
        b = self.nested()
        for op in region.ops:
            if op.name == "stablehlo.iota" and op.result.rank > 1:
                b.location = op.location
                dim = op.attr("iota_dimension")
                line = b.op("iota", (), op.result.type.with_shape([op.result.shape[dim]]), iota_dimension=0)
                op = Op(
                    "stablehlo.broadcast_in_dim",
                    (line,),
                    op.results,
                    (("broadcast_dimensions", (dim,)),),
                    (),
                    op.location,
                )
            b.ops.append(op.map_control_flow(self.before_fitting))
        return region.with_ops(b.ops)

    def after_fitting(self, region: Region) -> Region:
        return mark_accumulation(prune(_unmarked(region)))


def _unmarked(region: Region) -> Region:
    """Whether an op counts as linear depends on its users, which have changed."""
    ops = [
        op.with_attrs({LINEAR_IN: None}) if op.attr(LINEAR_IN) else op.map_control_flow(_unmarked) for op in region.ops
    ]
    return region.with_ops(ops)


def resized_view(seen: View | None, old: Value, new: Value) -> View | None:
    if seen is None:
        return None
    lines = [
        line if was == size else Line.of(range(size))
        for line, was, size in zip(seen.lines, old.shape, new.shape, strict=True)
    ]
    return View(tuple(lines), seen.fill)


def _above(cut: Cut, blocks: Blocks) -> int:
    return cut.outer * blocks.each


def number_dim(cut: Cut, blocks: Blocks) -> int:
    return cut.dim + (_above(cut, blocks) > 1)


def _with_factors(type: Type, cut: Cut, above: int, middle: int, below: int) -> Type:
    """The type with three dimensions in the place of the cut one, but for an outer one of size 1."""
    factors = [above] * (above > 1) + [middle] + [below] * (below > 1)
    return type.with_shape((*type.shape[: cut.dim], *factors, *type.shape[cut.dim + 1 :]))
