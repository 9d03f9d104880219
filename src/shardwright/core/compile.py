"""The way from a program to a per-device program that fits the memory limit."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shardwright.api.boundary import tied
from shardwright.api.draft import Draft
from shardwright.api.settings import Settings
from shardwright.core.cost.memory import profile
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Program, Source
from shardwright.core.planner.decisions import Picks
from shardwright.core.planner.graph import Graph
from shardwright.core.planner.propagate import propagate
from shardwright.core.planner.search import Search
from shardwright.core.sharding import Constraint, Mesh
from shardwright.core.system.progress import progress
from shardwright.jax_runtime.convention import Convention
from shardwright.report.explain import held_rows
from shardwright.report.facts import Fallback
from shardwright.report.names import title
from shardwright.report.tables import printable
from shardwright.report.units import size
from shardwright.stablehlo.device import tile_type


class Caller(NamedTuple):
    """How the user sees the boundary: the leaves' names and trees. `constants` are passed ahead of the arguments."""

    arguments: Sequence[str]
    results: Sequence[str]
    constants: Sequence[Any] = ()
    in_tree: Callable[[list[Any]], Any] = tuple
    out_tree: Callable[[list[Any]], Any] = tuple
    home: Source = Source()  # the line of the function itself
    convention: Convention = Convention()


_ATTEMPTS = 6
_CLOSE = 0.05  # A plan that leaves less than this share of the limit is not worth another search.
_LARGE = 3000  # Past so many sites, a search whose result would probably be thrown away is left out.


class Job:
    """A program with its boundary, ready to be planned. `alike` pairs arguments with results that get one sharding."""

    def __init__(
        self,
        program: Program,
        ins: Sequence[Constraint],
        outs: Sequence[Constraint],
        donated: Sequence[int],
        settings: Settings,
        caller: Caller,
        alike: dict[int, int] | None = None,
    ) -> None:
        if stray := [i for i in donated if i not in range(len(ins))]:
            raise ShardingError(f"Argument {stray[0]} is donated, but the program has {len(ins)}. Count them from 0.")
        self.program, self.ins, self.outs, self.settings = program, ins, outs, settings
        self.donated, body = sorted(set(donated)), program.body
        self.caller, boundary = (
            caller,
            tied(ins, outs, [v.type for v in body.args], [v.type for v in body.returns], self.donated),
        )
        more = {i: r for i, r in (alike or {}).items() if i not in boundary.ties and r not in boundary.ties.values()}
        self.from_host = caller.convention.from_host
        self.graph = Graph(body, boundary._replace(ties=boundary.ties | more, kept=more, from_host=self.from_host))
        self.fallbacks = [Fallback(_title(s.op), s.op.location()) for s in self.graph.sites if s.kind.is_fallback]

    def on(self, mesh: Mesh) -> Job:
        """The same program on another mesh, with a boundary that is left to the planner."""
        if tied_to := next((op for op in self.program.body.walk() if _names_mesh(op)), None):
            raise ShardingError(
                f"{tied_to.location()}: the {title(tied_to)} belongs to one mesh. Leave it out to try others."
            )
        ins, outs = ([Constraint.free(mesh, len(c.sharding.dims)) for c in side] for side in (self.ins, self.outs))
        return Job(self.program, ins, outs, self.donated, replace(self.settings, given_mesh=mesh), self.caller)

    def plan(self) -> Draft:
        settings, limit = self.settings, self.settings.limit
        with progress(f"Planning {printable(self.program.name)} on {printable(settings.mesh)}") as say:
            tried = list(self._attempts(say))
        if fitting := [plan for plan in tried if limit is None or plan.profile.peak <= limit]:
            return fitting[0] if len(fitting) == 1 else min(fitting, key=lambda plan: plan.cost.seconds)
        raise DoesNotFit(min(tried, key=lambda plan: plan.profile.peak), limit or 0)

    def _attempts(self, say: Callable[[str], None]) -> Iterator[Draft]:
        settings, limit, large = self.settings, self.settings.limit, len(self.graph.sites) > _LARGE
        if settings.method != "search":
            yield self._paced_if_tight(Picks(propagate(self.graph, settings.mesh, *settings.method.split(":")[1:])))
            return
        search = Search(self.graph, settings.mesh, settings.hardware, say)
        if not (limit and large and self._may_bind(limit)):
            yield (plan := self._paced_if_tight(search.free()))
            if limit is None or plan.profile.peak <= limit:
                return
        # The solver counts memory more coarsely than the finished program does, so correct its limit by the miss.
        assert limit
        target, close = limit, _CLOSE * (3 if large else 1)
        for attempt in range(_ATTEMPTS):
            picks = search.within(target)
            say("writing the per-device program")
            yield (plan := self._paced_if_tight(picks) if picks.peak < limit / 2 else Draft(self, picks, paced=True))
            spare = limit - plan.profile.peak
            if spare < 0 and (target > limit or picks.peak > target * (1 + _CLOSE)):
                return
            if spare < 0:
                target = picks.peak + spare - limit * 0.01 * 2**attempt
            elif attempt or spare < close * limit or picks.peak < target * (1 - _CLOSE):
                return
            else:
                target = picks.peak + 0.6 * spare

    def _may_bind(self, limit: float) -> bool:
        """Whether the limit is passed if the arguments are split no more than promised, and all else evenly."""
        body, host = self.program.body, self.graph.host
        whole = profile(body, self.graph.replaced, host).peak
        held = [(v.type, c.sharding) for v, c in zip(body.args, self.ins, strict=True) if v not in host]
        promised = sum(tile_type(type, sharding).bytes for type, sharding in held)
        return promised + (whole - sum(type.bytes for type, _ in held)) / self.settings.mesh.size > limit

    def _paced_if_tight(self, picks: Picks) -> Draft:
        """Left alone, the back end may run every gather at the start."""
        plan, limit = Draft(self, picks), self.settings.limit
        if limit is None or plan.profile.peak > limit:
            return plan
        gathered = sum(op.result.type.bytes for op in plan.program.body.walk() if op.name == "sw.all_gather")
        return plan if plan.profile.peak + gathered <= limit else Draft(self, picks, paced=True)


class DoesNotFit(ShardingError):
    def __init__(self, plan: Draft, limit: float) -> None:
        self.peak, self.job = plan.profile.peak, plan.job
        rows = "\n".join(held_rows(plan.alive, 6))
        super().__init__(
            f"No plan was found that fits in {size(limit)} a device. The least peak found is {size(self.peak)}, and "
            f"the largest values alive at that point are:\n\n{rows}\n\n"
            "Raise memory_limit, add devices, leave more shardings to sw.AUTO, donate arguments, or use jax.checkpoint."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardingError, self.args


def _title(op: Op) -> str:
    return f"the custom call {op.attr('call_target_name')}" if op.name == "stablehlo.custom_call" else op.name


def _names_mesh(op: Op) -> bool:
    return bool(op.attr("constraint") or op.attr("sw.hosted")) or op.name == "sdy.manual_computation"
