"""The plain data of an HloSharding, on which everything below the public class works.

A tiled sharding is a *grid* of devices. It has a dimension for each of the array's, along which devices hold different
tiles, and then one for each *subgroup*. Along a subgroup, devices hold the same tile: as copies ("replicated"), as the
terms of a sum ("unreduced"), or each with values of its own, inside a `shard_map` ("manual").

>>> print(ShardingRecord("tiled", tiles=(2, 2), devices=(0, 2, 1, 3), subgroups=("replicated",)))
{devices=[2,2]<=[2,2]T(1,0) last_tile_dim_replicate}
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.stablehlo.hlo_sharding.iota import Iota, join_numbers
from shardwright.stablehlo.hlo_sharding.named import NamedForm


@dataclass(frozen=True)
class ShardingRecord:
    """It has the fields of `HloSharding`, which describes them, and two more.

    Attributes:
        named: all that a sharding of the kind "named" says.
        as_iota: whether to write `devices` as a range, where they are one.
    """

    kind: str = "replicated"
    tiles: tuple[int, ...] = ()
    devices: tuple[int, ...] = ()
    subgroups: tuple[str, ...] = ()
    elements: tuple[ShardingRecord, ...] = ()
    shard_group: tuple[str, int] | None = None
    metadata: tuple[bytes, ...] = field(default=(), compare=False)
    named: NamedForm | None = None
    as_iota: bool = field(default=True, compare=False)

    @property
    def rank(self) -> int:
        """That of the array. It is 0 for the kinds that do not say."""
        return len(self.named.dims) if self.named else len(self.tiles) - len(self.subgroups)

    @property
    def tile_count(self) -> int:
        """Into how many tiles the grid cuts the array."""
        return math.prod(self.tiles[: self.rank])

    @property
    def grid(self) -> np.ndarray:
        """The devices of a tiled sharding, as an array."""
        return np.reshape(self.devices, self.tiles)

    @property
    def distinct_subgroups(self) -> tuple[str, ...]:
        """The subgroups whose devices hold different values. The replicated one, which is left out, always is last."""
        return tuple(kind for kind in self.subgroups if kind != "replicated")

    @property
    def is_manual(self) -> bool:
        """Along all devices, or along a subgroup. The named form says that in its own way."""
        return "manual" in (self.kind, *self.subgroups)

    @property
    def open_dims(self) -> frozenset[int]:
        """The dimensions that may be split further. Only the named form has any."""
        return self.named.open_dims if self.named else frozenset()

    @property
    def leaves(self) -> tuple[ShardingRecord, ...]:
        """The elements of a tuple, or else the sharding itself."""
        return self.elements if self.kind == "tuple" else (self,)

    @property
    def iota(self) -> Iota | None:
        """The devices, if they are to be written as a range."""
        return Iota.of(self.devices) if self.kind == "tiled" and self.as_iota else None

    def check_rank(self, rank: int) -> None:
        """Refuse a tiled sharding that does not suit an array of this rank."""
        if self.kind == "tiled" and self.rank != rank:
            raise ShardingError(f"{self} is for {self.rank} dimensions, and the array has {rank}. Make them agree.")

    def __str__(self) -> str:
        text = self._format_placement()
        if self.shard_group:
            how, number = self.shard_group
            text += f" {how} {number}"
        return "{" + text + "}"

    def _format_placement(self) -> str:
        if self.kind == "tuple":
            return ", ".join(map(str, self.elements))
        if self.kind == "maximal":
            return f"maximal device={self.devices[0]}"
        if self.kind == "tiled":
            return self._format_grid()
        return str(self.named or self.kind)

    def _format_grid(self) -> str:
        iota = self.iota
        devices = f"<={iota}" if iota else join_numbers(self.devices)
        text = f"devices=[{join_numbers(self.tiles)}]{devices}"
        if self.subgroups == ("replicated",):
            text += " last_tile_dim_replicate"
        elif self.subgroups:
            text += " last_tile_dims={" + ", ".join(self.subgroups) + "}"
        return text
