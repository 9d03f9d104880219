"""Sequential tree-reweighted message passing (Kolmogorov's TRW-S).

A *message* shifts cost from an edge to one of its nodes, without changing any labelling's total. A node's *belief* is
its own costs plus the messages to it. Passing messages raises a lower bound, and makes the beliefs say which labels are
promising.

Most tables are so small that a call of NumPy takes longer than its arithmetic. So all beliefs lie in one array and all
messages in another, and messages that do not depend on each other are sent as one *batch*.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.solver.problem import Problem

_BATCH_ENTRIES = 1 << 13  # With more, padding its tables to one shape costs more than another batch would.
# Messages creep in one direction for many sweeps. So each sweep starts further on, by this share of the last change.
_MOMENTUM = 0.7


class _Arc(NamedTuple):
    """An edge, in one direction."""

    edge: int
    source: int
    destination: int
    table: np.ndarray  # with a row for each label of the source


class _Batch(NamedTuple):
    """Some arcs, padded to one shape. Beside `tables`, each field has an entry for each label at one end of each."""

    tables: np.ndarray  # by the source's label, the arc, and the destination's label. Padded rows are infinite
    source_beliefs: np.ndarray  # their places
    source_shares: np.ndarray
    incoming: np.ndarray  # the places of the messages that go the other way
    destination_beliefs: np.ndarray  # their places
    outgoing: np.ndarray  # a view of the batch's own messages


class MessagePassing:
    """For a problem without loops or parallel edges, whose edges all lead to a later node."""

    def __init__(self, problem: Problem) -> None:
        forward = [_Arc(edge, u, v, table) for edge, (u, v, table) in enumerate(problem.edges)]
        backward = [_Arc(edge, v, u, table.T) for edge, u, v, table in forward]
        self._to_earlier: list[list[_Arc]] = [[] for _ in problem.nodes]
        for arc in backward:
            self._to_earlier[arc.source].append(arc)

        # TRW-S covers the edges with chains of rising nodes, and shares a node's belief among the chains through it.
        later = np.bincount([arc.source for arc in forward], minlength=len(problem.nodes))
        earlier = np.array(list(map(len, self._to_earlier)))
        self._shares = 1 / np.maximum(np.maximum(later, earlier), 1)
        self._shares_starting = 1 - earlier * self._shares

        # The last belief is that of no node. It takes what is sent to padding.
        self._beliefs = np.concatenate([*problem.nodes, [0.0]])
        self._first_beliefs = np.cumsum([0, *map(len, problem.nodes)])
        self.beliefs = np.split(self._beliefs, self._first_beliefs[1:])[:-1]

        forward.sort(key=lambda arc: arc.source)
        backward.sort(key=lambda arc: -arc.source)
        batches = [*_in_batches(forward), *_in_batches(backward)]
        self._first_messages: dict[tuple[int, int], int] = {}  # by the edge and the destination
        end = 0
        for arcs in batches:
            _, columns = _padded_shape(arcs)
            for arc in arcs:
                self._first_messages[arc.edge, arc.destination] = end
                end += columns
        self._messages = np.zeros(end)
        self._batches = list(map(self._pack, batches))
        self._last_bound = -np.inf
        self._before_last_sweep: tuple[np.ndarray, np.ndarray] | None = None

    def sweep(self) -> float:
        """Pass messages once forward and once back, and return a lower bound. If that falls, the momentum is lost."""
        start = self._beliefs.copy(), self._messages.copy()
        if self._before_last_sweep:
            beliefs, messages = self._before_last_sweep
            self._beliefs += _MOMENTUM * (self._beliefs - beliefs)
            self._messages += _MOMENTUM * (self._messages - messages)
        self._send()
        bound = self._bound()
        self._before_last_sweep = start if bound >= self._last_bound else None
        self._last_bound = bound
        return bound

    def decode(self) -> list[int]:
        """Label the nodes in order, each by the labels before it and the messages from after it."""
        labels: list[int] = []
        for node, costs in enumerate(self.beliefs):
            for arc in self._to_earlier[node]:
                first = self._first_messages[arc.edge, node]
                costs = costs + (arc.table[:, labels[arc.destination]] - self._messages[first : first + len(costs)])
            labels.append(int(costs.argmin()))
        return labels

    def _send(self) -> None:
        beliefs = self._beliefs
        messages = self._messages
        for tables, source_beliefs, source_shares, incoming, destination_beliefs, outgoing in self._batches:
            offsets = beliefs[source_beliefs] * source_shares - messages[incoming]
            sent = np.minimum.reduce(tables + offsets).ravel()
            np.add.at(beliefs, destination_beliefs, sent - outgoing)
            outgoing[:] = sent

    def _bound(self) -> float:
        """After a pass back, each chain's least cost has arrived in the belief of its first node."""
        least_costs = np.minimum.reduceat(self._beliefs, self._first_beliefs)[:-1]
        return float((self._shares_starting * least_costs).sum())

    def _pack(self, arcs: Sequence[_Arc]) -> _Batch:
        rows, columns = _padded_shape(arcs)
        tables = np.full((rows, len(arcs), columns), np.inf)
        source_beliefs = np.zeros((rows, len(arcs), 1), int)
        source_shares = np.zeros((rows, len(arcs), 1))
        incoming = np.zeros((rows, len(arcs), 1), int)
        destination_beliefs = np.full((len(arcs), columns), len(self._beliefs) - 1)
        for i, (edge, source, destination, table) in enumerate(arcs):
            height, width = table.shape
            tables[:height, i, :width] = table
            tables[:height, i, width:] = 0
            source_beliefs[:height, i, 0] = self._first_beliefs[source] + np.arange(height)
            source_shares[:height, i, 0] = self._shares[source]
            incoming[:height, i, 0] = self._first_messages[edge, source] + np.arange(height)
            destination_beliefs[i, :width] = self._first_beliefs[destination] + np.arange(width)
        first = self._first_messages[arcs[0].edge, arcs[0].destination]
        outgoing = self._messages[first : first + destination_beliefs.size]
        return _Batch(tables, source_beliefs, source_shares, incoming, destination_beliefs.ravel(), outgoing)


def _in_batches(arcs: Sequence[_Arc]) -> Iterator[list[_Arc]]:
    """The arcs to a node must come before those from it. So they do among the batches, and none has both."""
    depths: dict[int, int] = defaultdict(int)
    by_depth: dict[int, list[_Arc]] = defaultdict(list)
    for arc in arcs:
        by_depth[depths[arc.source]].append(arc)
        depths[arc.destination] = max(depths[arc.destination], depths[arc.source] + 1)
    for depth in sorted(by_depth):
        batch: list[_Arc] = []
        rows = columns = 0
        for arc in sorted(by_depth[depth], key=lambda arc: arc.table.shape):
            rows = max(rows, arc.table.shape[0])
            columns = max(columns, arc.table.shape[1])
            if batch and rows * columns * (len(batch) + 1) > _BATCH_ENTRIES:
                yield batch
                batch = []
                rows, columns = arc.table.shape
            batch.append(arc)
        yield batch


def _padded_shape(arcs: Sequence[_Arc]) -> tuple[int, int]:
    return max(arc.table.shape[0] for arc in arcs), max(arc.table.shape[1] for arc in arcs)
