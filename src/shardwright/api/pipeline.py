"""The way from a module that has been read to a plan."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shardwright.api.boundary import tied
from shardwright.api.plan import Fallback, Plan
from shardwright.api.settings import Settings
from shardwright.errors import FallbackWarning, ShardingError
from shardwright.formats.read import Module
from shardwright.ir import Op
from shardwright.partitioner.partition import partition
from shardwright.planner.choices import choices
from shardwright.planner.graph import Graph
from shardwright.planner.propagate import propagate
from shardwright.planner.search import search
from shardwright.rewrite import prepare
from shardwright.sharding import Constraint


@contextmanager
def without_collection() -> Iterator[None]:
    """Tracing and planning make millions of objects that stay alive, and the cycle collector would scan them often."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def make_plan(
    module: Module, ins: Sequence[Constraint], outs: Sequence[Constraint], donated: Sequence[int], settings: Settings
) -> Plan:
    mesh, hardware = settings.mesh, settings.hardware
    if stray := [i for i in donated if i not in range(len(ins))]:
        raise ShardingError(f"Argument {stray[0]} is donated, but the program has {len(ins)}. Count them from 0.")
    donated, program = sorted(set(donated)), prepare(module.functions, module.main, module.name)
    body = program.body
    graph = Graph(body, tied(ins, outs, [v.type for v in body.args], [v.type for v in body.returns], donated))
    fallbacks = [Fallback(_title(site.op), site.op.location()) for site in graph.sites if site.kind.is_fallback]
    for fallback in dict.fromkeys(fallbacks):
        if settings.strict:
            raise ShardingError(f"{fallback}. Register a rule for it, or plan without strict.")
        warnings.warn_explicit(
            str(fallback), FallbackWarning, fallback.source.file or module.name, fallback.source.line
        )
    if settings.method == "search":
        options, hubs = search(graph, mesh, hardware)
    else:
        options, hubs = propagate(graph, mesh, *settings.method.split(":")[1:]), {}
    chosen = choices(graph, options, hubs, hardware)
    ports = (
        [(v.type, chosen.made[v]) for v in body.args],
        [(v.type, s) for v, s in zip(body.returns, chosen.results, strict=True)],
    )
    return Plan(partition(program, chosen, mesh, hardware), settings, *ports, donated, fallbacks)


def _title(op: Op) -> str:
    return f"the custom call {op.attr('call_target_name')}" if op.name == "stablehlo.custom_call" else op.name
