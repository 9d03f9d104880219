"""Slices and updates at offsets that are known only at run time. A start is clamped once, against the global size.

A dimension is *cut* if the slice or the update is shorter than the tensor along it. Each op has two strategies for a
cut dimension that is split. In the first, the slice or the update is whole along it, and each device reads or writes
the part that it owns. In "shift" that is split too, and its elements are sent to where they belong.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from shardwright.core.ir import Op, Value, traits
from shardwright.core.rules import Index, Loop, Rule, Window, rule
from shardwright.core.sharding import Axes
from shardwright.core.sharding.view import Line
from shardwright.stablehlo.builder import Operand
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.reshard.exchange import exchange
from shardwright.stablehlo.reshard.rounds import Intervals
from shardwright.stablehlo.rules.elementwise import LINEAR_IN
from shardwright.stablehlo.rules.indexing import signed_index
from shardwright.stablehlo.rules.views import changed_dims, emit_unsplit_view, view_of, viewed_index

# Who sends to whom is fixed in a permute, so a shift at run time is a `case` with a branch for each distance.
MAX_BRANCHES = 130
# A `case` costs as much as its costliest branch. These differ little, and a price looks only at this many of the
# first, and as many of the others.
_PRICED_BRANCHES = 8


@rule("stablehlo.dynamic_slice", traits=[traits.COPIES_ELEMENTS, traits.FUSES_INTO_USERS])
def dynamic_slice(op: Op) -> list[Rule]:
    """Whole dimensions, for nothing. A cut one leaves a partial sum, or shifts about two tiles to each device."""
    return [_DynamicSlice(op, shifts=False).rule(), _DynamicSlice(op, shifts=True).rule()]


class _DynamicSlice:
    def __init__(self, op: Op, shifts: bool) -> None:
        self.shifts = shifts
        self.operand = op.operands[0]
        self.view = view_of(op, 0)
        self.viewed = changed_dims(self.view, self.operand.shape)
        self.sizes = op.result.shape
        self.cut = [d for d, size in enumerate(self.view.shape) if self.sizes[d] < size]
        self.loops = [self._loop(d) for d in range(self.operand.rank)]

    def _loop(self, dim: int) -> Loop:
        if dim in self.cut and not self.shifts:
            # It runs over the operand. Devices that own nothing of the slice add zeros.
            return Loop(self.operand.shape[dim], "sum", whole=dim in self.viewed)
        return Loop(self.sizes[dim], moves=dim in self.cut or dim in self.viewed)

    def rule(self) -> Rule:
        operand = [
            loop if d in self.cut else viewed_index(self.view, d, loop, self.operand.shape[d])
            for d, loop in enumerate(self.loops)
        ]
        operands = [operand, *[[]] * self.operand.rank]
        linear = () if self.view.fill else (0,)
        if self.shifts:
            return Rule(operands, [self.loops], self.emit, "shift", linear, allows=self._allows_shift)
        result = [None if d in self.cut else loop for d, loop in enumerate(self.loops)]
        return Rule(operands, [result], self.emit, linear=linear)

    def _allows_shift(self, counts: dict[Loop, int]) -> bool:
        split = [d for d in self.cut if self.loops[d] in counts]
        # How many of the result's tiles fit into the operand: there is a branch for each.
        branches = [self.view.shape[d] * counts[self.loops[d]] / self.sizes[d] for d in split]
        return bool(split) and max(branches) <= 2 * MAX_BRANCHES

    def emit(self, local: Local) -> Sequence[Value]:
        b = local.b
        tile = local.tiles[0]
        starts = {}
        split = [d for d in self.cut if local.axes(self.loops[d])]
        # Whole dimensions go first: what fills their gaps must not land in the zeros around a split one.
        for d in self.cut:
            if d not in split:
                if d in self.viewed:
                    tile = emit_unsplit_view(b, tile, d, self.view.lines[d], self.view.fill)
                # XLA would clamp it too, but forgets to where it merges this slice with the next.
                starts[d] = self._clamped_start(local, d)
        for d in split:
            axes = local.axes(self.loops[d])
            start = self._clamped_start(local, d)
            size = self.sizes[d]
            if self.shifts:
                line = self.view.lines[d]
                tile_size = local.size(self.loops[d])
                tile = _emit_shift(b, tile, d, axes, line, start, line.size - size, tile_size, self.view.fill)
            else:
                # A start outside the tile is clamped into the zeros on either side.
                starts[d] = b.add(b.subtract(start, b.offset(axes, tile.shape[d])), size)
                tile = b.pad(tile, d, size, size)
        return [b.dynamic_slice(tile, starts, local.types[0].shape)]

    def _clamped_start(self, local: Local, dim: int) -> Value:
        size = self.view.lines[dim].size
        start = signed_index(local.b, local.tiles[1 + dim], max(size, self.operand.shape[dim]))
        return local.b.clamp(start, 0, size - self.sizes[dim])


@rule("stablehlo.dynamic_update_slice", traits=[traits.COPIES_ELEMENTS, traits.FUSES_OPERANDS, traits.UPDATES_IN_PLACE])
def dynamic_update_slice(op: Op) -> list[Rule]:
    """Every dimension: owners write their part of a whole update, for nothing; or a split update is shifted to them."""
    return [_DynamicUpdate(op, shifts=False).rule(), _DynamicUpdate(op, shifts=True).rule()]


class _DynamicUpdate:
    def __init__(self, op: Op, shifts: bool) -> None:
        operand, self.update, *starts = op.operands
        self.shifts = shifts
        self.linear = op.attr(LINEAR_IN, ())
        self.shape = operand.shape
        self.view = view_of(op, 1)
        self.viewed = changed_dims(self.view, self.update.shape)
        self.sizes = self.view.shape
        self.cut = [d for d, size in enumerate(self.shape) if self.sizes[d] < size]
        self.known_starts = {
            d: min(max(int(start.known), 0), self._last_start(d))
            for d, start in enumerate(starts)
            if start.known is not None
        }
        self.loops = [
            Loop(size, moves=shifts if d in self.cut else d in self.viewed) for d, size in enumerate(self.shape)
        ]

    def _last_start(self, dim: int) -> int:
        return self.shape[dim] - self.sizes[dim]

    def rule(self) -> Rule:
        rank = len(self.shape)
        return Rule(
            [self.loops, [self._update_index(d) for d in range(rank)], *[[]] * rank],
            [self.loops],
            self.emit,
            "shift" if self.shifts else "",
            self.linear,
            # It works in place, so hardly anything but the update passes through memory.
            reads=(0, 2),
            writes=0.05,
            allows=self._allows_shift if self.shifts else None,
        )

    def _update_index(self, dim: int) -> Index:
        loop = self.loops[dim]
        if dim not in self.cut:
            return viewed_index(self.view, dim, loop, self.update.shape[dim])
        if not self.shifts:
            return None
        if dim not in self.known_starts:
            return loop
        # A shift by a known distance is a window, which the partitioner fetches.
        start = self.known_starts[dim]
        return Window(((loop, 1),), self.view.lines[dim], start, self._last_start(dim) - start, fill=self.view.fill)

    def _allows_shift(self, counts: dict[Loop, int]) -> bool:
        split = [d for d in self.cut if self.loops[d] in counts]
        for d in split:
            if self.sizes[d] <= 1 or (d not in self.known_starts and counts[self.loops[d]] > MAX_BRANCHES):
                return False
        return bool(split)

    def emit(self, local: Local) -> Sequence[Value]:
        b = local.b
        tile, update, *global_starts = local.tiles
        starts = {}  # of the block of the tile that is written
        is_updated = {}  # along each split dimension, the part of that block that the update covers
        for d in self.cut:
            axes = local.axes(self.loops[d])
            is_shifted = self.shifts and (bool(axes) or d in self.known_starts)
            if d in self.viewed and not is_shifted:  # A shift applies the view as it goes.
                update = emit_unsplit_view(b, update, d, self.view.lines[d], self.view.fill)
            start = global_starts[d]
            if not axes:
                starts[d] = start if start.dtype in ("i32", "i64") else signed_index(b, start, self.shape[d])
                continue
            start = b.clamp(signed_index(b, start, self.shape[d]), 0, self._last_start(d))
            start_in_block = b.subtract(start, b.offset(axes, tile.shape[d]))
            if not self.shifts:
                # The block is only the part of the tile that the update could touch, so that it stays in place.
                width = min(self.sizes[d], tile.shape[d])
                starts[d] = b.clamp(start_in_block, 0, tile.shape[d] - width)
                start_in_block = b.subtract(start_in_block, starts[d])
                if self.sizes[d] > 1:
                    update = _align_with_block(b, update, d, start_in_block, width)
            elif d not in self.known_starts:
                update = self._shift_to_owners(b, update, d, axes, start, tile.shape[d])
            positions = b.iota((update.shape[d],), 0, start_in_block.dtype)
            is_updated[d] = b.within(positions, start_in_block, b.add(start_in_block, self.sizes[d]))
        for d, mask in is_updated.items():
            update = b.select_along(d, mask, update, b.dynamic_slice(tile, starts, update.shape))
        return [b.dynamic_update(tile, update, starts)]

    def _shift_to_owners(self, b: DeviceBuilder, update: Value, dim: int, axes: Axes, start: Value, size: int) -> Value:
        """The update, lined up with the operand's tiles of `size`. That is a slice of it, once it is padded."""
        last_start = self._last_start(dim)
        padded = Line.padded(self.sizes[dim], last_start, last_start).after(self.view.lines[dim])
        start_in_padded = b.subtract(b.full(last_start, start.type), start)
        return _emit_shift(b, update, dim, axes, padded, start_in_padded, last_start, size, self.view.fill)


def _align_with_block(b: DeviceBuilder, update: Value, dim: int, start: Value, width: int) -> Value:
    """What a whole update lays over a block of `width`, if it starts at `start`, which may lie outside the block."""
    padded = b.pad(update, dim, width, width)
    return b.window(padded, dim, b.add(b.op("negate", (start,), start.type), width), width)


def _emit_shift(
    b: DeviceBuilder,
    x: Value,
    dim: int,
    axes: Axes,
    line: Line,
    start: Value,
    last_start: int,
    tile_size: int,
    fill: Operand | None,
) -> Value:
    """This device's tile of `line` from `start` on. All devices agree on `start`, which is at most `last_start`.

    A branch shifts by a whole number of tiles, and fetches enough to slice the rest of the distance locally.
    """

    def branch(b: DeviceBuilder, first: int) -> list[Value]:
        length = tile_size + min(tile_size - 1, last_start - first)
        rest = Line.of(range(first, line.size)).after(line)
        fetched = exchange(b, x, dim, axes, rest, Intervals(tile_size, length), fill)
        return [b.window(fetched, dim, b.subtract(start, first), tile_size)]

    whole_tiles = b.convert(b.binary("divide", start, tile_size), "i32")
    firsts = list(range(0, last_start + 1, tile_size))
    if b.is_pricing:
        firsts[_PRICED_BRANCHES:] = firsts[_PRICED_BRANCHES :: max(len(firsts) // _PRICED_BRANCHES, 1)]
    return b.case(whole_tiles, [partial(branch, first=first) for first in firsts])[0]
