"""One level of a layout: the blocks of a tile, dealt out to owners, which are subgroups, instructions or lanes.

An owner's position along a dimension is one digit of its number, as a device's is along a mesh axis. Blocks go round
the owners until the tile is used up. Where the owners outlast the tile, they share its blocks.

>>> Level.of((8,), grid=(2,), data=(2,)).table().tolist()
[[0, 1, 4, 5], [2, 3, 6, 7]]
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol, Self, TypeVar

import numpy as np

from shardwright.core.sharding import Axes, Axis, Mesh

Shape = tuple[int, ...]


class _Arithmetic(Protocol):
    def __add__(self, other: Self | int, /) -> Self: ...
    def __sub__(self, other: Self, /) -> Self: ...
    def __mul__(self, other: int, /) -> Self: ...
    def __floordiv__(self, other: int, /) -> Self: ...
    def __mod__(self, other: int, /) -> Self: ...


IndexLike = TypeVar("IndexLike", bound=_Arithmetic)  # a number or an array in the simulator, an expression in OpenCL


def positions_along(axis: Axis, owners: np.ndarray) -> np.ndarray:
    return owners // axis.stride % axis.size


def element_numbers(shape: Sequence[int]) -> np.ndarray:
    """An array in which each element is its own row-major number."""
    return np.arange(math.prod(shape)).reshape(shape)


def common_step(numbers: np.ndarray) -> int | None:
    """The difference between neighbours, if that is always the same."""
    steps = set(np.diff(numbers).tolist()) or {0}
    return steps.pop() if len(steps) == 1 else None


class Cut(NamedTuple):
    """A dimension of `size`, dealt out along `axis` in blocks of `data`. In one round, each owner gets one block."""

    size: int
    axis: Axis
    data: int

    @staticmethod
    def fitted(size: int, axis: Axis, data: int) -> Cut:
        """Blocks that do not fit give way to the whole dimension, which all owners then share."""
        full_round = axis.size * data
        fits = size % data == 0 and (size <= full_round or size % full_round == 0)
        return Cut(size, axis, data if fits else size)

    @property
    def round_size(self) -> int:
        """How many elements one round covers."""
        return min(self.size, self.axis.size * self.data)

    @property
    def rounds(self) -> int:
        return self.size // self.round_size

    @property
    def blocks_per_round(self) -> int:
        """How many owners along the axis hold different elements."""
        return self.round_size // self.data

    @property
    def is_whole(self) -> bool:
        """Whether every owner holds all of the dimension."""
        return self.round_size == self.data

    def indices(self, owners: np.ndarray) -> np.ndarray:
        """For each of the `owners`, a row with the indices that it holds."""
        first_owners = np.add.outer(np.arange(self.rounds) * self.round_size, np.arange(self.data)).ravel()
        starts = positions_along(self.axis, owners) * self.data % self.size
        return np.add.outer(starts, first_owners)

    def holds_same(self, other: Cut, owners: int) -> bool:
        """Whether both give each of so many owners the same indices, in the same order."""
        everyone = np.arange(owners)
        return np.array_equal(self.indices(everyone), other.indices(everyone))


class SharedAxis(NamedTuple):
    """Along `axis`, only the first `distinct` owners hold blocks of their own. The others repeat them."""

    axis: Axis
    distinct: int


class Level(NamedTuple):
    """How a tile is dealt out among a number of `owners`."""

    cuts: tuple[Cut, ...]  # one for each dimension
    replicated: Axes  # the axes that cut no dimension, along which owners hold the same
    owners: int

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(shape: Shape, grid: Shape, data: Shape, order: Shape = (), sliced: Shape = ()) -> Level:
        """Blocks of the shape `data` on a `grid` of owners. A 0 in `data` stands for the whole dimension.

        `grid`, `data` and `order` also have the `sliced` dimensions, which `shape` lacks. `order` starts with the
        dimension along which the owners' numbers change fastest.
        """
        slowest_first = order[::-1] or range(len(grid))
        mesh = Mesh(tuple(map(str, slowest_first)), tuple(grid[d] for d in slowest_first))
        axes = [mesh.axis(str(d)) for d in range(len(grid))]
        kept = [d for d in range(len(grid)) if d not in sliced]
        cuts = tuple(Cut.fitted(size, axes[d], data[d] or size) for size, d in zip(shape, kept, strict=True))
        return Level(cuts, tuple(axes[d] for d in sliced), mesh.size)

    @staticmethod
    def whole(shape: Shape, owners: int) -> Level:
        """Every owner has everything."""
        rank = len(shape)
        return Level.of(shape, (1,) * rank + (owners,), (*shape, 1), (), (rank,))

    @staticmethod
    def one_owner(shape: Shape, block: Shape) -> Level:
        """A single owner has all the blocks."""
        return Level.of(shape, (1,) * len(shape), block)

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
    def block_count(self) -> int:
        """How many blocks each owner has."""
        return math.prod(self.rounds)

    @property
    def local_shape(self) -> Shape:
        """The shape of an owner's blocks, side by side."""
        return tuple(cut.rounds * cut.data for cut in self.cuts)

    def block_indices(self) -> Iterator[Shape]:
        """For each of an owner's blocks, its round along each dimension. Lists of blocks have this order."""
        return np.ndindex(*self.rounds)

    def local_corners(self) -> list[Shape]:
        """Where each of an owner's blocks starts in `local_shape`."""
        return [tuple(np.multiply(index, self.block).tolist()) for index in self.block_indices()]

    def with_whole(self, dims: Sequence[int]) -> Level:
        """The same, but each of `dims` is one block."""
        cuts = (cut._replace(data=cut.size) if d in dims else cut for d, cut in enumerate(self.cuts))
        return self._replace(cuts=tuple(cuts))

    def shared_axes(self) -> list[SharedAxis]:
        """The axes along which owners repeat each other. Without any, each element has one owner."""
        candidates = [SharedAxis(cut.axis, cut.size // cut.data) for cut in self.cuts]
        candidates += [SharedAxis(axis, 1) for axis in self.replicated]
        return [shared for shared in candidates if shared.distinct < shared.axis.size]

    def holds_same(self, other: Level) -> bool:
        owners = max(self.owners, other.owners)
        return all(ours.holds_same(theirs, owners) for ours, theirs in zip(self.cuts, other.cuts, strict=True))

    def table(self) -> np.ndarray:
        """For each owner, a row with the row-major numbers of its elements, in the row-major order of `local_shape`."""
        everyone = np.arange(self.owners)
        numbers = np.zeros((self.owners, 1), int)
        for cut in self.cuts:
            numbers = numbers[:, :, None] * cut.size + cut.indices(everyone)[:, None]
            numbers = numbers.reshape(self.owners, -1)
        return numbers


def hardware_level(shape: Shape, lanes: int) -> Level | None:
    """How the hardware deals out a block that it loads, stores or multiplies, or None if it cannot.

    Each row goes across the lanes: in equal runs if it is longer than the subgroup, and several rows at once if it is
    shorter. A block of one dimension goes round the lanes element by element.
    """
    *rows, width = shape
    if width % lanes == 0:
        ones = (1,) * len(rows)
        run = width // lanes if rows else 1
        return Level.of(shape, (*ones, lanes), (*ones, run))
    if len(shape) == 2 and lanes % width == 0 and math.prod(shape) % lanes == 0:
        return Level.of(shape, (lanes // width, width), (1, 1))
    return None
