"""Take dimensions out of a sharding's grid of devices: to make copies along them, or a group for each of their tiles.

>>> grouped = group("{devices=[2,2]<=[4]}", [1])
>>> print(grouped.groups, grouped.sharding, ungroup(grouped))
((0, 2), (1, 3)) {devices=[2,1]<=[2]} {devices=[2,2]<=[4]}
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.stablehlo.hlo_sharding.hlo import HloSharding, from_record
from shardwright.stablehlo.hlo_sharding.normalize import SUBGROUPS, from_grid
from shardwright.stablehlo.hlo_sharding.record import ShardingRecord
from shardwright.xla.arguments import ShardingLike, read_sharding


class Grouped(NamedTuple):
    """A sharding, as groups of devices and the sharding inside each.

    Attributes:
        sharding: numbers the devices by their place in a group.
        groups: the devices of each. There is one for each tile along `dims`, in row-major order.
        sizes: how many tiles each of `dims` has.
        rank, subgroups: those of the sharding that was grouped.
    """

    sharding: HloSharding
    groups: tuple[tuple[int, ...], ...]
    dims: tuple[int, ...]
    sizes: tuple[int, ...]
    rank: int
    subgroups: tuple[str, ...]


def replicate(sharding: ShardingLike, dims: Iterable[int]) -> HloSharding:
    """Leave `dims` whole: the devices that split them hold copies."""
    record = read_sharding(sharding)
    if record.kind != "tiled":
        return from_record(record)
    grid = _collapse_to_last(record.grid, _check_dims(record, dims, record.rank))
    return from_record(from_grid(grid, [*record.subgroups, "replicated"]))


def group(sharding: ShardingLike, dims: Iterable[int]) -> Grouped:
    """A group for each tile along `dims`. They may also count on into the subgroups, so as to group by a manual one."""
    record = read_sharding(sharding)
    grid = _tiled_grid(record, "Grouping")
    chosen = _check_dims(record, dims, grid.ndim)
    collapsed = _collapse_to_last(grid, chosen)
    *inner_shape, group_count = collapsed.shape
    groups = collapsed.reshape(-1, group_count).T
    places = np.arange(math.prod(inner_shape)).reshape(inner_shape)
    return Grouped(
        sharding=from_record(from_grid(places, record.subgroups)),
        groups=tuple(map(tuple, groups.tolist())),
        dims=tuple(chosen),
        sizes=tuple(grid.shape[dim] for dim in chosen),
        rank=record.rank,
        subgroups=record.subgroups,
    )


def ungroup(grouped: Grouped) -> HloSharding:
    """The inverse of `group`. The inner sharding may have been replaced, as in `grouped._replace(sharding=...)`."""
    groups = np.array(grouped.groups)
    inner = _inner_sharding(grouped, group_size=groups.shape[1])
    # This has first the dimensions that number the groups, and then those of the inner grid.
    devices = groups[:, _tiled_grid(inner, "This")].reshape(*grouped.sizes, *inner.tiles)
    inner_start = len(grouped.dims)

    # Each of the array's dimensions is cut by group first, if it was grouped, and then inside the group.
    order = []
    shape = []
    for dim in range(grouped.rank):
        parts = [i for i, grouped_dim in enumerate(grouped.dims) if grouped_dim == dim] + [inner_start + dim]
        order += parts
        shape.append(math.prod(devices.shape[part] for part in parts))

    # Then come the subgroups that were grouped, and the inner ones.
    subgroups = {i: grouped.subgroups[dim - grouped.rank] for i, dim in enumerate(grouped.dims) if dim >= grouped.rank}
    subgroups.update(enumerate(inner.subgroups, inner_start + grouped.rank))
    order += subgroups.keys()
    shape += [devices.shape[part] for part in subgroups]
    return from_record(from_grid(devices.transpose(order).reshape(shape), list(subgroups.values())))


def _inner_sharding(grouped: Grouped, group_size: int) -> ShardingRecord:
    """Checked, and with a grid even where it is only one subgroup."""
    inner = read_sharding(grouped.sharding)
    inner.check_rank(grouped.rank)
    places = tuple(range(group_size))
    if inner.kind in SUBGROUPS:
        inner = ShardingRecord("tiled", (1,) * grouped.rank + (group_size,), places, subgroups=(inner.kind,))
    if tuple(sorted(inner.devices)) != places:
        raise ShardingError(f"{inner} is not for the {group_size} devices of a group. Number them from 0.")
    return inner


def _tiled_grid(sharding: ShardingRecord, who_asks: str) -> np.ndarray:
    if sharding.kind != "tiled":
        raise ShardingError(f"{who_asks} needs a tiled sharding, not {sharding}.")
    return sharding.grid


def _check_dims(sharding: ShardingRecord, dims: Iterable[int], end: int) -> list[int]:
    """`dims` as a list, if they are distinct and below `end`."""
    chosen = list(dims)
    if len(set(chosen)) < len(chosen) or not all(0 <= dim < end for dim in chosen):
        raise ShardingError(
            f"The dimensions {chosen} do not suit {sharding}. Give each at most once, from 0 to {end - 1}."
        )
    return chosen


def _collapse_to_last(grid: np.ndarray, dims: Sequence[int]) -> np.ndarray:
    """The grid with one more dimension at the end that stands for `dims`, which are left with size 1."""
    shape = [1 if dim in dims else size for dim, size in enumerate(grid.shape)]
    return np.moveaxis(grid, dims, range(-len(dims), 0)).reshape(*shape, -1)
