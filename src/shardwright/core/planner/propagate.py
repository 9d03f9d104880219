"""Propagation: spread the annotations through the rules, one op at a time, with no cost model.

A forward sweep gives each site the option that agrees most with how its operands are made, and a backward sweep with
how its results are wanted. A later sweep only adds axes to what an earlier one chose.
"""

from __future__ import annotations

from functools import cache

from shardwright.core.ir import Op
from shardwright.core.planner.candidates import RoundAxes, constrained_options
from shardwright.core.planner.decisions import Assignment
from shardwright.core.planner.graph import Graph
from shardwright.core.planner.sites import OpKind
from shardwright.core.rules import Option
from shardwright.core.rules.options import closest_option
from shardwright.core.sharding import Mesh, Sharding

DEFAULT_TRAVERSAL = "forward-backward"
TRAVERSALS = ("forward", "backward", "forward-backward", "backward-forward")

# Which tensor of a site, among its operands and then its results, would best have which sharding.
_Hint = tuple[int, Sharding]


def propagate(graph: Graph, mesh: Mesh, traversal: str = DEFAULT_TRAVERSAL) -> Assignment:
    closest = cache(_closest)
    options = [closest(site.kind, (), mesh) for site in graph.sites]
    order = _program_order(graph)
    for direction in traversal.split("-"):
        is_forward = direction == "forward"
        for s in order if is_forward else reversed(order):
            site = graph.sites[s]
            so_far = [(i, sharding) for i, sharding in enumerate(options[s].shardings) if any(sharding.dims)]
            hints = _from_operands(graph, site.op, options) if is_forward else _from_users(graph, site.op, options)
            options[s] = closest(site.kind, (*so_far, *hints), mesh)
    return Assignment(options)


def _from_operands(graph: Graph, op: Op, options: list[Option]) -> list[_Hint]:
    """The largest operand has the first say, since it is the dearest to move."""
    planned = [i for i, value in enumerate(op.operands) if value in graph.definitions]
    hints = []
    for i in sorted(planned, key=lambda i: -op.operands[i].type.bytes):
        site, result = graph.definitions[op.operands[i]]
        hints.append((i, options[site].results[result]))
    return hints


def _from_users(graph: Graph, op: Op, options: list[Option]) -> list[_Hint]:
    results = enumerate(op.results, len(op.operands))
    return [(i, options[use.site].operands[use.operand]) for i, value in results for use in graph.uses.get(value, ())]


def _program_order(graph: Graph) -> list[int]:
    """Every site after those that make its operands. A carry comes before its loop's body, and again after it."""
    order: list[int] = []
    visited: set[int] = set()
    for s in range(len(graph.sites)):
        # Slots stand after the ops that use them. Pull those forward, each with what gives it its first value.
        pending = [s]
        for site in pending:
            operands = graph.sites[site].op.operands
            needed = operands if site == s else operands[:1]
            producers = [graph.definitions[value].site for value in needed if value in graph.definitions]
            pending += [p for p in producers if p > s and p not in visited and p not in pending]
        order += reversed(pending)
        visited.update(pending)
    return order


def _closest(kind: OpKind, hints: tuple[_Hint, ...], mesh: Mesh) -> Option:
    rule = kind.rules[0]
    option = closest_option(
        kind.op, rule, mesh.with_manual(kind.manual), [(rule.tensors[i], sharding) for i, sharding in hints]
    )
    assert option
    if not kind.constraint:
        return option
    wanted = option.shardings[0]

    def agreement(candidate: Option) -> int:
        dims = zip(candidate.shardings[0].dims, wanted.dims, strict=True)
        return sum(len(own) if own == other[: len(own)] else -len(own) for own, other in dims)

    return max(constrained_options(kind, RoundAxes(wanted.axes)), key=agreement)
