"""Unreduced arrays on a module's boundary.

JAX 0.12 lowers one as a *stacked* tensor, with leading dimensions for its terms. To the planner it is a *partial* value
of the shape that the user sees. On each device the two hold the same elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.core import ShapedArray

from shardwright.core.ir import Op, Region, Value
from shardwright.core.rules.builder import padded_tile_type
from shardwright.core.sharding import Mesh, Sharding
from shardwright.stablehlo.builder import StableHloBuilder


class _Form(NamedTuple):
    """An unreduced array, either stacked or partial."""

    value: Value
    sharding: Sharding


def with_partial_values(main: Region, in_avals: Sequence[Any], out_avals: Sequence[Any], mesh: Mesh) -> Region:
    """`main` with partial values in the place of stacked ones. It may have arguments ahead of those of `in_avals`."""
    args = list(main.args)
    prologue = []
    for i, aval in enumerate(in_avals, len(args) - len(in_avals)):
        if _is_stacked(args[i], aval):
            stacked, partial = _both_forms(args[i], aval, mesh)
            prologue.append(_reshape_tiles(partial, stacked))
            args[i] = partial.value
    returns = list(main.returns)
    epilogue = []
    for i, aval in enumerate(out_avals):
        if _is_stacked(returns[i], aval):
            stacked, partial = _both_forms(returns[i], aval, mesh)
            epilogue.append(_reshape_tiles(stacked, partial))
            returns[i] = partial.value
    return Region(tuple(args), (*prologue, *main.ops, *epilogue), tuple(returns))


def _is_stacked(value: Value, aval: ShapedArray) -> bool:
    return bool(aval.sharding.spec.unreduced) and value.shape != aval.shape


def _both_forms(stacked: Value, aval: ShapedArray, mesh: Mesh) -> tuple[_Form, _Form]:
    """The stacked form, and a new value in the partial one."""
    spec = aval.sharding.spec
    sharding = Sharding.from_spec(spec, mesh).with_rank(aval.ndim)
    axes = [mesh.axis(name) for name in mesh.names if name in spec.unreduced]
    # There is one leading dimension for all the axes, or one for each.
    leading = [tuple(axes)] if stacked.rank == aval.ndim + 1 else [(axis,) for axis in axes]
    stacked_sharding = Sharding.of(mesh, (*leading, *sharding.dims), (), "sum")
    return _Form(stacked, stacked_sharding), _Form(Value(stacked.type.with_shape(aval.shape)), sharding)


def _reshape_tiles(source: _Form, result: _Form) -> Op:
    """A `shard_map` from one form to the other."""
    source_tile = padded_tile_type(source.value.type, source.sharding)
    result_tile = padded_tile_type(result.value.type, result.sharding)
    body = StableHloBuilder().region([source_tile], lambda b, tile: [b.reshape(tile, result_tile.shape)])
    attrs = (
        ("in_shardings", (source.sharding,)),
        ("out_shardings", (result.sharding,)),
        ("mesh", source.sharding.mesh),
    )
    return Op("sdy.manual_computation", (source.value,), (result.value,), attrs, (body,))
