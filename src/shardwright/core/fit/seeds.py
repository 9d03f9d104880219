"""Where to start a cut, and into how many blocks."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable

from shardwright.core.cost.memory import fused_values
from shardwright.core.fit.blocks import BLOCKS, Blocking, find_blocking, run_in_blocks
from shardwright.core.fit.builder import Cut, FitBuilder
from shardwright.core.fit.cuts import Cutter, RegionGraph
from shardwright.core.fit.extremes import ops_between
from shardwright.core.fit.ops import OpFacts, bytes_of
from shardwright.core.ir import Op, Region, Value, traits

# Each further loop computes the large values again, so with more of them recomputation alone does better.
_MAX_LOOPS = 4

# Of loops over blocks: a microbatch, and inside it a block of rows, and inside that one of heads, say.
_MAX_NESTING = 3

# A value that is smaller than the seed by this factor has no say in which dimension is cut, even if it is large.
_FAR_SMALLER = 16

# On the scan of a ring, and on the ops that pass its tiles on. The first dimension of its tensors is meant for the
# devices, so blocks are of the others.
RING = "sw.ring"


def count_of_blocks(rows: int, wanted: int) -> int:
    """At least as many as are wanted, or else one for each row. A divisor that is near needs no rest.

    >>> count_of_blocks(48, 5), count_of_blocks(47, 5), count_of_blocks(3, 5)
    (6, 5, 3)
    """
    wanted = min(max(wanted, 2), rows)
    return next((count for count in range(wanted, 2 * wanted) if rows % count == 0), wanted)


def stays_inside(blocking: Blocking, graph: RegionGraph, value: Value) -> bool:
    """Whether the value never exists whole."""
    producer = graph.producers.get(value)
    cut = blocking.cuts[producer].cuts.get(value) if producer in blocking.cuts else None
    if not producer or not cut or value in graph.region.returns:
        return False
    is_made_again = value.type.bytes > blocking.above_bytes > 0
    for user in graph.users[value]:
        if user not in blocking.cuts or blocking.cuts[user].cuts.get(value) != cut:
            return False
        if blocking.levels[user] != blocking.levels[producer] and not is_made_again:
            return False
    return True


def repeated_bytes(blocking: Blocking, graph: RegionGraph) -> float:
    """What every block reads or adds to in full, such as the weights and their gradients."""
    values: set[Value] = set()
    for op, op_cut in blocking.cuts.items():
        values.update(op_cut.partial)
        values.update(v for v in op.inputs if v not in op_cut.cuts and graph.producers.get(v) not in blocking.cuts)
    return bytes_of(value for value in values if value.known is None)


class Blocker:
    def __init__(self, cutter: Cutter, facts: OpFacts, builder: FitBuilder, may_recompute: bool = True) -> None:
        self._cutter = cutter
        self._facts = facts
        self._builder = builder
        self._may_recompute = may_recompute

    def of_everything(self, graph: RegionGraph, alive: Iterable[Value]) -> Blocking | None:
        """The cut that takes in most of what is `alive`, however small its values get on the way: a microbatch."""
        made_here = [value for value in alive if value in graph.producers]
        if not made_here:
            return None
        seed = max(made_here, key=lambda value: value.type.bytes)

        def covered(blocking: Blocking) -> float:
            return bytes_of(value for value in made_here if stays_inside(blocking, graph, value))

        best = max(self._blockings(graph, seed, 0).values(), key=lambda b: (covered(b), b.rows), default=None)
        return best if best and covered(best) > bytes_of(made_here) / 2 else None

    def around_large_values(
        self, region: Region, above_bytes: float, nesting: int = _MAX_NESTING, first_dim: int = 0
    ) -> Region:
        """Loops over blocks, at any depth, in which no value is larger than `above_bytes`, where there are such."""
        dims: dict[Hashable, int | None] = {}  # Repeated layers are cut alike.
        # Not what a cut adds around its loop, which could be cut again without end.
        untried = {value for op in region.ops for value in op.results if value.type.bytes > above_bytes}
        while nesting and (seed := _largest_stored(region, untried)):
            untried.remove(seed)
            graph = RegionGraph(region)
            key = graph.producers[seed].signature()
            wanted = math.ceil(seed.type.bytes / above_bytes)
            choices = [dims[key]] if dims.get(key) is not None else range(first_dim, seed.rank)
            blockings = self._blockings(graph, seed, above_bytes, choices)
            useful = {dim: blocking for dim, blocking in blockings.items() if _is_never_whole(blocking, graph, seed)}
            dims[key] = min(useful, key=lambda dim: _rank(useful[dim], graph, seed, wanted), default=None)
            if (dim := dims[key]) is not None:
                region = self.run(region, useful[dim], count_of_blocks(useful[dim].rows, wanted))
        return region.with_ops(self._inside(op, above_bytes, nesting, first_dim) for op in region.ops)

    def run(self, region: Region, blocking: Blocking, count: int) -> Region:
        return run_in_blocks(region, blocking, count, self._facts, self._builder)

    def _inside(self, op: Op, above_bytes: float, nesting: int, first_dim: int) -> Op:
        left = max(nesting - bool(op.attr(BLOCKS)), 0)
        if op.attr(RING):
            left = nesting
            first_dim = 1
        return op.map_control_flow(lambda inner: self.around_large_values(inner, above_bytes, left, first_dim))

    def _blockings(
        self, graph: RegionGraph, seed: Value, above_bytes: float, dims: Iterable[int | None] | None = None
    ) -> dict[int, Blocking]:
        """For each dimension of `seed` along which it can be cut."""
        found = {}
        max_loops = 1 if above_bytes and not self._may_recompute else _MAX_LOOPS
        for dim, rows in enumerate(seed.shape):
            if rows > 1 and (dims is None or dim in dims):
                cuts = self._cutter.spread(graph, seed, Cut(dim), rows, above_bytes)
                blocking = find_blocking(graph, cuts, rows, above_bytes, self._facts)
                if 0 < blocking.loops <= max_loops and not _parts_from_an_extreme(blocking, graph):
                    found[dim] = blocking
        return found


def _parts_from_an_extreme(blocking: Blocking, graph: RegionGraph) -> bool:
    """Whether a value would be computed in one loop for its maximum, and again in another to be compared with that."""
    if blocking.loops == 1 or not blocking.above_bytes:
        return False
    makers = {op: between[-1] for op in blocking.cuts if (between := ops_between(op, graph.producers))}
    return any(blocking.levels.get(maker) != blocking.levels[test] for test, maker in makers.items())


def _is_never_whole(blocking: Blocking, graph: RegionGraph, value: Value) -> bool:
    """Nor as its reshapes, which share its buffer."""
    aliases = [user.result for user in graph.users[value] if user.name in traits.ALIASES_OPERAND]
    return stays_inside(blocking, graph, value) and all(_is_never_whole(blocking, graph, alias) for alias in aliases)


def _largest_stored(region: Region, candidates: set[Value]) -> Value | None:
    large = [value for op in region.ops for value in op.results if value in candidates]
    large = [value for value in large if value.known is None and value.type.is_tensor]
    fused = fused_values(region) if large else ()
    return max((value for value in large if value not in fused), key=lambda value: value.type.bytes, default=None)


def _rank(blocking: Blocking, graph: RegionGraph, seed: Value, wanted: int) -> tuple[float, ...]:
    """The lower the better: what stays large, too few rows, the number of loops, and what each block repeats."""
    least_bytes = max(blocking.above_bytes, seed.type.bytes / _FAR_SMALLER)
    values = [value for op in blocking.cuts for value in op.results if value.type.bytes > least_bytes]
    left = bytes_of(value for value in values if not stays_inside(blocking, graph, value))
    return left, max(wanted / blocking.rows, 1), blocking.loops, repeated_bytes(blocking, graph), -blocking.rows
