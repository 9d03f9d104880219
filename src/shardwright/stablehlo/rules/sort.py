"""Sorting, also along a split dimension."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.types import is_integer
from shardwright.core.rules import Loop, Rule, rule
from shardwright.core.sharding import count
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.rules.regions import apply, is_elementwise


@rule("stablehlo.sort")
def sort(op: Op) -> Rule:
    """Other dimensions, for nothing; the sorted one by a network of tile swaps, about (log2 k)^2 / 2 deep."""
    x, n, (less,) = op.operands[0], len(op.operands), op.regions
    dim = op.attr("dimension", -1) % x.rank
    loops = [Loop(size, moves=d == dim, whole=d == dim and not is_elementwise(less)) for d, size in enumerate(x.shape)]
    size = x.shape[dim]

    def by_network(local: Local) -> Sequence[Value]:
        b, tiles, axes, order = local.b, local.tiles, local.axes(loops[dim]), less
        if not axes:
            return local.emit()
        direct = n == 1 and is_integer(x.dtype) and len(less.ops) == 1 and set(less.ops[0].operands) == set(less.args)
        if size % count(axes) or (op.attr("is_stable") and not direct):
            tiles = [*tiles, b.broadcast(b.positions(axes, tiles[0].shape[dim]), tiles[0].shape, (dim,))]
            order = _ties_by_position(b, less, tiles[-1].dtype, size)

        def sorted_tiles(values: Sequence[Value]) -> list[Value]:
            return list(b.emit(op.name, values, [v.type for v in values], op.attrs_with(is_stable=None), (order,)))

        tiles = sorted_tiles(tiles)
        for pairs in merge_exchange(count(axes)):
            # Against its partner's tile in reverse, each element finds which side of the median it is on.
            others = [b.reverse(b.permute(tile, axes, [*pairs, *((j, i) for i, j in pairs)]), dim) for tile in tiles]
            smaller = apply(b, order, [v for pair in zip(others, tiles, strict=True) for v in pair])[0]
            larger = apply(b, order, [v for pair in zip(tiles, others, strict=True) for v in pair])[0]
            roles = dict.fromkeys(range(count(axes)), 0) | {
                t: r for pair in pairs for t, r in zip(pair, (1, 2), strict=True)
            }
            role = b.full(b.lookup(axes, roles), Type((), "i32"))
            swap = b.select(b.compare(role, "EQ", 1), smaller, b.select(b.compare(role, "EQ", 2), larger, False))
            tiles = sorted_tiles([b.select(swap, other, tile) for other, tile in zip(others, tiles, strict=True)])
        return tiles[:n]

    passes = math.log2(max(size, 2))
    return Rule([loops] * n, [loops] * n, by_network, flops=5 * x.type.size * passes, reads=[passes] * n)


def _ties_by_position(b: StableHloBuilder, less: Region, dtype: str, size: int) -> Region:
    """A strict order on elements and their positions, with padding last."""

    def compare(b: StableHloBuilder, *args: Value) -> list[Value]:
        *values, i, j = args
        (before,) = b.inline(less, values)
        (after,) = b.inline(less, [values[k ^ 1] for k in range(len(values))])
        padding = b.compare(b.binary("maximum", i, j), "GE", size)
        tied = b.binary("or", b.compare(before, "EQ", after), padding)
        return [b.select(tied, b.compare(i, "LT", j), before)]

    return b.region([*(arg.type for arg in less.args), Type((), dtype), Type((), dtype)], compare)


def merge_exchange(n: int) -> Iterator[list[tuple[int, int]]]:
    """The rounds of Batcher's sorting network for any `n`: pairs of which the first gets the smaller.

    >>> list(merge_exchange(4))
    [[(0, 2), (1, 3)], [(0, 1), (2, 3)], [(1, 2)]]
    """
    bit = top = 1 << (n - 1).bit_length() - 1
    while bit:
        yield [(i, i + bit) for i in range(n - bit) if not i & bit]
        reach = top
        while reach > bit:
            if pairs := [(i, i + reach - bit) for i in range(n - reach + bit) if i & bit]:
                yield pairs
            reach //= 2
        bit //= 2
