"""Merge small collectives over the same axes into one, so that they pay one latency.

A small collective waits, and so do the light ops that use it, until a heavy op needs one of them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from shardwright.core.cost import prices
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.partitioner.cause import cause_of
from shardwright.core.rules.builder import TileBuilder

_MERGEABLE = {"sw.all_reduce", "sw.reduce_scatter", "sw.all_gather"}
_MAX_BYTES = 1 << 18  # Whatever the latency, larger values are not held back or copied.


def merge_small_collectives(region: Region, builder: TileBuilder) -> Region:
    """A value is small if sending it takes no longer than the latency."""
    if not builder.mesh.axes:
        return region
    link = prices.link_over(builder.machine.hardware, builder.mesh.axes[-1:])
    if not link.latency_s:
        return region
    merger = _Merger(builder.nested(), min(_MAX_BYTES, link.latency_s * link.bytes_per_s))
    for op in region.ops:
        merger.add(op.map_control_flow(lambda inner: merge_small_collectives(inner, builder)))
    merger.flush()
    return region.with_ops(merger.b.ops)


class _Merger:
    def __init__(self, b: TileBuilder, small_bytes: float) -> None:
        self.b = b
        self.small_bytes = small_bytes
        self.waiting: dict[Hashable, list[Op]] = defaultdict(list)  # collectives, in groups that can be merged
        self.behind: list[Op] = []  # the light ops that wait for them
        self.blocked: set[Value] = set()  # the results of both

    def add(self, op: Op) -> None:
        if self.blocked and not self.blocked.isdisjoint(op.inputs):
            if op.name not in CONTROL_FLOW and self._is_light(op) and not op.has_effects:
                self.behind.append(op)
                self.blocked.update(op.results)
                return
            self.flush()
        if op.name in _MERGEABLE and self._is_light(op) and op.result.type.size:
            self.waiting[op.name, op.attr("axes"), op.attr("reduction"), op.result.dtype].append(op)
            self.blocked.update(op.results)
        else:
            self.b.ops.append(op)

    def flush(self) -> None:
        """Write all that waits. Among the ops behind it may be more collectives, which are merged in turn."""
        while self.waiting:
            for group in self.waiting.values():
                self._emit(group)
            behind = self.behind
            self.waiting = defaultdict(list)
            self.behind = []
            self.blocked = set()
            for op in behind:
                self.add(op)

    def _is_light(self, op: Op) -> bool:
        return all(value.type.bytes <= self.small_bytes for value in op.operands + op.results)

    def _emit(self, group: list[Op]) -> None:
        if len(group) == 1:
            self.b.ops += group
            return
        largest = max(group, key=lambda op: op.result.type.size)
        self.b.location = replace(cause_of(largest), merged=len(group))
        self.b.emit_as_one(group)
