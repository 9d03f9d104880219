"""Tables of what it costs to reshard a tensor from each of some shardings to each of some others.

Apart from padding, a reshard's seconds are a latency plus a rate times the tensor's bytes. So a route is searched once
for each *pattern* of two shardings, whatever the shape, the order of the dimensions and the names of the axes.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from shardwright.core.cost import prices
from shardwright.core.ir import Type
from shardwright.core.ir.types import bits
from shardwright.core.reshard.route import find_route
from shardwright.core.sharding import Axes, Mesh, Sharding, count, cut_axes
from shardwright.core.target import Hardware, Machine, Target


@dataclass(frozen=True, eq=False)
class LabelShardings:
    """The sharding of one tensor of a node under each of its labels: number `distinct[index[label]]`.

    `ReshardCosts` numbers the shardings, and gives one object for equal lists.
    """

    distinct: tuple[int, ...]
    index: np.ndarray

    @property
    def numbers(self) -> np.ndarray:
        return np.take(self.distinct, self.index)


class _Price(NamedTuple):
    """Two routes, each a latency and the seconds for a byte of the whole tensor. A tensor takes the quicker."""

    large_latency_s: float
    large_s_per_byte: float
    small_latency_s: float
    small_s_per_byte: float
    collectives: int  # on the route for large tensors


class _AxisKind(NamedTuple):
    """Axes of one kind are interchangeable."""

    size: int
    bytes_per_s: float


# The axes that a dimension has in the source and in the destination.
_Change = tuple[Axes, Axes]
_NumberedChange = tuple[tuple[int, ...], tuple[int, ...]]


class _Pattern(NamedTuple):
    """A reshard, with its axes numbered in the order in which they appear."""

    axes: tuple[_AxisKind, ...]
    dims: tuple[_NumberedChange, ...]
    partial: _NumberedChange
    same_reduction: bool


class ReshardCosts:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.shardings: list[Sharding] = []  # by their numbers
        self._numbers: dict[Sharding, int] = {}
        self._lists: dict[tuple[int, ...], LabelShardings] = {}
        self._by_pair: dict[tuple[int, int], _Price] = {}
        self._by_change: dict[Hashable, _Price] = {}
        self._price_tables: dict[Hashable, np.ndarray] = {}
        self._tile_counts: dict[tuple[int, ...], np.ndarray] = {}
        self._tables: dict[Hashable, np.ndarray] = {}
        self._tile_bytes: dict[Hashable, np.ndarray] = {}

    def label_shardings(self, shardings: Iterable[Sharding]) -> LabelShardings:
        numbers = tuple(map(self._number, shardings))
        if numbers not in self._lists:
            distinct, index = np.unique(numbers, return_inverse=True)
            self._lists[numbers] = LabelShardings(tuple(distinct.tolist()), index)
        return self._lists[numbers]

    def _number(self, sharding: Sharding) -> int:
        number = self._numbers.setdefault(sharding, len(self.shardings))
        if number == len(self.shardings):
            self.shardings.append(sharding)
        return number

    def table(self, type: Type, sources: LabelShardings, destinations: LabelShardings, trips: float) -> np.ndarray:
        """The seconds of `trips` reshards, with a row for each label of the source."""
        key = type, sources, destinations, trips
        table = self._tables.get(key)
        if table is None:
            seconds = self._seconds(type, sources.distinct, destinations.distinct)
            table = self._tables[key] = trips * seconds[sources.index][:, destinations.index]
        return table

    def tile_bytes(self, type: Type, shardings: LabelShardings, only_excess: bool) -> np.ndarray:
        """For each label. With `only_excess`, just what exceeds the tile of an even split over all devices."""
        key = type, shardings, only_excess
        if key not in self._tile_bytes:
            tile_shapes = -(-np.array(type.shape, float) // self._tiles(shardings.distinct))
            elements = tile_shapes.prod(axis=1)[shardings.index]
            if only_excess:
                elements = elements - type.size / self.machine.mesh.size
            self._tile_bytes[key] = np.ceil(elements * bits(type.dtype) / 8)
        return self._tile_bytes[key]

    def _tiles(self, numbers: tuple[int, ...]) -> np.ndarray:
        """For each sharding and dimension, into how many tiles that is cut."""
        if numbers not in self._tile_counts:
            self._tile_counts[numbers] = np.array([list(map(count, self.shardings[n].dims)) for n in numbers])
        return self._tile_counts[numbers]

    def _seconds(self, type: Type, sources: tuple[int, ...], destinations: tuple[int, ...]) -> np.ndarray:
        if not type.size:
            return np.zeros((len(sources), len(destinations)))
        large_latency, large_rate, small_latency, small_rate, collectives = self._price_table(sources, destinations)
        old = self._tiles(sources)[:, None]
        new = self._tiles(destinations)[None]
        size = np.array(float(type.bytes))
        extra = np.array(0.0)
        if any(extent % self.machine.mesh.size for extent in type.shape):
            size, extra = self._with_padding(type, old, new)
        extra = extra + self._transposing_seconds(type, old, new) * (collectives > 0)
        return np.minimum(large_latency + large_rate * size, small_latency + small_rate * size) + extra

    def _with_padding(self, type: Type, old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of the tensor once both shardings cut it evenly, and the seconds to bring tiles into that form."""
        mesh = self.machine.mesh
        link = prices.link_over(self.machine.hardware, mesh.axes)
        shape = np.array(type.shape)
        unit = np.lcm(old, new)
        common = -(-shape // unit) * unit
        size = type.bytes * (common / shape).prod(axis=-1)
        seconds = np.array(0.0)
        for tiles in (old, new):
            # Where a sharding pads less than the common shape, its tiles drift, and their ends are exchanged.
            own_extent = -(-shape // tiles) * tiles
            drift = np.minimum(common / tiles, common - own_extent) * (tiles > 1)
            share_of_tile = drift * tiles / common
            exchanges = (share_of_tile > 0).sum(-1)
            exchanged_bytes = share_of_tile.sum(-1) * size / tiles.prod(-1)
            seconds = seconds + (exchanges * link.latency_s + link.wire_seconds(exchanged_bytes))
        return size, seconds

    def _transposing_seconds(self, type: Type, old: np.ndarray, new: np.ndarray) -> np.ndarray | float:
        """Collectives work along the leading dimension. For any other, the tile is copied transposed."""
        after_leading = next((dim + 1 for dim, size in enumerate(type.shape) if size > 1), type.rank)
        if after_leading == type.rank or not self._transposes_matter:
            return 0.0
        copies = np.minimum((old != new)[..., after_leading:].sum(axis=-1), 2)
        larger_tile = type.bytes / np.minimum(old.prod(-1), new.prod(-1))
        return prices.memory_seconds(self.machine.hardware, prices.TRANSPOSE_PASSES * copies * larger_tile)

    @cached_property
    def _transposes_matter(self) -> bool:
        """Where a copy takes less than half as long as the transfer, avoiding it is not worth moving more bytes."""
        hardware = self.machine.hardware
        links = [prices.link_over(hardware, (axis,)) for axis in self.machine.mesh.axes]
        copy_s = prices.memory_seconds(hardware, float(prices.TRANSPOSE_PASSES))
        return bool(links) and copy_s >= max(links).wire_seconds(1.0) / 2

    def _price_table(self, sources: tuple[int, ...], destinations: tuple[int, ...]) -> np.ndarray:
        """For each field of `_Price`, a table with a row for each source."""
        key = sources, destinations
        if key not in self._price_tables:
            known = self._by_pair
            rows = [[known.get((i, j)) or self._price_pair(i, j) for j in destinations] for i in sources]
            self._price_tables[key] = np.array(rows).transpose(2, 0, 1)
        return self._price_tables[key]

    def _price_pair(self, i: int, j: int) -> _Price:
        source = self.shardings[i]
        destination = self.shardings[j]
        dims = list(zip(source.dims, destination.dims, strict=True))
        changed = [(old, new) for old, new in dims if old != new]
        # The dimensions that stay as they are count as one.
        kept = tuple(sorted([axis for old, new in dims if old == new for axis in old]))
        partial = source.partial, destination.partial
        same_reduction = source.reduction == destination.reduction
        key = kept, partial, same_reduction, *sorted(changed)
        if key not in self._by_change:
            self._by_change[key] = self._price_change(changed, kept, partial, same_reduction)
        self._by_pair[i, j] = self._by_change[key]
        return self._by_pair[i, j]

    def _price_change(self, changed: list[_Change], kept: Axes, partial: _Change, same_reduction: bool) -> _Price:
        mesh = self.machine.mesh
        hardware = self.machine.hardware
        rest = [(kept, kept), partial]
        parts = cut_axes(mesh.axes, _axes_in(changed + rest))
        if parts is None:  # Such shardings meet only at the boundary. Take the worst case: all goes round twice.
            link = prices.link_over(hardware, mesh.axes)
            return _Price(2 * link.latency_s, link.wire_seconds(2.0), 2 * link.latency_s, link.wire_seconds(2.0), 2)
        if len(parts) > len(mesh.axes):
            changed = _cut_changes(changed, parts)
            rest = _cut_changes(rest, parts)
        kinds = {part: _AxisKind(part.size, prices.link_over(hardware, (part,)).bytes_per_s) for part in parts}
        changes = sorted(changed, key=lambda change: [[kinds[axis] for axis in axes] for axes in change]) + rest
        order = list(dict.fromkeys([*_axes_in(changes), *parts]))
        *dims, numbered_partial = [(tuple(map(order.index, old)), tuple(map(order.index, new))) for old, new in changes]
        pattern = _Pattern(tuple([kinds[axis] for axis in order]), tuple(dims), numbered_partial, same_reduction)
        return _price_pattern(pattern, hardware, self.machine.target)


def _axes_in(changes: list[_Change]) -> Axes:
    return tuple([axis for change in changes for axes in change for axis in axes])


def _cut_changes(changes: list[_Change], parts: Axes) -> list[_Change]:
    return [(cut_axes(old, parts) or (), cut_axes(new, parts) or ()) for old, new in changes]


@lru_cache(maxsize=1 << 16)
def _price_pattern(pattern: _Pattern, hardware: Hardware, target: Target) -> _Price:
    """Search the routes on a mesh and a tensor that are made up for the pattern."""
    mesh = Mesh(tuple(map(str, range(len(pattern.axes)))), tuple(axis.size for axis in pattern.axes))
    bandwidths = {name: axis.bytes_per_s for name, axis in zip(mesh.names, pattern.axes, strict=True)}
    source = _pattern_sharding(pattern, mesh, 0, "sum")
    destination = _pattern_sharding(pattern, mesh, 1, "sum" if pattern.same_reduction else "max")
    type = Type((mesh.size**2,) * len(pattern.dims), "i8")
    # Three axes have a hundred times the patterns of two, so their prices are found more roughly.
    is_rough = len(pattern.axes) > 2
    least_atom = _common_base(mesh.sizes) if is_rough else 2

    def best_route(latency_s: float) -> tuple[int, float]:
        """Its number of collectives, and its seconds apart from their latencies."""
        machine = Machine(mesh, replace(hardware, bytes_per_s=bandwidths, latency_s=latency_s), target)
        steps = find_route(type, source, destination, machine, least_atom).steps
        collectives = sum(step.kind != "slice" for step in steps)
        return collectives, sum(step.seconds - latency_s * (step.kind != "slice") for step in steps)

    large_count, large_s = best_route(0.0)
    small_count = large_count
    small_s = large_s
    if large_count > (2 if is_rough else 1):
        small_count, small_s = best_route(100 * large_s)  # At such a latency, only the number of steps counts.
    masking_s = 0.0
    if not set(pattern.partial[1]) <= set(pattern.partial[0]):  # What becomes partial is masked: a pass over its tile.
        masking_s = prices.memory_seconds(hardware, 1 / count(sum(destination.dims, ())))
    return _Price(
        large_latency_s=large_count * hardware.latency_s,
        large_s_per_byte=large_s / type.bytes + masking_s,
        small_latency_s=small_count * hardware.latency_s,
        small_s_per_byte=small_s / type.bytes + masking_s,
        collectives=large_count,
    )


def _pattern_sharding(pattern: _Pattern, mesh: Mesh, end: int, reduction: str) -> Sharding:
    """`end` is 0 for the source, and 1 for the destination."""
    dims = tuple(tuple(mesh.axes[n] for n in change[end]) for change in pattern.dims)
    return Sharding(mesh, dims, tuple(mesh.axes[n] for n in pattern.partial[end]), reduction)


def _common_base(sizes: tuple[int, ...]) -> int:
    """The largest number of which all sizes are powers, or else 2."""
    for base in range(min(sizes), 2, -1):
        if all(base ** round(math.log(size, base)) == size for size in sizes):
            return base
    return 2
