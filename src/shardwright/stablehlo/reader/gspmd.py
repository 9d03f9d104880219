"""Manual regions as HLO has them, made into the `shard_map`s that they stand for.

HLO marks no region. Each op says in its sharding along which devices it is *manual*: its shapes are then those of the
tiles along them. Two custom calls, the *ports*, turn a whole value into such a tile and back. Here each run of ops that
are manual along the same axes becomes one `shard_map`, and so does each port. Between those, a manual value is
*stacked*: it has a first dimension more, which its manual axes split.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.collectives import transfers_of
from shardwright.core.ir.program import walk_all
from shardwright.core.rules.builder import padded_tile_type
from shardwright.core.sharding import Axes, Constraint, Mesh, Sharding, count
from shardwright.stablehlo.builder import StableHloBuilder

PORT = "sw.hlo_port"
PORT_TARGETS = ("SPMDFullToShardShape", "SPMDShardToFullShape")

Manual = frozenset[str]  # the names of axes
Boundary = list[Constraint | None]


def manual_of(constraint: Constraint | None) -> Manual:
    return constraint.sharding.mesh.manual if constraint else frozenset()


def raise_manual_regions(body: Region, mesh: Mesh, ins: Boundary, outs: Boundary) -> tuple[Region, Boundary, Boundary]:
    """`body` has no calls left. On the boundary, a manual value has its own shape on each device, as in XLA. So it is
    said to be replicated along its manual axes, though nothing counts on that.
    """
    b = StableHloBuilder()
    plain_ins, plain_outs = ([_on_plain_mesh(each) for each in side] for side in (ins, outs))
    entered = {}
    for arg, plain, given in zip(body.args, plain_ins, ins, strict=True):
        if given:
            entered[arg] = _with_constraint(b, arg, plain)
        if manual_of(given):
            entered[arg] = _with_constraint(b, b.op(PORT, (entered[arg],), arg.type), given)
    body = body.renamed(entered)
    b.ops += body.ops
    returns = list(body.returns)
    for i, (plain, given) in enumerate(zip(plain_outs, outs, strict=True)):
        if manual_of(given):
            returns[i] = _with_constraint(
                b, b.op(PORT, (_with_constraint(b, returns[i], given),), returns[i].type), plain
            )
    return _Raiser(mesh).region(Region(body.args, tuple(b.ops), tuple(returns))), plain_ins, plain_outs


def _with_constraint(b: StableHloBuilder, x: Value, constraint: Constraint | None) -> Value:
    return b.op("sw.copy", (x,), x.type, constraint=constraint)


def _on_plain_mesh(constraint: Constraint | None) -> Constraint | None:
    if not constraint or not manual_of(constraint):
        return constraint
    sharding = constraint.sharding
    return replace(constraint, sharding=replace(sharding, mesh=sharding.mesh.with_manual(frozenset())))


class _Raiser:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._manual: dict[Value, Manual] = {}
        self._stacked: dict[Value, Value] = {}
        self._given: dict[Value, Constraint] = {}  # the sharding that HLO gives each value

    def region(self, region: Region) -> Region:
        for op in region.ops:
            if constraint := op.attr("constraint"):
                self._given.setdefault(op.operands[0], constraint)
                self._given[op.results[0]] = constraint
        self._place_device_numbers(region)
        b = StableHloBuilder()
        axes = {op: self._find_manual_axes(op) for op in region.ops}
        last_use = {value: position for position, op in enumerate(region.ops) for value in op.inputs}
        end = 0
        for (manual, is_port), group in groupby(region.ops, lambda op: (axes[op], op.name == PORT)):
            ops = list(group)
            end += len(ops)
            if is_port:
                for op in ops:
                    self._add_port(b, op)
            elif manual:
                self._add_run(b, ops, manual, [v for op in ops for v in op.results if last_use.get(v, 0) >= end])
            else:
                b.ops += map(self._as_whole, ops)
        if any(self._manual.get(value) for value in region.returns):
            raise ShardingError("a manual value is returned where a whole one is due. Pass it to SPMDShardToFullShape.")
        return region.with_ops(b.ops)

    def _place_device_numbers(self, region: Region) -> None:
        """JAX gives `partition_id` no sharding. It is manual as the first value with one that is made of it."""
        manual: dict[Value, Manual] = {}
        for op in reversed(region.ops):
            own = [manual_of(self._given.get(value)) or manual.get(value) for value in op.results]
            if found := next(filter(None, own), None):
                manual.update(dict.fromkeys(op.inputs, found))
                if op.name == "stablehlo.partition_id":
                    self._manual[op.result] = found

    def _find_manual_axes(self, op: Op) -> Manual:
        """An op without a sharding is manual wherever its operands are."""
        manual: Manual = frozenset().union(*(manual_of(self._given.get(value)) for value in op.results))
        manual = manual.union(*(self._manual.get(value, ()) for value in op.results))
        if op.name != PORT:
            manual = manual.union(*(self._manual.get(value, ()) for value in op.inputs))
        self._manual.update(dict.fromkeys(op.results, manual))
        return manual

    def _as_whole(self, op: Op) -> Op:
        if transfers_of(op) or op.name == "stablehlo.partition_id":
            raise ShardingError(f"{op.location()}: {op.name} is for single devices. Give it a manual sharding.")
        return op.map_control_flow(self.region)

    def _add_run(self, b: StableHloBuilder, ops: Sequence[Op], manual: Manual, outputs: Sequence[Value]) -> None:
        b.location = ops[0].location
        inner = b.nested()
        names = {}
        operands = []
        for value in Region((), tuple(ops), ()).captures():
            if value.known is not None:
                names[value] = inner.full(value.known, value.type)
                continue
            argument = Value(value.type.with_shape((1, *value.shape)) if self._is_stacked(value) else value.type)
            names[value] = inner.reshape(argument, value.shape)
            operands.append((value, argument))
        inner.ops += Region((), tuple(self._inside(op, manual) for op in ops), ()).renamed(names).ops
        returns = [inner.reshape(value, (1, *value.shape)) if value.type.is_tensor else value for value in outputs]
        body = Region(tuple(argument for _, argument in operands), tuple(inner.ops), tuple(returns))
        ins = [self._spec(value, ((),) * value.rank) for value, _ in operands]
        outs = [self._spec(value, ((),) * value.rank) for value in outputs]
        self._add_shard_map(b, [value for value, _ in operands], outputs, body, ins, outs, self._axes(manual))

    def _inside(self, op: Op, manual: Manual) -> Op:
        for inner in walk_all(op):
            if inner.name == PORT:
                raise ShardingError(
                    f"{inner.location()}: a manual region starts or ends inside a manual loop or branch. Export the "
                    "program with jax_use_shardy_partitioner on."
                )
            if any(axis.name not in manual for sent in transfers_of(inner) for axis in sent.axes):
                raise ShardingError(
                    f"{inner.location()}: a group of {inner.name} has several devices of one manual subgroup. List "
                    "only devices that hold the same tile of different subgroups together."
                )
        return _with_plain_constraints(op)

    def _add_port(self, b: StableHloBuilder, op: Op) -> None:
        """It moves nothing: each device keeps its tile, so it is written for all axes."""
        b.location = op.location
        (operand,) = op.operands
        sides = [self._given.get(value) for value in (operand, op.result)]
        if not sides[0] or not sides[1]:
            raise ShardingError(f"{op.location()}: a manual region's custom call, or its operand, has no sharding.")
        before, after = (constraint.sharding.dims for constraint in filter(None, sides))
        ins = self._spec(operand, before)
        outs = self._spec(op.result, after)
        old, new = (padded_tile_type(self._outside(v).type, spec) for v, spec in ((operand, ins), (op.result, outs)))
        if old.size != new.size:
            raise ShardingError(
                f"{op.location()}: a device holds {old} before a manual region's custom call, and {new} after it. Make "
                "their shardings agree."
            )
        body = b.region([old], lambda inner, tile: [inner.reshape(tile, new.shape)])
        self._add_shard_map(b, [operand], [op.result], body, [ins], [outs], self._mesh.axes)

    def _add_shard_map(
        self,
        b: StableHloBuilder,
        operands: Sequence[Value],
        results: Sequence[Value],
        body: Region,
        ins: Sequence[Sharding],
        outs: Sequence[Sharding],
        manual: Axes,
    ) -> None:
        attrs = {"in_shardings": tuple(ins), "out_shardings": tuple(outs), "manual_axes": manual, "mesh": self._mesh}
        wholes_in = tuple(map(self._outside, operands))
        wholes_out = tuple(map(self._outside, results))
        b.ops.append(Op("sdy.manual_computation", wholes_in, wholes_out, tuple(attrs.items()), (body,), b.location))

    def _axes(self, manual: Manual) -> Axes:
        return tuple(axis for axis in self._mesh.axes if axis.name in manual)

    def _is_stacked(self, value: Value) -> bool:
        return bool(self._manual.get(value)) and value.type.is_tensor

    def _outside(self, value: Value) -> Value:
        if self._is_stacked(value) and value not in self._stacked:
            self._stacked[value] = Value(value.type.with_shape((count(self._axes(self._manual[value])), *value.shape)))
        return self._stacked.get(value, value)

    def _spec(self, value: Value, dims: tuple[Axes, ...]) -> Sharding:
        return Sharding.of(self._mesh, (self._axes(self._manual[value]), *dims) if self._is_stacked(value) else dims)


def _with_plain_constraints(op: Op) -> Op:
    if op.attr("constraint"):
        return op.with_attrs({"constraint": _on_plain_mesh(op.attr("constraint"))})
    return op.with_regions(inner.with_ops(map(_with_plain_constraints, inner.ops)) for inner in op.regions)
