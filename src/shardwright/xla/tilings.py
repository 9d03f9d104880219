"""Compare, merge and group shardings by the tiles that devices hold.

>>> print(merge("{devices=[2,1,2]<=[4] last_tile_dim_replicate}", "{devices=[1,2,2]0,2,1,3 last_tile_dim_replicate}"))
{devices=[2,2]<=[4]}
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.stablehlo.hlo_sharding.hlo import HloSharding, check_rank, given, grid_of, tiled

Given = HloSharding | str


def _places(s: HloSharding) -> tuple[np.ndarray, np.ndarray]:
    """The number of tiles in each dimension and subgroup, and each device's tile there. Copies do not count."""
    kept = len(s.tiles) - ("replicated" in s.subgroups)
    return np.array(s.tiles[:kept])[:, None], np.array(np.unravel_index(np.argsort(s.devices), s.tiles)[:kept])


def _comparable(a: HloSharding, b: HloSharding) -> bool:
    kinds = [(s.kind, s.rank, set(s.subgroups) - {"replicated"}, sorted(s.devices)) for s in (a, b)]
    return a.kind == "tiled" and kinds[0] == kinds[1]


def refines(fine: Given, coarse: Given, shape: Sequence[int] | None = None) -> bool:
    """Whether each device's tile under `fine` lies inside its tile under `coarse`. Give `shape` if it is uneven."""
    a, b = given(fine), given(coarse)
    if not _comparable(a, b):
        return a == b or (
            b.kind == "replicated" and a.kind in ("tiled", "maximal") and set(a.subgroups) <= {"replicated"}
        )
    (n, i), (m, j) = _places(a), _places(b)
    sizes = n * m
    if shape is not None:
        check_rank(a, len(shape))
        sizes[: a.rank, 0] = shape
    own, other = -(-sizes // n), -(-sizes // m)
    inside = (i * own >= j * other) & (np.minimum((i + 1) * own, sizes) <= (j + 1) * other)
    return bool((inside | (i * own >= sizes)).all()) and np.array_equal(i[a.rank :], j[a.rank :])


def _tiles(s: HloSharding) -> int:
    return math.prod(s.tiles[: s.rank])


def is_more_specific(first: Given, second: Given) -> bool:
    """More tiles are more specific, and a single device is more so than all. Tuples compare leaf by leaf."""
    a, b = given(first), given(second)
    if a.kind == b.kind == "tuple" and len(a.elements) == len(b.elements):
        pairs = list(zip(a.elements, b.elements, strict=True))
        return any(is_more_specific(x, y) for x, y in pairs) and not any(is_more_specific(y, x) for x, y in pairs)
    ranks = [({"unknown": 0, "replicated": 1}.get(s.kind, 2), _tiles(s)) for s in (a, b)]
    return ranks[0] > ranks[1]


def merge(first: Given, second: Given, minimum_tiles: int = 1) -> HloSharding | None:
    """The sharding that gives each device what both give it. None if there is none with that many tiles."""
    a, b = given(first), given(second)
    if a.kind == b.kind == "tuple" and len(a.elements) == len(b.elements):
        leaves = [merge(x, y, minimum_tiles) for x, y in zip(a.elements, b.elements, strict=True)]
        return None if None in leaves else HloSharding("tuple", elements=tuple(filter(None, leaves)))
    found = a if b.kind == "unknown" or refines(a, b) else b if a.kind == "unknown" or refines(b, a) else None
    if not found and _comparable(a, b):
        (n, i), (m, j) = _places(a), _places(b)
        counts, places = np.maximum(n, m), np.where(n >= m, i, j)
        nested = (
            not (counts % n + counts % m).any()
            and (places * n // counts == i).all()
            and (places * m // counts == j).all()
        )
        keys = np.ravel_multi_index(tuple(places), counts.ravel())
        if (
            nested
            and np.array_equal(i[a.rank :], j[a.rank :])
            and len(set(np.bincount(keys, minlength=counts.prod()))) == 1
        ):
            grid = np.sort(a.devices)[np.argsort(keys, kind="stable")].reshape(*counts.ravel(), -1)
            found = tiled(grid, [*(kind for kind in a.subgroups if kind != "replicated"), "replicated"])
    return found if found and _tiles(found) >= minimum_tiles else None


def common(shardings: Iterable[Given]) -> HloSharding:
    """Merge in order, passing over those that do not fit the ones before."""
    found = HloSharding("unknown")
    for sharding in shardings:
        found = merge(found, sharding) or found
    return found


def _dims(s: HloSharding, dims: Iterable[int], limit: int) -> list[int]:
    chosen = list(dims)
    if len(set(chosen)) < len(chosen) or not all(0 <= d < limit for d in chosen):
        raise ShardingError(f"The dimensions {chosen} do not suit {s}. Give each at most once, from 0 to {limit - 1}.")
    return chosen


def _taken_out(grid: np.ndarray, dims: Sequence[int]) -> np.ndarray:
    """With one more dimension at the end that stands for `dims`, which are left with size 1."""
    shape = [1 if d in dims else size for d, size in enumerate(grid.shape)]
    return np.moveaxis(grid, dims, range(-len(dims), 0)).reshape(*shape, -1)


def replicate(sharding: Given, dims: Iterable[int]) -> HloSharding:
    """Leave `dims` whole: the devices that split them hold copies."""
    if (s := given(sharding)).kind != "tiled":
        return s
    return tiled(_taken_out(grid_of(s), _dims(s, dims, s.rank)), [*s.subgroups, "replicated"])


class Grouped(NamedTuple):
    """Inside each of `groups`, `sharding` numbers the devices by their place. There is a group for each tile along
    `dims`, which have `sizes`; `rank` and `subgroups` are those of the sharding that was grouped."""

    sharding: HloSharding
    groups: tuple[tuple[int, ...], ...]
    dims: tuple[int, ...]
    sizes: tuple[int, ...]
    rank: int
    subgroups: tuple[str, ...]


def group(sharding: Given, dims: Iterable[int]) -> Grouped:
    """`dims` may also count on into the subgroups, so as to group by a manual one."""
    grid = grid_of(s := given(sharding), "Grouping")
    chosen = _dims(s, dims, grid.ndim)
    rest = _taken_out(grid, chosen)
    inner = tiled(np.arange(rest[..., 0].size).reshape(rest.shape[:-1]), s.subgroups)
    groups = tuple(map(tuple, rest.reshape(-1, rest.shape[-1]).T.tolist()))
    return Grouped(inner, groups, tuple(chosen), tuple(grid.shape[d] for d in chosen), s.rank, s.subgroups)


def ungroup(grouped: Grouped) -> HloSharding:
    """The inverse of `group`. The inner sharding may have been replaced, as in `grouped._replace(sharding=...)`."""
    inner, groups, rank = given(grouped.sharding), np.array(grouped.groups), grouped.rank
    check_rank(inner, rank)
    if inner.kind in ("replicated", "manual", "unreduced"):
        inner = HloSharding("tiled", (1,) * rank + groups.shape[1:], tuple(range(groups.shape[1])), (inner.kind,))
    if sorted(inner.devices) != list(range(groups.shape[1])):
        raise ShardingError(f"{inner} is not for the {groups.shape[1]} devices of a group. Number them from 0.")
    grid, n = groups[:, grid_of(inner)].reshape(*grouped.sizes, *inner.tiles), len(grouped.dims)
    data = [[i for i, own in enumerate(grouped.dims) if own == d] + [n + d] for d in range(rank)]
    outer = [i for i, own in enumerate(grouped.dims) if own >= rank]
    sizes = [math.prod(grid.shape[i] for i in parts) for parts in data]
    grid = grid.transpose(*chain(*data), *outer, *range(n + rank, grid.ndim))
    kinds = [grouped.subgroups[grouped.dims[i] - rank] for i in outer] + list(inner.subgroups)
    return tiled(grid.reshape(*sizes, *grid.shape[grid.ndim - len(kinds) :]), kinds)
