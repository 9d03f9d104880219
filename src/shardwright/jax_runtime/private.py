"""Every use of JAX's private names. Each is tested under both supported versions.

`Any` here stands for a type of JAX's that is private too, or that differs between the versions.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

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
from jax._src.cudnn import fused_attention_stablehlo, scaled_matmul_stablehlo
from jax._src.interpreters import mlir
from jax._src.lib import _jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.sharding import AbstractMesh, Mesh, NamedSharding
from jax.stages import Lowered, Traced

from shardwright.core.errors import ShardingError

# A primitive, and the rule that lowers it in the place of JAX's own.
LoweringOverride = tuple[Primitive, Callable[..., object]]


# Tracing.


def is_tracing() -> bool:
    return not core.trace_state_clean()


def context_mesh() -> Mesh:
    """The mesh of `jax.set_mesh`, also inside `jax.jit`."""
    return meshes.get_concrete_mesh()


def trace_context() -> Hashable:
    """All that JAX counts as able to change what a function traces to, and the devices of `jax.set_mesh`."""
    return config.trace_context(), meshes.get_concrete_mesh()


def aval_of(shape: jax.ShapeDtypeStruct) -> Any:
    return core.shaped_abstractify(shape)


def closed_over_tracers(traced: Traced) -> list[object]:
    """Values of an outer trace that the function uses. They are the leading arguments of its jaxpr."""
    return list(traced._consts)


# Effects and checks.


def callback_effects() -> set[Any]:
    """An effect that every transformation lets through, and that `jax.effects_barrier` waits for."""
    return {debugging.debug_effect}


def outer_effects(traced: Traced) -> set[Any]:
    """The effects of a call, as the program around it must see them so as to keep it.

    A failed check is `checkify`'s to handle. Named axes and the function's own refs do not show from outside.
    """
    unseen = (core.NamedAxisEffect, core.InternalMutableArrayEffect)
    effects = {effect for effect in traced.jaxpr.effects if not isinstance(effect, unseen)}
    checks = {effect for effect in effects if isinstance(effect, checkify.ErrorEffect)}
    return checks if checks == effects else checks | callback_effects()


def on_checkify(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule` gets a function that adds the checks to a jaxpr, a key for what that does, the error and the operands."""

    def with_global_codes(error: object, kinds: Any, *operands: object, **params: object) -> object:
        def add_checks(jaxpr: Any, *inputs: Any) -> object:
            return checkify.checkify_jaxpr(jaxpr, kinds, *inputs)

        return rule(add_checks, kinds, error, *operands, **params)

    def with_a_counter(counter: Any, error: Any, kinds: Any, *operands: object, **params: object) -> object:
        """JAX 0.12 numbers the checks of each transformation from 0."""

        def add_checks(jaxpr: Any, *inputs: Any) -> object:
            return checkify.checkify_jaxpr(counter, jaxpr, kinds, *inputs)

        error, results = rule(add_checks, (kinds, counter.current_code), error, *operands, **params)
        while counter.current_code <= max(error._metadata, default=-1):  # The rule may have had them cached.
            counter.next_code()
        return error, results

    checkify.error_checks[primitive] = with_a_counter if hasattr(checkify, "CheckifyContext") else with_global_codes


# Lowering.


def lower(traced: Traced, platform: str, rules: Sequence[LoweringOverride]) -> Lowered:
    """Lower with our own `rules` for some primitives."""
    parameters = mlir.LoweringParameters(override_lowering_rules=tuple(rules))  # type: ignore[arg-type]
    return traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)


def hoisted_constants(lowered: Lowered) -> list[object]:
    """Closed-over arrays that JAX made the leading arguments of `main`, as 0.12 does with large ones."""
    return list(lowered._lowering.const_args)  # type: ignore[attr-defined]


def host_callbacks(lowered: Lowered) -> list[object]:
    """The callbacks that JAX's own rules lowered."""
    return list(lowered._lowering.compile_args["host_callbacks"])  # type: ignore[attr-defined]


def ir_type(ctx: mlir.LoweringRuleContext, aval: core.AbstractValue) -> ir.Type:
    return mlir.aval_to_ir_type(ctx.module_context, aval)


def manual_axes(ctx: mlir.LoweringRuleContext) -> frozenset[str]:
    """Those of the `shard_map`s around the op."""
    return frozenset(getattr(ctx.module_context.axis_context, "manual_axes", ()))


def is_per_device(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the op lies inside `shard_map`s that leave no axis to split it."""
    manual = manual_axes(ctx)
    if not manual:
        return False
    sizes = ctx.module_context.axis_context.mesh.shape  # type: ignore[union-attr]
    return all(name in manual or size == 1 for name, size in sizes.items())


def callback_primitives() -> list[Primitive]:
    return [debugging.debug_callback_p, debugging.debug_print_p, callback.io_callback_p, callback.pure_callback_p]


def custom_partitioning_p() -> Primitive:
    return custom_partitioning.custom_partitioning_p


def attention_primitives() -> tuple[Primitive, Primitive]:
    """cuDNN's attention, forward and backward. Their `impl` is the call for one device."""
    cudnn = fused_attention_stablehlo
    return cudnn._dot_product_attention_fwd_p_wrapper, cudnn._dot_product_attention_bwd_p_wrapper


def scaled_primitives() -> list[Primitive]:
    """cuDNN's attention in fp8, and `scaled_matmul`. Their `impl` is the call for one device."""
    return [
        fused_attention_stablehlo._dot_product_attention_fp8_fwd_p_wrapper,
        fused_attention_stablehlo._dot_product_attention_fp8_bwd_p_wrapper,
        scaled_matmul_stablehlo._scaled_matmul_p_wrapper,
    ]


def has_heads_second(layout: int) -> bool:
    """Whether this is cuDNN's layout (batch, heads, sequence, width)."""
    return layout == fused_attention_stablehlo.AttentionLayout.BNTH.value


def sharding_rule(params: Mapping[str, Any], mesh: AbstractMesh, op: ir.Operation) -> ir.Attribute:
    """The `sdy.sharding_rule` of a `custom_partitioning` call, from any of the forms in which it may be given."""
    operand_types = [value.type for value in op.operands]
    result_types = [value.type for value in op.results]
    rule = params["sharding_rule"]
    if callable(rule):
        rule = rule(*params["static_args"], mesh, operand_types, result_types)
        factor_sizes = {}
        if isinstance(rule, list | tuple):
            rule, factor_sizes = rule
        if isinstance(rule, str):
            rule = custom_partitioning.str_to_sdy_sharding_rule(rule, **factor_sizes)
    return custom_partitioning.sdy_sharding_rule_to_mlir(rule, operand_types, result_types)


def without_constraints() -> list[LoweringOverride]:
    """Lowering rules that ignore `with_sharding_constraint` and `reshard`."""
    return [(primitive, lambda ctx, x, **_: [x]) for primitive in (pjit.sharding_constraint_p, pjit.reshard_p)]


def transfer_rule() -> LoweringOverride:
    """A lowering of `device_put` that marks each move between memories, on every platform."""

    def lower_one(ctx: mlir.LoweringRuleContext, x: ir.Value, target: object, before: Any, after: Any) -> ir.Value:
        if before.memory_space == after.memory_space:
            return x
        if isinstance(target, NamedSharding) and not is_per_device(ctx):
            x = mlir.wrap_with_sharding_op(ctx, x, after, target._to_sdy_sharding(after.ndim))
        memory = getattr(target, "memory_kind", None) or core.mem_space_to_kind(after.memory_space)
        return mlir.wrap_with_memory_kind(ctx.module_context, x, memory, after)

    def rule(ctx: mlir.LoweringRuleContext, *xs: ir.Value, devices: Sequence[object], **_: object) -> list[ir.Value]:
        return list(map(partial(lower_one, ctx), xs, devices, ctx.avals_in, ctx.avals_out))

    return dispatch.device_put_p, rule


def inspection_rule() -> LoweringOverride:
    """A lowering of `inspect_array_sharding` that refuses it."""

    def refuse(*args: object, **params: object) -> NoReturn:
        raise ShardingError(
            "jax.debug.inspect_array_sharding asks XLA's partitioner, which does not run. Read plan.explain() instead."
        )

    return debugging.inspect_sharding_p, refuse


def serialize_artifact(text: str, version: str) -> bytes:
    """A module as a portable artifact, with CHLO ops spelt out."""
    return _jax.mlir.serialize_portable_artifact(text, version, True)


# Running.


def load_lapack() -> None:
    """Register the CPU's linear algebra kernels. JAX does so only when it lowers such an op itself."""
    from jaxlib import lapack

    lapack.prepare_lapack_call("potrf_ffi", jax.numpy.dtype("float32"))


def only_compiles(device: jax.Device) -> bool:
    """Whether it is one of a topology that was only described, as by `jax.experimental.topologies`."""
    return isinstance(device.client, _jax.CompileOnlyPyClient)


def distributed_store() -> Any:
    """The client of `jax.distributed`'s store of keys and values, or None if that was not initialised."""
    return distributed.global_state.client


# Caches and pytrees.


def keep_weakly_in_caches(kind: type) -> None:
    """JAX's caches would keep a primitive's parameters of this type alive, and all that they refer to."""
    util.weakref_cache_key_types.add(kind)


def clear_with_caches(cache: object) -> None:
    """`jax.clear_caches` will call its `cache_clear`, for as long as it lives."""
    util.register_cache(cache, "shardwright")


def register_slow_pytree(kind: type, flatten_with_keys: Callable[..., Any], unflatten: Callable[..., object]) -> None:
    """For a node whose leaves are computed. JAX's fast dispatch would take them for a program's very outputs."""

    def flatten(node: object) -> tuple[Iterable[object], Hashable]:
        keyed, rest = flatten_with_keys(node)
        return [leaf for _, leaf in keyed], rest

    for registry in tree_util._all_registries:
        if registry is tree_util.dispatch_registry:
            registry.register_node(kind, lambda node: ([NotImplemented], None), unflatten, None)
        else:
            registry.register_node(kind, flatten, unflatten, flatten_with_keys)
