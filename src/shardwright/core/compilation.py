"""What the driver gives: a per-device program with all that led to it, and how two of those compare."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shardwright.core.cost.timeline import Timeline, estimate
from shardwright.core.errors import ShardingError
from shardwright.core.ir import Program
from shardwright.core.job import Job
from shardwright.core.passes import Recorder
from shardwright.core.planner.boundary import Port
from shardwright.core.planner.decisions import Assignment, Decisions
from shardwright.core.planner.graph import Graph

# Two timelines that differ by less than this share may run in either order of speed.
TIME_TOLERANCE = 0.01

# A search that leaves more room for overlap finds dearer shardings, so the overlap must gain this share of the time.
_WORTH_MORE_ROOM = 0.03


class GivenUp(NamedTuple):
    seconds: float
    peak_memory: float


@dataclass(frozen=True)
class Compilation:
    """A per-device `program`, and all that led to it. `job` has the one-device program as it was planned.

    `given_up` is the schedule of the same assignment that had the most overlap, if that passed the limit.
    """

    job: Job
    graph: Graph
    assignment: Assignment
    decisions: Decisions
    program: Program
    recorder: Recorder
    given_up: GivenUp | None = None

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

    @property
    def is_out_of_reach(self) -> bool:
        return not self.assignment.times.may_reach(self.job.rival_s)

    @property
    def wanted_peak(self) -> float | None:
        """What the schedule that was given up would have held, if it was clearly quicker than this one."""
        if self.given_up and self.given_up.seconds < self.timeline.seconds * (1 - _WORTH_MORE_ROOM):
            return self.given_up.peak_memory
        return None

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
