"""Put off the ops that use a collective's result until it has arrived, or until an anchor needs them.

So a gradient is reduced behind the backward pass of the layers before it, and only then added or stored.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from shardwright.core.ir import Op, Value, traits
from shardwright.core.schedule.tasks import MAX_DISTANCE, Tasks, bytes_of

# So that a collective can start before an anchor and not after, that may wait for this share of the shorter of the two.
_PATIENCE = 0.3


class _InFlight(NamedTuple):
    end_s: float
    operand_bytes: float  # which are held until then
    anchors_before: int


class Order:
    """Follows the two streams, as the timeline does. `now` is the time on that of the kernels.

    The operands of the collectives in flight and of the ops that wait fit each anchor's `room`, in bytes.
    """

    def __init__(self, tasks: Tasks, room: Sequence[float]) -> None:
        self.ops: list[Op] = []
        self.waiting: dict[Op, None] = {}
        self.tasks = tasks
        self.room = room
        self.now = 0.0
        self.link_free = 0.0
        self.anchors_run = 0
        self._arrivals: dict[Value, float] = {}
        self._in_flight: deque[_InFlight] = deque()

    def of_all_ops(self) -> Order:
        for op in self.tasks.region.ops:
            self.add(op)
        self.finish()
        return self

    def finish(self) -> None:
        for op in self.waiting:
            self.run(op)
        self.now = max(self.now, self.link_free)

    def add(self, op: Op) -> None:
        if op in self.tasks.anchors:
            self._add_anchor(op)
            return
        if op.name in traits.UPDATES_IN_PLACE and self.anchors_run:  # It may be the first to need its large target.
            self._wait_for_room(op, self.room[self.anchors_run - 1])
        if self.can_run(op):
            self.run(op)
        else:
            self.waiting[op] = None

    def _add_anchor(self, anchor: Op) -> None:
        for op in self.tasks.with_ancestors(anchor, self.waiting.__contains__)[:-1]:
            del self.waiting[op]
            self.run(op)
        self._wait_for_room(anchor, self.room[self.anchors_run])
        self._wait_for_next_steps(anchor)
        self.run(anchor)
        self.anchors_run += 1
        self._run_what_has_arrived()

    def _wait_for_room(self, op: Op, room: float) -> None:
        in_flight = self._in_flight
        self._run_what_has_arrived()
        while in_flight:
            oldest = in_flight[0]
            is_too_old = self.anchors_run - oldest.anchors_before >= MAX_DISTANCE
            if oldest.end_s > self.now and not is_too_old and self._has_room(op, room):
                return
            if in_flight.popleft().end_s > self.now:
                self.now = oldest.end_s
                self._run_what_has_arrived()

    def _wait_for_next_steps(self, anchor: Op) -> None:
        """A collective that waits for a short one would otherwise leave the link idle for the whole anchor."""
        anchor_s = self.tasks.seconds.get(anchor, 0.0)
        while self.waiting and self.link_free > self.now:
            blocked_s = max([self.tasks.on_link.get(op, 0.0) for op in self.waiting])
            if self.link_free - self.now >= _PATIENCE * min(anchor_s, blocked_s):
                return
            self.now = self.link_free
            self._run_what_has_arrived()

    def _has_room(self, op: Op, room: float) -> bool:
        if room == math.inf:
            return True
        return sum(flight.operand_bytes for flight in self._in_flight) + bytes_of(self._kept_alive(op)) <= room

    def _kept_alive(self, next_op: Op) -> set[Value]:
        """What ops that wait will read, and what would have been freed before `next_op` had they run in order."""
        kept = set()
        for value in {value for op in self.waiting for value in op.operands}:
            producer = self.tasks.producers.get(value)
            if producer is None or producer in self.waiting or producer in self.tasks.on_link:
                continue
            if producer.name not in traits.BROADCASTS and self._last_reads[value] < self._positions[next_op]:
                kept.add(value)
        return kept

    @cached_property
    def _positions(self) -> dict[Op, int]:
        return {op: position for position, op in enumerate(self.tasks.region.ops)}

    @cached_property
    def _last_reads(self) -> dict[Value, int]:
        return {value: position for op, position in self._positions.items() for value in op.inputs}

    def _run_what_has_arrived(self) -> None:
        for op in list(self.waiting):
            if self.can_run(op):
                del self.waiting[op]
                self.run(op)

    def can_run(self, op: Op) -> bool:
        if not self.waiting and self.link_free <= self.now:
            return True
        if any(self.tasks.producers.get(value) in self.waiting for value in op.operands):
            return False
        return self.arrival_of(op) <= self.now

    def arrival_of(self, op: Op) -> float:
        return max([self._arrivals.get(value, 0.0) for value in op.inputs], default=0.0)

    def run(self, op: Op) -> None:
        self.ops.append(op)
        on_link = self.tasks.on_link.get(op)
        if self.link_free > self.now:
            self.now = max(self.now, self.arrival_of(op))
        self.now += self.tasks.seconds.get(op, 0.0)
        if on_link is not None:
            self.link_free = max(self.link_free, self.now) + on_link
            self._arrivals.update(dict.fromkeys(op.results, self.link_free))
            self._in_flight.append(_InFlight(self.link_free, bytes_of(op.operands), self.anchors_run))
