"""HloSharding's named form: a mesh, and its axes on each dimension.

>>> mesh = Mesh.parse("x=4, y=2")
>>> print(NamedForm(mesh, dims=((mesh.axis("x"),), ()), open_dims=frozenset([1]), unreduced=(mesh.axis("y"),)))
mesh['x'=4,'y'=2], [{'x'}, {?}], unreduced={'y'}
"""

from __future__ import annotations

from dataclasses import dataclass, field

from shardwright.core.errors import ShardingError
from shardwright.core.sharding import Axes, Axis, Mesh, Sharding
from shardwright.stablehlo.hlo_sharding.iota import Iota, join_numbers

ROLES = ("replicated", "unreduced", "manual")  # what an axis that splits no dimension can be said to be


@dataclass(frozen=True)
class NamedForm:
    """No axis is used twice.

    Attributes:
        dims: the axes that split each dimension.
        open_dims: the dimensions that may get more axes.
        replicated, unreduced, manual: the axes that are said to have these roles.
        device: if the tensor is on one device, that one. The mesh then has no axes.
        as_iota: whether to write the mesh's devices as a range, where they are one.
    """

    mesh: Mesh
    dims: tuple[Axes, ...] = ()
    open_dims: frozenset[int] = frozenset()
    replicated: Axes = ()
    unreduced: Axes = ()
    manual: Axes = ()
    device: int | None = None
    as_iota: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        Sharding(self.mesh, (*self.dims, *self.axes_by_role.values()))  # It refuses axes that overlap.
        if self.mesh.device_ids and sorted(self.mesh.device_ids) != list(range(self.mesh.size)):
            raise ShardingError(f"device_ids must have each of 0 to {self.mesh.size - 1} once.")

    @staticmethod
    def on_device(device: int) -> NamedForm:
        return NamedForm(Mesh((), ()), device=device)

    @property
    def axes_by_role(self) -> dict[str, Axes]:
        return {"replicated": self.replicated, "unreduced": self.unreduced, "manual": self.manual}

    @property
    def iota(self) -> Iota | None:
        """The mesh's devices, if they are to be written as a range."""
        return Iota.of(self.mesh.device_ids) if self.as_iota and self.mesh.device_ids else None

    def __str__(self) -> str:
        if self.device is not None:
            return f"maximal_mesh[device_id={self.device}]"
        sizes = ",".join(f"'{name}'={size}" for name, size in zip(self.mesh.names, self.mesh.sizes, strict=True))
        parts = [f"mesh[{sizes}]"]
        if self.mesh.device_ids:
            parts.append(f"device_ids=({self.iota or join_numbers(self.mesh.device_ids)})")
        if only_role := self._only_role():
            parts.append(only_role)
        else:
            dims = [_format_axes(axes, is_open=dim in self.open_dims) for dim, axes in enumerate(self.dims)]
            parts.append(f"[{', '.join(dims)}]")
            parts += [f"{role}={_format_axes(axes)}" for role, axes in self.axes_by_role.items() if axes]
        return ", ".join(parts)

    def _only_role(self) -> str | None:
        """The role of the whole mesh, if that one word says everything."""
        if self.dims or self.replicated:
            return None
        every_axis = tuple(map(self.mesh.axis, self.mesh.names))
        if not self.unreduced and not self.manual:
            return "replicated"
        if self.unreduced == every_axis and not self.manual:
            return "unreduced"
        if self.manual == every_axis and not self.unreduced:
            return "manual"
        return None


def sub_axis(axis: Axis, pre: int, size: int) -> Axis:
    """`axis.part(pre, size)`, for numbers that come from outside."""
    if min(pre, size) < 1 or axis.size % (pre * size):
        raise ShardingError(f"({pre}){size} is no part of {axis.name}={axis.size}: {pre}*{size} must divide it.")
    return axis.part(pre, size)


def _format_axes(axes: Axes, is_open: bool = False) -> str:
    entries = [f"'{axis.name}':({axis.pre}){axis.size}" if axis.size < axis.full else f"'{axis.name}'" for axis in axes]
    if is_open:
        entries.append("?")
    return "{" + ", ".join(entries) + "}"
