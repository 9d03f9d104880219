"""An HloSharding as a sharding on a mesh."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Axes, Axis, Mesh, Sharding
from shardwright.stablehlo.hlo_sharding.digits import digits
from shardwright.stablehlo.hlo_sharding.hlo import HloSharding, check_rank, unnamed


def mesh_for(shardings: Iterable[HloSharding]) -> Mesh | None:
    """The coarsest that has an axis wherever one of them cuts the devices. None if none is tiled."""
    found = [s for s in shardings if unnamed(s).kind == "tiled"]
    if not found or found[0]._named:
        return found[0]._named.mesh if found and found[0]._named else None
    line, ends = Mesh(("x",), (len(found[0].devices),)), {1, len(found[0].devices)}
    order = found[0].devices if _columns(found[0], line) is None else None
    line = replace(line, device_ids=order)
    for sharding in found:
        axes = sum(_columns(unnamed(sharding), line) or (), ())
        ends |= {end for axis in axes for end in (axis.stride, axis.stride * axis.size)}
    if any(high % low for low, high in pairwise(sorted(ends))):
        return line
    sizes = tuple(high // low for high, low in pairwise(sorted(ends, reverse=True))) or (1,)
    return Mesh(tuple(f"axis_{i}" for i in range(len(sizes))), sizes, order)


def _columns(sharding: HloSharding, mesh: Mesh) -> list[Axes] | None:
    """The axes that number the tiles of each dimension, and the members of each subgroup that is not one of copies."""
    ids, places = mesh.device_ids or range(mesh.size), {device: i for i, device in enumerate(sharding.devices)}
    if places.keys() != set(ids):
        return None
    numbers, columns = np.unravel_index([places[device] for device in ids], sharding.tiles), []
    for own in numbers[: len(numbers) - ("replicated" in sharding.subgroups)]:
        found = digits(own)
        parts = [mesh.adopt(Axis("", 1, size, stride, size)) for size, stride in found or ()]
        if found is None or None in parts:
            return None
        columns.append(tuple(axis for axes in parts for axis in axes or ()))
    return columns


def on_mesh(sharding: HloSharding, given: Any, rank: int | None) -> Sharding:
    own = unnamed(sharding)
    if own.kind not in ("tiled", "replicated", "unreduced") or "manual" in own.subgroups:
        raise ShardingError(f"A mesh sharding cannot say {sharding}: it is tiled, replicated or a partial sum.")
    if given is None:
        mesh = sharding._named.mesh if sharding._named else mesh_for([sharding])
    else:
        mesh = Mesh.of(getattr(given, "abstract_mesh", given))
    if not mesh:
        raise ShardingError(f"{sharding} does not say how many devices there are. Give a mesh.")
    if own.kind != "tiled":
        return Sharding(
            mesh, ((),) * (sharding.rank if rank is None else rank), mesh.axes if own.kind == "unreduced" else ()
        )
    check_rank(own, own.rank if rank is None else rank)
    if (columns := _columns(own, mesh)) is None:
        raise ShardingError(
            f"No axes of the mesh {mesh} order its devices as {sharding} does. Give a mesh that fits, or none."
        )
    return Sharding(mesh, tuple(columns[: own.rank]), sum(columns[own.rank :], ()))
