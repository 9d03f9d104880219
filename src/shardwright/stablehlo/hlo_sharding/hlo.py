"""XLA's HloSharding as an immutable value, normalised as XLA's parser does.

The public class shows only what users may rely on. The work is done on a `ShardingRecord` with the same data, which
`to_record` and `from_record` convert to and from.

>>> print(HloSharding.parse("{devices=[2,4]<=[2,2,2]T(1,2,0) last_tile_dims={replicated}}"))
{devices=[2,4]<=[2,2,2]T(1,0,2) last_tile_dim_replicate}
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shardwright.core.sharding import Sharding
from shardwright.stablehlo.hlo_sharding.meshes import from_mesh_sharding, to_mesh_sharding
from shardwright.stablehlo.hlo_sharding.named import NamedForm
from shardwright.stablehlo.hlo_sharding.record import ShardingRecord
from shardwright.stablehlo.hlo_sharding.text import parse

if TYPE_CHECKING:
    from jax.sharding import NamedSharding


@dataclass(frozen=True, repr=False)
class HloSharding:
    """Make one with `parse`, `from_proto` or `from_sharding`. Metadata and spelling do not count in comparisons.

    Attributes:
        kind: "replicated", "maximal", "manual", "unknown", "unreduced", "tiled", "named" or "tuple".
        tiles: how many tiles each dimension has, and then the size of each of the `subgroups`.
        devices: in row-major order over `tiles`. A maximal sharding has one.
        subgroups: how the devices that share a tile hold it: "manual", "unreduced" or "replicated", in that order.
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
    _named: NamedForm | None = None
    _as_iota: bool = field(default=True, compare=False)

    @staticmethod
    def parse(text: str) -> HloSharding:
        """From text such as "{devices=[2,4]<=[8]}"."""
        return from_record(parse(text))

    @staticmethod
    def from_proto(serialised: bytes) -> HloSharding:
        """From the bytes of an OpSharding message."""
        from shardwright.stablehlo.hlo_sharding.proto import decode  # It loads protobuf.

        return from_record(decode(serialised))

    def to_proto(self) -> bytes:
        """The bytes of an OpSharding message."""
        from shardwright.stablehlo.hlo_sharding.proto import encode  # It loads protobuf.

        return encode(to_record(self))

    @staticmethod
    def from_sharding(sharding: Sharding | NamedSharding, rank: int | None = None) -> HloSharding:
        """From a `sw.Sharding`, or a `NamedSharding`, whose devices count as positions in its mesh, as in JAX."""
        if not isinstance(sharding, Sharding):
            sharding = Sharding.from_spec(sharding.spec, sharding.mesh.abstract_mesh)
        return from_record(from_mesh_sharding(sharding, rank))

    def to_sharding(self, mesh: object = None, rank: int | None = None) -> Sharding:
        """The same tiles on `mesh`, or else on a mesh made to fit. Unless it is tiled, it needs `mesh` and `rank`."""
        return to_mesh_sharding(to_record(self), mesh, rank)

    @property
    def rank(self) -> int:
        """That of the array. It is 0 for the kinds that do not say."""
        return to_record(self).rank

    def __str__(self) -> str:
        return str(to_record(self))

    def __repr__(self) -> str:
        return f"HloSharding.parse({str(self)!r})"


def to_record(sharding: HloSharding) -> ShardingRecord:
    return ShardingRecord(
        kind=sharding.kind,
        tiles=sharding.tiles,
        devices=sharding.devices,
        subgroups=sharding.subgroups,
        elements=tuple(map(to_record, sharding.elements)),
        shard_group=sharding.shard_group,
        metadata=sharding.metadata,
        named=sharding._named,
        as_iota=sharding._as_iota,
    )


def from_record(record: ShardingRecord) -> HloSharding:
    return HloSharding(
        kind=record.kind,
        tiles=record.tiles,
        devices=record.devices,
        subgroups=record.subgroups,
        elements=tuple(map(from_record, record.elements)),
        shard_group=record.shard_group,
        metadata=record.metadata,
        _named=record.named,
        _as_iota=record.as_iota,
    )
