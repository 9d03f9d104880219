"""Trace a function, and settle the type, the memory and the promise of each argument and result. Nothing is planned."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from shardwright.api.boundary import (
    Entry,
    PyTree,
    broadcast_prefix,
    leaves_a_choice,
    named_memory,
    type_constraint,
    type_spec,
)
from shardwright.api.model_mesh import stage_on_own_mesh
from shardwright.api.settings import Settings
from shardwright.core.ir import Type
from shardwright.core.ir.program import DEVICE
from shardwright.core.sharding import Constraint, Mesh, Sharding
from shardwright.jax_runtime.arrays import memory_of
from shardwright.jax_runtime.convention import Holding
from shardwright.jax_runtime.trace import Argument, Staged, shape_of, stage


@dataclass(frozen=True)
class Deferred:
    """In place of a sharding: one that another call's plan chooses. To ask for it is to plan that call."""

    sharding: Callable[[], Sharding]
    memory: str


def requested_memory(given: object) -> str | None:
    return given.memory if isinstance(given, Deferred) else named_memory(given)


class Leaf(NamedTuple):
    """One argument or result: its shape, what the user said of its sharding, and how a `jax.Array` holds it."""

    shape: jax.ShapeDtypeStruct
    entry: Entry
    holding: Holding = Holding()
    is_ref: bool = False

    @property
    def key(self) -> Hashable:
        """All of it that a plan depends on."""
        return self.shape.shape, self.shape.dtype, self.shape.weak_type, self.entry.given, self.holding, self.is_ref

    def promise(self, mesh: Mesh, type: Type | None = None) -> Constraint:
        """For the leaf as JAX shapes it; or for `type`, the program's own, where a random key has more dimensions."""
        entry = self.entry
        rank = len(self.shape.shape)
        if isinstance(entry.given, Deferred):
            sharding = entry.given.sharding()
            entry = entry._replace(given=sharding.with_dims(sharding.dims[:rank]))
        return entry.constraint(type or Type(self.shape.shape, "f32"), mesh, rank)


class Signature(NamedTuple):
    staged: Staged
    arguments: list[Leaf]  # the arrays that the function closed over, and then its own
    results: list[Leaf]  # the function's own, and then the last value of each ref


def trace_signature(
    function: Callable[..., PyTree], given: Sequence[Leaf], out_shardings: PyTree, settings: Settings, typed_first: bool
) -> Signature:
    """`function` takes the flat arguments `given`. `typed_first` is as for `stage`."""
    own = [_settle_argument(leaf, settings.mesh) for leaf in given]
    fetched = {i for i, leaf in enumerate(own) if leaf.holding.memory != DEVICE and given[i].holding.memory == DEVICE}
    staged = _stage(_fetching(function, fetched), own, settings, typed_first)
    is_typed = staged.is_typed and is_on(settings, staged)
    constants = [Leaf(shape_of(constant), Entry(), Holding(memory_of(constant))) for constant in staged.constants]
    arguments = constants + own

    entries = broadcast_prefix(out_shardings, jax.tree.structure(staged.results), "out_shardings")
    entries += [arguments[i].entry for i in staged.refs]
    asks_the_planner = is_typed and any(leaves_a_choice(leaf.entry.given) for leaf in own)
    results = []
    for entry, aval in zip(entries, staged.traced.jaxpr.out_avals, strict=True):
        holding = _result_holding(entry, aval, settings)
        if is_typed and entry.given is None:
            entry = entry._replace(given=_promise_of_type(aval, asks_the_planner, settings))
        results.append(Leaf(shape_of(aval), entry, holding))
    return Signature(staged, arguments, results)


def is_on(settings: Settings, staged: Staged) -> bool:
    """Whether the function was traced on the mesh that is planned for, and not on one of its own."""
    return staged.mesh.shape_tuple == settings.abstract_mesh.shape_tuple


def _stage(function: Callable[..., PyTree], leaves: Sequence[Leaf], settings: Settings, typed_first: bool) -> Staged:
    planned = settings.abstract_mesh

    def stage_on(mesh: AbstractMesh) -> Staged:
        if mesh is planned:
            return stage(function, [_abstract_argument(leaf, settings) for leaf in leaves], mesh, typed_first)
        return stage(function, list(map(_untyped_argument, leaves)), mesh, typed_first=False)

    return stage_on(planned) if settings.keep_constraints else stage_on_own_mesh(stage_on, planned)


def _settle_argument(leaf: Leaf, mesh: Mesh) -> Leaf:
    """Without a word on it, an argument stays in the memory where it is."""
    memory = requested_memory(leaf.entry.given) or leaf.holding.memory
    unreduced = leaf.holding.unreduced and bool(leaf.promise(mesh).sharding.partial)
    return leaf._replace(holding=leaf.holding._replace(memory=memory, unreduced=unreduced))


def _untyped_argument(leaf: Leaf) -> Argument:
    return Argument(leaf.shape, memory=leaf.holding.memory, is_ref=leaf.is_ref)


def _abstract_argument(leaf: Leaf, settings: Settings) -> Argument:
    holding = leaf.holding
    if not settings.abstract_mesh.explicit_axes:
        return _untyped_argument(leaf)
    sharding = leaf.promise(settings.mesh).sharding
    is_unreduced = holding.unreduced or bool(_spec_in(leaf.entry.given).unreduced)
    spec = type_spec(sharding, leaf.shape.shape, settings.abstract_mesh, is_unreduced, holding.reduced)
    return Argument(leaf.shape, spec, holding.memory, leaf.is_ref)


def _result_holding(entry: Entry, aval: jax.core.ShapedArray, settings: Settings) -> Holding:
    memory = requested_memory(entry.given) or memory_of(aval)
    if not settings.abstract_mesh.explicit_axes:
        return Holding(memory)
    spec = aval.sharding.spec if entry.given is None else _spec_in(entry.given)
    is_even = Leaf(shape_of(aval), entry).promise(settings.mesh).sharding.is_even(aval.shape)
    return Holding(memory, bool(spec.unreduced) and is_even, spec.reduced)


def _promise_of_type(aval: jax.core.ShapedArray, asks_the_planner: bool, settings: Settings) -> Constraint | None:
    """Where nothing is said of a result, it has the sharding in its type.

    Types know nothing of what the planner chooses for an argument. So once the user asks it to, a type without any axis
    does not count.
    """
    spec = aval.sharding.spec
    names_an_axis = any(spec.partitions) or spec.unreduced or spec.reduced
    if asks_the_planner and not names_an_axis:
        return None
    return type_constraint(spec, aval.ndim, settings.abstract_mesh, settings.mesh)


def _spec_in(given: object) -> PartitionSpec:
    spec = given.spec if isinstance(given, NamedSharding) else given
    return spec if isinstance(spec, PartitionSpec) else PartitionSpec()


def _fetching(function: Callable[..., PyTree], fetched: set[int]) -> Callable[..., PyTree]:
    """Only `in_shardings` puts these arguments on the host. By their types the function expects them on the device."""
    if not fetched:
        return function

    def call(*arrays: jax.Array) -> PyTree:
        on_device = [jax.device_put(x, jax.memory.Space.Device) if i in fetched else x for i, x in enumerate(arrays)]
        return function(*on_device)

    call.__name__ = function.__name__
    return call
