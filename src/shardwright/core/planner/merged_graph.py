"""Give one label to nodes with identical surroundings, so that 80 layers cost no more to solve than 8."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from shardwright.core.ir import Type
from shardwright.core.planner.cost_graph import CostGraph, Edge, Node, NodeTensor
from shardwright.core.solver.tie import number_distinct, refine_colours

# A smaller graph is solved in about a second as it is, and then each layer may have its own plan.
_MERGE_ABOVE_NODES = 3000
# Nodes are merged if all is the same within so many edges.
_RADIUS = 6
# An op with more operands or results treats the others alike, as one that stacks all layers does.
_DISTINCT_POSITIONS = 4


class TileKind(NamedTuple):
    """What the size of a held tile depends on. Its `tensor` is that of a group."""

    tensor: NodeTensor
    type: Type
    only_excess: bool


class HeldColumns(NamedTuple):
    """Held tiles as the solver takes them: for each, its node, its times, and the number of its kind."""

    nodes: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    kinds: np.ndarray


class MergedGraph:
    """A cost graph whose nodes are sorted into *groups*. Where nothing is merged, each node is a group.

    Attributes:
        group_of: that of each node.
        representatives, group_sizes: for each group, its first node and how many it has.
        edge_counts: each edge between groups, and for how many edges between nodes it stands.
        edge_numbers: for each edge between nodes, the position in `edge_counts` of the one between their groups.
        tile_kinds, held: the tiles that the nodes hold.
        merged_held, merged_kinds: the same for groups. A merged kind is a kind, and how many of it are held together.
    """

    def __init__(self, graph: CostGraph) -> None:
        self.graph = graph
        self.group_of = _group_identical_nodes(graph)
        _, firsts, sizes = np.unique(self.group_of, return_index=True, return_counts=True)
        self.representatives: list[Node] = [graph.nodes[first] for first in firsts.tolist()]
        self.group_sizes: list[int] = sizes.tolist()
        self.edge_numbers = number_distinct(map(self._key_between_groups, graph.edges))
        examples = dict(zip(self.edge_numbers, graph.edges, strict=True))
        counts = Counter(self.edge_numbers)
        self.edge_counts = {self._between_groups(edge): counts[number] for number, edge in examples.items()}
        kinds = [TileKind(self.of_group(tile.tensor), tile.type, tile.only_excess) for tile in graph.held]
        self.tile_kinds = list(dict.fromkeys(kinds))
        rows = [
            (t.tensor.node, t.start, t.end, kind) for t, kind in zip(graph.held, number_distinct(kinds), strict=True)
        ]
        self.held = HeldColumns(*np.array(rows, np.int64).reshape(-1, 4).T)
        self.merged_held, self.merged_kinds = self._merge_held()

    @property
    def is_merged(self) -> bool:
        return len(self.representatives) < len(self.group_of)

    def of_group(self, tensor: NodeTensor) -> NodeTensor:
        return NodeTensor(self.group_of[tensor.node], tensor.position, tensor.is_operand)

    def _key_between_groups(self, edge: Edge) -> Hashable:
        """It is quicker to make than that edge."""
        source, destination, *others = edge
        return self.group_of[source.node], source[1:], self.group_of[destination.node], destination[1:], *others

    def _between_groups(self, edge: Edge) -> Edge:
        source, destination, type, trips, is_hideable = edge
        return Edge(self.of_group(source), self.of_group(destination), type, trips, is_hideable)

    def _moments(self) -> np.ndarray:
        """The times at which memory can peak.

        If layers are labelled alike, memory changes evenly from one to the next. So of the times at which the tiles of
        one kind start, only the first and the last count.
        """
        starts = self.held.starts
        if not self.is_merged:
            return np.unique(starts)
        by_time = np.argsort(starts, kind="stable")
        ends = [order[np.unique(self.held.kinds[order], return_index=True)[1]] for order in (by_time, by_time[::-1])]
        return np.unique(starts[np.concatenate(ends)])

    def _merge_held(self) -> tuple[HeldColumns, list[tuple[int, int]]]:
        """Count time in moments, and join the tiles of one kind that are then held equally long."""
        moments = self._moments()
        starts = np.searchsorted(moments, self.held.starts)
        ends = np.searchsorted(moments, self.held.ends)
        spans_a_moment = starts < ends
        groups = np.take(self.group_of, self.held.nodes)[spans_a_moment]
        starts = starts[spans_a_moment]
        ends = ends[spans_a_moment]
        kinds = self.held.kinds[spans_a_moment]
        identities = (kinds * len(moments) + starts) * (len(moments) + 1) + ends
        _, firsts, counts = np.unique(identities, return_index=True, return_counts=True)
        merged_kinds = list(zip(kinds[firsts].tolist(), counts.tolist(), strict=True))
        columns = HeldColumns(
            groups[firsts], starts[firsts], ends[firsts], np.array(number_distinct(merged_kinds), np.int64)
        )
        return columns, list(dict.fromkeys(merged_kinds))


def _group_identical_nodes(graph: CostGraph) -> list[int]:
    if len(graph.nodes) <= _MERGE_ABOVE_NODES:
        return list(range(len(graph.nodes)))
    sites = graph.graph.sites

    def look(node: Node) -> Hashable:
        if node.value is not None:
            return node.role, node.value.type
        kind, *others = sites[node.site].key
        return kind.rules[0].family or kind, kind.manual, *others

    def end(tensor: NodeTensor) -> Hashable:
        return min(tensor.position, _DISTINCT_POSITIONS), tensor.is_operand

    edge_colours = number_distinct((end(e.source), end(e.destination), e.trips, e.is_hideable) for e in graph.edges)
    forward = [(e.source.node, e.destination.node, 2 * c) for e, c in zip(graph.edges, edge_colours, strict=True)]
    backward = [(destination, source, colour + 1) for source, destination, colour in forward]
    return refine_colours(number_distinct(map(look, graph.nodes)), forward + backward, _RADIUS)
