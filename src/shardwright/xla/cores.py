"""Between whole arrays and what each core holds. Uneven tiles are padded with zeros at the end, as in XLA.

>>> [x.tolist() for (x,) in split_inputs([np.arange(1, 4)], ["{devices=[2]1,0}"], cores=2)]
[[3, 0], [1, 2]]
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.stablehlo.hlo_sharding.hlo import HloSharding, check_rank, given
from shardwright.xla.tilings import Given

Shardings = Sequence[Given | None] | Given


class Held(NamedTuple):
    """A core's tile of the array at `position`."""

    position: int
    shape: tuple[int, ...]
    dtype: np.dtype


def validate(shardings: Shardings, arrays: Sequence[Any], cores: int) -> list[HloSharding]:
    """One sharding for each of `arrays`, which need only a `shape`. A tuple sharding may stand for the list, and None
    for core 0. Raises a `ShardingError` unless each suits its array and the number of `cores`."""
    if isinstance(shardings, str | HloSharding):
        whole = given(shardings)
        shardings = whole.elements if whole.kind == "tuple" else [whole]
    if len(shardings) != len(arrays) or cores < 1:
        raise ShardingError(
            f"There are {len(shardings)} shardings for {len(arrays)} arrays on {cores} cores. Give one each."
        )
    found = []
    for i, (own, array) in enumerate(zip(shardings, arrays, strict=True)):
        try:
            found.append(s := HloSharding("maximal", devices=(0,)) if own is None else given(own))
            check_rank(s, len(array.shape))
            if s.kind in ("tuple", "unknown", "manual") or "manual" in s.subgroups:
                raise ShardingError(f"{s} does not say what each core holds. Give a tiled, replicated or maximal one.")
            if max(s.devices, default=0) >= cores or (s.kind == "tiled" and len(s.devices) != cores):
                raise ShardingError(
                    f"{s} does not suit {cores} cores. Use devices from 0 to {cores - 1}; if tiled, all."
                )
        except ShardingError as error:
            raise ShardingError(f"Sharding {i}: {error}") from None
    return found


def _tile(s: HloSharding, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-size // n) for size, n in zip(shape, s.tiles or [1] * len(shape), strict=False))


def _corner(part: np.ndarray) -> Any:
    return (*map(slice, part.shape), ...)


def _parts(s: HloSharding, shape: Sequence[int], cores: int) -> Iterator[tuple[int, tuple[Any, ...], int, int]]:
    """Each core that has a tile: its part of the array, which term of a sum it is, and which copy."""
    if s.kind != "tiled":
        for core in s.devices or range(cores):
            yield core, (...,), core * (s.kind == "unreduced"), core * (s.kind == "replicated")
        return
    tile = _tile(s, shape)
    for core, at in zip(s.devices, np.ndindex(*s.tiles), strict=True):
        within = dict(zip(s.subgroups, at[s.rank :], strict=True))
        window = (*(slice(i * n, (i + 1) * n) for i, n in zip(at, tile, strict=False)), ...)
        yield core, window, within.get("unreduced", 0), within.get("replicated", 0)


def core_types(arrays: Sequence[Any], shardings: Shardings, cores: int) -> list[list[Held]]:
    """What each core takes or gives, in order. `arrays` need only a `shape` and a `dtype`."""
    found: list[list[Held]] = [[] for _ in range(cores)]
    for i, (array, s) in enumerate(zip(arrays, validate(shardings, arrays, cores), strict=True)):
        for core in s.devices or range(cores):
            found[core].append(Held(i, _tile(s, array.shape), np.dtype(array.dtype)))
    return found


def split_inputs(arrays: Sequence[Any], shardings: Shardings, cores: int) -> list[list[np.ndarray]]:
    """Each core's arrays. Of an unreduced one, the first term gets the values and the others zeros."""
    found: list[list[np.ndarray]] = [[] for _ in range(cores)]
    wholes = list(map(np.asarray, arrays))
    for whole, s in zip(wholes, validate(shardings, wholes, cores), strict=True):
        for core, window, term, _ in _parts(s, whole.shape, cores):
            found[core].append(tile := np.zeros(_tile(s, whole.shape), whole.dtype))
            if not term:
                tile[_corner(whole[window])] = whole[window]
    return found


def join_outputs(tiles: Sequence[Sequence[Any]], shardings: Shardings, arrays: Sequence[Any]) -> list[np.ndarray]:
    """The inverse of `split_inputs`. `arrays` give each whole `shape` and `dtype`."""
    types, held = core_types(arrays, shardings, len(tiles)), dict[tuple[int, int], Any]()
    for core, (own, wanted) in enumerate(zip(tiles, types, strict=True)):
        if (shapes := list(map(np.shape, own))) != (expected := [type.shape for type in wanted]):
            raise ShardingError(f"Core {core} has arrays of the shapes {shapes}, and should have {expected}.")
        held |= {(core, type.position): np.asarray(x) for type, x in zip(wanted, own, strict=True)}
    wholes = [np.zeros(array.shape, array.dtype) for array in arrays]
    for i, (whole, s) in enumerate(zip(wholes, validate(shardings, arrays, len(tiles)), strict=True)):
        for core, window, term, copy in _parts(s, whole.shape, len(tiles)):
            if not copy:
                real = held[core, i][_corner(whole[window])]
                whole[window] = whole[window] + real if term else real
    return wholes
