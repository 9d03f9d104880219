"""Turn a JAX function into a StableHLO module for one device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from shardwright.errors import ShardingError
from shardwright.formats.read import Module, read
from shardwright.ir import Op, Region
from shardwright.ir.program import with_constraints
from shardwright.runtime import private
from shardwright.runtime.callbacks import Callbacks
from shardwright.runtime.kernels import Kernels
from shardwright.sharding import Mesh

# Larger closed-over arrays become arguments, so that they are sharded and stay out of the program's text.
_INLINE_BYTES = 1 << 16


class Staged(NamedTuple):
    """`function` takes `constants`, then the arguments, and returns a flat list. `results` is a tree of shapes."""

    function: Callable[..., list[Any]]
    traced: jax.stages.Traced
    constants: list[Any]
    results: Any
    mesh: AbstractMesh


def stage(
    function: Callable[..., Any], shapes: Sequence[Any], mesh: AbstractMesh, specs: Callable[[], Sequence[Any]]
) -> Staged:
    """`function` takes flat arguments. It is traced with `mesh` in context, so that it can name the axes.

    A function for one device does not say how explicit axes pass through it, so they count as automatic. One that
    fails for that reason is traced again, with its arguments' `specs` in their types.
    """
    automatic = AbstractMesh(mesh.axis_sizes, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    if AxisType.Explicit not in mesh.axis_types:
        return _stage(function, shapes, mesh)
    with suppress(Exception):
        return _stage(function, shapes, automatic)
    typed = [s.update(sharding=NamedSharding(mesh, spec)) for s, spec in zip(shapes, specs(), strict=True)]
    return _stage(function, typed, mesh)


def _stage(function: Callable[..., Any], shapes: Sequence[Any], mesh: AbstractMesh) -> Staged:
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(function, keep_unused=True).trace(*shapes)
        closed, results, constants = traced.jaxpr, traced.out_info, private.closed_over_tracers(traced)
        opens = bool(constants) or sum(getattr(c, "nbytes", 0) for c in closed.consts) > _INLINE_BYTES
        count, constants = (len(closed.consts), [*closed.consts, *constants]) if opens else (0, [])

        def opened(*values: Any) -> list[Any]:
            return jax.core.eval_jaxpr(closed.jaxpr, values[:count] if opens else closed.consts, *values[count:])

        opened.__name__ = function.__name__
        if opens:
            traced = jax.jit(opened, keep_unused=True).trace(*map(shape_of, constants), *shapes)
    return Staged(opened, traced, constants, results, mesh)


def lower(
    staged: Staged, mesh: Mesh, platform: str, rules: Sequence[tuple[Any, Any]]
) -> tuple[Module, list[Any], list[Any]]:
    """The module; the constants that it takes ahead of `staged.constants`; and its host callbacks."""
    kernels = Kernels(staged.mesh, platform)
    callbacks = Callbacks(kernels.found)
    with jax.sharding.use_abstract_mesh(staged.mesh):
        lowered = private.lower(staged.traced, platform, (*kernels.rules, *callbacks.rules, *rules))
    if private.host_callbacks(lowered):
        raise ShardingError(
            "The function has a kind of host callback that cannot be partitioned. Use jax.debug.callback."
        )
    module = read(lowered.compiler_ir("stablehlo"), mesh, staged.function.__name__, kernels.found)
    main, functions = module.functions[module.main], dict(module.functions)
    # Ordered effects bring tokens. We keep callbacks in order ourselves.
    tokens = sum(not arg.type.is_tensor for arg in main.args)
    made = tuple(Op("stablehlo.create_token", (), (arg,)) for arg in main.args[:tokens])
    functions[module.main] = Region(main.args[tokens:], made + main.ops, main.returns[tokens:])
    if AxisType.Explicit in staged.mesh.axis_types:
        functions = {name: with_constraints(body, _is_asked_for) for name, body in functions.items()}
    return module._replace(functions=functions), private.hoisted_constants(lowered), callbacks.found


def _is_asked_for(op: Op) -> bool:
    """Under explicit axes JAX constrains every result. Only what the user asked for is a promise."""
    return op.location().scope.endswith(("reshard", "sharding_constraint"))


def shape_of(value: Any) -> jax.ShapeDtypeStruct:
    aval = value if isinstance(value, jax.ShapeDtypeStruct) else jax.typeof(value)
    dtype = jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(aval.shape, dtype, weak_type=aval.weak_type)
