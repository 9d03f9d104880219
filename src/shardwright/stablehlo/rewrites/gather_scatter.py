"""The patterns of `simplify` for gathers and scatters whose indices are constants, wholly or in part.

The *block* is the result of a gather, or the updates of a scatter. Where it is a view of the operand, as in `a[5:9]` or
`a[::2, i // 2]`, no indices are needed at all.
"""

from __future__ import annotations

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.sharding.view import MAX_RUNS, Line, Run, View, common_indices
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rewrites.constant_indices import IndexVectors, Producers
from shardwright.stablehlo.rules.indexing import Indexing
from shardwright.stablehlo.rules.regions import apply_elementwise, is_elementwise, reduction_of
from shardwright.stablehlo.rules.views import emit_view, fill_gaps

# A scatter to less than this share of its operand is cheaper than a pass over all of it.
_MIN_DENSE_SHARE = 1 / 16


class _BlockView(NamedTuple):
    """The block is this `view` of the operand, once its dimensions are in this `order`, but for those of size 1."""

    view: View
    order: list[int]


def simplify_gather(b: StableHloBuilder, op: Op, producers: Producers) -> Value | None:
    dims = Indexing(op)
    indices = IndexVectors(dims.indices, dims.vector_dim, producers)
    found = _block_as_view(dims, indices)
    if found is None:
        return _iotas_to_batching_dims(b, op, dims, indices)
    picked = emit_view(b, dims.operand, found.view)
    block = b.reshape(picked, [op.result.shape[dim] for dim in found.order])
    return b.transpose(block, [found.order.index(dim) for dim in range(block.rank)])


def simplify_scatter(b: StableHloBuilder, op: Op, producers: Producers) -> Value | None:
    dims = Indexing(op)
    indices = IndexVectors(dims.indices, dims.vector_dim, producers)
    (combine,) = op.regions
    is_plain = len(op.results) == 1 and is_elementwise(combine) and combine.returns[0].dtype == dims.operand.dtype
    found = _block_as_view(dims, indices) if is_plain else None
    result = _scatter_through_view(b, dims, combine, found) if found else None
    return result or _iotas_to_batching_dims(b, op, dims, indices)


def _block_as_view(dims: Indexing, indices: IndexVectors) -> _BlockView | None:
    """None unless each dimension of the operand is picked from on its own, and in a few runs."""
    if dims.batching or not dims.block.type.size or not dims.operand.type.size:
        return None
    lines = [Line.of(range(size)) for size in dims.sizes]
    block_dim_of = dict(dims.window_of)  # by dimension of the operand
    unused_batch = dict(zip(dims.batch, dims.block_batch, strict=True))  # the block's dimension, by that of the indices
    for position, dim in enumerate(dims.indexed):
        component = indices.component(position)
        if component is None:
            return None
        size = dims.sizes[dim]
        starts = component.values.clip(0, dims.operand.shape[dim] - size)
        if not dims.is_gather and (starts != component.values).any():
            return None  # A gather clamps an index that is out of range, but a scatter drops it.
        if component.dim is None:
            start = int(starts[0])
            lines[dim] = Line.of(range(start, start + size))
        elif component.dim in unused_batch and size == 1 and (line := Line.from_indices(starts)):
            lines[dim] = line
            block_dim_of[dim] = unused_batch.pop(component.dim)
        else:
            return None
    if any(dims.indices.shape[dim] != 1 for dim in unused_batch):
        return None
    order = [block_dim_of[dim] for dim in sorted(block_dim_of)]
    order += [dim for dim in range(dims.block.rank) if dim not in order]
    return _BlockView(View(tuple(lines)), order)


def _scatter_through_view(b: StableHloBuilder, dims: Indexing, combine: Region, found: _BlockView) -> Value | None:
    """A solid block becomes a slice and an update. Any other is spread out to the operand's shape, if that pays."""
    result = dims.operand

    def arranged_block() -> Value:
        return b.reshape(b.transpose(dims.block, found.order), found.view.shape)

    corner = found.view.corner
    if corner is not None:
        block = arranged_block()
        (update,) = apply_elementwise(b, combine, [emit_view(b, result, found.view), block])
        starts = [b.full(start, Type((), "i64")) for start in corner]
        return b.op("dynamic_update_slice", (result, update, *starts), result.type)

    inverses = list(map(_invert, found.view.lines, result.shape))
    # The rounds combine their elements in an order of their own, which only a reduction does not notice.
    max_rounds = MAX_RUNS if reduction_of(combine, [result]) else 1
    if math.prod(map(len, inverses)) > max_rounds or dims.block.type.size < _MIN_DENSE_SHARE * result.type.size:
        return None
    block = arranged_block()
    for lines in product(*inverses):
        (combined,) = apply_elementwise(b, combine, [result, emit_view(b, block, View(lines))])
        result = fill_gaps(b, combined, lines, result)
    if b.ops[-1].results != (result,):  # A pattern must end with the op that gives its result.
        result = emit_view(b, result, View.whole(result.shape))
    return result


def _invert(line: Line, size: int) -> list[Line]:
    """Lines of `size` that together put each element back where it came from. In one, no two meet."""
    groups: list[list[Run]] = []
    for at, source in line.runs:
        inverse = Run(source, at) if source.step > 0 else Run(source[::-1], at[::-1])
        for group in groups:
            if not any(common_indices(inverse.at, other.at) for other in group):
                group.append(inverse)
                break
        else:
            groups.append([inverse])
    return [Line.make(size, group) for group in groups]


def _iotas_to_batching_dims(b: StableHloBuilder, op: Op, dims: Indexing, indices: IndexVectors) -> Value | None:
    """An index that only counts along a batch dimension, as in `x[arange(n), y]`, makes that a batching dimension."""
    counted = _find_iotas(dims, indices)
    kept = [position for position, dim in enumerate(dims.indexed) if dim not in counted]
    if not counted or not kept:
        return None
    parts = []
    for position in kept:
        one_component = View.whole(dims.indices.shape).with_line(
            dims.vector_dim, Line.of(range(position, position + 1))
        )
        parts.append(indices.concatenated_part(position) or emit_view(b, dims.indices, one_component))
    operands = list(op.operands)
    operands[dims.indices_position] = b.concatenate(parts, dims.vector_dim)

    paired = dict(zip(dims.batching, dims.indices_batching, strict=True)) | counted
    batching = sorted(paired)
    indices_batching = [paired[dim] for dim in batching]
    collapsed = [dim for dim in dims.collapsed if dim not in counted]
    indexed = [dims.indexed[position] for position in kept]
    attrs = dims.attrs(dims.window, collapsed, batching, indices_batching, indexed, dims.vector_dim)
    return b.emit(op.name, operands, [value.type for value in op.results], op.attrs_with(**attrs), op.regions)[0]


def _find_iotas(dims: Indexing, indices: IndexVectors) -> dict[int, int]:
    """For each dimension of the operand that an index counts through: the dimension of the indices along which."""
    counted: dict[int, int] = {}
    for position, dim in enumerate(dims.indexed):
        component = indices.component(position) if dim in dims.collapsed else None
        if component is None or component.dim is None:
            continue
        along = component.dim
        is_free = along in dims.batch and along not in dims.indices_batching and along not in counted.values()
        is_iota = np.array_equal(component.values, np.arange(len(component.values)))
        if is_free and is_iota and dims.indices.shape[along] == dims.operand.shape[dim]:
            counted[dim] = along
    return counted
