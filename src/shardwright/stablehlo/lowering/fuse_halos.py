"""Let a stencil read a tile and its halos where they lie, for a target that needs FUSE_HALOS.

A halo exchange ends in a concatenation of the tile with thin edges, and the stencil reads slices of that. Such a back
end would write each concatenation to memory: a copy of the tile for each dimension, and more for the last. So

1. each slice is put together from its own parts of the tile and the edges, and fuses into the op that reads it;
2. along the last dimension, the parts are joined by selects, since there a concatenation never fuses.

The collectives stay as they are, and elements are only moved.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.types import index_dtype, with_item
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.marks import marks_of
from shardwright.stablehlo.rewrites.compose_views import users_in

# The other parts of a concatenation are *edges* if one has at least this share of it.
_TILE_SHARE = 0.75

_Box = tuple[range, ...]  # the indices along each dimension, one step apart


def fuse_halos(region: Region) -> Region:
    region = region.with_ops([op.map_control_flow(fuse_halos) if op.regions else op for op in region.ops])
    if not any(map(_adds_edges, region.ops)):
        return region
    return _HaloFuser(region).run()


def _adds_edges(op: Op) -> bool:
    if op.name != "stablehlo.concatenate" or marks_of(op) or not op.result.type.size:
        return False
    return _has_a_tile(op.operands, op.attr("dimension"))


def _has_a_tile(parts: Sequence[Value], dim: int) -> bool:
    sizes = [part.shape[dim] for part in parts]
    return max(sizes) >= _TILE_SHARE * sum(sizes)


def _is_plain_slice(op: Op) -> bool:
    return (
        op.name == "stablehlo.slice" and set(op.attr("strides")) == {1} and op.result.type.size > 0 and not marks_of(op)
    )


class _HaloFuser:
    def __init__(self, region: Region) -> None:
        self._region = region
        self._b = StableHloBuilder()
        self._users = users_in(region)
        # The concatenations with edges, and the slices of those, by their results.
        self._producers: dict[Value, Op] = {}
        self._cuts: dict[tuple[Value, _Box], Value] = {}

    def run(self) -> Region:
        replaced = {}
        for op in self._region.ops:
            self._b.ops.append(op)
            if _adds_edges(op) or (_is_plain_slice(op) and op.operands[0] in self._producers):
                self._producers[op.result] = op
                if self._is_worth_rebuilding(op):
                    self._b.location = op.location
                    replaced[op.result] = self._cut(op.result, tuple(map(range, op.result.shape)), frozenset())
        return without_dead_ops(self._region.with_ops(self._b.ops).renamed(replaced))

    def _is_worth_rebuilding(self, op: Op) -> bool:
        """For a convolution, say, a concatenation is written to memory in any case, and is the quickest way to that."""
        users = self._users[op.result]
        if op.name == "stablehlo.slice":
            return not all(map(_is_plain_slice, users))
        is_last = op.attr("dimension") == op.result.rank - 1
        return is_last and all(user.name in traits.ELEMENTWISE for user in users)

    def _cut(self, x: Value, box: _Box, opened: frozenset[int]) -> Value:
        """The elements of `x` in `box`. Each dimension is `opened` once, so a chain of appends is not gone through."""
        if (x, box) not in self._cuts:
            op = self._producers.get(x)
            if op and op.name == "stablehlo.slice":
                starts = op.attr("start_indices")
                cut = self._cut(op.operands[0], tuple(map(_shifted, box, starts)), opened)
            elif op and op.attr("dimension") not in opened:
                cut = self._cut_parts(op, box, opened)
            else:
                return self._slice(x, box)
            self._cuts[x, box] = cut
        return self._cuts[x, box]

    def _slice(self, x: Value, box: _Box) -> Value:
        for dim, indices in enumerate(box):
            x = self._b.slice(x, dim, indices.start, indices.stop)
        return x

    def _cut_parts(self, concatenation: Op, box: _Box, opened: frozenset[int]) -> Value:
        dim = concatenation.attr("dimension")
        offsets = accumulate((part.shape[dim] for part in concatenation.operands), initial=0)
        cuts = []
        for part, offset in zip(concatenation.operands, offsets, strict=False):
            own = range(max(box[dim].start - offset, 0), min(box[dim].stop - offset, part.shape[dim]))
            if own:
                cuts.append(self._cut(part, (*box[:dim], own, *box[dim + 1 :]), opened | {dim}))
        if len(cuts) > 1 and dim == len(box) - 1 and _has_a_tile(cuts, dim):
            return self._join_by_selects(cuts, dim)
        return self._b.concatenate(cuts, dim)

    def _join_by_selects(self, parts: Sequence[Value], dim: int) -> Value:
        b = self._b
        *offsets, size = accumulate((part.shape[dim] for part in parts), initial=0)
        shape = with_item(parts[0].shape, dim, size)

        def spread(part: Value, offset: int) -> Value:
            """At the size of the result. A broadcast, where that will do, needs no test of the index."""
            if part.shape[dim] == 1:
                return b.broadcast(part, shape, range(part.rank))
            return b.pad(part, dim, offset, size - offset - part.shape[dim])

        positions = b.iota(shape, dim, index_dtype(size))
        joined = spread(parts[0], 0)
        for part, offset in zip(parts[1:], offsets[1:], strict=True):
            joined = b.select(b.compare(positions, "GE", offset), spread(part, offset), joined)
        return joined


def _shifted(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by)
