"""Between an HloSharding's record and a sharding on a mesh.

>>> record = ShardingRecord("tiled", tiles=(2, 3), devices=(0, 2, 4, 1, 3, 5))
>>> to_mesh_sharding(record)
Sharding.parse('axis_1, axis_0', 'axis_0=3, axis_1=2')
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Axes, Axis, Mesh, Sharding
from shardwright.stablehlo.hlo_sharding.iota import find_digits
from shardwright.stablehlo.hlo_sharding.normalize import from_axes, without_names
from shardwright.stablehlo.hlo_sharding.record import ShardingRecord

_ORDERS_TRIED = 16  # of the devices, for a mesh that is to fit many shardings


def from_mesh_sharding(sharding: Sharding, rank: int | None = None) -> ShardingRecord:
    if sharding.reduction != "sum":
        raise ShardingError(f'An HloSharding cannot say "{sharding}": what is unreduced is a sum. Reduce it first.')
    if rank is not None:
        sharding = sharding.with_rank(rank)
    return from_axes(sharding.mesh, sharding.dims, {"unreduced": sharding.partial})


def to_mesh_sharding(sharding: ShardingRecord, mesh: object = None, rank: int | None = None) -> Sharding:
    """The same tiles on `mesh`, which is anything that `Mesh.of` takes, or else on a mesh made to fit."""
    plain = without_names(sharding)
    if plain.kind not in ("tiled", "replicated", "unreduced") or "manual" in plain.subgroups:
        raise ShardingError(f"A mesh sharding cannot say {sharding}: it is tiled, replicated or a partial sum.")
    # XLA numbers devices by their position in a JAX mesh, so its own numbers are left behind.
    target = _own_mesh(sharding) if mesh is None else Mesh.of(getattr(mesh, "abstract_mesh", mesh))
    if plain.kind != "tiled":
        whole_dims = ((),) * (sharding.rank if rank is None else rank)
        return Sharding(target, whole_dims, partial=target.axes if plain.kind == "unreduced" else ())
    if rank is not None:
        plain.check_rank(rank)
    axes = grid_axes(plain, target)
    if axes is None:
        raise ShardingError(
            f"No axes of the mesh {target} order its devices as {sharding} does. Give a mesh that fits, or none."
        )
    return Sharding(target, tuple(axes[: plain.rank]), partial=sum(axes[plain.rank :], ()))


def mesh_for(shardings: Iterable[ShardingRecord]) -> Mesh | None:
    """The coarsest mesh that has an axis wherever one of the shardings cuts the devices. None if none is tiled.

    Its devices are in the order that suits most of them. Manual code counts devices itself, so that keeps their order.
    """
    uses = Counter(shardings)
    tiled = [sharding for sharding in uses if without_names(sharding).kind == "tiled"]
    if not tiled:
        return None
    first = tiled[0]
    if first.named:
        return first.named.mesh
    line = Mesh(("x",), (len(first.devices),))
    if not any(without_names(sharding).is_manual for sharding in uses):
        common = [sharding for sharding, _ in uses.most_common(_ORDERS_TRIED) if len(sharding.devices) == line.size]
        orders = [line, *(replace(line, device_ids=sharding.devices) for sharding in common)]
        line = max(
            orders, key=lambda order: sum(uses[s] for s in tiled if grid_axes(without_names(s), order) is not None)
        )

    cuts = {1, line.size}  # the strides at which one axis must end and the next begin
    for sharding in tiled:
        for axis in chain.from_iterable(grid_axes(without_names(sharding), line) or ()):
            cuts |= {axis.stride, axis.stride * axis.size}
    neighbours = list(pairwise(sorted(cuts, reverse=True)))
    if any(major % minor for major, minor in neighbours):
        return line  # No one grid has all the cuts. Each sharding can still take sub-axes of the line.
    sizes = tuple(major // minor for major, minor in neighbours) or (1,)
    names = tuple(f"axis_{i}" for i in range(len(sizes)))
    return Mesh(names, sizes, line.device_ids)


def _own_mesh(sharding: ShardingRecord) -> Mesh:
    mesh = sharding.named.mesh if sharding.named else mesh_for([sharding])
    if mesh is None:
        raise ShardingError(f"{sharding} does not say how many devices there are. Give a mesh.")
    return mesh


def grid_axes(sharding: ShardingRecord, mesh: Mesh) -> list[Axes] | None:
    """The mesh's axes along each dimension of a tiled sharding's grid, but for the copies. None if it has no such."""
    mesh_devices = mesh.device_ids or range(mesh.size)
    places = {device: place for place, device in enumerate(sharding.devices)}
    if places.keys() != set(mesh_devices):
        return None
    coordinates = np.unravel_index([places[device] for device in mesh_devices], sharding.tiles)
    found = []
    for numbers in coordinates[: sharding.rank + len(sharding.distinct_subgroups)]:
        axes = _axes_that_count(numbers, mesh)
        if axes is None:
            return None
        found.append(axes)
    return found


def _axes_that_count(numbers: np.ndarray, mesh: Mesh) -> Axes | None:
    """The axes for which `mesh.tile_numbers(axes)` are `numbers`, or None."""
    digits = find_digits(numbers)
    if digits is None:
        return None
    axes: Axes = ()
    for size, stride in digits:
        adopted = mesh.adopt(Axis(name="", pre=1, size=size, stride=stride, full=size))
        if adopted is None:
            return None
        axes += adopted
    return axes
