"""Gather and scatter.

Both pair the elements of an operand with those of a *block*: the gather's result or the scatter's updates. A block has
the batch dimensions of the indices, and a window dimension for each dimension of the operand that is not collapsed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shardwright.core.ir import Op, Struct, Value, traits
from shardwright.core.ir.types import bits
from shardwright.core.rules import Index, Loop, Rule, rule
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.rules.regions import reduction_of

# The attribute, and its names for: window, collapsed, operand batching, indices batching and indexed dimensions.
FIELDS = {
    "stablehlo.gather": (
        "dimension_numbers",
        (
            "offset_dims",
            "collapsed_slice_dims",
            "operand_batching_dims",
            "start_indices_batching_dims",
            "start_index_map",
        ),
    ),
    "stablehlo.scatter": (
        "scatter_dimension_numbers",
        (
            "update_window_dims",
            "inserted_window_dims",
            "input_batching_dims",
            "scatter_indices_batching_dims",
            "scatter_dims_to_operand_dims",
        ),
    ),
}


def signed(b: StableHloBuilder, index: Value, size: int) -> Value:
    """An index into `size` elements, in a type that can go below zero and hold any offset.

    One that is out of range stays so.
    """
    if index.dtype == "ui64":
        index = b.binary("minimum", index, 1 << 62)
    # Sums of a start, a window and a padded size must fit too.
    is_wide = index.dtype in ("ui32", "i64", "ui64") or size >= 1 << 29
    return b.convert(index, "i64" if is_wide else "i32")


class Indexing:
    """The dimensions of a gather or a scatter, under one set of names."""

    def __init__(self, op: Op) -> None:
        self.op, self.gathers = op, op.name == "stablehlo.gather"
        self.attribute, self.fields = FIELDS[op.name]
        self.numbers: Struct = op.attr(self.attribute)
        self.window, self.collapsed, self.batching, self.indices_batching, self.indexed = map(
            self.numbers.ints, self.fields
        )
        self.at = 1 if self.gathers else len(op.results)
        self.operand, self.indices = op.operands[0], op.operands[self.at]
        self.block = op.result if self.gathers else op.operands[-1]
        self.vector = self.numbers.number("index_vector_dim")
        self.batch = [d for d in range(self.indices.rank) if d != self.vector]
        spanned = [d for d in range(self.operand.rank) if d not in self.collapsed + self.batching]
        self.window_of = dict(zip(spanned, self.window, strict=True))
        self.sizes = [self.block.shape[self.window_of[d]] if d in spanned else 1 for d in range(self.operand.rank)]

    def attrs(
        self, window: Any, collapsed: Any, batching: Any, indices_batching: Any, indexed: Any, vector: int
    ) -> dict[str, Any]:
        fields = dict(
            zip(self.fields, map(tuple, (window, collapsed, batching, indices_batching, indexed)), strict=True)
        )
        return {self.attribute: self.numbers.changed(**fields, index_vector_dim=vector), "indices_are_sorted": None}

    def loops(self, combine: str | None) -> tuple[list[Index], list[Index], list[Index], dict[int, Loop]]:
        """The indexing of the operand, the indices and the block; and the loops that are looked up under a mask."""
        rows = {
            d: Loop(size) if self.gathers or d in self.indices_batching else Loop(size, combine, whole=not combine)
            for d, size in enumerate(self.indices.shape)
            if d != self.vector
        }
        operand: list[Index] = [None] * self.operand.rank
        block: list[Index] = [None] * self.block.rank
        for position, d in zip((p for p in range(len(block)) if p not in self.window), self.batch, strict=True):
            block[position] = rows[d]
        masked = {}
        for d, size in enumerate(self.operand.shape):
            if d in self.batching:
                operand[d] = rows[self.indices_batching[self.batching.index(d)]]
            elif d in self.window_of and self.sizes[d] == size:
                operand[d] = block[self.window_of[d]] = Loop(size)
            elif d in self.indexed:
                operand[d] = masked[d] = Loop(size, "sum" if self.gathers else None)
        return operand, [rows.get(d) for d in range(self.indices.rank)], block, masked

    def into_tile(self, local: Local, masked: dict[int, Loop]) -> tuple[Value, dict[str, Any], Value, list[int]]:
        """Indices into this device's tile, and their attributes; which of them lie inside, and where in the block.

        A window along a split dimension may straddle tiles, so it becomes a batch dimension of single elements.
        """
        b, indices = local.b, signed(local.b, local.tiles[self.at], max(self.operand.shape))
        split = [d for d in masked if local.axes(masked[d])]
        spread = [d for d in split if self.sizes[d] > 1]
        window = [p for d, p in self.window_of.items() if d not in spread]
        positions = [p for p in range(self.block.rank) if p not in window]
        old = [i for i, p in enumerate(positions) if p not in self.window]
        block = local.types[0].shape if self.gathers else local.tiles[-1].shape
        shape = [*(block[p] for p in positions), 1]
        indices = (
            b.reshape(indices, (*indices.shape, 1))
            if self.vector == indices.rank
            else b.move_dim(indices, self.vector, indices.rank - 1)
        )
        parts, masks = [], []
        for j, d in enumerate(self.indexed):
            part = b.broadcast(b.slice(indices, len(old), j, j + 1), shape, (*old, len(positions)))
            if d in split:
                last, tile = masked[d].size - self.sizes[d], local.size(masked[d])
                if self.gathers:
                    part = b.clamp(part, 0, last)
                elif d in spread:
                    part = b.select(b.within(part, 0, last + 1), part, -self.sizes[d])  # A window is dropped whole.
                if d in spread:
                    part = b.add(part, b.iota(shape, positions.index(self.window_of[d]), part.dtype))
                part = b.subtract(part, b.offset(local.axes(masked[d]), tile))
                masks.append(b.within(part, 0, tile))
            parts.append(part)
        batching = [old[self.batch.index(d)] for d in self.indices_batching]
        attrs = self.attrs(
            window, sorted([*self.collapsed, *spread]), self.batching, batching, self.indexed, len(positions)
        )
        inside = masks[0]
        for mask in masks[1:]:
            inside = b.binary("and", inside, mask)
        return b.concatenate(parts, len(positions)), attrs, b.reshape(inside, shape[:-1]), positions


@rule("stablehlo.gather", traits=[traits.COPIES_ELEMENTS])
def gather(op: Op) -> Rule:
    """Dimensions of the indices and those taken whole, for nothing; an indexed one leaves a partial sum."""
    dims = Indexing(op)
    operand, indices, result, masked = dims.loops(None)

    def look_up(local: Local) -> Sequence[Value]:
        b, x = local.b, local.tiles[0]
        split = [d for d, loop in masked.items() if local.axes(loop)]
        sizes = tuple(1 if d in split else min(size, x.shape[d]) for d, size in enumerate(op.attr("slice_sizes")))
        if not split and local.option.operands[1].is_even(dims.indices.shape):
            return local.emit(slice_sizes=sizes)
        if not split:
            return local.emit(slice_sizes=sizes, indices_are_sorted=None)  # Padding is not sorted.
        mine, attrs, inside, positions = dims.into_tile(local, masked)
        (found,) = local.emit([x, mine], slice_sizes=sizes, **attrs)
        return [b.select(b.broadcast(inside, found.shape, positions), found, 0)]

    return Rule([operand, indices], [result], look_up, linear=(0,), writes=2)


@rule("stablehlo.scatter", traits=[traits.UPDATES_IN_PLACE])
def scatter(op: Op) -> Rule:
    """The operand's dimensions, for nothing; the updates' rows leave a partial value, if the combiner reduces."""
    dims, n = Indexing(op), len(op.results)
    combine = reduction_of(op.regions[0], op.operands[:n])
    operand, indices, updates, masked = dims.loops(combine)

    def write(local: Local) -> Sequence[Value]:
        if any(local.axes(loop) for loop in masked.values()):
            # Indices outside the tile are dropped, as any that are out of range.
            mine, attrs, _, _ = dims.into_tile(local, masked)
            targets = local.tiles[:n]
            if mine.type.size == mine.shape[-1]:
                # XLA reads the old value of a lone update with a dynamic slice, and merges that with the one that cut
                # the tile without clamping it.
                targets = list(local.b.barrier(targets))
            return local.emit([*targets, mine, *local.tiles[n + 1 :]], unique_indices=None, **attrs)
        if bits(dims.indices.dtype) < 32:  # XLA checks the bounds in the indices' own type, where they may not fit.
            local.tiles[n] = signed(local.b, local.tiles[n], max(dims.operand.shape, default=0))
        if local.option.operands[n].is_even(dims.indices.shape):
            return local.emit()
        return local.emit(unique_indices=None, indices_are_sorted=None)  # Padding promises neither.

    values = [*range(n), *range(n + 1, 2 * n + 1)]
    linear, reads = values if combine == "sum" else (), [0] * (n + 1) + [3] * n
    return Rule(
        [*[operand] * n, indices, *[updates] * n], [operand] * n, write, "", linear, range(n), values[n:], reads=reads
    )
