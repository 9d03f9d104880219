"""Choose schedules for the layer loops of a program, by a rough time. The timeline then judges the result."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardwright.core.cost import prices
from shardwright.core.fit.cuts import Cutter
from shardwright.core.fit.ops import OpFacts, bytes_of
from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.loops import body_of
from shardwright.core.sharding import Axis, Constraint
from shardwright.core.stages.builder import StageBuilder
from shardwright.core.stages.loops import LayerLoop, LoopFinder, with_broadcasts_inside
from shardwright.core.stages.pipeline import in_stages
from shardwright.core.stages.schedule import Schedule
from shardwright.core.target import Machine

# Beyond these, the bubble is under a hundredth, or a tick is too short to be worth its transfer.
_MOST_MICROBATCHES_A_STAGE = 128
_MOST_ROUNDS = 8

# About as many kernels are launched for each matmul: itself, and fusions before and after it.
_KERNELS_FOR_EACH_LONG_ONE = 3

# What a stage stacks goes through a select, which reads the old slice and the new one and writes the result.
_PASSES_OF_A_MASK = 3

# Loops that take less than this share of the time of all layer loops are left as they are.
_NEGLIGIBLE = 0.05


class Staging(NamedTuple):
    """The axis of the stages, and the fewest rows that a microbatch must have for the other axes to split."""

    axis: Axis
    least_rows: int = 1


class Pipelines(NamedTuple):
    """`overhead_s` is roughly what the bubbles and the transfers add to an even spread of the loops' work."""

    loops: dict[Op, tuple[LayerLoop, Schedule]]
    overhead_s: float

    @property
    def schedules(self) -> list[Schedule]:
        return [schedule for _, schedule in self.loops.values()]


class Stager:
    """For one program, which `body` is. `promised` has the constraint on each argument."""

    def __init__(
        self,
        body: Region,
        promised: Sequence[Constraint],
        machine: Machine,
        cutter: Cutter,
        facts: OpFacts,
        builder: StageBuilder,
    ) -> None:
        self._body = with_broadcasts_inside(builder.before_fitting(body))
        self._promised: Mapping[Value, Constraint] = dict(zip(body.args, promised, strict=True))
        self._producers = {value: op for op in self._body.walk() for value in op.results}
        self._machine = machine
        self._builder = builder
        # A forward and a backward scan get one schedule, so that what the first stacks lies where the second reads it.
        self._groups: dict[tuple[int, int], list[tuple[LayerLoop, int]]] = defaultdict(list)
        for loop, runs in LoopFinder(cutter, facts, builder).find(self._body):
            self._groups[loop.layers, loop.rows].append((loop, runs))
        scans = [loop.scan for group in self._groups.values() for loop, _ in group]
        self._scan_seconds = {scan: facts.seconds(scan) for scan in scans}

    @property
    def most_layers(self) -> int:
        return max((layers for layers, _ in self._groups), default=0)

    def choose(self, staging: Staging) -> Pipelines:
        loops = {}
        overhead_s = 0.0
        work = {key: self._even_seconds(group) for key, group in self._groups.items()}
        for (layers, rows), group in self._groups.items():
            is_taken = any(staging.axis.name in loop.constrained_axes for loop, _ in group)
            if is_taken or layers < staging.axis.size or work[layers, rows] < _NEGLIGIBLE * sum(work.values()):
                continue
            seconds = {
                schedule: sum(runs * self._seconds(loop, schedule) for loop, runs in group)
                for schedule in self._schedules(staging, layers, rows)
            }
            best = min(seconds, key=seconds.__getitem__)
            loops.update({loop.scan: (loop, best) for loop, _ in group})
            overhead_s += seconds[best] - work[layers, rows]
        return Pipelines(loops, overhead_s)

    def write(self, pipelines: Pipelines) -> Region:
        return self._builder.after_staging(in_stages(self._body, pipelines.loops, self._machine.mesh, self._builder))

    def _even_seconds(self, group: Sequence[tuple[LayerLoop, int]]) -> float:
        return sum(runs * self._scan_seconds[loop.scan] for loop, runs in group) / self._machine.mesh.size

    def _schedules(self, staging: Staging, layers: int, rows: int) -> Iterator[Schedule]:
        stages = staging.axis.size
        most = min(max(rows // staging.least_rows, 1), _MOST_MICROBATCHES_A_STAGE * stages)
        for microbatches in (count for count in range(1, most + 1) if rows % count == 0):
            for rounds in range(1, min(math.ceil(layers / stages), _MOST_ROUNDS) + 1):
                for lag in (1, 2) if self._machine.hardware.streams > 1 else (1,):
                    schedule = Schedule(staging.axis, layers, microbatches, rounds, lag)
                    if schedule.is_valid:
                        yield schedule

    def _seconds(self, loop: LayerLoop, schedule: Schedule) -> float:
        """The other axes are taken to split everything in a stage evenly, for nothing."""
        hardware = self._machine.hardware
        in_a_stage = self._machine.mesh.size / schedule.stages
        shared_s = max(self._scan_seconds[loop.scan] / loop.layers - loop.fixed_s, 0)
        long_kernels = sum(op.name in traits.OWN_KERNEL for op in body_of(loop.scan).ops)
        launches_s = _KERNELS_FOR_EACH_LONG_ONE * long_kernels * prices.kernel_seconds(hardware, 0, 0)
        written = bytes_of(op.operands[1] for op in loop.writes if op.operands[0] in loop.cut.cuts)
        shared_s += prices.memory_seconds(hardware, _PASSES_OF_A_MASK * written)
        compute_s = schedule.run * ((shared_s / schedule.microbatches + loop.fixed_s) / in_a_stage + launches_s)

        cut = bytes_of(carry.result for carry in loop.travelling if carry.result in loop.cut.cuts)
        plain = bytes_of(carry.result for carry in loop.travelling) - cut
        link = prices.link_over(hardware, (schedule.axis,), "permute")
        sending_s = link.seconds((cut / schedule.microbatches + plain) / in_a_stage)
        queue_s = link.seconds(cut / schedule.microbatches / in_a_stage) if schedule.has_queue else 0.0
        if hardware.streams == 1:
            tick_s = compute_s + sending_s + queue_s
        elif schedule.lag == 1:
            tick_s = max(compute_s, queue_s) + sending_s
        else:
            tick_s = max(compute_s, queue_s + sending_s)

        from_others = (1 - 1 / schedule.stages) / in_a_stage
        gathering_s = prices.link_over(hardware, (schedule.axis,)).seconds(cut * from_others)
        ends_s = 0.0 if schedule.has_queue else 2 * gathering_s
        weights = [op.operands[0] for op in loop.reads if op.operands[0] not in loop.cut.cuts]
        moved = bytes_of(
            stack for stack in weights if schedule.rounds > 1 or not self._can_lie_on(stack, schedule.axis)
        )
        all_to_all = prices.link_over(hardware, (schedule.axis,), "all_to_all")
        return schedule.ticks * tick_s + ends_s + all_to_all.wire_seconds(moved / schedule.stages * from_others)

    def _can_lie_on(self, stack: Value, axis: Axis) -> bool:
        """Whether it is made, element by element, of an argument whose layers may come split over `axis`, or whole."""
        while op := self._producers.get(stack):
            sources = [value for value in op.operands if value.known is None and value.shape == stack.shape]
            if op.name == "sw.scan" or not sources:
                return op.name == "sw.scan"
            stack = sources[0]
        promise = self._promised.get(stack)
        if promise is None or axis not in promise.sharding.axes:
            return True
        return promise.sharding.dims[0][:1] == (axis,)
