"""The cost search: a node for each site, labelled by its options, and an edge for each use of a value.

A value with several users also gets a *hub*, a node labelled by the sharding from which they are all served, so that a
reshard that they share is paid once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from shardwright.hardware import Hardware
from shardwright.ir import Value
from shardwright.planner.cost import OptionCosts
from shardwright.planner.graph import Graph
from shardwright.planner.menus import Menus
from shardwright.planner.prices import Prices, Side
from shardwright.rules.options import Option
from shardwright.sharding import Axes, Mesh, Sharding, cut_axes
from shardwright.solver import Problem, solve
from shardwright.solver.problem import Edge

# Up to this many sites, three axes are placed at once. The options of an op grow sevenfold with the third.
_FEW_SITES = 12
_UNUSED = np.zeros(1)


def search(graph: Graph, mesh: Mesh, hardware: Hardware) -> tuple[list[Option], dict[Value, Sharding]]:
    """An option for each site, and each hub's sharding."""
    prices, costs = Prices(mesh, hardware), OptionCosts(mesh, hardware)
    chosen: list[Option | None] = [None] * len(graph.sites)
    hubs: dict[Value, Sharding] = {}
    best = math.inf
    for free, hidden in _rounds(graph, mesh):
        options, through, seconds = _round(graph, Menus(prices, costs, free, hidden), chosen)
        if seconds < best:
            chosen, hubs, best = list(options), through, math.inf if hidden else seconds
    return [option for option in chosen if option], hubs


def _rounds(graph: Graph, mesh: Mesh) -> Iterator[tuple[Axes, frozenset[str]]]:
    """The axes that each round places, and the names of those that are not yet planned."""
    axes = mesh.axes
    if len(axes) <= 2 or (len(axes) == 3 and len(graph.sites) <= _FEW_SITES):
        yield axes, frozenset()
    else:
        for i, axis in enumerate(axes):
            yield (axis,), frozenset(later.name for later in axes[i + 1 :])
        for pair in combinations(axes, 2):
            yield pair, frozenset()
    # An axis is worth cutting in two where a constraint does, or where it would straddle two factors of a reshape.
    majors = {
        i[0].size for kind in graph.kinds.values() for i in kind.rules[0].indices if isinstance(i, tuple) and len(i) > 1
    }
    promised = {axis for kind in graph.kinds.values() if kind.constraint for axis in kind.constraint.sharding.axes}
    for axis in axes:
        cuts = {end for a in promised if a.name == axis.name for end in (a.pre, a.pre * a.size)} | majors
        for cut in sorted(cut for cut in cuts if 1 < cut < axis.size and axis.size % cut == 0):
            yield cut_axes([axis], [axis.part(1, cut)]) or (), frozenset()


def _round(
    graph: Graph, menus: Menus, current: list[Option | None]
) -> tuple[list[Option], dict[Value, Sharding], float]:
    prices = menus.prices
    offered = [menus(site, option) for site, option in zip(graph.sites, current, strict=True)]
    # Each hub comes right after its value's site: messages cross the graph in one sweep if nodes are in program order.
    nodes, edges, node_of = list[np.ndarray](), list[Edge](), []
    for site, menu in zip(graph.sites, offered, strict=True):
        node_of.append(len(nodes))
        nodes += [menu.seconds] + [_UNUSED for value in site.op.results if len(graph.uses.get(value, ())) > 1]
    hubs: dict[Value, tuple[int, list[Sharding]]] = {}
    hub_kinds: dict[tuple[int, ...], tuple[list[Sharding], Side, np.ndarray]] = {}
    taken = list(node_of)
    for value, uses in graph.uses.items():
        maker, i = graph.makers[value]
        node, side, trips, type = node_of[maker], offered[maker].results[i], graph.trips[value], value.type
        wanted = [(node_of[site], offered[site].operands[k]) for site, k in uses]
        if len(wanted) > 1:
            wanted = list({(user, id(other)): (user, other) for user, other in wanted}.values())
        if len(wanted) > 1:
            key = (id(side), *[id(other) for _, other in wanted])
            if key not in hub_kinds:
                numbers = sorted({n for other in (side, *(other for _, other in wanted)) for n in other.distinct})
                layouts = list(dict.fromkeys(prices.shardings[n].reduced() for n in numbers))
                hub_kinds[key] = layouts, prices.side(layouts), np.zeros(len(layouts))
            taken[maker] += 1
            layouts, hub, nodes[taken[maker]] = hub_kinds[key]
            edges.append((node, taken[maker], prices.table(type, side, hub, trips)))
            node, side, hubs[value] = taken[maker], hub, (taken[maker], layouts)
        for user, other in wanted:
            edges.append((node, user, prices.table(type, side, other, trips)))
    labels, seconds = solve(Problem(nodes, edges))
    options = [menu.options[labels[node]] for menu, node in zip(offered, node_of, strict=True)]
    return options, {value: layouts[labels[node]] for value, (node, layouts) in hubs.items()}, seconds
