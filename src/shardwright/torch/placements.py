"""DTensor gives each mesh axis a placement; a sharding gives each dimension its axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Axes, Mesh, Sharding, count

_REDUCTIONS = ("sum", "product", "max", "min")


def _check(dims: Sequence[Axes], shape: Sequence[int]) -> None:
    for d, (axes, size) in enumerate(zip(dims, shape, strict=True)):
        if len(axes) > 1 and size % count(axes):
            raise ShardingError(
                f"Dimension {d} of size {size} is split unevenly by several axes. DTensor chunks by each in turn, "
                f"which gives other tiles. Pad it to a multiple of {count(axes)}."
            )


def from_placements(placements: Sequence[Placement], mesh: Any, shape: Sequence[int]) -> Sharding:
    """`mesh` is anything that `sw.jit` takes, or a `DeviceMesh` with named dimensions."""
    if hasattr(mesh, "mesh_dim_names"):
        mesh = Mesh(tuple(mesh.mesh_dim_names or ()), tuple(mesh.shape), tuple(mesh.mesh.flatten().tolist()))
    mesh = Mesh.of(mesh)
    if len(placements) != len(mesh.names):
        raise ShardingError(f"There are {len(placements)} placements for the mesh {mesh}. Give one for each axis.")
    dims: list[Axes] = [()] * len(shape)
    partial, reductions = [], set[str]()
    for axis, placement in zip(map(mesh.axis, mesh.names), placements, strict=True):
        if type(placement) is Shard and -len(shape) <= placement.dim < len(shape):
            dims[placement.dim] += (axis,) * (axis.size > 1)
        elif type(placement) is Partial and placement.reduce_op in _REDUCTIONS and reductions <= {placement.reduce_op}:
            partial.append(axis)
            reductions.add(placement.reduce_op)
        elif not isinstance(placement, Replicate):
            raise ShardingError(
                f'The placement {placement!r} on axis "{axis.name}" has no sharding for a tensor of rank {len(shape)}. '
                f"Use Shard, Replicate, or Partial with one of {', '.join(_REDUCTIONS)}."
            )
    _check(dims, shape)
    return Sharding(mesh, tuple(dims), tuple(partial), *reductions)


def to_placements(sharding: Any, shape: Sequence[int]) -> tuple[Placement, ...]:
    """For a `sw.Sharding` or a `NamedSharding`."""
    sharding = (sharding if isinstance(sharding, Sharding) else Sharding.from_named(sharding)).with_rank(len(shape))
    ordered = all(list(axes) == sorted(axes, key=lambda axis: -axis.stride) for axes in sharding.dims)
    if not ordered or any(axis.size < axis.full for axis in sharding.axes) or sharding.reduction not in _REDUCTIONS:
        raise ShardingError(f'Placements cannot say "{sharding}". Use whole axes, in the order of the mesh.')
    _check(sharding.dims, shape)
    found: dict[str, Placement] = {axis.name: Shard(d) for d, axes in enumerate(sharding.dims) for axis in axes}
    found |= {axis.name: Partial(sharding.reduction) for axis in sharding.partial}
    return tuple(found.get(name, Replicate()) for name in sharding.mesh.names)
