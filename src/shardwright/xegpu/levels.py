"""One level of a layout: blocks of a tile dealt out to subgroups, to instructions or to lanes.

An owner's place along a dimension is one digit of its number, as a device's is along a mesh axis. Blocks go round the
owners until the tile is used up. Where the owners outlast the tile, they share its blocks.

>>> Level.of((8,), grid=(2,), data=(2,)).cuts[0].held(np.arange(2)).tolist()
[[0, 1, 4, 5], [2, 3, 6, 7]]
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardwright.core.sharding import Axes, Axis, Mesh

Shape = tuple[int, ...]


def digit(axis: Axis, owners: Any) -> Any:
    return owners // axis.stride % axis.size


class Cut(NamedTuple):
    """A dimension of `size`, dealt out along `axis` in blocks of `data`."""

    size: int
    axis: Axis
    data: int

    @staticmethod
    def fitted(size: int, axis: Axis, data: int) -> Cut:
        """Blocks that do not fit give way to the whole dimension, which all then share."""
        fits = size % data == 0 and (size <= axis.size * data or size % (axis.size * data) == 0)
        return Cut(size, axis, data if fits else size)

    @property
    def unit(self) -> int:
        """What one round covers."""
        return min(self.size, self.axis.size * self.data)

    @property
    def rounds(self) -> int:
        return self.size // self.unit

    @property
    def is_whole(self) -> bool:
        return self.unit == self.data

    def held(self, owners: np.ndarray) -> np.ndarray:
        """A row of indices for each owner."""
        own = np.add.outer(np.arange(self.rounds) * self.unit, np.arange(self.data)).ravel()
        return np.add.outer(digit(self.axis, owners) * self.data % self.size, own)

    def holds_as(self, other: Cut, owners: int) -> bool:
        return np.array_equal(self.held(np.arange(owners)), other.held(np.arange(owners)))


class Level(NamedTuple):
    """Along the `spare` axes, owners hold the same."""

    cuts: tuple[Cut, ...]
    spare: Axes
    owners: int

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(shape: Shape, grid: Shape, data: Shape, order: Shape = (), sliced: Shape = ()) -> Level:
        """`grid`, `data` and `order` also have the `sliced` dimensions. `order` starts with the fastest."""
        slowest = order[::-1] or range(len(grid))
        mesh = Mesh(tuple(map(str, slowest)), tuple(grid[d] for d in slowest))
        axes, kept = [mesh.axis(str(d)) for d in range(len(grid))], [d for d in range(len(grid)) if d not in sliced]
        cuts = tuple(Cut.fitted(size, axes[d], data[d] or size) for size, d in zip(shape, kept, strict=True))
        return Level(cuts, tuple(axes[d] for d in sliced), mesh.size)

    @staticmethod
    def whole(shape: Shape, owners: int) -> Level:
        """Every owner has everything."""
        return Level.of(shape, (*[1] * len(shape), owners), (*shape, 1), (), (len(shape),))

    @property
    def shape(self) -> Shape:
        return tuple(cut.size for cut in self.cuts)

    @property
    def block(self) -> Shape:
        return tuple(cut.data for cut in self.cuts)

    @property
    def rounds(self) -> Shape:
        return tuple(cut.rounds for cut in self.cuts)

    @property
    def local(self) -> Shape:
        """The shape of an owner's blocks, side by side."""
        return tuple(cut.rounds * cut.data for cut in self.cuts)

    def blocks(self) -> Iterator[Shape]:
        return np.ndindex(*self.rounds)

    def keeping(self, dims: Sequence[int]) -> Level:
        """With `dims` whole."""
        return self._replace(cuts=tuple(c._replace(data=c.size) if d in dims else c for d, c in enumerate(self.cuts)))

    def sharers(self) -> list[tuple[Axis, int]]:
        """The axes along which owners repeat each other, and the place from which they do."""
        found = [(cut.axis, cut.size // cut.data) for cut in self.cuts] + [(axis, 1) for axis in self.spare]
        return [(axis, first) for axis, first in found if first < axis.size]

    def holds_as(self, other: Level) -> bool:
        owners = max(self.owners, other.owners)
        return all(a.holds_as(b, owners) for a, b in zip(self.cuts, other.cuts, strict=True))

    def table(self) -> np.ndarray:
        """For each owner, the row-major numbers of its elements, in the row-major order of `local`."""
        numbers, everyone = np.zeros((self.owners, 1), int), np.arange(self.owners)
        for cut in self.cuts:
            numbers = (numbers[:, :, None] * cut.size + cut.held(everyone)[:, None]).reshape(self.owners, -1)
        return numbers


def native(shape: Shape, lanes: int) -> Level | None:
    """How the hardware deals out a block that it loads, stores or multiplies: each row goes across the lanes."""
    *rows, width = shape
    if len(shape) == 1 or width % lanes == 0:
        data = (*[1] * len(rows), width // lanes if rows else 1)
        return Level.of(shape, (*[1] * len(rows), lanes), data) if width % lanes == 0 else None
    fits = len(shape) == 2 and lanes % width == 0 and math.prod(shape) % lanes == 0
    return Level.of(shape, (lanes // width, width), (1, 1)) if fits else None
