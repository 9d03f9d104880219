"""The cost model: compute, plus memory traffic, plus collectives."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from shardwright.core.ir import Op, Region, Value
from shardwright.core.rules.local import lower
from shardwright.core.rules.options import Option
from shardwright.core.rules.rule import Rule, rules_for
from shardwright.core.sharding import Axes, Mesh, count, tile_size
from shardwright.core.target.hardware import Hardware, link_bytes_per_s, received_bytes
from shardwright.stablehlo.device import COLLECTIVES, WRITTEN_COLLECTIVES, DeviceBuilder, tile_type
from shardwright.stablehlo.rules.ring import OVERLAPS

COPY = 4  # What a transposing copy counts, in passes over the tile: it reads and writes, at half speed.


class Work(NamedTuple):
    """What one op of a per-device program does on each of its `trips`."""

    op: Op
    trips: int
    flops: float
    touched: float  # bytes through memory
    received: float  # bytes over links
    kind: str = ""  # of a collective
    axes: Axes = ()

    def seconds(self, hardware: Hardware) -> float:
        seconds = self.flops / hardware.flops_per_s + self.touched / hardware.memory_bytes_per_s
        if self.kind:
            hidden = self.op.attr(OVERLAPS, 0) / hardware.flops_per_s if hardware.overlap else 0
            seconds += hardware.latency_s + max(self.received / link_bytes_per_s(hardware, self.axes) - hidden, 0)
        return self.trips * seconds


def _touched(rule: Rule, operands: list[float], results: list[float]) -> float:
    return sum(share * size for share, size in zip(rule.reads, operands, strict=False)) + rule.writes * sum(results)


def _copied(op: Op) -> float:
    """Collectives work along the leading dimension. For any other, the tile is copied transposed."""
    larger = max(op.operands + op.results, key=lambda value: value.type.size)
    dims = {op.attr(name, 0) for name in ("dim", "split", "concat")}
    return COPY * larger.type.bytes * sum(math.prod(larger.shape[:dim]) > 1 for dim in dims)


def work_of(
    region: Region, hardware: Hardware, trips: int = 1, seen: dict[Hashable, tuple[float, float]] | None = None
) -> Iterator[Work]:
    """A loop of unknown length counts once, and a `case` as its costliest branch."""
    seen = {} if seen is None else seen
    for op in region.ops:
        if kind := COLLECTIVES.get(op.name) or WRITTEN_COLLECTIVES.get(op.name):
            if axes := op.attr("axes") or op.attr("sw.axes"):
                size, members = sum(v.type.bytes for v in op.operands), op.attr("sw.members") or count(axes)
                yield Work(op, trips, 0, _copied(op), received_bytes(kind, size, members), kind, axes)
        elif op.name == "stablehlo.while":
            for inner in op.regions:
                yield from work_of(inner, hardware, trips * op.attr("sw.trips", 1), seen)
        elif op.name == "stablehlo.case":
            branches = (list(work_of(inner, hardware, trips, seen)) for inner in op.regions)
            yield from max(branches, key=lambda branch: sum(work.seconds(hardware) for work in branch))
        elif op.operands and op.results:
            if (key := op.signature()) not in seen:
                operands, results = ([v.type.bytes for v in values] for values in (op.operands, op.results))
                rule = next(iter(rules_for(op)), None)
                seen[key] = (rule.flops, _touched(rule, operands, results)) if rule else (0, sum(results) / 2)
            yield Work(op, trips, *seen[key], 0)


class OptionCosts:
    """The seconds of an option depend only on how many devices, and over what links, each loop gets."""

    def __init__(self, mesh: Mesh, hardware: Hardware) -> None:
        self.mesh, self.hardware = mesh, hardware
        self._seconds: dict[Hashable, float] = {}
        self._work: dict[Hashable, tuple[float, float]] = {}

    def __call__(self, op: Op, option: Option) -> float:
        moves = option.moves or bool(option.rule.review)
        links = [link_bytes_per_s(self.hardware, axes) for axes in option.placement if axes] if moves else ()
        key = (option.rule, *map(count, option.placement), *links)
        if op.name == "sw.copy" or key not in self._seconds:
            self._seconds[key] = self.price(op, option, moves)
        return self._seconds[key]

    def price(self, op: Op, option: Option, moves: bool) -> float:
        rule, hardware = option.rule, self.hardware
        operands = [tile_type(v.type, s) for v, s in zip(op.operands, option.operands, strict=True)]
        results = [tile_type(v.type, s).bytes for v, s in zip(op.results, option.results, strict=True)]
        touched = _touched(rule, [type.bytes for type in operands], results)
        if not moves:
            share = math.prod(tile_size(loop.size, axes) / loop.size for loop, axes in option.axes.items())
            return rule.flops * share / hardware.flops_per_s + touched / hardware.memory_bytes_per_s
        # What communicates is priced by writing its local program, so that the two cannot disagree. Most of the local
        # ops fuse into one more pass over the result.
        b = DeviceBuilder(self.mesh)
        lower(b, op, option, [Value(type) for type in operands])
        works = work_of(Region((), tuple(b.ops), ()), hardware, 1, self._work)
        seconds = sum(work._replace(touched=0).seconds(hardware) for work in works if work.flops or work.kind)
        return seconds + (touched + sum(results) / 2) / hardware.memory_bytes_per_s
