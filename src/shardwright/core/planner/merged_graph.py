"""A network with its repeated layers folded into one, and the labelling problem that it poses in each round."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardwright.core.planner.candidates import Menu, Menus
from shardwright.core.planner.cost_graph import Link, Network, Port
from shardwright.core.planner.reshard_costs import Side
from shardwright.core.rules.options import Option
from shardwright.core.sharding import Sharding
from shardwright.core.solver import Memory, Problem
from shardwright.core.solver.tie import alike, numbered

_FOLD_ABOVE = 3000  # nodes
_RADIUS = 6  # Nodes are tied if all is the same within so many links.


class Folded:
    """`classes` has the class of each node of the network, and `firsts` a node of each class."""

    def __init__(self, network: Network) -> None:
        self.network, nodes, sites = network, network.nodes, network.graph.sites
        self.classes = classes = list(range(len(nodes)))
        if len(nodes) > _FOLD_ABOVE:
            colours = numbered(sites[n.site][1:] if n.value is None else (n.role, n.value.type) for n in nodes)
            kinds = numbered((a[1], b[1], trips) for a, b, _, trips in network.links)
            pairs = [(a[0], b[0], 2 * kind) for (a, b, _, _), kind in zip(network.links, kinds, strict=True)]
            self.classes = classes = alike(colours, pairs + [(v, u, kind + 1) for u, v, kind in pairs], _RADIUS)
        _, firsts, counts = np.unique(classes, return_index=True, return_counts=True)
        self.firsts, self.counts = firsts.tolist(), counts.tolist()
        keys = [((classes[a[0]], a[1]), (classes[b[0]], b[1]), type, trips) for a, b, type, trips in network.links]
        self.links, self.link_kinds = Counter(keys), numbered(keys)
        held = [((classes[port[0]], port[1]), type, extra) for port, type, extra, _, _ in network.items]
        self.held = list(dict.fromkeys(held))
        columns = [
            (item.port[0], item.start, item.end, kind) for item, kind in zip(network.items, numbered(held), strict=True)
        ]
        self.items = np.array(columns, np.int64).reshape(-1, 4).T
        self.tied_items, self.tied_sizes = self._tied_items()

    def _tied_items(self) -> tuple[np.ndarray, list[tuple[int, int]]]:
        """The items over classes; and for each of their kinds, the kind of `items` and how many of them it stands for.

        If layers are labelled alike, memory changes evenly from one to the next. So of the moments at which the items
        of one kind start, only the first and the last can be the peak.
        """
        nodes, starts, ends, kinds = self.items
        by_time = np.argsort(starts, kind="stable")
        edges = [order[np.unique(kinds[order], return_index=True)[1]] for order in (by_time, by_time[::-1])]
        moments = np.unique(starts[np.concatenate(edges)] if len(self.firsts) < len(self.classes) else starts)
        rows = np.stack([np.take(self.classes, nodes), *np.searchsorted(moments, [starts, ends]), kinds])
        rows = rows[:, rows[1] < rows[2]]
        _, first, counts = np.unique(
            (rows[3] * len(moments) + rows[1]) * (len(moments) + 1) + rows[2], True, False, True
        )
        pairs = list(zip(rows[3, first].tolist(), counts.tolist(), strict=True))
        return np.vstack([rows[:3, first], np.array(numbered(pairs), np.int64)]), list(dict.fromkeys(pairs))


class Choice(NamedTuple):
    """The shardings that a hub or a store may have. A lender has each twice: as a copy, and then as the argument."""

    shardings: list[Sharding]
    side: Side
    seconds: np.ndarray
    copies: np.ndarray | None


class Round:
    """`current` has an option for each class of sites, or is empty in the first round."""

    def __init__(self, folded: Folded, menus: Menus, current: dict[int, Option]) -> None:
        self.folded, self.prices, self.network = folded, menus.prices, folded.network
        self.is_early = bool(menus.hidden)
        nodes, sites = [self.network.nodes[first] for first in folded.firsts], self.network.graph.sites
        self.menus: dict[int, Menu] = {
            c: menus(sites[node.site], current.get(c)) for c, node in enumerate(nodes) if node.value is None
        }
        self.choices: dict[int, Choice] = {}
        self._seen: dict[tuple[object, ...], Choice] = {}
        self._tables: dict[tuple[object, ...], np.ndarray] = {}
        for c, node in enumerate(nodes):
            if node.value:
                made, uses = self.network.made(node.value), self.network.graph.uses[node.value]
                ports = [made, *((self.network.node_of[site], ~k) for site, k in uses)]
                sides = [self.side((folded.classes[u], i)) for u, i in ports]
                self.choices[c] = self._choice(sides, len(uses) > 1, node.role == "lender")
        self.seconds = [(self.menus.get(c) or self.choices[c]).seconds for c in range(len(nodes))]

    def _choice(self, sides: list[Side], shared: bool, lends: bool) -> Choice:
        """A value that is shared is reduced once, before it is shared."""
        if (key := (shared, lends, *dict.fromkeys(map(id, sides)))) not in self._seen:
            found = [self.prices.shardings[n] for n in sorted({n for side in sides for n in side.distinct})]
            copies = list(dict.fromkeys(s.reduced() if shared else s for s in found))
            shardings = copies + [self.prices.shardings[n] for n in sides[0].distinct] * lends
            mask = np.arange(len(shardings)) < len(copies) if lends else None
            self._seen[key] = Choice(shardings, self.prices.side(shardings), np.zeros(len(shardings)), mask)
        return self._seen[key]

    def side(self, port: Port) -> Side:
        node, i = port
        if menu := self.menus.get(node):
            return menu.results[i] if i >= 0 else menu.operands[~i]
        return self.choices[node].side

    def _copies(self, node: int) -> np.ndarray | None:
        return self.choices[node].copies if node in self.choices else None

    def _table(self, link: Link, times: int) -> np.ndarray:
        source, target, copies = self.side(link.source), self.side(link.target), self._copies(link.target[0])
        if copies is None:
            return self.prices.table(link.type, source, target, link.trips * times)
        if (key := (id(source), id(copies), link.type, link.trips * times)) not in self._tables:
            if link.trips:
                self._tables[key] = self.prices.table(link.type, source, target, link.trips * times) * copies
            else:
                same = np.take(source.distinct, source.index)[:, None] == np.take(target.distinct, target.index)
                self._tables[key] = np.where(same | copies, 0, np.inf)
        return self._tables[key]

    @cached_property
    def _sizes(self) -> list[np.ndarray]:
        sizes = []
        for port, type, extra in self.folded.held:
            size, copies = self.prices.tile_bytes(type, self.side(port), extra), self._copies(port[0])
            sizes.append(size if copies is None else size * copies)
        return sizes

    def problem(self, limit: float | None) -> Problem:
        """Over classes."""
        folded, scaled = self.folded, dict[tuple[int, int], np.ndarray]()
        pairs = zip(self.seconds, folded.counts, strict=True)
        nodes = [s if n == 1 else scaled.setdefault((id(s), n), s * n) for s, n in pairs]
        edges = [(link[0][0], link[1][0], self._table(Link(*link), n)) for link, n in folded.links.items()]
        if limit is None:
            return Problem(nodes, edges)
        sizes = [self._sizes[kind] if n == 1 else self._sizes[kind] * n for kind, n in folded.tied_sizes]
        return Problem(nodes, edges, Memory._make([*folded.tied_items, sizes, limit]))

    def unfolded(self, limit: float) -> Problem:
        """Over the network's own nodes."""
        folded, tables = self.folded, [self._table(Link(*link), 1) for link in self.folded.links]
        pairs = zip(self.network.links, folded.link_kinds, strict=True)
        edges = [(link.source[0], link.target[0], tables[kind]) for link, kind in pairs]
        return Problem(
            [self.seconds[c] for c in folded.classes], edges, Memory._make([*folded.items, self._sizes, limit])
        )

    def options(self, labels: Sequence[int]) -> dict[int, Option]:
        return {c: menu.options[labels[c]] for c, menu in self.menus.items()}
