"""Compare and merge shardings by the tiles that devices hold.

>>> print(merge("{devices=[2,1,2]<=[4] last_tile_dim_replicate}", "{devices=[1,2,2]0,2,1,3 last_tile_dim_replicate}"))
{devices=[2,2]<=[4]}
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.stablehlo.hlo_sharding.hlo import HloSharding, from_record
from shardwright.stablehlo.hlo_sharding.normalize import from_grid, without_names
from shardwright.stablehlo.hlo_sharding.record import ShardingRecord
from shardwright.xla.arguments import ShardingLike, read_sharding


def refines(fine: ShardingLike, coarse: ShardingLike, shape: Sequence[int] | None = None) -> bool:
    """Whether each device's tile under `fine` lies inside its tile under `coarse`. Give `shape` if it is uneven."""
    return _refines(read_sharding(fine), read_sharding(coarse), shape)


def is_more_specific(first: ShardingLike, second: ShardingLike) -> bool:
    """More tiles are more specific, and a single device is more so than all. Tuples compare leaf by leaf."""
    return _is_more_specific(read_sharding(first), read_sharding(second))


def merge(first: ShardingLike, second: ShardingLike, minimum_tiles: int = 1) -> HloSharding | None:
    """The sharding that gives each device what both give it. None if there is none with that many tiles."""
    merged = _merge(read_sharding(first), read_sharding(second), minimum_tiles)
    return from_record(merged) if merged else None


def common(shardings: Iterable[ShardingLike]) -> HloSharding:
    """Merge in order, passing over those that do not fit the ones before."""
    merged = HloSharding("unknown")
    for sharding in shardings:
        merged = merge(merged, sharding) or merged
    return merged


class _Coordinates(NamedTuple):
    """Where the devices lie in a grid. Both arrays have a row for each of its dimensions, but for that of copies."""

    counts: np.ndarray  # one column, with the grid's size
    places: np.ndarray  # a column for each device, in the order of their numbers

    @staticmethod
    def of(sharding: ShardingRecord) -> _Coordinates:
        dims = sharding.rank + len(sharding.distinct_subgroups)
        places = np.unravel_index(np.argsort(sharding.devices), sharding.tiles)
        return _Coordinates(np.array(sharding.tiles[:dims])[:, None], np.array(places[:dims]))

    def spans(self, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each device's tile starts and ends, padding included. `sizes` is a column with the array's shape."""
        tile_sizes = -(-sizes // self.counts)
        return self.places * tile_sizes, (self.places + 1) * tile_sizes

    def subdivides(self, coarse: _Coordinates) -> bool:
        """Whether each tile of `coarse` is cut into a whole number of these, and each device keeps within its own."""
        if (self.counts % coarse.counts).any():
            return False
        return np.array_equal(self.places * coarse.counts // self.counts, coarse.places)


def _have_comparable_grids(first: ShardingRecord, second: ShardingRecord) -> bool:
    return (
        first.kind == second.kind == "tiled"
        and first.rank == second.rank
        and set(first.distinct_subgroups) == set(second.distinct_subgroups)
        and sorted(first.devices) == sorted(second.devices)
    )


def _agree_in_subgroups(first: _Coordinates, second: _Coordinates, rank: int) -> bool:
    """Whether each device has the same place in its subgroups, which come after the array's `rank` dimensions."""
    return np.array_equal(first.places[rank:], second.places[rank:])


def _paired_leaves(first: ShardingRecord, second: ShardingRecord) -> list[tuple[ShardingRecord, ShardingRecord]] | None:
    """The elements of two tuples of one length. None for anything else."""
    if not first.kind == second.kind == "tuple" or len(first.elements) != len(second.elements):
        return None
    return list(zip(map(without_names, first.elements), map(without_names, second.elements), strict=True))


def _refines(fine: ShardingRecord, coarse: ShardingRecord, shape: Sequence[int] | None = None) -> bool:
    if not _have_comparable_grids(fine, coarse):
        holds_parts = fine.kind in ("tiled", "maximal") and not fine.distinct_subgroups
        return fine == coarse or (holds_parts and coarse.kind == "replicated")
    inner = _Coordinates.of(fine)
    outer = _Coordinates.of(coarse)
    sizes = inner.counts * outer.counts  # a shape that both cut evenly
    if shape is not None:
        fine.check_rank(len(shape))
        sizes[: fine.rank, 0] = shape
    starts, ends = inner.spans(sizes)
    outer_starts, outer_ends = outer.spans(sizes)
    is_inside = (starts >= outer_starts) & (np.minimum(ends, sizes) <= outer_ends)
    is_only_padding = starts >= sizes
    return bool((is_inside | is_only_padding).all()) and _agree_in_subgroups(inner, outer, fine.rank)


def _is_more_specific(first: ShardingRecord, second: ShardingRecord) -> bool:
    leaves = _paired_leaves(first, second)
    if leaves is None:
        return _specificity(first) > _specificity(second)
    some_are_more = any(_is_more_specific(ours, theirs) for ours, theirs in leaves)
    some_are_less = any(_is_more_specific(theirs, ours) for ours, theirs in leaves)
    return some_are_more and not some_are_less


def _specificity(sharding: ShardingRecord) -> tuple[int, int]:
    """A key that compares by kind, and then by the number of tiles."""
    by_kind = {"unknown": 0, "replicated": 1}.get(sharding.kind, 2)
    return by_kind, sharding.tile_count


def _merge(first: ShardingRecord, second: ShardingRecord, minimum_tiles: int) -> ShardingRecord | None:
    leaves = _paired_leaves(first, second)
    if leaves is None:
        merged = _merge_leaves(first, second)
        return merged if merged and merged.tile_count >= minimum_tiles else None
    elements = []
    for ours, theirs in leaves:
        element = _merge(ours, theirs, minimum_tiles)
        if element is None:
            return None
        elements.append(element)
    return ShardingRecord("tuple", elements=tuple(elements))


def _merge_leaves(first: ShardingRecord, second: ShardingRecord) -> ShardingRecord | None:
    if second.kind == "unknown" or _refines(first, second):
        return first
    if first.kind == "unknown" or _refines(second, first):
        return second
    if _have_comparable_grids(first, second):
        return _merge_grids(first, second)
    return None


def _merge_grids(first: ShardingRecord, second: ShardingRecord) -> ShardingRecord | None:
    """Cut each dimension as the finer of the two does. None unless that suits both, and makes a grid."""
    ours = _Coordinates.of(first)
    theirs = _Coordinates.of(second)
    finer = _Coordinates(
        counts=np.maximum(ours.counts, theirs.counts),
        places=np.where(ours.counts >= theirs.counts, ours.places, theirs.places),
    )
    if not (finer.subdivides(ours) and finer.subdivides(theirs) and _agree_in_subgroups(ours, theirs, first.rank)):
        return None
    shape = finer.counts.ravel()
    tile_numbers = np.ravel_multi_index(tuple(finer.places), shape)
    copies = np.bincount(tile_numbers, minlength=shape.prod())
    if copies.min() != copies.max():
        return None
    devices = np.sort(first.devices)[np.argsort(tile_numbers, kind="stable")]
    return from_grid(devices.reshape(*shape, -1), [*first.distinct_subgroups, "replicated"])
