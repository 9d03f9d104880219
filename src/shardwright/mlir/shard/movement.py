"""Move elements between tiles with what the Shard dialect has: for reshards, for windows, and to other cuts.

Its collectives need equal pieces, so uneven tiles are padded for the journey and cut again after it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from shardwright.core.ir import Type, Value
from shardwright.core.ir.types import DYNAMIC
from shardwright.core.reshard.route import Step, find_route
from shardwright.core.rules.builder import WindowRead
from shardwright.core.sharding import Axes, Sharding, count
from shardwright.core.sharding.view import Line, common_indices
from shardwright.mlir.shard.builder import GridBuilder
from shardwright.mlir.shard.grid_sharding import Cuts, GridSharding, axis_numbers, grid_of, tile_lengths


class _DimRoute(NamedTuple):
    """What the collectives of a reshard do with one dimension."""

    size: int  # as the route sees it
    axes: Axes  # that split it when they are done
    padded: Cuts | None  # its uneven cuts, if those tiles travel padded


def emit_reshard(b: GridBuilder, x: Value, type: Type, source: Sharding, target: Sharding) -> Value:
    """From a tile of a tensor of `type` under `source` to its tile under `target`."""
    if source == target:
        return x
    dims = [_route_dim(b, size, dim, source, target) for dim, size in enumerate(type.shape)]
    for dim, (_, _, padded) in enumerate(dims):
        if padded and _uneven_cuts(b, type.shape[dim], source.dims[dim]):
            x = _pad_tile(b, x, dim, source.dims[dim], padded)
        elif padded:
            x = _pad_whole(b, x, dim, padded)

    routed_type = type.with_shape(dim.size for dim in dims)
    route = find_route(routed_type, source, target.with_dims([dim.axes for dim in dims]), b.machine)
    for step in route.steps:
        x = _emit_step(b, x, step, source.reduction)

    for dim, (_, axes, padded) in enumerate(dims):
        if padded and axes:
            x = b.slice_dim(x, dim, 0, b.by_device(axes, tile_lengths(padded)))
        elif padded:
            x = _unpad_whole(b, x, dim, padded)
    for dim, axes in enumerate(target.dims):
        if axes != dims[dim].axes:
            x = _slice_own_tile(b, x, dim, type.shape[dim], axes)
    newly_partial = tuple(axis for axis in target.partial if axis not in route.end.partial)
    return b.make_partial(b.cast(x, b.tile_type(type, target)), newly_partial, target.reduction)


def _route_dim(b: GridBuilder, size: int, dim: int, source: Sharding, target: Sharding) -> _DimRoute:
    old = source.dims[dim]
    new = target.dims[dim]
    held = _uneven_cuts(b, size, old)
    wanted = _uneven_cuts(b, size, new)
    if old != new and (held or wanted) and (old or set(new).isdisjoint(source.axes)):
        # The two sides would pad differently, or nothing has to move: cut it from the whole, at the end.
        new = ()
        wanted = None
    uneven = held or wanted
    if uneven and old != new:
        lengths = tile_lengths(uneven)
        return _DimRoute(max(lengths) * len(lengths), new, uneven)
    if uneven or size == DYNAMIC or b.dynamic_axes:
        size = math.lcm(count(old), count(new))  # No other axis may wait here.
    return _DimRoute(size, new, None)


def _uneven_cuts(b: GridBuilder, size: int, axes: Axes) -> Cuts | None:
    """Return a dimension's cuts if its tiles are known to differ."""
    if not axes or not b.has_static_cuts(size, axes):
        return None
    cuts = b.cuts(size, axes)
    return cuts if len(set(tile_lengths(cuts))) > 1 else None


def _emit_step(b: GridBuilder, x: Value, step: Step, reduction: str) -> Value:
    atom = step.moved[0]
    old_dim = step.before[atom].dim
    new_dim = step.after[atom].dim
    if step.kind == "slice":
        return b.collective("all_slice", x, step.axes, slice_axis=new_dim)
    if step.kind == "all_gather":
        return b.collective(step.kind, x, step.axes, gather_axis=old_dim)
    if step.kind == "all_to_all":
        return b.collective(step.kind, x, step.axes, split_axis=new_dim, concat_axis=old_dim)
    if step.kind == "reduce_scatter":
        return b.collective(step.kind, x, step.axes, reduction, scatter_axis=new_dim)
    assert step.kind == "all_reduce"
    return b.collective(step.kind, x, step.axes, reduction)


def _slice_own_tile(b: GridBuilder, whole: Value, dim: int, size: int, axes: Axes) -> Value:
    cuts = _uneven_cuts(b, size, axes)
    if not cuts:
        return b.collective("all_slice", whole, axes, slice_axis=dim)
    return b.slice_dim(whole, dim, b.by_device(axes, cuts[:-1]), b.by_device(axes, tile_lengths(cuts)))


def _pad_tile(b: GridBuilder, x: Value, dim: int, axes: Axes, cuts: Cuts) -> Value:
    """Pad each tile to the longest."""
    lengths = tile_lengths(cuts)
    longest = max(lengths)
    padding = b.by_device(axes, [longest - length for length in lengths])
    return b.pad_dim(x, dim, 0, padding, longest)


class _Stretch(NamedTuple):
    """Elements of a dimension that stay adjacent once all tiles are as long as the longest."""

    start: int
    size: int
    padding: int  # that follows them


def _stretches(cuts: Cuts) -> list[_Stretch]:
    longest = max(tile_lengths(cuts))
    stretches = []
    start = 0
    for tile_start, tile_end in pairwise(cuts):
        padding = longest - (tile_end - tile_start)
        if padding:
            stretches.append(_Stretch(start, tile_end - start, padding))
            start = tile_end
    if start < cuts[-1]:
        stretches.append(_Stretch(start, cuts[-1] - start, 0))
    return stretches


def _pad_whole(b: GridBuilder, x: Value, dim: int, cuts: Cuts) -> Value:
    """Turn a whole dimension into its padded tiles in a row."""
    parts = []
    for stretch in _stretches(cuts):
        part = b.slice_dim(x, dim, stretch.start, stretch.size)
        parts.append(b.pad_dim(part, dim, 0, stretch.padding))
    return b.concat(parts, dim)


def _unpad_whole(b: GridBuilder, x: Value, dim: int, cuts: Cuts) -> Value:
    """The inverse of `_pad_whole`."""
    parts = []
    offset = 0
    for stretch in _stretches(cuts):
        if stretch.size:
            parts.append(b.slice_dim(x, dim, offset, stretch.size))
        offset += stretch.size + stretch.padding
    return b.concat(parts, dim) if parts else x


def recut(b: GridBuilder, x: Value, dim: int, axes: Axes, old: Cuts, new: Cuts) -> Value:
    """From a tile under the `old` cuts of a dimension to that under the `new` ones."""
    return fetch_spans(b, x, dim, axes, old, _spans_of(new))


def fetch_window(b: GridBuilder, read: WindowRead) -> Value:
    """Only real elements come, and only along a split dimension. The local op does any padding itself."""
    window = read.window
    split_terms = [(loop, stride) for loop, stride in window.terms if read.axes.get(loop)]
    if not split_terms:
        return read.tile
    ((loop, stride),) = split_terms
    axes = read.axes[loop]
    reach = 1 + sum(step * (other.size - 1) for other, step in window.terms if other is not loop)
    runs = Line.padded(window.view.size, window.low, window.high).after(window.view).runs
    spans = []
    for start, end in pairwise(b.cuts(loop.size, axes)):
        if runs and start < end:
            wanted = range(start * stride, (end - 1) * stride + reach)
            spans.append(runs[0].part(common_indices(runs[0].at, wanted)).source)
        else:
            spans.append(range(0))
    return fetch_spans(b, read.tile, read.dim, axes, b.cuts(read.size, axes), spans)


def _spans_of(cuts: Cuts) -> list[range]:
    return [range(start, end) for start, end in pairwise(cuts)]


def fetch_spans(b: GridBuilder, x: Value, dim: int, axes: Axes, cuts: Cuts, spans: list[range]) -> Value:
    """Give tile t the elements `spans[t]`: from halos if its neighbours have them, and else from the whole."""
    if spans == _spans_of(cuts):
        return x
    low, high = _halo_for(cuts, spans)
    starts = [cut - low for cut in cuts[:-1]]  # where in the dimension each device's `x` begins
    if max(low, high) > min(tile_lengths(cuts)):
        gathered = b.collective("all_gather", _pad_tile(b, x, dim, axes, cuts), axes, gather_axis=dim)
        x = _unpad_whole(b, gathered, dim, cuts)
        starts = [0] * len(spans)
    elif low or high:
        split_axes = ((),) * dim + (axis_numbers(axes),)
        x = b.update_halo(b.pad_dim(x, dim, low, high), GridSharding(grid_of(axes), split_axes, (low, high)))
    offsets = [span[0] - start if span else 0 for span, start in zip(spans, starts, strict=True)]
    sizes = [len(span) for span in spans]
    step = max([1, *(span.step for span in spans if len(span) > 1)])
    return b.slice_dim(x, dim, b.by_device(axes, offsets), b.by_device(axes, sizes), step)


def _halo_for(cuts: Cuts, spans: Sequence[range]) -> tuple[int, int]:
    """Return how far any span reaches before its own tile, and how far past it."""
    low = high = 0
    for span, (start, end) in zip(spans, pairwise(cuts), strict=True):
        if span:
            low = max(low, start - span[0])
            high = max(high, span[-1] + 1 - end)
    return low, high
