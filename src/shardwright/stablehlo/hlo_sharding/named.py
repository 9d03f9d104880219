"""HloSharding's named form: a mesh, and its axes on each dimension."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Axes, Axis, Mesh, Sharding
from shardwright.stablehlo.hlo_sharding.digits import iota_of

ROLES = ("replicated", "unreduced", "manual")


def spell_iota(sizes: Iterable[int], order: Iterable[int]) -> str:
    shape, permutation = (",".join(map(str, part)) for part in (sizes, order))
    return f"[{shape}]" + (f"T({permutation})" if "," in permutation else "")


@dataclass(frozen=True)
class Named:
    """`roles` has the axes that are said to be replicated, unreduced and manual. A mesh without axes names a device."""

    mesh: Mesh
    dims: tuple[Axes, ...] = ()
    open: frozenset[int] = frozenset()
    roles: tuple[Axes, ...] = ((), (), ())
    device: int | None = None
    compact: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        Sharding(self.mesh, (*self.dims, *self.roles))
        if self.mesh.device_ids and sorted(self.mesh.device_ids) != list(range(self.mesh.size)):
            raise ShardingError(f"device_ids must have each of 0 to {self.mesh.size - 1} once.")

    @staticmethod
    def part(axis: Axis, pre: int, size: int) -> Axis:
        if min(pre, size) < 1 or axis.size % (pre * size):
            raise ShardingError(f"({pre}){size} is no part of {axis.name}={axis.size}: {pre}*{size} must divide it.")
        return axis.part(pre, size)

    def __str__(self) -> str:
        if self.device is not None:
            return f"maximal_mesh[device_id={self.device}]"

        def spelled(axes: Axes, open: bool = False) -> str:
            parts = [f"'{a.name}'" + (f":({a.pre}){a.size}" if a.size < a.full else "") for a in axes]
            return "{" + ", ".join(parts + ["?"] * open) + "}"

        mesh = self.mesh
        parts = ["mesh[" + ",".join(f"'{n}'={size}" for n, size in zip(mesh.names, mesh.sizes, strict=True)) + "]"]
        if ids := mesh.device_ids:
            iota = self.compact and iota_of(ids)
            parts.append(f"device_ids=({spell_iota(*iota) if iota else ','.join(map(str, ids))})")
        everything = ((), (), ()), ((), every := tuple(map(mesh.axis, mesh.names)), ()), ((), (), every)
        if not self.dims and self.roles in everything:
            return ", ".join([*parts, ROLES[everything.index(self.roles)]])
        parts.append(f"[{', '.join(spelled(axes, d in self.open) for d, axes in enumerate(self.dims))}]")
        return ", ".join(
            parts + [f"{role}={spelled(axes)}" for role, axes in zip(ROLES, self.roles, strict=True) if axes]
        )
