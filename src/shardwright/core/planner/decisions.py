"""What the planner hands to the partitioner."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardwright.core.ir import Op, Type, Value
from shardwright.core.planner.graph import Graph, Use
from shardwright.core.planner.partial_sums import summed
from shardwright.core.reshard.route import route
from shardwright.core.rules.options import Option
from shardwright.core.rules.rule import Rule
from shardwright.core.sharding import Sharding
from shardwright.core.target.hardware import Hardware

# For each wanted sharding of a value, the one to build it from.
Tree = dict[Sharding, Sharding]


class Stage(NamedTuple):
    """Some uses of a value, and the hub that serves them. If more follow, it waits as `kept` once `after` has run."""

    uses: Sequence[Use]
    hub: Sharding | None = None
    kept: Sharding | None = None
    after: Op | None = None


class Picks(NamedTuple):
    """An option for each site. `gap` and `peak` are the solver's distance from its bound and its count of bytes."""

    options: Sequence[Option]
    stages: Mapping[Value, Sequence[Stage]] = {}
    gap: float | None = None
    peak: float = 0.0


class Choices(NamedTuple):
    options: dict[Op, Option]
    made: dict[Value, Sharding]  # how each planned value arises, the arguments of regions too
    sources: dict[Value, Tree]  # what is not listed is built from the sharding in which the value was made
    stores: dict[Op, list[tuple[Value, Sharding, Tree]]]  # after an op: the one sharding that stays, and the next tree
    constants: dict[Value, tuple[Op, Rule]]
    results: list[Sharding]
    summed: set[Value]  # the partial values whose terms must be added. In all others, one device owns each element
    host: set[Value]  # those that lie in the host's memory


def choices(graph: Graph, picks: Picks, hardware: Hardware) -> Choices:
    options, arguments = picks.options, set(graph.body.args)
    made = {value: options[site].results[i] for value, (site, i) in graph.makers.items()}
    sources, stores, trees = {}, defaultdict(list), dict[tuple[object, ...], Tree]()
    for value, uses in graph.uses.items():
        stages, start, after = picks.stages.get(value) or [Stage(uses)], made[value], None
        for stage in stages if len(uses) > 1 or len(stages) > 1 else ():
            wanted = dict.fromkeys([options[site].operands[i] for site, i in stage.uses])
            if stage.kept and not (value in arguments and stage.kept == made[value]):
                wanted[stage.kept] = None
            if (key := (value.type, start, stage.hub, *wanted)) not in trees:
                shared = len(wanted) > 1
                trees[key] = (
                    _tree(value.type, start, stage.hub, list(wanted), hardware)
                    if shared
                    else dict.fromkeys(wanted, start)
                )
            if after:
                stores[after].append((value, start, trees[key]))
            else:
                sources[value] = trees[key]
            start, after = stage.kept or start, stage.after
    return Choices(
        {site.op: option for site, option in zip(graph.sites, options, strict=True)},
        made,
        sources,
        dict(stores),
        {value: (op, kind.rules[0]) for value, (op, kind) in graph.constants.items()},
        [options[graph.exits[r]].operands[0] for r in range(len(graph.exits))],
        summed(graph, options),
        graph.host,
    )


def _tree(type: Type, made: Sharding, hub: Sharding | None, wanted: list[Sharding], hardware: Hardware) -> Tree:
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
