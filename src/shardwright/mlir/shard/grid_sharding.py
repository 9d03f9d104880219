"""A sharding as the Shard dialect has it, and where that dialect cuts a dimension into tiles.

A *grid* is the dialect's word for a mesh. Its axes have numbers, and axis 1 of @g is the mesh axis "g:1".
Tiles have no padding. Where a dimension does not divide, the last devices get one element more.

>>> balanced_cuts(10, 4)
(0, 2, 4, 7, 10)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from shardwright.core.ir import Attrs, Type
from shardwright.core.sharding import Axes, Mesh, Sharding, count
from shardwright.mlir.asm.kinds import KINDS
from shardwright.mlir.asm.literals import format_type, parse_type
from shardwright.mlir.asm.places import require
from shardwright.mlir.dialects.shard import REDUCTIONS, split_runs

Grids = Mapping[str, Sequence[int | None]]  # the shape of each grid, by name. None is a dynamic extent
Cuts = tuple[int, ...]  # where each tile starts, and where the last ends

REDUCTION_NAMES = {ours: theirs for theirs, ours in REDUCTIONS.items()}  # from the core's names to the dialect's
_DYNAMIC_AXIS_SIZE = 2  # the size that planning takes for an axis of dynamic extent
_BOUNDARY_PREFIX = "shardwright."
# How each field is written among the attributes of a partitioned function's argument or result.
_BOUNDARY_KINDS = {
    "grid": "symbol",
    "split_axes": "rows",
    "halo_sizes": "list",
    "sharded_dims_offsets": "list",
    "partial_axes": "list",
    "partial_type": "string",
}


@lru_cache(maxsize=1024)
def balanced_cuts(size: int, tiles: int) -> Cuts:
    return (0, *accumulate((size + tile) // tiles for tile in range(tiles)))


def tile_lengths(cuts: Cuts) -> list[int]:
    return [end - start for start, end in pairwise(cuts)]


def axis_name(grid: str, number: int) -> str:
    return f"{grid}:{number}"


def mesh_of(grids: Grids) -> Mesh:
    """Return one mesh with the axes of all `grids`."""
    sizes = {}
    for grid, shape in grids.items():
        for number, size in enumerate(shape):
            sizes[axis_name(grid, number)] = size or _DYNAMIC_AXIS_SIZE
    return Mesh.of(sizes)


def grid_of(axes: Axes) -> str:
    """Return the name of the grid that has these axes, or "" if there are none."""
    return axes[0].name.rpartition(":")[0] if axes else ""


def axis_numbers(axes: Axes) -> tuple[int, ...]:
    """Return the number that each axis has in its grid."""
    return tuple([int(axis.name.rpartition(":")[2]) for axis in axes])


class Halo(NamedTuple):
    """How many of its neighbours' elements a tile holds before and after its own."""

    low: int
    high: int


class GridSharding(NamedTuple):
    """The fields of a `shard.sharding`."""

    grid: str
    split_axes: tuple[tuple[int, ...], ...] = ((),)  # for the first dimensions; the others are whole
    halo_sizes: tuple[int, ...] = ()  # two for each split dimension
    sharded_dims_offsets: tuple[int, ...] = ()  # the cuts of each split dimension in turn, unless they are balanced
    partial_axes: tuple[int, ...] = ()
    partial_type: str = "sum"

    @staticmethod
    def of(sharding: Sharding, default_grid: str) -> GridSharding:
        """It lies on `default_grid` if it uses no axis."""
        split_axes = [axis_numbers(axes) for axes in sharding.dims]
        while split_axes and not split_axes[-1]:
            split_axes.pop()
        return GridSharding(
            grid=grid_of(sharding.axes) or default_grid,
            split_axes=tuple(split_axes) or ((),),
            partial_axes=axis_numbers(sharding.partial),
            partial_type=REDUCTION_NAMES[sharding.reduction],
        )

    def on_mesh(self, mesh: Mesh, rank: int) -> Sharding:
        """Return the core's sharding, which says nothing of halos and offsets."""
        require(self.partial_type in REDUCTIONS, f"a partial {self.partial_type} cannot be resolved. Use sum.")
        dims = tuple([self.axes_of(mesh, dim) for dim in range(rank)])
        return Sharding.of(mesh, dims, self._mesh_axes(mesh, self.partial_axes), REDUCTIONS[self.partial_type])

    def axes_of(self, mesh: Mesh, dim: int) -> Axes:
        """Return the axes that split a dimension."""
        return self._mesh_axes(mesh, self.split_axes[dim]) if dim < len(self.split_axes) else ()

    def _mesh_axes(self, mesh: Mesh, numbers: Sequence[int]) -> Axes:
        return tuple([mesh.axis(axis_name(self.grid, number)) for number in numbers])

    @property
    def split_dims(self) -> list[int]:
        return [dim for dim, axes in enumerate(self.split_axes) if axes]

    @property
    def halos(self) -> dict[int, Halo]:
        """By dimension, those that are not empty."""
        rows = zip(self.split_dims, self.halo_sizes[::2], self.halo_sizes[1::2], strict=False)
        return {dim: Halo(low, high) for dim, low, high in rows if low or high}

    def cuts(self, mesh: Mesh, shape: Sequence[int]) -> dict[int, Cuts]:
        """Return those of each split dimension."""
        tile_counts = {dim: count(self.axes_of(mesh, dim)) for dim in self.split_dims}
        if not self.sharded_dims_offsets:
            return {dim: balanced_cuts(shape[dim], tiles) for dim, tiles in tile_counts.items()}
        runs = split_runs(self.sharded_dims_offsets, [tiles + 1 for tiles in tile_counts.values()])
        return dict(zip(tile_counts, runs, strict=True))

    def op_attrs(self) -> Attrs:
        """Return the attributes of its `shard.sharding`."""
        renamed = {"halo_sizes": "static_halo_sizes", "sharded_dims_offsets": "static_sharded_dims_offsets"}
        return tuple((renamed.get(key, key), value) for key, value in self._given_fields().items())

    def boundary_attrs(self, whole: Type) -> Attrs:
        """Return it as attributes of a partitioned function's argument or result, whose type was `whole`."""
        texts = {key: KINDS[_BOUNDARY_KINDS[key]].write(value) for key, value in self._given_fields().items()}
        texts["type"] = format_type(whole)
        return tuple((_BOUNDARY_PREFIX + key, text) for key, text in texts.items())

    def _given_fields(self) -> dict[str, object]:
        fields = {key: value for key, value in self._asdict().items() if value}
        if not self.partial_axes:
            del fields["partial_type"]
        return fields


def read_boundary_attrs(attrs: Attrs) -> tuple[GridSharding, Type] | None:
    """The inverse of `GridSharding.boundary_attrs`. Return None if there are no such attributes."""
    texts = {key.removeprefix(_BOUNDARY_PREFIX): text for key, text in attrs if key.startswith(_BOUNDARY_PREFIX)}
    if not texts:
        return None
    require({"grid", "type"} <= texts.keys(), "an argument or result needs both shardwright.grid and shardwright.type.")
    fields = {key: KINDS[kind].read(texts[key]) for key, kind in _BOUNDARY_KINDS.items() if key in texts}
    return GridSharding(**fields), parse_type(texts["type"])
