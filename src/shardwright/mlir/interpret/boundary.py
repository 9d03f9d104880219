"""Cut a function's arguments into the devices' tiles, and join its results, as its `shardwright.*` attributes say.

A tile's *core* is the tile without its halos. An array with partial axes is the reduction of several *terms*, one for
each place in a group over those axes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Attrs, Type
from shardwright.core.ir.types import DYNAMIC
from shardwright.mlir.asm.places import Invalid, require
from shardwright.mlir.dialects.tensor import view_at
from shardwright.mlir.interpret.collectives import reduce_arrays
from shardwright.mlir.interpret.device import Device, fits
from shardwright.mlir.interpret.grid import GridPosition
from shardwright.mlir.shard.grid_sharding import GridSharding, mesh_of, read_boundary_attrs

# What all terms but the first are filled with. Under any other reduction, each term can be the whole array.
_NEUTRAL_TERMS = {"sum": 0, "product": 1, "bitwise_xor": 0}


class Port(NamedTuple):
    """An argument or a result of a function."""

    sharding: GridSharding | None  # without one, every device has all of it
    type: Type  # of the whole array


class _Span(NamedTuple):
    """Where a core lies in one dimension of the whole array."""

    dim: int
    start: int
    end: int


def read_ports(types: Sequence[Type], attrs: Sequence[Attrs] | None) -> list[Port]:
    """Return a function's arguments or its results, from their types and attributes in its signature."""
    ports = []
    for type, own in zip(types, attrs or [()] * len(types), strict=True):
        partitioned = read_boundary_attrs(own)
        ports.append(Port(*partitioned) if partitioned else Port(None, type))
    return ports


def cut_tile(whole: np.ndarray, sharding: GridSharding | None, device: Device) -> np.ndarray:
    """Return a device's tile. Its halos hold the neighbours' elements, and zeros past the ends."""
    if not sharding:
        return whole
    position = device.position(sharding.grid)
    tile = whole
    for dim, start, end in _core_spans(sharding, whole.shape, position):
        low, high = sharding.halos.get(dim, (0, 0))
        index = [slice(None)] * whole.ndim
        index[dim] = slice(max(start - low, 0), end + high)
        padding = [(0, 0)] * whole.ndim
        padding[dim] = (max(low - start, 0), max(end + high - whole.shape[dim], 0))
        tile = np.pad(tile[tuple(index)], padding)
    if position.index_in_group(sharding.partial_axes) > 0 and sharding.partial_type in _NEUTRAL_TERMS:
        return np.full_like(tile, _NEUTRAL_TERMS[sharding.partial_type])
    return tile


def join_tiles(tiles: Sequence[np.ndarray], port: Port, devices: Sequence[Device]) -> np.ndarray:
    """Return the whole array from each device's tile. Devices that hold the same part must agree on it."""
    sharding = port.sharding
    if not sharding:
        return tiles[0]
    positions = [device.position(sharding.grid) for device in devices]
    cores = [_strip_halos(tile, sharding) for tile in tiles]
    shape = list(tiles[0].shape if DYNAMIC in port.type.shape else port.type.shape)
    for dim in sharding.split_dims:
        shape[dim] = _joined_extent(cores, positions, dim, sharding.split_axes[dim])

    terms: dict[int, np.ndarray] = {}
    replicas: dict[tuple[int, tuple[_Span, ...]], np.ndarray] = {}  # the first core of each term and place
    for device, position, core in zip(devices, positions, cores, strict=True):
        spans = _core_spans(sharding, shape, position)
        term = position.index_in_group(sharding.partial_axes)
        if term not in terms:
            terms[term] = np.zeros(shape, core.dtype)
        part = _view_of_spans(terms[term], spans, core.ndim)
        if part.shape != core.shape or not fits(shape, port.type):
            raise Invalid(f"device {device.number} returns a tile of the wrong shape.")
        first = replicas.setdefault((term, spans), core)
        if first is not core and not np.array_equal(first, core, equal_nan=True):
            raise Invalid(f"device {device.number} and another hold the same part of a result, with different values.")
        part[...] = core
    if len(terms) == 1:
        return terms[0]
    return np.asarray(reduce_arrays(list(terms.values()), sharding.partial_type))


def _core_spans(sharding: GridSharding, shape: Sequence[int], position: GridPosition) -> tuple[_Span, ...]:
    """Return where a device's core lies in each split dimension."""
    require(all(dim < len(shape) for dim in sharding.split_dims), "its boundary splits a dimension that is not there.")
    spans = []
    for dim, cuts in sharding.cuts(mesh_of({sharding.grid: position.shape}), shape).items():
        tile = position.index_in_group(sharding.split_axes[dim])
        spans.append(_Span(dim, cuts[tile], cuts[tile + 1]))
    return tuple(spans)


def _strip_halos(tile: np.ndarray, sharding: GridSharding) -> np.ndarray:
    for dim, (low, high) in sharding.halos.items():
        tile = np.take(tile, range(low, tile.shape[dim] - high), dim)
    return tile


def _joined_extent(
    cores: Sequence[np.ndarray], positions: Sequence[GridPosition], dim: int, axes: Sequence[int]
) -> int:
    """Return the sum of the cores' extents along `dim`, which is split over `axes`. Replicas count once."""
    extents = {position.index_in_group(axes): core.shape[dim] for position, core in zip(positions, cores, strict=True)}
    return sum(extents.values())


def _view_of_spans(whole: np.ndarray, spans: Sequence[_Span], rank: int) -> np.ndarray:
    slices = {span.dim: slice(span.start, span.end) for span in spans}
    return view_at(whole, [slices.get(dim, slice(None)) for dim in range(rank)])
