"""Shardy's and XLA's sharding attributes, read as constraints on the mesh that is being planned for.

That mesh need not be the one that the module declares, so long as each axis that is used can be found in it.
Where a tensor has both kinds of attribute, Shardy's counts.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Value
from shardwright.core.sharding import Axes, Axis, Constraint, Mesh, Sharding
from shardwright.stablehlo.reader import hlo

_SPEC_KEYS = ("in_shardings", "out_shardings")

# One for each operand or result, or none at all.
Constraints = Sequence[Constraint | None]


class Spec(NamedTuple):
    """How an operand or a result of a `shard_map` lies. The second is None unless it names a free axis."""

    over_manual_axes: Sharding
    with_free_axes: Constraint | None


class ShardMapSpecs(NamedTuple):
    manual_axes: Axes
    operands: list[Spec]
    results: list[Spec]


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
        self.has_seen_manual = False  # in one of XLA's shardings
        self._constraints: dict[ir.Attribute, Constraint | None] = {}

    def from_sdy(self, attribute: ir.Attribute) -> Constraint | None:
        """None for a sharding on a placeholder mesh."""
        if attribute not in self._constraints:
            self._constraints[attribute] = self._read_constraint(sdy.TensorShardingAttr(attribute))
        return self._constraints[attribute]

    def _read_constraint(self, theirs: sdy.TensorShardingAttr) -> Constraint | None:
        declared = self._mesh_of(theirs)
        if declared is None:
            return None
        if theirs.unreduced_axes and (kind := re.search(r"unreduced=(\w+)\{", str(theirs))) and kind[1] != "sum":
            raise ShardingError(f"a value is unreduced for {kind[1]}, and only sums are taken. Reduce it first.")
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
        self.has_seen_manual |= any(map(hlo.is_manual, shardings))
        if len(shardings) == 1 and shardings[0].kind in ("manual", "replicated"):  # It may stand for a whole tuple.
            shardings *= len(values)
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

    def of_callee(self, function: ir.Operation) -> tuple[Constraints, Constraints]:
        """What Shardy's attributes on a function say of its arguments, and of its results."""

        def read(key: str) -> Constraints:
            shardings = [_sdy_sharding(ir.DictAttr(entry)) for entry in function.attributes.get(key) or ()]
            return [None if sharding is None else self.from_sdy(sharding) for sharding in shardings]

        return read("arg_attrs"), read("res_attrs")

    def of_named_computation(self, op: ir.Operation) -> tuple[Constraints, Constraints]:
        """What it says of its operands, and of its results."""

        def read(key: str) -> Constraints:
            shardings = sdy.TensorShardingPerValueAttr(op.attributes[key]).shardings if key in op.attributes else ()
            return list(map(self.from_sdy, shardings))

        return read("in_shardings"), read("out_shardings")

    def of_sharding_call(self, op: ir.Operation, operand: Value) -> Constraint | None:
        """What the custom call `Sharding` asks for. It is XLA's form of a sharding constraint."""
        unspecified = re.search(r"unspecified_dims=\[([\d, ]*)\]", str(op.attributes.get("backend_config")))
        open_dims = map(int, re.findall(r"\d+", unspecified[1])) if unspecified else ()
        (constraint,) = self.from_hlo([_hlo_text(op.attributes)], [operand], frozenset(open_dims))
        return constraint

    def of_shard_map(self, op: ir.Operation) -> ShardMapSpecs:
        """Those of an `sdy.manual_computation`."""
        operands, results = (sdy.TensorShardingPerValueAttr(op.attributes[key]).shardings for key in _SPEC_KEYS)
        declared = self._mesh_of_shard_map([*operands, *results])
        manual_names = set(sdy.ManualAxesAttr(op.attributes["manual_axes"]))
        manual: Axes = ()
        for axis in declared.axes:
            if axis.name in manual_names:
                manual += self._find_axis(axis, declared)
        return ShardMapSpecs(manual, *([self._read_spec(s, manual) for s in side] for side in (operands, results)))

    def _mesh_of_shard_map(self, shardings: Sequence[ir.Attribute]) -> Mesh:
        declared = self._mesh_of(sdy.TensorShardingAttr(shardings[0])) if shardings else None
        declared = declared or next(filter(None, self._declared.values()), self.mesh)
        # The body's collectives and indices count devices in the order of the declared mesh.
        if declared.size != self.mesh.size or any(
            self._find_axis(axis, declared) != self.mesh.adopt(axis) for axis in declared.axes
        ):
            raise ShardingError(f"a shard_map over {declared} cannot run on {self.mesh}. Give both the same mesh.")
        return declared

    def _read_spec(self, attribute: ir.Attribute, manual: Axes) -> Spec:
        rank = len(sdy.TensorShardingAttr(attribute).dimension_shardings)
        constraint = self.from_sdy(attribute) or Constraint.free(self.mesh, rank)
        whole = constraint.sharding

        def manual_among(axes: Axes) -> Axes:
            return tuple(axis for axis in axes if any(map(axis.clashes, manual)))

        over_manual_axes = Sharding.of(self.mesh, tuple(map(manual_among, whole.dims)), manual_among(whole.partial))
        return Spec(over_manual_axes, constraint if over_manual_axes != whole else None)

    def replica_groups(self, text: str) -> np.ndarray:
        """Replica groups that are given as axes of a named mesh, as lists of positions."""
        declared = self._declared[re.findall(r"mesh = @(\w+)", text)[0]]
        assert declared
        return declared.groups(tuple(map(declared.axis, re.findall(r'name = "(.*?)"', text))))

    def _mesh_of(self, sharding: sdy.TensorShardingAttr) -> Mesh | None:
        mesh = sharding.mesh_or_ref
        return self._declared[mesh.value] if isinstance(mesh, ir.FlatSymbolRefAttr) else mesh_of(mesh)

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


def _sdy_sharding(attributes: ir.DictAttr) -> ir.Attribute | None:
    return attributes["sdy.sharding"] if "sdy.sharding" in attributes else None  # noqa: SIM401


def _hlo_text(attributes: ir.DictAttr | ir.OpAttributeMap) -> str:
    return attributes["mhlo.sharding"].value if "mhlo.sharding" in attributes else ""
