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
from shardwright.ir import Op, Program, Value
from shardwright.partitioner.partition import partition
from shardwright.planner.choices import choices
from shardwright.planner.graph import Graph
from shardwright.planner.propagate import propagate
from shardwright.planner.search import search
from shardwright.rewrite import prepare
from shardwright.rules.options import Option
from shardwright.sharding import Constraint, Sharding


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


class Job:
    """A program with its boundary, ready to be planned."""

    def __init__(
        self,
        program: Program,
        ins: Sequence[Constraint],
        outs: Sequence[Constraint],
        donated: Sequence[int],
        settings: Settings,
    ) -> None:
        if stray := [i for i in donated if i not in range(len(ins))]:
            raise ShardingError(f"Argument {stray[0]} is donated, but the program has {len(ins)}. Count them from 0.")
        self.program, self.ins, self.outs, self.settings = program, ins, outs, settings
        self.donated, body = sorted(set(donated)), program.body
        types = [v.type for v in body.args], [v.type for v in body.returns]
        self.graph = Graph(body, tied(ins, outs, *types, self.donated))
        self.fallbacks = [Fallback(_title(s.op), s.op.location()) for s in self.graph.sites if s.kind.is_fallback]

    def plan(self) -> Plan:
        settings = self.settings
        if settings.method == "search":
            return self.built(*search(self.graph, settings.mesh, settings.hardware))
        return self.built(propagate(self.graph, settings.mesh, *settings.method.split(":")[1:]), {})

    def built(self, options: Sequence[Option], hubs: dict[Value, Sharding]) -> Plan:
        settings, body = self.settings, self.program.body
        chosen = choices(self.graph, options, hubs, settings.hardware)
        ins = [(v.type, chosen.made[v]) for v in body.args]
        outs = [(v.type, s) for v, s in zip(body.returns, chosen.results, strict=True)]
        return Plan(partition(self.program, chosen, settings.mesh, settings.hardware), self, chosen, ins, outs)


def make_plan(
    module: Module, ins: Sequence[Constraint], outs: Sequence[Constraint], donated: Sequence[int], settings: Settings
) -> Plan:
    job = Job(prepare(module.functions, module.main, module.name), ins, outs, donated, settings)
    for fallback in dict.fromkeys(job.fallbacks):
        if settings.strict:
            raise ShardingError(f"{fallback}. Give it one with sw.register_rule, or plan without strict.")
        warnings.warn_explicit(
            str(fallback), FallbackWarning, fallback.source.file or module.name, fallback.source.line
        )
    return job.plan()


def _title(op: Op) -> str:
    return f"the custom call {op.attr('call_target_name')}" if op.name == "stablehlo.custom_call" else op.name
