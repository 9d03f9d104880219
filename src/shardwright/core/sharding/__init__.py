"""Meshes, shardings and the arithmetic of tiles, as immutable values."""

from shardwright.core.sharding.mesh import Axes, Axis, Mesh, count, cut_axes, merge_axes
from shardwright.core.sharding.sharding import REDUCTIONS, Constraint, Sharding, tile_size

__all__ = [
    "REDUCTIONS",
    "Axes",
    "Axis",
    "Constraint",
    "Mesh",
    "Sharding",
    "count",
    "cut_axes",
    "merge_axes",
    "tile_size",
]
