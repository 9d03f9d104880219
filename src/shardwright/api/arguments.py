"""What a call's arguments say: their shapes, where they lie, and which mesh is meant.

A leaf is `Any` here, as it is whatever the user passed: an array, a tracer, a ref, a shape, a number or a mistake.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from shardwright.api.boundary import Entry, PyTree, path_text
from shardwright.api.parameters import Dynamic, Static
from shardwright.api.settings import Settings
from shardwright.api.signature import Leaf
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Type
from shardwright.core.sharding import Mesh, Sharding
from shardwright.jax_runtime import private
from shardwright.jax_runtime.arrays import memory_of
from shardwright.jax_runtime.convention import Holding
from shardwright.jax_runtime.trace import shape_of
from shardwright.jax_runtime.uneven import is_uneven


def check_hashable(static: Static) -> None:
    for argument in static:
        try:
            hash(argument.value)
        except TypeError:
            raise ShardingError(
                f"Static argument {argument.where} is a {argument.type.__name__}, which has no hash. Pass a tuple, say."
            ) from None


def checked_shapes(dynamic: Dynamic, leaves: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """The shapes of the `leaves` of `dynamic`. One that cannot be an argument is refused by name."""

    def refusal(i: int, cause: str) -> ShardingError:
        (half, *path), _ = jax.tree_util.tree_leaves_with_path(dynamic, is_uneven)[i]
        return ShardingError(f"{path_text('kwargs' if half.idx else 'args', tuple(path))} {cause}")

    shapes = []
    seen_refs = set()
    for i, leaf in enumerate(leaves):
        try:
            shape = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_uneven(leaf) else shape_of(leaf)
        except (TypeError, OverflowError):
            raise refusal(i, f"is a {type(leaf).__name__}, not an array. Pass an array, or mark it static.") from None
        if any(map(jax.export.is_symbolic_dim, shape.shape)):
            raise refusal(i, f"has the dynamic shape {shape.shape}, and tiles need sizes. Fix its shape.")
        if isinstance(leaf, jax.Ref):
            if id(leaf) in seen_refs:
                raise refusal(i, "is a ref that is passed twice. Pass each ref once.")
            seen_refs.add(id(leaf))
        shapes.append(shape)
    return shapes


def _sharding_of(leaf: object) -> object:
    """Of a tracer, only the explicit axes are known."""
    return jax.typeof(leaf).sharding if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)


def caller_is_typed(leaves: Sequence[object]) -> bool:
    """Whether the caller works with shardings as part of types."""
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return True
    return any(isinstance(s, NamedSharding) and s.mesh.explicit_axes for s in map(_sharding_of, leaves))


def describe(leaf: object, shape: jax.ShapeDtypeStruct, entry: Entry, settings: Settings) -> Leaf:
    """Where nothing is said of it, an argument that lies on the mesh keeps its sharding."""
    sharding = _sharding_of(leaf)
    holding = Holding(memory_of(leaf))
    if isinstance(sharding, NamedSharding) and settings.abstract_mesh.explicit_axes:
        holding = Holding(holding.memory, bool(sharding.spec.unreduced), sharding.spec.reduced)
    if entry.given is None and _lies_on(settings.mesh, leaf, sharding):
        entry = Entry(sharding, entry.root, entry.path)
    return Leaf(shape, entry, holding, isinstance(leaf, jax.Ref))


def _lies_on(mesh: Mesh, leaf: Any, sharding: Any) -> bool:
    if not (is_uneven(leaf) or isinstance(sharding, NamedSharding)):
        return False
    is_settled = sharding.mesh.explicit_axes if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "committed", True)
    if not is_settled:
        return False
    try:
        Entry(sharding).constraint(Type(leaf.shape, "f32"), mesh)
    except ShardingError:
        return False
    return True


def find_mesh(settings: Settings, shardings: PyTree, leaves: Sequence[object]) -> object:
    """The mesh of a call. Axes that were given only by size are those of `jax.set_mesh`, if it has the same."""
    given = settings.given_mesh
    context = private.context_mesh()
    if given is not None:
        has_only_sizes = not isinstance(given, jax.sharding.Mesh | AbstractMesh) and not settings.mesh.device_ids
        if has_only_sizes and context.shape_tuple == settings.abstract_mesh.shape_tuple and not context.empty:
            return context
        return given
    placed = [_sharding_of(leaf) for leaf in leaves if not isinstance(leaf, jax.core.Tracer)]
    candidates = [*_meshes_of(jax.tree.leaves(shardings)), context, *_meshes_of(placed)]
    for mesh in [*candidates, jax.sharding.get_abstract_mesh()]:
        if not getattr(mesh, "empty", False):
            return mesh
    raise ShardingError('sw.jit has no mesh. Give one, as in mesh={"data": 8}, or call it under jax.set_mesh.')


def _meshes_of(shardings: Sequence[object]) -> list[object]:
    return [sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding | Sharding)]
