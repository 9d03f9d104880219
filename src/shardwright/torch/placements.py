"""Between DTensor's placements and shardings.

DTensor gives each mesh axis a placement; a sharding gives each dimension its axes. On the mesh `x=2, y=4`, the
placements `(Shard(1), Partial("max"))` of a matrix are the sharding `_, x; max y`.
"""

from __future__ import annotations

from collections.abc import Sequence

from jax.sharding import NamedSharding
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Axes, Mesh, Sharding, count

_REDUCTIONS = ("sum", "product", "max", "min")  # those that both have


def from_placements(placements: Sequence[Placement], mesh: object, shape: Sequence[int]) -> Sharding:
    """The sharding of a tensor. `mesh` is anything that `sw.jit` takes, or a `DeviceMesh` with named dimensions."""
    own_mesh = _from_device_mesh(mesh) if hasattr(mesh, "mesh_dim_names") else Mesh.of(mesh)
    if len(placements) != len(own_mesh.names):
        raise ShardingError(f"There are {len(placements)} placements for the mesh {own_mesh}. Give one for each axis.")
    rank = len(shape)
    dims: list[Axes] = [()] * rank
    partial: Axes = ()
    reduction = "sum"
    for name, placement in zip(own_mesh.names, placements, strict=True):
        axis = own_mesh.axis(name)
        allowed_reductions = (reduction,) if partial else _REDUCTIONS  # A sharding has only one.
        # Subclasses of Shard and Partial mean something else.
        if type(placement) is Shard and -rank <= placement.dim < rank:
            if axis.size > 1:
                dims[placement.dim] += (axis,)
        elif type(placement) is Partial and placement.reduce_op in allowed_reductions:
            partial += (axis,)
            reduction = placement.reduce_op
        elif not isinstance(placement, Replicate):
            raise ShardingError(
                f'The placement {placement!r} on axis "{name}" has no sharding for a tensor of rank {rank}. '
                f"Use Shard, Replicate, or Partial with one of {', '.join(_REDUCTIONS)}."
            )
    _check_same_tiles(dims, shape)
    return Sharding(own_mesh, tuple(dims), partial, reduction)


def to_placements(sharding: Sharding | NamedSharding, shape: Sequence[int]) -> tuple[Placement, ...]:
    """The placement of a tensor on each axis of the sharding's mesh."""
    if not isinstance(sharding, Sharding):
        sharding = Sharding.from_named(sharding)
    sharding = sharding.with_rank(len(shape))
    has_sub_axes = any(axis.size < axis.full for axis in sharding.axes)
    if has_sub_axes or not all(map(_is_in_mesh_order, sharding.dims)) or sharding.reduction not in _REDUCTIONS:
        raise ShardingError(f'Placements cannot say "{sharding}". Use whole axes, in the order of the mesh.')
    _check_same_tiles(sharding.dims, shape)
    placements: dict[str, Placement] = {name: Replicate() for name in sharding.mesh.names}
    for dim, axes in enumerate(sharding.dims):
        for axis in axes:
            placements[axis.name] = Shard(dim)
    for axis in sharding.partial:
        placements[axis.name] = Partial(sharding.reduction)
    return tuple(placements.values())


def _from_device_mesh(mesh: DeviceMesh) -> Mesh:
    names = tuple(mesh.mesh_dim_names or ())
    return Mesh(names, tuple(mesh.shape), device_ids=tuple(mesh.mesh.flatten().tolist()))


def _is_in_mesh_order(axes: Axes) -> bool:
    return list(axes) == sorted(axes, key=lambda axis: -axis.stride)


def _check_same_tiles(dims: Sequence[Axes], shape: Sequence[int]) -> None:
    """Refuse a shape that DTensor would cut otherwise than a sharding does."""
    for dim, (axes, size) in enumerate(zip(dims, shape, strict=True)):
        if len(axes) > 1 and size % count(axes):
            raise ShardingError(
                f"Dimension {dim} of size {size} is split unevenly by several axes. DTensor chunks by each in turn, "
                f"which gives other tiles. Pad it to a multiple of {count(axes)}."
            )
