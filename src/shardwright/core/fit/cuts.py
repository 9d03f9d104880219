"""Spread a cut from one tensor to the ops around it, by their rules. Time is one more axis, but has no collectives.

An op is *cut* if it can run on a block of one of its loops, whichever rows that has. Its results are then cut too; or,
if the loop is a reduction, they are *partial*: one term for each block. Any other value is *plain*, and is the same for
all blocks.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwright.core.fit.builder import Cut, FitBuilder
from shardwright.core.fit.ops import OpFacts, producers_in, users_in
from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.collectives import transfers_of
from shardwright.core.ir.loops import SCANNED, WRITES_SLICE, body_of, carries_of
from shardwright.core.ir.types import identity
from shardwright.core.reshard.arrangement import primes
from shardwright.core.rules import Index, Loop, Placement, Rule, Window
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.rules.indices import loops_of
from shardwright.core.rules.local import local_program
from shardwright.core.rules.options import make_option


@dataclass
class OpCut:
    """How an op runs on a block.

    Attributes:
        cuts: those of its inputs and results. An operand that stands twice is cut alike.
        partial: the reduction of each of its partial results.
        body: of a scan, how the ops in it run.
    """

    cuts: dict[Value, Cut]
    partial: dict[Value, str] = field(default_factory=dict)
    body: dict[Op, OpCut] = field(default_factory=dict)


class _Place(NamedTuple):
    """Where the rows lie in a loop, whose size is `outer * rows * inner`."""

    loop: Loop
    outer: int
    inner: int


class Cutter:
    """`tiles` writes local programs on a mesh with one axis, whose size it is given."""

    def __init__(self, facts: OpFacts, builder: FitBuilder, tiles: Callable[[int], TileBuilder]) -> None:
        self._facts = facts
        self._builder = builder
        self._tiles = tiles
        self._is_free_of_position: dict[Hashable, bool] = {}

    def spread(self, graph: RegionGraph, seed: Value, cut: Cut, rows: int, above_bytes: float) -> dict[Op, OpCut]:
        """Values of more than `above_bytes` carry the cut to every op. The others carry it only to light ones.

        A scan is only cut where every value does, as for a microbatch.
        """
        found: dict[Op, OpCut] = {}
        cuts = {seed: cut}
        large = deque([seed])
        small: deque[Value] = deque()
        while large or small:
            is_large = bool(large)
            value = (large or small).popleft()
            arrivals = [(tied, cuts[value]) for tied in graph.ties.get(value, ())]
            for op in graph.neighbours(value):
                takes_it = not above_bytes if op.name == "sw.scan" else is_large or op.name not in traits.OWN_KERNEL
                if above_bytes and op.attr(SCANNED) == WRITES_SLICE:  # The scan around it fills the stack in place.
                    continue
                if op.name == "sw.barrier":
                    arrivals += _through_barrier(found.setdefault(op, OpCut({})), op, value, cuts[value])
                elif op not in found and takes_it and (op_cut := self._cut(op, value, cuts[value], rows)):
                    found[op] = op_cut
                    arrivals += op_cut.cuts.items()
            for other, other_cut in arrivals:
                if other not in cuts and other.known is None:
                    cuts[other] = other_cut
                    (large if other.type.bytes > above_bytes else small).append(other)
        return found

    def _cut(self, op: Op, value: Value, cut: Cut, rows: int) -> OpCut | None:
        if op.has_effects or op.name in traits.NONDETERMINISTIC:
            return None
        if op.name == "sw.scan":
            return self._cut_scan(op, value, cut, rows)
        rule = self._facts.rule(op)
        if not rule or rule.pinned or rule.review or transfers_of(op):
            return None
        values = op.operands + op.results
        place = _place_in(rule.tensors[values.index(value)][cut.dim], cut, rows)
        if not place or not self._can_take_any_rows(op, rule, place.loop):
            return None
        each = [_cut_of(tensor, place) for tensor in rule.tensors]
        cuts = {tensor: own for tensor, own in zip(values, each, strict=True) if own}
        if any(cuts.get(tensor) != own for tensor, own in zip(values, each, strict=True)):
            return None
        if not self._builder.can_resize(op, cuts):
            return None
        reduction = place.loop.reduction
        if not reduction:
            return OpCut(cuts) if all(result in cuts for result in op.results) else None
        starts_empty = all(op.operands[i].known == identity(reduction, op.operands[i].dtype) for i in rule.once)
        has_identity = all(identity(reduction, result.dtype) is not None for result in op.results)
        return OpCut(cuts, dict.fromkeys(op.results, reduction)) if starts_empty and has_identity else None

    def _can_take_any_rows(self, op: Op, rule: Rule, loop: Loop) -> bool:
        """Whether split along `loop`, it needs neither other devices nor to know which one it runs on."""
        is_windowed = any(isinstance(index, Window) and loop in loops_of(index) for index in rule.indices)
        if loop.whole or loop.moves or is_windowed:
            return False
        key = rule, loop
        if rule.local and key not in self._is_free_of_position:
            b = self._tiles(primes(loop.size)[0])
            placement = Placement(tuple(b.mesh.axes if other is loop else () for other in rule.loops))
            option = make_option(op, rule, b.mesh, placement)
            ops = list(local_program(b, op, option).walk()) if option else []
            is_free = not any(inner.name == "sw.axis_index" or transfers_of(inner) for inner in ops)
            self._is_free_of_position[key] = option is not None and is_free
        return self._is_free_of_position.get(key, True)

    def _cut_scan(self, scan: Op, value: Value, cut: Cut, rows: int) -> OpCut | None:
        """All of its body must run on the block. Terms may only pass through linear ops, into carries from 0."""
        body = body_of(scan)
        carries = carries_of(scan)
        graph = RegionGraph(body, [(carry.argument, carry.next) for carry in carries])
        seed = next((carry.argument for carry in carries if value in (carry.init, carry.result)), value)
        inside = self.spread(graph, seed, cut, rows, 0)
        cuts = _agreed_cuts(graph, inside, {seed: cut})
        partial = self._partial_values(scan, graph, inside)
        if cuts is None or partial is None:
            return None
        outside = {captured: cuts[captured] for captured in body.captures() if captured in cuts}
        for carry in carries:
            if carry.argument in cuts:
                outside[carry.result] = cuts[carry.argument]
            if carry.init.known is None and outside.get(carry.init, cuts.get(carry.argument)) != cuts.get(
                carry.argument
            ):
                return None
            if carry.init.known is None and carry.argument in cuts:
                outside[carry.init] = cuts[carry.argument]
        wants_whole = {carry.init for carry in carries if carry.argument not in cuts}
        if outside.get(value) != cut or not wants_whole.isdisjoint(outside):
            return None
        return OpCut(outside, {carry.result: "sum" for carry in carries if carry.next in partial}, inside)

    def _partial_values(self, scan: Op, graph: RegionGraph, inside: dict[Op, OpCut]) -> set[Value] | None:
        """Those of a scan's body, or None if some op needs one finished."""
        pending = [value for op_cut in inside.values() for value in op_cut.partial]
        if any(reduction != "sum" for op_cut in inside.values() for reduction in op_cut.partial.values()):
            return None
        partial = set(pending)
        passing: set[Op] = set()
        for value in pending:
            barriers = [op for op in graph.users[value] if op.name == "sw.barrier"]
            others = [op for op in graph.users[value] if op not in barriers]
            passing.update(others)
            reached = [result for op in others for result in op.results]
            reached += [
                new for op in barriers for old, new in zip(op.operands, op.results, strict=True) if old is value
            ]
            reached += [carry.argument for carry in carries_of(scan) if carry.next is value]
            pending += [other for other in reached if other not in partial]
            partial.update(reached)
        for op in passing:
            linear = () if op in inside else self._builder.passes_terms(op)
            for position, operand in enumerate(op.operands):
                if (position in linear) != (operand in partial) and not (position in linear and operand.known == 0):
                    return None
            if not linear:
                return None
        starts_at_zero = all(carry.init.known == 0 for carry in carries_of(scan) if carry.next in partial)
        return partial if starts_at_zero else None


class RegionGraph:
    """`tied` are pairs of values that must be cut alike."""

    def __init__(self, region: Region, tied: Iterable[tuple[Value, Value]] = ()) -> None:
        self.region = region
        self.producers = producers_in(region)
        self.users = users_in(region)
        self.ties: dict[Value, list[Value]] = {}
        for first, second in tied:
            self.ties.setdefault(first, []).append(second)
            self.ties.setdefault(second, []).append(first)

    def neighbours(self, value: Value) -> list[Op]:
        producer = self.producers.get(value)
        return [producer, *self.users[value]] if producer else self.users[value]


def _through_barrier(op_cut: OpCut, barrier: Op, value: Value, cut: Cut) -> list[tuple[Value, Cut]]:
    pairs = [pair for pair in zip(barrier.operands, barrier.results, strict=True) if value in pair]
    fresh = [(end, cut) for pair in pairs if op_cut.cuts.keys().isdisjoint(pair) for end in pair]
    op_cut.cuts.update(fresh)
    return fresh


def _agreed_cuts(graph: RegionGraph, found: dict[Op, OpCut], cuts: dict[Value, Cut]) -> dict[Value, Cut] | None:
    """The cut of each value of a loop's body, or None if its ops disagree. A user may cut a plain value for itself."""
    for op, op_cut in found.items():
        for value, cut in op_cut.cuts.items():
            is_its_own = value in op.results or value not in graph.producers
            if is_its_own and value.known is None and cuts.setdefault(value, cut) != cut:
                return None
    for value, cut in list(cuts.items()):
        for tied in graph.ties.get(value, ()):
            is_argument = tied in graph.region.args
            if (cuts.setdefault(tied, cut) if is_argument else cuts.get(tied)) != cut:
                return None
    for value, cut in cuts.items():
        if any(op not in found or found[op].cuts.get(value) != cut for op in graph.users[value]):
            return None
    return cuts


def _place_in(index: Index, cut: Cut, rows: int) -> _Place | None:
    """Among the loops that index a dimension, the one that holds all the rows."""
    if isinstance(index, Window):
        return None
    outer = cut.outer
    for loop in loops_of(index):
        if loop.size % (outer * rows) == 0:
            return _Place(loop, outer, loop.size // (outer * rows))
        if outer % loop.size:
            return None
        outer //= loop.size
    return None


def _cut_of(tensor: Iterable[Index], place: _Place) -> Cut | None:
    for dim, index in enumerate(tensor):
        loops = loops_of(index)
        if place.loop in loops:
            sizes = [loop.size for loop in loops]
            at = loops.index(place.loop)
            return Cut(dim, math.prod(sizes[:at]) * place.outer, place.inner * math.prod(sizes[at + 1 :]))
    return None
