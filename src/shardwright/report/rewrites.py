"""What was done to make a program fit, by source line.

The program for one device is compared with what it was before, so the user's own checkpoints do not show. Bytes and
time are taken to be spread evenly over the devices.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from shardwright.core.compilation import Compilation
from shardwright.core.cost.kernels import KernelCosts
from shardwright.core.cost.memory import Residence, memory_profile
from shardwright.core.fit.blocks import BLOCKS
from shardwright.core.fit.ops import RECOMPUTED_SCOPE, OpFacts
from shardwright.core.ir import Op, Region, Source, Value, traits
from shardwright.core.ir.loops import SCANNED, TRIPS, WRITES_SLICE, body_of
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.report.facts import Rewrite

# Flops that differ by less than this factor are the same work, counted in another order.
_SAME_WORK = 1.001


@dataclass
class _Usage:
    """What one line takes, on one device."""

    bytes: float = 0.0  # at the peak
    seconds: float = 0.0
    recomputed_flops: float = 0.0
    blocks: int = 1


def find_rewrites(compilation: Compilation) -> list[Rewrite]:
    """The greatest saving first, and last one entry for all lines that are as they were written."""
    job = compilation.job
    if job.unfitted is None:
        return []
    facts = OpFacts(job.options.machine.hardware)
    before = _usage_by_line(job.unfitted.body, compilation.graph.residence, facts)
    after = _usage_by_line((job.unstaged or job.program).body, compilation.graph.residence, facts)
    devices = job.options.machine.mesh.size
    rewritten = []
    others = []
    for line in sorted(before.keys() | after.keys()):
        old = before[line]
        new = after[line]
        rewrite = Rewrite(
            source=line,
            recomputed=new.recomputed_flops > _SAME_WORK * old.recomputed_flops,
            blocks=new.blocks,
            bytes=(old.bytes - new.bytes) / devices,
            seconds=(new.seconds - old.seconds) / devices,
        )
        if rewrite.recomputed or rewrite.blocks > 1:
            rewritten.append(rewrite)
        else:
            others.append(rewrite)
    rest = Rewrite(Source(), False, 1, sum(other.bytes for other in others), sum(other.seconds for other in others))
    return [*sorted(rewritten, key=lambda rewrite: -rewrite.bytes), rest]


def _usage_by_line(body: Region, residence: Residence, facts: OpFacts) -> dict[Source, _Usage]:
    usage: dict[Source, _Usage] = defaultdict(_Usage)
    _add_work(usage, body, facts, trips=1, blocks=1)
    producers = {value: op for op in body.walk() for value in op.results}
    for buffer in memory_profile(body, residence, KernelCosts(facts.hardware)).alive:
        if buffer.op:
            maker = _maker_of(buffer.value, producers)
            usage[_line_of(maker.location())].bytes += buffer.value.type.bytes
    return usage


def _add_work(usage: dict[Source, _Usage], region: Region, facts: OpFacts, trips: int, blocks: int) -> None:
    for op in region.ops:
        if op.name in CONTROL_FLOW:
            own_trips = op.attr(TRIPS, 1)
            for inner in op.regions:
                _add_work(usage, inner, facts, trips * own_trips, blocks * own_trips if op.attr(BLOCKS) else blocks)
            continue
        source = op.location()
        line = usage[_line_of(source)]
        line.seconds += trips * facts.seconds(op)
        if all(value.known is not None for value in op.results):
            continue
        line.blocks = max(line.blocks, blocks)
        if RECOMPUTED_SCOPE in source.scope and (rule := facts.rule(op)):
            line.recomputed_flops += trips * rule.flops


def _line_of(source: Source) -> Source:
    return source._replace(scope="")


def _maker_of(value: Value, producers: dict[Value, Op]) -> Op:
    """The op that computes the elements. For what a scan stacks or adds up, that is an op in its body."""
    op = producers[value]
    while (origin := _copied_from(op, value)) in producers:
        value = origin
        op = producers[value]
    return op


def _copied_from(op: Op, result: Value) -> Value | None:
    if op.name == "sw.scan":
        return body_of(op).returns[op.results.index(result)]
    if op.attr(SCANNED) == WRITES_SLICE:
        return op.operands[1]
    if op.name in traits.COPIES_ELEMENTS and len(op.operands) == len(op.results):
        return op.operands[op.results.index(result)]
    return None
