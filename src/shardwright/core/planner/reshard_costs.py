"""Tables of what it costs to reshard a tensor from each of some shardings to each of some others.

`core.reshard.route_prices` gives the routes, whatever the tensor's shape. Here padding and transposes are added.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from shardwright.core.cost import prices
from shardwright.core.ir import Type
from shardwright.core.ir.types import bits
from shardwright.core.reshard.route_prices import RoutePricer, RoutePrices, ShardingTable
from shardwright.core.sharding import Sharding, count
from shardwright.core.target import Machine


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


class ReshardCosts:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.shardings: list[Sharding] = []  # by their numbers
        self._numbers: dict[Sharding, int] = {}
        self._lists: dict[tuple[int, ...], LabelShardings] = {}
        self._pricer = RoutePricer(machine)
        self._sharding_tables: dict[tuple[int, ...], ShardingTable] = {}
        self._route_prices: dict[Hashable, RoutePrices] = {}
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
            seconds = self._seconds(type, self._tabulate(sources.distinct), self._tabulate(destinations.distinct))
            table = self._tables[key] = trips * seconds[sources.index][:, destinations.index]
        return table

    def tile_bytes(self, type: Type, shardings: LabelShardings, only_excess: bool) -> np.ndarray:
        """For each label. With `only_excess`, just what exceeds the tile of an even split over all devices."""
        key = type, shardings, only_excess
        if key not in self._tile_bytes:
            tile_shapes = -(-np.array(type.shape, float) // self._tabulate(shardings.distinct).tiles)
            elements = tile_shapes.prod(axis=1)[shardings.index]
            if only_excess:
                elements = elements - type.size / count(self.shardings[shardings.distinct[0]].mesh.axes)
            self._tile_bytes[key] = np.ceil(elements * bits(type.dtype) / 8)
        return self._tile_bytes[key]

    def _tabulate(self, numbers: tuple[int, ...]) -> ShardingTable:
        if numbers not in self._sharding_tables:
            self._sharding_tables[numbers] = ShardingTable([self.shardings[number] for number in numbers])
        return self._sharding_tables[numbers]

    def _seconds(self, type: Type, sources: ShardingTable, destinations: ShardingTable) -> np.ndarray:
        if not type.size:
            return np.zeros((len(sources.tiles), len(destinations.tiles)))
        if (sources, destinations) not in self._route_prices:
            self._route_prices[sources, destinations] = self._pricer.prices(sources, destinations)
        routes = self._route_prices[sources, destinations]
        old = sources.tiles[:, None]
        new = destinations.tiles[None]
        size, extra = self._with_padding(type, old, new)
        return routes.seconds(size) + extra + self._transposing_seconds(type, old, new) * routes.communicates

    def _with_padding(self, type: Type, old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of the tensor once both shardings cut it evenly, and the seconds to bring tiles into that form."""
        size = np.array(float(type.bytes))
        seconds = np.array(0.0)
        uneven = [
            d for d, extent in enumerate(type.shape) if (extent % old[..., d]).any() or (extent % new[..., d]).any()
        ]
        if not uneven:
            return size, seconds
        common = {dim: _round_up(type.shape[dim], np.lcm(old[..., dim], new[..., dim])) for dim in uneven}
        for dim, extent in common.items():
            size = size * (extent / type.shape[dim])
        link = prices.link_over(self.machine.hardware, self.machine.mesh.axes, "permute")
        for tiles in (old, new):
            shares = [_drifting_share(type.shape[dim], extent, tiles[..., dim]) for dim, extent in common.items()]
            exchanges = sum(share > 0 for share in shares)
            exchanged_bytes = sum(shares) * size / tiles.prod(-1)
            seconds = seconds + (exchanges * link.latency_s + link.wire_seconds(exchanged_bytes))
        return size, seconds

    def _transposing_seconds(self, type: Type, old: np.ndarray, new: np.ndarray) -> np.ndarray | float:
        """Collectives work along the leading dimension. For any other, the tile is copied transposed."""
        if type.rank < 2 or not self._transposes_matter:
            return 0.0
        copies = prices.transposes(self.machine.hardware, type.shape, old != new)
        larger_tile = type.bytes / np.minimum(old.prod(-1), new.prod(-1))
        return prices.transpose_seconds(self.machine.hardware, copies * larger_tile)

    @cached_property
    def _transposes_matter(self) -> bool:
        """Where a copy takes less than half as long as the transfer, avoiding it is not worth moving more bytes.

        On two streams it is, since the transfer may be hidden and the copy never is.
        """
        hardware = self.machine.hardware
        if hardware.streams > 1:
            return True
        axes = self.machine.mesh.axes
        copy_s = prices.transpose_seconds(hardware, 1.0)
        return bool(axes) and copy_s >= prices.best_link(hardware, axes).wire_seconds(1.0) / 2


def _round_up(extent: int, unit: np.ndarray) -> np.ndarray:
    return -(-extent // unit) * unit


def _drifting_share(extent: int, common: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    """Where a sharding pads a dimension less than to `common`, its tiles drift. This share of each is exchanged."""
    drift = np.minimum(common / tiles, common - _round_up(extent, tiles)) * (tiles > 1)
    return drift * tiles / common
