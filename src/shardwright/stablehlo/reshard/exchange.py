"""Give each device the interval of a dimension that it needs, from the tiles that the devices hold.

Only elements that change owner move. They go straight to their new owner, in rounds of one permute each.

>>> halo = schedule(Line.padded(16, 1, 1), tiles=4, held=4, need=Need(step=4, length=6))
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
from shardwright.core.sharding.view import Line, Run, shared
from shardwright.stablehlo.builder import Operand
from shardwright.stablehlo.device import INDEX, DeviceBuilder

_MAX_SLICES = 24


class Need(NamedTuple):
    """Tile t needs `length` positions of a line from `t * step` on, plus `shifts[t]` if there are any."""

    step: int
    length: int
    shifts: tuple[int, ...] = ()


class Transfer(NamedTuple):
    """A run in the coordinates of the sender's tile and of the receiver's interval."""

    sender: int
    receiver: int
    run: Run


@dataclass
class Round:
    """Transfers with equal strides that have no sender or receiver in common. A local round sends nothing."""

    local: bool
    steps: tuple[int, int]
    size: int
    by_receiver: dict[int, Transfer] = field(default_factory=dict)
    senders: set[int] = field(default_factory=set)
    places: dict[int, int] = field(default_factory=dict)  # the longest transfer that lands at each offset

    @property
    def pairs(self) -> list[tuple[int, int]]:
        return [] if self.local else sorted((t.sender, t.receiver) for t in self.by_receiver.values())


class Schedule(NamedTuple):
    rounds: list[Round]
    gaps: bool


@lru_cache(maxsize=4096)
def schedule(line: Line, tiles: int, held: int | None, need: Need, send: bool = True) -> Schedule:
    """`held` is the size of a source tile, or None if every device has the whole source."""
    transfers, gaps = [], False
    for receiver in range(tiles):
        start = receiver * need.step + (need.shifts[receiver] if need.shifts else 0)
        wanted = range(max(start, 0), min(start + need.length, line.size))
        runs = [part for run in line.runs if (part := run.part(shared(run.at, wanted))).at]
        gaps |= sum(len(run.at) for run in runs) < len(wanted)
        for run in runs:
            ends = sorted((run.source[0], run.source[-1]))
            for sender in range(ends[0] // held, ends[1] // held + 1) if held and send else [receiver]:
                base = sender * (held or 0)
                at, source = run.part(shared(run.source, range(base, base + held))) if held else run
                if at:
                    transfers.append(Transfer(sender, receiver, Run(_shifted(at, -start), _shifted(source, -base))))
    rounds: list[Round] = []
    for transfer in sorted(transfers, key=lambda t: (-len(t.run.at), t.run.at[0], t.receiver)):
        sender, receiver, (at, source) = transfer
        steps = (at.step, source.step)
        fitting = [
            r
            for r in rounds
            if r.local == (sender == receiver) and (r.steps == steps or len(at) == 1)
            if receiver not in r.by_receiver and sender not in r.senders
        ]
        if not fitting:
            rounds.append(Round(sender == receiver, steps, len(at)))
        chosen = max(fitting, key=lambda r: at[0] in r.places, default=rounds[-1])
        chosen.by_receiver[receiver] = transfer
        chosen.senders.add(sender)
        chosen.places.setdefault(at[0], at[-1] - at[0] + 1)
    return Schedule(rounds, gaps)


def _shifted(values: range, by: int) -> range:
    return range(values.start + by, values.stop + by, values.step)


def exchange(
    b: DeviceBuilder,
    x: Value,
    dim: int,
    axes: Axes,
    line: Line,
    need: Need,
    fill: Operand | None = None,
    whole: bool = False,
) -> Value:
    """Each device's interval of `line`, a view of dimension `dim`, which `axes` split unless it is `whole`.

    Gaps of the line show `fill`. Without one, and before or past the line's ends, the result holds anything.
    """
    rounds, gaps = schedule(line, count(axes), None if whole or not axes else x.shape[dim], need)
    blank = 0 if fill is None else fill
    if not rounds or not x.type.size:
        return b.full(blank, x.type.with_dim(dim, need.length))
    pieces = [_piece(b, x, dim, axes, round, blank) for round in rounds]
    places = sorted((at, size, i) for i, round in enumerate(rounds) for at, size in round.places.items())
    if any(at + size > following for (at, size, _), (following, _, _) in pairwise(places)):
        if not (stretches := _stretches(rounds, need.length)):
            return _overlay(b, dim, axes, rounds, pieces, need.length, blank)
        return b.concatenate(
            [_chosen(b, dim, axes, pieces, *stretch, fill if gaps else None) for stretch in stretches], dim
        )
    # Every device finds each piece at the same place, as with halos.
    ends = [at for at, _, _ in places[1:]] + [need.length]
    parts = [
        b.pad(b.slice(pieces[i], dim, 0, size), dim, 0 if n else at, end - at - size, fill=blank)
        for n, ((at, size, i), end) in enumerate(zip(places, ends, strict=True))
    ]
    result = b.concatenate(parts, dim)
    if fill is None or not gaps or all(_leaves_gaps_filled(round, count(axes), fill) for round in rounds):
        return result
    positions = b.positions(axes, need.length, need.step)
    if need.shifts:
        positions = b.add(positions, b.lookup(axes, dict(enumerate(need.shifts))))
    return b.select_along(dim, covers(b, line, positions), result, fill)


def owned(b: DeviceBuilder, x: Value, dim: int, axes: Axes, line: Line) -> Value:
    """All of `line`, with zeros where this device does not hold the element: a partial sum over `axes`."""
    rounds, _ = schedule(line, count(axes), x.shape[dim], Need(0, line.size), send=False)
    if not rounds:
        return b.full(0, x.type.with_dim(dim, line.size))
    return _overlay(b, dim, axes, rounds, [_piece(b, x, dim, axes, r, 0) for r in rounds], line.size, 0)


def retile(b: DeviceBuilder, x: Value, dim: int, axes: Axes, size: int, tile: int) -> Value:
    """Lay a dimension of global `size` out in tiles of `tile` elements."""
    if x.shape[dim] == tile:
        return x
    return exchange(b, x, dim, axes, Line.of(range(size)), Need(tile, tile))


def covers(b: DeviceBuilder, line: Line, positions: Value) -> Value:
    """Which of `positions` are no gap of `line`."""
    masks = [_on(b, positions, run.at[0], run.at[-1] + 1, run.at.step) for run in line.runs]
    return reduce(lambda x, y: b.binary("or", x, y), masks) if masks else b.within(positions, 0, 0)


def _on(b: DeviceBuilder, positions: Value, start: Operand, stop: Operand, step: int) -> Value:
    mask = b.within(positions, start, stop)
    if step == 1:
        return mask
    return b.binary("and", mask, b.compare(b.binary("remainder", b.subtract(positions, start), step), "EQ", 0))


def _leaves_gaps_filled(round: Round, tiles: int, fill: Operand) -> bool:
    uniform = len(round.places) == 1 and all(len(t.run.at) == round.size for t in round.by_receiver.values())
    return uniform and (len(round.by_receiver) == tiles or (fill == 0 and not round.local))


def _piece(b: DeviceBuilder, x: Value, dim: int, axes: Axes, round: Round, blank: Operand) -> Value:
    """What this device gets in a round, spaced as it will lie. It may end in elements that are not wanted."""
    at_step, source_step = round.steps
    starts = {t.sender: t.run.source[0] for t in round.by_receiver.values()}
    if source_step < 0:
        x, starts = b.reverse(x, dim), {sender: x.shape[dim] - 1 - start for sender, start in starts.items()}
    span = (round.size - 1) * abs(source_step) + 1
    x = b.resize(x, dim, max(x.shape[dim], max(starts.values()) + span))
    piece = b.slice(b.window(x, dim, b.lookup(axes, starts), span), dim, 0, span, abs(source_step))
    return b.pad(piece if round.local else b.permute(piece, axes, round.pairs), dim, 0, 0, at_step - 1, blank)


def _stretches(rounds: list[Round], length: int) -> list[tuple[int, dict[int, tuple[int, int]]]] | None:
    """The interval, cut wherever a transfer ends: each stretch's size, and for each receiver the round that brings it
    and where it starts in that round's piece. None unless they are few, as where only the devices at an edge differ.
    """
    spans = [(i, tile, t.run.at) for i, round in enumerate(rounds) for tile, t in round.by_receiver.items()]
    cuts = sorted({0, length, *(end for _, _, at in spans for end in (at[0], at[-1] + 1))})
    if len(cuts) > _MAX_SLICES or any(at[-1] - at[0] >= len(at) for _, _, at in spans):
        return None
    found = [(end - at, {t: (i, at - own[0]) for i, t, own in spans if at in own}) for at, end in pairwise(cuts)]
    sizes = [size for size, sources in found for _ in set(sources.values())]
    return found if len(sizes) <= _MAX_SLICES and sum(sizes) <= len(rounds) * length else None


def _chosen(
    b: DeviceBuilder,
    dim: int,
    axes: Axes,
    pieces: list[Value],
    size: int,
    sources: dict[int, tuple[int, int]],
    fill: Operand | None,
) -> Value:
    """One of `_stretches`."""
    distinct = list(dict.fromkeys(sources.values()))
    parts = [b.slice(pieces[i], dim, start, start + size) for i, start in distinct]
    table = {tile: distinct.index(source) for tile, source in sources.items()}
    if not parts or (fill is not None and len(sources) < count(axes)):
        table = dict.fromkeys(range(count(axes)), len(parts)) | table
        parts.append(b.full(0 if fill is None else fill, pieces[0].type.with_dim(dim, size)))
    result, which = parts[0], b.lookup(axes, table)
    for i, part in enumerate(parts[1:], 1):
        result = b.select(b.compare(b.full(which, INDEX), "EQ", i), part, result)
    return result


def _overlay(
    b: DeviceBuilder, dim: int, axes: Axes, rounds: list[Round], pieces: list[Value], length: int, blank: Operand
) -> Value:
    result = b.full(blank, pieces[0].type.with_dim(dim, length))
    for round, piece in zip(rounds, pieces, strict=True):
        spans = {receiver: transfer.run.at for receiver, transfer in round.by_receiver.items()}
        low = max(round.places)
        room = b.pad(piece, dim, low, max(length - min(round.places) - piece.shape[dim], 0))
        placed = b.window(room, dim, b.lookup(axes, {tile: low - at[0] for tile, at in spans.items()}), length)
        start = b.lookup(axes, {tile: at[0] for tile, at in spans.items()})
        stop = b.lookup(axes, {tile: spans[tile][-1] + 1 if tile in spans else 0 for tile in range(count(axes))})
        result = b.select_along(dim, _on(b, b.positions((), length), start, stop, round.steps[0]), placed, result)
    return result
