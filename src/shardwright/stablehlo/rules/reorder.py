"""An argument or a result whose tiles lie on the devices in an order that no axes of the mesh give."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardwright.core.ir import Op, Program, Region, Table, Value, traits
from shardwright.core.ir.collectives import TRANSFERS, Transfer
from shardwright.core.rules import Pinned, Rule, rule
from shardwright.core.sharding import Constraint
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.write import REORDERS

REORDER = "sw.reorder"


def with_reorders(program: Program, ins: Sequence[Constraint], outs: Sequence[Constraint]) -> Program:
    """The program with a permute behind each argument that has an `order`, and before each such result."""
    if not any(promise.order for promise in (*ins, *outs)):
        return program
    body = program.body
    b = StableHloBuilder()
    b.location = body.ops[0].location if body.ops else b.location
    pairs = enumerate(zip(body.args, ins, strict=True))
    body = body.renamed({arg: _reorder(b, arg, promise, "argument", i) for i, (arg, promise) in pairs})
    b.ops += body.ops
    returns = [_reorder(b, value, outs[i], "result", i) for i, value in enumerate(body.returns)]
    return program.with_body(Region(body.args, tuple(b.ops), tuple(returns)))


def _reorder(b: StableHloBuilder, x: Value, promise: Constraint, role: str, position: int) -> Value:
    if not promise.order:
        return x
    sharding = promise.sharding
    sent = {TRANSFERS: (Transfer("permute", sharding.mesh.axes, sharding.mesh.size, x.type.bytes),)}
    return b.op(REORDER, (x,), x.type, sharding=sharding, order=promise.order, role=role, position=position, **sent)


@rule(REORDER, traits=[traits.COPIES_ELEMENTS])
def reorder(op: Op) -> Rule:
    """As the boundary says: one permute, between the order of devices that it has and that of the mesh."""
    whole = [None] * op.result.rank
    return Rule([whole], [whole], _emit_permute, pinned=Pinned([op.attr("sharding")], [op.attr("sharding")]))


def _emit_permute(local: Local) -> Sequence[Value]:
    op = local.op
    inward = np.array([op.attr("order"), range(len(op.attr("order")))]).T
    pairs = inward if op.attr("role") == "argument" else inward[:, ::-1]
    mark = {REORDERS: f'"{op.attr("role")} {op.attr("position")}"'}
    return [local.b.permute(local.tiles[0], op.attr("sharding").mesh.axes, Table.of(pairs), **mark)]
