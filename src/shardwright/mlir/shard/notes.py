"""The attributes that lifting leaves on ops, for the rules and for writing annotations again."""

from __future__ import annotations

from typing import NamedTuple

from shardwright.core.sharding import Mesh
from shardwright.mlir.shard.grid_sharding import GridSharding

ANNOTATION = "sw.annotation"  # on the `sw.copy` that stands for a `shard.shard`: its `GridSharding`
FOR_USERS = "annotate_for_users"  # beside that, and on `shard.shard` itself
CONSTANT_DIM = "sw.dim"  # on a `tensor.dim`: which dimension it asks for, if that is a constant
PORTS = "sw.ports"  # on a call of a partitioned function, and on `sw.halos`: its `Ports`


class Ports(NamedTuple):
    """The shardings, with halos and offsets, in which a function or an op takes and gives its tiles."""

    mesh: Mesh
    inputs: tuple[GridSharding, ...]
    outputs: tuple[GridSharding, ...]
