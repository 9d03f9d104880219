"""Rewrite gathers and scatters whose indices are known, wholly or in part.

Each rewrite ends with the op that gives the result, or returns None to leave the op as it is.
"""

from __future__ import annotations

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Op, Type, Value
from shardwright.core.sharding.view import MAX_RUNS, Line, Run, View, shared
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rewrites.constant_indices import Indices
from shardwright.stablehlo.rules.indexing import Indexing
from shardwright.stablehlo.rules.regions import apply, is_elementwise, reduction_of
from shardwright.stablehlo.rules.views import over, view

# A scatter to less than this share of its operand is cheaper than a pass over all of it.
_DENSE = 1 / 16


class _Lattice(NamedTuple):
    """What the block shows of the operand, once its dimensions are in this order."""

    view: View
    order: list[int]


def _lattice(dims: Indexing, indices: Indices) -> _Lattice | None:
    """If each dimension is picked from on its own and by a simple pattern, as in `a[5:9]` or `a[::2, i // 2]`."""
    if dims.batching or not (dims.block.type.size and dims.operand.type.size):
        return None
    lines, spanned = [Line.of(range(size)) for size in dims.sizes], dict(dims.window_of)
    batch = dict(zip(dims.batch, (d for d in range(dims.block.rank) if d not in dims.window), strict=True))
    for j, d in enumerate(dims.indexed):
        if not (found := indices.component(dims.indices, dims.vector, j)):
            return None
        along, starts = found[0], found[1].clip(0, dims.operand.shape[d] - dims.sizes[d])
        if not dims.gathers and (starts != found[1]).any():
            return None
        if along is None:
            lines[d] = Line.of(range(int(starts[0]), int(starts[0]) + dims.sizes[d]))
        elif along in batch and dims.sizes[d] == 1 and (line := Line.showing(starts)):
            lines[d], spanned[d] = line, batch.pop(along)
        else:
            return None
    order = dict.fromkeys([*(spanned[d] for d in sorted(spanned)), *range(dims.block.rank)])
    return _Lattice(View(tuple(lines)), list(order)) if all(dims.indices.shape[d] == 1 for d in batch) else None


def _inverses(line: Line, size: int) -> list[Line]:
    """Lines of `size` that together put each element back where it came from. In one, no two meet."""
    layers: list[list[Run]] = []
    for at, source in line.runs:
        run = Run(source, at) if source.step > 0 else Run(source[::-1], at[::-1])
        free = [layer for layer in layers if not any(shared(run.at, other.at) for other in layer)]
        free[0].append(run) if free else layers.append([run])
    return [Line.make(size, layer) for layer in layers]


def gather(b: StableHloBuilder, op: Op, indices: Indices) -> Value | None:
    if not (lattice := _lattice(Indexing(op), indices)):
        return _with_batching(b, op, indices)
    block = b.reshape(view(b, op.operands[0], lattice.view), [op.result.shape[d] for d in lattice.order])
    return b.transpose(block, [lattice.order.index(d) for d in range(block.rank)])


def scatter(b: StableHloBuilder, op: Op, indices: Indices) -> Value | None:
    """One solid block is a slice and an update. Any other lattice is spread out to the operand's shape."""
    dims, (combine,), result = Indexing(op), op.regions, op.operands[0]
    plain = len(op.results) == 1 and is_elementwise(combine) and combine.returns[0].dtype == result.dtype
    if not (lattice := _lattice(dims, indices) if plain else None):
        return _with_batching(b, op, indices)
    corner, layers = lattice.view.corner, list(map(_inverses, lattice.view.lines, result.shape))
    # Layers meet in an order of their own, which only a reduction does not notice.
    fits = math.prod(map(len, layers)) <= (MAX_RUNS if reduction_of(combine, [result]) else 1)
    if corner is None and not (fits and dims.block.type.size >= _DENSE * result.type.size):
        return _with_batching(b, op, indices)
    block = b.reshape(b.transpose(dims.block, lattice.order), lattice.view.shape)
    if corner is not None:
        (new,) = apply(b, combine, [view(b, result, lattice.view), block])
        return b.op("dynamic_update_slice", (result, new, *(b.full(i, Type((), "i64")) for i in corner)), result.type)
    for lines in product(*layers):
        result = over(b, apply(b, combine, [result, view(b, block, View(lines))])[0], lines, result)
    return view(b, result, View.whole(result.shape)) if b.ops[-1].results != (result,) else result


def _with_batching(b: StableHloBuilder, op: Op, indices: Indices) -> Value | None:
    """An index that only counts along a batch dimension, as in `x[arange(n), y]`, makes that a batching dimension."""
    dims, found = Indexing(op), dict[int, int]()
    for j, d in enumerate(dims.indexed):
        own = indices.component(dims.indices, dims.vector, j) if d in dims.collapsed else None
        along = own[0] if own and np.array_equal(own[1], np.arange(len(own[1]))) else None
        free = along in dims.batch and along not in (*dims.indices_batching, *found.values())
        if along is not None and free and dims.indices.shape[along] == dims.operand.shape[d]:
            found[d] = along
    kept = [j for j, d in enumerate(dims.indexed) if d not in found]
    if not found or not kept:
        return None
    whole = View.whole(dims.indices.shape)
    parts = [
        indices.part(dims.indices, dims.vector, j)
        or view(b, dims.indices, whole.with_line(dims.vector, Line.of(range(j, j + 1))))
        for j in kept
    ]
    pairs = sorted([*zip(dims.batching, dims.indices_batching, strict=True), *found.items()])
    collapsed, indexed = [d for d in dims.collapsed if d not in found], [dims.indexed[j] for j in kept]
    attrs = dims.attrs(dims.window, collapsed, [d for d, _ in pairs], [i for _, i in pairs], indexed, dims.vector)
    operands = [*op.operands[: dims.at], b.concatenate(parts, dims.vector), *op.operands[dims.at + 1 :]]
    return b.emit(op.name, operands, [v.type for v in op.results], op.attrs_with(**attrs), op.regions)[0]
