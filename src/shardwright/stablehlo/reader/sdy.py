"""Shardy's meshes and shardings, read onto the mesh that is being planned for."""

from __future__ import annotations

import re

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Dense
from shardwright.core.sharding import Axes, Axis, Constraint, Mesh, Sharding


def mesh_of(attribute: ir.Attribute) -> Mesh | None:
    """None for the empty mesh and for that of one device, which JAX uses as placeholders."""
    found = sdy.MeshAttr(attribute)
    axes = [sdy.MeshAxisAttr(axis) for axis in found.axes]
    return (
        Mesh(tuple(a.name for a in axes), tuple(a.size for a in axes), tuple(found.device_ids) or None)
        if axes
        else None
    )


class Shardings:
    """`meshes` are the module's own, by name."""

    def __init__(self, mesh: Mesh, meshes: dict[str, Mesh | None]) -> None:
        self.mesh, self.meshes = mesh, meshes

    def constraint(self, attribute: ir.Attribute) -> Constraint | None:
        found = sdy.TensorShardingAttr(attribute)
        named = found.mesh_or_ref
        own = self.meshes[named.value] if isinstance(named, ir.FlatSymbolRefAttr) else mesh_of(named)
        if own is None:
            return None

        def axes(references: list[ir.Attribute]) -> Axes:
            parts: list[Axis] = []
            for reference in map(sdy.AxisRefAttr, references):
                axis = own.axis(reference.name)
                if reference.sub_axis_info is not None:
                    info = sdy.SubAxisInfoAttr(reference.sub_axis_info)
                    axis = axis.part(info.pre_size, info.size)
                parts += self._adopt(axis, own)
            return tuple(parts)

        dims = [sdy.DimensionShardingAttr(dim) for dim in found.dimension_shardings]
        sharding = Sharding.of(self.mesh, tuple(axes(dim.axes) for dim in dims), axes(found.unreduced_axes), "sum")
        return Constraint(
            sharding, frozenset(d for d, dim in enumerate(dims) if not dim.is_closed), axes(found.replicated_axes)
        )

    def per_value(self, attribute: ir.Attribute) -> list[Constraint | None]:
        return [self.constraint(sharding) for sharding in sdy.TensorShardingPerValueAttr(attribute).shardings]

    def manual(self, op: ir.Operation, name: str) -> tuple[Sharding, ...]:
        """The operands' or results' shardings of a manual region, over its manual axes alone."""
        shardings = sdy.TensorShardingPerValueAttr(op.attributes[name]).shardings
        manual = set(sdy.ManualAxesAttr(op.attributes["manual_axes"]))
        found = []
        for attribute in shardings:
            own = self.meshes[sdy.TensorShardingAttr(attribute).mesh_or_ref.value]
            constraint = self.constraint(attribute)
            assert own and constraint
            if own.size != self.mesh.size or any(self._adopt(a, own) != self.mesh.adopt(a) for a in own.axes):
                raise ShardingError(f"a shard_map over {own} cannot run on {self.mesh}. Give both the same mesh.")
            kept = [part for axis in own.axes if axis.name in manual for part in self._adopt(axis, own)]
            dims = (tuple(a for a in axes if any(map(a.clashes, kept))) for axes in constraint.sharding.dims)
            found.append(constraint.sharding.with_dims(dims))
        return tuple(found)

    def groups(self, text: str) -> Dense:
        """Replica groups that are given as axes of a named mesh, as lists of positions."""
        own = self.meshes[re.findall(r"mesh = @(\w+)", text)[0]]
        assert own
        return Dense.ints(own.groups(tuple(map(own.axis, re.findall(r'name = "(.*?)"', text)))))

    def spanned(self, attribute: ir.Attribute) -> tuple[Axes, int]:
        """For the cost model: the axes that a collective's groups or pairs reach across, and a group's size."""
        text = str(attribute)
        groups = self.groups(text).text if "mesh_axes" in text else text.rpartition(" : ")[0]
        rows = [list(map(int, row.split(","))) for row in re.findall(r"\[([\d, ]+)\]", groups)]
        axes = tuple(a for a in self.mesh.axes if any(len({p // a.stride % a.size for p in row}) > 1 for row in rows))
        return axes, max(map(len, rows), default=1)

    def _adopt(self, axis: Axis, own: Mesh) -> Axes:
        """By name if the mesh has the axis; else by how it orders the same number of devices."""
        if axis.size == 1:
            return ()
        if axis.name in self.mesh.names and (mine := self.mesh.axis(axis.name)).size == axis.full:
            return (mine.part(axis.pre, axis.size),)
        if own.size == self.mesh.size and (found := self.mesh.adopt(axis)):
            return found
        raise ShardingError(
            f'the program uses axis "{axis.name}" of the mesh {own}, which does not fit the mesh {self.mesh}. '
            "Plan for the program's mesh, or export the program again."
        )
