"""From a compiled program to the facts that users see. Every figure is read off its one timeline."""

from __future__ import annotations

import linecache
from collections import defaultdict
from functools import cached_property

import numpy as np

from shardwright.core.compile import Compilation
from shardwright.core.cost.memory import LiveBuffer
from shardwright.core.ir import Op, Type
from shardwright.core.partitioner.cause import cause_of
from shardwright.report.facts import (
    Collective,
    Cost,
    Details,
    Fallback,
    Held,
    MemoryPoint,
    SourceLine,
    Tensor,
    layer_pattern,
)
from shardwright.report.names import BoundaryNames, file_and_line, op_title
from shardwright.report.reasons import Reasons

_CURVE_POINTS = 600  # about as many as the page has room to draw
_HELD_ROWS = 40  # that a plan file keeps
_CONTEXT_LINES = 2  # of source, around each line that costs something
_LINE_LENGTH = 200


def fallback_of(op: Op) -> Fallback:
    name = f"the custom call {op.attr('call_target_name')}" if op.name == "stablehlo.custom_call" else op.name
    return Fallback(name, op.location())


class Analysis:
    """Each part is worked out when it is first asked for."""

    def __init__(self, compilation: Compilation, names: BoundaryNames) -> None:
        self._compilation = compilation
        self._timeline = compilation.timeline
        self._names = names

    @cached_property
    def reasons(self) -> Reasons:
        return Reasons(self._compilation, self._names)

    @cached_property
    def fallbacks(self) -> list[Fallback]:
        return list(map(fallback_of, self._compilation.graph.fallbacks))

    @cached_property
    def cost(self) -> Cost:
        return Cost(
            seconds=self._timeline.seconds,
            bytes=self._timeline.received_bytes,
            flops=self._timeline.flops,
            peak_memory=self._timeline.memory.peak,
            gap=self._compilation.assignment.gap,
        )

    @cached_property
    def collectives(self) -> list[Collective]:
        return [
            Collective(
                kind=transfer.kind,
                axes=tuple(axis.name if axis.size == axis.full else str(axis) for axis in transfer.axes),
                bytes=event.received_bytes,
                seconds=event.seconds,
                trips=event.trips,
                source=self.reasons.source(cause_of(event.op)),
                reason=self.reasons.explain(cause_of(event.op)),
            )
            for event, transfer in self._timeline.collectives
        ]

    @cached_property
    def alive(self) -> list[Held]:
        """What is held at the peak, largest first, with the like values of repeated layers in one row."""
        argument_names = dict(zip(self._compilation.program.body.args, self._names.arguments, strict=True))
        groups: dict[tuple[str, Type], list[str]] = defaultdict(list)
        for buffer in self._timeline.memory.alive:
            name = argument_names.get(buffer.value) or self._name_of(buffer)
            groups[layer_pattern(name), buffer.value.type].append(name)
        rows = []
        for (shared_name, type), names in groups.items():
            what = f"{len(names)} x {type}: {shared_name}" if len(names) > 1 else f"{type}: {names[0]}"
            rows.append(Held(len(names) * type.bytes, what))
        return sorted(rows, key=lambda row: -row.bytes)

    def _name_of(self, buffer: LiveBuffer) -> str:
        assert buffer.op
        cause = cause_of(buffer.op)
        if cause.reshard:
            name_without_type = self.reasons.name(cause.reshard.value).rpartition(" (")[0]
            return f"a resharded copy of {name_without_type}"
        return f"the {op_title(cause.op or buffer.op)} at {file_and_line(self.reasons.source(cause))}"

    @cached_property
    def details(self) -> Details:
        tensors, moved = self._tensors()
        length = len(self._compilation.program.body.ops)
        times = [event.position / length for event, _ in self._timeline.collectives]
        return Details(self.alive[:_HELD_ROWS], tensors, moved, times, self._curve(), self._lines())

    def _tensors(self) -> tuple[list[Tensor], list[int]]:
        """Those of the boundary and those that are resharded; and for each collective the number of its own, or -1."""
        numbers: dict[tuple[str, ...], int] = {}

        def number(name: str, *type_and_shardings: object) -> int:
            return numbers.setdefault((layer_pattern(name), *map(str, type_and_shardings)), len(numbers))

        names = [*self._names.arguments, *self._names.results]
        for name, port in zip(names, self._compilation.arguments + self._compilation.results, strict=True):
            number(name, port.type, port.sharding)
        moved = []
        for event, _ in self._timeline.collectives:
            reshard = cause_of(event.op).reshard
            if reshard:
                name = self.reasons.name(reshard.value)
                moved.append(number(name, reshard.value.type, reshard.source, reshard.destination))
            else:
                moved.append(-1)
        return [Tensor(name, type, shardings) for name, type, *shardings in numbers], moved

    def _curve(self) -> list[MemoryPoint]:
        """A point for each of equal stretches of the program."""
        ops = self._compilation.program.body.ops
        held = self._timeline.memory.curve
        points = []
        for stretch in np.array_split(np.arange(len(ops)), min(len(ops), _CURVE_POINTS)) if ops else []:
            position = max(stretch.tolist(), key=held.__getitem__)
            source = self.reasons.source(cause_of(ops[position]))
            points.append(MemoryPoint(held[position], source.file, source.line))
        return points

    def _lines(self) -> list[SourceLine]:
        """Each line that has an op, and the lines near those."""
        computing: dict[tuple[str, int], float] = defaultdict(float)
        for event in self._timeline.events:
            source = self.reasons.source(cause_of(event.op))
            computing[source.file, source.line] += 0 if event.transfer else event.seconds
        around = range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)
        shown = {(file, line + offset) for file, line in computing if file for offset in around}
        lines = []
        for file, line in sorted(shown):
            text = linecache.getline(file, line)
            if text or (file, line) in computing:
                lines.append(SourceLine(file, line, text.rstrip()[:_LINE_LENGTH], computing.get((file, line), 0.0)))
        return lines
