"""A sharding as the Shard dialect has it, and that dialect's tiles.

Tiles have no padding. Where a dimension does not divide, the last devices get one element more.

>>> balanced(10, 4)
(0, 2, 4, 7, 10)
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from shardwright.core.ir import Attrs, Type
from shardwright.core.sharding import Axes, Mesh, Sharding, count
from shardwright.mlir.asm.kinds import KINDS
from shardwright.mlir.asm.literals import format_type, parse_type
from shardwright.mlir.asm.places import require
from shardwright.mlir.dialects.shard import REDUCTIONS, split_runs

Grids = Mapping[str, Sequence[int | None]]
Cuts = tuple[int, ...]  # where each tile starts, and where the last ends
SPELLED = {ours: theirs for theirs, ours in REDUCTIONS.items()}
_STAND_IN = 2  # the size that planning takes for an axis of dynamic extent
_RECORDED = {
    "grid": "symbol",
    "split_axes": "rows",
    "halo_sizes": "list",
    "sharded_dims_offsets": "list",
    "partial_axes": "list",
    "partial_type": "string",
}


@lru_cache(maxsize=1024)
def balanced(size: int, tiles: int) -> Cuts:
    return (0, *accumulate((size + tile) // tiles for tile in range(tiles)))


def lengths(cuts: Cuts) -> list[int]:
    return [end - start for start, end in pairwise(cuts)]


def mesh_of(grids: Grids) -> Mesh:
    """The axes of all `grids`, each named by its grid and its number."""
    axes = {f"{name}:{i}": size or _STAND_IN for name, shape in grids.items() for i, size in enumerate(shape)}
    return Mesh.of(axes)


def grid_axes(axes: Axes) -> tuple[str, tuple[int, ...]]:
    names = [axis.name.rpartition(":") for axis in axes]
    return names[0][0] if names else "", tuple(int(name[2]) for name in names)


class Layout(NamedTuple):
    """The fields of a `shard.sharding`."""

    grid: str
    split_axes: tuple[tuple[int, ...], ...] = ((),)
    halo_sizes: tuple[int, ...] = ()
    sharded_dims_offsets: tuple[int, ...] = ()
    partial_axes: tuple[int, ...] = ()
    partial_type: str = "sum"

    @staticmethod
    def of(sharding: Sharding, default: str) -> Layout:
        """On the grid `default` if it uses no axis."""
        split = tuple(grid_axes(axes)[1] for axes in sharding.dims)
        while split and not split[-1]:
            split = split[:-1]
        grid, partial = grid_axes(sharding.axes)[0] or default, grid_axes(sharding.partial)[1]
        return Layout(grid, split or ((),), (), (), partial, SPELLED[sharding.reduction])

    def axes(self, mesh: Mesh, numbers: Sequence[int]) -> Axes:
        return tuple(mesh.axis(f"{self.grid}:{number}") for number in numbers)

    def sharding(self, mesh: Mesh, rank: int) -> Sharding:
        require(
            reduction := REDUCTIONS.get(self.partial_type),
            f"a partial {self.partial_type} cannot be resolved. Use sum.",
        )
        dims = tuple(self.axes(mesh, numbers) for numbers in (*self.split_axes, *[()] * rank)[:rank])
        return Sharding.of(mesh, dims, self.axes(mesh, self.partial_axes), reduction or "sum")

    @property
    def split(self) -> list[int]:
        return [dim for dim, axes in enumerate(self.split_axes) if axes]

    @property
    def halos(self) -> dict[int, tuple[int, int]]:
        pairs = zip(self.split, self.halo_sizes[::2], self.halo_sizes[1::2], strict=False)
        return {dim: (low, high) for dim, low, high in pairs if low or high}

    def cuts(self, mesh: Mesh, shape: Sequence[int]) -> dict[int, Cuts]:
        """For each split dimension."""
        counts = {dim: count(self.axes(mesh, self.split_axes[dim])) for dim in self.split}
        if not self.sharded_dims_offsets:
            return {dim: balanced(shape[dim], n) for dim, n in counts.items()}
        return dict(zip(counts, split_runs(self.sharded_dims_offsets, [n + 1 for n in counts.values()]), strict=True))

    def attrs(self) -> Attrs:
        """Those of its op."""
        fields = self._replace(partial_type=self.partial_type if self.partial_axes else "")._asdict().items()
        return tuple((f"static_{k}" if k in ("halo_sizes", "sharded_dims_offsets") else k, v) for k, v in fields if v)

    def recorded(self, whole: Type) -> Attrs:
        """As attributes of a partitioned function's argument or result."""
        fields = {k: v for k, v in self._asdict().items() if v and (k != "partial_type" or self.partial_axes)}
        own = [(f"shardwright.{key}", KINDS[_RECORDED[key]].write(value)) for key, value in fields.items()]
        return (*own, ("shardwright.type", format_type(whole)))


def recorded(attrs: Attrs) -> tuple[Layout, Type] | None:
    """The inverse of `Layout.recorded`."""
    own = {key.removeprefix("shardwright."): text for key, text in attrs if key.startswith("shardwright.")}
    if not own:
        return None
    require({"grid", "type"} <= own.keys(), "an argument or result needs both shardwright.grid and shardwright.type.")
    fields: dict[str, Any] = {key: KINDS[kind].read(own[key]) for key, kind in _RECORDED.items() if key in own}
    return Layout(**fields), parse_type(own["type"])
