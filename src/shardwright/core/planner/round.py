"""One round of the search: the labelling problem that a merged graph poses when some axes are free."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Value
from shardwright.core.planner.candidates import CandidateGenerator, Candidates
from shardwright.core.planner.cost_graph import Edge, NodeTensor, Role
from shardwright.core.planner.decisions import Times
from shardwright.core.planner.merged_graph import MergedGraph
from shardwright.core.planner.reshard_costs import LabelShardings
from shardwright.core.rules import Option
from shardwright.core.sharding import Sharding
from shardwright.core.solver import Memory, Problem


class _ValueLabels(NamedTuple):
    """The shardings that a hub or a store may have.

    An argument's store has some twice: first as a copy, and then as the argument itself. `is_copy` says which.
    """

    shardings: list[Sharding]
    numbered: LabelShardings
    seconds: np.ndarray
    is_copy: np.ndarray | None


class Round:
    """Groups are those of the merged graph. `current` has the option of each group of sites from the rounds before.

    Reshards that compute could hide count for `exposed_share` of their time.
    """

    def __init__(
        self, merged: MergedGraph, generator: CandidateGenerator, current: Mapping[int, Option], exposed_share: float
    ) -> None:
        self._exposed_share = exposed_share
        self.merged = merged
        self.axes = generator.axes
        self._costs = generator.reshard_costs
        self._candidates: dict[int, Candidates] = {}
        self._value_labels: dict[int, _ValueLabels] = {}
        self._shared_labels: dict[Hashable, _ValueLabels] = {}
        self._store_tables: dict[Hashable, np.ndarray] = {}
        sites = merged.graph.graph.sites
        for group, node in enumerate(merged.representatives):
            if node.value is None:
                self._candidates[group] = generator.candidates(sites[node.site], current.get(group))
        for group, node in enumerate(merged.representatives):
            if node.value is not None:
                self._value_labels[group] = self._labels_for(node.value, node.role is Role.ARGUMENT_STORE)
        groups = range(len(merged.representatives))
        self._seconds = [(self._candidates.get(group) or self._value_labels[group]).seconds for group in groups]

    def problem(self, limit: float | None) -> Problem:
        """The problem whose nodes are the groups."""
        merged = self.merged
        # The solver finds repetition by the identity of arrays, so equal products must be one object.
        scaled: dict[tuple[int, int], np.ndarray] = {}
        nodes = [
            seconds if size == 1 else scaled.setdefault((id(seconds), size), seconds * size)
            for seconds, size in zip(self._seconds, merged.group_sizes, strict=True)
        ]
        edges = [(e.source.node, e.destination.node, self._table(e, n)) for e, n in merged.edge_counts.items()]
        if limit is None:
            return Problem(nodes, edges)
        sizes = [self._tile_bytes[kind] if n == 1 else self._tile_bytes[kind] * n for kind, n in merged.merged_kinds]
        return Problem(nodes, edges, Memory(*merged.merged_held, sizes, limit))

    def unmerged_problem(self, limit: float) -> Problem:
        """The problem whose nodes are the cost graph's own. Each has the labels of its group."""
        merged = self.merged
        nodes = [self._seconds[group] for group in merged.group_of]
        tables = [self._table(edge, 1) for edge in merged.edge_counts]
        numbered_edges = zip(merged.graph.edges, merged.edge_numbers, strict=True)
        edges = [(edge.source.node, edge.destination.node, tables[number]) for edge, number in numbered_edges]
        return Problem(nodes, edges, Memory(*merged.held, self._tile_bytes, limit))

    def times(self, labels: Sequence[int]) -> Times:
        """Given a label for each node of the cost graph."""
        merged = self.merged
        ops_s = sum([self._seconds[group].item(label) for group, label in zip(merged.group_of, labels, strict=True)])
        tables = [self._table(edge, 1) for edge in merged.edge_counts]
        reshards_s = {False: 0.0, True: 0.0}
        for edge, number in zip(merged.graph.edges, merged.edge_numbers, strict=True):
            reshards_s[edge.is_hideable] += tables[number].item(labels[edge.source.node], labels[edge.destination.node])
        return Times(ops_s, reshards_s[False], reshards_s[True] / self._exposed_share)

    def options(self, labels: Sequence[int]) -> dict[int, Option]:
        """For each group of sites, given a label for each group."""
        return {group: candidates.options[labels[group]] for group, candidates in self._candidates.items()}

    def option_at(self, node: int, label: int) -> Option:
        merged = self.merged
        group = merged.group_of[node]
        option = self._candidates[group].options[label]
        sites = merged.graph.graph.sites
        kind = sites[merged.graph.nodes[node].site].kind
        priced = sites[merged.representatives[group].site].kind
        return option if kind is priced else kind.option_like(option, priced)

    def sharding_at(self, node: int, label: int) -> Sharding:
        """Of a hub or a store."""
        return self._value_labels[self.merged.group_of[node]].shardings[label]

    def _labels_for(self, value: Value, is_argument_store: bool) -> _ValueLabels:
        """Every sharding in which the value may be made or wanted.

        One that is shared is reduced before it is, unless all its users may pass the sum on.
        """
        graph = self.merged.graph
        uses = graph.graph.uses[value]
        tensors = [graph.defining(value), *map(graph.using, uses)]
        ends = list(dict.fromkeys([self._shardings_of(self.merged.of_group(tensor)) for tensor in tensors]))
        must_reduce = len(uses) > 1 and not all(map(graph.graph.may_take_partial_sums, uses))
        key = must_reduce, is_argument_store, *ends
        if key not in self._shared_labels:
            self._shared_labels[key] = self._make_labels(ends, must_reduce, is_argument_store)
        return self._shared_labels[key]

    def _make_labels(self, ends: list[LabelShardings], must_reduce: bool, is_argument_store: bool) -> _ValueLabels:
        known = self._costs.shardings
        shardings = [known[number] for number in sorted({number for end in ends for number in end.distinct})]
        if must_reduce:
            shardings = list(dict.fromkeys(sharding.reduced() for sharding in shardings))
        is_copy = None
        if is_argument_store:
            originals = [known[number] for number in ends[0].distinct]
            is_copy = np.array([True] * len(shardings) + [False] * len(originals))
            shardings += originals
        return _ValueLabels(shardings, self._costs.label_shardings(shardings), np.zeros(len(shardings)), is_copy)

    def _shardings_of(self, tensor: NodeTensor) -> LabelShardings:
        candidates = self._candidates.get(tensor.node)
        if candidates is None:
            return self._value_labels[tensor.node].numbered
        return candidates.operands[tensor.position] if tensor.is_operand else candidates.results[tensor.position]

    def _is_copy(self, group: int) -> np.ndarray | None:
        return self._value_labels[group].is_copy if group in self._value_labels else None

    def _table(self, edge: Edge, repeats: int) -> np.ndarray:
        sources = self._shardings_of(edge.source)
        destinations = self._shardings_of(edge.destination)
        trips = edge.trips * repeats * (self._exposed_share if edge.is_hideable else 1)
        is_copy = self._is_copy(edge.destination.node)
        if is_copy is None:
            return self._costs.table(edge.type, sources, destinations, trips)
        key = sources, id(is_copy), edge.type, trips
        if key not in self._store_tables:
            if trips:  # Only a copy has to be made.
                table = self._costs.table(edge.type, sources, destinations, trips) * is_copy
            else:  # What is no copy must have the argument's own sharding.
                is_same = sources.numbers[:, None] == destinations.numbers
                table = np.where(is_same | is_copy, 0, np.inf)
            self._store_tables[key] = table
        return self._store_tables[key]

    @cached_property
    def _tile_bytes(self) -> list[np.ndarray]:
        """For each kind of held tile, its size under each label."""
        sizes = []
        for tensor, type, only_excess in self.merged.tile_kinds:
            size = self._costs.tile_bytes(type, self._shardings_of(tensor), only_excess)
            is_copy = self._is_copy(tensor.node)
            sizes.append(size if is_copy is None else size * is_copy)
        return sizes
