"""The rounds of an exchange, and where their pieces lie in the intervals, as the tables that a device looks up.

A *piece* is what a device gets in one round. All of this is worked out once for each kind of exchange, so that writing
one costs the same on any number of devices.

>>> halo = schedule(Line.padded(16, 1, 1), Tiles(4, held=4), Intervals(step=4, length=6))
>>> [(landing.offset, landing.span) for landing in halo.disjoint_landings]
[(0, 1), (1, 4), (5, 1)]
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Table
from shardwright.core.sharding.view import Line
from shardwright.stablehlo.reshard.rounds import Intervals, Round, Tiles, own_transfers, pack_rounds, transfers_for
from shardwright.stablehlo.tables import Entries, entries_of

# Putting an interval together from more slices than these takes too many ops, and the pieces are overlaid instead.
_MAX_SLICES = 24  # to select among
_MAX_LANDINGS = 128  # to lay side by side


class Cutting(NamedTuple):
    """Where in its tile a sender's piece starts: at `start`, which is at most `latest`.

    A piece that runs backwards is counted from element `highest` down.
    """

    highest: int
    latest: int
    start: Entries


class Placing(NamedTuple):
    """How a device shifts a piece to its place: it pads it by `low`, and reads from `shift` on.

    The positions from `start` to `stop` are then the ones that it wants. `lowest` is the least `start` of any.
    """

    low: int
    lowest: int
    shift: Entries
    start: Entries
    stop: Entries


class Piece:
    """What the devices cut out of their tiles in one round, and where they put what arrives."""

    def __init__(self, round: Round, devices: int) -> None:
        self.round = round
        self._transfers = round.transfers
        self._devices = devices

    @cached_property
    def pairs(self) -> Table:
        order = np.argsort(self._transfers.sender)
        return Table.of(np.stack([self._transfers.sender[order], self._transfers.receiver[order]], axis=1))

    @cached_property
    def cutting(self) -> Cutting:
        sources = self._transfers.source
        highest = int(sources.max())
        starts = sources if self.round.source_step > 0 else highest - sources
        return Cutting(highest, int(starts.max()), _tabulate(self._devices, self._transfers.sender, starts))

    @cached_property
    def spans(self) -> dict[int, int] | None:
        """By the offset where transfers land, how far the longest spans. None if there are too many offsets."""
        offsets, longest = np.unique(self._transfers.at, return_index=True)
        if len(offsets) > _MAX_LANDINGS:
            return None
        spans = (self._transfers.size[longest] - 1) * self.round.at_step + 1
        return dict(zip(offsets.tolist(), spans.tolist(), strict=True))

    @cached_property
    def placing(self) -> Placing:
        receivers = self._transfers.receiver
        at = self._transfers.at
        low = int(at.max())
        shift = _tabulate(self._devices, receivers, low - at)
        start = _tabulate(self._devices, receivers, at)
        stop = _tabulate(self._devices, receivers, self._transfers.at_stop, default=0)
        return Placing(low, int(at.min()), shift, start, stop)

    def leaves_gaps_filled(self, with_zeros: bool) -> bool:
        """Whether no device's piece has unwanted elements. A permute gives zeros to a device that is sent nothing."""
        sizes = self._transfers.size
        if not self.spans or len(self.spans) != 1 or sizes[-1] != sizes[0]:
            return False
        return len(sizes) == self._devices or (with_zeros and not self.round.is_local)


class Landing(NamedTuple):
    """The piece of round number `round` covers `span` positions from `offset` on."""

    offset: int
    span: int
    round: int


class PieceSlice(NamedTuple):
    round: int
    start: int  # in the piece of that round


class Segment(NamedTuple):
    """A part of the interval in which no transfer starts or ends. A device takes it from one of the `slices`."""

    size: int
    slices: list[PieceSlice]
    choice: Entries  # the number of that slice. A device that has a gap there gets any.
    choice_or_gap: Entries  # the same, but such a device gets `len(slices)`

    @property
    def has_gaps(self) -> bool:
        return self.choice != self.choice_or_gap


class Schedule:
    """The pieces of intervals of `length`. `has_gaps` says whether some device's includes a gap of the line."""

    def __init__(self, rounds: Iterable[Round], devices: int, length: int, has_gaps: bool) -> None:
        self.pieces = [Piece(round, devices) for round in rounds]
        self.length = length
        self.has_gaps = has_gaps
        self._devices = devices

    @cached_property
    def disjoint_landings(self) -> list[Landing] | None:
        """In order, if they are few and none overlap. Then all devices put each piece in one place, as with halos."""
        landings = []
        for number, piece in enumerate(self.pieces):
            if piece.spans is None:
                return None
            landings += [Landing(offset, span, number) for offset, span in piece.spans.items()]
        landings.sort()
        overlap = any(first.offset + first.span > second.offset for first, second in pairwise(landings))
        return None if overlap or len(landings) > max(_MAX_LANDINGS, len(self.pieces)) else landings

    @cached_property
    def segments(self) -> list[Segment] | None:
        """None unless they are few and cheaper than an overlay, as where only the devices at an edge differ."""
        rounds = [piece.round for piece in self.pieces]
        if len(rounds) > _MAX_SLICES or any(round.at_step > 1 for round in rounds):
            return None
        ends = [end for round in rounds for end in (round.transfers.at, round.transfers.at_stop)]
        cuts = np.unique(np.concatenate([[0, self.length], *ends])).tolist()
        if len(cuts) > _MAX_SLICES:
            return None
        segments = [self._segment(start, stop) for start, stop in pairwise(cuts)]
        slices = sum(len(segment.slices) for segment in segments)
        elements = sum(len(segment.slices) * segment.size for segment in segments)
        return segments if slices <= _MAX_SLICES and elements <= len(rounds) * self.length else None

    def _segment(self, start: int, stop: int) -> Segment:
        slices: list[PieceSlice] = []
        choice = np.full(self._devices, -1)
        for number, piece in enumerate(self.pieces):
            transfers = piece.round.transfers
            covers = (transfers.at <= start) & (start < transfers.at + transfers.size)
            starts, which = np.unique(start - transfers.at[covers], return_inverse=True)
            choice[transfers.receiver[covers]] = len(slices) + which
            slices += [PieceSlice(number, own) for own in starts.tolist()]
        choice_or_gap = np.where(choice < 0, len(slices), choice)
        return Segment(stop - start, slices, entries_of(np.maximum(choice, 0)), entries_of(choice_or_gap))


@lru_cache(maxsize=1024)
def schedule(line: Line, tiles: Tiles, need: Intervals) -> Schedule:
    """How each device gets its interval of `line`."""
    transfers = transfers_for(line, tiles, need)
    starts = need.starts(tiles.devices)
    inside_line = np.maximum(np.minimum(starts + need.length, line.size) - np.maximum(starts, 0), 0)
    return Schedule(pack_rounds(transfers), tiles.devices, need.length, bool(transfers.size.sum() < inside_line.sum()))


@lru_cache(maxsize=1024)
def own_schedule(line: Line, devices: int, held: int) -> Schedule:
    """How each device gets the part of all of `line` that it holds itself. All else counts as a gap."""
    return Schedule(pack_rounds(own_transfers(line, devices, held)), devices, line.size, has_gaps=True)


def _tabulate(devices: int, some: np.ndarray, values: np.ndarray, default: int | None = None) -> Entries:
    """The `values` of `some` devices. Without a default, the others get the least of them."""
    table = np.full(devices, values.min() if default is None else default)
    table[some] = values
    return entries_of(table)
