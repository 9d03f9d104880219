"""Write a scan over layers as a pipeline. That is a manual region over the axis of the stages, with two loops:

    for tick in range(ticks):
        x = a fresh microbatch, in the first stage and the first round; or else what has arrived
        for layer in this tick's run:
            x = body(x, this layer's slices)
        pass x on to the next stage

The other axes stay free, and the search splits the body over them. All stages run the same program, so an idle one
computes on whatever it has, and a mask keeps that out of everything that lasts.

Where it can be, the batch is a *queue* through the stages: each holds its share of the microbatches, and at each tick
hands one back toward the first stage, while the last stage puts a finished one into the place that this frees. So the
batch enters and leaves split, beside the compute. Otherwise every stage holds all of it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardwright.core.fit.blocks import BlockWriter
from shardwright.core.fit.builder import Blocks, Cut, FitBuilder
from shardwright.core.fit.ops import producers_in
from shardwright.core.ir import Attrs, Op, Region, Type, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.loops import BOUNDS, SCANNED, TRIPS, WRITES_SLICE, Carry, body_of
from shardwright.core.ir.manual import MANUAL
from shardwright.core.ir.types import bits, is_float
from shardwright.core.sharding import Mesh
from shardwright.core.stages.builder import StageBuilder, Starts
from shardwright.core.stages.loops import LayerLoop
from shardwright.core.stages.ports import LaidOut, Ports
from shardwright.core.stages.schedule import DESCENDS, STAGES, Schedule

_INDEX = Type((), "i32")


def in_stages(
    region: Region, loops: Mapping[Op, tuple[LayerLoop, Schedule]], mesh: Mesh, builder: StageBuilder
) -> Region:
    """With a pipeline in the place of each of `loops`, at any depth."""
    b = builder.nested()
    producers = producers_in(region)
    laid_out: LaidOut = {}
    for op in region.ops:
        if op in loops:
            loop, schedule = loops[op]
            b.location = op.location
            ports = Ports(b, schedule, Blocks(loop.rows, schedule.microbatches), mesh, producers, laid_out)
            _Pipeline(b, loop, schedule, ports).write()
        else:
            b.ops.append(op.map_control_flow(lambda inner: in_stages(inner, loops, mesh, builder)))
    return region.with_ops(b.ops)


class _Kept(NamedTuple):
    """What a stage keeps of a carry from tick to tick. If that is `cut`, `type` has a part for each microbatch."""

    carry: Carry
    type: Type
    cut: Cut | None
    is_partial: bool
    is_queue: bool = False


class _Tick(NamedTuple):
    """The indices of one tick, and whether this stage is busy, takes a fresh microbatch, or is in its last round."""

    microbatch: Value
    round: Value  # as the stacks count them
    slot: Value  # of the queues
    is_busy: Value
    is_entry: Value
    is_last_round: Value


class _Pipeline:
    """`b` writes around the manual region, and `_inside` in it. Ports are added to `b` as the loops need them."""

    def __init__(self, b: StageBuilder, loop: LayerLoop, schedule: Schedule, ports: Ports) -> None:
        self._b = b
        self._inside = b.nested()
        self._loop = loop
        self._schedule = schedule
        self._ports = ports
        self._blocks = ports.blocks
        self._step = -1 if loop.descends else 1  # from a stage to the next
        self._stage = self._inside.stage(schedule.axis)
        self._stacks = [self._kept_stack(carry) for carry in loop.writes.values()]
        self._sums = [self._kept(carry) for carry in loop.sums]
        self._ends = [self._kept_end(carry) for carry in loop.travelling]

    def write(self) -> None:
        ports = self._ports
        staying, ends = self._write_ticks()
        kept = [*staying, *(self._ready_to_leave(end, x) for end, x in zip(self._ends, ends, strict=True))]
        region = Region((), tuple(self._inside.ops), tuple(kept))
        tiles = iter(self._b.emit(MANUAL, (), [x.type for x in kept], ports.region_attrs, [region]))
        for stack in self._stacks:
            ports.leave_by_layers(next(tiles), stack.carry.result, stack.cut)
        for total in self._sums:
            ports.leave_as_sum(next(tiles), total.carry.result)
        last_stage = 0 if self._loop.descends else self._schedule.stages - 1
        for end in self._ends:
            if end.is_queue and end.cut:
                ports.leave_by_microbatches(next(tiles), end.carry.result, end.cut)
            else:
                ports.leave_from_one_stage(next(tiles), last_stage, end.carry.result, end.cut)

    # The loop over ticks.

    def _write_ticks(self) -> tuple[list[Value], list[Value]]:
        """Gives what is kept: the stacks and the sums, and the ends."""
        b = self._inside.nested()
        counter = Value(_INDEX)
        arrived = [Value(self._travelling_type(end)) for end in self._ends]
        leaving = [Value(x.type) for x in arrived] if self._schedule.lag > 1 else []  # made in the tick before
        staying = [Value(kept.type) for kept in self._stacks + self._sums]
        ends = [Value(end.type) for end in self._ends]

        tick = self._tick(b, counter)
        sent = [self._pass_on(b, x) for x in leaving]
        fresh = [self._fresh(b, end, x, tick) for end, x in zip(self._ends, ends, strict=True)]
        handed_back = [self._hand_back(b, end, x) for end, x in zip(self._ends, fresh, strict=True)]
        inputs = [b.select(tick.is_entry, new, x) for new, x in zip(fresh, arrived, strict=True)]
        results = self._write_run(b, tick, inputs, staying)
        made = results[: len(inputs)]
        moving = [*sent, *made] if leaving else [self._pass_on(b, x) for x in made]
        collected = [self._collect(b, tick, *each) for each in zip(self._ends, ends, made, handed_back, strict=True)]

        carries = [*arrived, *leaving, *staying]
        inits = [self._inside.full(0, x.type) for x in carries] + [self._at_first(end) for end in self._ends]
        body = Region((counter, *carries, *ends), tuple(b.ops), (*moving, *results[len(made) :], *collected))
        attrs = ((STAGES, self._schedule), (DESCENDS, self._loop.descends))
        finished = _emit_scan(self._inside, self._schedule.ticks, inits, body, attrs)
        return finished[len(moving) : len(carries)], finished[len(carries) :]

    def _tick(self, b: StageBuilder, counter: Value) -> _Tick:
        """A stage reads its work from tables, which have idle steps at both ends. Going down, all is reversed."""
        schedule = self._schedule
        lead = schedule.lag * np.arange(schedule.stages)[:: -self._step]  # of each stage, over the last
        step = b.combine(counter, self._inside.entry(lead, self._stage), "sum")

        def of_step(table: np.ndarray) -> Value:
            return b.entry(np.pad(table, schedule.delay), step)

        def where(table: np.ndarray) -> Value:
            return b.is_below(of_step(-table.astype(int)), 0)

        def in_order(table: np.ndarray, count: int) -> np.ndarray:
            return count - 1 - table if self._loop.descends else table

        microbatches, rounds = schedule.work()
        slots = max(schedule.microbatches // schedule.stages, 1)
        return _Tick(
            microbatch=of_step(in_order(microbatches, schedule.microbatches)),
            round=of_step(in_order(rounds, schedule.rounds)),
            slot=b.entry(in_order(np.arange(schedule.ticks) % slots, slots), counter),
            is_busy=where(rounds >= 0),
            is_entry=b.combine(self._is_at(0), where(rounds == 0), "and"),
            is_last_round=where(rounds == schedule.rounds - 1),
        )

    def _is_at(self, position: int) -> Value:
        """Whether so many stages come before this one."""
        distances = np.abs(np.arange(self._schedule.stages)[:: self._step] - position)
        return self._inside.is_below(self._inside.entry(distances, self._stage), 1)

    def _pass_on(self, b: StageBuilder, x: Value) -> Value:
        return b.pass_on(x, self._schedule.axis, self._step, wraps=self._schedule.rounds > 1)

    # The two ends of a carry that travels.

    def _travelling_type(self, end: _Kept) -> Type:
        type = end.carry.result.type
        return end.cut.with_rows(type, self._blocks.each) if end.cut else type

    def _at_first(self, end: _Kept) -> Value:
        init = end.carry.init
        if end.is_queue and end.cut and init.known is None:
            return self._ports.enter_by_microbatches(init, end.cut)
        return self._inside.full(init.known if end.is_queue and init.known is not None else 0, end.type)

    def _fresh(self, b: StageBuilder, end: _Kept, kept: Value, tick: _Tick) -> Value:
        """What the first stage starts on."""
        type = self._travelling_type(end)
        init = end.carry.init
        if end.is_queue:
            return b.reshape(b.read_part(kept, self._starts(end.cut, tick.slot, {})), type.shape)
        if init.known is not None:
            return b.full(init.known, type)
        tile = self._ports.enter_whole(init, end.cut)
        return b.take_block(tile, type, end.cut, self._blocks, tick.microbatch) if end.cut else tile

    def _hand_back(self, b: StageBuilder, end: _Kept, head: Value) -> Value:
        return b.pass_on(head, self._schedule.axis, -self._step, wraps=False) if end.is_queue else head

    def _collect(self, b: StageBuilder, tick: _Tick, end: _Kept, kept: Value, made: Value, handed_back: Value) -> Value:
        if not end.is_queue:
            return self._keep(b, end, kept, made, self._starts(end.cut, tick.microbatch, {}), tick.is_last_round)
        starts = self._starts(end.cut, tick.slot, {})
        part = b.select(self._is_at(self._schedule.stages - 1), made, handed_back)
        shape = [1 if dim in starts else size for dim, size in enumerate(kept.shape)]
        return b.write_part(kept, b.reshape(part, shape), starts, has_terms=False)

    def _ready_to_leave(self, end: _Kept, x: Value) -> Value:
        """In a queue, each microbatch has ended as many slots on as it spent ticks on the way."""
        b = self._inside
        if not (end.is_queue and end.cut):
            return b.reshape(x, (1, *x.shape))
        dim = b.number_dim(end.cut, self._blocks)
        first = self._step * self._schedule.delay % x.shape[dim]
        if not first:
            return x
        return b.concatenate([b.slices(x, dim, range(first, x.shape[dim])), b.slices(x, dim, range(first))], dim)

    # The loop over the layers of a run.

    def _write_run(self, around: StageBuilder, tick: _Tick, inputs: list[Value], staying: list[Value]) -> list[Value]:
        """Gives `inputs` and `staying` as they are after it."""
        loop = self._loop
        schedule = self._schedule
        b = around.nested()
        counter = Value(_INDEX)
        travelling = [Value(x.type) for x in inputs]
        old = [Value(x.type) for x in staying]

        place = b.entry(np.arange(schedule.run)[::-1], counter) if loop.descends else counter
        layer = b.combine(self._first_layer(around, tick), place, "sum")
        at_layer = {0: tick.round, 1: place}
        writer = self._write_layer(b, tick, self._counter_at(b, layer), at_layer, travelling)
        own_ops = len(b.ops)

        following = [writer.value(end.carry.next, end.cut) for end in self._ends]
        counts = tick.is_busy
        if schedule.places > schedule.layers:
            exists = b.is_below(layer, schedule.layers)
            counts = b.combine(counts, exists, "and")
            following = [b.select(exists, new, x) for new, x in zip(following, travelling, strict=True)]
        pieces = [op.operands[1] for op in loop.writes] + [carry.next for carry in loop.sums]
        for kept, piece, x in zip(self._stacks + self._sums, pieces, old, strict=True):
            starts = self._starts(kept.cut, tick.microbatch, at_layer) if kept in self._stacks else {}
            following.append(self._keep(b, kept, x, writer.value(piece, kept.cut), starts, counts))
        body = Region((counter, *travelling, *old), tuple(b.ops), tuple(following))
        return _emit_scan(around, schedule.run, [*inputs, *staying], _in_time(body, own_ops), ())

    def _write_layer(
        self, b: StageBuilder, tick: _Tick, counter: Value, at_layer: Starts, travelling: list[Value]
    ) -> BlockWriter:
        """The scan's own body, but for its writes. The terms of a sum are added to zeros."""
        loop = self._loop
        body = body_of(loop.scan)
        writer = BlockWriter(b, _Access(self._ports, tick.microbatch), self._blocks.each)
        writer.define([body.args[0]], [counter], {})
        cuts = {end.carry.argument: end.cut for end in self._ends if end.cut}
        writer.define([end.carry.argument for end in self._ends], travelling, cuts)
        writer.define([carry.argument for carry in loop.sums], [b.full(0, c.result.type) for c in loop.sums], {})
        has_barriers = any(op.name == "sw.barrier" for op in body.ops)
        minus_first = b.combine(self._first_layer(b, tick), b.full(-1, _INDEX), "product")
        for op in body.ops:
            if op in loop.reads:
                b.location = op.location
                cut = loop.cut.cuts.get(op.operands[0])
                starts = self._starts(cut, tick.microbatch, at_layer)
                if has_barriers:  # The read stays behind any that its index has passed, and is not merged with another.
                    layer = b.convert(writer.value(op.operands[1], None), _INDEX.dtype)
                    starts = {**starts, 1: b.combine(layer, minus_first, "sum")}
                piece = self._read_slice(b, op, cut, starts)
                writer.define(op.results, [piece], {op.result: cut} if cut else {})
            elif op not in loop.writes:
                travels = op.attr(SCANNED) == WRITES_SLICE  # Its stack is then a carry like any other.
                writer.add(op.with_attrs({SCANNED: None}) if travels else op, loop.cut.body.get(op), is_again=False)
        b.location = loop.scan.location
        return writer

    def _first_layer(self, b: StageBuilder, tick: _Tick) -> Value:
        earlier_runs = b.combine(tick.round, b.full(self._schedule.stages, _INDEX), "product")
        return b.combine(b.combine(earlier_runs, self._stage, "sum"), b.full(self._schedule.run, _INDEX), "product")

    def _counter_at(self, b: StageBuilder, layer: Value) -> Value:
        """What the scan's counter was at that layer."""
        loop = self._loop
        start, _, step = (int(bound.known or 0) for bound in loop.scan.operands[:BOUNDS])
        layers = np.minimum(np.arange(self._schedule.places), loop.layers - 1)
        trips = loop.layers - 1 - layers if loop.descends else layers
        return b.convert(b.entry(start + step * trips, layer), body_of(loop.scan).args[0].dtype)

    def _read_slice(self, b: StageBuilder, read: Op, cut: Cut | None, starts: Starts) -> Value:
        stack = read.operands[0]
        type = cut.with_rows(read.result.type, self._blocks.each) if cut else read.result.type
        if stack.known is not None:
            return b.full(stack.known, type)
        return b.reshape(b.read_part(self._ports.enter_by_layers(stack, cut), starts, is_layer=True), type.shape)

    # What a stage keeps.

    def _kept(self, carry: Carry) -> _Kept:
        """Narrow floats are added up in f32, as they are inside a matmul."""
        cut = self._loop.cut.cuts.get(carry.result)
        is_partial = carry.result in self._loop.cut.partial
        type = self._b.dealt_type(carry.result.type, cut, self._blocks) if cut else carry.result.type
        if is_partial and is_float(type.dtype) and bits(type.dtype) < 32:
            type = type.with_dtype("f32")
        return _Kept(carry, type, cut, is_partial)

    def _kept_stack(self, carry: Carry) -> _Kept:
        kept = self._kept(carry)
        return kept._replace(
            type=kept.type.with_shape((self._schedule.rounds, self._schedule.run, *kept.type.shape[1:]))
        )

    def _kept_end(self, carry: Carry) -> _Kept:
        kept = self._kept(carry)
        if not kept.cut or not self._schedule.has_queue:
            return kept
        share = self._schedule.microbatches // self._schedule.stages
        return kept._replace(type=kept.type.with_dim(self._b.number_dim(kept.cut, self._blocks), share), is_queue=True)

    def _starts(self, cut: Cut | None, microbatch: Value, at_layer: Starts) -> Starts:
        """Of one part of what a stage holds. Only a stack has `at_layer`, and with it one more dimension."""
        if cut is None:
            return at_layer
        return {**at_layer, self._b.number_dim(cut, self._blocks) + bool(at_layer): microbatch}

    def _keep(self, b: StageBuilder, kept: _Kept, x: Value, new: Value, starts: Starts, counts: Value) -> Value:
        """`x` with `new` written or added at `starts`, if it `counts`."""
        old = b.read_part(x, starts)
        new = b.reshape(new, old.shape)
        if kept.is_partial:
            part = b.combine(old, b.select(counts, b.widen_terms(new, old.dtype), 0), "sum")
        else:
            part = b.select(counts, new, old)
        return b.write_part(x, part, starts, has_terms=kept.is_partial)


class _Access(NamedTuple):
    """How a layer gets at the values from around the scan."""

    ports: Ports
    microbatch: Value

    def enter(self, value: Value, cut: Cut | None) -> Value:
        return self.ports.enter_whole(value, cut)

    def block(self, b: FitBuilder, x: Value, type: Type, cut: Cut, has_entered: bool) -> Value:
        blocks = self.ports.blocks
        return b.take_block(x if has_entered else b.deal(x, cut, blocks), type, cut, blocks, self.microbatch)


def _in_time(body: Region, own_ops: int) -> Region:
    """Each op after the layer's own goes right behind what it needs, so that no slice waits for the layer's end."""
    positions = {op: position for position, op in enumerate(body.ops[:own_ops])}
    producers = producers_in(body)
    for op in body.ops[own_ops:]:
        positions[op] = max((positions[producers[value]] for value in op.inputs if value in producers), default=-1)
    return body.with_ops(sorted(body.ops, key=positions.__getitem__))


def _emit_scan(b: StageBuilder, trips: int, inits: Sequence[Value], body: Region, attrs: Attrs) -> list[Value]:
    bounds = [b.full(bound, _INDEX) for bound in (0, trips, 1)]
    types = [x.type for x in inits]
    return list(b.emit("sw.scan", (*bounds, *inits), types, ((TRIPS, trips), *attrs), [without_dead_ops(body)]))
