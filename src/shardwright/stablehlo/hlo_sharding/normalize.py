"""Make the record of a tiled sharding, normalised as XLA's parser does, so that equal shardings have equal records.

Subgroups of one kind are merged and put in a fixed order, those of size 1 are dropped, and copies are sorted by device.
A grid that is only one subgroup becomes that kind of sharding.

>>> print(from_grid(np.array([[1, 0], [3, 2]]), ["replicated"]), from_grid(np.array([[1, 0]]), ["manual"]))
{devices=[2,2]<=[4] last_tile_dim_replicate} {manual}
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Axes, Mesh, count
from shardwright.stablehlo.hlo_sharding.record import ShardingRecord

SUBGROUPS = ("manual", "unreduced", "replicated")  # in the order in which XLA keeps them
MAX_RANK = 60  # NumPy's arrays have at most 64 dimensions, and a grid may gain a few on the way.


def from_grid(grid: np.ndarray, subgroups: Sequence[str] = ()) -> ShardingRecord:
    """From an array of devices, whose last dimensions are the `subgroups`. They may repeat and come in any order."""
    rank = grid.ndim - len(subgroups)
    tiles = grid.shape[:rank]
    order = list(range(rank))
    sizes = {}
    for kind in SUBGROUPS:
        dims = [dim for dim, own_kind in enumerate(subgroups, rank) if own_kind == kind]
        order += dims
        size = math.prod(grid.shape[dim] for dim in dims)
        if size > 1:
            sizes[kind] = size
    if math.prod(tiles) == 1 and len(sizes) < 2:
        return ShardingRecord(kind=next(iter(sizes), "replicated"))
    grid = grid.transpose(order).reshape(*tiles, *sizes.values())
    if "replicated" in sizes:
        grid = np.sort(grid, axis=-1)
    return ShardingRecord("tiled", grid.shape, tuple(grid.ravel().tolist()), subgroups=tuple(sizes))


def from_tiles(tiles: Sequence[int], devices: Sequence[int], subgroups: Sequence[str], as_iota: bool) -> ShardingRecord:
    """From the shape of a grid and its devices in row-major order. They come from outside, and so are checked."""
    if not 0 < len(tiles) <= MAX_RANK or min(tiles) < 1 or len(subgroups) > len(tiles):
        raise ShardingError(f"give 1 to {MAX_RANK} positive tile counts, with one for each of last_tile_dims.")
    if math.prod(tiles) != len(devices):
        raise ShardingError(f"{math.prod(tiles)} tiles need as many devices, but {len(devices)} are listed.")
    if len(set(devices)) < len(devices) or min(devices) < 0:
        raise ShardingError("a device is negative or is listed twice. List each once.")
    for kind in subgroups:
        if kind not in SUBGROUPS:
            raise ShardingError(f"{kind} is no kind of subgroup. Use {', '.join(SUBGROUPS)}.")
    if not subgroups:  # XLA leaves this as it is, even with only one tile.
        return ShardingRecord("tiled", tuple(tiles), tuple(devices), as_iota=as_iota)
    return replace(from_grid(np.reshape(devices, tiles), subgroups), as_iota=as_iota)


def from_axes(mesh: Mesh, dims: Sequence[Axes], subgroups: Mapping[str, Axes]) -> ShardingRecord:
    """From the axes of each dimension, and of each kind of subgroup. The mesh's other axes replicate."""
    grid_axes = [*dims, *subgroups.values()]
    # Sort the mesh's positions by their place along each dimension of the grid. To lexsort, the last key is major.
    places = [mesh.tile_numbers(axes) for axes in reversed(grid_axes)]
    positions = np.lexsort([np.arange(mesh.size), *places])
    devices = np.take(mesh.device_ids, positions) if mesh.device_ids else positions
    return from_grid(devices.reshape(*map(count, grid_axes), -1), [*subgroups, "replicated"])


def without_names(sharding: ShardingRecord) -> ShardingRecord:
    """The named form as one of the others. Those stay as they are."""
    named = sharding.named
    if named is None:
        return sharding
    if named.device is not None:
        return ShardingRecord("maximal", devices=(named.device,))
    return from_axes(named.mesh, named.dims, {"unreduced": named.unreduced, "manual": named.manual})
