"""Find the op that is to blame for a gather: one that has no strategy for a dimension as it was split.

The search may gather a few cheap ops earlier, where the value is smaller. So the dimension is followed through those.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from shardwright.core.ir import Op, Value, traits
from shardwright.core.partitioner.cause import Reshard
from shardwright.core.planner.decisions import Decisions
from shardwright.core.planner.graph import Graph
from shardwright.core.planner.sites import OpKind, Use
from shardwright.core.rules import loops_of
from shardwright.core.rules.options import closest_option
from shardwright.core.sharding import Axes, Sharding

# So many uses are looked at for one gather, which keeps the report linear in the program.
_MAX_USES = 48


class Unsplittable(NamedTuple):
    """No rule of `op` takes the dimension `dim` of `operand` split over `axes`."""

    op: Op
    operand: Value
    dim: int
    axes: Axes


class Blame:
    def __init__(self, graph: Graph, decisions: Decisions) -> None:
        self._graph = graph
        self._decisions = decisions
        self._takes: dict[Hashable, bool] = {}

    def find(self, reshard: Reshard) -> Unsplittable | None:
        for dim, (old, new) in enumerate(zip(reshard.source.dims, reshard.destination.dims, strict=True)):
            if old and old != new and (found := self._follow(reshard, dim, old)):
                return found
        return None

    def _follow(self, reshard: Reshard, start: int, axes: Axes) -> Unsplittable | None:
        sites = self._graph.sites
        options = self._decisions.options
        uses = self._graph.uses.get(reshard.value, [])[:_MAX_USES]
        pending = [
            (use, start) for use in uses if options[sites[use.site].op].operands[use.operand] == reshard.destination
        ]
        for looked_at, (use, dim) in enumerate(pending):
            op, kind, *_ = sites[use.site]
            if looked_at == _MAX_USES:
                break
            if (
                kind.constraint or kind.is_pinned or kind.is_fallback or op.has_effects
            ):  # These have reasons of their own.
                continue
            if not self._can_take(kind, use.operand, dim, axes):
                return Unsplittable(op, op.operands[use.operand], dim, axes)
            if op.name in traits.ELEMENTWISE or op.name in traits.COPIES_ELEMENTS:
                pending += self._later_uses(op, use.operand, dim, axes)
        return None

    def _later_uses(self, op: Op, operand: int, dim: int, axes: Axes) -> Iterator[tuple[Use, int]]:
        """Those of the results that have the dimension too, and not split as it was."""
        option = self._decisions.options[op]
        loops = set(loops_of(option.rule.operands[operand][dim]))
        for result, indices, sharding in zip(op.results, option.rule.results, option.results, strict=True):
            for own, index in enumerate(indices):
                if not loops.isdisjoint(loops_of(index)) and sharding.dims[own] != axes:
                    yield from ((use, own) for use in self._graph.uses.get(result, [])[:_MAX_USES])

    def _can_take(self, kind: OpKind, operand: int, dim: int, axes: Axes) -> bool:
        key = kind, operand, dim, axes
        if key not in self._takes:
            mesh = self._decisions.mesh.with_manual(kind.manual)
            value = kind.op.operands[operand]
            split = Sharding.of(mesh, tuple(axes if d == dim else () for d in range(value.rank)))
            options = (closest_option(kind.op, rule, mesh, [(rule.operands[operand], split)]) for rule in kind.rules)
            is_taken = any(option and option.operands[operand].dims[dim] == split.dims[dim] for option in options)
            self._takes[key] = is_taken or value.shape[dim] < 2
        return self._takes[key]
