"""The StableHLO ops of a ring. See `core.fit.rings.builder`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from shardwright.core.fit.ops import OpFacts
from shardwright.core.fit.rings.all_pairs import AllPairs
from shardwright.core.fit.rings.builder import OnlineSum, RingBuilder
from shardwright.core.fit.seeds import RING
from shardwright.core.ir import Op, Region, Scalar, Struct, Type, Value, traits
from shardwright.core.ir.types import identity, index_dtype
from shardwright.core.sharding.view import Line, Run, View
from shardwright.stablehlo.fit_builder import StableHloFitBuilder, resized_view
from shardwright.stablehlo.rings import online
from shardwright.stablehlo.rings.lookups import mask_lookups
from shardwright.stablehlo.rings.products import Factor
from shardwright.stablehlo.rings.reuse import reuse_matmuls
from shardwright.stablehlo.rules.views import VIEWS, emit_view

# Besides the elementwise ones.
_BATCHABLE = {
    "stablehlo.bitcast_convert",
    "stablehlo.broadcast_in_dim",
    "stablehlo.concatenate",
    "stablehlo.dot_general",
    "stablehlo.reduce",
    "stablehlo.reshape",
    "stablehlo.transpose",
    "sw.copy",
    "sw.view",
}


class StableHloRingBuilder(StableHloFitBuilder, RingBuilder):
    def before_rings(self, region: Region, lengths: Collection[tuple[int, ...]], facts: OpFacts) -> Region:
        def is_pairwise(value: Value) -> bool:
            return any(Counter(sides) <= Counter(value.shape) for sides in lengths)

        return reuse_matmuls(mask_lookups(region, is_pairwise), is_pairwise, facts, self)

    def make_sums_online(self, region: Region, pairs: AllPairs, facts: OpFacts) -> tuple[Region, list[OnlineSum]]:
        return online.make_sums_online(region, pairs, facts)

    def rescale(self, x: Value, old_peak: Value, new_peak: Value, online_sum: OnlineSum) -> Value:
        labels = (-1, *online_sum.peak_dims)
        old, new = (Factor(online.finite(self, peak), labels) for peak in (old_peak, new_peak))
        return online.rescale(self, x, tuple(range(-1, x.rank - 1)), old, new)

    def can_batch(self, op: Op) -> bool:
        """A constraint is a promise about the whole tensor."""
        if len(op.results) != 1 or op.attr("constraint") or op.attr("offsets"):
            return False
        if op.name == "stablehlo.dot_general":
            return all(operand.rank for operand in op.operands)
        return op.name in traits.ELEMENTWISE or op.name in _BATCHABLE

    def emit_batched(self, op: Op, operands: Sequence[Value], type: Type) -> Value:
        changes: dict[str, object] = {}
        if op.name == "stablehlo.broadcast_in_dim" and op.operands[0].rank:
            changes["broadcast_dimensions"] = (0, *_shifted(op.attr("broadcast_dimensions")))
        elif op.name == "stablehlo.transpose":
            changes["permutation"] = (0, *_shifted(op.attr("permutation")))
        elif op.name == "stablehlo.reduce":
            changes["dimensions"] = _shifted(op.attr("dimensions"))
        elif op.name == "stablehlo.concatenate":
            changes["dimension"] = op.attr("dimension") + 1
        elif op.name == "stablehlo.dot_general":
            changes["dot_dimension_numbers"] = _batched_numbers(op.attr("dot_dimension_numbers"))
        if views := op.attr(VIEWS):
            changes[VIEWS] = tuple(map(_batched_view, views, op.operands, operands))
        return self.emit(op.name, operands, [type], op.attrs_with(**changes), op.regions)[0]

    def to_members(self, x: Value, dim: int | None, members: int) -> Value:
        if dim is None:
            return self.broadcast(x, (members, *x.shape), range(1, x.rank + 1))
        size = x.shape[dim]
        if padding := -size % members:
            x = emit_view(self, x, View.whole(x.shape).with_line(dim, Line.padded(size, 0, padding))._replace(fill=0))
        return self.pieces_first(x, dim, members)

    def from_members(self, x: Value, dim: int, size: int) -> Value:
        members, *shape = x.shape
        shape[dim] *= members
        x = self.reshape(self.move_dim(x, 0, dim), shape)
        return x if shape[dim] == size else emit_view(self, x, View.whole(shape).with_line(dim, Line.of(range(size))))

    def reduce_members(self, x: Value, reduction: str) -> Value:
        neutral = self.full(identity(reduction, x.dtype) or 0, x.type.with_shape(()))
        return self.reduce([x], [neutral], (0,), self.combiner(reduction, x.dtype))[0]

    def pass_on(self, x: Value) -> Value:
        members = x.shape[0]
        last = members - 1
        rolled = Line.make(members, [Run(range(last), range(1, members)), Run(range(last, members), range(1))])
        return self.op("sw.view", (x,), x.type, **{VIEWS: (View.whole(x.shape).with_line(0, rolled),), RING: True})

    def is_positions(self, op: Op) -> bool:
        return op.name == "stablehlo.iota" and op.result.rank == 1

    def positions(self, members: int, size: int, passes: Value | int) -> Value:
        dtype = index_dtype(members * size)
        tiles = self.iota((members,), 0, dtype)
        if isinstance(passes, Value) or passes:
            tiles = self.binary("remainder", self.add(tiles, passes), members)
        starts = self.broadcast(self.multiply(tiles, size), (members, size), (0,))
        return self.add(starts, self.broadcast(self.iota((size,), 0, dtype), (members, size), (1,)))

    def mask_from(self, x: Value, dim: int, positions: Value, end: int, fill: Scalar) -> Value:
        return self.select(self.broadcast(self.compare(positions, "LT", end), x.shape, (0, dim)), x, fill)


def _shifted(dims: Iterable[int]) -> tuple[int, ...]:
    return tuple(dim + 1 for dim in dims)


def _batched_numbers(numbers: Struct) -> Struct:
    batch = [
        (name, (0, *_shifted(numbers.ints(name)))) for name in ("lhs_batching_dimensions", "rhs_batching_dimensions")
    ]
    contracted = [(name, _shifted(numbers.ints(name))) for name, _ in numbers.fields if "contracting" in name]
    return Struct(numbers.name, (*batch, *contracted))


def _batched_view(seen: View | None, old: Value, new: Value) -> View | None:
    members, *shape = new.shape
    resized = resized_view(seen, old, Value(new.type.with_shape(shape)))
    return resized and View((Line.of(range(members)), *resized.lines), resized.fill)
