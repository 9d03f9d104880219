"""Plan a program again with rings, where its plan gathers a side of something pairwise, and suffers for it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from shardwright.core.compilation import Compilation, OverLimit, closest_of
from shardwright.core.compile import Driver
from shardwright.core.cost import prices
from shardwright.core.fit.ops import OpFacts
from shardwright.core.fit.rings.candidates import Candidate, find_candidates
from shardwright.core.fit.rings.loop import Ring
from shardwright.core.fit.rings.rewrite import run_in_rings
from shardwright.core.job import Job
from shardwright.core.sharding import count

# A side has a few tensors of one size, such as keys, values and their gradients. Rings are tried if one of them takes
# this share of a limit that binds, or if a step waits for this share of its time while one is gathered.
_WORTHWHILE_MEMORY = 0.02
_WORTHWHILE_WAIT = 0.03


def compile_with_rings(
    driver: Driver, compile: Callable[[Driver], Compilation], driver_for: Callable[[Job], Driver]
) -> Compilation:
    """The quicker of what `compile` makes of the driver's program, and of that program with rings."""
    best = closest_of(partial(compile, driver))
    if job := _job_with_rings(driver, best):
        other = closest_of(partial(compile, driver_for(job)))
        best = other if other.is_better_than(best) else best
    if not best.fits:
        raise OverLimit(best)
    return best


def _job_with_rings(driver: Driver, plan: Compilation) -> Job | None:
    job = driver.job
    options = job.options
    if not job.dialect.ring_builder or not options.allowed.blocks or options.machine.mesh.size == 1:
        return None
    if not (_is_short_of_memory(plan) or _waits(plan, plan.timeline.exposed_seconds)):
        return None
    facts = OpFacts(options.machine.hardware)
    candidates = list(find_candidates(driver.graph, plan.decisions.shardings, facts))
    rings = _rings_for(candidates, plan)
    if not rings:
        return None
    body = run_in_rings(job.program.body, rings, options.allowed.recompute, facts, job.dialect.ring_builder())
    if body is None:
        return None
    return replace(job, program=job.program.with_body(body), unfitted=job.unfitted or job.program)


def _rings_for(candidates: Sequence[Candidate], plan: Compilation) -> dict[tuple[int, ...], Ring]:
    rings = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.bytes):
        if min(candidate.lengths) >= count(candidate.axes) and _suffers_from(plan, candidate):
            ring = Ring(plan.job.options.machine.mesh, candidate.axes)
            rings[candidate.lengths] = rings[candidate.lengths[::-1]] = ring
    return rings


def _suffers_from(plan: Compilation, candidate: Candidate) -> bool:
    """The other axes are taken to split what is gathered."""
    options = plan.job.options
    gathered = candidate.bytes * count(candidate.axes) / options.machine.mesh.size
    if not plan.fits or (_is_short_of_memory(plan) and gathered > _WORTHWHILE_MEMORY * (options.memory_limit or 0)):
        return True
    gathering_s = candidate.runs * prices.link_over(options.machine.hardware, candidate.axes).wire_seconds(gathered)
    exposed_s = max(plan.timeline.exposed_by_axis.get(axis.name, 0.0) for axis in candidate.axes)
    return _waits(plan, min(gathering_s, exposed_s))


def _is_short_of_memory(plan: Compilation) -> bool:
    """Whether the limit has cost it time: by a rewrite, or by transfers that it waits for."""
    if plan.job.unfitted is not None or not plan.fits:
        return True
    return plan.assignment.peak > 0 and plan.timeline.exposed_seconds > _WORTHWHILE_WAIT * plan.timeline.seconds


def _waits(plan: Compilation, seconds: float) -> bool:
    """With one stream, a ring would hide nothing. Nor does it send less, for a link that is full."""
    if plan.graph.is_large and plan.assignment.times.is_link_bound:
        return False
    return plan.job.options.machine.hardware.streams > 1 and seconds > _WORTHWHILE_WAIT * plan.timeline.seconds
