"""What the planner hands to the partitioner."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shardwright.hardware import Hardware
from shardwright.ir import Op, Type, Value
from shardwright.planner.graph import Graph
from shardwright.reshard.route import route
from shardwright.rules.options import Option
from shardwright.rules.rule import Rule
from shardwright.sharding import Sharding


class Choices(NamedTuple):
    options: dict[Op, Option]
    made: dict[Value, Sharding]  # how each planned value arises, the arguments of regions too
    sources: dict[Value, dict[Sharding, Sharding]]  # what to build a wanted sharding from, if not from the made one
    constants: dict[Value, tuple[Op, Rule]]
    results: list[Sharding]


def choices(graph: Graph, options: Sequence[Option], hubs: dict[Value, Sharding], hardware: Hardware) -> Choices:
    made = {value: options[site].results[i] for value, (site, i) in graph.makers.items()}
    sources, trees = {}, dict[tuple[object, ...], dict[Sharding, Sharding]]()
    for value, uses in graph.uses.items():
        if len(uses) > 1:
            wanted = dict.fromkeys([options[site].operands[i] for site, i in uses])
            if len(wanted) > 1:
                key = (value.type, made[value], hubs.get(value), *wanted)
                if key not in trees:
                    trees[key] = _tree(value.type, made[value], hubs.get(value), list(wanted), hardware)
                sources[value] = trees[key]
    return Choices(
        {site.op: option for site, option in zip(graph.sites, options, strict=True)},
        made,
        sources,
        {value: (op, kind.rules[0]) for value, (op, kind) in graph.constants.items()},
        [options[graph.exits[r]].operands[0] for r in range(len(graph.exits))],
    )


def _tree(
    type: Type, made: Sharding, hub: Sharding | None, wanted: list[Sharding], hardware: Hardware
) -> dict[Sharding, Sharding]:
    """Build each wanted sharding once, from the cheapest that is built already. A partial value is reduced once."""

    def seconds(source: Sharding, target: Sharding) -> float:
        return route(type, source, target, hardware).seconds

    def grown(first: Sharding) -> tuple[float, dict[Sharding, Sharding]]:
        tree, total = {first: made}, seconds(made, first)
        while pending := [target for target in wanted if target != made and target not in tree]:
            built = [source for source in (made, *tree) if not source.partial]
            source, target = min(((s, t) for s in built for t in pending), key=lambda pair: seconds(*pair))
            tree[target], total = source, total + seconds(source, target)
        return total, tree

    firsts = dict.fromkeys([*([hub] if hub else []), *(target.reduced() for target in wanted)])
    return min(map(grown, firsts), key=lambda found: found[0])[1]
