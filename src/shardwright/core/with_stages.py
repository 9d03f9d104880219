"""Plan a program again as a pipeline, where its plan waits for an axis longer than the bubble would take."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from shardwright.core.compilation import TIME_TOLERANCE, Compilation, OverLimit, closest_of
from shardwright.core.compile import Driver, Observer
from shardwright.core.cost import prices
from shardwright.core.fit.cuts import Cutter
from shardwright.core.fit.ops import OpFacts, bytes_of
from shardwright.core.fitting import Quiet, compile_to_fit, fit
from shardwright.core.ir import Region
from shardwright.core.ir.loops import Scan
from shardwright.core.job import Job
from shardwright.core.sharding import Axis, count
from shardwright.core.stages.fitter import StagedFitter
from shardwright.core.stages.reroll import reroll
from shardwright.core.stages.stager import Pipelines, Stager, Staging

# A plan that wastes less than this share of its time is left as it is.
_TOLERATED_WASTE = 0.03
_AXES_TRIED = 2


def compile_with_stages(job: Job, observer: Observer | None = None) -> Compilation:
    """The quickest per-device program that was found to fit the memory limit, with stages or without."""
    observer = observer or Observer()
    best = closest_of(partial(compile_to_fit, job, observer))
    if _may_gain(best):
        best = _Search(best, Quiet(observer, "in stages")).best()
    if not best.fits:
        raise OverLimit(best)
    return best


def layers_worth_staging(plan: Compilation) -> int:
    """The trips of its longest loop over layers, if it is a pipeline or might gain by one. Otherwise 0."""
    return _Search(plan, Observer()).layers if plan.job.unstaged or _may_gain(plan) else 0


def _may_gain(plan: Compilation) -> bool:
    options = plan.job.options
    if not options.stages or options.traversal or not plan.job.dialect.stage_builder or options.machine.mesh.size == 1:
        return False
    wasted_s = plan.timeline.exposed_seconds + _repeated_seconds(plan)
    return not plan.fits or wasted_s > _TOLERATED_WASTE * plan.timeline.seconds


def _repeated_seconds(plan: Compilation) -> float:
    """The time of what several devices compute alike, as they do where a link is too slow to split the work."""
    timeline = plan.timeline
    needed = (
        sum(site.trips * site.kind.rules[0].flops for site in plan.graph.sites) / plan.job.options.machine.mesh.size
    )
    return (timeline.seconds - timeline.exposed_seconds) * max(1 - needed / timeline.flops, 0) if timeline.flops else 0


class _Search:
    """`flat` is the best plan without stages."""

    def __init__(self, flat: Compilation, observer: Observer) -> None:
        job = flat.job.as_written
        assert job.dialect.stage_builder
        self._flat = flat
        self._repeated_s = _repeated_seconds(flat)
        self._written = job.program
        self._observer = observer
        self._machine = job.options.machine
        self._builder = job.dialect.stage_builder()
        self._facts = OpFacts(self._machine.hardware)
        self._cutter = Cutter(self._facts, self._builder, job.block_tiles)
        fewest_stages = min(axis.size for axis in self._machine.mesh.axes)
        body = reroll(job.program.body, fewest_stages, self._facts, self._builder)
        self._job = replace(job, program=job.program.with_body(body))
        self._stager = self._stager_of(body)
        # Layers that are raised to a scan copy what they save into its stacks, and out again.
        stacked = [out.carry.result for op in body.ops if op.name == "sw.scan" for out in Scan.of(op).outputs]
        copied = 0 if body is job.program.body else 4 * bytes_of(stacked) / self._machine.mesh.size
        self._stacking_s = prices.memory_seconds(self._machine.hardware, copied)

    @property
    def layers(self) -> int:
        return self._stager.most_layers

    def best(self) -> Compilation:
        best = self._flat
        for axis in self._axes_by_promise()[:_AXES_TRIED]:
            of_this_axis = None
            for staging, pipelines in self._stagings(axis):
                plan = self._plan(staging, pipelines, best)
                if of_this_axis and not plan.is_better_than(of_this_axis):
                    break
                of_this_axis = plan
            if of_this_axis and of_this_axis.is_better_than(best):
                best = of_this_axis
        return best

    def _axes_by_promise(self) -> list[Axis]:
        """Only the first of those that have one size and lie on the same links."""
        gains = {axis: self._hoped_gain_s(axis, self._stager.choose(Staging(axis))) for axis in self._machine.mesh.axes}
        distinct: dict[tuple[int, prices.Link], Axis] = {}
        for axis in sorted(gains, key=lambda axis: -gains[axis]):
            distinct.setdefault((axis.size, prices.link_over(self._machine.hardware, (axis,))), axis)
        return list(distinct.values())

    def _stager_of(self, body: Region) -> Stager:
        return Stager(body, self._job.boundary.arguments, self._machine, self._cutter, self._facts, self._builder)

    def _hoped_gain_s(self, axis: Axis, pipelines: Pipelines) -> float:
        flat = self._flat
        wasted_s = flat.timeline.exposed_by_axis.get(axis.name, 0.0) + self._repeated_s
        return wasted_s - pipelines.overhead_s - self._stacking_s if pipelines.loops else -flat.timeline.seconds

    def _stagings(self, axis: Axis) -> Iterator[tuple[Staging, Pipelines]]:
        """Microbatches with a row for each device of a stage come first. Then its last axes are left to split more."""
        others = [other for other in self._machine.mesh.axes if other != axis]
        seen = []
        for splitting_rows in reversed(range(len(others) + 1)):
            staging = Staging(axis, count(others[:splitting_rows]))
            pipelines = self._stager.choose(staging)
            is_promising = self._hoped_gain_s(axis, pipelines) > TIME_TOLERANCE * self._flat.timeline.seconds
            if pipelines.loops and pipelines.schedules not in seen and (is_promising or not self._flat.fits):
                seen.append(pipelines.schedules)
                yield staging, pipelines

    def _plan(self, staging: Staging, pipelines: Pipelines, rival: Compilation) -> Compilation:
        """The program is made to fit first, and then staged."""
        fitter = partial(StagedFitter, pipelines=pipelines)
        driver = Driver(replace(self._job, rival_s=rival.timeline.seconds if rival.fits else math.inf), self._observer)
        return closest_of(partial(fit, driver, self._observer, partial(self._compile, staging), fitter))

    def _compile(self, staging: Staging, driver: Driver) -> Compilation:
        job = driver.job
        stager = self._stager if job.unfitted is None else self._stager_of(job.program.body)
        program = job.program.with_body(stager.write(stager.choose(staging)))
        unfitted = job.unfitted and self._written
        unstaged = job.program if unfitted else self._written
        return Driver(replace(job, program=program, unfitted=unfitted, unstaged=unstaged), self._observer).compile()
