"""From the shardings that users give for arguments and results to a constraint for each leaf."""

from __future__ import annotations

import json
from collections.abc import Sequence
from enum import Enum
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.tree_util import DictKey, KeyPath

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Type
from shardwright.core.ir.types import identity
from shardwright.core.sharding import Constraint, Mesh, Sharding, count

PyTreeDef = Any  # JAX's class has no type stubs.
# What the user gave for one leaf, and where: a root such as "in_shardings" and a path.
Entry = tuple[Any, str, KeyPath]


class Auto(Enum):
    AUTO = "AUTO"

    def __repr__(self) -> str:
        return "AUTO"


AUTO = Auto.AUTO
"""In place of a sharding, or of one dimension's axes in a PartitionSpec: the planner chooses."""


def path_text(root: str, path: KeyPath) -> str:
    steps = (
        f"[{json.dumps(k.key, ensure_ascii=False)}]" if isinstance(k, DictKey) and isinstance(k.key, str) else str(k)
        for k in path
    )
    return root + "".join(steps)


def spread(given: Any, tree: PyTreeDef, root: str) -> list[Entry]:
    """For each leaf of `tree`, the entry of the prefix `given` that covers it, and where that entry stands."""
    found: list[Entry] = []

    def visit(entry: Any, node: PyTreeDef, path: KeyPath) -> None:
        own: PyTreeDef
        children, own = jax.tree_util.tree_flatten_with_path(entry, is_leaf=lambda x: x is not entry)
        if entry is None or (jax.tree_util.treedef_is_leaf(own) and own.num_leaves == 1):
            found.extend([(entry, root, path)] * node.num_leaves)
            return
        mine, theirs, subtrees = own.node_data(), node.node_data(), node.children()
        sequences = mine and theirs and {mine[0], theirs[0]} <= {list, tuple}
        if (mine != theirs and not sequences) or len(children) != len(subtrees):
            what = "arguments have" if root == "in_shardings" else "result has"
            raise ShardingError(
                f"{path_text(root, path)} is {_described(own)}, but the {what} {_described(node)} there. "
                "Give the same structure, or one sharding for all of it."
            )
        for (step, child), subtree in zip(children, subtrees, strict=True):
            visit(child, subtree, path + step)

    visit(given, tree, ())
    return found


def _described(node: PyTreeDef) -> str:
    data = node.node_data()
    if data is None:
        return "an array"
    if data[0] is dict:
        return f"a dict with the keys {', '.join(json.dumps(k, default=repr) for k in data[1])}"
    return "None" if data[0] is type(None) else f"a {data[0].__name__} of {len(node.children())}"


def constraint_of(entry: Any, root: str, path: KeyPath, type: Type, mesh: Mesh, rank: int | None = None) -> Constraint:
    """`rank` is the array's own, where that is less than its type's, as for random keys."""
    try:
        constraint = _constraint(entry, type.rank if rank is None else rank, mesh)
        sharding = constraint.sharding.with_rank(type.rank)
        if sharding.partial and identity(sharding.reduction, type.dtype) is None:
            raise ShardingError(f"{type.dtype} has no {sharding.reduction}. Use another reduction.")
        return Constraint(sharding, constraint.open, constraint.barred)
    except ShardingError as error:
        shown = (
            f'"{entry}"' if isinstance(entry, str | Sharding) else repr(getattr(entry, "spec", entry)).replace("'", '"')
        )
        raise ShardingError(f"{path_text(root, path)} is {shown.replace('PartitionSpec', 'P')}, but {error}") from None


def _constraint(entry: Any, rank: int, mesh: Mesh) -> Constraint:
    if entry is None or entry is AUTO:
        return Constraint.free(mesh, rank)
    if isinstance(entry, Constraint):
        return entry
    if isinstance(entry, PartitionSpec):
        entries = list(entry.partitions)
        opened = frozenset(d for d, axes in enumerate(entries) if axes is AUTO or axes is PartitionSpec.UNCONSTRAINED)
        closed = (
            entry.update(partitions=[None if d in opened else axes for d, axes in enumerate(entries)])
            if opened
            else entry
        )
        return Constraint(Sharding.from_spec(closed, mesh).with_rank(rank), opened)
    if isinstance(entry, str):
        return Constraint(Sharding.parse(entry, mesh).with_rank(rank))
    if not isinstance(entry, NamedSharding | Sharding):
        raise ShardingError("that is no sharding. Give a PartitionSpec, a NamedSharding, a sw.Sharding or sw.AUTO.")
    own = Mesh.of(entry.mesh)
    constraint = (
        Constraint(entry.with_rank(rank)) if isinstance(entry, Sharding) else _constraint(entry.spec, rank, own)
    )
    if own == mesh:
        return constraint
    placeless = own.device_ids is None and not isinstance(entry.mesh, jax.sharding.Mesh)
    adopted = {axis: mesh.adopt(axis) for axis in constraint.sharding.axes}
    if own.size != mesh.size or None in adopted.values() or not (placeless or own.device_ids == mesh.device_ids):
        raise ShardingError(
            f"its mesh is ({own}) and the plan's is ({mesh}). Give both the same devices in the same order."
        )
    old = constraint.sharding
    *dims, partial = (tuple(part for axis in axes for part in adopted[axis] or ()) for axes in (*old.dims, old.partial))
    return Constraint(Sharding.of(mesh, tuple(dims), partial, old.reduction), constraint.open)


def leaves_a_choice(given: Any) -> bool:
    """Whether the user has asked the planner to choose."""
    open_dims = (AUTO, PartitionSpec.UNCONSTRAINED)
    return given is AUTO or (isinstance(given, PartitionSpec) and any(dim in open_dims for dim in given.partitions))


def memory_in(given: Any) -> str | None:
    """The memory kind that a sharding names."""
    return given.memory_kind if isinstance(given, NamedSharding) else None


def spec_of(promise: Constraint, free: Any) -> list[Any]:
    """The entries of a `PartitionSpec`, with `free` for the open dimensions."""
    dims = enumerate(promise.sharding.dims)
    return [free if d in promise.open else tuple(axis.name for axis in axes) or None for d, axes in dims]


def type_spec(
    sharding: Sharding,
    shape: Sequence[int],
    mesh: AbstractMesh,
    unreduced: bool = False,
    reduced: frozenset[str] = frozenset(),
) -> PartitionSpec:
    """What JAX's types can say of a sharding: whole explicit axes, where they divide a dimension."""
    entries = []
    for axes, size in zip(sharding.dims, shape, strict=False):
        is_sayable = size % count(axes) == 0 and all(axis.size == axis.full for axis in axes)
        entries.append(tuple(axis.name for axis in axes if is_sayable and axis.name in mesh.explicit_axes) or None)
    partial = frozenset(axis.name for axis in sharding.partial if unreduced)
    return PartitionSpec(*entries, unreduced=partial, reduced=reduced - {axis.name for axis in sharding.axes})


def type_constraint(spec: PartitionSpec, rank: int, typed: AbstractMesh, mesh: Mesh) -> Constraint:
    """A type says all about the explicit axes, and nothing about the others."""
    sharding = Sharding.from_spec(spec, mesh).with_rank(rank)
    if typed.are_all_axes_explicit:
        return Constraint(sharding)
    return Constraint(sharding, frozenset(range(rank)), tuple(a for a in mesh.axes if a.name in typed.explicit_axes))
