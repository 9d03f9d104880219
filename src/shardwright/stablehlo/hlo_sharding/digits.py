"""Find the axes behind a numbering of devices.

>>> digits(np.array([0, 2, 1, 3]))
[(2, 1), (2, 2)]
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.sharding.mesh import MAX_DEVICES

Iota = tuple[tuple[int, ...], tuple[int, ...]]  # arange(n).reshape(first).transpose(second)


def digits(numbers: np.ndarray) -> list[tuple[int, int]] | None:
    """The sizes and strides, major first, of the digits of a position that spell `numbers[position]`, if any do."""
    found, unit, total = list[tuple[int, int]](), 1, int(numbers.max()) + 1
    positions, spelled = np.arange(len(numbers)), np.zeros(len(numbers), int)
    while unit < total:
        if not (stride := int(np.argmax(numbers == unit))):
            return None
        run = numbers[::stride][: total // unit]
        size = int(np.argmin(np.append(run == np.arange(len(run)) * unit, False)))
        if size < 2 or len(numbers) % (stride * size):
            return None
        found.insert(0, (size, stride))
        spelled, unit = spelled + positions // stride % size * unit, unit * size
    return found if np.array_equal(spelled, numbers) else None


def iota_of(devices: Sequence[int]) -> Iota | None:
    """XLA's shortest spelling of a list of devices as a transposed range."""
    if sorted(devices) != list(range(len(devices))) or (found := digits(np.argsort(devices))) is None:
        return None
    order = sorted(found, key=lambda digit: -digit[1])
    return (tuple(size for size, _ in order), tuple(map(order.index, found))) if found else ((1,), (0,))


def _listed(iota: Iota) -> tuple[int, ...]:
    """Dimensions of size 1 are left out, since NumPy limits their number."""
    sizes, order = iota
    kept = [d for d, size in enumerate(sizes) if size > 1]
    grid = np.arange(np.prod(sizes)).reshape([sizes[d] for d in kept])
    return tuple(grid.transpose([kept.index(d) for d in order if d in kept]).ravel().tolist())


def devices_of(sizes: list[int], order: list[int]) -> tuple[int, ...]:
    if not sizes or min(sizes) < 1 or len(sizes) > 64 or math.prod(sizes) > MAX_DEVICES:
        raise ShardingError(f"give positive sizes for the range of devices, with at most {MAX_DEVICES:,} in all.")
    if sorted(order) != list(range(len(sizes))):
        raise ShardingError(f"the transposition must have each of 0 to {len(sizes) - 1} once.")
    return _listed((tuple(sizes), tuple(order)))
