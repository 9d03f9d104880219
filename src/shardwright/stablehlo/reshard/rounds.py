"""Who sends what to whom in an exchange, and in which round.

There may be thousands of tiles, so what differs between them is in arrays, and Python loops only over rounds.

>>> halo = pack_rounds(transfers_for(Line.padded(16, 1, 1), Tiles(4, held=4), Intervals(step=4, length=6)))
>>> [(round.size, round.transfers.sender.tolist(), round.transfers.receiver.tolist()) for round in halo]
[(4, [0, 1, 2, 3], [0, 1, 2, 3]), (1, [0, 1, 2], [1, 2, 3]), (1, [1, 2, 3], [0, 1, 2])]
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Table
from shardwright.core.sharding.view import Line


class Intervals(NamedTuple):
    """Tile t needs `length` positions of a line from `t * step` on, plus `shifts[t]` if there are any."""

    step: int
    length: int
    shifts: Table | None = None

    def starts(self, tiles: int) -> np.ndarray:
        return np.arange(tiles) * self.step + (self.shifts.array() if self.shifts else 0)


class Tiles(NamedTuple):
    """How the source of a line lies on `devices`: each holds `held` elements of it, or all if that is None.

    Each group of `copies` neighbours holds the same tile.
    """

    devices: int
    held: int | None
    copies: int = 1


class Transfers(NamedTuple):
    """A table with a row for each transfer, which is `size` evenly spaced elements.

    `source` counts from the start of the sender's tile, and `at` from that of the receiver's interval.
    """

    sender: np.ndarray
    receiver: np.ndarray
    size: np.ndarray
    at: np.ndarray
    at_step: np.ndarray
    source: np.ndarray
    source_step: np.ndarray

    @property
    def at_stop(self) -> np.ndarray:
        """The position after the last element."""
        return self.at + (self.size - 1) * self.at_step + 1

    def rows(self, chosen: np.ndarray) -> Transfers:
        return Transfers(*[column[chosen] for column in self])

    def part(self, first: np.ndarray, stop: np.ndarray) -> Transfers:
        """Of each, those of its elements from number `first` up to `stop` that exist. Empty ones are left out."""
        first = np.maximum(first, 0)
        size = np.minimum(stop, self.size) - first
        at = self.at + first * self.at_step
        source = self.source + first * self.source_step
        return self._replace(size=size, at=at, source=source).rows(np.flatnonzero(size > 0))


def transfers_for(line: Line, tiles: Tiles, need: Intervals) -> Transfers:
    """All that the devices need, cut where the source's tiles end."""
    wanted = _wanted(line, tiles.devices, need)
    if not tiles.held:
        return wanted
    parts = _tiles_touched(wanted, tiles.held)
    repeated = wanted.rows(np.repeat(np.arange(len(parts)), parts))
    ordinal = np.arange(len(repeated.size)) - np.repeat(np.cumsum(parts) - parts, parts)
    # A step that is longer than a tile passes over some. A shorter one meets each.
    leap = np.sign(repeated.source_step) * np.maximum(np.abs(repeated.source_step), tiles.held)
    tile = (repeated.source + ordinal * leap) // tiles.held
    sender = tile * tiles.copies + repeated.receiver % tiles.copies
    return _inside_tile(repeated._replace(sender=sender), tile, tiles.held)


def own_transfers(line: Line, devices: int, held: int) -> Transfers:
    """The part of the whole line that each device holds itself."""
    wanted = _wanted(line, devices, Intervals(0, line.size))
    return _inside_tile(wanted, wanted.receiver, held)


def most_senders(line: Line, devices: int, held: int, need: Intervals) -> int:
    """How many transfers the busiest receiver gets. They are only counted, as there may be `devices` for each."""
    wanted = _wanted(line, devices, need)
    return int(np.bincount(wanted.receiver, _tiles_touched(wanted, held), minlength=1).max())


def _wanted(line: Line, devices: int, need: Intervals) -> Transfers:
    """Each device's part of each run, as if it held the whole source."""
    runs = [(len(at), at.start, at.step, source.start, source.step) for at, source in line.runs]
    size, at, at_step, source, source_step = np.repeat(np.array(runs, np.int64).reshape(-1, 5).T, devices, axis=1)
    receiver = np.arange(len(size)) % devices
    at = at - need.starts(devices)[receiver]
    whole = Transfers(receiver, receiver, size, at, at_step, source, source_step)
    return whole.part(_divide_up(-at, at_step), _divide_up(need.length - at, at_step))


def _tiles_touched(wanted: Transfers, held: int) -> np.ndarray:
    last = wanted.source + (wanted.size - 1) * wanted.source_step
    return np.minimum(np.abs(last // held - wanted.source // held) + 1, wanted.size)


def _inside_tile(wanted: Transfers, tile: np.ndarray, held: int) -> Transfers:
    """Of each, the elements that lie in that tile of the source."""
    source = wanted.source - tile * held
    stride = np.abs(wanted.source_step)
    depth = np.where(wanted.source_step > 0, source, held - 1 - source)  # from the end at which the run enters the tile
    return wanted._replace(source=source).part(_divide_up(-depth, stride), _divide_up(held - depth, stride))


def _divide_up(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return -(-x // y)


class Round(NamedTuple):
    """Transfers with equal strides that have no sender or receiver in common. The longest come first."""

    is_local: bool  # Each device takes from its own tile, and nothing is sent.
    at_step: int
    source_step: int
    size: int  # the elements of the longest transfer
    transfers: Transfers


def pack_rounds(transfers: Transfers) -> Iterator[Round]:
    """Each round starts with the longest transfer that is left, and takes, longest first, all others that it can."""
    transfers = transfers.rows(np.lexsort((transfers.receiver, transfers.at, -transfers.size)))
    is_local = transfers.sender == transfers.receiver
    is_single = transfers.size == 1
    is_left = np.ones(len(is_local), bool)
    while is_left.any():
        first = is_left.argmax()
        at_step = 1 if is_single[first] else int(transfers.at_step[first])
        source_step = 1 if is_single[first] else int(transfers.source_step[first])
        has_the_strides = is_single | (transfers.at_step == at_step) & (transfers.source_step == source_step)
        chosen = _matching(transfers, np.flatnonzero(is_left & has_the_strides & (is_local == is_local[first])))
        is_left[chosen] = False
        yield Round(bool(is_local[first]), at_step, source_step, int(transfers.size[first]), transfers.rows(chosen))


def _matching(transfers: Transfers, rows: np.ndarray) -> np.ndarray:
    """Those of `rows` that one would take, going through them in order, so as to meet no sender or receiver twice."""
    senders = transfers.sender[rows]
    receivers = transfers.receiver[rows]
    devices = 1 + int(max(senders.max(), receivers.max()))
    taken = []
    while len(rows):
        # A row that is the first for both its ends is taken whatever the others do. No more than `devices` can be.
        is_taken = _is_first(senders[:devices], devices) & _is_first(receivers[:devices], devices)
        new = np.flatnonzero(is_taken)
        taken.append(rows[new])
        is_free = ~(_is_among(senders, senders[new], devices) | _is_among(receivers, receivers[new], devices))
        rows = rows[is_free]
        senders = senders[is_free]
        receivers = receivers[is_free]
    return np.sort(np.concatenate(taken))


def _is_first(numbers: np.ndarray, bound: int) -> np.ndarray:
    """Where a number occurs for the first time. All are below `bound`."""
    positions = np.arange(len(numbers))
    first = np.full(bound, len(numbers))
    np.minimum.at(first, numbers, positions)
    return first[numbers] == positions


def _is_among(numbers: np.ndarray, some: np.ndarray, bound: int) -> np.ndarray:
    is_member = np.zeros(bound, bool)
    is_member[some] = True
    return is_member[numbers]
