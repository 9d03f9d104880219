"""Give each device the interval of a dimension that it needs, from the tiles that the devices hold.

Only elements that change owner move. They go straight to their new owner, in *rounds* of one permute each. What a
device gets in a round is a *piece*, and its interval is then put together from its pieces.

>>> halo = schedule(Line.padded(16, 1, 1), tiles=4, held=4, need=Intervals(step=4, length=6))
>>> [(round.size, round.pairs) for round in halo.rounds]
[(4, []), (1, [(0, 1), (1, 2), (2, 3)]), (1, [(1, 0), (2, 1), (3, 2)])]
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache, reduce
from itertools import pairwise
from typing import NamedTuple

from shardwright.core.ir import Value
from shardwright.core.sharding import Axes, count
from shardwright.core.sharding.view import Line, Run, common_indices
from shardwright.stablehlo.builder import Operand
from shardwright.stablehlo.device import INDEX, DeviceBuilder

# Putting an interval together from more slices than this takes too many ops, and the pieces are overlaid instead.
_MAX_SLICES = 24


class Intervals(NamedTuple):
    """Tile t needs `length` positions of a line from `t * step` on, plus `shifts[t]` if there are any."""

    step: int
    length: int
    shifts: tuple[int, ...] = ()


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
    held = None if whole or not axes else x.shape[dim]
    rounds, has_gaps = schedule(line, count(axes), held, need)
    blank = 0 if fill is None else fill
    if not rounds or not x.type.size:
        return b.full(blank, x.type.with_dim(dim, need.length))
    gap_fill = fill if has_gaps else None
    pieces = _Pieces(b, x, dim, axes, rounds, need.length, blank)
    landings = _disjoint_landings(rounds)
    if landings is None:
        segments = _find_segments(rounds, need.length)
        return pieces.select_segments(segments, gap_fill) if segments else pieces.overlay()
    result = pieces.concatenate(landings)
    if gap_fill is None or all(round.leaves_gaps_filled(count(axes), gap_fill) for round in rounds):
        return result
    positions = b.positions(axes, need.length, need.step)
    if need.shifts:
        positions = b.add(positions, b.lookup(axes, dict(enumerate(need.shifts))))
    return b.select_along(dim, _is_covered(b, line, positions), result, gap_fill)


def owned_elements(b: DeviceBuilder, x: Value, dim: int, axes: Axes, line: Line) -> Value:
    """All of `line`, with zeros where this device does not hold the element: a partial sum over `axes`."""
    rounds = schedule(line, count(axes), x.shape[dim], Intervals(0, line.size), send=False).rounds
    if not rounds:
        return b.full(0, x.type.with_dim(dim, line.size))
    return _Pieces(b, x, dim, axes, rounds, line.size, blank=0).overlay()


def retile(b: DeviceBuilder, x: Value, dim: int, axes: Axes, size: int, tile: int) -> Value:
    """Lay a dimension of global `size` out in tiles of `tile` elements."""
    if x.shape[dim] == tile:
        return x
    return exchange(b, x, dim, axes, Line.of(range(size)), Intervals(tile, tile))


# Who sends what to whom, and in which round.


class Transfer(NamedTuple):
    """`run.source` counts from the start of the sender's tile, and `run.at` from that of the receiver's interval."""

    sender: int
    receiver: int
    run: Run


@dataclass
class Round:
    """Transfers with equal strides that have no sender or receiver in common."""

    is_local: bool  # Each device takes from its own tile, and nothing is sent.
    at_step: int
    source_step: int
    size: int  # the elements of the longest transfer
    by_receiver: dict[int, Transfer] = field(default_factory=dict)
    senders: set[int] = field(default_factory=set)
    spans: dict[int, int] = field(default_factory=dict)  # by the offset where transfers land, how far the longest spans

    @property
    def pairs(self) -> list[tuple[int, int]]:
        if self.is_local:
            return []
        return sorted((transfer.sender, transfer.receiver) for transfer in self.by_receiver.values())

    def accepts(self, transfer: Transfer) -> bool:
        sender, receiver, (at, source) = transfer
        if receiver in self.by_receiver or sender in self.senders or self.is_local != (sender == receiver):
            return False
        return len(at) == 1 or (at.step, source.step) == (self.at_step, self.source_step)

    def add(self, transfer: Transfer) -> None:
        """Longer transfers must be added first."""
        at = transfer.run.at
        self.by_receiver[transfer.receiver] = transfer
        self.senders.add(transfer.sender)
        self.spans.setdefault(at[0], at[-1] - at[0] + 1)

    def leaves_gaps_filled(self, tiles: int, fill: Operand) -> bool:
        """Whether no device's piece has unwanted elements. A permute gives zeros to a device that is sent nothing."""
        if len(self.spans) != 1 or any(len(transfer.run.at) != self.size for transfer in self.by_receiver.values()):
            return False
        return len(self.by_receiver) == tiles or (fill == 0 and not self.is_local)


class Schedule(NamedTuple):
    rounds: list[Round]
    has_gaps: bool  # whether some device's interval includes a gap of the line


@lru_cache(maxsize=4096)
def schedule(line: Line, tiles: int, held: int | None, need: Intervals, send: bool = True) -> Schedule:
    """`held` is the size of a source tile, or None if every device has the whole source.

    Without `send`, a device gets only the part of its interval that it holds itself.
    """
    transfers = []
    has_gaps = False
    for receiver in range(tiles):
        start = receiver * need.step + (need.shifts[receiver] if need.shifts else 0)
        wanted = range(max(start, 0), min(start + need.length, line.size))
        runs = [run.part(common_indices(run.at, wanted)) for run in line.runs]
        has_gaps |= sum(len(run.at) for run in runs) < len(wanted)
        for run in runs:
            if run.at:
                transfers += _split_by_sender(run.shifted(at=-start), receiver, held, send)
    return Schedule(_pack_into_rounds(transfers), has_gaps)


def _split_by_sender(run: Run, receiver: int, held: int | None, send: bool) -> list[Transfer]:
    if not held:
        return [Transfer(receiver, receiver, run)]
    lowest, highest = sorted((run.source[0], run.source[-1]))
    senders = range(lowest // held, highest // held + 1) if send else [receiver]
    transfers = []
    for sender in senders:
        tile = range(sender * held, (sender + 1) * held)
        part = run.part(common_indices(run.source, tile))
        if part.at:
            transfers.append(Transfer(sender, receiver, part.shifted(source=-tile.start)))
    return transfers


def _pack_into_rounds(transfers: list[Transfer]) -> list[Round]:
    """Longest first, each into the first round that accepts it, but rather into one that lands at the same offset."""
    rounds: list[Round] = []
    for transfer in sorted(transfers, key=lambda t: (-len(t.run.at), t.run.at[0], t.receiver)):
        at, source = transfer.run
        candidates = [round for round in rounds if round.accepts(transfer)]
        if candidates:
            chosen = max(candidates, key=lambda round: at[0] in round.spans)
        else:
            chosen = Round(transfer.sender == transfer.receiver, at.step, source.step, len(at))
            rounds.append(chosen)
        chosen.add(transfer)
    return rounds


# Where the pieces lie in the intervals.


class _Landing(NamedTuple):
    """The piece of round number `round` covers `span` positions from `offset` on."""

    offset: int
    span: int
    round: int


def _disjoint_landings(rounds: list[Round]) -> list[_Landing] | None:
    """The landings in order, if none overlap. Then all devices can put each piece in the same place, as with halos."""
    landings = []
    for number, round in enumerate(rounds):
        landings += [_Landing(offset, span, number) for offset, span in round.spans.items()]
    landings.sort()
    overlap = any(first.offset + first.span > second.offset for first, second in pairwise(landings))
    return None if overlap else landings


class _PieceSlice(NamedTuple):
    round: int
    start: int  # in the piece of that round


class _Segment(NamedTuple):
    """A part of the interval in which no transfer starts or ends."""

    size: int
    by_receiver: dict[int, _PieceSlice]  # A device that is left out has a gap there.


def _find_segments(rounds: list[Round], length: int) -> list[_Segment] | None:
    """None unless they are few and cheaper than an overlay, as where only the devices at an edge differ."""
    arrivals = []
    cuts = {0, length}
    for number, round in enumerate(rounds):
        for receiver, transfer in round.by_receiver.items():
            at = transfer.run.at
            if len(at) > 1 and at.step > 1:
                return None
            arrivals.append((number, receiver, at))
            cuts.update((at[0], at[-1] + 1))
    if len(cuts) > _MAX_SLICES:
        return None
    segments = []
    slice_sizes = []
    for start, stop in pairwise(sorted(cuts)):
        slices = {receiver: _PieceSlice(number, start - at[0]) for number, receiver, at in arrivals if start in at}
        segments.append(_Segment(stop - start, slices))
        slice_sizes += [stop - start for _ in set(slices.values())]
    return segments if len(slice_sizes) <= _MAX_SLICES and sum(slice_sizes) <= len(rounds) * length else None


class _Pieces:
    """Making one emits the rounds. Each public method is a way to put the pieces together into `length` positions.

    `blank` is what the positions get that no piece covers.
    """

    def __init__(
        self, b: DeviceBuilder, x: Value, dim: int, axes: Axes, rounds: list[Round], length: int, blank: Operand
    ) -> None:
        self._b = b
        self._dim = dim
        self._axes = axes
        self._rounds = rounds
        self._length = length
        self._blank = blank
        self._type = x.type
        self._pieces = [self._emit_round(x, round) for round in rounds]

    def _emit_round(self, x: Value, round: Round) -> Value:
        """This device's piece, spaced as it will lie. It may end in elements that are not wanted."""
        b = self._b
        dim = self._dim
        starts = {transfer.sender: transfer.run.source[0] for transfer in round.by_receiver.values()}
        if round.source_step < 0:
            x = b.reverse(x, dim)
            starts = {sender: x.shape[dim] - 1 - start for sender, start in starts.items()}
        stride = abs(round.source_step)
        span = (round.size - 1) * stride + 1
        x = b.resize(x, dim, max(x.shape[dim], max(starts.values()) + span))
        window = b.window(x, dim, b.lookup(self._axes, starts), span)
        piece = b.slice(window, dim, 0, span, stride)
        if not round.is_local:
            piece = b.permute(piece, self._axes, round.pairs)
        return b.pad(piece, dim, 0, 0, between=round.at_step - 1, fill=self._blank)

    def concatenate(self, landings: list[_Landing]) -> Value:
        """Side by side, each padded up to the next."""
        b = self._b
        ends = [landing.offset for landing in landings[1:]] + [self._length]
        parts: list[Value] = []
        for (offset, span, round), end in zip(landings, ends, strict=True):
            piece = b.slice(self._pieces[round], self._dim, 0, span)
            low = 0 if parts else offset
            parts.append(b.pad(piece, self._dim, low, end - offset - span, fill=self._blank))
        return b.concatenate(parts, self._dim)

    def select_segments(self, segments: list[_Segment], gap_fill: Operand | None) -> Value:
        """Segment by segment, each device selects its own among slices of the pieces."""
        return self._b.concatenate([self._select_segment(segment, gap_fill) for segment in segments], self._dim)

    def _select_segment(self, segment: _Segment, gap_fill: Operand | None) -> Value:
        b = self._b
        tiles = count(self._axes)
        distinct = list(dict.fromkeys(segment.by_receiver.values()))
        choices = [b.slice(self._pieces[round], self._dim, start, start + segment.size) for round, start in distinct]
        choice_of = {receiver: distinct.index(own) for receiver, own in segment.by_receiver.items()}
        if not choices or (gap_fill is not None and len(choice_of) < tiles):
            choice_of = dict.fromkeys(range(tiles), len(choices)) | choice_of
            type = self._type.with_dim(self._dim, segment.size)
            choices.append(b.full(0 if gap_fill is None else gap_fill, type))
        own_choice = b.lookup(self._axes, choice_of)
        result = choices[0]
        for number, choice in enumerate(choices[1:], 1):
            result = b.select(b.compare(b.full(own_choice, INDEX), "EQ", number), choice, result)
        return result

    def overlay(self) -> Value:
        """Each device shifts each piece to its place and masks it in, which takes a pass over the interval a round."""
        b = self._b
        dim = self._dim
        axes = self._axes
        length = self._length
        result = b.full(self._blank, self._type.with_dim(dim, length))
        for round, piece in zip(self._rounds, self._pieces, strict=True):
            places = {receiver: transfer.run.at for receiver, transfer in round.by_receiver.items()}
            low = max(round.spans)
            high = max(length - min(round.spans) - piece.shape[dim], 0)
            padded = b.pad(piece, dim, low, high)
            placed = b.window(padded, dim, b.lookup(axes, {tile: low - at[0] for tile, at in places.items()}), length)
            start = b.lookup(axes, {tile: at[0] for tile, at in places.items()})
            stops = dict.fromkeys(range(count(axes)), 0) | {tile: at[-1] + 1 for tile, at in places.items()}
            stop = b.lookup(axes, stops)
            mask = _is_in_range(b, b.positions((), length), start, stop, round.at_step)
            result = b.select_along(dim, mask, placed, result)
        return result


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
