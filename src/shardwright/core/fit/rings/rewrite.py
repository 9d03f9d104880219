"""Run all that is pairwise in rings.

Totals that do not need each other share a loop. A later loop computes the pairwise values again, as the backward pass
of attention does, since they were never whole.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from shardwright.core.cost import prices
from shardwright.core.fit.cuts import RegionGraph
from shardwright.core.fit.excerpts import Excerpts
from shardwright.core.fit.expansions import unshare_expansions
from shardwright.core.fit.ops import OpFacts, in_order, producers_in
from shardwright.core.fit.recompute_scans import recompute_in_scans
from shardwright.core.fit.rings.all_pairs import (
    AllPairs,
    Sides,
    compares_with_an_extreme,
    find_all_pairs,
    find_levels,
    meetings,
)
from shardwright.core.fit.rings.builder import OnlineSum, RingBuilder
from shardwright.core.fit.rings.loop import Ring, RingLoop
from shardwright.core.fit.rings.route import Router
from shardwright.core.fit.seeds import RING
from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.program import CONTROL_FLOW

# The price on a byte that a scan stacks, in the time to pass it through memory. No op is then worth computing again.
_PRICE = 0.2

# A mask that JAX has moved out of a loop is brought back, even if it takes so many ops to make.
_MAX_OPS_OF_A_MASK = 1000

# The ring for sides of some lengths.
Rings = Mapping[tuple[int, ...], Ring]


def run_in_rings(body: Region, rings: Rings, may_recompute: bool, facts: OpFacts, b: RingBuilder) -> Region | None:
    """None if there is nothing pairwise with such sides that can run in a ring."""
    rewriter = _Rewriter(rings, may_recompute, facts, b)
    body = b.before_fitting(b.before_rings(body, rings, facts))
    body = unshare_expansions(body, min(first * second for first, second in rings) - 1, _MAX_OPS_OF_A_MASK)
    found = list(rewriter.all_pairs_in(body))
    if any(compares_with_an_extreme(graph, pairs) for graph, pairs in found):
        return None
    if may_recompute:
        body = rewriter.without_stacks(body, {value for _, pairs in found for value in pairs.values})
    body = rewriter.rewrite(body)
    return b.after_fitting(body) if any(op.attr(RING) for op in body.walk()) else None


class _Rewriter:
    def __init__(self, rings: Rings, may_recompute: bool, facts: OpFacts, b: RingBuilder) -> None:
        self._rings = rings
        self._may_recompute = may_recompute
        self._facts = facts
        self._b = b

    def all_pairs_in(self, body: Region) -> Iterator[tuple[RegionGraph, AllPairs]]:
        """At any depth, closed or not."""
        for region in [body, *(inner for op in body.walk() if op.name in CONTROL_FLOW for inner in op.regions)]:
            graph = RegionGraph(region)
            for _, pairs in self._all_pairs_of(graph):
                yield graph, pairs

    def without_stacks(self, body: Region, pairwise: set[Value]) -> Region:
        """The pairwise values that a forward scan stacks are computed again in the backward scan."""
        unstacked = pairwise | _made_of_little(body)
        hardware = self._facts.hardware
        seconds = self._facts.seconds_of(body.ops)

        def price(value: Value) -> float:
            """What is not to be stacked costs as much as computing all of the program again."""
            return seconds if value in unstacked else prices.memory_seconds(hardware, _PRICE * value.type.bytes)

        return recompute_in_scans(body, price, self._facts, self._b)

    def rewrite(self, region: Region) -> Region:
        region = region.with_ops(op.map_control_flow(self.rewrite) for op in region.ops)
        excerpts = Excerpts(region)
        for seed, found in self._all_pairs_of(RegionGraph(region)):
            graph = RegionGraph(excerpts.around(found.ops))
            if seed not in graph.producers:
                continue
            pairs = self._find(graph, seed, found.values[seed])
            if pairs.is_closed and (rewritten := self._in_rings(graph.region, pairs, seed)):
                excerpts.replace(rewritten)
        return excerpts.whole()

    def _all_pairs_of(self, graph: RegionGraph) -> Iterator[tuple[Value, AllPairs]]:
        """Each with the first of its seeds."""
        seen: set[Value] = set()
        for seed, sides in self._seeds(graph):
            if seed not in seen:
                pairs = self._find(graph, seed, sides)
                seen.update(pairs.values)
                yield seed, pairs

    def _seeds(self, graph: RegionGraph) -> Iterator[tuple[Value, Sides]]:
        for op in graph.region.ops:
            for first, second in meetings(op, graph.producers.get, self._facts):
                sides = first.result_dim, second.result_dim
                lengths = tuple(op.result.shape[dim] for dim in sides)
                if lengths in self._rings:
                    yield op.result, sides

    def _find(self, graph: RegionGraph, seed: Value, sides: Sides) -> AllPairs:
        return find_all_pairs(graph, seed, sides, self._facts, self._b.can_batch)

    def _in_rings(self, region: Region, pairs: AllPairs, seed: Value) -> Region | None:
        region, online = self._b.make_sums_online(region, pairs, self._facts)
        graph = RegionGraph(region)
        pairs = self._find(graph, seed, pairs.values[seed])
        loops = _totals_by_loop(region, pairs, online)
        if len(loops) > 1 and not self._may_recompute:
            return None
        router = Router(graph, pairs, online, self._facts, self._b)
        replacements: dict[Op, list[Op]] = {}
        done: set[Op] = set()
        for totals in loops:
            route = router.route(totals)
            b = self._b.nested()
            b.location = max([step.op for step in route.steps], key=self._facts.seconds).location
            results = RingLoop(b, route, pairs.lengths, self._rings[pairs.lengths], done).write()
            originals = {result: output.value for result, output in zip(results, route.outputs, strict=True)}
            replacements.update({graph.producers[value]: [] for value in originals.values()})
            first = graph.producers[route.outputs[0].value]
            replacements[first] = [op.with_results(originals.get(value, value) for value in op.results) for op in b.ops]
            done.update(step.op for step in route.steps)
        return _in_a_valid_order(region.with_ops(new for op in region.ops for new in replacements.get(op, [op])))


def _made_of_little(body: Region) -> set[Value]:
    """What is made of constants and broadcasts alone, such as masks, and positions that would have to travel."""
    made: set[Value] = set()
    for op in body.walk():
        is_repeated = op.name in traits.BROADCASTS and op.result.type.size > op.operands[0].type.size
        is_light = op.name not in traits.OWN_KERNEL and not op.regions
        if is_repeated or (is_light and made.issuperset(op.operands)):
            made.update(op.results)
    return made


def _totals_by_loop(region: Region, pairs: AllPairs, online: Sequence[OnlineSum]) -> list[list[Op]]:
    levels = find_levels(region.ops, pairs, {each.shift: each.peak for each in online})
    loops: dict[int, list[Op]] = {}
    for op in pairs.totals:
        loops.setdefault(levels[op.result], []).append(op)
    return [loops[level] for level in sorted(loops)]


def _in_a_valid_order(region: Region) -> Region:
    """A loop stands where its first total stood, so what the others need must move before it."""
    producers = producers_in(region)
    ops = in_order(region.ops, lambda op: [producers[value] for value in op.inputs if value in producers])
    return without_dead_ops(region.with_ops(ops))
