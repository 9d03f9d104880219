"""Choose the regions of a per-device program that run in two halves."""

from __future__ import annotations

import math
from collections.abc import Iterator

from shardwright.core.cost.kernels import KernelCosts
from shardwright.core.cost.timeline import estimate
from shardwright.core.fit.builder import FitBuilder
from shardwright.core.fit.cuts import OpCut
from shardwright.core.halves.ahead import with_first_half_ahead
from shardwright.core.halves.cuts import HalfCutter, critical_collectives
from shardwright.core.halves.turns import in_turns, scan_in_turns
from shardwright.core.ir import Op, Region
from shardwright.core.ir.loops import body_of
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
        region = self._halve_inside(region)
        cuts = self._cuts_for(region)
        return in_turns(region, cuts, self._builder) if cuts else region

    def _cuts_for(self, region: Region) -> dict[Op, OpCut]:
        critical = critical_collectives(region, self._kernels.hardware)
        if not critical or sum(critical.values()) < WORTH_HALVES * self._seconds(region):
            return {}
        return self._cutter.best_cuts(region, critical)

    def _halve_inside(self, region: Region) -> Region:
        ops: list[Op] = []
        for op in region.ops:
            versions = [[op], *self._versions_of(op)]
            ops += min(versions, key=self._overlapped_seconds) if len(versions) > 1 else [op]
        return region if ops == list(region.ops) else region.with_ops(ops)

    def _versions_of(self, op: Op) -> Iterator[list[Op]]:
        """Those in halves, of a loop or a branch."""
        is_scan = op.name == "sw.scan"
        halved = op.map_control_flow(self._halve_inside if is_scan else self.halve)
        if halved.regions != op.regions:
            yield [halved]
        if is_scan and (cuts := self._cuts_for(body_of(halved))):
            ops = scan_in_turns(halved, cuts, self._builder)
            yield ops
            if ahead := with_first_half_ahead(ops, self._tiles):
                yield ahead

    def _overlapped_seconds(self, ops: list[Op]) -> float:
        results = tuple(value for op in ops for value in op.results if op.name in CONTROL_FLOW)
        alone = merge_small_collectives(Region((), tuple(ops), results), self._tiles)
        return self._seconds(overlap(alone, self._tiles, [math.inf] * len(alone.ops)))

    def _seconds(self, region: Region) -> float:
        return estimate(region, self._kernels.hardware, kernels=self._kernels).seconds
