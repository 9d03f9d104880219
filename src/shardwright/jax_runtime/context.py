"""What JAX's context says: which mesh is set, and whether a `sw.jit` is tracing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import jax
from jax.sharding import AbstractMesh, Mesh

from shardwright.jax_runtime import private

# It is part of JAX's cache keys, so what `jax.jit` traced inside a `sw.jit` is not used outside, nor the reverse.
inside_jit = jax.make_user_context(False)


@contextmanager
def tracing_on(mesh: AbstractMesh) -> Iterator[None]:
    """The context in which the user's function is traced and lowered. A mesh that is set may have another size."""
    around = private.context_mesh()
    is_in_the_way = not (around.empty or around.size == mesh.size or private.is_tracing())
    unset = jax.set_mesh(None) if is_in_the_way else nullcontext()
    with unset, jax.sharding.use_abstract_mesh(mesh), inside_jit(True):
        yield


def on_mesh(mesh: Mesh | AbstractMesh) -> AbstractContextManager[object]:
    """JAX runs nothing on one mesh while another is set. This sets `mesh` in the place of any other."""
    if jax.sharding.get_abstract_mesh().empty:
        return nullcontext()
    if isinstance(mesh, Mesh) and not private.is_tracing():
        return nullcontext() if private.context_mesh() == mesh else jax.set_mesh(mesh)
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
