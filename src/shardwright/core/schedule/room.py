"""How many bytes the scheduler may fill at each op of the main function, with what it fetches early or holds late."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from shardwright.core.ir import Op, Region
from shardwright.core.partitioner.cause import cause_of


class Room:
    """At first, all that the limit leaves when the ops of `region` run in order and hold the bytes in `curve`."""

    def __init__(self, region: Region, curve: Sequence[float], limit: float) -> None:
        self.spare_bytes = [max(limit - held, 0) for held in curve]
        self._region = region
        self._limit = limit

    def shrink(self, scheduled: Region, curve: Sequence[float]) -> bool:
        """Where a schedule has passed the limit, as the scheduler counts roughly. False if nothing was left there."""
        excess: dict[Op | None, float] = defaultdict(float)  # by the op of the one-device program
        for op, held in zip(scheduled.ops, curve, strict=True):
            if held > self._limit:
                excess[cause_of(op).op] = max(excess[cause_of(op).op], held - self._limit)
        before = self.spare_bytes
        self.spare_bytes = [
            max(spare / 2 - excess[cause_of(op).op], 0) if cause_of(op).op in excess else spare
            for op, spare in zip(self._region.ops, before, strict=True)
        ]
        return self.spare_bytes != before
