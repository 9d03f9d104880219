"""Turn a JAX function into a StableHLO module for one device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.mlir import ir

from shardwright.errors import ShardingError
from shardwright.runtime import private
from shardwright.runtime.kernels import Kernels

# Larger closed-over arrays become arguments, so that they are sharded and stay out of the program's text.
_INLINE_BYTES = 1 << 16


class Traced(NamedTuple):
    """`main` takes `constants`, then the arguments. `results` is a tree of shapes."""

    module: ir.Module
    constants: list[Any]
    results: Any
    hosted: list[Any]  # the Python objects that the module's custom calls refer to


def trace(
    function: Callable[..., Any], shapes: Sequence[Any], mesh: jax.sharding.AbstractMesh, platform: str
) -> Traced:
    """`function` takes flat arguments. It is traced with `mesh` in context, so that it can name the axes."""
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(function, keep_unused=True).trace(*shapes)
        closed, results, constants = traced.jaxpr, traced.out_info, private.closed_over_tracers(traced)
        if constants or sum(getattr(c, "nbytes", 0) for c in closed.consts) > _INLINE_BYTES:
            count, constants = len(closed.consts), [*closed.consts, *constants]

            def opened(*values: Any) -> Any:
                return jax.core.eval_jaxpr(closed.jaxpr, values[:count], *values[count:])

            opened.__name__ = function.__name__
            traced = jax.jit(opened, keep_unused=True).trace(*map(shape_of, constants), *shapes)
        kernels = Kernels(mesh, platform)
        lowered = private.lower(traced, platform, kernels.rules)
    if private.host_callbacks(lowered):
        raise ShardingError(
            f"{function.__name__} has a host callback, such as jax.debug.print, which cannot be partitioned. "
            "Return the value, and call back outside."
        )
    return Traced(
        lowered.compiler_ir("stablehlo"), [*private.hoisted_constants(lowered), *constants], results, kernels.found
    )


def shape_of(value: Any) -> jax.ShapeDtypeStruct:
    aval = value if isinstance(value, jax.ShapeDtypeStruct) else jax.typeof(value)
    dtype = jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(aval.shape, dtype, weak_type=aval.weak_type)
