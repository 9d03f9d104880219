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
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

from shardwright.core.attempts import Attempts
from shardwright.core.compilation import Compilation, GivenUp, OverLimit
from shardwright.core.cost.host_memory import place_results
from shardwright.core.fit.ops import OpFacts
from shardwright.core.halves.cuts import HalfCutter
from shardwright.core.halves.regions import WORTH_HALVES, Halver
from shardwright.core.ir import Op, Program
from shardwright.core.job import Job
from shardwright.core.partitioner.partition import partition
from shardwright.core.passes import Pass, Recorder
from shardwright.core.planner.decisions import Assignment, Decisions, decide
from shardwright.core.planner.graph import Graph
from shardwright.core.planner.propagate import propagate
from shardwright.core.planner.search import Search
from shardwright.core.schedule.fences import fence
from shardwright.core.schedule.merging import merge_small_collectives
from shardwright.core.schedule.overlap import overlap
from shardwright.core.schedule.pacing import pace
from shardwright.core.schedule.room import Room

_MAX_SCHEDULES = 4  # of one assignment, each with less room for overlap


class Observer:
    """Hears what the driver is doing. This one does nothing about it."""

    def on_progress(self, doing: str) -> None:
        pass

    def on_fallbacks(self, ops: Sequence[Op]) -> None:
        """Before the search, which may be long: the ops that have no rule."""


def compile_job(job: Job, observer: Observer | None = None) -> Compilation:
    """The quickest per-device program that was found to fit the memory limit."""
    return Driver(job, observer).compile()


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
        if self.job.options.traversal:
            best = self._halve(self.finish(self.assign()))
        else:
            best = Attempts(self.job, self.graph, self._search, self.finish, self._halve).best()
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

    def finish(self, assignment: Assignment) -> Compilation:
        """Partition and schedule."""
        self._observer.on_progress("writing the per-device program")
        decisions = self.decide(assignment)
        partitioned = partition(self.job.program, decisions, self._builder)
        self._recorder.record("partition", partitioned)
        return self._schedule(assignment, decisions, partitioned)

    def _halve(self, whole: Compilation) -> Compilation:
        """The same options on two halves of the batch that take turns, if that is quicker."""
        job = self.job
        machine = job.options.machine
        if not (machine.can_overlap and job.dialect.fit_builder and job.options.allowed.blocks) or self.graph.host:
            return whole
        waits = whole.timeline.exposed_seconds > WORTH_HALVES * whole.timeline.seconds
        if not waits or not whole.fits or whole.is_out_of_reach:
            return whole
        self._observer.on_progress("cutting the batch in two")
        builder = job.dialect.fit_builder()
        cutter = HalfCutter(OpFacts(machine.hardware), builder, job.block_tiles)
        partitioned = partition(job.program, whole.decisions, self._builder)
        halving = Pass.on_main("halves", Halver(cutter, builder, self._builder).halve)
        program = self._recorder.run([halving], partitioned)
        if program.body is partitioned.body:
            return whole
        halved = self._schedule(whole.assignment, whole.decisions, program)
        return halved if halved.is_better_than(whole) else whole

    def _schedule(self, assignment: Assignment, decisions: Decisions, partitioned: Program) -> Compilation:
        """Gathers are paced where the limit could be passed otherwise, or a copy be merged with its original."""
        is_near_the_limit = self._limit is not None and assignment.peak >= self._limit / 2
        must_pace = is_near_the_limit or self.job.unfitted is not None
        builder = self._builder
        pacing = Pass.on_main("pace", partial(pace, builder=builder))
        merging = Pass.on_main("merge-collectives", partial(merge_small_collectives, builder=builder))

        def schedule(program: Program, *passes: Pass, given_up: GivenUp | None = None) -> Compilation:
            program = self._recorder.run(passes, program)
            return Compilation(self.job, self.graph, assignment, decisions, program, self._recorder, given_up)

        if not builder.machine.can_overlap:
            unpaced = None if must_pace else schedule(partitioned, merging)
            return unpaced if unpaced and not self._needs_pacing(unpaced) else schedule(partitioned, pacing, merging)

        in_order = schedule(partitioned, merging)
        paced = [pacing] if must_pace or self._needs_pacing(in_order) else []
        fenced = [Pass.on_main("fence", partial(fence, builder=builder))] if builder.target.needs_fences else []
        if not in_order.fits and not (only_paced := schedule(in_order.program, *paced)).fits:
            return only_paced
        body = in_order.program.body
        room = None if self._limit is None else Room(body, in_order.timeline.memory.curve, self._limit)
        given_up = None
        peaks: set[float] = set()
        for _ in range(_MAX_SCHEDULES):
            spare = room.spare_bytes if room else [math.inf] * len(body.ops)
            overlapping = Pass.on_main("overlap", partial(overlap, builder=builder, spare_bytes=spare))
            overlapped = schedule(in_order.program, overlapping, *paced, *fenced, given_up=given_up)
            if room is None or overlapped.fits:
                return overlapped
            given_up = given_up or GivenUp(overlapped.timeline.seconds, overlapped.peak_memory)
            # Then it is the fences that take the memory, and no transfer that was moved.
            is_stuck = overlapped.peak_memory in peaks
            peaks.add(overlapped.peak_memory)
            if is_stuck or not room.shrink(overlapped.program.body, overlapped.timeline.memory.curve):
                break
        return schedule(in_order.program, *paced, given_up=given_up)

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
        return Search(self.graph, self._builder, self._observer.on_progress, self.job.rival_s)

    def _needs_pacing(self, unpaced: Compilation) -> bool:
        """Left alone, the back end may run every gather at the start."""
        if self._limit is None or unpaced.peak_memory > self._limit:
            return False
        gathered = sum(op.result.type.bytes for op in unpaced.program.body.walk() if op.name == "sw.all_gather")
        return unpaced.peak_memory + gathered > self._limit
