"""`reduce_window`, and `select_and_scatter`, which is the gradient of a max-pool."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from shardwright.core.ir import Dense, Op, Value
from shardwright.core.ir.types import identity
from shardwright.core.rules import Index, Loop, Padding, Rule, Window, rule
from shardwright.core.sharding import count
from shardwright.core.sharding.view import Line
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.reshard.exchange import Intervals, exchange
from shardwright.stablehlo.rules.cumulative import cumulative_window_rule
from shardwright.stablehlo.rules.regions import reduction_of
from shardwright.stablehlo.rules.views import VIEWS, changed_dims, emit_unsplit_view, view_of
from shardwright.stablehlo.rules.windows import padding_of, steps_of


@rule("stablehlo.reduce_window")
def reduce_window(op: Op) -> Rule:
    """Every dimension, for halos. A cumulative sum, product or extremum gathers one row a device instead."""
    return cumulative_window_rule(op) or _pool_rule(op)


def _pool_rule(op: Op) -> Rule:
    n = len(op.results)
    shape = op.results[0].shape
    extents = op.attr("window_dimensions")
    strides = steps_of(op, "window_strides", len(shape))
    base_dilations = steps_of(op, "base_dilations", len(shape))
    window_dilations = steps_of(op, "window_dilations", len(shape))
    views = [view_of(op, i) for i in range(n)]
    viewed = changed_dims(views[0], op.operands[0].shape)

    loops = []
    operands: list[list[Index]] = [[] for _ in views]
    for d, (low, high) in enumerate(padding_of(op, len(shape))):
        slides = d in viewed or (extents[d], strides[d], base_dilations[d], low, high) != (1, 1, 1, 0, 0)
        has_gaps = low > 0 or high > 0 or base_dilations[d] > 1
        # Whether padding and holes count as the initial value is left to the back end, so that must see them itself.
        loop = Loop(shape[d], whole=has_gaps and not _is_idempotent(op), moves=slides)
        loops.append(loop)
        terms = ((loop, strides[d]), (Loop(extents[d], whole=True), window_dilations[d]))
        for i, view in enumerate(views):
            window = Window(terms, view.lines[d], low, high, base_dilations[d], fill_operand=n + i)
            operands[i].append(window if slides else loop)

    def emit(local: Local) -> Sequence[Value]:
        padding = [local.padding[index] if isinstance(index, Window) else Padding() for index in operands[0]]
        return local.emit(
            padding=Dense.ints([(edges.low, edges.high) for edges in padding]) if padding else None,
            base_dilations=tuple(edges.dilation for edges in padding),
            **{VIEWS: None},
        )

    return Rule(operands + [[]] * n, [loops] * n, emit, reads=[math.sqrt(math.prod(extents))] * n)


def _is_idempotent(op: Op) -> bool:
    """Whether it makes no difference how often the initial values are combined into a window."""
    inits = op.operands[len(op.results) :]
    reduction = reduction_of(op.regions[0], inits)
    if reduction not in ("sum", "product", "xor"):
        return True
    return all(init.known == identity(reduction, init.dtype) for init in inits)


@rule("stablehlo.select_and_scatter")
def select_and_scatter(op: Op) -> Rule:
    """Every dimension, for halos of both operands: a device runs every window that touches its tile.

    The attribute `sw.crop`, if there, gives the start of the block of the result that is wanted.
    """
    return _SelectAndScatter(op).rule()


class _Sliding(NamedTuple):
    """How the windows slide along one dimension. Window i belongs to element i of the source."""

    size: int  # of the operand, as the op views it
    windows: int
    extent: int
    stride: int
    low: int  # padding
    high: int

    def touching(self, elements: range) -> range:
        """The windows that cover any of these elements. At the ends, some of those do not exist."""
        first = -((self.extent - 1 - elements.start - self.low) // self.stride)
        last = (elements.stop - 1 + self.low) // self.stride
        return range(first, last + 1)

    def covered_by(self, windows: range) -> range:
        """The elements from the start of the first of these windows to the end of the last, padding included."""
        return range(windows.start * self.stride - self.low, (windows.stop - 1) * self.stride - self.low + self.extent)


class _Part(NamedTuple):
    """Along one dimension, what a device runs `select_and_scatter` on, and what it keeps of the result."""

    operand: range  # of the elements that it has fetched
    source: range
    padding: tuple[int, int]
    skipped: int  # elements of the result that come before its tile


_NO_WINDOWS = _Part(range(0), range(0), (0, 0), 0)


def _part_of_tile(sliding: _Sliding, tile: range) -> _Part:
    """For a device that has fetched both operands from the first window that touches its tile."""
    fetched_windows = sliding.touching(tile)
    fetched_start = sliding.covered_by(fetched_windows).start
    windows = range(max(fetched_windows.start, 0), min(fetched_windows.stop, sliding.windows))
    covered = sliding.covered_by(windows)
    real = range(max(covered.start, 0), min(covered.stop, sliding.size))
    if not real or not windows:
        return _NO_WINDOWS
    return _Part(
        operand=range(real.start - fetched_start, real.stop - fetched_start),
        source=range(windows.start - fetched_windows.start, windows.stop - fetched_windows.start),
        padding=(real.start - covered.start, covered.stop - real.stop),
        skipped=tile.start - real.start,
    )


class _SelectAndScatter:
    def __init__(self, op: Op) -> None:
        x, source, _ = op.operands
        self.op = op
        self.view = view_of(op, 0)
        self.viewed = changed_dims(self.view, x.shape)
        self.crop = op.attr("sw.crop", (0,) * x.rank)
        self.extents = op.attr("window_dimensions")
        strides = steps_of(op, "window_strides", x.rank)
        self.sliding = []
        self.loops = []
        for d, (low, high) in enumerate(padding_of(op, x.rank)):
            self.sliding.append(_Sliding(self.view.shape[d], source.shape[d], self.extents[d], strides[d], low, high))
            size = op.result.shape[d]
            slides = (self.extents[d], strides[d], low, high) != (1, 1, 0, 0)
            self.loops.append(Loop(size, moves=slides or d in self.viewed or size != x.shape[d]))

    def rule(self) -> Rule:
        return Rule([self.loops, self.loops, []], [self.loops], self.emit, reads=(math.prod(self.extents), 1))

    def emit(self, local: Local) -> Sequence[Value]:
        """Padding is never selected, and no value can stand in for it, so each kind of tile gets static code."""
        x, source, _ = local.tiles
        parts = []  # for each dimension, the part of each tile
        for d, loop in enumerate(self.loops):
            axes = local.axes(loop)
            sliding = self.sliding[d]
            if axes and loop.moves:
                size = local.size(loop)
                starts = [self.crop[d] + i * size for i in range(count(axes))]
                tiles = [range(start, start + size) for start in starts]
                x, source = self._fetch_halos(local, x, source, d, tiles)
                parts.append([_part_of_tile(sliding, tile) for tile in tiles])
            else:
                if d in self.viewed:
                    x = emit_unsplit_view(local.b, x, d, self.view.lines[d], self.view.fill)
                whole = _Part(range(x.shape[d]), range(source.shape[d]), (sliding.low, sliding.high), self.crop[d])
                parts.append([whole] * count(axes))
        emit_parts = partial(self._emit_parts, local, x, source)
        return local.b.by_tile(local.axes(tuple(self.loops)), list(product(*parts)), emit_parts)

    def _fetch_halos(self, local: Local, x: Value, source: Value, dim: int, tiles: list[range]) -> tuple[Value, Value]:
        """Of both operands, what the windows that touch this device's tile need. All devices fetch equally much."""
        b = local.b
        axes = local.axes(self.loops[dim])
        sliding = self.sliding[dim]
        touching = [sliding.touching(tile) for tile in tiles]
        windows = max(1, *map(len, touching))

        length = len(sliding.covered_by(range(windows)))
        starts = tuple(sliding.covered_by(each).start for each in touching)
        x = exchange(b, x, dim, axes, self.view.lines[dim], Intervals(0, length, starts), self.view.fill)

        known = self.op.operands[1].known
        if known is not None:
            return x, b.full(known, source.type.with_dim(dim, windows))
        starts = tuple(each.start for each in touching)
        return x, exchange(b, source, dim, axes, Line.of(range(sliding.windows)), Intervals(0, windows, starts))

    def _emit_parts(
        self, local: Local, x: Value, source: Value, b: DeviceBuilder, parts: tuple[_Part, ...]
    ) -> Sequence[Value]:
        """The code of the devices that have these parts, one for each dimension."""
        op = self.op
        init = local.tiles[2]
        (type,) = local.types
        if not all(part.operand for part in parts):
            return [b.full(init, type)]
        for d, part in enumerate(parts):
            x = b.slice(x, d, part.operand.start, part.operand.stop)
            source = b.slice(source, d, part.source.start, part.source.stop)
        padding = Dense.ints([part.padding for part in parts]) if parts else None
        attrs = op.attrs_with(padding=padding, **{VIEWS: None, "sw.crop": None})
        (result,) = b.emit(op.name, (x, source, init), [type.with_shape(x.shape)], attrs, op.regions)
        for d, part in enumerate(parts):
            result = b.pad(result, d, -part.skipped, type.shape[d] + part.skipped - result.shape[d], fill=init)
        return [result]
