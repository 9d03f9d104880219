"""Devices on a grid. They are numbered row-major. A *group* is those that differ only along some axes.

>>> position = GridPosition(shape=(2, 3), coordinates=(1, 0))
>>> position.number, position.group([1]), position.index_in_group([1, 0])
(3, [3, 4, 5], 1)
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class GridPosition(NamedTuple):
    """Where one device is on a grid."""

    shape: Sequence[int]  # of the grid
    coordinates: Sequence[int]

    @staticmethod
    def of(shape: Sequence[int], number: int) -> GridPosition:
        """Return the position of a device. Numbers past the grid's size start on it again."""
        coordinates = np.unravel_index(number % math.prod(shape), shape)
        return GridPosition(shape, [int(coordinate) for coordinate in coordinates])

    @property
    def number(self) -> int:
        return self.index_in_group(range(len(self.shape)))

    def index_in_group(self, axes: Sequence[int]) -> int:
        """Return the device's place in its group over `axes`, of which the first is the most major."""
        if not axes:
            return 0
        coordinates = [self.coordinates[axis] for axis in axes]
        return int(np.ravel_multi_index(coordinates, [self.shape[axis] for axis in axes]))

    def group(self, axes: Sequence[int]) -> list[int]:
        """Return the numbers of the devices in that group, in order."""
        numbers = np.arange(math.prod(self.shape)).reshape(self.shape)
        index = tuple(slice(None) if axis in axes else own for axis, own in enumerate(self.coordinates))
        order = [sorted(axes).index(axis) for axis in axes]
        return np.transpose(numbers[index], order).ravel().tolist()
