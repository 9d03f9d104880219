"""A builder for the program that every device of a grid runs, in the tensor, arith and Shard dialects.

A tile has exactly its elements, so its extent is dynamic where devices differ, and nothing needs a mask.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Self

from shardwright.core.ir import Op, Scalar, Type, Value
from shardwright.core.ir.collectives import TRANSFERS, Transfer
from shardwright.core.ir.types import DYNAMIC, identity
from shardwright.core.rules import Index
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.sharding import Axes, Sharding, count
from shardwright.core.target import Machine
from shardwright.mlir.asm.builder import Extent, OpBuilder
from shardwright.mlir.asm.literals import INDEX, make_constant
from shardwright.mlir.asm.places import require
from shardwright.mlir.dialects.shard import SHARDING
from shardwright.mlir.shard.grid_sharding import (
    REDUCTION_NAMES,
    Cuts,
    Grids,
    GridSharding,
    axis_name,
    axis_numbers,
    balanced_cuts,
    grid_of,
    tile_lengths,
)

# For a dimension's size and the axes that split it, the cuts to use in place of balanced ones.
CustomCuts = Mapping[tuple[int, Axes], Cuts]

_IDEMPOTENT = ("max", "min", "and", "or")  # the reductions that a term may enter twice


class HaloedTile(NamedTuple):
    """A tile with fresh halos around it."""

    value: Value
    sharding: GridSharding


class ElementwiseOp(NamedTuple):
    """An op on tiles that could as well run on their halos."""

    op: Op
    operand_indices: Sequence[Sequence[Index]]


class GridBuilder(OpBuilder, TileBuilder):
    """Without `grids` it serves for pricing: every device then counts as the one with the most.

    `ShardTileBuilder` completes it with what is built from these methods.
    """

    def __init__(self, machine: Machine, grids: Grids | None = None, custom_cuts: CustomCuts | None = None) -> None:
        super().__init__(machine)
        self.grids = grids or {}
        self.custom_cuts = custom_cuts or {}
        self.dynamic_axes: set[str] = set()
        for grid, shape in self.grids.items():
            self.dynamic_axes.update(axis_name(grid, number) for number, size in enumerate(shape) if not size)
        # What saves exchanges of halos. Nested builders share it.
        self.haloed: dict[Value, HaloedTile] = {}  # for a tile, the one that it was cut from
        self.elementwise: dict[Value, ElementwiseOp] = {}  # for a tile, the op that gives it
        self.droppable: set[Value] = set()  # what was made only in case it is needed

    def for_pricing(self) -> Self:
        return type(self)(self.machine)

    # Where the tiles lie. These emit nothing.

    def has_static_cuts(self, size: int, axes: Axes) -> bool:
        if size == DYNAMIC:
            return False
        return not self.dynamic_axes or not any(axis.name in self.dynamic_axes for axis in axes)

    def cuts(self, size: int, axes: Axes) -> Cuts:
        message = "this needs to know where each tile starts. Give it and the grid static extents."
        require(self.has_static_cuts(size, axes), message)
        return self.custom_cuts.get((size, axes)) or balanced_cuts(size, count(axes))

    def tile_type(self, type: Type, sharding: Sharding) -> Type:
        return type.with_shape(map(self._tile_size, type.shape, sharding.dims))

    def _tile_size(self, size: int, axes: Axes) -> int:
        if not axes:
            return size
        if not self.has_static_cuts(size, axes):
            return DYNAMIC
        if (size, axes) not in self.custom_cuts and size % count(axes) == 0:
            return size // count(axes)
        return self.common_size(tile_lengths(self.cuts(size, axes)))

    def common_size(self, lengths: Sequence[int]) -> int:
        """Return the extent in the type of a value that has these lengths on the devices."""
        return max(lengths) if len(set(lengths)) == 1 or not self.grids else DYNAMIC

    def grid_sharding(self, sharding: Sharding, shape: Sequence[int]) -> GridSharding:
        """Return the dialect's sharding that says how this builder cuts a tensor."""
        balanced = GridSharding.of(sharding, default_grid=next(iter(self.grids)))
        splits = [(size, axes) for size, axes in zip(shape, sharding.dims, strict=True) if axes]
        if not any(split in self.custom_cuts for split in splits):
            return balanced
        offsets = tuple(cut for size, axes in splits for cut in self.cuts(size, axes))
        return balanced._replace(sharded_dims_offsets=offsets)

    # Numbers that may be known only when the program runs

    def by_device(self, axes: Axes, table: Sequence[int]) -> Extent:
        """Return the entry for this device's tile."""
        if len(set(table)) == 1 or not self.grids:
            return max(table)
        differences = set(tile_lengths(tuple(table)))
        if len(differences) == 1:
            from_first = self.index_value("muli", self._tile_index(axes), differences.pop())
            return self.index_value("addi", from_first, table[0])

        def look_up() -> Value:
            type = Type((len(table),), "index")
            entries = self.emit_value("arith.constant", type, value=make_constant(table, type))
            return self.emit_value("tensor.extract", INDEX, tensor=entries, indices=[self._tile_index(axes)])

        return self.once((axes, *table), look_up)

    def tile_extent(self, size: Extent, axes: Axes) -> Extent:
        """Return how much of a dimension this device has."""
        if not axes:
            return size
        if isinstance(size, int) and self.has_static_cuts(size, axes):
            return self.by_device(axes, tile_lengths(self.cuts(size, axes)))
        shifted = self.index_value("addi", self._tile_index(axes), size)  # as in `balanced_cuts`
        return self.index_value("divui", shifted, self._device_count(axes))

    def extents(self, x: Value) -> list[Extent]:
        return [self._dynamic_extent(x, dim) if size == DYNAMIC else size for dim, size in enumerate(x.shape)]

    def _dynamic_extent(self, x: Value, dim: int) -> Value:
        return self.once((x, dim), lambda: self.emit_value("tensor.dim", INDEX, x=x, dim=self.constant(dim)))

    def _query_grid(self, name: str, axes: Axes) -> Value:
        def emit() -> Value:
            return self.emit_value(f"shard.{name}", INDEX, grid=grid_of(axes), axes=axis_numbers(axes))

        return self.once((name, axes), emit)

    def _device_count(self, axes: Axes) -> Extent:
        total: Extent = count(axis for axis in axes if axis.name not in self.dynamic_axes)
        for axis in axes:
            if axis.name in self.dynamic_axes:
                total = self.index_value("muli", self._query_grid("grid_shape", (axis,)), total)
        return total

    def _tile_index(self, axes: Axes) -> Value:
        """Which of the tiles that `axes` cut is this device's."""
        minor = self._query_grid("process_multi_index", axes[-1:])
        if len(axes) == 1:
            return minor
        major = self.index_value("muli", self._tile_index(axes[:-1]), self._device_count(axes[-1:]))
        return self.index_value("addi", major, minor)

    # Ops on one device

    def sharding_value(self, sharding: GridSharding) -> Value:
        """Return a `!shard.sharding`, which is emitted once."""
        return self.once(sharding, lambda: self.emit("shard.sharding", (), (SHARDING,), sharding.op_attrs())[0])

    def splat(self, element: Value, extents: Sequence[Extent]) -> Value:
        type = Type(tuple(map(_static_size, extents)), element.dtype)
        return self.emit_value("tensor.splat", type, x=element, sizes=extents)

    def cast(self, x: Value, type: Type) -> Value:
        if x.type == type or not self.grids:
            return x
        return self.emit_value("tensor.cast", type, x=x)

    def slice_dim(self, x: Value, dim: int, offset: Extent, size: Extent, step: int = 1) -> Value:
        if offset == 0 and size == x.shape[dim] and step == 1:
            return x
        sizes = self.extents(x)
        sizes[dim] = size
        type = x.type.with_dim(dim, _static_size(size))
        if size == 0:  # MLIR refuses an empty slice at the end.
            return self.emit_value("tensor.empty", type, sizes=sizes)
        offsets = _only_at(dim, offset, x.rank, otherwise=0)
        strides = _only_at(dim, step, x.rank, otherwise=1)
        return self.emit_value(
            "tensor.extract_slice", type, x=x, static_offsets=offsets, static_sizes=sizes, static_strides=strides
        )

    def pad_dim(self, x: Value, dim: int, low: int, high: Extent, size: int | None = None) -> Value:
        """Pad with zeros. `size` is the result's extent, where only the caller knows it."""
        if low == high == 0:
            return x
        lows = _only_at(dim, low, x.rank, otherwise=0)
        highs = _only_at(dim, high, x.rank, otherwise=0)
        zero = self.constant(0, Type.scalar(x.dtype))
        type = x.type.with_dim(dim, size or min(x.shape[dim] + low + _static_size(high), DYNAMIC))
        region = self.region([INDEX] * x.rank, lambda *_: [zero])
        return self.emit_value("tensor.pad", type, [region], x=x, static_low=lows, static_high=highs)

    def concat(self, parts: Sequence[Value], dim: int) -> Value:
        if len(parts) == 1:
            return parts[0]
        type = parts[0].type.with_dim(dim, sum(part.shape[dim] for part in parts))
        return self.emit_value("tensor.concat", type, inputs=parts, dim=dim)

    def generic(
        self, ins: Sequence[Value], out: Value, maps: Sequence[Sequence[int]], body: Callable[..., Value]
    ) -> Value:
        """`maps` has the loops that index each of `ins` and `out`. `body` gets a builder and the elements."""
        loops = range(1 + max(max(dims, default=0) for dims in maps))
        texts = tuple(f"{_format_dims(loops)} -> {_format_dims(dims)}" for dims in maps)
        kinds = tuple("parallel" if loop in maps[-1] else "reduction" for loop in loops)
        element_types = [Type.scalar(value.dtype) for value in (*ins, out)]
        region = self.region(element_types, lambda b, *elements: [body(b, *elements)])
        return self.emit_value(
            "linalg.generic", out.type, [region], ins=ins, outs=[out], indexing_maps=texts, iterator_types=kinds
        )

    def mark_known(self, last_result: Value, element: Scalar | None) -> Value:
        """Give the last op a result that is known to repeat `element`, and return that."""
        marked = Value(last_result.type, element)
        self.ops[-1] = self.ops[-1].with_results([marked])
        return marked

    def make_partial(self, x: Value, axes: Axes, reduction: str) -> Value:
        """Return terms whose reduction over `axes` is `x`: the first device keeps it, and the others add nothing."""
        neutral = identity(reduction, x.dtype)
        if not axes or reduction in _IDEMPOTENT or x.known == neutral:
            return x
        require(neutral is not None, f"{x.dtype} cannot be a partial {reduction}. Use a float or an integer.")
        is_first = self.compare_integers("eq", self._tile_index(axes), 0)
        nothing = self.splat(self.constant(neutral or 0, Type.scalar(x.dtype)), self.extents(x))
        return self.emit_value("arith.select", x.type, condition=is_first, x=x, y=self.cast(nothing, x.type))

    # Communication

    def collective(self, name: str, x: Value, axes: Axes, reduction: str = "sum", **dims: int) -> Value:
        """Emit `shard.<name>`. `dims` are its attributes that name a dimension, such as `gather_axis`."""
        type = x.type
        for key, dim in dims.items():
            size = type.shape[dim]
            if not self.has_static_cuts(size, axes):
                type = type.with_dim(dim, DYNAMIC)
            elif key in ("gather_axis", "concat_axis"):
                type = type.with_dim(dim, size * count(axes))
            else:
                type = type.with_dim(dim, size // count(axes))
        kind = None if reduction == "sum" else REDUCTION_NAMES[reduction]
        result = self.emit_value(
            f"shard.{name}", type, x=x, grid=grid_of(axes), grid_axes=axis_numbers(axes), reduction=kind, **dims
        )
        if name != "all_slice":
            self._note_transfers([Transfer(name, axes, count(axes), x.type.bytes)])
        return result

    def update_halo(self, x: Value, sharding: GridSharding) -> Value:
        transfers = []
        for dim, halo in sharding.halos.items():
            axes = sharding.axes_of(self.mesh, dim)
            for width in filter(None, halo):
                transfers.append(Transfer("permute", axes, count(axes), x.type.with_dim(dim, width).bytes))
        result = self.emit_value(
            "shard.update_halo",
            x.type,
            x=x,
            grid=sharding.grid,
            split_axes=sharding.split_axes,
            static_halo_sizes=sharding.halo_sizes,
        )
        self._note_transfers(transfers)
        return result

    def _note_transfers(self, transfers: Sequence[Transfer]) -> None:
        """Say, for the estimate, what the last op sends."""
        self.ops[-1] = self.ops[-1].with_attrs({TRANSFERS: tuple(transfers)})


def _static_size(extent: Extent) -> int:
    return extent if isinstance(extent, int) else DYNAMIC


def _only_at(dim: int, entry: Extent, rank: int, otherwise: int) -> list[Extent]:
    return [entry if other == dim else otherwise for other in range(rank)]


def _format_dims(dims: Iterable[int]) -> str:
    return "(" + ", ".join(f"d{dim}" for dim in dims) + ")"
