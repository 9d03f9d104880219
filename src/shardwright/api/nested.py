"""One `sw.jit` inside another. The outer planner sees through it, and its boundary is still a promise."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
from jax.sharding import PartitionSpec

from shardwright.api.boundary import Entry, PyTree, broadcast_prefix, named_memory, spec_entries, type_spec
from shardwright.api.settings import Settings
from shardwright.core.ir import Type
from shardwright.core.sharding import Constraint
from shardwright.jax_runtime.arrays import memory_of, space_of
from shardwright.jax_runtime.trace import with_auto_axes
from shardwright.jax_runtime.uneven import is_uneven, value_of


def with_boundary_constraints(
    function: Callable[..., PyTree], entries: Sequence[Entry], out_shardings: PyTree, settings: Settings
) -> Callable[..., PyTree]:
    """`function`, which takes a flat argument for each of `entries`, with its boundary as sharding constraints."""
    if settings.compiler_options:
        raise settings.nested_options(function.__name__)

    def keep_promise(x: jax.Array, entry: Entry) -> jax.Array:
        x = value_of(x)
        if entry.given is None or isinstance(x, jax.Ref):
            return x
        x = constrain(x, entry.constraint(Type(jax.typeof(x).shape, "f32"), settings.mesh), settings)
        memory = named_memory(entry.given) or memory_of(x)
        return x if memory == memory_of(x) else jax.device_put(x, space_of(memory))

    def call(*arrays: jax.Array) -> PyTree:
        arrays = tuple(map(keep_promise, arrays, entries))
        mesh = (
            jax.sharding.get_abstract_mesh() if _has_context_mesh(settings) else with_auto_axes(settings.abstract_mesh)
        )
        with jax.sharding.use_abstract_mesh(mesh):
            result = function(*arrays)
        leaves, tree = jax.tree.flatten(result, is_uneven)
        return tree.unflatten(map(keep_promise, leaves, broadcast_prefix(out_shardings, tree, "out_shardings")))

    call.__name__ = function.__name__
    return jax.jit(call)


def _has_context_mesh(settings: Settings) -> bool:
    """Whether the mesh of the trace around the call has the same axes as the call's own."""
    return jax.sharding.get_abstract_mesh().shape_tuple == settings.abstract_mesh.shape_tuple


def constrain(x: jax.Array, promise: Constraint, settings: Settings) -> jax.Array:
    """`x` under the promise, if the mesh around it can say that."""
    mesh = jax.sharding.get_abstract_mesh()
    aval = jax.typeof(x)
    has_sub_axes = any(axis.size != axis.full for axis in promise.sharding.axes)
    is_all_open = len(promise.open) >= len(aval.shape)
    if has_sub_axes or is_all_open or not _has_context_mesh(settings):
        return x
    if mesh.are_all_axes_auto:
        return jax.lax.with_sharding_constraint(x, PartitionSpec(*spec_entries(promise, PartitionSpec.UNCONSTRAINED)))
    if mesh.are_all_axes_explicit and not promise.open:
        is_unreduced = bool(aval.sharding.spec.unreduced)
        return jax.sharding.reshard(x, type_spec(promise.sharding, aval.shape, mesh, is_unreduced))
    return x
