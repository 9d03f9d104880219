"""Shardy's and XLA's sharding attributes, read as constraints on the mesh that is being planned for.

That mesh need not be the one that the module declares, so long as each axis that is used can be found in it.
If it is one of several that the module declares, the others are other grids over its devices, whatever their names.
Where a tensor has both kinds of attribute, Shardy's counts.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Value
from shardwright.core.sharding import Axes, Axis, Constraint, Mesh, Sharding, count
from shardwright.core.sharding.orders import in_any_order, order_for
from shardwright.stablehlo.reader import hlo
from shardwright.stablehlo.reader.meshes import Meshes, maximal_device, mesh_of_sharding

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


class ShardingReader:
    """`mesh` is the one that is planned for. `declared` has the module's own meshes, by name."""

    def __init__(self, mesh: Mesh, declared: Meshes, is_inferred: bool = False) -> None:
        self.mesh = mesh
        self._is_inferred = is_inferred  # from XLA's shardings, whose numbers are then its `device_ids`
        self._declared = declared
        alike = [own for own in declared.values() if own and (own.names, own.sizes) == (mesh.names, mesh.sizes)]
        self._own = mesh if mesh in alike else next(iter(alike), None)  # the declared one that `mesh` stands for
        self.has_seen_manual = False  # in one of XLA's shardings
        self._constraints: dict[ir.Attribute, Constraint | None] = {}

    def from_sdy(self, attribute: ir.Attribute) -> Constraint | None:
        """None for a sharding on a placeholder mesh."""
        if attribute not in self._constraints:
            self._constraints[attribute] = self._read_constraint(sdy.TensorShardingAttr(attribute))
        return self._constraints[attribute]

    def _read_constraint(self, theirs: sdy.TensorShardingAttr) -> Constraint | None:
        declared = mesh_of_sharding(theirs, self._declared)
        if declared is None:
            return None
        written = _as_written(theirs, declared)
        dims = map(sdy.DimensionShardingAttr, theirs.dimension_shardings)
        open_dims = frozenset(d for d, dim in enumerate(dims) if not dim.is_closed)
        barred = _read_axes(theirs.replicated_axes, declared)
        if self._is_other_grid(declared):
            barred = tuple(filter(self.mesh.adopt, barred))
            if not all(map(self.mesh.adopt, written.axes)):  # Its axes cut across ours, as 2 x 3 does across 3 x 2.
                counts = list(map(count, written.dims))
                alike = in_any_order(self.mesh, counts, self._tiles(written), count(written.partial))
                return Constraint(alike.sharding, open_dims)
        split = tuple(self._find_axes(axes, declared) for axes in written.dims)
        sharding = Sharding.of(self.mesh, split, self._find_axes(written.partial, declared), "sum")
        return Constraint(sharding, open_dims, self._find_axes(barred, declared))

    def _in_device_order(self, attribute: ir.Attribute) -> Constraint | None:
        """For the boundary, where it also matters which device holds which tile."""
        constraint = self.from_sdy(attribute)
        declared = mesh_of_sharding(attribute, self._declared)
        if not constraint or not declared or not self._is_other_grid(declared):
            return constraint
        order = order_for(constraint.sharding, self._tiles(_as_written(sdy.TensorShardingAttr(attribute), declared)))
        return Constraint(constraint.sharding, order=order) if order else constraint

    def _is_other_grid(self, declared: Mesh) -> bool:
        """Whether the plan is for one of the module's meshes, and this is another over the same devices.

        A smaller one repeats over them, unless it is just some of our axes.
        """
        if self._own is None or declared == self._own or self.mesh.size % declared.size:
            return False
        ours = set(zip(self.mesh.names, self.mesh.sizes, strict=True))
        return declared.size == self.mesh.size or not ours.issuperset(zip(declared.names, declared.sizes, strict=True))

    def _tiles(self, written: Sharding) -> np.ndarray:
        """For each position of our mesh, the tile that a sharding on another grid gives its device."""
        assert self._own
        grid = written.mesh
        by_device = grid.tile_numbers(written.axes)[np.argsort(grid.device_ids or range(grid.size))]
        return by_device[np.array(self._own.device_ids or range(self.mesh.size)) % grid.size]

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
            hlo.to_constraint(sharding, self.mesh, value.rank, open_dims, self._is_inferred)
            if value.type.is_tensor
            else None
            for sharding, value in zip(shardings, values, strict=True)
        ]

    def on_boundary(self, entries: Sequence[ir.DictAttr], values: Sequence[Value]) -> list[Constraint | None]:
        """From the attributes of a function's arguments or results. Tuples make `values` the longer."""
        constraints = self.from_hlo(map(_hlo_text, entries), values)
        if len(entries) == len(values):
            for i, entry in enumerate(entries):
                if "sdy.sharding" in entry:
                    constraints[i] = self._in_device_order(entry["sdy.sharding"])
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

    def only_device(self, op: ir.Operation) -> int | None:
        """The position of the one device that an op is put on, by a sharding on a *maximal* mesh."""
        if "sdy.sharding" not in op.attributes:
            return None
        for sharding in sdy.TensorShardingPerValueAttr(op.attributes["sdy.sharding"]).shardings:
            device = maximal_device(sharding, op)
            if device is not None:
                devices = (self._own and self._own.device_ids) or range(self.mesh.size)
                if device not in devices:
                    raise ShardingError(
                        f"the op is put on device {device}, which {self.mesh} lacks. Give a larger mesh."
                    )
                return devices.index(device)
        return None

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
        declared = mesh_of_sharding(shardings[0], self._declared) if shardings else None
        declared = declared or self._own or next(filter(None, self._declared.values()), self.mesh)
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

    def _find_axes(self, axes: Axes, declared: Mesh) -> Axes:
        return tuple(part for axis in axes for part in self._find_axis(axis, declared))

    def _find_axis(self, axis: Axis, declared: Mesh) -> Axes:
        """An axis of a declared mesh in ours: by its name, or else by how it orders the same number of devices."""
        if axis.size == 1:
            return ()
        is_other_grid = self._is_other_grid(declared)
        if axis.name in self.mesh.names and not is_other_grid:
            namesake = self.mesh.axis(axis.name)
            if namesake.size == axis.full:
                return (namesake.part(axis.pre, axis.size),)
        if (is_other_grid or declared.size == self.mesh.size) and (axes := self.mesh.adopt(axis)):
            return axes
        raise ShardingError(
            f'the program uses axis "{axis.name}" of the mesh {declared}, which does not fit the mesh {self.mesh}. '
            "Plan for the program's mesh, or export the program again."
        )


def _as_written(theirs: sdy.TensorShardingAttr, declared: Mesh) -> Sharding:
    """On its own mesh."""
    if theirs.unreduced_axes and (kind := re.search(r"unreduced=(\w+)\{", str(theirs))) and kind[1] != "sum":
        raise ShardingError(f"a value is unreduced for {kind[1]}, and only sums are taken. Reduce it first.")
    dims = tuple(_read_axes(sdy.DimensionShardingAttr(dim).axes, declared) for dim in theirs.dimension_shardings)
    return Sharding.of(declared, dims, _read_axes(theirs.unreduced_axes, declared), "sum")


def _read_axes(references: Iterable[ir.Attribute], declared: Mesh) -> Axes:
    axes = []
    for reference in map(sdy.AxisRefAttr, references):
        axis = declared.axis(reference.name)
        if reference.sub_axis_info is not None:
            sub_axis = sdy.SubAxisInfoAttr(reference.sub_axis_info)
            axis = axis.part(sub_axis.pre_size, sub_axis.size)
        axes.append(axis)
    return tuple(axes)


def _sdy_sharding(attributes: ir.DictAttr) -> ir.Attribute | None:
    return attributes["sdy.sharding"] if "sdy.sharding" in attributes else None  # noqa: SIM401


def _hlo_text(attributes: ir.DictAttr | ir.OpAttributeMap) -> str:
    return attributes["mhlo.sharding"].value if "mhlo.sharding" in attributes else ""
