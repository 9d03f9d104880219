"""The graph that the solver labels: a node for each site, and an edge wherever a value may have to be resharded.

A value with several users also gets a *hub*, a node labelled by the sharding from which they are all served, so that a
reshard that they share is paid once. Under a memory limit, uses that lie far apart get hubs of their own, and a *store*
between them says in which sharding the value waits. That is how a weight comes to be gathered again.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable
from enum import Enum
from typing import NamedTuple

from shardwright.core.ir import Type, Value, traits
from shardwright.core.ir.loops import body_of
from shardwright.core.ir.program import LOOPS
from shardwright.core.planner.graph import Graph
from shardwright.core.planner.lifetimes import Lifetimes, Span
from shardwright.core.planner.sites import Use


class Role(Enum):
    SITE = "site"
    HUB = "hub"
    STORE = "store"
    ARGUMENT_STORE = "argument store"  # It can hold a copy, or for nothing leave the argument where it came in.


class Node(NamedTuple):
    role: Role
    site: int = -1
    value: Value | None = None  # of a hub or a store


class NodeTensor(NamedTuple):
    """One operand or result of a node. A hub or a store has just one, which counts as its result."""

    node: int
    position: int = 0
    is_operand: bool = False


class Edge(NamedTuple):
    source: NodeTensor
    destination: NodeTensor
    type: Type
    trips: float  # how often the reshard counts; 0 for the edge that ties an argument's store to the argument
    is_hideable: bool = False


class HeldTile(NamedTuple):
    """A tile that takes memory from the time `start` until just before `end`.

    With `only_excess` the value is held anyway, and only what exceeds its least tile counts.
    """

    tensor: NodeTensor
    type: Type
    only_excess: bool
    start: int
    end: int


class ServedSpan(NamedTuple):
    """Some uses of a value, the hub that serves them if they need one, and the store that follows if more uses do."""

    span: Span
    hub: int | None = None
    store: int | None = None


class CostGraph:
    """Nodes are in program order, so that the solver's messages cross the graph in one sweep.

    Attributes:
        node_of: that of each site.
        served: the spans of each value that has a hub or whose memory is counted.
        held: what takes memory when. It is empty unless `counted_above` is given: then it has the values that take
            more bytes than that.
    """

    def __init__(self, graph: Graph, counted_above: float | None, hideable: Collection[Value]) -> None:
        """`hideable` has the values whose reshards compute could hide."""
        self.graph = graph
        self._hideable = hideable
        self.nodes: list[Node] = []
        self.edges: list[Edge] = []
        self.node_of: list[int] = []
        self.served: dict[Value, list[ServedSpan]] = {}
        self.held: list[HeldTile] = []
        self._arguments = set(graph.body.args)  # and the invariants of loops that are treated like them
        self._counted: list[Value] = []
        lifetimes = None if counted_above is None else Lifetimes(graph)
        for s, site in enumerate(graph.sites):
            self.node_of.append(self._add_node(Node(Role.SITE, s)))
            for value in site.op.results:
                self._add_nodes_of(value, lifetimes, counted_above or 0)
        for value, uses in graph.uses.items():
            self._add_edges(value, self.served.get(value) or [ServedSpan(Span(uses[:1]))])
        if lifetimes:
            self._count_memory(lifetimes)

    def defining(self, value: Value) -> NodeTensor:
        site, result = self.graph.definitions[value]
        return NodeTensor(self.node_of[site], result)

    def using(self, use: Use) -> NodeTensor:
        return NodeTensor(self.node_of[use.site], use.operand, True)

    def _add_node(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _add_nodes_of(self, value: Value, lifetimes: Lifetimes | None, counted_above: float) -> None:
        uses = self._distinct(self.graph.uses.get(value, []))
        if lifetimes and uses and value.type.bytes > counted_above and value not in self.graph.host:
            spans = lifetimes.spans(value, uses)
            self._counted.append(value)
            if value in lifetimes.invariants:
                self._arguments.add(value)
        elif len(uses) > 1:
            spans = [Span(uses)]
        else:
            return
        served = self.served[value] = []
        store_role = Role.ARGUMENT_STORE if value in self._arguments else Role.STORE
        for span in spans:
            waits = span is not spans[-1]
            hub = self._add_node(Node(Role.HUB, value=value)) if len(span.uses) + waits > 1 else None
            store = self._add_node(Node(store_role, value=value)) if waits else None
            served.append(ServedSpan(span, hub, store))

    def _distinct(self, uses: list[Use]) -> list[Use]:
        """An op such as `x * x` wants both operands alike whatever its option, so they count as one use."""
        if len(uses) < 2 or len({use.site for use in uses}) == len(uses):
            return uses
        return list({(use.site, self._how_it_is_wanted(use)): use for use in uses}.values())

    def _how_it_is_wanted(self, use: Use) -> Hashable:
        rules = self.graph.sites[use.site].kind.rules
        k = use.operand
        if use.site in self.graph.anchors or any(rule.pinned or rule.review for rule in rules):
            return k
        return tuple((*rule.operands[k], k in rule.linear, k in rule.once) for rule in rules)

    def _add_edges(self, value: Value, served: list[ServedSpan]) -> None:
        type = value.type
        trips = self.graph.trips[value]
        is_hideable = value in self._hideable
        source = self.defining(value)
        for span, hub, store in served:
            if hub is not None:
                self.edges.append(Edge(source, NodeTensor(hub), type, trips, is_hideable))
                source = NodeTensor(hub)
            self.edges += [Edge(source, self.using(use), type, trips, is_hideable) for use in span.uses]
            if store is not None:
                self.edges.append(Edge(source, NodeTensor(store), type, trips, is_hideable))
                source = NodeTensor(store)
                if value in self._arguments:
                    self.edges.append(Edge(self.defining(value), source, type, 0))

    def _count_memory(self, lifetimes: Lifetimes) -> None:
        """Arguments and loop carries are held throughout, and the results that replace them take their place."""
        body = self.graph.body
        held_anyway = {body.returns[r] for r in self.graph.residence.replaced.values()}
        held_anyway.update(body.args)
        self._hold_throughout(body.args, 0, lifetimes.end)
        for op, end in lifetimes.end_time.items():
            if op.name in LOOPS:
                self._hold_throughout(body_of(op).args, lifetimes.time[op], end)
                held_anyway.update(body_of(op).returns, *(region.args for region in op.regions))
        for value, loop in lifetimes.invariants.items():
            if value not in held_anyway:
                time, producer, _ = lifetimes.births[value]
                is_alias = bool(producer and producer.name == "sw.copy" and producer.operands[0] in held_anyway)
                self.held.append(HeldTile(self.defining(value), value.type, is_alias, time, lifetimes.end_time[loop]))
                held_anyway.add(value)
        for value in self._counted:
            producer = lifetimes.births[value].op
            is_remade_by_users = producer and producer.name in traits.BROADCASTS and len(self.served[value]) == 1
            if not is_remade_by_users:
                self._hold(value, lifetimes, only_excess=value in held_anyway or value in lifetimes.fused)

    def _hold_throughout(self, values: tuple[Value, ...], start: int, end: int) -> None:
        on_device = [value for value in values if value not in self.graph.host]
        self.held += [HeldTile(self.defining(value), value.type, False, start, end) for value in on_device]

    def _hold(self, value: Value, lifetimes: Lifetimes, only_excess: bool) -> None:
        """At each moment the value is counted once: as it is made, as a use wants it, as its hub or as its store."""
        served = self.served[value]
        now = served[0].span.first

        def hold_until(end: int, tensor: NodeTensor, only_excess: bool = only_excess) -> None:
            nonlocal now
            if now < end:
                self.held.append(HeldTile(tensor, value.type, only_excess, now, end))
                now = end

        source = self.defining(value)
        if lifetimes.births[value].op:
            hold_until(now + 1, source)
        for span, hub, store in served:
            # A stored copy of an argument comes on top of the argument itself.
            hold_until(span.first, source, only_excess and value not in self._arguments)
            if hub is not None:
                source = NodeTensor(hub)
            for use in span.uses:
                time = min(max(lifetimes.time_of(use), now), span.last)
                hold_until(time, source)
                hold_until(time + 1, self.using(use))
            if store is None:
                hold_until(max(span.last, lifetimes.last_read.get(value, 0)) + 1, source)
            else:
                hold_until(span.last + 1, source)
                source = NodeTensor(store)
