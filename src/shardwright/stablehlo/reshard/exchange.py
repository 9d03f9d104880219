"""Give each device the interval of a dimension that it needs, from the tiles that the devices hold.

Only elements that change owner move. They go straight to their new owner, in *rounds* of one permute each. What a
device gets in a round is a *piece*, and its interval is then put together from its pieces. `schedule` works those out,
and `stages` steps in where there would be hundreds of rounds.
"""

from __future__ import annotations

from functools import partial, reduce

from shardwright.core.ir import Value
from shardwright.core.sharding import Axes, count
from shardwright.core.sharding.view import Line
from shardwright.stablehlo.builder import Operand
from shardwright.stablehlo.device import INDEX, DeviceBuilder
from shardwright.stablehlo.reshard.rounds import Intervals, Tiles
from shardwright.stablehlo.reshard.schedule import Landing, Piece, Schedule, Segment, own_schedule, schedule
from shardwright.stablehlo.reshard.stages import stages_for


def exchange(
    b: DeviceBuilder,
    x: Value,
    dim: int,
    axes: Axes,
    line: Line,
    need: Intervals,
    fill: Operand | None = None,
    whole: bool = False,
) -> Value:
    """Each device's interval of `line`, a view of dimension `dim`, which `axes` split unless it is `whole`.

    Gaps of the line show `fill`. Without one, and before or past the line's ends, the result holds anything.
    """
    if not x.type.size:
        return b.full(0 if fill is None else fill, x.type.with_dim(dim, need.length))
    stages = stages_for(line, axes, None if whole or not axes else x.shape[dim], need)
    x = b.all_gather(x, stages.gathering, dim)
    x = _exchange_in_rounds(b, x, dim, axes, line, stages.tiles, stages.need, fill)
    x = b.broadcast_from_first(x, stages.sharing)
    return b.window(x, dim, b.lookup(axes, stages.starts), need.length)


def owned_elements(b: DeviceBuilder, x: Value, dim: int, axes: Axes, line: Line) -> Value:
    """All of `line`, with zeros where this device does not hold the element: a partial sum over `axes`."""
    return _Pieces(b, x, dim, axes, own_schedule(line, count(axes), x.shape[dim]), blank=0).overlay()


def retile(b: DeviceBuilder, x: Value, dim: int, axes: Axes, size: int, tile: int) -> Value:
    """Lay a dimension of global `size` out in tiles of `tile` elements."""
    if x.shape[dim] == tile:
        return x
    return exchange(b, x, dim, axes, Line.of(range(size)), Intervals(tile, tile))


def _exchange_in_rounds(
    b: DeviceBuilder, x: Value, dim: int, axes: Axes, line: Line, tiles: Tiles, need: Intervals, fill: Operand | None
) -> Value:
    rounds = schedule(line, tiles, need)
    blank = 0 if fill is None else fill
    if not rounds.pieces:
        return b.full(blank, x.type.with_dim(dim, need.length))
    gap_fill = fill if rounds.has_gaps else None
    pieces = _Pieces(b, x, dim, axes, rounds, blank)
    if rounds.disjoint_landings is None:
        return pieces.select_segments(rounds.segments, gap_fill) if rounds.segments else pieces.overlay()
    result = pieces.concatenate(rounds.disjoint_landings)
    if gap_fill is None or all(piece.leaves_gaps_filled(with_zeros=gap_fill == 0) for piece in rounds.pieces):
        return result
    positions = b.positions(axes, need.length, need.step)
    if need.shifts:
        positions = b.add(positions, b.lookup(axes, need.shifts))
    return b.select_along(dim, _is_covered(b, line, positions), result, gap_fill)


class _Pieces:
    """Making one emits the rounds. Each public method is a way to put the pieces together into an interval.

    `blank` is what the positions get that no piece covers.
    """

    def __init__(self, b: DeviceBuilder, x: Value, dim: int, axes: Axes, rounds: Schedule, blank: Operand) -> None:
        self._b = b
        self._dim = dim
        self._axes = axes
        self._pieces = rounds.pieces
        self._length = rounds.length
        self._blank = blank
        self._type = x.type
        self._arrived = [self._emit_round(x, piece) for piece in rounds.pieces]

    def _emit_round(self, x: Value, piece: Piece) -> Value:
        """This device's piece, spaced as it will lie. It may end in elements that are not wanted."""
        b = self._b
        dim = self._dim
        round = piece.round
        cutting = piece.cutting
        if round.source_step < 0:
            x = b.reverse(b.slice(x, dim, 0, cutting.highest + 1), dim)
        stride = abs(round.source_step)
        span = (round.size - 1) * stride + 1
        x = b.resize(x, dim, max(x.shape[dim], cutting.latest + span))
        window = b.window(x, dim, b.lookup(self._axes, cutting.start), span)
        part = b.slice(window, dim, 0, span, stride)
        if not round.is_local:
            part = b.permute(part, self._axes, piece.pairs)
        return b.pad(part, dim, 0, 0, between=round.at_step - 1, fill=self._blank)

    def concatenate(self, landings: list[Landing]) -> Value:
        """Side by side, each padded up to the next."""
        b = self._b
        ends = [landing.offset for landing in landings[1:]] + [self._length]
        parts: list[Value] = []
        for (offset, span, round), end in zip(landings, ends, strict=True):
            part = b.slice(self._arrived[round], self._dim, 0, span)
            low = 0 if parts else offset
            parts.append(b.pad(part, self._dim, low, end - offset - span, fill=self._blank))
        return b.concatenate(parts, self._dim)

    def select_segments(self, segments: list[Segment], gap_fill: Operand | None) -> Value:
        """Segment by segment, each device selects its own among slices of the pieces."""
        return self._b.concatenate([self._select_segment(segment, gap_fill) for segment in segments], self._dim)

    def _select_segment(self, segment: Segment, gap_fill: Operand | None) -> Value:
        b = self._b
        size = segment.size
        choices = [b.slice(self._arrived[round], self._dim, start, start + size) for round, start in segment.slices]
        shows_gaps = not choices or (gap_fill is not None and segment.has_gaps)
        if shows_gaps:
            choices.append(b.full(0 if gap_fill is None else gap_fill, self._type.with_dim(self._dim, size)))
        own_choice = b.lookup(self._axes, segment.choice_or_gap if shows_gaps else segment.choice)
        result = choices[0]
        for number, choice in enumerate(choices[1:], 1):
            is_chosen = b.once(("chooses", own_choice, number), partial(_equals, b, own_choice, number))
            result = b.select(is_chosen, choice, result)
        return result

    def overlay(self) -> Value:
        """Each device shifts each piece to its place and masks it in, which takes a pass over the interval a round."""
        b = self._b
        dim = self._dim
        axes = self._axes
        length = self._length
        result = b.full(self._blank, self._type.with_dim(dim, length))
        for piece, arrived in zip(self._pieces, self._arrived, strict=True):
            placing = piece.placing
            padded = b.pad(arrived, dim, placing.low, max(length - placing.lowest - arrived.shape[dim], 0))
            placed = b.window(padded, dim, b.lookup(axes, placing.shift), length)
            start = b.lookup(axes, placing.start)
            stop = b.lookup(axes, placing.stop)
            span = start, stop, piece.round.at_step
            mask = b.once(("in range", length, *span), partial(_is_in_range, b, b.positions((), length), *span))
            result = b.select_along(dim, mask, placed, result)
        return result


def _equals(b: DeviceBuilder, index: Operand, number: int) -> Value:
    return b.compare(b.full(index, INDEX), "EQ", number)


def _is_covered(b: DeviceBuilder, line: Line, positions: Value) -> Value:
    """Which of `positions` are no gap of `line`."""
    masks = [_is_in_range(b, positions, run.at[0], run.at[-1] + 1, run.at.step) for run in line.runs]
    return reduce(lambda x, y: b.binary("or", x, y), masks) if masks else b.within(positions, 0, 0)


def _is_in_range(b: DeviceBuilder, positions: Value, start: Operand, stop: Operand, step: int) -> Value:
    mask = b.within(positions, start, stop)
    if step == 1:
        return mask
    phase = b.binary("remainder", b.subtract(positions, start), step)
    return b.binary("and", mask, b.compare(phase, "EQ", 0))
