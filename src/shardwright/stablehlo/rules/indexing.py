"""The dimensions of a gather or a scatter, and their plain rules, under which nothing moves.

Both pair the elements of an operand with those of a *block*: the gather's result or the scatter's updates. A block has
the batch dimensions of the indices, and a window dimension for each dimension of the operand that is not collapsed.

Where an indexed dimension of the operand is split, every device goes through all indices, and ignores those that point
outside its tile.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from shardwright.core.ir import Op, Struct, Value
from shardwright.core.ir.types import bits
from shardwright.core.rules import Index, Loop, Rule
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.rules.regions import reduction_of

# The fields of each op's dimension numbers that give `Indexing` its window, collapsed, batching, indices_batching and
# indexed dimensions.
_GATHER_FIELDS = (
    "offset_dims",
    "collapsed_slice_dims",
    "operand_batching_dims",
    "start_indices_batching_dims",
    "start_index_map",
)
_SCATTER_FIELDS = (
    "update_window_dims",
    "inserted_window_dims",
    "input_batching_dims",
    "scatter_indices_batching_dims",
    "scatter_dims_to_operand_dims",
)

# From this size on, the sum of a start, a window and a padded size may not fit into an i32.
_NEEDS_WIDE_INDICES = 1 << 29


def signed_index(b: StableHloBuilder, index: Value, size: int) -> Value:
    """An index into `size` elements, in a type that can go below zero and hold any offset.

    One that is out of range stays so.
    """
    if index.dtype == "ui64":
        index = b.binary("minimum", index, 1 << 62)
    is_wide = index.dtype in ("ui32", "i64", "ui64") or size >= _NEEDS_WIDE_INDICES
    return b.convert(index, "i64" if is_wide else "i32")


class Indexing:
    """The dimensions of a gather or a scatter, under one set of names.

    Attributes:
        indices_position: that of the indices among the op's operands.
        vector_dim: the dimension of the indices that holds an index's components, or else their rank.
        batch: the other dimensions of the indices.
        indexed: for each component, the dimension of the operand that it indexes.
        batching, indices_batching: dimensions of the operand, and those of the indices that run along with them.
        collapsed: the other dimensions of the operand that the block lacks.
        window: the block's window dimensions.
        block_batch: its other dimensions, which run along with `batch`.
        window_of: for each dimension of the operand that has one, its window dimension in the block.
        sizes: the window's extent along each dimension of the operand.
    """

    def __init__(self, op: Op) -> None:
        self.is_gather = op.name == "stablehlo.gather"
        self._attribute = "dimension_numbers" if self.is_gather else "scatter_dimension_numbers"
        self._fields = _GATHER_FIELDS if self.is_gather else _SCATTER_FIELDS
        self._numbers: Struct = op.attr(self._attribute)
        dims = map(self._numbers.ints, self._fields)
        self.window, self.collapsed, self.batching, self.indices_batching, self.indexed = dims

        self.indices_position = 1 if self.is_gather else len(op.results)
        self.operand = op.operands[0]
        self.indices = op.operands[self.indices_position]
        self.block = op.result if self.is_gather else op.operands[-1]

        self.vector_dim = self._numbers.number("index_vector_dim")
        self.batch = [d for d in range(self.indices.rank) if d != self.vector_dim]
        self.block_batch = [d for d in range(self.block.rank) if d not in self.window]
        spanned = [d for d in range(self.operand.rank) if d not in self.collapsed + self.batching]
        self.window_of = dict(zip(spanned, self.window, strict=True))
        self.sizes = [self.block.shape[self.window_of[d]] if d in spanned else 1 for d in range(self.operand.rank)]

    def attrs(
        self,
        window: Iterable[int],
        collapsed: Iterable[int],
        batching: Iterable[int],
        indices_batching: Iterable[int],
        indexed: Iterable[int],
        vector: int,
    ) -> dict[str, object]:
        """The changes to the op's attributes that give it these dimensions, and new indices in any order."""
        dims = map(tuple, (window, collapsed, batching, indices_batching, indexed))
        numbers = self._numbers.changed(**dict(zip(self._fields, dims, strict=True)), index_vector_dim=vector)
        return {self._attribute: numbers, "indices_are_sorted": None}


class IndexingLoops(NamedTuple):
    """What indexes each dimension of the three tensors."""

    operand: list[Index]
    indices: list[Index]
    block: list[Index]
    indexed: dict[int, Loop]  # the loops of the operand's indexed dimensions, but for those that a window covers

    def split(self, local: Local) -> dict[int, Loop]:
        """Those of `indexed` that the option splits."""
        return {d: loop for d, loop in self.indexed.items() if local.axes(loop)}


def make_loops(dims: Indexing, reduction: str | None) -> IndexingLoops:
    """`reduction` is that by which a scatter combines its updates."""
    indices: list[Index] = [None] * dims.indices.rank
    block: list[Index] = [None] * dims.block.rank
    for d, in_block in zip(dims.batch, dims.block_batch, strict=True):
        size = dims.indices.shape[d]
        may_collide = not dims.is_gather and d not in dims.indices_batching
        indices[d] = block[in_block] = Loop(size, reduction, whole=not reduction) if may_collide else Loop(size)

    operand: list[Index] = [None] * dims.operand.rank
    indexed = {}
    for d, size in enumerate(dims.operand.shape):
        if d in dims.batching:
            operand[d] = indices[dims.indices_batching[dims.batching.index(d)]]
        elif d in dims.window_of and dims.sizes[d] == size:
            operand[d] = block[dims.window_of[d]] = Loop(size)
        elif d in dims.indexed:
            operand[d] = indexed[d] = Loop(size, "sum" if dims.is_gather else None)
    return IndexingLoops(operand, indices, block, indexed)


class _TileIndices(NamedTuple):
    """Indices into one device's tile of the operand."""

    indices: Value
    attrs: dict[str, object]  # the changes that the op needs to take them
    is_inside: Value  # for each, whether it points into the tile
    block_dims: list[int]  # where the block has the dimensions of `is_inside`


def _index_into_tile(local: Local, dims: Indexing, split: dict[int, Loop]) -> _TileIndices:
    """A window along a split dimension may straddle tiles, so it is *unrolled* into a batch dimension of elements."""
    b = local.b
    unrolled = [d for d in split if dims.sizes[d] > 1]
    window = [in_block for d, in_block in dims.window_of.items() if d not in unrolled]
    block_dims = [d for d in range(dims.block.rank) if d not in window]
    block_shape = local.types[0].shape if dims.is_gather else local.tiles[-1].shape
    # The new indices have `block_dims`, and then their components. Among those the old batch dimensions are at `batch`.
    batch_shape = [block_shape[d] for d in block_dims]
    vector = len(block_dims)
    batch = [i for i, d in enumerate(block_dims) if d not in dims.window]

    indices = signed_index(b, local.tiles[dims.indices_position], max(dims.operand.shape))
    if dims.vector_dim == indices.rank:
        indices = b.reshape(indices, (*indices.shape, 1))
    else:
        indices = b.move_dim(indices, dims.vector_dim, indices.rank - 1)

    components = []
    masks = []
    for j, d in enumerate(dims.indexed):
        index = b.broadcast(b.slice(indices, len(batch), j, j + 1), (*batch_shape, 1), (*batch, vector))
        if d in split:
            index = _apply_global_bounds(b, dims, index, d)
            if d in unrolled:
                index = b.add(index, b.iota(index.shape, block_dims.index(dims.window_of[d]), index.dtype))
            tile_size = local.size(split[d])
            index = b.subtract(index, b.offset(local.axes(split[d]), tile_size))
            masks.append(b.within(index, 0, tile_size))
        components.append(index)
    is_inside = reduce(partial(b.binary, "and"), masks)

    collapsed = sorted([*dims.collapsed, *unrolled])
    indices_batching = [batch[dims.batch.index(d)] for d in dims.indices_batching]
    attrs = dims.attrs(window, collapsed, dims.batching, indices_batching, dims.indexed, vector)
    return _TileIndices(b.concatenate(components, vector), attrs, b.reshape(is_inside, batch_shape), block_dims)


def _apply_global_bounds(b: StableHloBuilder, dims: Indexing, start: Value, dim: int) -> Value:
    """A gather clamps a window into the operand. A scatter drops one that does not fit, and drops it whole."""
    extent = dims.sizes[dim]
    last_start = dims.operand.shape[dim] - extent
    if dims.is_gather:
        return b.clamp(start, 0, last_start)
    if extent > 1:
        return b.select(b.within(start, 0, last_start + 1), start, -extent)
    return start


def plain_gather(op: Op) -> Rule:
    dims = Indexing(op)
    loops = make_loops(dims, None)
    emit = partial(_emit_gather, dims, loops)
    return Rule([loops.operand, loops.indices], [loops.block], emit, linear=(0,), writes=2)


def _emit_gather(dims: Indexing, loops: IndexingLoops, local: Local) -> Sequence[Value]:
    b = local.b
    x = local.tiles[0]
    split = loops.split(local)
    sizes = tuple(1 if d in split else min(size, x.shape[d]) for d, size in enumerate(local.op.attr("slice_sizes")))
    if split:
        own = _index_into_tile(local, dims, split)
        (block,) = local.emit([x, own.indices], slice_sizes=sizes, **own.attrs)
        return [b.select(b.broadcast(own.is_inside, block.shape, own.block_dims), block, 0)]
    if local.option.operands[dims.indices_position].is_even(dims.indices.shape):
        return local.emit(slice_sizes=sizes)
    return local.emit(slice_sizes=sizes, indices_are_sorted=None)  # Padding is not sorted.


def plain_scatter(op: Op) -> Rule:
    dims = Indexing(op)
    n = len(op.results)
    targets = range(n)
    updates = range(n + 1, 2 * n + 1)
    reduction = reduction_of(op.regions[0], op.operands[:n])
    loops = make_loops(dims, reduction)
    return Rule(
        [loops.operand] * n + [loops.indices] + [loops.block] * n,
        [loops.operand] * n,
        partial(_emit_scatter, dims, loops),
        linear=[*targets, *updates] if reduction == "sum" else (),
        once=targets,
        masked=updates,
        reads=[0] * (n + 1) + [3] * n,  # It works in place: an update is read, and its target is read and written.
    )


def _emit_scatter(dims: Indexing, loops: IndexingLoops, local: Local) -> Sequence[Value]:
    targets: Sequence[Value] = local.tiles[: dims.indices_position]
    indices, *updates = local.tiles[dims.indices_position :]
    if split := loops.split(local):
        # Indices outside the tile are dropped, as any that are out of range.
        own = _index_into_tile(local, dims, split)
        if own.indices.type.size == own.indices.shape[-1]:
            # XLA reads the old value of a lone update with a dynamic slice, and merges that with the one that cut the
            # tile without clamping it.
            targets = local.b.barrier(targets)
        return local.emit([*targets, own.indices, *updates], unique_indices=None, **own.attrs)
    if bits(indices.dtype) < 32:  # XLA checks the bounds in the indices' own type, where they may not fit.
        indices = signed_index(local.b, indices, max(dims.operand.shape, default=0))
    operands = [*targets, indices, *updates]
    if local.option.operands[dims.indices_position].is_even(dims.indices.shape):
        return local.emit(operands)
    return local.emit(operands, unique_indices=None, indices_are_sorted=None)  # Padding promises neither.
