"""One annotated function as a job for the driver, and the per-device function that comes of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import shardwright.mlir.shard.rules  # noqa: F401
from shardwright.core.compilation import Compilation
from shardwright.core.ir import Attrs, Op, Program, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.ir.types import DYNAMIC
from shardwright.core.job import CompileOptions, Dialect, Job
from shardwright.core.passes import Debugging
from shardwright.core.planner.boundary import Boundary
from shardwright.core.planner.decisions import Decisions
from shardwright.core.rules import Window, rules_for
from shardwright.core.rules.indices import Joined
from shardwright.core.sharding import Constraint, Mesh, Sharding
from shardwright.core.target import Hardware, Machine
from shardwright.mlir.asm.places import error_at, require
from shardwright.mlir.asm.tokens import Signature
from shardwright.mlir.shard.builder import CustomCuts
from shardwright.mlir.shard.grid_sharding import Grids, GridSharding, mesh_of
from shardwright.mlir.shard.halos import outer_type, to_inner_tile, to_outer_tile
from shardwright.mlir.shard.lift import Lifter, restore_regions
from shardwright.mlir.shard.notes import ANNOTATION, FOR_USERS, PORTS, Ports
from shardwright.mlir.shard.target import SHARD, ShardTileBuilder


class PassOptions(NamedTuple):
    """Those of `CompileOptions` that do not depend on a function's grids."""

    method: str
    hardware: Hardware
    debugging: Debugging


class AnnotatedFunction:
    """A `func.func` as `op`, its lifted `body`, and the `job` of planning that.

    `grids` are those that it uses, and `ports` the boundaries of those `functions` that it calls.
    """

    def __init__(
        self, op: Op, grids: Grids, functions: Mapping[str, Op], ports: Mapping[str, Ports], options: PassOptions
    ) -> None:
        self.op = op
        self._mesh = mesh_of(grids)
        lifter = Lifter(self._mesh, functions, ports)
        self.body = _insert_halo_ops(lifter.lift_region(op.regions[0]), self._mesh)
        self._annotations = lifter.annotations
        if len(grids) > 1:
            require(options.method != "search", "the search takes one grid a function. Use --sharding-propagation.")
            _check_grids_are_apart(self.body)
        machine = Machine(self._mesh, options.hardware, SHARD)
        # Its nested builders share what it notes of halos, with the driver's and with that of the boundary.
        self._builder = ShardTileBuilder(machine, grids, self._custom_cuts(grids))
        arguments = [self._constraint(value) for value in self.body.args]
        results = [self._constraint(value) for value in self.body.returns]
        self.job = Job(
            Program(self.body, op.attr("sym_name")),
            Dialect(lambda machine: self._builder),
            Boundary(arguments, results, must_be_even=False),
            CompileOptions(machine, method=options.method, debugging=options.debugging),
        )

    def new_builder(self) -> ShardTileBuilder:
        return self._builder.nested()

    def ports(self, decisions: Decisions) -> Ports:
        """Return the shardings of its arguments and results: as annotated, or else as decided."""

        def port(value: Value, decided: Sharding) -> GridSharding:
            return self._annotations.get(value) or self._builder.grid_sharding(decided, value.shape)

        inputs = tuple(port(arg, decisions.shardings[arg]) for arg in self.body.args)
        outputs = tuple(map(port, self.body.returns, decisions.results))
        return Ports(self._mesh, inputs, outputs)

    def per_device_function(self, compilation: Compilation) -> Op:
        ports = self.ports(compilation.decisions)
        body = self._on_outer_tiles(restore_regions(compilation.lowered.body), ports)
        attrs = self.op.attrs_with(
            function_type=Signature(tuple(arg.type for arg in body.args), tuple(x.type for x in body.returns)),
            arg_attrs=_boundary_attrs(self.op.attr("arg_attrs"), self.body.args, ports.inputs),
            res_attrs=_boundary_attrs(self.op.attr("res_attrs"), self.body.returns, ports.outputs),
        )
        return Op("func.func", (), (), attrs, (body,), self.op.location)

    def _on_outer_tiles(self, local: Region, ports: Ports) -> Region:
        """Make a per-device body take and give its tiles with the halos and offsets of `ports`."""
        b = self.new_builder()
        args = []
        converted = {}
        for arg, whole, sharding in zip(local.args, self.body.args, ports.inputs, strict=True):
            outer = Value(outer_type(b, whole.type, sharding))
            inner = to_inner_tile(b, outer, whole.type, sharding, has_fresh_halos=False)
            if inner is outer:
                args.append(arg)
            else:
                args.append(outer)
                converted[arg] = inner
        b.ops += local.ops
        results = zip(local.returns, self.body.returns, ports.outputs, strict=True)
        returns = tuple(to_outer_tile(b, tile, whole.type, sharding) for tile, whole, sharding in results)
        body = Region(tuple(args), tuple(b.ops), returns)
        if converted:
            body = body.renamed(converted)
        if b.droppable:
            body = without_dead_ops(body, stays=lambda op: b.droppable.isdisjoint(op.results))
        return body

    def _constraint(self, value: Value) -> Constraint:
        annotation = self._annotations.get(value)
        if annotation is None and value.type.kind == "tensor":
            return Constraint.free(self._mesh, value.rank)
        replicated = GridSharding(grid="")
        return Constraint((annotation or replicated).on_mesh(self._mesh, value.rank))

    def _custom_cuts(self, grids: Grids) -> CustomCuts:
        """Explicit offsets hold throughout the function if no annotation cuts such a dimension otherwise."""
        if not any(annotation.sharded_dims_offsets for annotation in self._annotations.values()):
            return {}
        values = (value for op in self.body.walk() for value in op.operands + op.results)
        if any(DYNAMIC in value.shape for value in values) or any(None in shape for shape in grids.values()):
            return {}
        candidates = defaultdict(set)
        for value, annotation in self._annotations.items():
            if not value.rank:
                continue
            dims = annotation.on_mesh(self._mesh, value.rank).dims
            for dim, cuts in annotation.cuts(self._mesh, value.shape).items():
                if dims[dim]:
                    candidates[value.shape[dim], dims[dim]].add(cuts)
        return {split: cuts.pop() for split, cuts in candidates.items() if len(cuts) == 1}


def _boundary_attrs(
    own: Sequence[Attrs] | None, values: Sequence[Value], shardings: Sequence[GridSharding]
) -> tuple[Attrs, ...] | None:
    """Return the `own` attributes of a function's arguments or results, with each tensor's sharding added."""
    merged = []
    for attrs, value, sharding in zip(own or [()] * len(values), values, shardings, strict=True):
        if value.type.kind == "tensor":
            attrs += sharding.boundary_attrs(value.type)
        merged.append(tuple(dict(attrs).items()))
    return tuple(merged) or None


def _insert_halo_ops(body: Region, mesh: Mesh) -> Region:
    """Follow an annotation by `sw.halos` where it asks for halos, and a user of it would fetch none itself."""
    asked = {op.result for op in body.walk() if op.attr(FOR_USERS) and op.attr(ANNOTATION).halos}
    if not asked:
        return body
    unserved: set[Value] = set()
    for op in body.walk():
        if op.name != "sw.copy" and not asked.isdisjoint(op.operands) and not _fetches_halos(op):
            unserved.update(asked.intersection(op.operands))

    def rewrite(region: Region) -> Region:
        ops = []
        for op in region.ops:
            if op.name == "sw.copy" and op.result in unserved:
                copied = Value(op.result.type)
                shardings = (op.attr(ANNOTATION),)
                attrs = ((PORTS, Ports(mesh, shardings, shardings)),)
                ops.append(op.with_results([copied]))
                ops.append(Op("sw.halos", (copied,), op.results, attrs, (), op.location))
            else:
                ops.append(op.map_control_flow(rewrite))
        return region.with_ops(ops)

    return rewrite(body)


def _fetches_halos(op: Op) -> bool:
    has_window = any(isinstance(index, Window | Joined) for rule in rules_for(op) for index in rule.indices)
    return has_window or op.attr(PORTS) is not None


def _check_grids_are_apart(body: Region) -> None:
    """Refuse tensors that ops connect, but that lie on different grids."""
    # A union-find over tensors and the names of grids. A set that has a grid has it as its root.
    parents: dict[Value | str, Value | str] = {}

    def root_of(member: Value | str) -> Value | str:
        while (parent := parents.get(member, member)) != member:
            parents[member] = parents.get(parent, parent)
            member = parent
        return member

    constants: set[Value] = set()  # Each grid makes its own, so they connect nothing.
    for op in body.walk():
        named_grids = _grids_named_by(op)
        if not (named_grids or op.regions) and constants.issuperset(op.operands):
            constants.update(op.results)
        values = [*op.operands, *op.results]
        if op.name in CONTROL_FLOW:
            values += [value for region in op.regions for value in region.args + region.returns]
        tensors = [value for value in values if value.type.kind == "tensor" and value not in constants]
        members: list[Value | str] = [*named_grids, *tensors]
        roots = list(dict.fromkeys(map(root_of, members)))
        grids = [root for root in roots if isinstance(root, str)]
        if len(grids) > 1:
            message = f"this moves a tensor between @{grids[0]} and @{grids[1]}, and no collective can. Use one grid."
            raise error_at(op, message)
        for root in roots:
            parents[root] = grids[0] if grids else roots[0]


def _grids_named_by(op: Op) -> list[str]:
    if annotation := op.attr(ANNOTATION):
        return [annotation.grid]
    if ports := op.attr(PORTS):
        return [sharding.grid for sharding in ports.inputs + ports.outputs]
    return []
