"""Trace a model whose sharding constraints may be written for another mesh than the one that is planned for.

JAX must be content with a constraint before we can set it aside. So such a model is traced on *its own mesh*: that of
`jax.set_mesh`, that of its `NamedSharding`s, or one that is made up of the names in its `PartitionSpec`s.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from shardwright.core.errors import ShardingError
from shardwright.jax_runtime.trace import Staged

_MISSING_AXIS = re.compile(r"Resource axis: (.+?) of \w+\(.* is not found in mesh")
_OTHER_MESH = "should match the mesh passed to shard_map"
_MADE_UP_SIZE = 2  # An axis of size 1 splits nothing, so it would vanish from the constraints.


def stage_on_own_mesh(stage_on: Callable[[AbstractMesh], Staged], planned: AbstractMesh) -> Staged:
    """`stage_on` traces the model with a mesh in context. If the `planned` one will do, that is its own."""
    context = jax.sharding.get_abstract_mesh()
    if set(context.axis_names) <= set(planned.axis_names):
        staged = _stage_with_its_names(stage_on, planned)
    else:
        staged = stage_on(context)
    for mesh in _meshes_in(staged.traced.jaxpr):
        if not mesh.empty and mesh.shape_tuple != staged.mesh.shape_tuple:
            return stage_on(mesh)
    return staged


def _stage_with_its_names(stage_on: Callable[[AbstractMesh], Staged], first: AbstractMesh) -> Staged:
    """A bare `PartitionSpec` shows its names only in JAX's objection to a mesh that lacks them, one at a time."""
    mesh = first
    names: list[str] = []
    while True:
        try:
            return stage_on(mesh)
        except ValueError as error:
            if _OTHER_MESH in str(error):
                raise ShardingError(
                    f"A shard_map belongs to one mesh, and cannot be set aside. Plan on its own mesh. {error}"
                ) from error
            missing = _MISSING_AXIS.search(str(error))
            if not missing or missing[1] in mesh.axis_names:  # Then it is missing from a mesh of the model's.
                raise
            names.append(missing[1])
        mesh = AbstractMesh((_MADE_UP_SIZE,) * len(names), tuple(names), (AxisType.Auto,) * len(names))


def _meshes_in(jaxpr: object) -> Iterator[AbstractMesh]:
    """Those that the parameters of its equations name, at any depth."""
    pending: list[Any] = [jaxpr]
    seen = set()
    for item in pending:
        if isinstance(item, NamedSharding):
            yield item.mesh.abstract_mesh
        elif isinstance(item, jax.sharding.Mesh | AbstractMesh):
            yield item.abstract_mesh
        elif isinstance(item, tuple | list):
            pending += item
        elif hasattr(item, "eqns") and id(item) not in seen:
            seen.add(id(item))
            pending += [parameter for equation in item.eqns for parameter in equation.params.values()]
