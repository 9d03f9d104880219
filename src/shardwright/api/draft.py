"""A per-device program that has just been written, and what can be told of it, each part when asked for."""

from __future__ import annotations

import linecache
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from shardwright.core.cost.host_memory import on_host
from shardwright.core.cost.memory import Profile, profile
from shardwright.core.cost.timeline import Work, work_of
from shardwright.core.ir import Op
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.partitioner.cause import Cause
from shardwright.core.partitioner.partition import partition
from shardwright.core.planner.decisions import Picks, choices
from shardwright.core.schedule.pacing import Pace
from shardwright.report.facts import Collective, Cost, Details, Held, Tensor, pattern
from shardwright.report.names import title
from shardwright.report.reasons import Reasons, place
from shardwright.stablehlo.lowering.nan_bits import with_bits_kept
from shardwright.stablehlo.lowering.outline import outlined
from shardwright.stablehlo.write import write

if TYPE_CHECKING:
    from shardwright.core.compile import Job

_POINTS = 600  # on the memory curve
_CONTEXT = 2  # lines of source around each that costs something


def cause_of(op: Op) -> Cause:
    assert isinstance(op.location, Cause)
    return op.location


class Draft:
    def __init__(self, job: Job, picks: Picks, paced: bool = False) -> None:
        settings, body = job.settings, job.program.body
        self.job, self.picks, self.settings, self.name = job, picks, settings, job.program.name
        self.donated, self.fallbacks = job.donated, job.fallbacks
        self.chosen = chosen = choices(job.graph, picks, settings.hardware)
        self.ins = [(v.type, chosen.made[v]) for v in body.args]
        self.outs = [(v.type, s) for v, s in zip(body.returns, chosen.results, strict=True)]
        pace: Pace | None = None if not paced else "select" if settings.platform == "cpu" else "barrier"
        self.program = partition(job.program, chosen, settings.mesh, settings.hardware, pace)

    def text(self, alone: bool) -> str:
        """A module that stands `alone` records its mesh and its shardings."""
        program = self.program
        if self.settings.platform == "cpu":
            program = replace(program, body=with_bits_kept(program.body))
        return write(outlined(program), self.settings.mesh, (self.ins, self.outs) if alone else None)

    @cached_property
    def unused(self) -> list[int]:
        """The arguments that the program never reads."""
        body = self.program.body
        read = set(replace(body, args=()).captures())
        return [i for i, arg in enumerate(body.args) if arg not in read]

    @cached_property
    def work(self) -> list[Work]:
        return list(work_of(self.program.body, self.settings.hardware))

    @cached_property
    def profile(self) -> Profile:
        body = self.program.body
        host = on_host(body, [body.args[i] for i in self.job.from_host])
        return profile(body, self.job.graph.replaced, host)

    @cached_property
    def cost(self) -> Cost:
        return Cost(
            seconds=sum(work.seconds(self.settings.hardware) for work in self.work),
            bytes=sum(work.trips * work.received for work in self.work),
            flops=sum(work.trips * work.flops for work in self.work),
            peak_memory=self.profile.peak,
            gap=self.picks.gap,
        )

    @cached_property
    def reasons(self) -> Reasons:
        caller = self.job.caller
        return Reasons(
            self.job.graph, self.chosen, self.settings.hardware, caller.arguments, caller.results, caller.home
        )

    @cached_property
    def collectives(self) -> list[Collective]:
        return [
            Collective(
                kind=work.kind,
                axes=tuple(a.name if a.size == a.full else str(a) for a in work.axes),
                bytes=work.trips * work.received,
                seconds=work.seconds(self.settings.hardware),
                trips=work.trips,
                source=self.reasons.source(cause_of(work.op)),
                reason=self.reasons(cause_of(work.op)),
            )
            for work in self.work
            if work.kind
        ]

    @cached_property
    def alive(self) -> list[Held]:
        """What is held at the peak, largest first, with the like values of repeated layers in one row."""
        names, groups = dict(zip(self.program.body.args, self.job.caller.arguments, strict=True)), defaultdict(list)
        for value, op in self.profile.alive:
            if op is None:
                what = names[value]
            elif (cause := cause_of(op)).value:
                what = f"a resharded copy of {self.reasons.name(cause.value).rpartition(' (')[0]}"
            else:
                what = f"the {title(cause.op or op)} at {place(self.reasons.source(cause))}"
            groups[pattern(what), value.type].append(what)
        rows = [
            Held(len(whats) * type.bytes, f"{len(whats)} x {type}: {what}" if whats[1:] else f"{type}: {whats[0]}")
            for (what, type), whats in groups.items()
        ]
        return sorted(rows, key=lambda row: -row.bytes)

    @cached_property
    def details(self) -> Details:
        caller, ops, source = self.job.caller, self.program.body.ops, self.reasons.source
        tensors: dict[tuple[str, ...], int] = {}

        def number(name: str, *rest: object) -> int:
            return tensors.setdefault((pattern(name), *map(str, rest)), len(tensors))

        for name, (type, sharding) in zip([*caller.arguments, *caller.results], self.ins + self.outs, strict=True):
            number(name, type, sharding)
        moving = [work.op for work in self.work if work.kind]
        moved = [
            number(self.reasons.name(c.value), c.value.type, c.source, c.target) if c.value else -1
            for c in map(cause_of, moving)
        ]
        when = {inner: i / len(ops) for i, op in enumerate(ops) for inner in _within(op)}
        parts = np.array_split(np.arange(len(ops)), min(len(ops), _POINTS)) if ops else []
        peaks = [max(part.tolist(), key=self.profile.curve.__getitem__) for part in parts]
        curve = [(self.profile.curve[i], *source(cause_of(ops[i]))[:2]) for i in peaks]
        shown = [Tensor(name, type, shardings) for name, type, *shardings in tensors]
        return Details(self.alive[:40], shown, moved, [when[op] for op in moving], curve, self._lines())

    def _lines(self) -> list[tuple[str, int, str, float]]:
        computing: dict[tuple[str, int], float] = defaultdict(float)
        for work in self.work:
            found = self.reasons.source(cause_of(work.op))
            computing[found.file, found.line] += 0 if work.kind else work.seconds(self.settings.hardware)
        near = {(file, n) for file, line in computing if file for n in range(line - _CONTEXT, line + _CONTEXT + 1)}
        texts = {key: linecache.getline(*key) for key in sorted(near)}
        return [
            (*key, text.rstrip()[:200], computing.get(key, 0.0))
            for key, text in texts.items()
            if text or key in computing
        ]


def _within(op: Op) -> Iterator[Op]:
    yield op
    for region in op.regions if op.name in CONTROL_FLOW else ():
        yield from region.walk()
