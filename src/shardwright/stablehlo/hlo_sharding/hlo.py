"""XLA's HloSharding as an immutable value, normalised as XLA's parser does.

>>> print(HloSharding.parse("{devices=[2,4]<=[2,2,2]T(1,2,0) last_tile_dims={replicated}}"))
{devices=[2,4]<=[2,2,2]T(1,0,2) last_tile_dim_replicate}
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Axes, Mesh, Sharding, count
from shardwright.stablehlo.hlo_sharding.digits import iota_of
from shardwright.stablehlo.hlo_sharding.named import Named, spell_iota

SUBGROUPS = ("manual", "unreduced", "replicated")  # in the order in which XLA keeps them
MAX_RANK = 60


@dataclass(frozen=True, repr=False)
class HloSharding:
    """Make one with `parse`, `from_proto` or `from_sharding`. Metadata and spelling do not count in comparisons.

    Attributes:
        kind: "replicated", "maximal", "manual", "unknown", "unreduced", "tiled", "named" or "tuple".
        tiles: how many tiles each dimension has, and then the size of each of the `subgroups`.
        devices: in row-major order over `tiles`. A maximal sharding has one.
        elements: those of a tuple.
        shard_group: such as ("shard_as", 3).
        metadata: serialised OpMetadata messages.
    """

    kind: str = "replicated"
    tiles: tuple[int, ...] = ()
    devices: tuple[int, ...] = ()
    subgroups: tuple[str, ...] = ()
    elements: tuple[HloSharding, ...] = ()
    shard_group: tuple[str, int] | None = None
    metadata: tuple[bytes, ...] = field(default=(), compare=False)
    _named: Named | None = None
    _compact: bool = field(default=True, compare=False)

    @staticmethod
    def parse(text: str) -> HloSharding:
        from shardwright.stablehlo.hlo_sharding.text import parse

        return parse(text)

    @staticmethod
    def from_proto(serialised: bytes) -> HloSharding:
        """From the bytes of an OpSharding message."""
        from shardwright.stablehlo.hlo_sharding.proto import decoded

        return decoded(serialised)

    def to_proto(self) -> bytes:
        from shardwright.stablehlo.hlo_sharding.proto import encoded

        return encoded(self)

    @staticmethod
    def from_sharding(sharding: Any, rank: int | None = None) -> HloSharding:
        """From a `sw.Sharding`, or a `NamedSharding`, whose devices count as positions in its mesh, as in JAX."""
        if not isinstance(sharding, Sharding):
            sharding = Sharding.from_spec(sharding.spec, sharding.mesh.abstract_mesh)
        if sharding.reduction != "sum":
            raise ShardingError(f'An HloSharding cannot say "{sharding}": what is unreduced is a sum. Reduce it first.')
        dims = sharding.with_rank(len(sharding.dims) if rank is None else rank).dims
        return on_axes(sharding.mesh, dims, {"unreduced": sharding.partial})

    def to_sharding(self, mesh: Any = None, rank: int | None = None) -> Sharding:
        """The same tiles on `mesh`, or else on a mesh made to fit. Unless it is tiled, it needs `mesh` and `rank`."""
        from shardwright.stablehlo.hlo_sharding.meshes import on_mesh

        return on_mesh(self, mesh, rank)

    @property
    def rank(self) -> int:
        return len(self._named.dims) if self._named else len(self.tiles) - len(self.subgroups)

    def __str__(self) -> str:
        text = str(self._named or self.kind)
        if self.kind == "tuple":
            text = ", ".join(map(str, self.elements))
        elif self.kind == "maximal":
            text += f" device={self.devices[0]}"
        elif self.kind == "tiled":
            iota = self._compact and iota_of(self.devices)
            devices = f"<={spell_iota(*iota)}" if iota else ",".join(map(str, self.devices))
            text = f"devices=[{','.join(map(str, self.tiles))}]{devices}"
            if self.subgroups:
                copies = self.subgroups == ("replicated",)
                text += " last_tile_dim_replicate" if copies else f" last_tile_dims={{{', '.join(self.subgroups)}}}"
        return "{" + text + (" {} {}".format(*self.shard_group) if self.shard_group else "") + "}"

    def __repr__(self) -> str:
        return f"HloSharding.parse({str(self)!r})"


def checked(tiles: Sequence[int], devices: Sequence[int], subgroups: Sequence[str], compact: bool) -> HloSharding:
    """A tiled sharding from outside."""
    if not 0 < len(tiles) <= MAX_RANK or min(tiles) < 1 or len(subgroups) > len(tiles):
        raise ShardingError(f"give 1 to {MAX_RANK} positive tile counts, with one for each of last_tile_dims.")
    if math.prod(tiles) != len(devices):
        raise ShardingError(f"{math.prod(tiles)} tiles need as many devices, but {len(devices)} are listed.")
    if len(set(devices)) < len(devices) or min(devices) < 0:
        raise ShardingError("a device is negative or is listed twice. List each once.")
    if stray := set(subgroups) - set(SUBGROUPS):
        raise ShardingError(f"{stray.pop()} is no kind of subgroup. Use {', '.join(SUBGROUPS)}.")
    if not subgroups:
        return HloSharding("tiled", tuple(tiles), tuple(devices), _compact=compact)
    return replace(tiled(np.reshape(devices, tiles), subgroups), _compact=compact)


def tiled(grid: np.ndarray, subgroups: Sequence[str] = ()) -> HloSharding:
    """From an array of devices, whose last dimensions are the `subgroups`. They may repeat and come in any order."""
    rank = grid.ndim - len(subgroups)
    dims = {kind: [rank + i for i, own in enumerate(subgroups) if own == kind] for kind in SUBGROUPS}
    sizes = {kind: size for kind in SUBGROUPS if (size := math.prod(grid.shape[d] for d in dims[kind])) > 1}
    if math.prod(grid.shape[:rank]) == 1 and len(sizes) < 2:
        return HloSharding(next(iter(sizes), "replicated"))
    grid = grid.transpose(*range(rank), *chain(*dims.values())).reshape(*grid.shape[:rank], *sizes.values())
    grid = np.sort(grid) if "replicated" in sizes else grid
    return HloSharding("tiled", grid.shape, tuple(grid.ravel().tolist()), tuple(sizes))


def on_axes(mesh: Mesh, dims: Sequence[Axes], subgroups: Mapping[str, Axes]) -> HloSharding:
    """The mesh's other axes replicate."""
    columns = [*dims, *subgroups.values()]
    keys = [mesh.tile_numbers(axes) for axes in reversed(columns)]
    order = np.lexsort([np.arange(mesh.size), *keys])
    devices = np.take(mesh.device_ids, order) if mesh.device_ids else order
    return tiled(devices.reshape(*map(count, columns), -1), [*subgroups, "replicated"])


def unnamed(sharding: HloSharding) -> HloSharding:
    """The named form as one of the others."""
    if not (named := sharding._named):
        return sharding
    if named.device is not None:
        return HloSharding("maximal", devices=(named.device,))
    return on_axes(named.mesh, named.dims, {"unreduced": named.roles[1], "manual": named.roles[2]})


def grid_of(sharding: HloSharding, what: str = "This") -> np.ndarray:
    if sharding.kind != "tiled":
        raise ShardingError(f"{what} needs a tiled sharding, not {sharding}.")
    return np.reshape(sharding.devices, sharding.tiles)


def given(sharding: HloSharding | str) -> HloSharding:
    """What the utilities take."""
    return unnamed(sharding if isinstance(sharding, HloSharding) else HloSharding.parse(sharding))


def check_rank(sharding: HloSharding, rank: int) -> None:
    if sharding.kind == "tiled" and sharding.rank != rank:
        raise ShardingError(f"{sharding} is for {sharding.rank} dimensions, and the array has {rank}. Make them agree.")
