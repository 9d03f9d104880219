"""The graph that the solver labels: a node for each site, and a link wherever a value may have to be resharded.

A value with several users also gets a *hub*, a node labelled by the sharding from which they are all served, so that a
reshard that they share is paid once. Under a memory limit, uses that lie far apart get hubs of their own, and a *store*
between them says in which sharding the value waits. That is how a weight comes to be gathered again.
"""

from __future__ import annotations

from typing import NamedTuple

from shardwright.core.ir import Op, Type, Value
from shardwright.core.planner.graph import Graph, Use
from shardwright.core.planner.lifetimes import Span, Timeline

# A node and one of its tensors: result i, or operand k as ~k. Hubs and stores have only 0.
Port = tuple[int, int]


class Node(NamedTuple):
    """A "lender" is the store of an argument: it can hold a copy, or for nothing leave the value where it came in."""

    role: str  # "site", "hub", "store" or "lender"
    site: int = -1
    value: Value | None = None


class Link(NamedTuple):
    source: Port
    target: Port
    type: Type
    trips: float  # 0 for the link that ties a lender to its argument


class Item(NamedTuple):
    """A tile that is held. If it is `extra`, the value is held anyway, and only what exceeds its least tile counts."""

    port: Port
    type: Type
    extra: bool
    start: int
    end: int


class Leg(NamedTuple):
    """The nodes that serve some uses of a value, or -1; and the op after which the value goes into that store."""

    uses: list[Use]
    hub: int
    store: int
    after: Op | None


class Network:
    def __init__(self, graph: Graph, negligible: float | None = None) -> None:
        """With `negligible`, it has items for the values that take more bytes than that."""
        self.graph = graph
        self.nodes, self.links, self.items = list[Node](), list[Link](), list[Item]()
        self.legs: dict[Value, list[Leg]] = {}
        self.timeline = timeline = None if negligible is None else Timeline(graph)
        self.node_of: list[int] = []
        self._arguments, spans = set(graph.body.args), dict[Value, list[Span]]()
        # Hubs come right after their value's site: messages cross the graph in one sweep if nodes are in program order.
        for s, site in enumerate(graph.sites):
            self.node_of.append(self._node("site", s))
            for value in site.op.results:
                uses = self._distinct(graph.uses.get(value, []))
                if timeline and uses and value.type.bytes > (negligible or 0) and value not in graph.host:
                    spans[value] = timeline.spans(value, uses)
                if len(uses) > 1 or value in spans:
                    self.legs[value] = self._legs(value, spans.get(value) or [Span(uses, 0, 0, None)])
        for value, uses in graph.uses.items():
            self._link(value, self.legs.get(value) or [Leg(uses[:1], -1, -1, None)])
        if timeline:
            self._hold(timeline, spans)

    def _node(self, role: str, site: int = -1, value: Value | None = None) -> int:
        self.nodes.append(Node(role, site, value))
        return len(self.nodes) - 1

    def _distinct(self, uses: list[Use]) -> list[Use]:
        """An op such as `x * x` wants both operands alike, whatever its option."""
        if len(uses) < 2 or len({site for site, _ in uses}) == len(uses):
            return uses
        seen = {}
        for site, k in uses:
            rules = self.graph.sites[site].kind.rules
            plain = site not in self.graph.anchors and not any(r.pinned or r.review for r in rules)
            key = [(*r.operands[k], k in r.linear, k in r.once) for r in rules] if plain else [k]
            seen[site, tuple(key)] = site, k
        return list(seen.values())

    def _legs(self, value: Value, spans: list[Span]) -> list[Leg]:
        legs, role = [], "lender" if value in self._arguments else "store"
        for i, span in enumerate(spans):
            waits = i + 1 < len(spans)
            hub = self._node("hub", value=value) if len(span.uses) + waits > 1 else -1
            legs.append(Leg(span.uses, hub, self._node(role, value=value) if waits else -1, span.op))
        return legs

    def made(self, value: Value) -> Port:
        site, i = self.graph.makers[value]
        return self.node_of[site], i

    def _link(self, value: Value, legs: list[Leg]) -> None:
        type, trips, source = value.type, self.graph.trips[value], self.made(value)
        for uses, hub, store, _ in legs:
            if hub >= 0:
                self.links.append(Link(source, source := (hub, 0), type, trips))
            self.links += [Link(source, (self.node_of[site], ~k), type, trips) for site, k in uses]
            if store >= 0:
                self.links.append(Link(source, source := (store, 0), type, trips))
                if value in self._arguments:
                    self.links.append(Link(self.made(value), source, type, 0))

    def _hold(self, timeline: Timeline, spans: dict[Value, list[Span]]) -> None:
        """Arguments and loop carries are held throughout, and the results that replace them take their place."""
        graph, items, body = self.graph, self.items, self.graph.body
        held = {body.returns[r] for r in graph.replaced.values()}
        regions = [(body, 0, timeline.end)]
        for op, end in timeline.ends.items():
            if op.name == "stablehlo.while":
                regions.append((op.regions[1], timeline.when[op], end))
                held.update(op.regions[0].args, op.regions[1].returns)
        for region, start, end in regions:
            items += [Item(self.made(arg), arg.type, False, start, end) for arg in region.args if arg not in graph.host]
            held.update(region.args)
        for value, parts in spans.items():
            type, source, maker = value.type, self.made(value), timeline.born[value][1]
            if maker and maker.name == "stablehlo.broadcast_in_dim" and len(parts) == 1:
                continue
            extra, time = value in held or value in timeline.folded, parts[0].first
            if maker:
                items.append(Item(source, type, extra, time, time := time + 1))
            for i, (span, leg) in enumerate(zip(parts, self.legs[value], strict=True)):
                if i:
                    items.append(Item(source, type, extra and value not in self._arguments, time, time := span.first))
                source = (leg.hub, 0) if leg.hub >= 0 else source
                for site, k in span.uses:
                    at = min(max(timeline.when[timeline.anchor((site, k))], time), span.last)
                    if time < at:
                        items.append(Item(source, type, extra, time, at))
                    if time <= at:
                        items.append(Item((self.node_of[site], ~k), type, extra, at, time := at + 1))
                last = span.last if leg.store >= 0 else max(span.last, timeline.read.get(value, 0))
                if time <= last:
                    items.append(Item(source, type, extra, time, time := last + 1))
                source = leg.store, 0
