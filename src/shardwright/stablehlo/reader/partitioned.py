"""Read the boundary of a per-device StableHLO module that stands alone, as `stablehlo.write` records it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from jax.extend.mlir import ir

from shardwright.core.errors import ShardingError
from shardwright.core.planner.boundary import Port
from shardwright.core.sharding import Mesh, Sharding, count
from shardwright.stablehlo.reader.convert import type_of
from shardwright.stablehlo.reader.parse import ops_named
from shardwright.stablehlo.write import REORDERS


class PartitionedModule(NamedTuple):
    """`ins` and `outs` have the whole types and the shardings of its arguments and results."""

    text: str
    mesh: Mesh
    ins: list[Port]
    outs: list[Port]


def read_partitioned(module: ir.Module) -> PartitionedModule:
    try:
        mesh = Mesh.parse(module.operation.attributes["shardwright.mesh"].value)
        main = ir.SymbolTable(module.operation)["main"]
        ins = _read_ports(main.type.inputs, main.attributes.get("arg_attrs") or (), mesh)
        outs = _read_ports(main.type.results, main.attributes.get("res_attrs") or (), mesh)
    except (KeyError, AttributeError, TypeError, ValueError) as error:
        raise ShardingError(f"The module's mesh or shardings are damaged ({error!s:.200}). Partition again.") from None
    return PartitionedModule(str(without_reorders(module)), mesh, ins, outs)


def without_reorders(module: ir.Module) -> ir.Module:
    """Change the module to take and give all tiles in the order of its mesh."""
    for op in ops_named(module.operation, "stablehlo.collective_permute"):
        if REORDERS in op.attributes:
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()
    return module


def _read_ports(tile_types: Iterable[ir.Type], entries: Iterable[ir.DictAttr], mesh: Mesh) -> list[Port]:
    ports = []
    for tile, entry in zip(map(type_of, tile_types), entries, strict=True):
        sharding = Sharding.parse(entry["shardwright.sharding"].value, mesh).with_rank(tile.rank)
        if "shardwright.shape" in entry:  # It is recorded only where the tiles are uneven.
            shape = entry["shardwright.shape"]
        else:
            shape = [size * count(axes) for size, axes in zip(tile.shape, sharding.dims, strict=True)]
        ports.append(Port(tile.with_shape(shape), sharding))
    return ports
