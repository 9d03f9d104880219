"""Step time against memory: plan one program under several limits."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import pairwise

from shardwright.api.planned import DoesNotFit, Planned, plan_job
from shardwright.core.passes import Debugging
from shardwright.core.sharding import count
from shardwright.core.system.collector import without_collection

# Two limits are not told apart if the greater is less than this factor above the other.
_RESOLUTION = 1.05
# Each halves the logarithm of the range in which the least limit lies.
_BISECTIONS = 6


def plan_tradeoff(planned: Planned, points: int) -> list[Planned]:
    """At most `points` plans, from the quickest to the one that holds least. Each holds less and takes longer."""
    explorer = _Explorer(planned)
    explorer.find_least_memory()
    for _ in range(points):
        if len(explorer.frontier) < points:
            explorer.fill_widest_gap()
    frontier = explorer.frontier
    while len(frontier) > points:
        crowded = min(range(1, len(frontier) - 1), key=lambda i: _peak(frontier[i - 1]) / _peak(frontier[i + 1]))
        del frontier[crowded]
    return frontier


def _peak(planned: Planned) -> float:
    return planned.cost.peak_memory


class _Explorer:
    def __init__(self, planned: Planned) -> None:
        self._planned = planned
        self._plans = [planned]
        self._limits: list[float] = []  # that were tried
        if planned.settings.options.memory_limit is not None:
            self._plans.insert(0, self._plan(math.inf))

    @property
    def frontier(self) -> list[Planned]:
        """The plans that no other beats in both time and memory, the quickest first."""
        frontier: list[Planned] = []
        for plan in sorted(self._plans, key=lambda plan: (plan.cost.seconds, _peak(plan))):
            if not frontier or _peak(plan) < _peak(frontier[-1]):
                frontier.append(plan)
        return frontier

    def find_least_memory(self) -> None:
        too_little = max(self._least_argument_bytes(), 1)
        for _ in range(_BISECTIONS):
            enough = min(map(_peak, self._plans))
            if enough < _RESOLUTION * too_little:
                return
            limit = math.sqrt(too_little * enough)
            if not self._try(limit):
                too_little = limit

    def fill_widest_gap(self) -> None:
        peaks = list(map(_peak, self.frontier))
        known = sorted({*peaks, *(limit for limit in self._limits if peaks[-1] < limit < peaks[0])})
        gaps = [(low, high) for low, high in pairwise(known) if high > _RESOLUTION * low > 0]
        if gaps:
            low, high = max(gaps, key=lambda gap: gap[1] / gap[0])
            self._try(math.sqrt(low * high))

    def _try(self, limit: float) -> bool:
        self._limits.append(limit)
        try:
            self._plans.append(self._plan(limit))
        except DoesNotFit:
            return False
        return True

    def _plan(self, limit: float) -> Planned:
        job = self._planned.job_as_written
        options = replace(
            job.options,
            memory_limit=None if limit == math.inf else limit,
            debugging=Debugging(verify=job.options.debugging.verify),
        )
        settings = replace(self._planned.settings, memory_limit=limit, dump_to=None)
        with without_collection():
            return plan_job(replace(job, options=options), settings, self._planned.caller)

    def _least_argument_bytes(self) -> float:
        """On one device, if what the promises leave open is split over all devices."""
        job = self._planned.compilation.job
        total = 0.0
        for i, (arg, promise) in enumerate(zip(job.program.body.args, job.boundary.arguments, strict=True)):
            if i not in job.boundary.host_arguments:
                total += arg.type.bytes / (promise.sharding.mesh.size if promise.open else count(promise.sharding.axes))
        return total
