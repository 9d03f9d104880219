"""Move tiles with what the Shard dialect has: reshards, windows, halos and explicit offsets.

Its collectives need equal pieces, so uneven tiles are padded for the journey and cut again after it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from shardwright.core.ir import Type, Value
from shardwright.core.ir.types import DYNAMIC
from shardwright.core.reshard.route import Step, find_route
from shardwright.core.rules.builder import WindowRead
from shardwright.core.sharding import Axes, Sharding, count
from shardwright.core.sharding.view import Line, shared
from shardwright.mlir.asm.places import require
from shardwright.mlir.shard.builder import GridBuilder
from shardwright.mlir.shard.layout import Cuts, Layout, grid_axes, lengths


def emit_reshard(b: GridBuilder, x: Value, type: Type, source: Sharding, target: Sharding) -> Value:
    if source == target:
        return x

    def uneven(dim: int, axes: Axes) -> Cuts | None:
        cuts = b.cuts(type.shape[dim], axes) if axes and b.knows(type.shape[dim], axes) else ()
        return cuts if len(set(lengths(cuts))) > 1 else None

    shape, dims, late, after = list(type.shape), list(target.dims), [], []
    for dim, (old, new) in enumerate(zip(source.dims, target.dims, strict=True)):
        held, wanted = uneven(dim, old), uneven(dim, new)
        if old != new and new and (held or wanted) and (old or not set(new) & set(source.axes)):
            # The two sides would pad differently, or nothing has to move: cut it from the whole, at the end.
            late.append(dim)
            dims[dim], new, wanted = (), (), None
        if type.shape[dim] == DYNAMIC or b.unknown or (old == new and held):
            shape[dim] = math.lcm(count(old), count(new))  # No other axis may wait here.
        if old != new and (cuts := held or wanted):
            x = _equal(b, x, dim, old, cuts) if held else _spread(b, x, dim, cuts)
            shape[dim] = max(lengths(cuts)) * (len(cuts) - 1)
            after.append((dim, new, cuts))
    _, steps, end = find_route(type.with_shape(shape), source, target.with_dims(dims), b.machine)
    for step in steps:
        x = _step(b, x, step, source.reduction)
    for dim, axes, cuts in after:
        x = b.cut(x, dim, 0, b.by_device(axes, lengths(cuts))) if axes else _packed(b, x, dim, cuts)
    for dim in late:
        axes = target.dims[dim]
        if cuts := uneven(dim, axes):
            x = b.cut(x, dim, b.by_device(axes, cuts[:-1]), b.by_device(axes, lengths(cuts)))
        else:
            x = b.collective("all_slice", x, axes, slice_axis=dim)
    becoming = tuple(axis for axis in target.partial if axis not in end.partial)
    return b.count_once(b.as_type(x, b.tile_type(type, target)), becoming, target.reduction)


def _step(b: GridBuilder, x: Value, step: Step, reduction: str) -> Value:
    old, new = (layout[step.moved[0]].dim for layout in (step.before, step.after))
    dims = {
        "slice": {"slice_axis": new},
        "all_gather": {"gather_axis": old},
        "all_to_all": {"split_axis": new, "concat_axis": old},
        "reduce_scatter": {"scatter_axis": new},
        "all_reduce": {},
    }[step.kind]
    name = "all_slice" if step.kind == "slice" else step.kind
    return b.collective(name, x, step.axes, reduction if "reduce" in name else "sum", **dims)


def _equal(b: GridBuilder, x: Value, dim: int, axes: Axes, cuts: Cuts) -> Value:
    """Pad each tile to the longest."""
    most = max(lengths(cuts))
    return b.widen(x, dim, 0, b.by_device(axes, [most - n for n in lengths(cuts)]), most)


def _runs(cuts: Cuts) -> list[tuple[int, int, int]]:
    """Stretches between paddings, once all tiles are as long as the longest: each one's start, size and padding."""
    most, runs, start = max(lengths(cuts)), [], 0
    for first, end in pairwise(cuts):
        if end - first < most:
            runs.append((start, end - start, most - end + first))
            start = end
    return runs + [(start, cuts[-1] - start, 0)] * (start < cuts[-1])


def _spread(b: GridBuilder, x: Value, dim: int, cuts: Cuts) -> Value:
    """A whole dimension, as its padded tiles in a row."""
    return b.join([b.widen(b.cut(x, dim, start, size), dim, 0, gap) for start, size, gap in _runs(cuts)], dim)


def _packed(b: GridBuilder, x: Value, dim: int, cuts: Cuts) -> Value:
    """The inverse of `_spread`."""
    parts, at = [], 0
    for _, size, gap in _runs(cuts):
        parts += [b.cut(x, dim, at, size)] if size else []
        at += size + gap
    return b.join(parts, dim) if parts else x


def interval(b: GridBuilder, x: Value, dim: int, axes: Axes, cuts: Cuts, spans: Sequence[range]) -> Value:
    """Give tile t the elements `spans[t]`: from halos if its neighbours have them, and else from the whole."""
    if all(span == range(*held) for span, held in zip(spans, pairwise(cuts), strict=True)):
        return x
    low = max([0, *(cuts[t] - span[0] for t, span in enumerate(spans) if span)])
    high = max([0, *(span[-1] + 1 - cuts[t + 1] for t, span in enumerate(spans) if span)])
    starts = [cut - low for cut in cuts]
    if max(low, high) > min(lengths(cuts)):
        whole = b.collective("all_gather", _equal(b, x, dim, axes, cuts), axes, gather_axis=dim)
        x, starts = _packed(b, whole, dim, cuts), [0] * len(cuts)
    elif low or high:
        grid, numbers = grid_axes(axes)
        x = b.update_halo(b.widen(x, dim, low, high), Layout(grid, (*[()] * dim, numbers), (low, high)))
    offset = b.by_device(axes, [span[0] - start if span else 0 for span, start in zip(spans, starts, strict=False)])
    step = max([1, *(span.step for span in spans if len(span) > 1)])
    return b.cut(x, dim, offset, b.by_device(axes, list(map(len, spans))), step)


def recut(b: GridBuilder, x: Value, dim: int, axes: Axes, old: Cuts, new: Cuts) -> Value:
    return interval(b, x, dim, axes, old, [range(*pair) for pair in pairwise(new)])


def fetch_window(b: GridBuilder, read: WindowRead) -> Value:
    """Only real elements come, and only along a split dimension. The local op does any padding itself."""
    x = read.tile
    window = read.window
    axes = sum((read.axes.get(loop, ()) for loop, _ in window.terms), ())
    if not axes:
        return x
    ((loop, stride),) = [term for term in window.terms if read.axes.get(term[0])]
    reach = 1 + sum(step * (other.size - 1) for other, step in window.terms if other is not loop)
    runs, spans = Line.padded(window.view.size, window.low, window.high).after(window.view).runs, []
    for start, end in pairwise(b.cuts(loop.size, axes)):
        wanted = range(start * stride, (end - 1) * stride + reach)
        spans.append(runs[0].part(shared(runs[0].at, wanted)).source if runs and start < end else range(0))
    return interval(b, x, read.dim, axes, b.cuts(read.size, axes), spans)


def _recuts(b: GridBuilder, type: Type, layout: Layout) -> list[tuple[int, Axes, Cuts, Cuts]]:
    """Where `layout` cuts a dimension otherwise than the builder: its axes, the builder's cuts, and its own."""
    if not (layout.sharded_dims_offsets or b.custom):
        return []
    dims, own = layout.sharding(b.mesh, type.rank).dims, layout.cuts(b.mesh, type.shape)
    return [(d, dims[d], b.cuts(type.shape[d], dims[d]), cuts) for d, cuts in own.items() if dims[d]]


def outer_type(b: GridBuilder, type: Type, layout: Layout) -> Type:
    """That of a tile under `layout`, with its halos and offsets."""
    shape = list(b.tile_type(type, layout.sharding(b.mesh, type.rank)).shape)
    for dim, _, _, cuts in _recuts(b, type, layout):
        shape[dim] = cuts[1] if len(set(lengths(cuts))) == 1 else DYNAMIC
    for dim, halo in layout.halos.items():
        shape[dim] = min(shape[dim] + sum(halo), DYNAMIC)
    return type.with_shape(shape)


def _with_halos(b: GridBuilder, x: Value, type: Type, layout: Layout) -> Value | None:
    """Without communication: the tile that `x` was cut from, or its elementwise op again, on halos too."""

    def known(x: Value) -> Value | None:
        wide, own = b.haloed.get(x, (None, None))
        return wide if own == layout else None

    if known(x) or x not in b.elementwise:
        return known(x)
    op, loops = b.elementwise[x]
    operands = [
        known(v) if any(any(own[d : d + 1]) for d in layout.halos) else v
        for v, own in zip(op.operands, loops, strict=True)
    ]
    if None in operands or tuple(operands) == op.operands:
        return None
    b.spare.add(x)
    return b.emit(op.name, filter(None, operands), [outer_type(b, type, layout)], op.attrs)[0]


def laid_out(b: GridBuilder, x: Value, type: Type, layout: Layout) -> Value:
    """From the builder's tile of a tensor of `type` to that under `layout`, with fresh halos."""
    if layout.halos and (ready := _with_halos(b, x, type, layout)):
        return ready
    for dim, axes, ours, theirs in _recuts(b, type, layout):
        x = recut(b, x, dim, axes, ours, theirs)
    for dim, halo in layout.halos.items():
        axes = layout.axes(b.mesh, layout.split_axes[dim])
        least = type.shape[dim] // count(axes) if b.knows(type.shape[dim], axes) and count(axes) > 1 else DYNAMIC
        require(max(halo) <= least, f"a halo of {max(halo)} is wider than a tile of {least}. Make it narrower.")
        x = b.widen(x, dim, *halo)
    return b.update_halo(x, layout) if layout.halos else x


def taken_in(b: GridBuilder, x: Value, type: Type, layout: Layout, fresh: bool) -> Value:
    """The inverse of `laid_out`. What the halos hold is used again only if they are `fresh`."""
    wide, recuts = x, [cuts for cuts in _recuts(b, type, layout) if cuts[2] != cuts[3]]
    for dim, (low, high) in layout.halos.items():
        size = b.extents(x)[dim]
        x = b.cut(x, dim, low, size - low - high if isinstance(size, int) else b.index_value("subi", size, low + high))
        b.spare.add(x)
    for dim, axes, ours, theirs in recuts:
        x = recut(b, x, dim, axes, theirs, ours)
    if fresh and layout.halos and not recuts:
        b.haloed[x] = wide, layout
    return x
