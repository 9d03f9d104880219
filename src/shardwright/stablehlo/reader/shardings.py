"""Shardy's and XLA's sharding attributes, read as constraints on the mesh that is being planned for.

That mesh need not be the one that the module declares, so long as each axis that is used can be found in it.
Where a tensor has both kinds of attribute, Shardy's counts.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Dense, Value
from shardwright.core.sharding import Axes, Axis, Constraint, Mesh, Sharding
from shardwright.stablehlo.reader import hlo


def mesh_of(attribute: ir.Attribute) -> Mesh | None:
    """None for the empty mesh and for that of one device, which JAX uses as placeholders."""
    mesh = sdy.MeshAttr(attribute)
    axes = [sdy.MeshAxisAttr(axis) for axis in mesh.axes]
    if not axes:
        return None
    return Mesh(tuple(axis.name for axis in axes), tuple(axis.size for axis in axes), tuple(mesh.device_ids) or None)


class ShardingReader:
    """`mesh` is the one that is planned for. `declared` has the module's own meshes, by name."""

    def __init__(self, mesh: Mesh, declared: Mapping[str, Mesh | None]) -> None:
        self.mesh = mesh
        self._declared = declared

    def from_sdy(self, attribute: ir.Attribute) -> Constraint | None:
        """None for a sharding on a placeholder mesh."""
        theirs = sdy.TensorShardingAttr(attribute)
        mesh = theirs.mesh_or_ref
        declared = self._declared[mesh.value] if isinstance(mesh, ir.FlatSymbolRefAttr) else mesh_of(mesh)
        if declared is None:
            return None
        dims = [sdy.DimensionShardingAttr(dim) for dim in theirs.dimension_shardings]
        split = tuple(self._read_axes(dim.axes, declared) for dim in dims)
        sharding = Sharding.of(self.mesh, split, self._read_axes(theirs.unreduced_axes, declared), "sum")
        open_dims = frozenset(d for d, dim in enumerate(dims) if not dim.is_closed)
        return Constraint(sharding, open_dims, self._read_axes(theirs.replicated_axes, declared))

    def from_hlo(
        self, texts: Iterable[str], values: Sequence[Value], open_dims: frozenset[int] = frozenset()
    ) -> list[Constraint | None]:
        """A constraint for each of `values`, from XLA's shardings. One text may be that of a tuple."""
        shardings = [sharding for text in texts for sharding in hlo.parse_shardings(text)]
        if len(shardings) != len(values):
            if any(sharding.kind in ("tiled", "named") for sharding in shardings):
                raise ShardingError(f"there are {len(shardings)} shardings for {len(values)} tensors. Give one each.")
            return [None] * len(values)
        return [
            hlo.to_constraint(sharding, self.mesh, value.rank, open_dims) if value.type.is_tensor else None
            for sharding, value in zip(shardings, values, strict=True)
        ]

    def on_boundary(self, entries: Sequence[ir.DictAttr], values: Sequence[Value]) -> list[Constraint | None]:
        """From the attributes of a function's arguments or results. Tuples make `values` the longer."""
        constraints = self.from_hlo(map(_hlo_text, entries), values)
        if len(entries) == len(values):
            for i, entry in enumerate(entries):
                if "sdy.sharding" in entry:
                    constraints[i] = self.from_sdy(entry["sdy.sharding"])
        return constraints

    def of_results(self, op: ir.Operation, results: Sequence[Value]) -> list[Constraint | None]:
        """What an op's own attribute says of its results. Empty if it has none."""
        attributes = op.attributes
        if "sdy.sharding" in attributes:
            shardings = sdy.TensorShardingPerValueAttr(attributes["sdy.sharding"]).shardings
            if shardings:
                return list(map(self.from_sdy, shardings))
        text = _hlo_text(attributes)
        if "mhlo.sharding" in attributes and "maximal" not in text:
            return self.from_hlo([text], results)
        return []

    def of_sharding_call(self, op: ir.Operation, operand: Value) -> Constraint | None:
        """What the custom call `Sharding` asks for. It is XLA's form of a sharding constraint."""
        unspecified = re.search(r"unspecified_dims=\[([\d, ]*)\]", str(op.attributes.get("backend_config")))
        open_dims = map(int, re.findall(r"\d+", unspecified[1])) if unspecified else ()
        (constraint,) = self.from_hlo([_hlo_text(op.attributes)], [operand], frozenset(open_dims))
        return constraint

    def of_shard_map(self, op: ir.Operation, key: str) -> tuple[Sharding, ...]:
        """The shardings of the operands or the results of an `sdy.manual_computation`, over its manual axes alone."""
        manual_names = set(sdy.ManualAxesAttr(op.attributes["manual_axes"]))
        shardings = sdy.TensorShardingPerValueAttr(op.attributes[key]).shardings
        return tuple(self._over_manual_axes(sharding, manual_names) for sharding in shardings)

    def _over_manual_axes(self, attribute: ir.Attribute, manual_names: set[str]) -> Sharding:
        declared = self._declared[sdy.TensorShardingAttr(attribute).mesh_or_ref.value]
        constraint = self.from_sdy(attribute)
        assert declared and constraint
        # The body's collectives and indices count devices in the order of the declared mesh.
        if declared.size != self.mesh.size or any(
            self._find_axis(axis, declared) != self.mesh.adopt(axis) for axis in declared.axes
        ):
            raise ShardingError(f"a shard_map over {declared} cannot run on {self.mesh}. Give both the same mesh.")
        manual: list[Axis] = []
        for axis in declared.axes:
            if axis.name in manual_names:
                manual += self._find_axis(axis, declared)
        dims = [tuple(axis for axis in axes if any(map(axis.clashes, manual))) for axes in constraint.sharding.dims]
        return constraint.sharding.with_dims(dims)

    def replica_groups(self, text: str) -> Dense:
        """Replica groups that are given as axes of a named mesh, as lists of positions."""
        declared = self._declared[re.findall(r"mesh = @(\w+)", text)[0]]
        assert declared
        axes = tuple(map(declared.axis, re.findall(r'name = "(.*?)"', text)))
        return Dense.ints(declared.groups(axes))

    def span_of(self, collective: ir.Operation) -> tuple[Axes, int]:
        """For the cost model: the axes that a collective's groups or pairs reach across, and a group's size."""
        text = str(collective.attributes.get("replica_groups") or collective.attributes["source_target_pairs"])
        literal = self.replica_groups(text).text if "mesh_axes" in text else text.rpartition(" : ")[0]
        groups = [list(map(int, row.split(","))) for row in re.findall(r"\[([\d, ]+)\]", literal)]
        axes = tuple(axis for axis in self.mesh.axes if any(_differ_along(axis, group) for group in groups))
        return axes, max(map(len, groups), default=1)

    def _read_axes(self, references: Iterable[ir.Attribute], declared: Mesh) -> Axes:
        axes: list[Axis] = []
        for reference in map(sdy.AxisRefAttr, references):
            axis = declared.axis(reference.name)
            if reference.sub_axis_info is not None:
                sub_axis = sdy.SubAxisInfoAttr(reference.sub_axis_info)
                axis = axis.part(sub_axis.pre_size, sub_axis.size)
            axes += self._find_axis(axis, declared)
        return tuple(axes)

    def _find_axis(self, axis: Axis, declared: Mesh) -> Axes:
        """An axis of a declared mesh in ours: by its name, or else by how it orders the same number of devices."""
        if axis.size == 1:
            return ()
        if axis.name in self.mesh.names:
            namesake = self.mesh.axis(axis.name)
            if namesake.size == axis.full:
                return (namesake.part(axis.pre, axis.size),)
        if declared.size == self.mesh.size and (axes := self.mesh.adopt(axis)):
            return axes
        raise ShardingError(
            f'the program uses axis "{axis.name}" of the mesh {declared}, which does not fit the mesh {self.mesh}. '
            "Plan for the program's mesh, or export the program again."
        )


def _hlo_text(attributes: ir.DictAttr | ir.OpAttributeMap) -> str:
    return attributes["mhlo.sharding"].value if "mhlo.sharding" in attributes else ""


def _differ_along(axis: Axis, positions: Iterable[int]) -> bool:
    return len({position // axis.stride % axis.size for position in positions}) > 1
