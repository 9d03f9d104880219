"""One annotated function: choose an option for each op, then write them down as annotations or partition by them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import shardwright.mlir.shard.rules  # noqa: F401
from shardwright.core.compile import Compilation
from shardwright.core.ir import Op, Program, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.ir.types import DYNAMIC
from shardwright.core.job import CompileOptions, Dialect, Job
from shardwright.core.passes import Debugging
from shardwright.core.planner.boundary import Boundary
from shardwright.core.planner.decisions import Decisions
from shardwright.core.rules import Window, rules_for
from shardwright.core.sharding import Axes, Constraint, Mesh, Sharding
from shardwright.core.target import Hardware, Machine
from shardwright.mlir.asm.places import error_at, require
from shardwright.mlir.asm.tokens import Signature
from shardwright.mlir.shard.layout import Cuts, Grids, Layout, mesh_of
from shardwright.mlir.shard.lift import FOR_USERS, LAYOUT, Lifter, Ports, restored
from shardwright.mlir.shard.moving import laid_out, outer_type, taken_in
from shardwright.mlir.shard.rules.boundary import PORTS
from shardwright.mlir.shard.target import SHARD, ShardTileBuilder


class PassOptions(NamedTuple):
    """Those of `CompileOptions` that do not depend on a function's grids."""

    method: str
    hardware: Hardware
    debugging: Debugging


class AnnotatedFunction:
    """A function as a job for the driver. `grids` are those that it uses, and `ports` the boundaries of its callees."""

    def __init__(
        self, function: Op, grids: Grids, functions: Mapping[str, Op], ports: Mapping[str, Ports], options: PassOptions
    ) -> None:
        self.function = function
        self.grids = grids
        self.mesh = mesh_of(grids)
        lifter = Lifter(self.mesh, functions, ports)
        body = lifter.region(function.regions[0])
        self.body = body = _with_halos(body, _widened(body), self.mesh)
        if len(grids) > 1:
            require(options.method != "search", "the search takes one grid a function. Use --sharding-propagation.")
            _keep_apart(body)
        self._layouts = lifter.layouts
        machine = Machine(self.mesh, options.hardware, SHARD)
        # Its nested builders share what it notes of halos, with the driver's and with that of the boundary.
        self._builder = ShardTileBuilder(machine, grids, self._custom(lifter.layouts))
        arguments = [self._constraint(value, lifter.layouts.get(value)) for value in body.args]
        results = [self._constraint(value, lifter.layouts.get(value)) for value in body.returns]
        self.job = Job(
            Program(body, function.attr("sym_name")),
            Dialect(lambda machine: self._builder),
            Boundary(arguments, results, must_be_even=False),
            CompileOptions(machine, method=options.method, debugging=options.debugging),
        )

    def builder(self) -> ShardTileBuilder:
        return self._builder.nested()

    def ports(self, decisions: Decisions) -> Ports:
        """The layouts of its arguments and results: as annotated, or else as decided."""
        b = self.builder()

        def layout(value: Value, sharding: Sharding) -> Layout:
            return self._layouts.get(value) or b.layout(sharding, value.shape)

        arguments = tuple(layout(arg, decisions.shardings[arg]) for arg in self.body.args)
        return arguments, tuple(map(layout, self.body.returns, decisions.results))

    def _constraint(self, value: Value, layout: Layout | None) -> Constraint:
        if not layout and value.type.kind == "tensor":
            return Constraint.free(self.mesh, value.rank)
        return Constraint((layout or Layout("")).sharding(self.mesh, value.rank))

    def _custom(self, layouts: Mapping[Value, Layout]) -> dict[tuple[int, Axes], Cuts]:
        """Explicit offsets hold throughout the function if no annotation cuts such a dimension otherwise."""
        if not any(layout.sharded_dims_offsets for layout in layouts.values()):
            return {}
        values = (v for op in self.body.walk() for v in op.operands + op.results)
        if any(DYNAMIC in v.shape for v in values) or any(None in shape for shape in self.grids.values()):
            return {}
        found = defaultdict(set)
        for value, layout in layouts.items():
            for dim, cuts in layout.cuts(self.mesh, value.shape).items() if value.rank else ():
                found[value.shape[dim], layout.sharding(self.mesh, value.rank).dims[dim]].add(cuts)
        return {key: cuts.pop() for key, cuts in found.items() if len(cuts) == 1 and key[1]}

    def partitioned(self, compilation: Compilation) -> Op:
        """The function that each device runs."""
        (ins, outs), whole, b = self.ports(compilation.decisions), self.body, self.builder()
        local = compilation.lowered.body
        args = tuple(Value(outer_type(b, v.type, layout)) for v, layout in zip(whole.args, ins, strict=True))
        tiles = [taken_in(b, x, v.type, layout, False) for x, v, layout in zip(args, whole.args, ins, strict=True)]
        names = {old: new for old, new, arg in zip(local.args, tiles, args, strict=True) if new is not arg}
        args = tuple(arg if old in names else old for old, arg in zip(local.args, args, strict=True))
        b.ops += restored(local).ops
        returns = tuple(laid_out(b, x, v.type, at) for x, v, at in zip(local.returns, whole.returns, outs, strict=True))
        body = Region(args, tuple(b.ops), returns)
        body = body.renamed(names) if names else body
        body = without_dead_ops(body, stays=lambda op: b.spare.isdisjoint(op.results)) if b.spare else body
        signature = Signature(tuple(v.type for v in args), tuple(v.type for v in body.returns))
        attrs = self.function.attrs_with(
            function_type=signature,
            arg_attrs=self._recorded("arg_attrs", whole.args, ins),
            res_attrs=self._recorded("res_attrs", whole.returns, outs),
        )
        return Op("func.func", (), (), attrs, (body,), self.function.location)

    def _recorded(self, key: str, values: Sequence[Value], layouts: Sequence[Layout]) -> tuple[object, ...] | None:
        old = self.function.attr(key) or [()] * len(values)
        new = [
            layout.recorded(v.type) if v.type.kind == "tensor" else ()
            for v, layout in zip(values, layouts, strict=True)
        ]
        return tuple(tuple(dict(a + b).items()) for a, b in zip(old, new, strict=True)) or None


def _widened(body: Region) -> set[Value]:
    """The tensors that are annotated with halos for users that fetch none themselves."""
    asked = {op.result for op in body.walk() if op.attr(FOR_USERS) and op.attr(LAYOUT).halos}
    users = [op for op in body.walk() if op.name != "sw.copy" and not asked.isdisjoint(op.operands)] if asked else []
    plain = [op for op in users if not any(isinstance(i, Window) for rule in rules_for(op) for i in rule.indices)]
    return asked & {v for op in plain if not op.attr(PORTS) for v in op.operands}


def _with_halos(region: Region, widened: set[Value], mesh: Mesh) -> Region:
    if not widened:
        return region
    ops = []
    for op in region.ops:
        if op.name == "sw.copy" and op.result in widened:
            between, layouts = Value(op.result.type), (op.attr(LAYOUT),)
            ops.append(Op(op.name, op.operands, (between,), op.attrs, (), op.location))
            op = Op("sw.halos", (between,), op.results, ((PORTS, (mesh, layouts, layouts)),), (), op.location)
        ops.append(
            op.with_regions(_with_halos(r, widened, mesh) for r in op.regions) if op.name in CONTROL_FLOW else op
        )
    return Region(region.args, tuple(ops), region.returns)


def _keep_apart(body: Region) -> None:
    """Refuse tensors that ops connect, but that lie on different grids."""
    leaders: dict[object, object] = {}

    def leader(key: object) -> object:
        while (up := leaders.get(key, key)) != key:
            leaders[key] = key = leaders.get(up, up)
        return key

    constants: set[Value] = set()
    for op in body.walk():
        own = [op.attr(LAYOUT)] if op.attr(LAYOUT) else sum(op.attr(PORTS, (None,))[1:], ())
        if not (own or op.regions) and constants.issuperset(op.operands):
            constants.update(op.results)
        inner = [v for region in op.regions if op.name in CONTROL_FLOW for v in region.args + region.returns]
        tensors = [v for v in (*op.operands, *op.results, *inner) if v.type.kind == "tensor" and v not in constants]
        keys = list(dict.fromkeys(map(leader, [*(layout.grid for layout in own), *tensors])))
        if len(grids := [key for key in keys if isinstance(key, str)]) > 1:
            raise error_at(
                op, f"this moves a tensor between @{grids[0]} and @{grids[1]}, and no collective can. Use one grid."
            )
        leaders.update(dict.fromkeys(keys, (grids or keys or [None])[0]))
