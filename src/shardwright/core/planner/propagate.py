"""Propagation: spread the annotations through the rules, one op at a time, with no cost model.

A forward sweep gives each site the option that agrees most with how its operands are made, and a backward sweep with
how its results are wanted. A later sweep only adds axes to what an earlier one chose.
"""

from __future__ import annotations

from collections.abc import Hashable

from shardwright.core.planner.candidates import constrained
from shardwright.core.planner.graph import Graph, Kind
from shardwright.core.rules.options import Option, follow
from shardwright.core.sharding import Mesh, Sharding

TRAVERSALS = ("forward", "backward", "forward-backward", "backward-forward")

# Which tensor of a site (its operands, then its results) would best have which sharding.
Hints = tuple[tuple[int, Sharding], ...]


def propagate(graph: Graph, mesh: Mesh, traversal: str = "forward-backward") -> list[Option]:
    seen: dict[Hashable, Option] = {}

    def option(kind: Kind, hints: Hints) -> Option:
        if (kind, hints) not in seen:
            seen[kind, hints] = _closest(kind, hints, mesh)
        return seen[kind, hints]

    chosen = [option(site.kind, ()) for site in graph.sites]
    order = _program_order(graph)
    for direction in traversal.split("-"):
        for s in order if direction == "forward" else reversed(order):
            op, old = graph.sites[s].op, chosen[s]
            if direction == "forward":
                made = [(i, *graph.makers[v]) for i, v in enumerate(op.operands) if v in graph.makers]
                # The largest operand has the first say, since it is the dearest to move.
                hints = [
                    (i, chosen[site].results[k])
                    for i, site, k in sorted(made, key=lambda m: -op.operands[m[0]].type.bytes)
                ]
            else:
                uses = [(i, *use) for i, v in enumerate(op.results, len(op.operands)) for use in graph.uses.get(v, ())]
                hints = [(i, chosen[site].operands[k]) for i, site, k in uses]
            own = [(i, sharding) for i, sharding in enumerate(old.operands + old.results) if any(sharding.dims)]
            chosen[s] = option(graph.sites[s].kind, (*own, *hints))
    return chosen


def _program_order(graph: Graph) -> list[int]:
    """Every site after those that make its operands. A carry comes before its loop's body, and again after it."""
    order, done = list[int](), set[int]()
    for s in range(len(graph.sites)):
        pending = [s]
        for maker in pending:
            operands = graph.sites[maker].op.operands
            early = [graph.makers[v][0] for v in (operands if maker == s else operands[:1]) if v in graph.makers]
            pending += [m for m in early if m > s and m not in done and m not in pending]
        order += reversed(pending)
        done.update(pending)
    return order


def _closest(kind: Kind, hints: Hints, mesh: Mesh) -> Option:
    rule = kind.rules[0]
    tensors = (*rule.operands, *rule.results)
    found = follow(kind.op, rule, mesh, [(tensors[i], sharding) for i, sharding in hints])
    assert found
    if not kind.constraint:
        return found
    wanted = (found.operands + found.results)[0]

    def agreement(option: Option) -> int:
        dims = zip((option.operands + option.results)[0].dims, wanted.dims, strict=True)
        return sum(len(own) if own == other[: len(own)] else -len(own) for own, other in dims)

    return max(constrained(kind, wanted.axes), key=agreement)
