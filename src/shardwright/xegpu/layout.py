"""XeGPU's layouts: which subgroup and which lane hold each element of a tile, and in which slot.

>>> Layout.parse("#xegpu.sg_map<wi_layout = [1, 16], wi_data = [2, 1]>").owners((5, 3), (16, 16))
[Owner(subgroup=0, lane=3, slot=5, device=0, tile=(0, 0))]
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shardwright.core.errors import ShardingError, suggestion
from shardwright.core.sharding import Sharding
from shardwright.xegpu.levels import Level, Shape

# The fields of each level: the grid of its owners, and a block's shape.
LEVELS = {"subgroup": ("sg_layout", "sg_data"), "inst": ("", "inst_data"), "lane": ("lane_layout", "lane_data")}
_FIELDS = ("sg_layout", "sg_data", "inst_data", "lane_layout", "lane_data", "order")
MAX_OWNERS = 1 << 10
_OLDER = {"wi_layout": "lane_layout", "wi_data": "lane_data"}
_LIST = r"\[\s*(-?\d{1,9}(?:\s*,\s*-?\d{1,9})*)\s*\]"


class Owner(NamedTuple):
    """`slot` counts a lane's elements: by the subgroup's blocks, by instructions, and then in row-major order."""

    subgroup: int
    lane: int
    slot: int
    device: int = 0
    tile: Shape = ()  # which of the device's tiles, along each dimension


@dataclass(frozen=True, repr=False)
class Layout:
    """The fields of `#xegpu.layout`, which are empty where it has none; and the dimensions that slices project away."""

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
        given = {name: value for name in _FIELDS if (value := getattr(self, name))}
        if not (self.sg_layout or self.inst_data or self.lane_layout):
            raise ShardingError("a layout needs sg_layout, inst_data or lane_layout. Give one.")
        for name, needed in (("sg_data", "sg_layout"), ("lane_data", "lane_layout")):
            if name in given and needed not in given:
                raise ShardingError(f"the layout has {name} without {needed}. Add that.")
        if self.order and not (self.sg_layout or self.lane_layout):
            raise ShardingError("the layout has an order without sg_layout or lane_layout. Add one.")
        first, rank = next((name, len(value)) for name, value in given.items())
        for name, value in given.items():
            if len(value) != rank:
                raise ShardingError(
                    f"{first} has {rank} entries and {name} has {len(value)}. Give each one a dimension."
                )
            if name != "order" and min(value) < 1:
                raise ShardingError(f"{name} is {list(value)}. Give positive numbers.")
        if max(self.subgroups, self.lanes) > MAX_OWNERS:
            raise ShardingError(f"the layout has too many subgroups or lanes. Use at most {MAX_OWNERS:,} of each.")
        if self.order and sorted(self.order) != list(range(rank)):
            raise ShardingError(f"order is {list(self.order)}. Give each of 0 to {rank - 1} once.")
        if len(set(self.sliced) & set(range(rank))) < len(self.sliced):
            raise ShardingError(f"a slice has dims {list(self.sliced)}. Give different ones from 0 to {rank - 1}.")

    @staticmethod
    @lru_cache(maxsize=1024)
    def parse(text: str) -> Layout:
        """From `#xegpu.layout<...>`, `#xegpu.slice<...>` or `#xegpu.sg_map<...>`, or only a layout's fields."""
        inner, slices = text.strip(), list[Shape]()
        while len(slices) < 8 and (
            found := re.fullmatch(rf"(?s)#xegpu\.slice<\s*(.*),\s*dims\s*=\s*{_LIST}\s*>", inner)
        ):
            inner, slices = found[1].strip(), [_numbers(found[2]), *slices]
        found, given = re.fullmatch(r"(?s)#xegpu\.(layout|sg_map)<(.*)>", inner), dict[str, Shape]()
        body, entry = found[2] if found else inner, rf"\s*(\w+)\s*=\s*{_LIST}\s*"
        if not re.fullmatch(rf"(?:{entry}(?:,{entry})*)?", body):
            example = "#xegpu.layout<lane_layout = [1, 16], lane_data = [1, 1]>"
            raise ShardingError(f'Cannot read the layout "{text[:200]}". Write it as in {example}.')
        known = [*_FIELDS, *_OLDER] if not found else list(_OLDER) if found[1] == "sg_map" else list(_FIELDS)
        for name, numbers in re.findall(entry, body):
            if name not in known or given.setdefault(_OLDER.get(name, name), value := _numbers(numbers)) is not value:
                raise ShardingError(
                    f"the layout cannot have {name} here. Give each of {', '.join(known)} at most once."
                    + suggestion(name, set(known) - {name})
                )
        layout = Layout(**given)
        if found and found[1] == "sg_map" and (len(given), layout.rank) != (2, 2):
            raise ShardingError("an sg_map needs wi_layout and wi_data, with 2 entries each.")
        for dims in slices:
            layout = layout.slice(dims)
        return layout

    def slice(self, dims: Sequence[int]) -> Layout:
        """That of a vector that lacks `dims`, as the result of a reduction does."""
        if len(set(dims) & set(range(self.rank))) < len(dims):
            raise ShardingError(f"a slice has dims {list(dims)}. Give different ones from 0 to {self.rank - 1}.")
        return replace(self, sliced=tuple(sorted([*self.sliced, *(self.dims[d] for d in dims)])))

    @property
    def dims(self) -> list[int]:
        """Those of the fields that a vector has."""
        return [d for d in range(len(self.sg_layout or self.inst_data or self.lane_layout)) if d not in self.sliced]

    @property
    def rank(self) -> int:
        return len(self.dims)

    def __str__(self) -> str:
        text = f"#xegpu.layout<{', '.join(f'{n} = {list(v)}' for n in _FIELDS if (v := getattr(self, n)))}>"
        return f"#xegpu.slice<{text}, dims = {list(self.sliced)}>" if self.sliced else text

    def __repr__(self) -> str:
        return f"Layout.parse({str(self)!r})"

    def to_sg_map(self) -> str:
        """In the older spelling, which has only lanes in row-major order, and two entries even for one dimension."""
        plain = Layout(lane_layout=self.lane_layout or (1,), lane_data=self.lane_data)
        if replace(self, order=()) != plain or self.order not in ((), (0,), (1, 0)) or self.rank > 2:
            raise ShardingError(f"An sg_map cannot say {self}. Keep only lane_layout and lane_data, of rank 1 or 2.")
        grid, data = ([1, *part][-2:] for part in (self.lane_layout, self.lane_data or (1, 1)))
        return f"#xegpu.sg_map<wi_layout = {grid}, wi_data = {data}>"

    def has(self, level: str) -> bool:
        return bool(getattr(self, LEVELS[level][0] or "inst_data"))

    def without(self, level: str) -> Layout | None:
        left: dict[str, Any] = {name: getattr(self, name) for name in _FIELDS if name not in LEVELS[level]}
        if not (left.get("sg_layout") or left.get("lane_layout")):
            del left["order"]
        return Layout(**left, sliced=self.sliced) if any(left.values()) else None

    def on(self, shape: Sequence[int]) -> Layout:
        """An sg_map has two entries even for one dimension, and then the first are 1."""
        older = (len(shape), self.rank) == (1, 2) and self.without("lane") is None and not self.sliced
        unit = older and self.lane_layout[0] == (self.lane_data or (1,))[0] == 1
        return Layout(lane_layout=self.lane_layout[1:], lane_data=self.lane_data[1:]) if unit else self

    def level(self, level: str, shape: Shape) -> Level:
        grid, data = (getattr(self, name, ()) for name in LEVELS[level])
        ones = (1,) * (self.rank + len(self.sliced))
        if level == "subgroup" and grid and not data:
            sizes = dict(zip(self.dims, shape, strict=True))
            data = tuple(max(sizes.get(d, 1) // n, 1) for d, n in enumerate(grid))
        return Level.of(shape, grid or ones, data or (ones if grid else (0,) * len(ones)), self.order, self.sliced)

    def check(self, shape: Sequence[int]) -> None:
        """Raise a `ShardingError` unless each level divides the one above."""
        own, tile, above = self.on(shape), tuple(shape), "the tile"
        if own.rank != len(tile) or min(tile, default=1) < 1:
            raise ShardingError(f"the layout has rank {own.rank}, and the tile is {list(tile)}. Make them agree.")
        for level, names in LEVELS.items():
            if not own.has(level):
                continue
            grid, data = (
                [part[d] for d in own.dims] if (part := getattr(own, n, ())) else [1] * len(tile) for n in names
            )
            units = [n * size for n, size in zip(grid, data, strict=True)]
            dealt = all(size % unit == 0 for size, unit in zip(tile, units, strict=True))
            shared = all(size % d == unit % size == 0 for size, d, unit in zip(tile, data, units, strict=True))
            if not (dealt or (shared and level == "subgroup")):
                said = " x ".join(
                    f"{n} {part}" for n, part in zip(names, (grid, data), strict=True) if getattr(own, n, ())
                )
                also = ", or else share it in every dimension" * (level == "subgroup")
                raise ShardingError(f"{said} covers {units}, which must divide {above}, {list(tile)}{also}.")
            tile, above = own.level(level, tile).block, names[1]

    def _table(self, shape: Shape, subgroup: int) -> np.ndarray:
        """For each lane, the row-major numbers of its elements."""
        own, numbers = self.on(shape), np.arange(math.prod(shape)).reshape(1, *shape)
        for name in ("subgroup", "inst"):
            level = own.level(name, numbers.shape[1:])
            mine = [cut.held(np.array(subgroup)).reshape(cut.rounds, cut.data) for cut in level.cuts]
            picks = (np.ix_(*(rows[k] for rows, k in zip(mine, block, strict=True))) for block in level.blocks())
            numbers = np.stack([numbers[:, *pick] for pick in picks], 1).reshape(-1, *level.block)
        table = own.level("lane", numbers.shape[1:]).table()
        return numbers.reshape(len(numbers), -1)[:, table].swapaxes(0, 1).reshape(len(table), -1)

    @property
    def subgroups(self) -> int:
        return math.prod(self.sg_layout)

    @property
    def lanes(self) -> int:
        return math.prod(self.lane_layout)

    def held(self, shape: Sequence[int], subgroup: int = 0, lane: int = 0) -> list[Shape]:
        """The elements that a lane holds, slot by slot. Without lanes in the layout, lane 0 has all of a subgroup's."""
        self.check(shape)
        if not (0 <= subgroup < self.subgroups and 0 <= lane < self.lanes):
            raise ShardingError(f"The layout has {self.subgroups} subgroups of {self.lanes} lanes. Count them from 0.")
        return list(
            map(tuple, np.transpose(np.unravel_index(self._table(tuple(shape), subgroup)[lane], shape)).tolist())
        )

    def owners(self, element: Sequence[int], shape: Sequence[int]) -> list[Owner]:
        """All that hold an element of a tile of `shape`. There are several where blocks are shared."""
        self.check(shape)
        _check_inside(element, shape)
        number, origin = np.ravel_multi_index(tuple(element), shape), (0,) * len(shape)
        found = (np.argwhere(self._table(tuple(shape), s) == number).tolist() for s in range(self.subgroups))
        return [Owner(s, lane, slot, 0, origin) for s, places in enumerate(found) for lane, slot in places]

    def follow(
        self, element: Sequence[int], shape: Sequence[int], sharding: Sharding, tile: Sequence[int]
    ) -> list[Owner]:
        """The owners of an element of a whole tensor of `shape`. A device works through its part in tiles of `tile`."""
        self.check(tile)
        _check_inside(element, shape)
        _check_inside([0] * len(shape), tile)
        mesh, dims = sharding.mesh, sharding.with_rank(len(shape)).dims
        numbers, within = np.divmod(element, sharding.tile_shape(shape))
        places = np.flatnonzero(
            np.all([mesh.tile_numbers(axes) == n for axes, n in zip(dims, numbers, strict=True)], 0)
        )
        which, inside = (tuple(part.tolist()) for part in np.divmod(within, tile))
        devices, owners = np.take(mesh.device_ids or range(mesh.size), places).tolist(), self.owners(inside, tile)
        return [owner._replace(device=device, tile=which) for device in devices for owner in owners]


def _numbers(text: str) -> Shape:
    return tuple(map(int, text.split(",")))


def _check_inside(element: Sequence[int], shape: Sequence[int]) -> None:
    if len(element) != len(shape) or not all(0 <= i < n for i, n in zip(element, shape, strict=True)):
        raise ShardingError(f"The element {list(element)} is not one of the shape {list(shape)}. Count from 0.")
