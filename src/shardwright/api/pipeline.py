"""The way from a module that has been read to a plan."""

from __future__ import annotations

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from shardwright.api.boundary import tied
from shardwright.api.plan import Fallback, Plan
from shardwright.api.settings import Settings
from shardwright.errors import FallbackWarning, ShardingError
from shardwright.formats.read import Module
from shardwright.ir import Op, Program
from shardwright.partitioner.pace import Pace
from shardwright.partitioner.partition import partition
from shardwright.planner.choices import Picks, choices
from shardwright.planner.graph import Graph
from shardwright.planner.propagate import propagate
from shardwright.planner.search import Search
from shardwright.progress import progress
from shardwright.report.tables import printable, table
from shardwright.report.units import size
from shardwright.rewrite import prepare
from shardwright.rules.local import tile_type
from shardwright.sharding import Constraint

# What users call the arguments and the results.
Names = tuple[list[str], list[str]]

_ATTEMPTS = 6
_CLOSE = 0.05  # A plan that leaves less than this share of the limit is not worth another search.
_HOPELESS = 0.9  # Arguments that take this share of the limit leave no room to work in.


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
        names: Names | None = None,
    ) -> None:
        if stray := [i for i in donated if i not in range(len(ins))]:
            raise ShardingError(f"Argument {stray[0]} is donated, but the program has {len(ins)}. Count them from 0.")
        self.program, self.ins, self.outs, self.settings = program, ins, outs, settings
        self.donated, body = sorted(set(donated)), program.body
        self.names = names or ([f"argument {i}" for i in range(len(ins))], [f"result {i}" for i in range(len(outs))])
        types = [v.type for v in body.args], [v.type for v in body.returns]
        self.graph = Graph(body, tied(ins, outs, *types, self.donated))
        self.fallbacks = [Fallback(_title(s.op), s.op.location()) for s in self.graph.sites if s.kind.is_fallback]

    def plan(self) -> Plan:
        settings, limit = self.settings, self.settings.limit
        with progress(f"Planning {printable(self.program.name)} on {printable(settings.mesh)}") as say:
            if settings.method == "search":
                search = Search(self.graph, settings.mesh, settings.hardware, say)
                picks = search.free()
            else:
                search, picks = None, Picks(propagate(self.graph, settings.mesh, *settings.method.split(":")[1:]))
            if limit is None:
                return self.built(picks)
            tried = []
            if not search or _least_held(self.graph, picks) < _HOPELESS * limit:
                tried.append(plan := self.built(picks))
                if (peak := plan._profile.peak) <= limit:
                    # Left alone, the back end may run every gather at the start.
                    gathered = sum(w.op.result.type.bytes for w in plan._work if w.op.name == "sw.all_gather")
                    if peak + gathered <= limit:
                        return plan
                    tried = [self.built(picks, paced=True)]
            if search and not (tried and tried[0]._profile.peak <= limit):
                tried += self._squeezed(search, limit, say)
        if fitting := [plan for plan in tried if plan._profile.peak <= limit]:
            return min(fitting, key=lambda plan: plan.cost.seconds)
        raise DoesNotFit(min(tried, key=lambda plan: plan._profile.peak), limit)

    def _squeezed(self, search: Search, limit: float, say: Callable[[str], None]) -> Iterator[Plan]:
        """The solver counts memory more coarsely than the finished program does, so correct its limit by the miss."""
        target, fitted = limit, False
        for attempt in range(_ATTEMPTS):
            picks = search.within(target)
            say("writing the per-device program")
            yield (plan := self.built(picks, paced=True))
            spare = limit - plan._profile.peak
            if fitted or (0 <= spare < _CLOSE * limit) or (spare < 0 and picks.peak > target * (1 + _CLOSE)):
                return
            fitted, last = spare >= 0, target
            target = picks.peak + spare - limit * 0.01 * 2**attempt
            if fitted and (attempt or target < last + _CLOSE * limit):
                return

    def built(self, picks: Picks, paced: bool = False) -> Plan:
        settings, body = self.settings, self.program.body
        chosen = choices(self.graph, picks, settings.hardware)
        ins = [(v.type, chosen.made[v]) for v in body.args]
        outs = [(v.type, s) for v, s in zip(body.returns, chosen.results, strict=True)]
        pace: Pace | None = None if not paced else "select" if settings.platform == "cpu" else "barrier"
        local = partition(self.program, chosen, settings.mesh, settings.hardware, pace)
        return Plan(local, self, picks, chosen, ins, outs)


def _least_held(graph: Graph, picks: Picks) -> float:
    """The arguments' tiles, which are held throughout."""
    return sum(tile_type(v.type, picks.options[graph.makers[v][0]].results[0]).bytes for v in graph.body.args)


class DoesNotFit(ShardingError):
    def __init__(self, plan: Plan, limit: float) -> None:
        self.peak = plan._profile.peak
        rows = [(size(held.bytes), held.what) for held in plan._alive[:6]]
        super().__init__(
            f"No plan was found that fits in {size(limit)} a device. The least peak found is {size(self.peak)}, and "
            f"the largest values alive at that point are:\n\n{table(['bytes>', 'value'], rows)}\n\n"
            "Raise memory_limit, add devices, leave more shardings to sw.AUTO, donate arguments, or use jax.checkpoint."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardingError, self.args


def make_plan(
    module: Module,
    ins: Sequence[Constraint],
    outs: Sequence[Constraint],
    donated: Sequence[int],
    settings: Settings,
    names: Names | None = None,
) -> Plan:
    job = Job(prepare(module.functions, module.main, module.name), ins, outs, donated, settings, names)
    for fallback in dict.fromkeys(job.fallbacks):
        if settings.strict:
            raise ShardingError(f"{fallback}. Give it one with sw.register_rule, or plan without strict.")
        warnings.warn_explicit(
            str(fallback), FallbackWarning, fallback.source.file or module.name, fallback.source.line
        )
    return job.plan()


def _title(op: Op) -> str:
    return f"the custom call {op.attr('call_target_name')}" if op.name == "stablehlo.custom_call" else op.name
