"""The prices of reshards in closed form, for whole tables of shardings at once. The search needs millions of them.

Each is the least among a few routes that have four stages, any of which may be empty: slice, reduce, exchange and
gather. `core.reshard.route` searches for the route that is written. Mostly that is one of these.

>>> from shardwright.core.target import Hardware, Target
>>> shardings = [Sharding.parse(text, "x=4") for text in ("x, _", "_, x", "_, _")]
>>> hardware = Hardware(flops_per_s=1, bytes_per_s=1, latency_s=0, memory_bytes_per_s=1e99)
>>> pricer = RoutePricer(Machine(shardings[0].mesh, hardware, Target(name="any")))
>>> pricer.prices(ShardingTable(shardings), ShardingTable(shardings)).seconds(16).round(1).tolist()
[[0.0, 3.0, 12.0], [3.0, 0.0, 12.0], [0.0, 0.0, 0.0]]
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from shardwright.core.cost import prices
from shardwright.core.reshard.arrangement import PARTIAL, REPLICATED, arrangement_of
from shardwright.core.sharding import Axes, Axis, Sharding, count, cut_axes
from shardwright.core.sharding.sharding import REDUCTIONS
from shardwright.core.target import Machine

# The share of its result that a collective is taken to copy in memory: it breaks ties towards fewer steps.
COPIED_PER_STEP = 0.1


class ShardingTable:
    """Some shardings of one rank, as arrays with a row for each. `tiles` has into how many each dimension is cut."""

    def __init__(self, shardings: Sequence[Sharding]) -> None:
        self.shardings = shardings
        self.tiles = np.array([list(map(count, sharding.dims)) for sharding in shardings], np.int64)
        self.reductions = np.array([REDUCTIONS.index(sharding.reduction) for sharding in shardings])
        self.sub_axes = frozenset(axis for sharding in shardings for axis in sharding.axes if axis.size < axis.full)


class _Digits(NamedTuple):
    """For each sharding and each part of the mesh, the fields of the `Digit` that it selects."""

    dim: np.ndarray
    pre: np.ndarray
    is_known: np.ndarray  # for each sharding: whether it can be put together from those parts


class _Price(NamedTuple):
    latency_s: np.ndarray
    s_per_byte: np.ndarray  # of the whole tensor


class RoutePrices(NamedTuple):
    """Tables with a row for each source. There are several routes for each pair, and a tensor takes the quickest."""

    routes: Sequence[_Price]
    communicates: np.ndarray

    def seconds(self, tensor_bytes: float | np.ndarray) -> np.ndarray:
        return np.minimum.reduce([latency_s + s_per_byte * tensor_bytes for latency_s, s_per_byte in self.routes])


class _Stages(NamedTuple):
    """For each pair of shardings, which parts of the mesh take part in each stage. A set of parts is a bit mask.

    Attributes:
        blocked: those whose digit of the destination is taken in the source, so that only a permute can get them there.
        growth: into how many more tiles the destination cuts those dimensions that it cuts into more.
        refines: whether each tile of the destination lies inside a tile of the source.
    """

    sliced: np.ndarray
    scattered: np.ndarray
    reduced: np.ndarray
    moved: np.ndarray
    gathered: np.ndarray
    idle: np.ndarray
    masked: np.ndarray
    blocked: np.ndarray
    growth: np.ndarray
    refines: np.ndarray
    source_share: np.ndarray  # of the tensor, in one tile
    destination_share: np.ndarray

    @property
    def can_exchange_first(self) -> np.ndarray:
        """Where parts are blocked, but only by those that an all-to-all can take straight to their own digits."""
        return (self.blocked > 0) & (self.blocked & self.moved == 0) & (self.gathered == 0)


class RoutePricer:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._fast_parts = (
            prices.parts_inside_hosts(machine.hardware, machine.mesh) if machine.target.has_sub_axes else ()
        )
        self._by_sub_axes: dict[tuple[Axes, frozenset[Axis]], _PartPricer] = {}
        self._by_parts: dict[Axes, _PartPricer] = {}

    def prices(self, sources: ShardingTable, destinations: ShardingTable) -> RoutePrices:
        sub_axes = sources.sub_axes | destinations.sub_axes
        axes = sources.shardings[0].mesh.axes
        if (axes, sub_axes) not in self._by_sub_axes:
            parts = _nested_parts(axes, [*sorted(sub_axes), *self._fast_parts])
            if parts not in self._by_parts:
                self._by_parts[parts] = _PartPricer(parts, self._machine)
            self._by_sub_axes[axes, sub_axes] = self._by_parts[parts]
        return self._by_sub_axes[axes, sub_axes].prices(sources, destinations)


def _nested_parts(axes: Axes, sub_axes: Iterable[Axis]) -> Axes:
    """Cut `axes` as all of `sub_axes` do, apart from those that do not nest with earlier ones."""
    for sub_axis in sub_axes:
        axes = cut_axes(axes, [sub_axis]) or axes
    return axes


class _PartPricer:
    """Prices the reshards between shardings that are made of `parts`."""

    def __init__(self, parts: Axes, machine: Machine) -> None:
        self._parts = parts
        self._hardware = machine.hardware
        self._has_permute = machine.target.has_permute
        self._bits = 1 << np.arange(len(parts))
        self._members = np.ones(1)  # for each mask
        for part in parts:
            self._members = np.concatenate([self._members, self._members * part.size])
        rates = [prices.bandwidth(machine.hardware, part) for part in parts]
        self._fast = sum(1 << i for i, rate in enumerate(rates) if rate == max(rates))
        self._collectives: dict[tuple[str, bool], np.ndarray] = {}
        self._digits: dict[ShardingTable, _Digits] = {}
        self._rows: dict[Sharding, list[tuple[int, int]] | None] = {}

    def prices(self, sources: ShardingTable, destinations: ShardingTable) -> RoutePrices:
        old = self._digits_of(sources)
        new = self._digits_of(destinations)
        stages = self._stages(sources, destinations, old, new)
        routes = [self._exchanging_first(stages)] if stages.can_exchange_first.any() else []
        if not self._has_permute:
            stages = _without_permutes(stages)
        routes.append(self._direct(stages))
        if self._fast != len(self._members) - 1:
            routes.append(self._sparing_slow_links(stages, borrowed=0))
        if self._has_permute and (stages.idle & self._fast).any():
            routes.append(self._sparing_slow_links(stages, borrowed=stages.idle & self._fast))
        communicates = (stages.scattered | stages.reduced | stages.moved | stages.gathered) > 0
        if old.is_known.all() and new.is_known.all():
            return RoutePrices(routes, communicates)
        return self._with_worst_case(routes, communicates, sources, destinations)

    def _digits_of(self, table: ShardingTable) -> _Digits:
        if table not in self._digits:
            rows = list(map(self._row, table.shardings))
            unknown = [REPLICATED[:2]] * len(self._parts)
            digits = np.array([row or unknown for row in rows], np.int64).reshape(len(rows), len(self._parts), 2)
            self._digits[table] = _Digits(digits[..., 0], digits[..., 1], np.array([row is not None for row in rows]))
        return self._digits[table]

    def _row(self, sharding: Sharding) -> list[tuple[int, int]] | None:
        if sharding not in self._rows:
            is_known = cut_axes(self._parts, sharding.axes) == self._parts
            self._rows[sharding] = [digit[:2] for digit in arrangement_of(sharding, self._parts)] if is_known else None
        return self._rows[sharding]

    def _stages(self, sources: ShardingTable, destinations: ShardingTable, old: _Digits, new: _Digits) -> _Stages:
        bits = self._bits
        was_split = ((old.dim >= 0) @ bits)[:, None]
        was_partial = ((old.dim == PARTIAL.dim) @ bits)[:, None]
        was_replicated = ((old.dim == REPLICATED.dim) @ bits)[:, None]
        is_split = (new.dim >= 0) @ bits
        is_partial = (new.dim == PARTIAL.dim) @ bits
        stays_partial = was_partial & is_partial * (sources.reductions[:, None] == destinations.reductions)
        arrives = is_split & ((old.dim[:, None] != new.dim) | (old.pre[:, None] != new.pre)) @ bits

        old_tiles = sources.tiles[:, None]
        # Ones stand for the dimensions of REPLICATED and PARTIAL, which count from the end.
        taken = np.concatenate([sources.tiles, np.ones((len(old.dim), 2), np.int64)], axis=1)[:, new.dim]
        return _Stages(
            sliced=was_replicated & is_split,
            scattered=was_partial & is_split,
            reduced=was_partial & ~is_split & ~stays_partial,
            moved=was_split & arrives,
            gathered=was_split & ~is_split,
            idle=was_replicated & ~is_split,
            masked=is_partial & ~stays_partial,
            blocked=arrives & (new.pre % taken > 0) @ bits,
            growth=(destinations.tiles // np.gcd(old_tiles, destinations.tiles)).prod(axis=-1),
            refines=(destinations.tiles % old_tiles == 0).all(axis=-1),
            source_share=1 / old_tiles.prod(axis=-1),
            destination_share=1 / destinations.tiles.prod(axis=-1),
        )

    def _direct(self, stages: _Stages) -> _Price:
        """The route with the fewest collectives."""
        members = self._members
        scatter_members = members[stages.scattered]
        # If the tiles only get smaller, a permute can bring each device its own, and nothing is left to gather.
        only_permutes = (stages.blocked > 0) & stages.refines & (stages.growth >= scatter_members)
        sliced_share = stages.source_share / members[stages.sliced]
        sliced_share = np.where(only_permutes, stages.destination_share * scatter_members, sliced_share)
        least_share = sliced_share / scatter_members
        return self._total(
            stages,
            sliced_share,
            self._collective("reduce_scatter", stages.scattered, sliced_share),
            self._collective("all_reduce", stages.reduced, least_share),
            *self._exchange(stages, least_share),
            self._collective("all_gather", stages.gathered * ~only_permutes, least_share),
        )

    def _sparing_slow_links(self, stages: _Stages, borrowed: np.ndarray | int) -> _Price:
        """The route that makes the tile as small as it can before it crosses a slow link, with idle parts too."""
        scattered = stages.scattered | stages.reduced
        sliced_share = stages.source_share / self._members[stages.sliced | borrowed]
        least_share = sliced_share / self._members[scattered]
        return self._total(
            stages,
            sliced_share,
            self._collective("reduce_scatter", scattered, sliced_share, by_link=True),
            *self._exchange(stages, least_share),
            self._collective("all_gather", stages.gathered | stages.reduced | borrowed, least_share, by_link=True),
        )

    def _exchanging_first(self, stages: _Stages) -> _Price:
        """The route that makes room by an all-to-all, and so needs no permute."""
        exchanged_share = stages.source_share / self._members[stages.sliced & ~stages.blocked]
        sliced_share = stages.source_share / self._members[stages.sliced]
        latency_s, s_per_byte = self._total(
            stages,
            sliced_share,
            self._collective("all_to_all", stages.moved, exchanged_share),
            self._collective("reduce_scatter", stages.scattered, sliced_share),
            self._collective("all_reduce", stages.reduced, sliced_share / self._members[stages.scattered]),
        )
        return _Price(np.where(stages.can_exchange_first, latency_s, np.inf), s_per_byte)

    def _exchange(self, stages: _Stages, share: np.ndarray) -> list[_Price]:
        """A permute keeps the number of tiles along each dimension, so an all-to-all may be needed besides."""
        is_blocked = stages.blocked > 0
        permute_suffices = is_blocked & (stages.growth <= self._members[stages.sliced | stages.scattered])
        return [
            self._collective("all_to_all", stages.moved * ~permute_suffices, share),
            self._collective("permute", (stages.blocked | stages.moved | stages.gathered) * is_blocked, share),
        ]

    def _total(self, stages: _Stages, sliced_share: np.ndarray, *collectives: _Price) -> _Price:
        """A slice writes its result, and what becomes partial is masked: a pass over its tile."""
        written = sliced_share * (sliced_share < stages.source_share) + stages.destination_share * (stages.masked > 0)
        s_per_byte = prices.memory_seconds(self._hardware, written)
        latency_s = np.zeros_like(s_per_byte)
        for collective in collectives:
            latency_s = latency_s + collective.latency_s
            s_per_byte = s_per_byte + collective.s_per_byte
        return _Price(latency_s, s_per_byte)

    def _collective(self, kind: str, masks: np.ndarray, operand_share: np.ndarray, by_link: bool = False) -> _Price:
        """With `by_link`, there is a collective for each speed of link, and the slowest moves the smallest tile."""
        if (kind, by_link) not in self._collectives:
            self._collectives[kind, by_link] = np.full((2, len(self._members)), np.nan)
        known = self._collectives[kind, by_link]
        is_new = np.isnan(known[0][masks])
        if is_new.any():
            for mask in np.unique(masks[is_new]).tolist():
                axes = tuple(part for i, part in enumerate(self._parts) if mask >> i & 1)
                known[:, mask] = self._price_in_turn(kind, self._split_by_link(kind, axes) if by_link else [axes])
        return _Price(known[0][masks], known[1][masks] * operand_share)

    def _split_by_link(self, kind: str, axes: Axes) -> list[Axes]:
        """Where a ring enters each host through several cards, one collective may be as quick as those in turn."""
        bandwidth = partial(prices.bandwidth, self._hardware)
        ordered = sorted(axes, key=bandwidth, reverse=kind == "reduce_scatter")
        groups = [tuple(group) for _, group in groupby(ordered, bandwidth)]
        if self._hardware.network is None:
            return groups
        return min([[axes], groups], key=lambda tried: self._price_in_turn(kind, tried)[1])

    def _price_in_turn(self, kind: str, groups: Sequence[Axes]) -> tuple[float, float]:
        """The latency of a collective over each of `groups`, and their seconds for a byte of the first operand."""
        latency_s = 0.0
        s_per_byte = 0.0
        held = 1.0
        for axes in filter(None, groups):
            link = prices.link_over(self._hardware, axes, kind)
            latency_s += link.latency_s
            s_per_byte += link.wire_seconds(prices.received_bytes(kind, held, count(axes)))
            held *= {"all_gather": count(axes), "reduce_scatter": 1 / count(axes)}.get(kind, 1)
            s_per_byte += COPIED_PER_STEP * prices.memory_seconds(self._hardware, held)
        return latency_s, s_per_byte

    def _with_worst_case(
        self, routes: Sequence[_Price], communicates: np.ndarray, sources: ShardingTable, destinations: ShardingTable
    ) -> RoutePrices:
        """Where two shardings cut an axis in ways that do not nest, all is taken to go round twice."""
        is_known = self._digits_of(sources).is_known[:, None] & self._digits_of(destinations).is_known
        differs = np.array([[old != new for new in destinations.shardings] for old in sources.shardings])
        link = prices.link_over(self._hardware, self._parts)
        worst = _Price(2 * link.latency_s * differs, link.wire_seconds(2.0) * differs)
        routes = [_Price(*np.where(is_known, route, worst)) for route in routes]
        return RoutePrices(routes, np.where(is_known, communicates, differs))


def _without_permutes(stages: _Stages) -> _Stages:
    """Where a part is blocked, all that is out of place is gathered, and then sliced again."""
    blocked = stages.blocked
    regathered = stages.moved * (blocked > 0)
    return stages._replace(
        sliced=stages.sliced & ~blocked,
        scattered=stages.scattered & ~blocked,
        reduced=stages.reduced | (stages.scattered & blocked),
        moved=stages.moved & ~regathered,
        gathered=stages.gathered | regathered,
        blocked=np.zeros_like(blocked),
    )
