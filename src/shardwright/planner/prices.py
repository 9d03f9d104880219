"""Tables of what it costs to reshard a tensor from each of some shardings to each of some others.

Apart from padding, a reshard's seconds are a latency plus a rate times the tensor's bytes. So a route is searched once
for each pattern of two shardings, whatever the shape and however the dimensions are ordered.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardwright.hardware import Hardware, link_bytes_per_s
from shardwright.ir import Type
from shardwright.reshard.moves import atoms_of
from shardwright.reshard.route import route
from shardwright.sharding import Axes, Mesh, Sharding, count


class Side(NamedTuple):
    """A sharding for each label of a node: `distinct[index[label]]`, in numbers that `Prices` gave."""

    distinct: tuple[int, ...]
    index: np.ndarray  # type: ignore[assignment]


# The latency and the seconds a byte of the route that suits large tensors, then of the one that suits small ones.
Lines = tuple[float, float, float, float]


class Prices:
    def __init__(self, mesh: Mesh, hardware: Hardware) -> None:
        self.mesh, self.hardware = mesh, hardware
        self.shardings: list[Sharding] = []
        self._numbers: dict[Sharding, int] = {}
        self._sides: dict[tuple[int, ...], Side] = {}
        self._pairs: dict[tuple[int, int], Lines] = {}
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
        return np.minimum(lines[0] + lines[1] * size, lines[2] + lines[3] * size) + extra

    def _tiles(self, numbers: tuple[int, ...]) -> np.ndarray:
        if numbers not in self._counts:
            self._counts[numbers] = np.array([list(map(count, self.shardings[i].dims)) for i in numbers])
        return self._counts[numbers]

    def _pair(self, i: int, j: int) -> Lines:
        source, target = self.shardings[i], self.shardings[j]
        dims, still = [], list[Axes]()
        for old, new in zip(source.dims, target.dims, strict=True):
            if old != new:
                dims.append((old, new))
            else:
                still.append(old)
        kept = tuple(sorted(sum(still, ())))
        pattern = (*sorted(dims), (kept, kept)), source.partial, target.partial, source.reduction == target.reduction
        self._pairs[i, j] = lines = _lines(self.mesh, self.hardware, *pattern)
        return lines


@lru_cache(maxsize=1 << 16)
def _lines(
    mesh: Mesh, hardware: Hardware, dims: tuple[tuple[Axes, Axes], ...], old: Axes, new: Axes, same: bool
) -> Lines:
    source = Sharding(mesh, tuple(pair[0] for pair in dims), old)
    target = Sharding(mesh, tuple(pair[1] for pair in dims), new, "sum" if same else "max")
    type, lines = Type((mesh.size**2,) * len(dims), "i8"), list[float]()
    for latency in (0.0, float(math.prod(type.shape))):
        machine = replace(hardware, latency_s=latency)
        found = route(type, source, target, machine)
        steps = found.steps + (() if atoms_of(source, target) else route(type, found.end, target, machine).steps)
        waits = sum(step.kind != "slice" for step in steps)
        if latency:
            seconds = (
                sum(step.bytes / link_bytes_per_s(hardware, step.axes) for step in steps) + lines[1] * 1e-3 * type.bytes
            )
        else:
            seconds = sum(step.seconds for step in steps)
        # A value that becomes partial is masked, which is a pass over its tile.
        seconds += (not set(new) <= set(old)) * type.bytes / count(sum(target.dims, ())) / hardware.memory_bytes_per_s
        lines += [waits * hardware.latency_s, seconds / type.bytes]
        if waits < 2 and not latency:
            return lines[0], lines[1], lines[0], lines[1]
    return lines[0], lines[1], lines[2], max(lines[1], lines[3])
