"""Merge small collectives over the same axes into one, so that they pay one latency.

A small collective waits, and so do the light ops that use it, until a heavy op needs one of them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field, replace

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


@dataclass
class _Wave:
    """Collectives that wait, in groups that can be merged, and the light ops `behind` them that need no later wave."""

    groups: dict[Hashable, list[Op]] = field(default_factory=lambda: defaultdict(list))
    behind: list[Op] = field(default_factory=list)


class _Merger:
    def __init__(self, b: TileBuilder, small_bytes: float) -> None:
        self.b = b
        self.small_bytes = small_bytes
        self.waves: list[_Wave] = []
        self.waves_before: dict[Value, int] = {}  # for each result of an op that waits, how many waves it takes

    def add(self, op: Op) -> None:
        needed = max([self.waves_before.get(value, 0) for value in op.inputs], default=0) if self.waves else 0
        if needed and (op.name in CONTROL_FLOW or not self._is_light(op) or op.has_effects):
            self.flush()
            needed = 0
        if op.name in _MERGEABLE and self._is_light(op) and op.result.type.size:
            if needed == len(self.waves):
                self.waves.append(_Wave())
            self.waves[needed].groups[op.name, op.attr("axes"), op.attr("reduction"), op.result.dtype].append(op)
            self.waves_before[op.result] = needed + 1
        elif needed:
            self.waves[needed - 1].behind.append(op)
            self.waves_before.update(dict.fromkeys(op.results, needed))
        else:
            self.b.ops.append(op)

    def flush(self) -> None:
        """Write all that waits."""
        for wave in self.waves:
            for group in wave.groups.values():
                self._emit(group)
            self.b.ops += wave.behind
        self.waves = []
        self.waves_before = {}

    def _is_light(self, op: Op) -> bool:
        return all(value.type.bytes <= self.small_bytes for value in op.operands + op.results)

    def _emit(self, group: list[Op]) -> None:
        if len(group) == 1:
            self.b.ops += group
            return
        largest = max(group, key=lambda op: op.result.type.size)
        self.b.location = replace(cause_of(largest), merged=len(group))
        self.b.emit_as_one(group)
