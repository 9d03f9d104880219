"""Make the back end keep the order in which collectives and long kernels overlap.

Left alone, XLA:GPU combines the reductions of a whole layer into one that nothing is left to hide, and may put a kernel
that was to hide a gather after the gather's user. So while a collective is in flight, a *fence* stands before each
anchor: a barrier that the anchor and the collectives issued with it must wait for, and that itself waits for the anchor
before and for the collectives that are over by then.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from shardwright.core.cost.timeline import Event, estimate
from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.collectives import transfers_of
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.schedule.tasks import is_anchor

# Kernels may be quicker than estimated, so a fence awaits a collective only after so many times its duration.
_PATIENCE = 1.5


def fence(region: Region, builder: TileBuilder) -> Region:
    region = region.with_ops(op.map_control_flow(lambda inner: fence(inner, builder)) for op in region.ops)
    if not any(map(transfers_of, region.ops)):
        return region
    fencer = _Fencer(builder.nested(), region)
    slot: list[Op] = []
    for op in region.ops:
        if is_anchor(op):
            slot = fencer.add(slot, op)
        else:
            slot.append(op)
    fencer.hold_later_steps(slot, ())
    fencer.append(slot)
    return Region(region.args, tuple(fencer.b.ops), tuple(map(fencer.latest, region.returns)))


class _Fencer:
    """XLA drops what a barrier takes and does not hand on. So all later ops use the values that come out of it."""

    def __init__(self, b: TileBuilder, region: Region) -> None:
        self.b = b
        self._producers = {value: op for op in region.ops for value in op.results}
        self._uses = Counter([*region.returns, *(value for op in region.ops for value in op.inputs)])
        self._passed: dict[Value, Value] = {}  # the latest copy of each value that has passed a fence
        self._events = {event.op: event for event in estimate(region, b.machine.hardware).events if not event.repeats}
        self._first_reads = _first_reads(region, self._events)
        self._in_flight: dict[Op, float] = {}  # with the time by which each is surely over
        self._last_anchor: Op | None = None

    def latest(self, value: Value) -> Value:
        return self._passed.get(value, value)

    def append(self, ops: Iterable[Op]) -> None:
        for op in ops:
            op = op.with_operands(map(self.latest, op.operands))
            self.b.ops.append(op.map_control_flow(lambda inner: inner.renamed(self._passed)))

    def add(self, slot: list[Op], anchor: Op) -> list[Op]:
        """An anchor, after the ops that lie between it and the one before. Gives those that are left to the next."""
        issued, postponed = self._issued_with(anchor, _left_in_flight(slot, anchor))
        slot = [op for op in slot if op not in postponed]
        self.hold_later_steps(slot, issued)
        entry = self._entry_of(anchor)
        held_back = [*([entry] if entry else []), *(value for op in issued for value in op.operands)]
        # What is waited for now must not queue on the link behind what is needed only later.
        urgent = [value for op in slot if issued and transfers_of(op) and op not in issued for value in op.results]
        last = self._last_result(slot)
        arrived = self._take_arrived([*slot, anchor], self._time_of_fence(slot, anchor, [*held_back, *last, *urgent]))
        self._in_flight.update(dict.fromkeys(issued, self._time_when_over(issued)))
        if entry and (self._in_flight or arrived):
            self._add_fence(slot, held_back, [*last, *arrived, *urgent])
        else:
            self.append(slot)
        self.append([anchor])
        self._last_anchor = anchor
        return postponed

    def _take_arrived(self, next_ops: Sequence[Op], time_s: float) -> list[Value]:
        """The results of the collectives that are over by then, or that the next ops need. They leave the flight."""
        used = {value for op in next_ops for value in op.inputs}
        over = [op for op, over_s in self._in_flight.items() if over_s <= time_s or not used.isdisjoint(op.results)]
        for op in over:
            del self._in_flight[op]
        return [value for op in over for value in op.results]

    def _time_when_over(self, issued: Sequence[Op]) -> float:
        """It is the same for all collectives of a fence, since XLA starts them in any order."""
        sent = [self._events[op] for op in issued if op in self._events]
        if not sent:
            return math.inf
        end_s = max(event.start_s + event.transfer_s for event in sent)
        return sent[0].start_s + _PATIENCE * (end_s - sent[0].start_s)

    def _last_result(self, slot: list[Op]) -> Sequence[Value]:
        """What shows that the last anchor has run. A product is awaited as its sum, which the same kernel can make."""
        if not self._last_anchor:
            return ()
        results = self._last_anchor.results[:1]
        if self._last_anchor.name in traits.CONVERTS_OPERANDS and self._uses[results[0]] == 1:
            sums = [op for op in slot if op.name in traits.ADDS and results[0] in op.operands]
            if sums and not any(self._is_fused(value) or self._is_sent(value) for value in sums[0].operands):
                return sums[0].results
        return results

    def _is_fused(self, value: Value) -> bool:
        producer = self._producers.get(value)
        return producer is not None and not is_anchor(producer) and not transfers_of(producer)

    def _is_sent(self, value: Value) -> bool:
        return value in self._producers and bool(transfers_of(self._producers[value]))

    def hold_later_steps(self, slot: list[Op], fenced: Collection[Op]) -> None:
        """XLA would start the next step of a reshard before the last anchor, and wait there for the step before."""
        needed: set[Value] = set()
        for op in reversed(slot):
            if (transfers_of(op) and op not in fenced) or not needed.isdisjoint(op.results):
                needed.update(op.operands)
        arriving = [value for op in self._in_flight for value in op.results if value in needed]
        if arriving and self._last_anchor:
            self._pass([*arriving, *self._last_anchor.results[:1]], self._last_anchor)

    def _issued_with(self, anchor: Op, collectives: list[Op]) -> tuple[list[Op], list[Op]]:
        """Those that start at the anchor's fence, and those that are left to the next fence. Any others are awaited.

        Those at risk go alone. Either the kernels wait for them, or the link idles after them until the anchor is over.
        """
        at_risk = self._at_risk(collectives)
        others = [op for op in collectives if op not in at_risk]
        at_risk_s = sum(self._events[op].transfer_s for op in at_risk)
        idle_s = self._events[anchor].seconds - at_risk_s if anchor in self._events else math.inf
        return (at_risk, others) if idle_s < at_risk_s else (others, [])

    def _at_risk(self, collectives: list[Op]) -> list[Op]:
        """XLA starts the collectives of one fence in any order. A short one that is needed soon may then be late."""
        sent = [self._events[op] for op in collectives if op in self._events]
        all_end_s = max([event.start_s + event.transfer_s for event in sent], default=0.0)

        def is_at_risk(event: Event) -> bool:
            needed_s = min([self._first_reads.get(value, math.inf) for value in event.op.results], default=math.inf)
            # It is as likely to go first as last.
            return (all_end_s - needed_s) / 2 > event.start_s + event.transfer_s - sent[0].start_s

        return [event.op for event in sent if is_at_risk(event)]

    def _time_of_fence(self, slot: list[Op], anchor: Op, passing: Iterable[Value]) -> float:
        """The kernels of the slot that it does not need come after it. Attention's softmax is a long one."""
        if anchor not in self._events:
            return -math.inf
        before = _ops_that_make(slot, passing)
        after = [self._events[op] for op in slot if op in self._events and op not in before]
        return self._events[anchor].start_s - sum(event.compute_s + event.memory_s for event in after)

    def _add_fence(self, slot: list[Op], held_back: list[Value], awaited: list[Value]) -> None:
        """Only the ops that make what passes it come before it. What they read needs no awaiting."""
        before = _ops_that_make(slot, [*held_back, *awaited])
        read = {value for op in before for value in op.operands}
        self.append(op for op in slot if op in before)
        passing = [*held_back, *(value for value in awaited if value not in read)]
        self._pass(passing, self._last_anchor or slot[-1])
        self.append(op for op in slot if op not in before)

    def _pass(self, values: Iterable[Value], located_at: Op) -> None:
        passing = [value for value in dict.fromkeys(values) if value.type.is_tensor]
        self.b.location = located_at.location
        self._passed.update(zip(passing, self.b.barrier(list(map(self.latest, passing))), strict=True))

    def _entry_of(self, anchor: Op) -> Value | None:
        """The operand by which the anchor waits: if possible one that is stored anyway, so that no fusion is lost.

        Any other has to be stored for the fence, so the smallest is taken.
        """

        def is_conversion(value: Value) -> bool:
            producer = self._producers.get(value)
            return producer is not None and producer.name in traits.ELEMENTWISE and len(producer.operands) == 1

        tensors = [value for value in anchor.operands if value.known is None and value.type.is_tensor and value.rank]
        stored = [value for value in tensors if not self._is_fused(value)]
        if stored:
            return stored[0]
        return min(tensors, key=lambda value: (is_conversion(value), value.type.bytes), default=None)


def _ops_that_make(slot: list[Op], values: Iterable[Value]) -> set[Op]:
    """Their producers in the slot, and all there that those need."""
    needed = set(values)
    found = set()
    for op in reversed(slot):
        if not needed.isdisjoint(op.results):
            found.add(op)
            needed.update(op.operands)
    return found


def _first_reads(region: Region, events: Mapping[Op, Event]) -> dict[Value, float]:
    """When each value is first read by a kernel or a collective outside of loops."""
    times: dict[Value, float] = {}
    for op in reversed(region.ops):
        if op in events:
            time = events[op].start_s
        else:
            time = min([times.get(value, math.inf) for value in op.results], default=math.inf)
        times.update({value: min(time, times.get(value, math.inf)) for value in op.operands})
    return times


def _left_in_flight(slot: list[Op], anchor: Op) -> list[Op]:
    """The collectives of a slot that neither the anchor waits for, nor a kernel of the slot."""
    needed = set(anchor.inputs)
    backwards = []
    for op in reversed(slot):
        if transfers_of(op) and needed.isdisjoint(op.results):
            backwards.append(op)
        needed.update(op.operands)
    return backwards[::-1]
