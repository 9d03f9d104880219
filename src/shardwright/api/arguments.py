"""What a call's arguments say: their shapes, where they lie, and which mesh is meant."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding

from shardwright.api.boundary import Entry, constraint_of, path_text
from shardwright.api.call import Given
from shardwright.api.settings import Settings
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Type
from shardwright.core.sharding import Mesh, Sharding
from shardwright.jax_runtime import private
from shardwright.jax_runtime.arrays import memory_of
from shardwright.jax_runtime.convention import Holding
from shardwright.jax_runtime.trace import shape_of
from shardwright.jax_runtime.uneven import is_uneven


def shapes_of(dynamic: Any, leaves: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """`leaves` are those of `dynamic`, the pair of positional and keyword arguments."""

    def refusal(i: int, cause: str) -> ShardingError:
        path = jax.tree_util.tree_leaves_with_path(dynamic, is_uneven)[i][0]
        return ShardingError(f"{path_text('kwargs' if path[0].idx else 'args', path[1:])} {cause}")

    shapes, refs = [], set()
    for i, leaf in enumerate(leaves):
        try:
            shapes.append(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_uneven(leaf) else shape_of(leaf))
        except (TypeError, OverflowError):
            raise refusal(i, f"is a {type(leaf).__name__}, not an array. Pass an array, or mark it static.") from None
        if any(map(jax.export.is_symbolic_dim, shapes[-1].shape)):
            raise refusal(i, f"has the dynamic shape {shapes[-1].shape}, and tiles need sizes. Fix its shape.")
        if isinstance(leaf, jax.Ref):
            if id(leaf) in refs:
                raise refusal(i, "is a ref that is passed twice. Pass each ref once.")
            refs.add(id(leaf))
    return shapes


def sharding_of(leaf: Any) -> Any:
    """Of a tracer, only the explicit axes are known."""
    return jax.typeof(leaf).sharding if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)


def is_typed(leaves: Sequence[Any]) -> bool:
    """Whether the caller works with shardings as part of types."""
    meshes = (s.mesh for s in map(sharding_of, leaves) if isinstance(s, NamedSharding))
    return bool(jax.sharding.get_abstract_mesh().explicit_axes) or any(mesh.explicit_axes for mesh in meshes)


def given(leaf: Any, shape: jax.ShapeDtypeStruct, entry: Entry, settings: Settings) -> Given:
    """Where nothing is said of it, an argument that lies on the mesh keeps its sharding."""
    sharding, holding = sharding_of(leaf), Holding(memory_of(leaf))
    if isinstance(sharding, NamedSharding) and settings.abstract_mesh.explicit_axes:
        holding = Holding(holding.memory, bool(sharding.spec.unreduced), sharding.spec.reduced)
    if entry[0] is None and _lies_on(leaf, sharding, settings.mesh):
        entry = (sharding, *entry[1:])
    return Given(shape, entry, holding, isinstance(leaf, jax.Ref))


def _lies_on(leaf: Any, sharding: Any, mesh: Mesh) -> bool:
    if not (is_uneven(leaf) or isinstance(sharding, NamedSharding)):
        return False
    is_traced = isinstance(leaf, jax.core.Tracer)
    if not (sharding.mesh.explicit_axes if is_traced else getattr(leaf, "committed", True)):
        return False
    try:
        constraint_of(sharding, "", (), Type(leaf.shape, "f32"), mesh)
    except ShardingError:
        return False
    return True


def mesh_for(settings: Settings, shardings: Any, leaves: Sequence[Any]) -> Any:
    """The mesh of a call. Axes that were given only by size are those of `jax.set_mesh`, if it has the same."""
    mesh, around = settings.given_mesh, private.context_mesh()
    if mesh is not None:
        has_only_sizes = not isinstance(mesh, jax.sharding.Mesh | AbstractMesh) and not settings.mesh.device_ids
        is_around = has_only_sizes and around.shape_tuple == settings.abstract_mesh.shape_tuple
        return around if is_around and not around.empty else mesh
    meshes = [s.mesh for s in jax.tree.leaves(shardings) if isinstance(s, NamedSharding | Sharding)] + [around]
    placed = [sharding_of(leaf) for leaf in leaves if not isinstance(leaf, jax.core.Tracer)]
    meshes += [s.mesh for s in placed if isinstance(s, NamedSharding | Sharding)]
    meshes.append(jax.sharding.get_abstract_mesh())
    if not (found := [mesh for mesh in meshes if not getattr(mesh, "empty", False)]):
        raise ShardingError('sw.jit has no mesh. Give one, as in mesh={"data": 8}, or call it under jax.set_mesh.')
    return found[0]
