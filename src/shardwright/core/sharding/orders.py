"""Tiles on devices in any order: a sharding on the mesh with as many tiles, and a permutation of the devices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardwright.core.sharding.mesh import Axes, Axis, Mesh
from shardwright.core.sharding.sharding import Constraint, Sharding


def in_any_order(mesh: Mesh, counts: Sequence[int], tiles: np.ndarray, terms: int = 1) -> Constraint:
    """`counts` has the tiles of each dimension, and `terms` those of a partial sum. `tiles` has the one that each
    position of the mesh holds, numbered row-major over all of these.

    >>> found = in_any_order(Mesh.parse("x=4"), [2], np.array([0, 1, 1, 0]))
    >>> print(found.sharding, found.order)
    x:(1)2 (0, 3, 2, 1)
    """
    *dims, partial = _axes_with(mesh, [*counts, terms])
    sharding = Sharding(mesh, tuple(dims), partial)
    return Constraint(sharding, order=order_for(sharding, tiles))


def order_for(sharding: Sharding, tiles: np.ndarray) -> tuple[int, ...]:
    """The `order` in which each position holds its entry of `tiles`. Empty if `sharding` puts them there already."""
    own = sharding.mesh.tile_numbers(sharding.axes)
    order = np.arange(sharding.mesh.size)
    moving = np.flatnonzero(own != tiles)
    order[moving[np.argsort(own[moving], kind="stable")]] = moving[np.argsort(tiles[moving], kind="stable")]
    return tuple(order.tolist()) if moving.size else ()


def _axes_with(mesh: Mesh, counts: Sequence[int]) -> list[Axes]:
    """Each count takes what it can of each axis in turn."""
    left: list[Axis] = list(mesh.axes)
    found = []
    for count in counts:
        axes = []
        for i, axis in enumerate(left):
            if (size := int(np.gcd(count, axis.size))) > 1:
                axes.append(axis.part(1, size))
                left[i] = axis.part(size, axis.size // size)
                count //= size
        found.append(tuple(axes))
    return found
