"""Read the boundary of a per-device StableHLO module that stands alone."""

from __future__ import annotations

from jax.extend.mlir import ir

from shardwright.core.errors import ShardingError
from shardwright.core.planner.boundary import Port
from shardwright.core.sharding import Mesh, Sharding, count
from shardwright.stablehlo.reader.parse import type_of

Ports = list[Port]


def partitioned(module: ir.Module) -> tuple[str, Mesh, tuple[Ports, Ports]]:
    """Its text, its mesh, and the whole types and the shardings of its arguments and results."""

    def ports(types: list[ir.Type], key: str) -> Ports:
        found = []
        for tile, entry in zip(map(type_of, types), main.attributes.get(key) or (), strict=True):
            sharding = Sharding.parse(entry["shardwright.sharding"].value, mesh).with_rank(tile.rank)
            even = (size * count(axes) for size, axes in zip(tile.shape, sharding.dims, strict=True))
            shape = {named.name: named.attr for named in entry}.get("shardwright.shape", even)
            found.append(Port(tile.with_shape(shape), sharding))
        return found

    try:
        mesh, main = (
            Mesh.parse(module.operation.attributes["shardwright.mesh"].value),
            ir.SymbolTable(module.operation)["main"],
        )
        boundary = ports(main.type.inputs, "arg_attrs"), ports(main.type.results, "res_attrs")
    except (KeyError, AttributeError, TypeError, ValueError) as error:
        raise ShardingError(f"The module's mesh or shardings are damaged ({error!s:.200}). Partition again.") from None
    return str(module), mesh, boundary
