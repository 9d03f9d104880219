"""From a compiled program to the facts that users see. Every figure is read off its one timeline."""

from __future__ import annotations

import linecache
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import cached_property
from itertools import pairwise

from shardwright.core.compilation import Compilation
from shardwright.core.cost.memory import LiveBuffer
from shardwright.core.cost.timeline import Event
from shardwright.core.ir import Op, Type, Value, traits
from shardwright.core.partitioner.cause import cause_of
from shardwright.core.rules import rules_for
from shardwright.core.sharding import Sharding
from shardwright.report.facts import (
    Collective,
    Cost,
    Details,
    Fallback,
    Held,
    Label,
    MemoryPoint,
    Pipeline,
    Rewrite,
    SourceLine,
    Streams,
    Tensor,
)
from shardwright.report.layers import common_text, for_each_time, layer_pattern
from shardwright.report.names import BoundaryNames, axes_text, file_and_line, op_title
from shardwright.report.pipelines import find_pipelines
from shardwright.report.reasons import Reasons
from shardwright.report.rewrites import find_rewrites
from shardwright.report.streams import lay_out

_CURVE_POINTS = 600  # about as many as the page has room to draw
_CONTEXT_LINES = 2  # of source, around each line that costs something
_LINE_LENGTH = 200

_Line = tuple[str, int]  # a file, and a number in it


def fallback_of(op: Op) -> Fallback:
    name = f"the custom call {op.attr('call_target_name')}" if op.name == "stablehlo.custom_call" else op.name
    rules = rules_for(op)
    return Fallback(name, op.location(), rules[0].fallback) if rules else Fallback(name, op.location())


def _whole_seconds(collective: Event) -> float:
    """Its time on the link, and that of the copies that it needs. Those are kernels, and so always exposed."""
    return collective.compute_s + collective.memory_s + collective.transfer_s


def _exposed_seconds(collective: Event) -> float:
    """Sums of waits are rounded, and must not come out above the whole."""
    return min(collective.seconds, _whole_seconds(collective))


class _Tensors:
    """Gives numbers to tensors. The like tensors of repeated layers get the same."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._members: list[tuple[set[str], Type, Sequence[Sharding]]] = []

    def add(self, name: str, type: Type, shardings: Sequence[Sharding]) -> int:
        number = self._numbers.setdefault((layer_pattern(name), type, *shardings), len(self._members))
        if number == len(self._members):
            self._members.append((set(), type, shardings))
        names, _, _ = self._members[number]
        names.add(name)
        return number

    def finish(self) -> list[Tensor]:
        return [
            Tensor(common_text(names), str(type), list(map(str, shardings))) for names, type, shardings in self._members
        ]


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
    def rewrites(self) -> list[Rewrite]:
        return find_rewrites(self._compilation)

    @cached_property
    def pipelines(self) -> list[Pipeline]:
        return find_pipelines(self._compilation.job.program.body)

    @cached_property
    def cost(self) -> Cost:
        return Cost(
            seconds=self._timeline.seconds,
            bytes=self._timeline.received_bytes,
            flops=self._timeline.flops,
            peak_memory=self._timeline.memory.peak,
            gap=self._compilation.assignment.gap,
            transfer_seconds=sum(_whole_seconds(event) for event, _ in self._timeline.collectives),
            exposed_seconds=sum(_exposed_seconds(event) for event, _ in self._timeline.collectives),
        )

    @cached_property
    def collectives(self) -> list[Collective]:
        collectives = []
        # A prefetched reshard is written twice, before its loop and in it.
        steps = Counter((cause_of(event.op).reshard, event.repeats) for event, _ in self._timeline.collectives)
        for event, transfer in self._timeline.collectives:
            cause = cause_of(event.op)
            reason = self.reasons.explain(cause, transfer.axes)
            own_steps = steps[cause.reshard, event.repeats]
            if cause.reshard and own_steps > 1 and cause.merged == 1:
                reason = f"One of {own_steps} steps: {reason}"
            collective = Collective(
                kind=transfer.kind,
                axes=tuple(axis.name if axis.size == axis.full else str(axis) for axis in transfer.axes),
                bytes=event.received_bytes,
                seconds=_whole_seconds(event),
                trips=event.trips,
                source=self.reasons.source(cause),
                reason=for_each_time(reason) if event.trips > 1 else reason,
                exposed_seconds=_exposed_seconds(event),
            )
            collectives.append(collective)
        return collectives

    @property
    def collective_runs(self) -> int:
        """The trips of all `collectives`, without the work of finding their reasons."""
        return sum(event.trips for event, _ in self._timeline.collectives)

    @cached_property
    def streams(self) -> Streams:
        return lay_out(self._timeline.events, self._label_of)

    def _label_of(self, event: Event) -> Label:
        cause = cause_of(event.op)
        if event.transfer:
            name = f"{event.transfer.kind} over {axes_text(event.transfer.axes)}"
        else:
            name = op_title(event.op)
        return Label(name, self.reasons.source(cause))

    @cached_property
    def alive(self) -> list[Held]:
        """What is held at the peak, largest first, with the like values of repeated layers in one row.

        The rows add up to the peak.
        """
        argument_names = dict(zip(self._compilation.program.body.args, self._names.arguments, strict=True))
        groups: dict[tuple[str, Type], list[str]] = defaultdict(list)
        for buffer in self._timeline.memory.alive:
            name = argument_names.get(buffer.value) or self._name_of(buffer)
            groups[layer_pattern(name), buffer.value.type].append(name)
        rows = []
        for (_, type), names in groups.items():
            what = f"{len(names)} x {type}" if len(names) > 1 else str(type)
            rows.append(Held(len(names) * type.bytes, f"{what}: {common_text(names)}"))
        if overhead := self._timeline.memory.overhead:
            rows.append(Held(overhead, "the back end's own: an op's scratch space, and gaps between buffers"))
        reused = sum(row.bytes for row in rows) - self._timeline.memory.peak
        if reused >= 1:
            rows.append(Held(-reused, "counted twice above: the op at the peak writes over what it has read"))
        return sorted(rows, key=lambda row: -row.bytes)

    def _name_of(self, buffer: LiveBuffer) -> str:
        assert buffer.op
        cause = cause_of(buffer.op)
        if cause.reshard:
            return f"a resharded copy of {self.reasons.short_name(cause.reshard.value)}"
        if cause.op and self.reasons.source_of(cause.op).file:
            return self.reasons.describe_op(cause.op)
        return f"the {op_title(cause.op or buffer.op)} at {file_and_line(self.reasons.source(cause))}"

    @cached_property
    def details(self) -> Details:
        tensors = _Tensors()
        names = [*self._names.arguments, *self._names.results]
        for name, port in zip(names, self._compilation.arguments + self._compilation.results, strict=True):
            tensors.add(name, port.type, [port.sharding])
        moved = self._add_moved_tensors(tensors)
        by_line = self._add_tensors_of_lines(tensors)
        lines = self._lines(by_line)
        bounds = self._curve_bounds()
        moments = [bisect_right(bounds, event.position) - 1 for event, _ in self._timeline.collectives]
        return Details(
            alive=self.alive,
            tensors=tensors.finish(),
            moved=moved,
            times=[moment / (len(bounds) - 1) for moment in moments],
            curve=self._curve(bounds),
            lines=lines,
            line_tensors=[sorted(by_line.get((line.file, line.line), ())) for line in lines],
        )

    def _add_moved_tensors(self, tensors: _Tensors) -> list[int]:
        """For each collective, the number of its tensor, or -1."""
        numbers = []
        for event, transfer in self._timeline.collectives:
            subject = self.reasons.subject(cause_of(event.op), transfer.axes)
            if subject:
                value, shardings = subject
                numbers.append(tensors.add(self.reasons.name(value), value.type, shardings))
            else:
                numbers.append(-1)
        return numbers

    def _add_tensors_of_lines(self, tensors: _Tensors) -> dict[_Line, set[int]]:
        """For each line, the numbers of the tensors that it makes, and of the arguments that it reads."""
        shardings = self._compilation.decisions.shardings
        arguments = set(self._compilation.job.program.body.args)
        by_line: dict[_Line, set[int]] = defaultdict(set)
        for site in self._compilation.graph.sites:
            op = site.op
            source = self.reasons.source_of(op)
            if not source.file:
                continue
            values: list[Value] = [value for value in op.operands if value in arguments]
            if op.name not in traits.BROADCASTS:
                values += op.results[:1] if op.name == "sw.copy" else op.results
            for value in values:
                if value.rank or value.type.is_tensor:
                    number = tensors.add(self.reasons.name(value), value.type, [shardings[value]])
                    by_line[source.file, source.line].add(number)
        return by_line

    def _curve_bounds(self) -> list[int]:
        """The positions that cut the program into equal stretches, with both of its ends."""
        length = len(self._compilation.program.body.ops)
        stretches = min(length, _CURVE_POINTS)
        return [0, *(length * (i + 1) // stretches for i in range(stretches))]

    def _curve(self, bounds: Sequence[int]) -> list[MemoryPoint]:
        """A point for each stretch."""
        ops = self._compilation.program.body.ops
        held = self._timeline.memory.curve
        points = []
        for start, end in pairwise(bounds):
            position = max(range(start, end), key=held.__getitem__)
            source = self.reasons.source(cause_of(ops[position]))
            points.append(MemoryPoint(held[position], source.file, source.line))
        return points

    def _lines(self, with_tensors: Iterable[_Line]) -> list[SourceLine]:
        """Each line that has an op or a tensor, and the lines near those."""
        computing: dict[_Line, float] = defaultdict(float, dict.fromkeys(with_tensors, 0.0))
        for event in self._timeline.events:
            source = self.reasons.source(cause_of(event.op))
            computing[source.file, source.line] += 0 if event.transfer else event.seconds
        around = range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)
        shown = {(file, line + offset) for file, line in computing if file for offset in around}
        lines = []
        for file, line in sorted(shown | computing.keys()):
            text = linecache.getline(file, line)
            if text or (file, line) in computing:
                lines.append(SourceLine(file, line, text.rstrip()[:_LINE_LENGTH], computing.get((file, line), 0.0)))
        return lines
