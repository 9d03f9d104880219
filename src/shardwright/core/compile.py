"""The one driver. Every front end runs it, some by way of `core.fitting`. It takes these steps:

rewrite     bring the program into the form that the rules expect
search      choose an option for every op, by cost or by propagation
partition   write the program that each device runs
schedule    merge its small collectives, overlap them with compute, and pace its gathers
estimate    its time, bytes and memory. If the limit is passed or transfers are exposed, search again
lower       make it ready to be written for the target
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from shardwright.core.cost.host_memory import place_results
from shardwright.core.cost.timeline import Timeline, estimate
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Op, Program
from shardwright.core.job import Job
from shardwright.core.partitioner.partition import partition
from shardwright.core.passes import Pass, Recorder
from shardwright.core.planner.boundary import Port
from shardwright.core.planner.decisions import Assignment, Decisions, decide
from shardwright.core.planner.graph import Graph
from shardwright.core.planner.propagate import propagate
from shardwright.core.planner.search import Search
from shardwright.core.rules.builder import padded_tile_type
from shardwright.core.schedule.fences import fence
from shardwright.core.schedule.merging import merge_small_collectives
from shardwright.core.schedule.overlap import overlap
from shardwright.core.schedule.pacing import pace
from shardwright.core.target import Ordering

_MAX_SEARCHES = 6  # under one limit
# The solver's count of memory is off by about this share. A plan that leaves less of the limit is not worth another
# search; in a large program, three times as much.
_MEMORY_TOLERANCE = 0.05
# Two timelines that differ by less than this share may run in either order of speed.
TIME_TOLERANCE = 0.01
# Past so many sites a search takes seconds, so one whose result would probably be thrown away is left out.
_LARGE_PROGRAM = 3000

# On two streams the first search counts this share of the transfers that compute could hide. They are not free, since
# they fill the link. If its plan is exposed for more than these shares of its time, there are further searches.
_HOPED_EXPOSED_SHARE = 0.1
_TOLERATED_EXPOSURE = 0.015
_EXPOSURE_WORTH_WINDOWS = 0.08

_SHARES_OF_SPARE_MEMORY = (1, 0.5, 0.25, 0.0)


class Observer:
    """Hears what the driver is doing. This one does nothing about it."""

    def on_progress(self, doing: str) -> None:
        pass

    def on_fallbacks(self, ops: Sequence[Op]) -> None:
        """Before the search, which may be long: the ops that have no rule."""


@dataclass(frozen=True)
class Compilation:
    """A per-device `program`, and all that led to it. `job` has the one-device program as it was planned."""

    job: Job
    graph: Graph
    assignment: Assignment
    decisions: Decisions
    program: Program
    recorder: Recorder

    @cached_property
    def timeline(self) -> Timeline:
        return estimate(self.program.body, self.job.options.machine.hardware, self.graph.residence)

    @property
    def peak_memory(self) -> float:
        return self.timeline.memory.peak

    @property
    def fits(self) -> bool:
        limit = self.job.options.memory_limit
        return limit is None or self.peak_memory <= limit

    def is_better_than(self, other: Compilation) -> bool:
        """Clearly quicker, if both fit. Otherwise smaller."""
        if self.fits and other.fits:
            return self.timeline.seconds < other.timeline.seconds * (1 - TIME_TOLERANCE)
        return self.peak_memory < other.peak_memory

    @cached_property
    def lowered(self) -> Program:
        return self.recorder.run(self.job.dialect.lowerings(self.job.options.machine.target), self.program)

    @cached_property
    def arguments(self) -> list[Port]:
        return [Port(arg.type, self.decisions.shardings[arg]) for arg in self.job.program.body.args]

    @cached_property
    def results(self) -> list[Port]:
        returns = zip(self.job.program.body.returns, self.decisions.results, strict=True)
        return [Port(value.type, sharding) for value, sharding in returns]


class _Try(NamedTuple):
    search: Search | None  # None for propagation
    if_exposed: float = 0.0  # the share of its time for which the best plan so far must wait for transfers


class OverLimit(ShardingError):
    """Nothing fits the memory limit. `closest` has the least peak that was found."""

    def __init__(self, closest: Compilation) -> None:
        super().__init__(f"No plan fits the memory limit: the least peak is {closest.peak_memory:,.0f} bytes.")
        self.closest = closest


def closest_of(compile: Callable[[], Compilation]) -> Compilation:
    """What `compile` gives, or else what came closest to fitting."""
    try:
        return compile()
    except OverLimit as error:
        return error.closest


def compile_job(job: Job, observer: Observer | None = None) -> Compilation:
    """The quickest per-device program that was found to fit the memory limit."""
    return Driver(job, observer).compile()


def _without_wasteful(attempts: Sequence[Compilation]) -> list[Compilation]:
    """Not those that hold far more than another which is about as quick."""
    quickest = min(attempt.timeline.seconds for attempt in attempts)
    close = [attempt for attempt in attempts if attempt.timeline.seconds <= quickest * (1 + TIME_TOLERANCE)]
    least = min(attempt.peak_memory for attempt in close)
    return [attempt for attempt in close if attempt.peak_memory <= least * (1 + 2 * _MEMORY_TOLERANCE)]


class Driver:
    """The steps of `compile_job`, for those who need only some. Making one runs the rewrites."""

    def __init__(self, job: Job, observer: Observer | None = None) -> None:
        self._observer = observer or Observer()
        self._recorder = Recorder(job.options.debugging, job.program.name)
        self._limit = job.options.memory_limit
        self._builder = job.dialect.builder(job.options.machine)
        self.job = self._rewrite(job)
        self.graph = Graph(self.job.program.body, job.boundary)
        if self._limit is None:
            self.graph.keep_saved_stacks_split()
        self._observer.on_fallbacks(self.graph.fallbacks)

    def compile(self) -> Compilation:
        first, *others = self._searches()
        best = self._best(list(self._attempts(first.search)))
        for retry in others:
            if best.fits and best.timeline.exposed_seconds > retry.if_exposed * best.timeline.seconds:
                search = retry.search and retry.search.starting_from(best.assignment, best.timeline.exposed_by_axis)
                best = self._best([best, *self._attempts(search)])
        if not best.fits:
            raise OverLimit(best)
        return best

    def assign(self) -> Assignment:
        """An option for every site, without regard to memory."""
        traversal = self.job.options.traversal
        return propagate(self.graph, self._builder.mesh, traversal) if traversal else self._search.unlimited()

    def decide(self, assignment: Assignment) -> Decisions:
        decisions = decide(self.graph, assignment, self.job.options.machine)
        name = "propagate" if self.job.options.traversal else "search"
        self._recorder.record(name, self.job.program, decisions.shardings)
        return decisions

    def finish(self, assignment: Assignment, must_pace: bool = False) -> Compilation:
        """Partition and schedule. Gathers are paced where the limit could be passed otherwise, or if they must be."""
        self._observer.on_progress("writing the per-device program")
        must_pace = must_pace or self.job.unfitted is not None  # Or a copy could be merged with its original.
        decisions = self.decide(assignment)
        partitioned = partition(self.job.program, decisions, self._builder)
        self._recorder.record("partition", partitioned)
        builder = self._builder
        pacing = Pass.on_main("pace", partial(pace, builder=builder))
        merging = Pass.on_main("merge-collectives", partial(merge_small_collectives, builder=builder))

        def schedule(program: Program, *passes: Pass) -> Compilation:
            program = self._recorder.run(passes, program)
            return Compilation(self.job, self.graph, assignment, decisions, program, self._recorder)

        if not self._can_overlap:
            unpaced = None if must_pace else schedule(partitioned, merging)
            return unpaced if unpaced and not self._needs_pacing(unpaced) else schedule(partitioned, pacing, merging)

        in_order = schedule(partitioned, merging)
        paced = [pacing] if must_pace or self._needs_pacing(in_order) else []
        fenced = [Pass.on_main("fence", partial(fence, builder=builder))] if builder.target.needs_fences else []
        for spare_bytes in self._room_for_overlap(in_order):
            overlapping = Pass.on_main("overlap", partial(overlap, builder=builder, spare_bytes=spare_bytes))
            overlapped = schedule(in_order.program, overlapping, *paced, *fenced)
            if overlapped.fits:
                return overlapped
        return schedule(in_order.program, *paced)

    @property
    def _can_overlap(self) -> bool:
        machine = self.job.options.machine
        return machine.hardware.streams > 1 and machine.target.ordering is not Ordering.PROGRAM_ORDER

    def _room_for_overlap(self, in_order: Compilation) -> Iterator[float]:
        """The bytes to offer the scheduler, until its program fits. Its own count of them is rough."""
        if self._limit is None:
            yield math.inf
        elif (spare := self._limit - in_order.peak_memory) >= 0:
            yield from (spare * share for share in _SHARES_OF_SPARE_MEMORY)

    def _best(self, attempts: Sequence[Compilation]) -> Compilation:
        """The quickest that fits, or else the one with the least peak."""
        fitting = [attempt for attempt in attempts if attempt.fits]
        if not fitting:
            return min(attempts, key=lambda attempt: attempt.peak_memory)
        if len(fitting) > 1 and self._can_overlap:
            fitting = _without_wasteful(fitting)
        return fitting[0] if len(fitting) == 1 else min(fitting, key=lambda attempt: attempt.timeline.seconds)

    def _searches(self) -> list[_Try]:
        """A search is additive and cannot know what will be hidden. So what is likely is tried first."""
        if self.job.options.traversal:
            return [_Try(None)]
        search = self._search
        if not self._can_overlap:
            return [_Try(search)]
        hopeful = search.with_exposed_share(_HOPED_EXPOSED_SHARE)
        if self._is_large_and_fitted:
            return [_Try(hopeful or search)]
        tries = [_Try(hopeful), _Try(search, _TOLERATED_EXPOSURE)] if hopeful else [_Try(search)]
        if windowed := (hopeful or search).with_windows():
            tries.append(_Try(windowed, _EXPOSURE_WORTH_WINDOWS))
        return tries

    def _rewrite(self, job: Job) -> Job:
        self._recorder.record("input", job.program)
        if job.is_rewritten:
            return job
        boundary = job.boundary
        placing = partial(place_results, host_arguments=boundary.host_arguments, memories=boundary.result_memories)
        program = self._recorder.run([*job.dialect.rewrites, Pass.on_main("place-results", placing)], job.program)
        return replace(job, program=program, is_rewritten=True)

    @cached_property
    def _search(self) -> Search:
        return Search(self.graph, self._builder, self._observer.on_progress)

    @property
    def _is_large(self) -> bool:
        return len(self.graph.sites) > _LARGE_PROGRAM

    @property
    def _is_large_and_fitted(self) -> bool:
        """What it waits for is then decided by memory, and further searches gain little."""
        return self._is_large and self.job.unfitted is not None

    def _needs_pacing(self, unpaced: Compilation) -> bool:
        """Left alone, the back end may run every gather at the start."""
        if self._limit is None or unpaced.peak_memory > self._limit:
            return False
        gathered = sum(op.result.type.bytes for op in unpaced.program.body.walk() if op.name == "sw.all_gather")
        return unpaced.peak_memory + gathered > self._limit

    def _attempts(self, search: Search | None) -> Iterator[Compilation]:
        limit = self._limit
        if search is None:
            yield self.finish(self.assign())
            return
        if limit is None or not self._can_skip_unlimited(search, limit):
            unlimited = self.finish(search.unlimited())
            yield unlimited
            if limit is None or unlimited.peak_memory <= limit:
                return
        # The solver counts memory more coarsely than the estimate does, so its own limit is corrected by each miss.
        solver_limit: float | None = limit
        for attempt in range(_MAX_SEARCHES):
            if solver_limit is None:
                return
            assignment = search.within(solver_limit)
            compilation = self.finish(assignment, must_pace=assignment.peak >= limit / 2)
            yield compilation
            solver_limit = self._corrected_limit(limit, solver_limit, compilation, attempt)

    def _corrected_limit(self, limit: float, solver_limit: float, last: Compilation, attempt: int) -> float | None:
        """The solver's limit for the next search, or None if another search is of no use."""
        counted = last.assignment.peak
        spare = limit - last.peak_memory
        if spare < 0:
            had_fitted_before = solver_limit > limit
            solver_gave_up = counted > solver_limit * (1 + _MEMORY_TOLERANCE)
            if had_fitted_before or solver_gave_up:
                return None
            margin = limit * 0.01 * 2**attempt
            return counted + spare - margin
        is_close = spare < limit * _MEMORY_TOLERANCE * (3 if self._is_large else 1)
        limit_was_idle = counted < solver_limit * (1 - _MEMORY_TOLERANCE)
        if attempt or is_close or limit_was_idle:
            return None
        return counted + 0.6 * spare  # Not all of it, as the solver's count may be off the other way next time.

    def _can_skip_unlimited(self, search: Search, limit: float) -> bool:
        """Whether a search without the limit would take long, and its plan probably pass the limit."""
        if search.starts_under_a_limit or self._is_large_and_fitted:
            return True
        if self._is_large and self._limit_may_bind(limit):
            return True
        if not search.is_slow:
            return False
        machine = self.job.options.machine
        decisions = decide(self.graph, search.first_placement().unlimited(), machine)
        rough = partition(self.job.program, decisions, self._builder)
        return estimate(rough.body, machine.hardware, self.graph.residence).memory.peak > limit

    def _limit_may_bind(self, limit: float) -> bool:
        """Whether it is passed if the arguments are split no more than promised, and all else evenly."""
        body = self.job.program.body
        machine = self.job.options.machine
        on_one_device = estimate(body, machine.hardware, self.graph.residence).memory.peak
        promises = zip(body.args, self.job.boundary.arguments, strict=True)
        arguments = [Port(arg.type, promise.sharding) for arg, promise in promises if arg not in self.graph.host]
        argument_tiles = sum(padded_tile_type(*port).bytes for port in arguments)
        all_else = on_one_device - sum(port.type.bytes for port in arguments)
        return argument_tiles + all_else / machine.mesh.size > limit
