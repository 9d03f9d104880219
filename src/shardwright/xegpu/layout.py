"""XeGPU's layouts: which subgroup and which lane hold each element of a tile, and in which slot.

A layout has up to three levels. Subgroups cut the tile into blocks, instructions cut those, and lanes cut the rest.

>>> Layout.parse("#xegpu.sg_map<wi_layout = [1, 16], wi_data = [2, 1]>").owners((5, 3), (16, 16))
[Owner(subgroup=0, lane=3, slot=5, device=0, tile=(0, 0))]
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from shardwright.core.errors import ShardingError, suggestion
from shardwright.core.sharding import Sharding
from shardwright.xegpu.levels import Level, Shape, element_numbers


class LevelFields(NamedTuple):
    """The names of the fields that describe one level."""

    grid: str  # that of its owners; instructions have none
    data: str  # a block's shape


LEVELS = {
    "subgroup": LevelFields("sg_layout", "sg_data"),
    "inst": LevelFields("", "inst_data"),
    "lane": LevelFields("lane_layout", "lane_data"),
}
MAX_OWNERS = 1 << 10  # No workgroup has more subgroups or lanes.
_MAX_SLICES = 8  # Each is matched against all the text inside it, so deep nesting would be slow to refuse.
_FIELDS = ("sg_layout", "sg_data", "inst_data", "lane_layout", "lane_data", "order")
_SG_MAP_FIELDS = {"wi_layout": "lane_layout", "wi_data": "lane_data"}

_LIST = r"\[\s*(-?\d{1,9}(?:\s*,\s*-?\d{1,9})*)\s*\]"
_ENTRY = rf"\s*(\w+)\s*=\s*{_LIST}\s*"
_SLICE = rf"(?s)#xegpu\.slice<\s*(.*),\s*dims\s*=\s*{_LIST}\s*>"


class Owner(NamedTuple):
    """Who holds an element, and where.

    `slot` counts a lane's elements: by the subgroup's blocks, by instructions, and then in row-major order.
    """

    subgroup: int
    lane: int
    slot: int
    device: int = 0
    tile: Shape = ()  # which of the device's tiles, along each dimension


@dataclass(frozen=True, repr=False)
class Layout:
    """Which subgroup and which lane own each element of a tile.

    The fields are those of `#xegpu.layout`, and are empty where it has none. `sliced` has the dimensions that
    `#xegpu.slice` projects away.
    """

    sg_layout: Shape = ()
    sg_data: Shape = ()
    inst_data: Shape = ()
    lane_layout: Shape = ()
    lane_data: Shape = ()
    order: Shape = ()
    sliced: Shape = ()

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, tuple(map(int, getattr(self, field.name))))
        self._check_presence()
        self._check_entries()

    def _given_fields(self) -> dict[str, Shape]:
        return {name: getattr(self, name) for name in _FIELDS if getattr(self, name)}

    def _check_presence(self) -> None:
        if not (self.sg_layout or self.inst_data or self.lane_layout):
            raise ShardingError("a layout needs sg_layout, inst_data or lane_layout. Give one.")
        for grid, data in (LEVELS["subgroup"], LEVELS["lane"]):
            if getattr(self, data) and not getattr(self, grid):
                raise ShardingError(f"the layout has {data} without {grid}. Add that.")
        if self.order and not (self.sg_layout or self.lane_layout):
            raise ShardingError("the layout has an order without sg_layout or lane_layout. Add one.")

    def _check_entries(self) -> None:
        given = self._given_fields()
        first = next(iter(given))
        rank = len(given[first])
        for name, entries in given.items():
            if len(entries) != rank:
                raise ShardingError(
                    f"{first} has {rank} entries and {name} has {len(entries)}. Give each one a dimension."
                )
            if name != "order" and min(entries) < 1:
                raise ShardingError(f"{name} is {list(entries)}. Give positive numbers.")
        if max(self.subgroups, self.lanes) > MAX_OWNERS:
            raise ShardingError(f"the layout has too many subgroups or lanes. Use at most {MAX_OWNERS:,} of each.")
        if self.order and sorted(self.order) != list(range(rank)):
            raise ShardingError(f"order is {list(self.order)}. Give each of 0 to {rank - 1} once.")
        _check_sliced_dims(self.sliced, rank)

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(text: str) -> Layout:
        """From `#xegpu.layout<...>`, `#xegpu.slice<...>` or `#xegpu.sg_map<...>`, or only a layout's fields."""
        inner = text.strip()
        slices: list[Shape] = []
        for _ in range(_MAX_SLICES):
            found = re.fullmatch(_SLICE, inner)
            if not found:
                break
            inner = found[1].strip()
            slices.append(_parse_numbers(found[2]))
        layout = _parse_unsliced(inner, text)
        for dims in reversed(slices):
            layout = layout.slice(dims)
        return layout

    def slice(self, dims: Sequence[int]) -> Layout:
        """The layout of a vector that lacks `dims`, as the result of a reduction does."""
        _check_sliced_dims(dims, self.rank)
        sliced = [*self.sliced, *(self.dims[d] for d in dims)]
        return replace(self, sliced=tuple(sorted(sliced)))

    @property
    def dims(self) -> list[int]:
        """For each dimension of a vector, which entry of the fields describes it."""
        entries = len(self.sg_layout or self.inst_data or self.lane_layout)
        return [d for d in range(entries) if d not in self.sliced]

    @property
    def rank(self) -> int:
        """That of the vectors that it describes."""
        return len(self.dims)

    @property
    def subgroups(self) -> int:
        """How many subgroups it deals a tile out to. It is 1 without `sg_layout`."""
        return math.prod(self.sg_layout)

    @property
    def lanes(self) -> int:
        """How many lanes each subgroup has. It is 1 without `lane_layout`."""
        return math.prod(self.lane_layout)

    def __str__(self) -> str:
        entries = ", ".join(f"{name} = {list(value)}" for name, value in self._given_fields().items())
        text = f"#xegpu.layout<{entries}>"
        return f"#xegpu.slice<{text}, dims = {list(self.sliced)}>" if self.sliced else text

    def __repr__(self) -> str:
        return f"Layout.parse({str(self)!r})"

    def to_sg_map(self) -> str:
        """In the older spelling, which has only lanes in row-major order, and two entries even for one dimension."""
        only_lanes = not (self.sg_layout or self.inst_data or self.sliced)
        row_major = self.order in ((), (0,), (1, 0))
        if not (only_lanes and row_major and self.rank <= 2):
            raise ShardingError(f"An sg_map cannot say {self}. Keep only lane_layout and lane_data, of rank 1 or 2.")
        grid = [1, *self.lane_layout][-2:]
        data = [1, 1, *self.lane_data][-2:]
        return f"#xegpu.sg_map<wi_layout = {grid}, wi_data = {data}>"

    def has(self, level: str) -> bool:
        """Whether it describes the level "subgroup", "inst" or "lane"."""
        names = LEVELS[level]
        return bool(getattr(self, names.grid or names.data))

    def without(self, level: str) -> Layout | None:
        """The other levels, or None if it has no others."""
        left = {name: value for name, value in self._given_fields().items() if name not in LEVELS[level]}
        if "sg_layout" not in left and "lane_layout" not in left:
            left.pop("order", None)
        return Layout(**left, sliced=self.sliced) if left else None

    def on(self, shape: Sequence[int]) -> Layout:
        """The layout for a tile of `shape`. An sg_map has two entries even for one dimension, and the first are 1."""
        if len(shape) != 1 or self.rank != 2 or self.sliced or self.without("lane"):
            return self
        if self.lane_layout[0] != 1 or (self.lane_data and self.lane_data[0] != 1):
            return self
        return Layout(lane_layout=self.lane_layout[1:], lane_data=self.lane_data[1:])

    def level(self, level: str, shape: Shape) -> Level:
        """How one level deals out a tile of `shape`. A level that the layout lacks leaves it whole."""
        names = LEVELS[level]
        grid = getattr(self, names.grid, ())
        data = getattr(self, names.data) or self._default_data(level, shape)
        return Level.of(shape, grid or (1,) * len(data), data, self.order, self.sliced)

    def _default_data(self, level: str, shape: Shape) -> Shape:
        """Subgroups get equal shares, and lanes single elements."""
        entries = self.rank + len(self.sliced)
        if not self.has(level):
            return (0,) * entries
        if level == "lane":
            return (1,) * entries
        sizes = dict(zip(self.dims, shape, strict=True))
        return tuple(max(sizes.get(d, 1) // count, 1) for d, count in enumerate(self.sg_layout))

    def check(self, shape: Sequence[int]) -> None:
        """Raise a `ShardingError` unless each level divides the one above."""
        layout = self.on(shape)
        tile = tuple(shape)
        if layout.rank != len(tile) or min(tile, default=1) < 1:
            raise ShardingError(f"the layout has rank {layout.rank}, and the tile is {list(tile)}. Make them agree.")
        tile_name = "the tile"
        for level, names in LEVELS.items():
            if layout.has(level):
                layout._check_level(level, tile, tile_name)
                tile = layout.level(level, tile).block
                tile_name = names.data

    def _check_level(self, level: str, tile: Shape, tile_name: str) -> None:
        names = LEVELS[level]
        grid = self._unsliced_entries(names.grid)
        data = self._unsliced_entries(names.data)
        covered = [count * block for count, block in zip(grid, data, strict=True)]
        if all(size % cover == 0 for size, cover in zip(tile, covered, strict=True)):
            return
        may_share = level == "subgroup"
        dims = zip(tile, data, covered, strict=True)
        if may_share and all(size % block == 0 and cover % size == 0 for size, block, cover in dims):
            return
        given = [f"{name} {self._unsliced_entries(name)}" for name in names if getattr(self, name, ())]
        alternative = ", or else share it in every dimension" if may_share else ""
        raise ShardingError(
            f"{' x '.join(given)} covers {covered}, which must divide {tile_name}, {list(tile)}{alternative}."
        )

    def _unsliced_entries(self, name: str) -> list[int]:
        """A field's entry for each dimension of a vector, or ones if the field is absent."""
        entries = getattr(self, name, ())
        return [entries[d] if entries else 1 for d in self.dims]

    def held(self, shape: Sequence[int], subgroup: int = 0, lane: int = 0) -> list[Shape]:
        """The elements that a lane holds, slot by slot. Without lanes in the layout, lane 0 has all of a subgroup's."""
        self.check(shape)
        if not (0 <= subgroup < self.subgroups and 0 <= lane < self.lanes):
            raise ShardingError(f"The layout has {self.subgroups} subgroups of {self.lanes} lanes. Count them from 0.")
        numbers = lane_table(self, shape, subgroup)[lane]
        elements = np.transpose(np.unravel_index(numbers, shape))
        return [tuple(element) for element in elements.tolist()]

    def owners(self, element: Sequence[int], shape: Sequence[int]) -> list[Owner]:
        """All that hold an element of a tile of `shape`. There are several where blocks are shared."""
        self.check(shape)
        _check_inside(element, shape)
        number = np.ravel_multi_index(tuple(element), shape)
        owners = []
        for subgroup in range(self.subgroups):
            for lane, slot in np.argwhere(lane_table(self, shape, subgroup) == number).tolist():
                owners.append(Owner(subgroup, lane, slot, tile=(0,) * len(shape)))
        return owners

    def follow(
        self, element: Sequence[int], shape: Sequence[int], sharding: Sharding, tile: Sequence[int]
    ) -> list[Owner]:
        """The owners of an element of a whole tensor of `shape`. A device works through its part in tiles of `tile`."""
        self.check(tile)
        _check_inside(element, shape)
        _check_inside([0] * len(shape), tile)
        sharding = sharding.with_rank(len(shape))
        part_index, in_part = np.divmod(element, sharding.tile_shape(shape))
        tile_index, in_tile = np.divmod(in_part, tile)
        owners = self.owners(in_tile.tolist(), tile)
        return [
            owner._replace(device=device, tile=tuple(tile_index.tolist()))
            for device in _devices_holding(sharding, part_index)
            for owner in owners
        ]


def lane_table(layout: Layout, shape: Sequence[int], subgroup: int) -> np.ndarray:
    """For each lane of a subgroup, a row with the row-major number of the element in each of its slots."""
    layout = layout.on(shape)
    blocks = element_numbers(shape)[None]
    for name in ("subgroup", "inst"):
        blocks = _cut_blocks(blocks, layout.level(name, blocks.shape[1:]), subgroup)
    table = layout.level("lane", blocks.shape[1:]).table()
    by_block_and_lane = blocks.reshape(len(blocks), -1)[:, table]
    return by_block_and_lane.swapaxes(0, 1).reshape(len(table), -1)


def _cut_blocks(tiles: np.ndarray, level: Level, owner: int) -> np.ndarray:
    """From a stack of tiles to the stack of the blocks that `owner` has of them."""
    by_round = [cut.indices(np.array(owner)).reshape(cut.rounds, cut.data) for cut in level.cuts]
    blocks = []
    for index in level.block_indices():
        indices = [rows[k] for rows, k in zip(by_round, index, strict=True)]
        blocks.append(tiles[:, *np.ix_(*indices)])
    return np.stack(blocks, 1).reshape(-1, *level.block)


def _devices_holding(sharding: Sharding, part_index: np.ndarray) -> list[int]:
    mesh = sharding.mesh
    matches = [mesh.tile_numbers(axes) == number for axes, number in zip(sharding.dims, part_index, strict=True)]
    positions = np.flatnonzero(np.all(matches, 0))
    return np.take(mesh.device_ids or range(mesh.size), positions).tolist()


def _parse_unsliced(text: str, whole_text: str) -> Layout:
    attribute = re.fullmatch(r"(?s)#xegpu\.(layout|sg_map)<(.*)>", text)
    kind, body = attribute.groups() if attribute else ("", text)
    if not re.fullmatch(rf"(?:{_ENTRY}(?:,{_ENTRY})*)?", body):
        example = "#xegpu.layout<lane_layout = [1, 16], lane_data = [1, 1]>"
        raise ShardingError(f'Cannot read the layout "{whole_text[:200]}". Write it as in {example}.')
    known = {"layout": [*_FIELDS], "sg_map": [*_SG_MAP_FIELDS], "": [*_FIELDS, *_SG_MAP_FIELDS]}[kind]
    given: dict[str, Shape] = {}
    for name, numbers in re.findall(_ENTRY, body):
        field = _SG_MAP_FIELDS.get(name, name)
        if name not in known or field in given:
            hint = suggestion(name, set(known) - {name})
            raise ShardingError(
                f"the layout cannot have {name} here. Give each of {', '.join(known)} at most once.{hint}"
            )
        given[field] = _parse_numbers(numbers)
    layout = Layout(**given)
    if kind == "sg_map" and (len(given) != 2 or layout.rank != 2):
        raise ShardingError("an sg_map needs wi_layout and wi_data, with 2 entries each.")
    return layout


def _parse_numbers(text: str) -> Shape:
    return tuple(map(int, text.split(",")))


def _check_sliced_dims(dims: Sequence[int], rank: int) -> None:
    if len(set(dims) & set(range(rank))) < len(dims):
        raise ShardingError(f"a slice has dims {list(dims)}. Give different ones from 0 to {rank - 1}.")


def _check_inside(element: Sequence[int], shape: Sequence[int]) -> None:
    if len(element) != len(shape) or not all(0 <= i < n for i, n in zip(element, shape, strict=True)):
        raise ShardingError(f"The element {list(element)} is not one of the shape {list(shape)}. Count from 0.")
