"""Cut a kernel's vectors into blocks: those of each subgroup, or those of each instruction. Both are one pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from shardwright.core.ir import Op, Value
from shardwright.core.rules.rule import Index, Loop
from shardwright.mlir.asm.literals import is_splat
from shardwright.mlir.asm.places import need
from shardwright.mlir.asm.syntax import SYNTAX, group
from shardwright.mlir.dialects.vector import combiner
from shardwright.xegpu.descriptors import MEM_DESC, descriptor, order_of
from shardwright.xegpu.kernel import RESULT, moved_value
from shardwright.xegpu.layout import Layout
from shardwright.xegpu.levels import Cut, Level, Shape
from shardwright.xegpu.passes.block_moves import Parts
from shardwright.xegpu.passes.distributor import is_valid
from shardwright.xegpu.passes.propagate import DPAS, stated, transposed
from shardwright.xegpu.passes.rewriter import KernelBuilder
from shardwright.xegpu.passes.rules import is_pointwise, rule_of


class Blocks(Parts):
    def rest(self, op: Op, value: Value) -> Layout | None:
        """What remains to be said of a vector that the op makes or takes."""
        said = [layout for own, layout in stated(op) if own is value]
        layout = said[0] if said else self.layouts.get(value)
        return layout and layout.without(self.level)

    def noted(self, op: Op) -> dict[str, Any]:
        layout = self.rest(op, op.result) if op.result.rank else None
        return {RESULT: str(layout) if layout else None}

    def wanted(self, op: Op, value: Value) -> Level:
        """How an access cuts its vector: as it says, or else as the vector is."""
        said = [layout for own, layout in stated(op) if own is value and layout.has(self.level)]
        return self.cut_by(said[0], value.shape) if said else self.planned(value)

    def xegpu_load_nd(self, b: KernelBuilder, op: Op) -> None:
        (source,), value = group(op, "source"), moved_value(op)
        if value:
            level, rest = self.wanted(op, value), self.rest(op, value)
        else:
            layout = op.attr("layout") or descriptor(source.type).layout
            cuts = layout and layout.has(self.level) and layout.rank == source.rank
            level = self.cut_by(layout if cuts else None, source.shape)
            rest = layout and layout.without(self.level)
        back = np.argsort(order_of(op, len(level.cuts))).tolist()
        if source.type.kind != MEM_DESC:
            source = self.window(source, tuple(level.block[d] for d in back), rest and transposed(rest, back))
        given = self.fields(op, source=self.parts.get(source, [source])[0], layout=rest, subgroup_block_io=None)

        def fields(b: KernelBuilder, block: Shape) -> dict[str, Any]:
            origin, corner = self.origin(b, level, block), given["const_offsets"]
            own = [0] * (len(corner) - len(back)) + [origin[d] for d in back]
            return given | {"const_offsets": [b.folded("addi", x, y) for x, y in zip(corner, own, strict=True)]}

        if op.results:
            type = op.result.type.with_shape(level.block)
            self.give(op.result, level, [b.put(op.name, type, **fields(b, block)) for block in level.blocks()])
            return
        parts = self.get(b, value, level) if value else [None] * math.prod(level.rounds)

        def store(b: KernelBuilder) -> None:
            for block, x in zip(level.blocks(), parts, strict=True):
                b.do(op.name, x=x, **fields(b, block))

        self.as_first(b, level, store)

    xegpu_store_nd = xegpu_prefetch_nd = xegpu_load_matrix = xegpu_store_matrix = xegpu_load_nd

    def xegpu_load(self, b: KernelBuilder, op: Op) -> None:
        (source, offsets), value = self.addresses(op), moved_value(op)
        level = self.wanted(op, value) if value else self.planned(offsets)
        rows = level
        if value and value.rank > offsets.rank:  # A chunk stays in one piece.
            level = level.keeping([value.rank - 1])
            rows = Level(level.cuts[:-1], (*level.spare, level.cuts[-1].axis), level.owners)
        elif value and value.shape != offsets.shape:
            level, rows = Level.whole(value.shape, self.owners), Level.whole(offsets.shape, self.owners)
        need(
            op.name != "xegpu.atomic_rmw" or not level.sharers(),
            "subgroups that share an element would each update it. Give each its own.",
        )
        groups = {key: group(op, key)[0] for key in ("mask", "x") if key in SYNTAX[op.name].groups} | {
            "offsets": offsets
        }
        parts = {
            key: self.get(b, v, level if key == "x" else rows) if v.rank else [self.one(v)] for key, v in groups.items()
        }
        type, rest = op.result.type.with_shape(level.block) if op.results else None, value and self.rest(op, value)

        def each(b: KernelBuilder) -> list[Any]:
            return [
                self.gather(b, op, type, source, **dict(zip(parts, row, strict=True)), layout=rest)
                for row in zip(*parts.values(), strict=True)
            ]

        self.give(op.result, level, each(b)) if op.results else self.as_first(b, level, each)

    xegpu_store = xegpu_prefetch = xegpu_atomic_rmw = xegpu_load

    def xegpu_dpas(self, b: KernelBuilder, op: Op) -> None:
        (x, y, *acc), level = op.operands, self.wanted(op, op.result)
        (rows, columns), own = level.cuts, self.wanted(op, x).cuts[1]
        step = own.data if self.level == "inst" else own.size
        inner = Cut(own.size, Level.whole((1,), 1).cuts[0].axis, step)
        left = self.get(b, x, Level((rows, inner), (*level.spare, columns.axis), level.owners))
        right = self.get(b, y, Level((inner, columns), (*level.spare, rows.axis), level.owners))
        sums: list[Any] = list(self.get(b, acc[0], level)) if acc else [None] * math.prod(level.rounds)
        said = {key: self.rest(op, value) for key, value in zip(DPAS, (x, y, op.result), strict=True)}
        for k in range(inner.rounds):
            for n, (i, j) in enumerate(level.blocks()):
                pair = {"a": left[i * inner.rounds + k], "b": right[k * columns.rounds + j]}
                sums[n] = b.put(op.name, op.result.type.with_shape(level.block), **pair, acc=sums[n], **said)
        self.give(op.result, level, sums)

    def xegpu_convert_layout(self, b: KernelBuilder, op: Op) -> None:
        level, old, new = self.planned(op.result), self.rest(op, op.operands[0]), self.rest(op, op.result)
        parts = self.get(b, op.operands[0], level)
        if old != new and is_valid(old, level.block) and is_valid(new, level.block):
            parts = [b.put(op.name, x.type, x=x, input_layout=old, target_layout=new) for x in parts]
        self.give(op.result, level, parts)

    def arith_constant(self, b: KernelBuilder, op: Op) -> None:
        if op.result.type.kind != "vector" or not is_splat(op.attr("value")):
            return super().other(b, op)
        level = self.planned(op.result)
        type = op.result.type.with_shape(level.block)
        (part,) = b.again(op, (), [type], value=op.attr("value")._replace(type=type), **self.noted(op))
        return self.give(op.result, level, [part] * math.prod(level.rounds))

    def vector_step(self, b: KernelBuilder, op: Op) -> None:
        level = self.planned(op.result)
        (steps,) = b.again(op, (), [type := op.result.type.with_shape(level.block)], **self.noted(op))
        starts = (b.put("vector.broadcast", type, x=b.number(self.origin(b, level, k)[0])) for k in level.blocks())
        self.give(op.result, level, [b.put("arith.addi", type, x=steps, y=start) for start in starts])

    def vector_bitcast(self, b: KernelBuilder, op: Op) -> None:
        if op.result not in self.layouts:
            return super().other(b, op)
        (x,), level = op.operands, self.planned(op.result)
        old, new = x.shape[-1], op.result.shape[-1]
        level = level.keeping([x.rank - 1] if level.block[-1] * old % new else [])
        *rows, last = level.cuts
        parts = self.get(b, x, level._replace(cuts=(*rows, Cut(old, last.axis, last.data * old // new))))
        type = op.result.type.with_shape(level.block)
        return self.give(op.result, level, [b.again(op, [part], [type], **self.noted(op))[0] for part in parts])

    def vector_create_mask(self, b: KernelBuilder, op: Op) -> None:
        if op.result not in self.layouts:
            return super().other(b, op)
        level, ends = self.planned(op.result), op.attr("mask_dim_sizes") or list(map(self.one, op.operands))

        def mask(block: Shape) -> Value:
            sizes = list(map(partial(b.arithmetic, "subi"), ends, self.origin(b, level, block)))
            return b.put("vector.create_mask", op.result.type.with_shape(level.block), sizes=sizes, **self.noted(op))

        return self.give(op.result, level, list(map(mask, level.blocks())))

    vector_constant_mask = vector_create_mask

    def other(self, b: KernelBuilder, op: Op) -> None:
        """By its rule: each loop is cut as the largest vector has it."""
        rule, values = rule_of(op), op.results + op.operands
        if not any(rule.indices) or not any(v in self.layouts for v in values):
            return super().other(b, op)
        indices = (*rule.results, *rule.operands)
        lead = 1 if "reduction" in op.name or not op.result.rank else 0
        level = self.planned(values[lead]).keeping([d for d, index in enumerate(indices[lead]) if not index])
        cuts = {index: cut for index, cut in zip(indices[lead], level.cuts, strict=True) if index}
        result, *levels = (_following(level, cuts, own, v.shape) for own, v in zip(indices, values, strict=True))
        parts = [self.get(b, v, own) if v.rank else self.parts[v] for v, own in zip(op.operands, levels, strict=True)]
        if is_pointwise(op):
            rows = zip(*(own * (math.prod(level.rounds) // len(own)) for own in parts), strict=True)
            made = [b.again(op, row, [op.result.type.with_shape(level.block)], **self.noted(op))[0] for row in rows]
            return self.give(op.result, level, made)
        operands, type = list(map(partial(self.joined, b), levels, parts)), op.result.type.with_shape(result.local)
        across = [d for d, index in enumerate(indices[lead]) if isinstance(index, Loop) and index.reduction]
        if any(level.cuts[d].axis.size > 1 and not level.cuts[d].is_whole for d in across):
            operands[0] = self.partials(b, op, level, across, operands[0])
        sizes = type.shape[: len(op.attr("sizes"))] if op.attr("sizes") else None
        (local,) = b.again(op, operands, [type], sizes=sizes, **self.noted(op))
        return self.give(op.result, result, self.split(b, result, local))

    def partials(self, b: KernelBuilder, op: Op, level: Level, dims: Sequence[int], x: Value) -> Value:
        """Each subgroup reduces `dims` to one element, and then gets those of the others."""
        for d in dims:
            while x.shape[d] > 1:
                # Halves are combined, or else slices, which needs no neutral element.
                pieces = 2 if x.shape[d] % 2 == 0 else x.shape[d]
                data = x.type.with_dim(d, x.shape[d] // pieces).shape
                x, *others = self.split(b, Level.of(x.shape, (1,) * x.rank, data), x)
                for other in others:
                    x = b.put(combiner(op.attr("kind"), x.dtype), x.type, x=x, y=other)
        old = level._replace(
            cuts=tuple(Cut(c.unit // c.data, c.axis, 1) if d in dims else c for d, c in enumerate(level.cuts))
        )
        new = old.keeping(dims)
        return self.joined(b, new, self.exchanged(b, old, self.split(b, old, x), new))


def _following(lead: Level, cuts: dict[Any, Cut], indices: Sequence[Index], shape: Shape) -> Level:
    """The level of another vector of an op, whose loops are cut so."""
    whole = Level.whole(shape, 1).cuts
    spare = tuple(cut.axis for cut in lead.cuts if not any(cuts.get(index) is cut for index in indices))
    return Level(
        tuple(cuts.get(index, own) for index, own in zip(indices, whole, strict=True)), lead.spare + spare, lead.owners
    )
