"""From the shardings that users give for arguments and results to a constraint for each leaf.

A function's *boundary* is its arguments and results. The constraint on one of them is a *promise*: every plan keeps it.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec
from jax.tree_util import DictKey, KeyPath

from shardwright.core.errors import ShardingError
from shardwright.core.ir import Type
from shardwright.core.ir.types import identity
from shardwright.core.sharding import Axes, Constraint, Mesh, Sharding, count

PyTree = Any
PyTreeDef = Any  # JAX's class has no type stubs.
MeshLike = jax.sharding.Mesh | AbstractMesh | Mesh | Mapping[str, int] | str


class Auto(Enum):
    """In place of a sharding, or of one dimension's axes in a `PartitionSpec`: the planner chooses."""

    AUTO = "AUTO"

    def __repr__(self) -> str:
        return "AUTO"


AUTO = Auto.AUTO
"""In place of a sharding, or of one dimension's axes in a `PartitionSpec`: the planner chooses."""


class Entry(NamedTuple):
    """What the user gave as the sharding of one leaf, and where that stands, for messages."""

    given: object = None  # None if nothing was said
    root: str = ""  # such as "in_shardings"
    path: KeyPath = ()

    def constraint(self, type: Type, mesh: Mesh, rank: int | None = None) -> Constraint:
        return constraint_of(self.given, self.root, self.path, type, mesh, rank)


def path_text(root: str, path: KeyPath) -> str:
    """A place in a pytree as Python would index it, such as `params["up"][0]`."""
    text = root
    for key in path:
        if isinstance(key, DictKey) and isinstance(key.key, str):
            text += f"[{json.dumps(key.key, ensure_ascii=False)}]"
        else:
            text += str(key)
    return text


def leaf_names(root: str, tree: PyTree) -> list[str]:
    return [path_text(root, path) for path, _ in jax.tree_util.tree_leaves_with_path(tree)]


def broadcast_prefix(prefix: PyTree, tree: PyTreeDef, root: str, path: KeyPath = ()) -> list[Entry]:
    """For each leaf of `tree`, the entry of `prefix` that covers it. A list may stand for a tuple."""
    own: PyTreeDef
    children, own = jax.tree_util.tree_flatten_with_path(prefix, is_leaf=lambda x: x is not prefix)
    if prefix is None or (jax.tree_util.treedef_is_leaf(own) and own.num_leaves == 1):
        return [Entry(prefix, root, path)] * tree.num_leaves
    subtrees = tree.children()
    if not _are_alike(own, tree) or len(children) != len(subtrees):
        what = "arguments have" if root == "in_shardings" else "result has"
        raise ShardingError(
            f"{path_text(root, path)} is {_describe_node(own)}, but the {what} {_describe_node(tree)} there. "
            "Give the same structure, or one sharding for all of it."
        )
    entries = []
    for (step, child), subtree in zip(children, subtrees, strict=True):
        entries += broadcast_prefix(child, subtree, root, path + step)
    return entries


def _node_class(node: PyTreeDef) -> type | None:
    data = node.node_data()
    return None if data is None else data[0]


def _are_alike(first: PyTreeDef, second: PyTreeDef) -> bool:
    return first.node_data() == second.node_data() or {_node_class(first), _node_class(second)} <= {list, tuple}


def _describe_node(node: PyTreeDef) -> str:
    node_class = _node_class(node)
    if node_class is None:
        return "an array"
    if node_class is type(None):
        return "None"
    if node_class is dict:
        _, keys = node.node_data()
        return f"a dict with the keys {', '.join(json.dumps(key, default=repr) for key in keys)}"
    return f"a {node_class.__name__} of {len(node.children())}"


def constraint_of(
    given: object, root: str, path: KeyPath, type: Type, mesh: Mesh, rank: int | None = None
) -> Constraint:
    """What the sharding `given` promises of a tensor. A refusal names its place, `root` and `path`.

    `rank` is the array's own, where that is less than its type's, as for random keys.
    """
    try:
        constraint = _parse_constraint(given, type.rank if rank is None else rank, mesh)
        sharding = constraint.sharding.with_rank(type.rank)
        if sharding.partial and identity(sharding.reduction, type.dtype) is None:
            raise ShardingError(f"{type.dtype} has no {sharding.reduction}. Use another reduction.")
        return Constraint(sharding, constraint.open, constraint.barred)
    except ShardingError as error:
        raise ShardingError(f"{path_text(root, path)} is {_as_written(given)}, but {error}") from None


def _as_written(given: object) -> str:
    text = f'"{given}"' if isinstance(given, str | Sharding) else repr(getattr(given, "spec", given)).replace("'", '"')
    return text.replace("PartitionSpec", "P")


def _parse_constraint(given: object, rank: int, mesh: Mesh) -> Constraint:
    if given is None or given is AUTO:
        return Constraint.free(mesh, rank)
    if isinstance(given, Constraint):
        return given
    if isinstance(given, PartitionSpec):
        return _spec_constraint(given, rank, mesh)
    if isinstance(given, str):
        return Constraint(Sharding.parse(given, mesh).with_rank(rank))
    if isinstance(given, Sharding):
        return _move_to(mesh, Constraint(given.with_rank(rank)), given.mesh)
    if isinstance(given, NamedSharding):
        return _move_to(mesh, _spec_constraint(given.spec, rank, Mesh.of(given.mesh)), given.mesh)
    raise ShardingError("that is no sharding. Give a PartitionSpec, a NamedSharding, a sw.Sharding or sw.AUTO.")


def _is_open(axes: object) -> bool:
    return axes is AUTO or axes is PartitionSpec.UNCONSTRAINED


def _spec_constraint(spec: PartitionSpec, rank: int, mesh: Mesh) -> Constraint:
    open_dims = frozenset(d for d, axes in enumerate(spec.partitions) if _is_open(axes))
    if open_dims:
        spec = spec.update(partitions=[None if _is_open(axes) else axes for axes in spec.partitions])
    return Constraint(Sharding.from_spec(spec, mesh).with_rank(rank), open_dims)


def _move_to(mesh: Mesh, constraint: Constraint, given_mesh: MeshLike) -> Constraint:
    """Restate a constraint on `given_mesh` in the axes of `mesh`, which has the same devices in the same order."""
    own = Mesh.of(given_mesh)
    if own == mesh:
        return constraint
    old = constraint.sharding
    adopted = {axis: mesh.adopt(axis) for axis in old.axes}
    has_only_sizes = own.device_ids is None and not isinstance(given_mesh, jax.sharding.Mesh)
    if own.size != mesh.size or None in adopted.values() or not (has_only_sizes or own.device_ids == mesh.device_ids):
        raise ShardingError(
            f"its mesh is ({own}) and the plan's is ({mesh}). Give both the same devices in the same order."
        )

    def translate(axes: Axes) -> Axes:
        return tuple(part for axis in axes for part in adopted[axis] or ())

    sharding = Sharding.of(mesh, tuple(map(translate, old.dims)), translate(old.partial), old.reduction)
    return Constraint(sharding, constraint.open)


def leaves_a_choice(given: object) -> bool:
    """Whether the user has asked the planner to choose."""
    return given is AUTO or (isinstance(given, PartitionSpec) and any(map(_is_open, given.partitions)))


def named_memory(given: object) -> str | None:
    """The memory kind that a sharding names."""
    return given.memory_kind if isinstance(given, NamedSharding) else None


def spec_entries(promise: Constraint, open_entry: object) -> list[object]:
    """The entries of a `PartitionSpec`, with `open_entry` for the open dimensions."""
    names = [tuple(axis.name for axis in axes) or None for axes in promise.sharding.dims]
    return [open_entry if d in promise.open else entry for d, entry in enumerate(names)]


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
        can_be_said = size % count(axes) == 0 and all(axis.size == axis.full for axis in axes)
        explicit = tuple(axis.name for axis in axes if axis.name in mesh.explicit_axes)
        entries.append(explicit if can_be_said and explicit else None)
    partial = frozenset(axis.name for axis in sharding.partial) if unreduced else frozenset()
    return PartitionSpec(*entries, unreduced=partial, reduced=reduced - {axis.name for axis in sharding.axes})


def type_constraint(spec: PartitionSpec, rank: int, typed: AbstractMesh, mesh: Mesh) -> Constraint:
    """What a type with this `spec` promises: all about the explicit axes of `typed`, and nothing about the others."""
    sharding = Sharding.from_spec(spec, mesh).with_rank(rank)
    if typed.are_all_axes_explicit:
        return Constraint(sharding)
    explicit = tuple(axis for axis in mesh.axes if axis.name in typed.explicit_axes)
    return Constraint(sharding, open=frozenset(range(rank)), barred=explicit)
