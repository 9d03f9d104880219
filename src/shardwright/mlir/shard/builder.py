"""A builder for the program that every device of a grid runs, in the tensor, arith and Shard dialects.

A tile has exactly its elements, so its extent is dynamic where devices differ, and nothing needs a mask.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Self

from shardwright.core.ir import Op, Scalar, Type, Value
from shardwright.core.ir.collectives import TRANSFERS, Transfer
from shardwright.core.ir.types import DYNAMIC, identity
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.sharding import Axes, Sharding, count
from shardwright.core.target import Machine
from shardwright.mlir.asm.builder import Extent, OpBuilder
from shardwright.mlir.asm.literals import INDEX, make_constant
from shardwright.mlir.asm.places import require
from shardwright.mlir.dialects.shard import SHARDING
from shardwright.mlir.shard.layout import SPELLED, Cuts, Grids, Layout, balanced, grid_axes, lengths


def static(extent: Extent) -> int:
    return extent if isinstance(extent, int) else DYNAMIC


class GridBuilder(OpBuilder, TileBuilder):
    """Dimensions of the sizes and axes in `custom` are cut so, and not evenly.

    Without `grids` it serves for pricing: every device then counts as the one with the most.
    `ShardTileBuilder` completes it with what is built from these methods.
    """

    def __init__(
        self, machine: Machine, grids: Grids | None = None, custom: Mapping[tuple[int, Axes], Cuts] = {}
    ) -> None:
        super().__init__(machine)
        self.grids = grids
        self.custom = custom
        self.haloed: dict[Value, tuple[Value, Layout]] = {}  # a tile, as it is with fresh halos around it
        self.elementwise: dict[Value, tuple[Op, Sequence[Sequence[object]]]] = {}  # its op, and its operands' loops
        self.spare: set[Value] = set()  # what was made only in case it is needed
        self.unknown = {f"{name}:{i}" for name, shape in (grids or {}).items() for i, n in enumerate(shape) if not n}

    def for_pricing(self) -> Self:
        return type(self)(self.machine)

    def knows(self, size: int, axes: Axes) -> bool:
        return size != DYNAMIC and not (self.unknown and any(axis.name in self.unknown for axis in axes))

    def cuts(self, size: int, axes: Axes) -> Cuts:
        require(
            self.knows(size, axes), "this needs to know where each tile starts. Give it and the grid static extents."
        )
        return self.custom.get((size, axes)) or balanced(size, count(axes))

    def tile(self, size: int, axes: Axes) -> int:
        if not axes or not self.knows(size, axes):
            return DYNAMIC if axes else size
        if (size, axes) not in self.custom and size % count(axes) == 0:
            return size // count(axes)
        sizes = set(lengths(self.cuts(size, axes)))
        return max(sizes) if len(sizes) == 1 or not self.grids else DYNAMIC

    def tile_type(self, type: Type, sharding: Sharding) -> Type:
        return type.with_shape(map(self.tile, type.shape, sharding.dims))

    def layout(self, sharding: Sharding, shape: Sequence[int]) -> Layout:
        found, split = (
            Layout.of(sharding, next(iter(self.grids or ()))),
            [p for p in zip(shape, sharding.dims, strict=True) if p[1]],
        )
        if not any(pair in self.custom for pair in split):
            return found
        return found._replace(sharded_dims_offsets=tuple(cut for pair in split for cut in self.cuts(*pair)))

    def sharding(self, layout: Layout) -> Value:
        return self.once(layout, lambda: self.emit("shard.sharding", (), (SHARDING,), layout.attrs())[0])

    def _query(self, name: str, axes: Axes) -> Value:
        grid, numbers = grid_axes(axes)
        return self.once((name, axes), lambda: self.emit_value(f"shard.{name}", INDEX, grid=grid, axes=numbers))

    def members(self, axes: Axes) -> Extent:
        total: Extent = count(axis for axis in axes if axis.name not in self.unknown)
        for axis in axes:
            total = (
                self.index_value("muli", self._query("grid_shape", (axis,)), total)
                if axis.name in self.unknown
                else total
            )
        return total

    def axis_index(self, axes: Axes) -> Value:
        own = self._query("process_multi_index", axes[-1:])
        if len(axes) == 1:
            return own
        return self.index_value(
            "addi", self.index_value("muli", self.axis_index(axes[:-1]), self.members(axes[-1:])), own
        )

    def by_device(self, axes: Axes, table: Sequence[int]) -> Extent:
        """The entry for this device's tile."""
        if len(set(table)) == 1 or not self.grids:
            return max(table)
        if len(steps := set(lengths(tuple(table)))) == 1:
            return self.index_value("addi", self.index_value("muli", self.axis_index(axes), steps.pop()), table[0])

        def looked_up() -> Value:
            type = Type((len(table),), "index")
            entries = self.emit_value("arith.constant", type, value=make_constant(table, type))
            return self.emit_value("tensor.extract", INDEX, tensor=entries, indices=[self.axis_index(axes)])

        return self.once((axes, *table), looked_up)

    def share(self, size: Extent, axes: Axes) -> Extent:
        """How much of a dimension this device has."""
        if not axes:
            return size
        if isinstance(size, int) and self.knows(size, axes):
            return self.by_device(axes, lengths(self.cuts(size, axes)))
        return self.index_value("divui", self.index_value("addi", self.axis_index(axes), size), self.members(axes))

    def extents(self, x: Value) -> list[Extent]:
        def asked(dim: int) -> Value:
            return self.once((x, dim), lambda: self.emit_value("tensor.dim", INDEX, x=x, dim=self.constant(dim)))

        return [asked(dim) if size == DYNAMIC else size for dim, size in enumerate(x.shape)]

    def repeated(self, value: Value, extents: Sequence[Extent]) -> Value:
        return self.emit_value("tensor.splat", Type(tuple(map(static, extents)), value.dtype), x=value, sizes=extents)

    def as_type(self, x: Value, type: Type) -> Value:
        return x if x.type == type or not self.grids else self.emit_value("tensor.cast", type, x=x)

    def cut(self, x: Value, dim: int, offset: Extent, size: Extent, step: int = 1) -> Value:
        if (offset, size, step) == (0, x.shape[dim], 1):
            return x
        offsets, sizes, strides = list[Extent]([0] * x.rank), self.extents(x), [1] * x.rank
        offsets[dim], sizes[dim], strides[dim] = offset, size, step
        if size == 0:  # MLIR refuses an empty slice at the end.
            return self.emit_value("tensor.empty", x.type.with_dim(dim, 0), sizes=sizes)
        lists = {"static_offsets": offsets, "static_sizes": sizes, "static_strides": strides}
        return self.emit_value("tensor.extract_slice", x.type.with_dim(dim, static(size)), x=x, **lists)

    def widen(self, x: Value, dim: int, low: int, high: Extent, size: int | None = None) -> Value:
        """Pad with zeros. `size` is the result's extent, where only the caller knows it."""
        if low == high == 0:
            return x
        lows, highs = ([amount if d == dim else 0 for d in range(x.rank)] for amount in (low, high))
        zero = self.constant(0, Type.scalar(x.dtype))
        type = x.type.with_dim(dim, size or min(x.shape[dim] + low + static(high), DYNAMIC))
        region = self.region([INDEX] * x.rank, lambda *_: [zero])
        return self.emit_value("tensor.pad", type, [region], x=x, static_low=lows, static_high=highs)

    def join(self, parts: Sequence[Value], dim: int) -> Value:
        type = parts[0].type.with_dim(dim, sum(part.shape[dim] for part in parts))
        return parts[0] if len(parts) == 1 else self.emit_value("tensor.concat", type, inputs=parts, dim=dim)

    def generic(
        self, ins: Sequence[Value], out: Value, maps: Sequence[Sequence[int]], body: Callable[..., Value]
    ) -> Value:
        """`maps` has the loops that index each of `ins` and `out`. `body` gets a builder and the elements."""
        loops = range(1 + max(max(dims, default=0) for dims in maps))
        texts = tuple(" -> ".join(f"({', '.join(f'd{d}' for d in side)})" for side in (loops, dims)) for dims in maps)
        kinds = tuple("parallel" if d in maps[-1] else "reduction" for d in loops)
        region = self.region([Type.scalar(v.dtype) for v in (*ins, out)], lambda b, *xs: [body(b, *xs)])
        return self.emit_value(
            "linalg.generic", out.type, [region], ins=ins, outs=[out], indexing_maps=texts, iterator_types=kinds
        )

    def knowing(self, value: Value, known: Scalar | None) -> Value:
        """Note what every element of the last op's result is."""
        op, result = self.ops[-1], Value(value.type, known)
        self.ops[-1] = Op(op.name, op.operands, (result,), op.attrs, op.regions, op.location)
        return result

    def count_once(self, x: Value, axes: Axes, reduction: str) -> Value:
        neutral = identity(reduction, x.dtype)
        if not axes or reduction in ("max", "min", "and", "or") or x.known == neutral:
            return x
        require(neutral is not None, f"{x.dtype} cannot be a partial {reduction}. Use a float or an integer.")
        first = self.compare_integers("eq", self.axis_index(axes), 0)
        nothing = self.repeated(self.constant(neutral or 0, Type.scalar(x.dtype)), self.extents(x))
        return self.emit_value("arith.select", x.type, condition=first, x=x, y=self.as_type(nothing, x.type))

    def collective(self, name: str, x: Value, axes: Axes, reduction: str = "sum", **dims: int) -> Value:
        type, (grid, numbers) = x.type, grid_axes(axes)
        for key, dim in dims.items():
            size, joins = type.shape[dim], key in ("gather_axis", "concat_axis")
            changed = size * count(axes) if joins else size // count(axes)
            type = type.with_dim(dim, changed if self.knows(size, axes) else DYNAMIC)
        kind = None if reduction == "sum" else SPELLED[reduction]
        result = self.emit_value(f"shard.{name}", type, x=x, grid=grid, grid_axes=numbers, reduction=kind, **dims)
        if name != "all_slice":
            self._note_transfers([Transfer(name, axes, count(axes), x.type.bytes)])
        return result

    def _note_transfers(self, transfers: Sequence[Transfer]) -> None:
        """Say, for the estimate, what the last op sends."""
        self.ops[-1] = self.ops[-1].with_attrs({TRANSFERS: tuple(transfers)})

    def update_halo(self, x: Value, layout: Layout) -> Value:
        transfers = []
        for dim, halo in layout.halos.items():
            axes = layout.axes(self.mesh, layout.split_axes[dim])
            transfers += [Transfer("permute", axes, count(axes), x.type.with_dim(dim, n).bytes) for n in halo if n]
        fields = {"grid": layout.grid, "split_axes": layout.split_axes, "static_halo_sizes": layout.halo_sizes}
        result = self.emit_value("shard.update_halo", x.type, x=x, **fields)
        self._note_transfers(transfers)
        return result
