"""One `sw.jit` inside another. The outer planner sees through it, and its boundary is still a promise."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from shardwright.api.boundary import Entry, constraint_of, memory_in, spec_of, spread, type_spec
from shardwright.api.settings import Settings
from shardwright.core.ir import Type
from shardwright.core.sharding import Constraint
from shardwright.jax_runtime.arrays import memory_of, space_of
from shardwright.jax_runtime.trace import automatic
from shardwright.jax_runtime.uneven import is_uneven, value_of


def nested(function: Callable[..., Any], ins: Sequence[Entry], outs: Any, settings: Settings) -> Callable[..., Any]:
    """`function`, which takes flat arguments, with its boundary as constraints. `outs` is a prefix of its result."""
    if settings.compiler_options:
        raise settings.nested_options(function.__name__)

    def keep(x: Any, entry: Entry) -> Any:
        x = value_of(x)
        if entry[0] is None or isinstance(x, jax.Ref):
            return x
        x = constrained(x, constraint_of(*entry, Type(jax.typeof(x).shape, "f32"), settings.mesh), settings)
        memory = memory_in(entry[0]) or memory_of(x)
        return x if memory == memory_of(x) else jax.device_put(x, space_of(memory))

    def call(*arrays: Any) -> Any:
        arrays = tuple(map(keep, arrays, ins))
        around = jax.sharding.get_abstract_mesh()
        with jax.sharding.use_abstract_mesh(around if _is_around(settings) else automatic(settings.abstract_mesh)):
            result = function(*arrays)
        leaves, tree = jax.tree.flatten(result, is_uneven)
        return tree.unflatten(map(keep, leaves, spread(outs, tree, "out_shardings")))

    call.__name__ = function.__name__
    return jax.jit(call)


def _is_around(settings: Settings) -> bool:
    return jax.sharding.get_abstract_mesh().shape_tuple == settings.abstract_mesh.shape_tuple


def constrained(x: Any, promise: Constraint, settings: Settings) -> Any:
    """`x` under the promise, if the mesh around it can say that."""
    mesh, shape = jax.sharding.get_abstract_mesh(), jax.typeof(x).shape
    has_whole_axes = all(axis.size == axis.full for axis in promise.sharding.axes)
    if not (has_whole_axes and len(promise.open) < len(shape) and _is_around(settings)):
        return x
    if mesh.are_all_axes_auto:
        return jax.lax.with_sharding_constraint(x, PartitionSpec(*spec_of(promise, PartitionSpec.UNCONSTRAINED)))
    if not mesh.are_all_axes_explicit:
        return x
    own = jax.typeof(x).sharding.spec
    wanted = type_spec(promise.sharding, shape, mesh, unreduced=bool(own.unreduced))
    return x if promise.open else jax.sharding.reshard(x, wanted)
