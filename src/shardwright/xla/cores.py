"""Between whole arrays and what each core holds. Uneven tiles are padded with zeros at the end, as in XLA.

>>> [x.tolist() for (x,) in split_inputs([np.arange(1, 4)], ["{devices=[2]1,0}"], cores=2)]
[[3, 0], [1, 2]]
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from shardwright.core.errors import ShardingError
from shardwright.stablehlo.hlo_sharding.hlo import HloSharding, from_record
from shardwright.stablehlo.hlo_sharding.record import ShardingRecord
from shardwright.xla.arguments import ShardingLike, read_sharding

Shardings = Sequence[ShardingLike | None] | ShardingLike
_Index = tuple[slice | EllipsisType, ...]  # It ends in an ellipsis, so that it gives an array even of a scalar.


class Shaped(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...


class ShapedAndTyped(Shaped, Protocol):
    @property
    def dtype(self) -> np.dtype: ...


class CoreTile(NamedTuple):
    """A core's tile of the array at `position`."""

    position: int
    shape: tuple[int, ...]
    dtype: np.dtype


class _Share(NamedTuple):
    """What one core holds of an array."""

    core: int
    window: _Index  # its part of the array
    term: int  # which term of a sum it is, if the array is unreduced; otherwise 0
    copy: int  # which of the cores that hold the same it is


def validate(shardings: Shardings, arrays: Sequence[Shaped], cores: int) -> list[HloSharding]:
    """One sharding for each of `arrays`, or a `ShardingError` unless each suits its array and the number of `cores`.

    A tuple sharding may stand for the list, and None for core 0.
    """
    return [from_record(record) for record in _read_shardings(shardings, arrays, cores)]


def core_types(arrays: Sequence[ShapedAndTyped], shardings: Shardings, cores: int) -> list[list[CoreTile]]:
    """What each core takes or gives, in order."""
    records = _read_shardings(shardings, arrays, cores)
    types: list[list[CoreTile]] = [[] for _ in range(cores)]
    for position, (array, sharding) in enumerate(zip(arrays, records, strict=True)):
        held = CoreTile(position, _tile_shape(sharding, array.shape), np.dtype(array.dtype))
        for core in sharding.devices or range(cores):
            types[core].append(held)
    return types


def split_inputs(arrays: Sequence[ArrayLike], shardings: Shardings, cores: int) -> list[list[np.ndarray]]:
    """Each core's arrays. Of an unreduced one, the first term gets the values and the others zeros."""
    wholes = [np.asarray(array) for array in arrays]
    records = _read_shardings(shardings, wholes, cores)
    tiles: list[list[np.ndarray]] = [[] for _ in range(cores)]
    for whole, sharding in zip(wholes, records, strict=True):
        tile_shape = _tile_shape(sharding, whole.shape)
        for share in _shares(sharding, whole.shape, cores):
            tile = np.zeros(tile_shape, whole.dtype)
            if share.term == 0:
                part = whole[share.window]
                tile[_without_padding(part.shape)] = part
            tiles[share.core].append(tile)
    return tiles


def join_outputs(
    tiles: Sequence[Sequence[ArrayLike]], shardings: Shardings, arrays: Sequence[ShapedAndTyped]
) -> list[np.ndarray]:
    """The inverse of `split_inputs`. `arrays` give each whole shape and type."""
    cores = len(tiles)
    tiles_by_position = _sort_tiles(tiles, core_types(arrays, shardings, cores), len(arrays))
    records = _read_shardings(shardings, arrays, cores)
    wholes = []
    for array, sharding, core_tiles in zip(arrays, records, tiles_by_position, strict=True):
        whole = np.zeros(array.shape, array.dtype)
        for share in _shares(sharding, whole.shape, cores):
            if share.copy == 0:
                part = whole[share.window]
                values = core_tiles[share.core][_without_padding(part.shape)]
                # The first term is not added to the zeros, which would lose the sign of -0.0.
                part[...] = values if share.term == 0 else part + values
        wholes.append(whole)
    return wholes


def _read_shardings(shardings: Shardings, arrays: Sequence[Shaped], cores: int) -> list[ShardingRecord]:
    if isinstance(shardings, str | HloSharding):
        shardings = [from_record(leaf) for leaf in read_sharding(shardings).leaves]
    if len(shardings) != len(arrays) or cores < 1:
        raise ShardingError(
            f"There are {len(shardings)} shardings for {len(arrays)} arrays on {cores} cores. Give one each."
        )
    records = []
    for position, (sharding, array) in enumerate(zip(shardings, arrays, strict=True)):
        try:
            record = ShardingRecord("maximal", devices=(0,)) if sharding is None else read_sharding(sharding)
            record.check_rank(len(array.shape))
            _check_cores(record, cores)
        except ShardingError as error:
            raise ShardingError(f"Sharding {position}: {error}") from None
        records.append(record)
    return records


def _check_cores(sharding: ShardingRecord, cores: int) -> None:
    if sharding.kind in ("tuple", "unknown", "manual") or "manual" in sharding.subgroups:
        raise ShardingError(f"{sharding} does not say what each core holds. Give a tiled, replicated or maximal one.")
    leaves_some_out = sharding.kind == "tiled" and len(sharding.devices) != cores
    if max(sharding.devices, default=0) >= cores or leaves_some_out:
        raise ShardingError(
            f"{sharding} does not suit {cores} cores. Use devices from 0 to {cores - 1}; if tiled, all."
        )


def _sort_tiles(
    tiles: Sequence[Sequence[ArrayLike]], types: Sequence[Sequence[CoreTile]], array_count: int
) -> list[dict[int, np.ndarray]]:
    """For each whole array its tiles, by core. `tiles` and `types` have a list for each core, and must agree."""
    by_position: list[dict[int, np.ndarray]] = [{} for _ in range(array_count)]
    for core, (own_tiles, own_types) in enumerate(zip(tiles, types, strict=True)):
        shapes = [np.shape(tile) for tile in own_tiles]
        expected = [held.shape for held in own_types]
        if shapes != expected:
            raise ShardingError(f"Core {core} has arrays of the shapes {shapes}, and should have {expected}.")
        for tile, held in zip(own_tiles, own_types, strict=True):
            by_position[held.position][core] = np.asarray(tile)
    return by_position


def _tile_shape(sharding: ShardingRecord, shape: Sequence[int]) -> tuple[int, ...]:
    """Padding included."""
    if sharding.kind != "tiled":
        return tuple(shape)
    return tuple(-(-size // count) for size, count in zip(shape, sharding.tiles[: sharding.rank], strict=True))


def _without_padding(shape: Sequence[int]) -> _Index:
    """The corner of a tile that has this shape."""
    return (*map(slice, shape), ...)


def _shares(sharding: ShardingRecord, shape: Sequence[int], cores: int) -> Iterator[_Share]:
    """One for each core that has a tile. The first term of a sum comes before the others."""
    if sharding.kind != "tiled":
        for core in sharding.devices or range(cores):
            term = core if sharding.kind == "unreduced" else 0
            copy = core if sharding.kind == "replicated" else 0
            yield _Share(core, (...,), term, copy)
        return
    tile_shape = _tile_shape(sharding, shape)
    rank = sharding.rank
    for core, place in zip(sharding.devices, np.ndindex(*sharding.tiles), strict=True):
        slices = [slice(i * size, (i + 1) * size) for i, size in zip(place[:rank], tile_shape, strict=True)]
        in_subgroup = dict(zip(sharding.subgroups, place[rank:], strict=True))
        yield _Share(core, (*slices, ...), in_subgroup.get("unreduced", 0), in_subgroup.get("replicated", 0))
