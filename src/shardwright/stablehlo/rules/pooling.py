"""`reduce_window`, and `select_and_scatter`, which is the gradient of a max-pool."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple, TypeVar

import numpy as np

from shardwright.core.ir import Dense, Op, Table, Value
from shardwright.core.ir.types import identity
from shardwright.core.rules import Index, Loop, Padding, Rule, Window, rule
from shardwright.core.sharding import Axes, count
from shardwright.core.sharding.view import Line
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.reshard.exchange import exchange
from shardwright.stablehlo.reshard.rounds import Intervals
from shardwright.stablehlo.rules.cumulative import cumulative_window_rule
from shardwright.stablehlo.rules.regions import reduction_of
from shardwright.stablehlo.rules.views import VIEWS, changed_dims, emit_unsplit_view, view_of
from shardwright.stablehlo.rules.windows import padding_of, steps_of
from shardwright.stablehlo.tables import TileKinds, entries_of

# In the gradient of a pool each kind of tile gets code of its own, so a split with more kinds than this is not offered.
_MAX_KINDS = 128

_Position = TypeVar("_Position", int, np.ndarray)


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
        return range(self.first_touching(elements.start), self.last_touching(elements.stop - 1) + 1)

    def first_touching(self, element: _Position) -> _Position:
        return -((self.extent - 1 - element - self.low) // self.stride)

    def last_touching(self, element: _Position) -> _Position:
        return (element + self.low) // self.stride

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


class _Split(NamedTuple):
    """Along one split dimension, what each device fetches of the two operands, and what it does with that."""

    operand: Intervals
    source: Intervals
    parts: TileKinds[_Part]


@lru_cache(maxsize=1024)
def _split(sliding: _Sliding, axes: Axes, first: int, size: int) -> _Split:
    """For tiles of `size` from element `first` on. All devices fetch equally much."""
    starts = first + np.arange(count(axes)) * size
    examples, example_of_tile = np.unique(_like_starts(sliding, starts, size), return_inverse=True)
    tiles = [range(start, start + size) for start in examples.tolist()]
    parts = [_part_of_tile(sliding, tile) for tile in tiles]
    kinds = list(dict.fromkeys(parts))
    numbers = np.array([kinds.index(part) for part in parts])[example_of_tile]

    first_windows = sliding.first_touching(starts)
    windows = max(1, int((sliding.last_touching(starts + size - 1) - first_windows).max()) + 1)
    length = len(sliding.covered_by(range(windows)))
    return _Split(
        operand=Intervals(0, length, Table.of(first_windows * sliding.stride - sliding.low)),
        source=Intervals(0, windows, Table.of(first_windows)),
        parts=TileKinds(axes, kinds, entries_of(numbers)),
    )


def _like_starts(sliding: _Sliding, starts: np.ndarray, size: int) -> np.ndarray:
    """For each tile, the start of one that does the same. Away from the ends, only the phase in a stride matters."""
    covered = sliding.covered_by(range(sliding.windows))
    begin = max(covered.start, 0) + sliding.extent
    end = min(covered.stop, sliding.size)
    is_inside = (starts >= begin) & (starts + size + sliding.extent <= end)
    in_phase = begin + (starts - begin) % sliding.stride
    return np.where(is_inside, in_phase, np.minimum(starts, end + sliding.extent))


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
        reads = (math.prod(self.extents), 1)
        return Rule([self.loops, self.loops, []], [self.loops], self.emit, reads=reads, allows=self._has_few_kinds)

    def _has_few_kinds(self, counts: dict[Loop, int]) -> bool:
        """Tiles differ by their phase in a stride, and where a window reaches from them to an end."""
        kinds = 1
        for loop, sliding in zip(self.loops, self.sliding, strict=True):
            if loop.moves and loop in counts:
                size = -(-loop.size // counts[loop])
                phases = sliding.stride // math.gcd(sliding.stride, size)
                kinds *= min(counts[loop], loop.size, phases + 2 * (sliding.extent // size))
        return kinds <= _MAX_KINDS

    def emit(self, local: Local) -> Sequence[Value]:
        """Padding is never selected, and no value can stand in for it, so each kind of tile gets static code."""
        x, source, _ = local.tiles
        parts = []
        for d, loop in enumerate(self.loops):
            axes = local.axes(loop)
            sliding = self.sliding[d]
            if axes and loop.moves:
                split = _split(sliding, axes, self.crop[d], local.size(loop))
                x, source = self._fetch_halos(local.b, x, source, d, split)
                parts.append(split.parts)
            else:
                if d in self.viewed:
                    x = emit_unsplit_view(local.b, x, d, self.view.lines[d], self.view.fill)
                whole = _Part(range(x.shape[d]), range(source.shape[d]), (sliding.low, sliding.high), self.crop[d])
                parts.append(TileKinds(axes, [whole], 0))
        return local.b.by_tile(parts, partial(self._emit_parts, local, x, source))

    def _fetch_halos(self, b: DeviceBuilder, x: Value, source: Value, dim: int, split: _Split) -> tuple[Value, Value]:
        """Of both operands, what the windows that touch this device's tile need."""
        axes = split.parts.axes
        x = exchange(b, x, dim, axes, self.view.lines[dim], split.operand, self.view.fill)
        known = self.op.operands[1].known
        if known is not None:
            return x, b.full(known, source.type.with_dim(dim, split.source.length))
        return x, exchange(b, source, dim, axes, Line.of(range(self.sliding[dim].windows)), split.source)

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
