"""The meshes of a module with Shardy's annotations. They are grids over the same devices, or over the first few."""

from __future__ import annotations

import re
from collections.abc import Mapping

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy

from shardwright.core.sharding import Mesh
from shardwright.stablehlo.reader.parse import ops_named

# By their symbols. One that is written out in a sharding has its text for a name.
Meshes = Mapping[str, Mesh | None]

_INLINED = re.compile(r'\bmesh(<\["[^\]]*\](?:, device_ids=\[[^\]]*\])?>)')


def mesh_of(attribute: ir.Attribute) -> Mesh | None:
    """None for the empty mesh and for that of one device, which JAX uses as placeholders."""
    mesh = sdy.MeshAttr(attribute)
    axes = [sdy.MeshAxisAttr(axis) for axis in mesh.axes]
    if not axes:
        return None
    return Mesh(tuple(axis.name for axis in axes), tuple(axis.size for axis in axes), tuple(mesh.device_ids) or None)


def mesh_of_sharding(sharding: ir.Attribute, meshes: Meshes) -> Mesh | None:
    mesh = sdy.TensorShardingAttr(sharding).mesh_or_ref
    return meshes[mesh.value] if isinstance(mesh, ir.FlatSymbolRefAttr) else mesh_of(mesh)


def maximal_device(sharding: ir.Attribute, op: ir.Operation) -> int | None:
    """The device that the mesh of one of the op's shardings consists of, if that mesh has no axes."""
    mesh = sdy.TensorShardingAttr(sharding).mesh_or_ref
    if isinstance(mesh, ir.FlatSymbolRefAttr):
        while op.name != "builtin.module":
            op = op.parent
        mesh = ir.SymbolTable(op)[mesh.value].attributes["mesh"]
    theirs = sdy.MeshAttr(mesh)
    return theirs.device_ids[0] if theirs.device_ids and not theirs.axes else None


def inlined_meshes(module_text: str, context: ir.Context) -> Meshes:
    """Those that shardings write out, in place of a symbol."""
    texts = dict.fromkeys(_INLINED.findall(module_text))
    return {text: mesh_of(ir.Attribute.parse(f"#sdy.mesh{text}", context)) for text in texts}


def main_mesh(module: ir.Module, meshes: Meshes) -> Mesh | None:
    """The one to plan for: that of a manual computation, whose body counts on it, or else the first of the largest."""
    candidates = list(dict.fromkeys(filter(None, meshes.values())))
    if len(candidates) > 1:
        for op in ops_named(module.operation, "sdy.manual_computation"):
            specs = sdy.TensorShardingPerValueAttr(op.attributes["out_shardings"]).shardings
            if specs and (mesh := mesh_of_sharding(specs[0], meshes)):
                candidates.insert(0, mesh)
                break
    return max(candidates, key=lambda mesh: mesh.size, default=None)
