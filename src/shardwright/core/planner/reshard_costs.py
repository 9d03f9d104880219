"""Tables of what it costs to reshard a tensor from each of some shardings to each of some others.

Apart from padding, a reshard's seconds are a latency plus a rate times the tensor's bytes. So a route is searched once
for each pattern of two shardings, whatever the shape and however the dimensions are ordered.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardwright.core.cost.timeline import COPY
from shardwright.core.ir import Type
from shardwright.core.ir.types import bits
from shardwright.core.reshard.route import route
from shardwright.core.sharding import Axes, Mesh, Sharding, count, cut_axes
from shardwright.core.target.hardware import Hardware, link_bytes_per_s


class Side(NamedTuple):
    """A sharding for each label of a node: `distinct[index[label]]`, in numbers that `Prices` gave."""

    distinct: tuple[int, ...]
    index: np.ndarray  # type: ignore[assignment]


# The latency and the seconds a byte of the route that suits large tensors, then of the one that suits small ones;
# and how many collectives the first has.
Lines = tuple[float, float, float, float, int]


class Prices:
    def __init__(self, mesh: Mesh, hardware: Hardware) -> None:
        self.mesh, self.hardware = mesh, hardware
        self.shardings: list[Sharding] = []
        self._numbers: dict[Sharding, int] = {}
        self._sides: dict[tuple[int, ...], Side] = {}
        self._pairs: dict[tuple[int, int], Lines] = {}
        self._patterns: dict[Hashable, Lines] = {}
        self._lines: dict[tuple[tuple[int, ...], tuple[int, ...]], np.ndarray] = {}
        self._counts: dict[tuple[int, ...], np.ndarray] = {}
        self._tables: dict[tuple[Type, int, int, float], np.ndarray] = {}

    def side(self, shardings: Iterable[Sharding]) -> Side:
        """Equal sides are the same object."""
        numbers = []
        for sharding in shardings:
            numbers.append(self._numbers.setdefault(sharding, len(self._numbers)))
            if len(self.shardings) < len(self._numbers):
                self.shardings.append(sharding)
        if (key := tuple(numbers)) not in self._sides:
            distinct, index = np.unique(numbers, return_inverse=True)
            self._sides[key] = Side(tuple(distinct.tolist()), index)
        return self._sides[key]

    def table(self, type: Type, sources: Side, targets: Side, trips: float) -> np.ndarray:
        key = (type, id(sources), id(targets), trips)
        if (table := self._tables.get(key)) is None:
            seconds = self._seconds(type, sources.distinct, targets.distinct)
            table = self._tables[key] = trips * seconds[sources.index][:, targets.index]
        return table

    def tile_bytes(self, type: Type, side: Side, extra: bool) -> np.ndarray:
        """For each label. If `extra`, only what exceeds the tile of an even split over all devices."""
        key = (type, id(side), int(extra), -1.0)
        if (sizes := self._tables.get(key)) is None:
            elements = (-(-np.array(type.shape, float) // self._tiles(side.distinct))).prod(axis=1)[side.index]
            sizes = np.ceil((elements - extra * type.size / self.mesh.size) * bits(type.dtype) / 8)
            self._tables[key] = sizes
        return sizes

    def _seconds(self, type: Type, sources: tuple[int, ...], targets: tuple[int, ...]) -> np.ndarray:
        if not type.size:
            return np.zeros((len(sources), len(targets)))
        if (sources, targets) not in self._lines:
            pairs = self._pairs
            rows = [[pairs.get((i, j)) or self._pair(i, j) for j in targets] for i in sources]
            self._lines[sources, targets] = np.array(rows).transpose(2, 0, 1)
        lines, size, extra = self._lines[sources, targets], np.float64(type.bytes), 0.0
        if any(n % self.mesh.size for n in type.shape):
            old, new, shape = self._tiles(sources)[:, None], self._tiles(targets)[None], np.array(type.shape)
            common = -(-shape // np.lcm(old, new)) * np.lcm(old, new)
            size = size * (common / shape).prod(axis=-1)
            link = link_bytes_per_s(self.hardware, self.mesh.axes) if self.mesh.axes else 1.0
            for tiles in (old, new):  # Where the two pad differently, the ends of the tiles are exchanged.
                drift = np.minimum(common / tiles, common + (-shape // tiles) * tiles) * (tiles > 1) * tiles / common
                extra += (drift > 0).sum(-1) * self.hardware.latency_s + drift.sum(-1) * size / tiles.prod(-1) / link
        extra = extra + self._copies(type, sources, targets) * (lines[4] > 0)
        return np.minimum(lines[0] + lines[1] * size, lines[2] + lines[3] * size) + extra

    def _copies(self, type: Type, sources: tuple[int, ...], targets: tuple[int, ...]) -> np.ndarray | float:
        """Collectives work along the leading dimension. For any other, the tile is copied transposed."""
        inner = next((d + 1 for d, size in enumerate(type.shape) if size > 1), type.rank)
        link = max((link_bytes_per_s(self.hardware, (axis,)) for axis in self.mesh.axes), default=0)
        # Where a copy takes less than half as long as the transfer, avoiding it is not worth moving more bytes.
        if inner == type.rank or self.hardware.memory_bytes_per_s > 2 * COPY * link:
            return 0.0
        old, new = self._tiles(sources)[:, None], self._tiles(targets)[None]
        passes = COPY * np.minimum((old != new)[..., inner:].sum(axis=-1), 2)
        return passes * type.bytes / np.minimum(old.prod(-1), new.prod(-1)) / self.hardware.memory_bytes_per_s

    def _tiles(self, numbers: tuple[int, ...]) -> np.ndarray:
        if numbers not in self._counts:
            self._counts[numbers] = np.array([list(map(count, self.shardings[i].dims)) for i in numbers])
        return self._counts[numbers]

    def _pair(self, i: int, j: int) -> Lines:
        source, target = self.shardings[i], self.shardings[j]
        dims = [pair for pair in zip(source.dims, target.dims, strict=True) if pair[0] != pair[1]]
        kept = tuple(sorted([a for old, new in zip(source.dims, target.dims, strict=True) if old == new for a in old]))
        same = source.reduction == target.reduction
        key = (kept, source.partial, target.partial, same, *sorted(dims))
        if (lines := self._patterns.get(key)) is None:
            lines = self._patterns[key] = self._anonymous([*dims, (kept, kept), (source.partial, target.partial)], same)
        self._pairs[i, j] = lines
        return lines

    def _anonymous(self, pairs: list[tuple[Axes, Axes]], same: bool) -> Lines:
        """Axes of equal size and bandwidth are interchangeable, so name them in the order in which they appear."""
        used = [axis for pair in pairs for axes in pair for axis in axes]
        parts = cut_axes(self.mesh.axes, used)
        if parts is None:  # Such shardings meet only at the boundary. Take the worst case.
            latency, rate = 2 * self.hardware.latency_s, 2 / link_bytes_per_s(self.hardware, self.mesh.axes)
            return latency, rate, latency, rate, 2
        if len(parts) > len(self.mesh.axes):
            pairs = [(cut_axes(old, parts) or (), cut_axes(new, parts) or ()) for old, new in pairs]
        kinds = {part: (part.size, link_bytes_per_s(self.hardware, (part,))) for part in parts}
        pairs[:-2] = sorted(pairs[:-2], key=lambda pair: [[kinds[axis] for axis in axes] for axes in pair])
        order = list(dict.fromkeys([*(axis for pair in pairs for axes in pair for axis in axes), *parts]))
        numbered = tuple((tuple(map(order.index, old)), tuple(map(order.index, new))) for old, new in pairs)
        return _lines(tuple(map(kinds.__getitem__, order)), numbered, same, self.hardware)


@lru_cache(maxsize=1 << 16)
def _lines(
    kinds: tuple[tuple[int, float], ...], pairs: tuple[tuple[tuple[int, ...], ...], ...], same: bool, hardware: Hardware
) -> Lines:
    """`pairs` has the axes of the source and of the target for each dimension, and last their partial axes."""
    mesh = Mesh(tuple(map(str, range(len(kinds)))), tuple(size for size, _ in kinds))
    links = {name: link for name, (_, link) in zip(mesh.names, kinds, strict=True)}
    old, new = ([tuple(mesh.axes[i] for i in pair[side]) for pair in pairs] for side in range(2))
    source, target = (
        Sharding(mesh, tuple(old[:-1]), old[-1]),
        Sharding(mesh, tuple(new[:-1]), new[-1], "sum" if same else "max"),
    )
    type = Type((mesh.size**2,) * len(source.dims), "i8")
    # A value that becomes partial is masked, which is a pass over its tile.
    mask = (not set(new[-1]) <= set(old[-1])) / count(sum(target.dims, ())) / hardware.memory_bytes_per_s

    # Three axes have a hundred times the patterns of two, so their prices are found more roughly.
    rough, sizes = len(kinds) > 2, set(mesh.sizes)
    least = (
        max(r for r in range(2, min(sizes) + 1) if r == 2 or all(r ** round(math.log(s, r)) == s for s in sizes))
        if rough
        else 2
    )

    def line(latency: float) -> tuple[int, float]:
        machine = replace(hardware, bytes_per_s=links, latency_s=latency)
        found = route(type, source, target, machine, least)
        return sum(step.kind != "slice" for step in found.steps), sum(
            s.seconds - latency * (s.kind != "slice") for s in found.steps
        )

    large = line(0.0)
    small = line(100 * large[1]) if large[0] > 1 + rough else large
    return (
        large[0] * hardware.latency_s,
        large[1] / type.bytes + mask,
        small[0] * hardware.latency_s,
        small[1] / type.bytes + mask,
        large[0],
    )
