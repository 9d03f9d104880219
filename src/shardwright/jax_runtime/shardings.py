"""A `Sharding` as JAX's own objects."""

from __future__ import annotations

from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Sharding


def to_spec(sharding: Sharding) -> PartitionSpec:
    if any(axis.size != axis.full for axis in sharding.axes) or sharding.reduction != "sum":
        raise ShardingError(f'A PartitionSpec cannot say "{sharding}": it has only whole axes and partial sums.')
    entries = [tuple(axis.name for axis in axes) or None for axes in sharding.dims]
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries, unreduced=frozenset(axis.name for axis in sharding.partial))


def to_named(sharding: Sharding, mesh: Mesh | AbstractMesh | None) -> NamedSharding:
    """Without `mesh`, on an abstract one that is like the sharding's own."""
    if mesh is None:
        axis_type = AxisType.Explicit if sharding.partial else AxisType.Auto  # Only explicit axes can be unreduced.
        mesh = AbstractMesh(sharding.mesh.sizes, sharding.mesh.names, (axis_type,) * len(sharding.mesh.names))
    return NamedSharding(mesh, to_spec(sharding))
