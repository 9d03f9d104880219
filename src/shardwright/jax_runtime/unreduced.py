"""Unreduced arrays on a module's boundary.

JAX 0.12 lowers one as a tensor with leading dimensions for its terms. To the planner it is a partial value of the shape
that the user sees. On each device the two hold the same elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shardwright.core.ir import Op, Region, Value
from shardwright.core.rules.builder import padded_tile_type
from shardwright.core.sharding import Mesh, Sharding
from shardwright.stablehlo.builder import StableHloBuilder


def with_partial_values(main: Region, in_avals: Sequence[Any], out_avals: Sequence[Any], mesh: Mesh) -> Region:
    """`main` may have arguments ahead of those that `in_avals` describe."""
    args, returns, before, after = list(main.args), list(main.returns), [], []
    for i, aval in enumerate(in_avals, len(args) - len(in_avals)):
        if aval.sharding.spec.unreduced and args[i].shape != aval.shape:
            value, partial, stacked = _forms(args[i], aval, mesh)
            before.append(_relabelled(value, partial, args[i], stacked))
            args[i] = value
    for i, aval in enumerate(out_avals):
        if aval.sharding.spec.unreduced and returns[i].shape != aval.shape:
            value, partial, stacked = _forms(returns[i], aval, mesh)
            after.append(_relabelled(returns[i], stacked, value, partial))
            returns[i] = value
    return Region(tuple(args), (*before, *main.ops, *after), tuple(returns))


def _forms(terms: Value, aval: Any, mesh: Mesh) -> tuple[Value, Sharding, Sharding]:
    """The partial value that `terms` stand for, its sharding, and theirs."""
    partial = Sharding.from_spec(aval.sharding.spec, mesh).with_rank(aval.ndim)
    axes = [mesh.axis(name) for name in mesh.names if name in aval.sharding.spec.unreduced]
    leading = [tuple(axes)] if terms.rank == aval.ndim + 1 else [(axis,) for axis in axes]
    stacked = Sharding.of(mesh, (*leading, *partial.dims), (), "sum")
    return Value(terms.type.with_shape(aval.shape)), partial, stacked


def _relabelled(source: Value, sharding: Sharding, result: Value, result_sharding: Sharding) -> Op:
    shape = padded_tile_type(result.type, result_sharding).shape
    body = StableHloBuilder().region(
        [padded_tile_type(source.type, sharding)], lambda b, tile: [b.reshape(tile, shape)]
    )
    attrs = ("in_shardings", (sharding,)), ("out_shardings", (result_sharding,)), ("mesh", sharding.mesh)
    return Op("sdy.manual_computation", (source,), (result,), attrs, (body,))
