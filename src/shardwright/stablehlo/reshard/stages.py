"""Keep the rounds of an exchange few, on any number of devices.

A device sends to one other in a round, and hears from one. Where it has hundreds to hear from, neighbours first gather
their tiles. Where it has hundreds to send to, it sends to one of each group of neighbours, which passes that on.

>>> from shardwright.core.sharding import Mesh
>>> axes = Mesh.parse("x=4096").axes
>>> stages = stages_for(Line.of(range(4096)), axes, held=1024, need=Intervals(step=1, length=1))
>>> stages.gathering, str(*stages.sharing), stages.need.length
((), 'x:(128)32', 32)
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Table
from shardwright.core.sharding import Axes, count
from shardwright.core.sharding.view import Line
from shardwright.stablehlo.reshard.rounds import Intervals, Tiles, most_senders, transfers_for
from shardwright.stablehlo.tables import Entries, entries_of

# Each round is a collective and some twenty ops. An exchange in which no device has more partners than this is direct.
_MAX_PARTNERS = 64
# Otherwise groups are made so large that this many are left. A stage then moves about 2 / 32 as much as the rounds do.
_PARTNERS_IN_STAGES = 32


class Stages(NamedTuple):
    """Tiles are gathered along `gathering`, which leaves `tiles`. Rounds then give each device `need`.

    That is nothing, but for the first device along `sharing`, which needs the intervals of its whole group. Each of
    those starts at `starts` in it.
    """

    gathering: Axes
    tiles: Tiles
    need: Intervals
    sharing: Axes = ()
    starts: Entries = 0


@lru_cache(maxsize=1024)
def stages_for(line: Line, axes: Axes, held: int | None, need: Intervals) -> Stages:
    """`held` is the size of a source tile, or None if every device has the whole source."""
    devices = count(axes)
    if not held or devices <= _MAX_PARTNERS:
        return Stages((), Tiles(devices, held), need)
    senders = most_senders(line, devices, held, need)
    gathering = _neighbours(axes, senders / _PARTNERS_IN_STAGES) if senders > _MAX_PARTNERS else ()
    if gathering and senders + 2 * count(gathering) >= devices:  # It would receive as much as there is.
        return Stages(axes, Tiles(devices, None), need)
    tiles = Tiles(devices, held * count(gathering), count(gathering))
    receivers = int(np.bincount(transfers_for(line, tiles, need).sender, minlength=1).max())
    if receivers <= _MAX_PARTNERS:
        return Stages(gathering, tiles, need)

    sharing = _neighbours(axes, receivers * tiles.copies / _PARTNERS_IN_STAGES)
    starts = need.starts(devices).reshape(-1, count(sharing))
    group_starts = starts.min(axis=1)
    in_group = starts - group_starts[:, None]
    shifts = np.full_like(starts, line.size)  # Past the line's end there is nothing to fetch.
    shifts[:, 0] = group_starts
    for_groups = Intervals(0, int(in_group.max()) + need.length, Table.of(shifts.ravel()))
    return Stages(gathering, tiles, for_groups, sharing, entries_of(in_group.ravel()))


def _neighbours(axes: Axes, least: float) -> Axes:
    """The smallest minor part of `axes` that has at least so many devices, or else all."""
    minor: Axes = ()
    for axis in reversed(axes):
        wanted = math.ceil(least / count(minor))
        if wanted <= axis.size:
            size = next(size for size in range(wanted, axis.size + 1) if axis.size % size == 0)
            return (axis.part(axis.size // size, size), *minor)
        minor = (axis, *minor)
    return minor
