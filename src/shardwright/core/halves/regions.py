"""Choose the regions of a per-device program that run in two halves."""

from __future__ import annotations

import math

from shardwright.core.cost.kernels import KernelCosts
from shardwright.core.cost.timeline import estimate
from shardwright.core.fit.builder import FitBuilder
from shardwright.core.halves.cuts import HalfCutter, critical_collectives
from shardwright.core.halves.turns import in_turns
from shardwright.core.ir import Op, Region
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.schedule.merging import merge_small_collectives
from shardwright.core.schedule.overlap import overlap

# A region is left whole if the collectives on its critical path take less than this share of its time.
WORTH_HALVES = 0.03


class Halver:
    """`tiles` is the builder of the per-device program, and `builder` writes the halves."""

    def __init__(self, cutter: HalfCutter, builder: FitBuilder, tiles: TileBuilder) -> None:
        self._cutter = cutter
        self._builder = builder
        self._tiles = tiles
        self._kernels = KernelCosts(tiles.machine.hardware)

    def halve(self, region: Region) -> Region:
        """The region itself if nothing in it gains. The main one is judged by whoever schedules the result."""
        ops = [self._halve_inside(op) if op.name in CONTROL_FLOW else op for op in region.ops]
        if ops != list(region.ops):
            region = region.with_ops(ops)
        critical = critical_collectives(region, self._kernels.hardware)
        if not critical or sum(critical.values()) < WORTH_HALVES * self._seconds(region):
            return region
        cuts = self._cutter.best_cuts(region, critical)
        return in_turns(region, cuts, self._builder) if cuts else region

    def _halve_inside(self, op: Op) -> Op:
        halved = op.map_control_flow(self.halve)
        if halved.regions == op.regions:
            return op
        return min(op, halved, key=self._overlapped_seconds)

    def _overlapped_seconds(self, op: Op) -> float:
        alone = merge_small_collectives(Region((), (op,), op.results), self._tiles)
        return self._seconds(overlap(alone, self._tiles, [math.inf]))

    def _seconds(self, region: Region) -> float:
        return estimate(region, self._kernels.hardware, kernels=self._kernels).seconds
