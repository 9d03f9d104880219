"""Propose programs that will fit once they are staged."""

from __future__ import annotations

from typing import Any

from shardwright.core.cost.memory import Residence, memory_profile
from shardwright.core.fit.blocks import BLOCKS
from shardwright.core.fit.fitter import Fitter
from shardwright.core.fit.ops import bytes_of
from shardwright.core.ir import Op, Region
from shardwright.core.ir.loops import TRIPS, body_of
from shardwright.core.stages.stager import Pipelines


class StagedFitter(Fitter):
    """Stacks are spread evenly, as without stages. But of what lives only during a layer, a stage holds one
    microbatch, and not its share of the batch. Without a queue, each holds all that enters and leaves.
    """

    def __init__(self, *args: Any, pipelines: Pipelines) -> None:
        super().__init__(*args)
        self._layers = {schedule.layers for schedule in pipelines.schedules}
        self._share = max(schedule.stages / schedule.microbatches for schedule in pipelines.schedules)
        self._ends_bytes = max(
            (1 if schedule.has_queue else 2 * schedule.stages) * bytes_of(carry.result for carry in loop.travelling)
            for loop, schedule in pipelines.loops.values()
        )

    def held(self, body: Region) -> float:
        curve = memory_profile(body, self._residence, self._kernels).curve
        peak = max(held + self._change_in(op) for held, op in zip(curve, body.ops, strict=True))
        return (peak - self._argument_bytes) / self._machine.mesh.size

    def _change_in(self, op: Op) -> float:
        """Of the bytes that all devices hold while the op runs."""
        if op.name != "sw.scan":
            return 0.0
        if op.attr(TRIPS) not in self._layers or op.attr(BLOCKS):
            return min(filter(None, map(self._change_in, body_of(op).ops)), default=0.0)
        alone = memory_profile(Region((), (op,), op.results), Residence(), self._kernels)
        return self._ends_bytes - (1 - self._share) * (alone.peak - bytes_of(op.results))

    def _without_large_values(self, body: Region, above_bytes: float) -> Region:
        return super()._without_large_values(body, above_bytes / min(self._share, 1))
