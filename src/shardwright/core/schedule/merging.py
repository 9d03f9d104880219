"""Merge small collectives over the same axes into one, so that they pay one latency.

A small collective waits, and so do the light ops that use it, until a heavy op needs one of them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from shardwright.core.cost.memory import inputs_of
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.partitioner.cause import Cause
from shardwright.core.sharding import Mesh, count
from shardwright.core.target.hardware import Hardware, link_bytes_per_s
from shardwright.stablehlo.device import DeviceBuilder

_MERGED = {"sw.all_reduce", "sw.reduce_scatter", "sw.all_gather"}
_MOST_BYTES = 1 << 18  # Whatever the latency, larger values are not held back or copied.


def merge_small(region: Region, mesh: Mesh, hardware: Hardware) -> Region:
    if not hardware.latency_s or not mesh.axes:
        return region
    small = min(_MOST_BYTES, hardware.latency_s * link_bytes_per_s(hardware, mesh.axes[-1:]))
    merger = _Merger(DeviceBuilder(mesh), small)
    for op in region.ops:
        merger.add(
            op.with_regions(merge_small(r, mesh, hardware) for r in op.regions) if op.name in CONTROL_FLOW else op
        )
    merger.flush()
    return Region(region.args, tuple(merger.b.ops), region.returns)


class _Merger:
    def __init__(self, b: DeviceBuilder, small: float) -> None:
        self.b, self.small = b, small
        self.waiting: dict[Hashable, list[Op]] = defaultdict(list)
        self.behind: list[Op] = []
        self.blocked: set[Value] = set()

    def _is_light(self, op: Op) -> bool:
        return all(v.type.bytes <= self.small for v in op.operands + op.results)

    def add(self, op: Op) -> None:
        if self.blocked and not self.blocked.isdisjoint(inputs_of(op)):
            if op.name not in CONTROL_FLOW and self._is_light(op) and not op.has_effects:
                self.behind.append(op)
                self.blocked.update(op.results)
                return
            self.flush()
        if op.name in _MERGED and self._is_light(op) and op.result.type.size:
            self.waiting[op.name, op.attr("axes"), op.attr("reduction"), op.result.dtype].append(op)
            self.blocked.update(op.results)
        else:
            self.b.ops.append(op)

    def flush(self) -> None:
        while self.waiting:
            for group in self.waiting.values():
                self._as_one(group) if len(group) > 1 else self.b.ops.extend(group)
            behind, self.waiting, self.behind, self.blocked = self.behind, defaultdict(list), [], set()
            for op in behind:
                self.add(op)

    def _as_one(self, group: Sequence[Op]) -> None:
        """Each operand becomes a row for every member of the group, or one row for all."""
        b, first, n = self.b, max(group, key=lambda op: op.result.type.size), count(group[0].attr("axes"))
        assert isinstance(first.location, Cause)
        b.location, rows = replace(first.location, merged=len(group)), []
        for op in group:
            (x,), dim = op.operands, op.attr("dim")
            if op.name == "sw.reduce_scatter":
                x = b.move_dim(b.reshape(x, (*x.shape[:dim], n, x.shape[dim] // n, *x.shape[dim + 1 :])), dim, 0)
            height = n if op.name == "sw.reduce_scatter" else 1
            rows.append(b.reshape(x, (height, x.type.size // height)))
        joined, start = b.concatenate(rows, 1), 0
        type = joined.type.with_dim(0, n if first.name == "sw.all_gather" else 1)
        (moved,) = b.emit(first.name, (joined,), (type,), first.attrs_with(dim=0) if first.attr("dim") else first.attrs)
        for op, row in zip(group, rows, strict=True):
            part = b.slice(moved, 1, start, start := start + row.shape[1])
            if op.name == "sw.all_gather":
                part = b.move_dim(b.reshape(part, (n, *op.operands[0].shape)), 0, op.attr("dim"))
            b.ops.append(Op("stablehlo.reshape", (part,), op.results, (), (), op.location))
