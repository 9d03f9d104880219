"""A problem with a memory limit as flat arrays, for the compiled kernels.

The labels of all nodes are numbered in one run: those of node u go from `first[u]` to just before `first[u + 1]`. The
edges' tables lie end to end in one array, `tables`. Nothing is infinite: what is forbidden has a great, finite cost.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.solver.problem import Memory, Problem


class Link(NamedTuple):
    """An edge, as one of its nodes sees it.

    With label a here and label b at the node `other`, it costs `tables[offset + a * stride + b * other_stride]`.
    """

    other: int
    offset: int
    stride: int
    other_stride: int


class Item(NamedTuple):
    """Holds `sizes[offset + label of node]` from the moment `start` until just before the moment `end`."""

    node: int
    start: int
    end: int
    offset: int


def record_type(fields: Sequence[str]) -> np.dtype:
    """NumPy's type for a record of integers. A kernel reads its fields as attributes."""
    return np.dtype([(field, np.int64) for field in fields], align=True)


def records(dtype: np.dtype, **columns: np.ndarray) -> np.ndarray:
    """An array of records, from an array for each field."""
    rows = np.stack([columns[field] for field in dtype.names or ()], axis=1, dtype=np.int64)
    return np.ascontiguousarray(rows).view(dtype).ravel()


LINK = record_type(Link._fields)
ITEM = record_type(Item._fields)


class ByNode(NamedTuple):
    """Records in the order of their nodes: those of node u are `records[starts[u] : starts[u + 1]]`."""

    starts: np.ndarray
    records: np.ndarray

    @staticmethod
    def sort(owners: np.ndarray, unsorted: np.ndarray, node_count: int) -> ByNode:
        """`owners` has the node of each record."""
        order = np.argsort(owners, kind="stable")
        starts = np.searchsorted(owners[order], np.arange(node_count + 1))
        return ByNode(starts, unsorted.take(order))


def link_both_ways(owners: np.ndarray, links: np.ndarray, node_count: int) -> ByNode:
    """The links of each node, given each edge once: as one of `links`, seen from the node in `owners`."""
    back = records(
        LINK, other=owners, offset=links["offset"], stride=links["other_stride"], other_stride=links["stride"]
    )
    return ByNode.sort(np.concatenate([owners, links["other"]]), np.concatenate([links, back]), node_count)


class Edges(NamedTuple):
    """For each edge its two nodes, where its table starts, and the length of the table's rows."""

    u: np.ndarray
    v: np.ndarray
    offsets: np.ndarray
    widths: np.ndarray

    def entries(self, labels: np.ndarray) -> np.ndarray:
        """Where in `tables` each edge's cost lies."""
        return self.offsets + labels[self.u] * self.widths + labels[self.v]

    def touching(self, is_chosen: np.ndarray) -> Edges:
        """The edges that have a chosen node."""
        chosen = np.flatnonzero(is_chosen[self.u] | is_chosen[self.v])
        return Edges(*[column[chosen] for column in self])

    def as_links(self) -> np.ndarray:
        """Each edge as its node u sees it."""
        return records(LINK, other=self.v, offset=self.offsets, stride=self.widths, other_stride=np.ones_like(self.v))


class FlatProblem:
    """The arrays of a problem that has a memory and no loops.

    Attributes:
        counts: how many labels each node has.
        costs: the cost of each label of each node.
        forbidden: the cost that stands for infinity. Every labelling that is allowed costs less.
        links: each node's links.
    """

    def __init__(self, problem: Problem) -> None:
        assert problem.memory
        self.node_count = len(problem.nodes)
        self.counts = np.array([len(costs) for costs in problem.nodes], np.int64)
        self.first = np.r_[0, self.counts.cumsum()]

        costs = np.concatenate(problem.nodes, dtype=float)
        tables, offsets = _pack([table for _, _, table in problem.edges])
        self.forbidden = _forbidden_cost(costs, self.first, tables, offsets)
        self.costs = np.minimum(costs, self.forbidden)
        self.tables = np.minimum(np.r_[tables, 0], self.forbidden)  # A kernel reads entry 0 even if there is no edge.

        sources = np.array([u for u, _, _ in problem.edges], np.int64)
        targets = np.array([v for _, v, _ in problem.edges], np.int64)
        self.edges = Edges(sources, targets, offsets, widths=self.counts[targets])
        self.links = link_both_ways(sources, self.edges.as_links(), self.node_count)
        self.memory = FlatMemory(problem.memory, self.node_count)

    def cost(self, labels: np.ndarray) -> float:
        on_nodes = self.costs[self.first[:-1] + labels].sum()
        on_edges = self.tables[self.edges.entries(labels)].sum()
        return float(on_nodes + on_edges)


class FlatMemory:
    """A memory whose time counts only *moments*: the times that could be the peak, and could overflow.

    Attributes:
        items: each node's items. Only those count whose size depends on the label, and that are held at some moment.
        sizes: their sizes for each label.
        room: for each moment, the limit less the items whose size is fixed.
    """

    def __init__(self, memory: Memory, node_count: int) -> None:
        self.sizes, offsets = _pack(memory.sizes)
        least, most = memory.size_range()
        spans = _Spans(memory)
        moments = spans.peaks_among(spans.held_over_time(most) > memory.limit)
        varies = spans.is_held & (least < most)
        fixed_sizes = least * ~varies
        self.room = memory.limit - spans.held_over_time(fixed_sizes)[moments]

        starts = np.searchsorted(moments, spans.starts)
        ends = np.searchsorted(moments, spans.ends)
        items = records(ITEM, node=memory.nodes, start=starts, end=ends, offset=offsets[memory.kinds])
        matters = varies & (starts < ends)
        self.items = ByNode.sort(memory.nodes[matters], items[matters], node_count)

    @property
    def moment_count(self) -> int:
        return len(self.room)

    def excess(self, labels: np.ndarray) -> np.ndarray:
        """For each moment, how much more is held than there is room for."""
        items = self.items.records
        sizes = self.sizes[items["offset"] + labels[items["node"]]]
        taken = np.bincount(items["start"], sizes, self.moment_count + 1)
        freed = np.bincount(items["end"], sizes, self.moment_count + 1)
        return (taken - freed).cumsum()[:-1] - self.room


class _Spans:
    """When a memory's items are held, on a clock that ticks only when one starts or ends."""

    def __init__(self, memory: Memory) -> None:
        times, self._starts_and_ends = np.unique(np.r_[memory.starts, memory.ends], return_inverse=True)
        self._ticks = len(times)
        self.starts, self.ends = self._starts_and_ends.reshape(2, -1)
        self.is_held = memory.starts < memory.ends

    def held_over_time(self, sizes: np.ndarray) -> np.ndarray:
        """How much is held at each tick, given a size for each item."""
        changes = np.r_[sizes * self.is_held, -sizes * self.is_held]
        return np.bincount(self._starts_and_ends, changes, self._ticks).cumsum()

    def peaks_among(self, is_candidate: np.ndarray) -> np.ndarray:
        """Those of the candidate ticks that could hold the most."""
        has_start = np.bincount(self.starts[self.is_held], minlength=self._ticks + 1) > 0
        has_end = np.bincount(self.ends[self.is_held], minlength=self._ticks + 1) > 0
        # Unless something ends at the next tick, that one holds as much.
        ticks = np.flatnonzero(has_end[1:] & is_candidate)
        # Unless something has started since the last of these, that one holds more.
        starts_so_far = has_start.cumsum()[ticks]
        return ticks[np.diff(starts_so_far, prepend=-1) > 0]


def _pack(arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Each distinct array once, end to end; and where each of `arrays` starts in that."""
    distinct = {id(array): array for array in arrays}
    offsets = {}
    length = 0
    for key, array in distinct.items():
        offsets[key] = length
        length += array.size
    joined = np.concatenate([np.zeros(0), *(array.ravel() for array in distinct.values())])
    return joined, np.array([offsets[id(array)] for array in arrays], np.int64)


def _forbidden_cost(costs: np.ndarray, first: np.ndarray, tables: np.ndarray, offsets: np.ndarray) -> float:
    """More than twice all that is allowed, but not so much more that sums lose their last digits."""

    def dearest_allowed(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return np.maximum.reduceat(np.where(values < np.inf, values, 0), starts)

    cost = 1 + 2 * dearest_allowed(costs, first[:-1]).sum()
    if len(offsets):
        table_starts, uses = np.unique(offsets, return_counts=True)
        cost += 2 * dearest_allowed(tables, table_starts) @ uses
    return cost
