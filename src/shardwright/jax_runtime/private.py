"""Every use of JAX's private names. Each is tested under both supported versions."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import jax
from jax._src import (
    callback,
    checkify,
    config,
    core,
    custom_partitioning,
    debugging,
    dispatch,
    distributed,
    pjit,
    tree_util,
    util,
)
from jax._src import mesh as meshes
from jax._src.interpreters import mlir
from jax._src.lib import _jax

from shardwright.core.errors import ShardingError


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


def outer_effects(traced: jax.stages.Traced) -> set[Any]:
    """The effects of a call, as the program around it must see them so as to keep it.

    A failed check is `checkify`'s to handle. Named axes and the function's own refs do not show from outside.
    """
    unseen = core.NamedAxisEffect, core.InternalMutableArrayEffect
    effects = {effect for effect in traced.jaxpr.effects if not isinstance(effect, unseen)}
    checks = {effect for effect in effects if isinstance(effect, checkify.ErrorEffect)}
    return checks | (callback_effects() if effects - checks else set())


def transfer_rule() -> tuple[Any, Any]:
    """A lowering of `device_put` that marks each move between memories, on every platform."""

    def lower_one(ctx: mlir.LoweringRuleContext, x: Any, target: Any, before: Any, after: Any) -> Any:
        if before.memory_space == after.memory_space:
            return x
        if isinstance(target, jax.sharding.NamedSharding) and not is_per_device(ctx):
            x = mlir.wrap_with_sharding_op(ctx, x, after, target._to_sdy_sharding(after.ndim))
        memory = getattr(target, "memory_kind", None) or core.mem_space_to_kind(after.memory_space)
        return mlir.wrap_with_memory_kind(ctx.module_context, x, memory, after)

    def rule(ctx: mlir.LoweringRuleContext, *xs: Any, devices: Sequence[Any], **_: Any) -> list[Any]:
        return list(map(partial(lower_one, ctx), xs, devices, ctx.avals_in, ctx.avals_out))

    return dispatch.device_put_p, rule


def refusal_of_inspection() -> tuple[Any, Any]:
    def refuse(*_: Any, **__: Any) -> Any:
        raise ShardingError(
            "jax.debug.inspect_array_sharding asks XLA's partitioner, which does not run. Read plan.explain() instead."
        )

    return debugging.inspect_sharding_p, refuse


def on_checkify(primitive: Any, rule: Callable[..., Any]) -> None:
    """`rule` gets a function that adds the checks to a jaxpr, a key for what that does, the error and the operands."""

    def with_global_codes(error: Any, kinds: Any, *operands: Any, **params: Any) -> Any:
        def add_checks(jaxpr: Any, *inputs: Any) -> Any:
            return checkify.checkify_jaxpr(jaxpr, kinds, *inputs)

        return rule(add_checks, kinds, error, *operands, **params)

    def with_a_counter(counter: Any, error: Any, kinds: Any, *operands: Any, **params: Any) -> Any:
        """JAX 0.12 numbers the checks of each transformation from 0."""

        def add_checks(jaxpr: Any, *inputs: Any) -> Any:
            return checkify.checkify_jaxpr(counter, jaxpr, kinds, *inputs)

        error, results = rule(add_checks, (kinds, counter.current_code), error, *operands, **params)
        while counter.current_code <= max(error._metadata, default=-1):  # The rule may have had them cached.
            counter.next_code()
        return error, results

    checkify.error_checks[primitive] = with_a_counter if hasattr(checkify, "CheckifyContext") else with_global_codes


def keep_weakly_in_caches(kind: type) -> None:
    """JAX's caches would keep a primitive's parameters of this type alive, and all that they refer to."""
    util.weakref_cache_key_types.add(kind)


def clear_with_caches(cache: Any) -> None:
    """`jax.clear_caches` will call its `cache_clear`, for as long as it lives."""
    util.register_cache(cache, "shardwright")


def register_slow_pytree(kind: type, flatten_with_keys: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    """For a node whose leaves are computed. JAX's fast dispatch would take them for a program's very outputs."""

    def flatten(node: Any) -> tuple[list[Any], Any]:
        keyed, rest = flatten_with_keys(node)
        return [leaf for _, leaf in keyed], rest

    for registry in tree_util._all_registries:
        if registry is tree_util.dispatch_registry:
            registry.register_node(kind, lambda node: ([NotImplemented], None), unflatten, None)
        else:
            registry.register_node(kind, flatten, unflatten, flatten_with_keys)


def aval_of(shape: jax.ShapeDtypeStruct) -> Any:
    return core.shaped_abstractify(shape)


def is_tracing() -> bool:
    return not core.trace_state_clean()


def context_mesh() -> Any:
    """That of `jax.set_mesh`, also inside `jax.jit`."""
    return meshes.get_concrete_mesh()


def trace_context() -> Hashable:
    """All that JAX counts as able to change what a function traces to, and the devices of `jax.set_mesh`."""
    return config.trace_context(), meshes.get_concrete_mesh()
