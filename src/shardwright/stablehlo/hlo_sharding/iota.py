"""Find the axes behind an order of devices, and write it as XLA's *iota*: a range that is reshaped and transposed.

>>> iota = Iota.of([0, 2, 4, 1, 3, 5])
>>> print(iota, iota.devices())
[3,2]T(1,0) (0, 2, 4, 1, 3, 5)
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.sharding.mesh import MAX_DEVICES

_MAX_SIZES = 64  # as many as NumPy's arrays have dimensions at most


class Digit(NamedTuple):
    """The digit `position // stride % size` of a position."""

    size: int
    stride: int


def find_digits(numbers: np.ndarray) -> list[Digit] | None:
    """The digits of each position that, put together with the major one first, are `numbers[position]`; or None.

    >>> find_digits(np.array([0, 2, 1, 3]))
    [Digit(size=2, stride=1), Digit(size=2, stride=2)]
    """
    end = int(numbers.max()) + 1
    positions = np.arange(len(numbers))
    digits: list[Digit] = []
    rebuilt = np.zeros(len(numbers), int)
    unit = 1  # what the next digit is worth
    while unit < end:
        # The digit is 1 at the first position that has `unit`, and counts on at each multiple of that.
        stride = int(np.argmax(numbers == unit))
        if stride == 0:
            return None
        run = numbers[::stride][: end // unit]
        counts_on = run == np.arange(len(run)) * unit
        size = len(run) if counts_on.all() else int(counts_on.argmin())
        if size < 2 or len(numbers) % (stride * size):
            return None
        digits.insert(0, Digit(size, stride))
        rebuilt += positions // stride % size * unit
        unit *= size
    return digits if np.array_equal(rebuilt, numbers) else None


class Iota(NamedTuple):
    """The devices `arange(prod(sizes)).reshape(sizes).transpose(order)`, in row-major order."""

    sizes: tuple[int, ...]
    order: tuple[int, ...]

    @staticmethod
    def of(devices: Sequence[int]) -> Iota | None:
        """The shortest that gives these devices, as XLA would write it. None if none does."""
        if sorted(devices) != list(range(len(devices))):
            return None
        digits = find_digits(np.argsort(devices))
        if digits is None:
            return None
        if not digits:
            return Iota(sizes=(1,), order=(0,))
        major_first = sorted(digits, key=lambda digit: -digit.stride)
        return Iota(tuple(digit.size for digit in major_first), tuple(map(major_first.index, digits)))

    def devices(self) -> tuple[int, ...]:
        """The devices in order. Raises a `ShardingError` if the iota, which may come from outside, is not valid."""
        sizes, order = self
        if not 0 < len(sizes) <= _MAX_SIZES or min(sizes) < 1 or math.prod(sizes) > MAX_DEVICES:
            raise ShardingError(f"give positive sizes for the range of devices, with at most {MAX_DEVICES:,} in all.")
        if sorted(order) != list(range(len(sizes))):
            raise ShardingError(f"the transposition must have each of 0 to {len(sizes) - 1} once.")
        # Dimensions of size 1 are left out, since NumPy limits their number.
        kept = [dim for dim, size in enumerate(sizes) if size > 1]
        grid = np.arange(math.prod(sizes)).reshape([sizes[dim] for dim in kept])
        transposed = grid.transpose([kept.index(dim) for dim in order if dim in kept])
        return tuple(transposed.ravel().tolist())

    def __str__(self) -> str:
        shape = f"[{join_numbers(self.sizes)}]"
        return f"{shape}T({join_numbers(self.order)})" if len(self.order) > 1 else shape


def join_numbers(numbers: Iterable[int]) -> str:
    """A list of numbers as XLA writes it, without spaces."""
    return ",".join(map(str, numbers))
