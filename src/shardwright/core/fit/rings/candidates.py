"""Where a ring could pay: two operands meet whose sides a plan splits over the same axes, so that one must move."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardwright.core.fit.ops import OpFacts
from shardwright.core.fit.rings.all_pairs import Meeting, meetings
from shardwright.core.ir import Op, Value
from shardwright.core.planner.graph import Graph
from shardwright.core.rules import Window
from shardwright.core.rules.indices import loops_of
from shardwright.core.sharding import Axes, Sharding


class Candidate(NamedTuple):
    """`bytes` are those of the smaller operand, whole, and `runs` says how often ops like it run."""

    lengths: tuple[int, ...]
    axes: Axes
    bytes: float
    runs: float


def find_candidates(graph: Graph, shardings: Mapping[Value, Sharding], facts: OpFacts) -> Iterator[Candidate]:
    """`shardings` are those that a plan gave to some values of the graph, and to its arguments at least."""

    def producer_of(value: Value) -> Op | None:
        return graph.producer(value).op if value in graph.definitions else None

    splits = _Splits(graph, shardings)
    seen = set()
    for site in graph.sites:
        for first, second in () if site.kind in seen else meetings(site.op, producer_of, facts):
            seen.add(site.kind)
            first_axes = splits.nearest(first)
            axes = tuple(axis for axis in splits.nearest(second) if axis in first_axes) if first_axes else ()
            if axes:
                shape = site.op.result.shape
                size = min(first.source.type.bytes, second.source.type.bytes)
                runs = sum(other.trips for other in graph.sites if other.kind is site.kind)
                yield Candidate((shape[first.result_dim], shape[second.result_dim]), axes, size, runs)


class _Splits:
    def __init__(self, graph: Graph, shardings: Mapping[Value, Sharding]) -> None:
        self._graph = graph
        self._shardings = shardings
        self._never_split: set[tuple[Value, int]] = set()

    def nearest(self, meeting: Meeting) -> Axes:
        """The axes on a side, in the nearest value on the way to the meeting that has any."""
        pending = [(meeting.source, meeting.source_dim)]
        reached = set(pending)
        for value, dim in pending:
            if value in self._shardings and (axes := self._shardings[value].dims[dim]):
                return axes
            fresh = [place for place in self._origins(value, dim) if place not in self._never_split]
            pending += [place for place in fresh if place not in reached]
            reached.update(fresh)
        self._never_split |= reached
        return ()

    def _origins(self, value: Value, dim: int) -> Iterator[tuple[Value, int]]:
        """The operands of the value's op with a dimension that has the same major loop."""
        if value not in self._graph.definitions:
            return
        site = self._graph.producer(value)
        rule = site.kind.rules[0]
        major = loops_of(rule.results[self._graph.definitions[value].result][dim])[:1]
        for operand, tensor in zip(site.op.operands, rule.operands, strict=True):
            for own, index in enumerate(tensor):
                loops = loops_of(index)
                if major and (major[0] in loops if isinstance(index, Window) else loops[:1] == major):
                    yield operand, own
