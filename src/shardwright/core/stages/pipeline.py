"""Write a scan over layers as a pipeline. That is a manual region over the axis of the stages, with two loops:

    for tick in range(ticks):
        x = a fresh microbatch, in the first stage and the first round; or else what has arrived
        for layer in this tick's run:
            x = body(x, this layer's slices)
        pass x on to the next stage

The other axes stay free, and the search splits the body over them. All stages run the same program, so an idle one
computes on whatever it has, and a mask keeps that out of everything that lasts.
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
from shardwright.core.ir.loops import BOUNDS, TRIPS, Carry, body_of
from shardwright.core.ir.manual import FROM_MANUAL, MANUAL, MANUAL_AXES, SUMMED_AT, TO_MANUAL
from shardwright.core.ir.types import bits, is_float
from shardwright.core.sharding import Mesh, Sharding
from shardwright.core.stages.builder import StageBuilder, Starts
from shardwright.core.stages.loops import LayerLoop
from shardwright.core.stages.schedule import DESCENDS, STAGES, Schedule

_INDEX = Type((), "i32")

# A stack in the form that stages hold: its first dimension has the rounds, and its second the stages' runs side by
# side. If it is cut, it is dealt too. One pipeline takes it as another has left it, so that nothing moves in between.
_LaidOut = dict[tuple[Value, Cut | None, Schedule], Value]


def in_stages(
    region: Region, loops: Mapping[Op, tuple[LayerLoop, Schedule]], mesh: Mesh, builder: StageBuilder
) -> Region:
    """With a pipeline in the place of each of `loops`, at any depth."""
    b = builder.nested()
    producers = producers_in(region)
    laid_out: _LaidOut = {}
    for op in region.ops:
        if op in loops:
            b.location = op.location
            _Pipeline(b, *loops[op], mesh, producers, laid_out).write()
        else:
            b.ops.append(op.map_control_flow(lambda inner: in_stages(inner, loops, mesh, builder)))
    return region.with_ops(b.ops)


class _Kept(NamedTuple):
    """What a stage keeps of a carry from tick to tick: `type` has a part for each microbatch if that is `cut`."""

    carry: Carry
    type: Type
    cut: Cut | None
    is_partial: bool


class _Tick(NamedTuple):
    """The indices of one tick, and whether this stage is busy, takes a fresh microbatch, or is in its last round."""

    microbatch: Value
    round: Value  # as the stacks count them
    is_busy: Value
    is_entry: Value
    is_last_round: Value


class _Pipeline:
    """`b` writes around the manual region, and `_inside` in it. Ports are added to `b` as the loops need them."""

    def __init__(
        self,
        b: StageBuilder,
        loop: LayerLoop,
        schedule: Schedule,
        mesh: Mesh,
        producers: Mapping[Value, Op],
        laid_out: _LaidOut,
    ) -> None:
        self._b = b
        self._inside = b.nested()
        self._loop = loop
        self._schedule = schedule
        self._mesh = mesh
        self._producers = producers
        self._laid_out = laid_out
        self._blocks = Blocks(loop.rows, schedule.microbatches)
        self._stage = self._inside.stage(schedule.axis)
        self._tiles: dict[tuple[Value, int | None], Value] = {}
        self._stacks = [self._kept(carry, self._stack_type(carry.result)) for carry in loop.writes.values()]
        self._sums = [self._kept(carry, carry.result.type) for carry in loop.sums]
        self._ends = [self._kept(carry, carry.result.type) for carry in loop.travelling]

    def write(self) -> None:
        b = self._b
        kept = self._write_ticks()
        ends_from = len(self._stacks) + len(self._sums)
        kept[ends_from:] = [self._inside.reshape(x, (1, *x.shape)) for x in kept[ends_from:]]
        attrs = ((MANUAL_AXES, (self._schedule.axis.name,)), ("mesh", self._mesh))
        region = Region((), tuple(self._inside.ops), tuple(kept))
        tiles = iter(b.emit(MANUAL, (), [x.type for x in kept], attrs, [region]))
        for stack in self._stacks:
            self._define(stack, self._leave_as_stack(stack, next(tiles)))
        for total in self._sums:
            self._define(total, self._from_stages(next(tiles), None))
        for end in self._ends:
            self._define(end, self._leave_from_last_stage(end, next(tiles)))

    # The two loops.

    def _write_ticks(self) -> list[Value]:
        """Gives what is kept. With a lag of 2, what the tick before has made travels beside this one."""
        schedule = self._schedule
        b = self._inside.nested()
        counter = Value(_INDEX)
        arrived = [Value(self._travelling_type(end)) for end in self._ends]
        leaving = [Value(x.type) for x in arrived] if schedule.lag > 1 else []
        staying = [Value(kept.type) for kept in self._stacks + self._sums]
        ends = [Value(end.type) for end in self._ends]

        tick = self._tick(b, counter)
        sent = [self._pass_on(b, x) for x in leaving]
        inputs = [
            b.select(tick.is_entry, self._fresh(b, end, tick), x) for end, x in zip(self._ends, arrived, strict=True)
        ]
        results = self._write_run(b, tick, inputs, staying)
        made = results[: len(inputs)]
        moving = [*sent, *made] if leaving else [self._pass_on(b, x) for x in made]
        collected = [
            self._keep(b, end, old, x, self._starts(end.carry.result, tick, {}), tick.is_last_round)
            for end, old, x in zip(self._ends, ends, made, strict=True)
        ]

        carries = [*arrived, *leaving, *staying, *ends]
        body = Region((counter, *carries), tuple(b.ops), (*moving, *results[len(inputs) :], *collected))
        attrs = ((STAGES, schedule), (DESCENDS, self._loop.descends))
        inits = [self._inside.full(0, x.type) for x in carries]
        return _emit_scan(self._inside, schedule.ticks, inits, body, attrs)[len(moving) :]

    def _tick(self, b: StageBuilder, counter: Value) -> _Tick:
        """A stage reads the work of its step from tables, which have idle steps at both ends."""
        schedule = self._schedule
        descends = self._loop.descends
        ahead = schedule.lag * np.arange(schedule.stages)[:: 1 if descends else -1]  # of the stage that starts last
        lead = self._inside.entry(ahead, self._stage)
        step = b.combine(counter, lead, "sum")

        def of_step(table: np.ndarray) -> Value:
            return b.entry(np.pad(table, schedule.delay), step)

        def where(table: np.ndarray) -> Value:
            return b.is_below(of_step(-table.astype(int)), 0)

        microbatches, rounds = schedule.work()
        is_first_stage = self._inside.is_below(self._inside.entry(schedule.delay - ahead, self._stage), 1)
        return _Tick(
            microbatch=of_step(microbatches),
            round=of_step(schedule.rounds - 1 - rounds if descends else rounds),
            is_busy=where(rounds >= 0),
            is_entry=b.combine(is_first_stage, where(rounds == 0), "and"),
            is_last_round=where(rounds == schedule.rounds - 1),
        )

    def _write_run(self, around: StageBuilder, tick: _Tick, inputs: list[Value], staying: list[Value]) -> list[Value]:
        """The layers of one run, on one microbatch. Gives `inputs` and `staying` as they are after it."""
        loop = self._loop
        schedule = self._schedule
        b = around.nested()
        counter = Value(_INDEX)
        travelling = [Value(x.type) for x in inputs]
        old = [Value(x.type) for x in staying]

        place = b.entry(np.arange(schedule.run)[::-1], counter) if loop.descends else counter
        first = around.entry(np.arange(0, schedule.places, schedule.run), self._run_number(around, tick))
        layer = b.combine(first, place, "sum")
        at_layer = {0: tick.round, 1: place}
        writer = self._write_layer(b, tick, self._counter_at(b, layer), at_layer, travelling)

        following = [writer.value(end.carry.next, end.cut) for end in self._ends]
        counts = tick.is_busy
        if schedule.places > schedule.layers:
            exists = b.is_below(layer, schedule.layers)
            counts = b.combine(counts, exists, "and")
            following = [b.select(exists, new, x) for new, x in zip(following, travelling, strict=True)]
        pieces = [op.operands[1] for op in loop.writes] + [carry.next for carry in loop.sums]
        for kept, piece, x in zip(self._stacks + self._sums, pieces, old, strict=True):
            starts = self._starts(kept.carry.result, tick, at_layer) if kept in self._stacks else {}
            following.append(self._keep(b, kept, x, writer.value(piece, kept.cut), starts, counts))
        body = _each_as_early_as_it_can(Region((counter, *travelling, *old), tuple(b.ops), tuple(following)), writer)
        return _emit_scan(around, schedule.run, [*inputs, *staying], body, ())

    def _write_layer(
        self, b: StageBuilder, tick: _Tick, counter: Value, at_layer: Starts, travelling: list[Value]
    ) -> BlockWriter:
        """The scan's own body, but for its writes. The terms of a sum are added to zeros."""
        loop = self._loop
        body = body_of(loop.scan)
        writer = BlockWriter(b, _Access(self, tick.microbatch), self._blocks.each)
        writer.define([body.args[0]], [counter], {})
        cuts = {end.carry.argument: end.cut for end in self._ends if end.cut}
        writer.define([end.carry.argument for end in self._ends], travelling, cuts)
        writer.define([carry.argument for carry in loop.sums], [b.full(0, c.result.type) for c in loop.sums], {})
        not_needed = set(loop.writes)
        for op in body.ops:
            if op in loop.reads:
                b.location = op.location
                cut = loop.cut.cuts.get(op.operands[0])
                writer.define(op.results, [self._read_slice(b, op, tick, at_layer)], {op.result: cut} if cut else {})
            elif op not in not_needed:
                writer.add(op, loop.cut.body.get(op), is_again=False)
        b.location = loop.scan.location
        return writer

    def _run_number(self, b: StageBuilder, tick: _Tick) -> Value:
        earlier = b.combine(tick.round, b.full(self._schedule.stages, _INDEX), "product")
        return b.combine(earlier, self._stage, "sum")

    def _counter_at(self, b: StageBuilder, layer: Value) -> Value:
        """What the scan's counter was at that layer."""
        loop = self._loop
        start, _, step = (int(bound.known or 0) for bound in loop.scan.operands[:BOUNDS])
        layers = np.minimum(np.arange(self._schedule.places), loop.layers - 1)
        trips = loop.layers - 1 - layers if loop.descends else layers
        return b.convert(b.entry(start + step * trips, layer), body_of(loop.scan).args[0].dtype)

    # What a tick reads and keeps.

    def _kept(self, carry: Carry, type: Type) -> _Kept:
        """Narrow floats are added up in f32, as they are inside a matmul."""
        cut = self._loop.cut.cuts.get(carry.result)
        is_partial = carry.result in self._loop.cut.partial
        if cut and type == carry.result.type:
            type = self._b.dealt_type(type, cut, self._blocks)
        if is_partial and is_float(type.dtype) and bits(type.dtype) < 32:
            type = type.with_dtype("f32")
        return _Kept(carry, type, cut, is_partial)

    def _stack_type(self, stack: Value) -> Type:
        """Of one stage's tile."""
        cut = self._loop.cut.cuts.get(stack)
        type = self._b.dealt_type(stack.type, cut, self._blocks) if cut else stack.type
        return type.with_shape((self._schedule.rounds, self._schedule.run, *type.shape[1:]))

    def _travelling_type(self, end: _Kept) -> Type:
        type = end.carry.result.type
        return end.cut.with_rows(type, self._blocks.each) if end.cut else type

    def _starts(self, value: Value, tick: _Tick, at_layer: Starts) -> Starts:
        """Of this tick's part of `value`, as a stage holds that. Only a stack has `at_layer`."""
        cut = self._loop.cut.cuts.get(value)
        if cut is None:
            return at_layer
        return {**at_layer, self._b.number_dim(cut, self._blocks) + bool(at_layer): tick.microbatch}

    def _fresh(self, b: StageBuilder, end: _Kept, tick: _Tick) -> Value:
        type = self._travelling_type(end)
        init = end.carry.init
        if init.known is not None:
            return b.full(init.known, type)
        tile = self.enter(init, end.cut)
        return b.take_block(tile, type, end.cut, self._blocks, tick.microbatch) if end.cut else tile

    def _read_slice(self, b: StageBuilder, read: Op, tick: _Tick, at_layer: Starts) -> Value:
        stack = read.operands[0]
        cut = self._loop.cut.cuts.get(stack)
        type = cut.with_rows(read.result.type, self._blocks.each) if cut else read.result.type
        if stack.known is not None:
            return b.full(stack.known, type)
        tile = self._to_stages(self._lay_out(stack, cut), 1)
        return b.reshape(b.read_part(tile, self._starts(stack, tick, at_layer), is_layer=True), type.shape)

    def _keep(self, b: StageBuilder, kept: _Kept, x: Value, new: Value, starts: Starts, counts: Value) -> Value:
        """`x` with `new` written or added at `starts`, if it `counts`."""
        old = b.read_part(x, starts)
        new = b.reshape(new, old.shape)
        if kept.is_partial:
            part = b.combine(old, b.select(counts, b.widen_terms(new, old.dtype), 0), "sum")
        else:
            part = b.select(counts, new, old)
        return b.write_part(x, part, starts, has_terms=kept.is_partial)

    def _pass_on(self, b: StageBuilder, x: Value) -> Value:
        return b.pass_on(x, self._schedule.axis, -1 if self._loop.descends else 1, wraps=self._schedule.rounds > 1)

    # Into the region, and out of it.

    def enter(self, value: Value, cut: Cut | None) -> Value:
        """Every stage gets all of it."""
        key = "dealt", value, cut, self._blocks
        return self._to_stages(
            self._b.once(key, lambda: self._b.deal(value, cut, self._blocks)) if cut else value, None
        )

    def _lay_out(self, stack: Value, cut: Cut | None) -> Value:
        b = self._b
        schedule = self._schedule
        while (op := self._producers.get(stack)) and op.name == "sw.copy" and not op.attrs:
            stack = op.operands[0]
        key = stack, cut, schedule
        if key not in self._laid_out:
            x = b.slices(b.deal(stack, cut, self._blocks) if cut else stack, range(schedule.places))
            self._laid_out[key] = b.reshape(x, (schedule.rounds, schedule.stages * schedule.run, *x.shape[1:]))
        return self._laid_out[key]

    def _leave_as_stack(self, stack: _Kept, tile: Value) -> Value:
        b = self._b
        result = stack.carry.result
        whole = b.convert(self._from_stages(tile, 1), result.dtype)
        self._laid_out[result, stack.cut, self._schedule] = whole
        x = b.slices(b.reshape(whole, (self._schedule.places, *whole.shape[2:])), range(self._schedule.layers))
        return b.undeal(x, None, result.type, stack.cut, self._blocks) if stack.cut else x

    def _leave_from_last_stage(self, end: _Kept, tile: Value) -> Value:
        b = self._b
        last = 0 if self._loop.descends else self._schedule.stages - 1
        x = b.reshape(b.slices(self._from_stages(tile, 0), range(last, last + 1)), tile.shape[1:])
        return b.undeal(x, None, end.carry.result.type, end.cut, self._blocks) if end.cut else x

    def _define(self, kept: _Kept, x: Value) -> None:
        """Make `x` the scan's result."""
        b = self._b
        result = kept.carry.result
        b.ops.append(Op("sw.copy", (b.convert(x, result.dtype),), (result,), (), (), b.location))

    def _to_stages(self, whole: Value, dim: int | None) -> Value:
        """The stages split `dim`, or else each gets all."""
        if (whole, dim) not in self._tiles:
            type = whole.type if dim is None else whole.type.with_dim(dim, whole.shape[dim] // self._schedule.stages)
            attrs = self._port_attrs(self._sharding(whole.rank, dim))
            (self._tiles[whole, dim],) = self._b.emit(TO_MANUAL, (whole,), (type,), attrs)
        return self._tiles[whole, dim]

    def _from_stages(self, tile: Value, dim: int | None) -> Value:
        """The stages' tiles side by side along `dim`, or else their sum."""
        sharding = self._sharding(tile.rank, dim)
        type = tile.type
        if dim is None:
            sharding = Sharding.of(self._mesh, sharding.dims, (self._schedule.axis,), "sum")
        else:
            type = type.with_dim(dim, tile.shape[dim] * self._schedule.stages)
        attrs = (*self._port_attrs(sharding), (SUMMED_AT, (None,)))
        return self._b.emit(FROM_MANUAL, (tile,), (type,), attrs)[0]

    def _sharding(self, rank: int, dim: int | None) -> Sharding:
        return Sharding.of(self._mesh, tuple((self._schedule.axis,) if d == dim else () for d in range(rank)))

    def _port_attrs(self, sharding: Sharding) -> Attrs:
        return (MANUAL_AXES, (self._schedule.axis.name,)), ("sharding", sharding), (STAGES, self._schedule)

    @property
    def blocks(self) -> Blocks:
        return self._blocks


class _Access(NamedTuple):
    """How a layer gets at the values from around the scan."""

    pipeline: _Pipeline
    microbatch: Value

    def enter(self, value: Value, cut: Cut | None) -> Value:
        return self.pipeline.enter(value, cut)

    def block(self, b: FitBuilder, x: Value, type: Type, cut: Cut, has_entered: bool) -> Value:
        blocks = self.pipeline.blocks
        return b.take_block(x if has_entered else b.deal(x, cut, blocks), type, cut, blocks, self.microbatch)


def _each_as_early_as_it_can(body: Region, writer: BlockWriter) -> Region:
    """What was added after the layer's own ops goes right behind what it needs, so that no slice waits for the end."""
    own = set(writer.names.values())
    last_own = max((i for i, op in enumerate(body.ops) if not own.isdisjoint(op.results)), default=-1)
    positions = {op: position for position, op in enumerate(body.ops[: last_own + 1])}
    producers = producers_in(body)
    for op in body.ops[last_own + 1 :]:
        positions[op] = max((positions[producers[value]] for value in op.inputs if value in producers), default=-1)
    return body.with_ops(sorted(body.ops, key=positions.__getitem__))


def _emit_scan(b: StageBuilder, trips: int, inits: Sequence[Value], body: Region, attrs: Attrs) -> list[Value]:
    bounds = [b.full(bound, _INDEX) for bound in (0, trips, 1)]
    types = [x.type for x in inits]
    return list(b.emit("sw.scan", (*bounds, *inits), types, ((TRIPS, trips), *attrs), [without_dead_ops(body)]))
