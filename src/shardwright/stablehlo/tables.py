"""What differs from tile to tile, in a form whose use costs the same on any number of devices.

>>> kinds = TileKinds.in_runs((), [("full", 3), ("short", 1), ("empty", 0)])
>>> kinds.kinds, kinds.numbers.array().tolist()
(('full', 'short'), [0, 0, 0, 1])
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from shardwright.core.ir import Table
from shardwright.core.sharding import Axes

Kind = TypeVar("Kind", bound=Hashable)

# A number for each tile, or the one that all of them have.
Entries = Table | int


def entries_of(array: np.ndarray) -> Entries:
    return int(array[0]) if array.min() == array.max() else Table.of(array)


class TileKinds(NamedTuple, Generic[Kind]):
    """The tiles that `axes` number are of a few different `kinds`. `numbers` has the position of each tile's."""

    axes: Axes
    kinds: Sequence[Kind]
    numbers: Entries

    @staticmethod
    def in_runs(axes: Axes, runs: Iterable[tuple[Kind, int]]) -> TileKinds[Kind]:
        """From different kinds, each with how many tiles in a row have it."""
        kinds, lengths = zip(*[run for run in runs if run[1]], strict=True)
        return TileKinds(axes, kinds, Table(_number_runs, lengths) if len(kinds) > 1 else 0)


def _number_runs(*lengths: int) -> np.ndarray:
    return np.repeat(np.arange(len(lengths)), lengths)
