"""Every use of JAX's private names. Each is tested under both supported versions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax._src import callback, config, core, custom_partitioning, debugging, distributed, pjit
from jax._src import mesh as meshes
from jax._src.interpreters import mlir
from jax._src.lib import _jax

_TRACE_SETTINGS = (
    config.enable_x64,
    config.default_matmul_precision,
    config.threefry_partitionable,
    config.default_prng_impl,
    config.numpy_dtype_promotion,
)


def hoisted_constants(lowered: jax.stages.Lowered) -> list[Any]:
    """Closed-over arrays that JAX made the leading arguments of `main`, as 0.12 does with large ones."""
    return list(lowered._lowering.const_args)  # type: ignore[attr-defined]


def closed_over_tracers(traced: jax.stages.Traced) -> list[Any]:
    """Values of an outer trace that the function uses. They are the leading arguments of its jaxpr."""
    return list(traced._consts)


def load_lapack() -> None:
    """Register the CPU's linear algebra kernels. JAX does so only when it lowers such an op itself."""
    from jaxlib import lapack

    lapack.prepare_lapack_call("potrf_ffi", jax.numpy.dtype("float32"))


def host_callbacks(lowered: jax.stages.Lowered) -> list[Any]:
    return list(lowered._lowering.compile_args["host_callbacks"])  # type: ignore[attr-defined]


def lower(traced: jax.stages.Traced, platform: str, rules: Sequence[tuple[Any, Any]]) -> jax.stages.Lowered:
    """Lower with our own `rules` for some primitives."""
    parameters = mlir.LoweringParameters(override_lowering_rules=tuple(rules))  # type: ignore[arg-type]
    return traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)


def ir_type(ctx: mlir.LoweringRuleContext, aval: Any) -> Any:
    return mlir.aval_to_ir_type(ctx.module_context, aval)


def is_per_device(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the op lies inside a `shard_map`."""
    return bool(getattr(ctx.module_context.axis_context, "manual_axes", ()))


def custom_partitioning_p() -> Any:
    return custom_partitioning.custom_partitioning_p


def sharding_rule(params: dict[str, Any], mesh: Any, op: Any) -> Any:
    """The `sdy.sharding_rule` of a `custom_partitioning` call, from any of the forms in which it may be given."""
    rule, types = params["sharding_rule"], ([v.type for v in op.operands], [v.type for v in op.results])
    if callable(rule):
        rule = rule(*params["static_args"], mesh, *types)
        rule, sizes = rule if isinstance(rule, list | tuple) else (rule, {})
        rule = custom_partitioning.str_to_sdy_sharding_rule(rule, **sizes) if isinstance(rule, str) else rule
    return custom_partitioning.sdy_sharding_rule_to_mlir(rule, *types)


def without_constraints() -> list[tuple[Any, Any]]:
    """Lowering rules that ignore `with_sharding_constraint` and `reshard`."""
    return [(primitive, lambda ctx, x, **_: [x]) for primitive in (pjit.sharding_constraint_p, pjit.reshard_p)]


def artifact(text: str, version: str) -> bytes:
    """A module as a portable artifact, with CHLO ops spelt out."""
    return _jax.mlir.serialize_portable_artifact(text, version, True)


def callback_primitives() -> list[Any]:
    return [debugging.debug_callback_p, debugging.debug_print_p, callback.io_callback_p, callback.pure_callback_p]


def callback_effects() -> set[Any]:
    """An effect that every transformation lets through, and that `jax.effects_barrier` waits for."""
    return {debugging.debug_effect}


def cluster() -> Any:
    """The client of `jax.distributed`'s store of keys and values."""
    return distributed.global_state.client


def calls_back(traced: jax.stages.Traced) -> bool:
    kinds = debugging.DebugEffect, debugging.OrderedDebugEffect, callback.IOEffect, callback.OrderedIOEffect
    return any(isinstance(effect, kinds) for effect in traced.jaxpr.effects)


def is_tracing() -> bool:
    return not core.trace_state_clean()


def context_mesh() -> Any:
    """That of `jax.set_mesh`, also inside `jax.jit`."""
    return meshes.get_concrete_mesh()


def trace_settings() -> tuple[Any, ...]:
    """The settings under which a function traces to another program."""
    return tuple([setting.value for setting in _TRACE_SETTINGS])
