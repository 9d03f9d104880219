"""From an option for each site to all that the partitioner must know."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.loops import BOUNDS, body_of
from shardwright.core.planner.graph import Graph
from shardwright.core.planner.partial_sums import real_sums
from shardwright.core.planner.sites import Use
from shardwright.core.reshard.route import find_route
from shardwright.core.rules import Option, Rule
from shardwright.core.sharding import Mesh, Sharding
from shardwright.core.target import Machine

# Fusion, overlap and the last rounds of a search take no more than about a fifth off the search's own price.
_REACH = 1.25

# For each sharding in which a value is wanted, the one to build it from.
ReshardTree = dict[Sharding, Sharding]


class UseGroup(NamedTuple):
    """Uses of one value that lie close together, and the sharding from which they are best served.

    If more uses follow, then once the op `after` has run the value waits for them as `stored`, and in no other way.
    """

    uses: Sequence[Use]
    hub: Sharding | None = None
    stored: Sharding | None = None
    after: Op | None = None


class Times(NamedTuple):
    """An assignment's seconds by the search's prices: those of its ops, and of the reshards between them.

    Reshards are on the critical path, or else compute could hide them.
    """

    ops_s: float = 0.0
    critical_s: float = 0.0
    hideable_s: float = 0.0

    @property
    def least_s(self) -> float:
        """If all is hidden that can be."""
        return self.ops_s + self.critical_s

    @property
    def link_s(self) -> float:
        return self.critical_s + self.hideable_s

    @property
    def is_link_bound(self) -> bool:
        """Whether the link is busier than compute. Little is then gained by hiding the same transfers better."""
        return self.link_s > self.ops_s

    def may_reach(self, rival_s: float) -> bool:
        """Whether this plan, or a better one near it, could be as quick as that if all went well."""
        return max(self.least_s, self.link_s) <= _REACH * rival_s


@dataclass(frozen=True)
class Assignment:
    """What the search or propagation chose: an option for each site.

    `gap` is the share of its cost by which the search may have missed the best, and `peak` its own count of bytes.
    """

    options: Sequence[Option]
    use_groups: Mapping[Value, Sequence[UseGroup]] = field(default_factory=dict)
    gap: float | None = None
    peak: float = 0.0
    times: Times = Times()  # noqa: RUF009


class Store(NamedTuple):
    """From here on a value is held only as `sharding`, and `tree` serves its next uses."""

    value: Value
    sharding: Sharding
    tree: ReshardTree


@dataclass(frozen=True)
class Decisions:
    """
    Attributes:
        options: that of each op.
        shardings: the one in which each planned value arises, the arguments of regions too.
        results: the shardings of the program's results.
        trees: how a value with several users is resharded. What is not listed is built from the sharding it arises in.
        stores: what is put away after an op.
        constants: the op and its rule, for each value that its users rebuild.
        real_sums: the partial values whose terms must be added. In all others, one device owns each element.
        host: the values that lie in the host's memory.
    """

    mesh: Mesh
    options: dict[Op, Option]
    shardings: dict[Value, Sharding]
    results: list[Sharding]
    trees: dict[Value, ReshardTree]
    stores: dict[Op, list[Store]]
    constants: dict[Value, tuple[Op, Rule]]
    real_sums: set[Value]
    host: set[Value]

    def operand_shardings(self, op: Op, mesh: Mesh | None = None) -> list[Sharding]:
        """Those of a loop, a branch or a barrier. What steers control is replicated, so all devices go the same way.

        `mesh` is the one that is seen at `op`, if that lies in a manual region.
        """
        scalar = Sharding.replicated(mesh or self.mesh, 0)
        if op.name == "sw.case":
            return [scalar]
        bounds = [scalar] * BOUNDS if op.name == "sw.scan" else []
        return bounds + [self.shardings[value] for value in op.results]

    def return_shardings(self, op: Op, region: Region, mesh: Mesh | None = None) -> list[Sharding]:
        """Those of what a region of a loop or a branch returns."""
        if op.name == "sw.while" and region is not body_of(op):
            return [Sharding.replicated(mesh or self.mesh, 0)]
        return [self.shardings[value] for value in op.results]


def decide(graph: Graph, assignment: Assignment, machine: Machine) -> Decisions:
    options = assignment.options
    shardings = {value: options[site].results[i] for value, (site, i) in graph.definitions.items()}
    reshards = _ReshardPlanner(graph, options, machine)
    for value, uses in graph.uses.items():
        groups = assignment.use_groups.get(value) or [UseGroup(uses)]
        if len(uses) > 1 or len(groups) > 1:
            reshards.add(value, shardings[value], groups)
    return Decisions(
        mesh=machine.mesh,
        options={site.op: option for site, option in zip(graph.sites, options, strict=True)},
        shardings=shardings,
        results=[options[graph.exits[r]].operands[0] for r in range(len(graph.exits))],
        trees=reshards.trees,
        stores=dict(reshards.stores),
        constants={value: (op, kind.rules[0]) for value, (op, kind) in graph.constants.items()},
        real_sums=real_sums(graph.sites, graph.uses, options),
        host=graph.host,
    )


class _ReshardPlanner:
    """Finds, for each value with several users, which of the shardings that they want is built from which."""

    def __init__(self, graph: Graph, options: Sequence[Option], machine: Machine) -> None:
        self.options = options
        self.machine = machine
        self.arguments = set(graph.body.args)
        self.trees: dict[Value, ReshardTree] = {}
        self.stores: dict[Op, list[Store]] = defaultdict(list)
        self._known_trees: dict[Hashable, ReshardTree] = {}

    def add(self, value: Value, original: Sharding, groups: Sequence[UseGroup]) -> None:
        held = original
        stored_after = None
        for group in groups:
            wanted = [self.options[use.site].operands[use.operand] for use in group.uses]
            is_held_anyway = value in self.arguments and group.stored == original
            if group.stored and not is_held_anyway:
                wanted.append(group.stored)
            tree = self._tree(value.type, held, group.hub, list(dict.fromkeys(wanted)))
            if stored_after:
                self.stores[stored_after].append(Store(value, held, tree))
            else:
                self.trees[value] = tree
            held = group.stored or held
            stored_after = group.after

    def _tree(self, type: Type, held: Sharding, hub: Sharding | None, wanted: list[Sharding]) -> ReshardTree:
        """Build each wanted sharding once. The first step is shared by all, so a partial value is reduced once."""
        if len(wanted) < 2:
            return dict.fromkeys(wanted, held)
        key = type, held, hub, *wanted
        if key not in self._known_trees:
            firsts = [hub] if hub and not hub.partial else []
            firsts += [sharding.reduced() for sharding in wanted]
            trees = [self._grow_tree(type, held, first, wanted) for first in dict.fromkeys(firsts)]
            self._known_trees[key] = min(trees, key=lambda tree: self._total_seconds(type, tree))
        return self._known_trees[key]

    def _grow_tree(self, type: Type, held: Sharding, first: Sharding, wanted: list[Sharding]) -> ReshardTree:
        """Prim's algorithm: always take the cheapest reshard from what is built to what is not."""
        tree = {first: held}
        while pending := [sharding for sharding in wanted if sharding != held and sharding not in tree]:
            built = [sharding for sharding in (held, *tree) if not sharding.partial]
            pairs = [(source, destination) for source in built for destination in pending]
            source, destination = min(pairs, key=lambda pair: find_route(type, *pair, self.machine).seconds)
            tree[destination] = source
        return tree

    def _total_seconds(self, type: Type, tree: ReshardTree) -> float:
        return sum(find_route(type, source, destination, self.machine).seconds for destination, source in tree.items())
