"""Rewrite gathers and scatters whose indices are known, wholly or in part.

Each rewrite ends with the op that gives the result, or returns None to leave the op as it is.
"""

from __future__ import annotations

from typing import NamedTuple

from shardwright.ir import Builder, Op, Type, Value
from shardwright.reshard.view import Line, Run, View
from shardwright.rewrite.indices import Indices, Ramp
from shardwright.rules.indexing import Indexing
from shardwright.rules.regions import apply, is_elementwise
from shardwright.rules.views import over, view

# A scatter to less than this share of its operand is cheaper than a pass over all of it.
_DENSE = 1 / 16


class _Lattice(NamedTuple):
    """The places that are touched in each dimension of the operand, and the block's dimensions in that order."""

    places: list[range]
    order: list[int]

    @property
    def view(self) -> View:
        return View(tuple(map(Line.of, self.places)))


def _lattice(dims: Indexing, indices: Indices) -> _Lattice | None:
    """If the op touches evenly spaced elements, each once and all in range, as `a[5:9]` and `a[::2, 1::2]` do."""
    if dims.batching or not dims.block.type.size:
        return None
    at = indices.constant(dims.indices) if dims.indices.type.size == len(dims.indexed) else None
    places, spanned = list(map(range, dims.sizes)), dict(dims.window_of)
    batch = dict(zip(dims.batch, (d for d in range(dims.block.rank) if d not in dims.window), strict=True))
    for j, d in enumerate(dims.indexed):
        ramp = indices.component(dims.indices, dims.vector, j) if at is None else Ramp(int(at.flat[j]))
        if not ramp or (ramp.step and (dims.sizes[d] > 1 or ramp.dim not in batch)):
            return None
        places[d] = ramp.over(dims.indices.shape) if ramp.step else range(ramp.start, ramp.start + dims.sizes[d])
        spanned |= {d: batch.pop(ramp.dim)} if ramp.step else {}
    inside = all(0 <= own[end] < n for own, n in zip(places, dims.operand.shape, strict=True) for end in (0, -1))
    order = dict.fromkeys([*(spanned[d] for d in sorted(spanned)), *range(dims.block.rank)])
    return _Lattice(places, list(order)) if inside and all(dims.indices.shape[d] == 1 for d in batch) else None


def gather(b: Builder, op: Op, indices: Indices) -> Value | None:
    if not (lattice := _lattice(Indexing(op), indices)):
        return _with_batching(b, op, indices)
    block = b.reshape(view(b, op.operands[0], lattice.view), [op.result.shape[d] for d in lattice.order])
    return b.transpose(block, [lattice.order.index(d) for d in range(block.rank)])


def scatter(b: Builder, op: Op, indices: Indices) -> Value | None:
    """On a lattice, it is a slice and an update."""
    dims, (combine,) = Indexing(op), op.regions
    plain = len(op.results) == 1 and is_elementwise(combine) and combine.returns[0].dtype == dims.operand.dtype
    lattice = _lattice(dims, indices) if plain else None
    solid = lattice and all(own.step == 1 for own in lattice.places)
    if not lattice or not (solid or dims.block.type.size >= _DENSE * dims.operand.type.size):
        return _with_batching(b, op, indices)
    old = view(b, dims.operand, lattice.view)
    (new,) = apply(b, combine, [old, b.reshape(b.transpose(dims.block, lattice.order), old.shape)])
    if solid:
        starts = (b.full(own.start, Type((), "i64")) for own in lattice.places)
        return b.op("dynamic_update_slice", (dims.operand, new, *starts), op.result.type)
    runs = (
        Run(own, range(len(own))) if own.step > 0 else Run(own[::-1], range(len(own))[::-1]) for own in lattice.places
    )
    return over(b, new, [Line.make(n, [run]) for n, run in zip(op.result.shape, runs, strict=True)], dims.operand)


def _with_batching(b: Builder, op: Op, indices: Indices) -> Value | None:
    """An index that only counts along a batch dimension, as in `x[arange(n), y]`, makes that a batching dimension."""
    dims, found = Indexing(op), dict[int, int]()
    for j, d in enumerate(dims.indexed):
        ramp = indices.component(dims.indices, dims.vector, j) if d in dims.collapsed else None
        along = ramp.dim if ramp and ramp[:2] == (0, 1) else None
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
