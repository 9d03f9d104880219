"""Put off the ops that use a collective's result until it has arrived, or until an anchor needs them.

So a gradient is reduced behind the backward pass of the layers before it, and only then added or stored.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.schedule.tasks import MAX_DISTANCE, Tasks, bytes_of

# So that a collective can start before an anchor and not after, that may wait for this share of the shorter of the two.
_PATIENCE = 0.3


class _InFlight(NamedTuple):
    end_s: float
    operand_bytes: float  # which are held until then
    anchors_before: int


def use_late(tasks: Tasks, room: Sequence[float]) -> Region:
    """The operands of the collectives in flight and of the ops that wait fit each anchor's `room`, in bytes."""
    order = _Order(tasks, room)
    for op in tasks.region.ops:
        order.add(op)
    return tasks.region.with_ops([*order.ops, *order.waiting])


class _Order:
    """Follows the two streams, as the timeline does."""

    def __init__(self, tasks: Tasks, room: Sequence[float]) -> None:
        self.ops: list[Op] = []
        self.waiting: dict[Op, None] = {}
        self._tasks = tasks
        self._room = room
        self._now = 0.0
        self._link_free = 0.0
        self._anchors = 0
        self._arrivals: dict[Value, float] = {}
        self._in_flight: deque[_InFlight] = deque()

    def add(self, op: Op) -> None:
        if op in self._tasks.anchors:
            self._add_anchor(op)
            return
        if op.name in traits.UPDATES_IN_PLACE and self._anchors:  # It may be the first to need its large target.
            self._wait_for_room(op, self._room[self._anchors - 1])
        if self._can_run(op):
            self._run(op)
        else:
            self.waiting[op] = None

    def _add_anchor(self, anchor: Op) -> None:
        for op in self._tasks.with_ancestors(anchor, self.waiting.__contains__)[:-1]:
            del self.waiting[op]
            self._run(op)
        self._wait_for_room(anchor, self._room[self._anchors])
        self._wait_for_next_steps(anchor)
        self._run(anchor)
        self._anchors += 1
        self._run_what_has_arrived()

    def _wait_for_room(self, op: Op, room: float) -> None:
        in_flight = self._in_flight
        self._run_what_has_arrived()
        while in_flight:
            oldest = in_flight[0]
            is_too_old = self._anchors - oldest.anchors_before >= MAX_DISTANCE
            if oldest.end_s > self._now and not is_too_old and self._has_room(op, room):
                return
            if in_flight.popleft().end_s > self._now:
                self._now = oldest.end_s
                self._run_what_has_arrived()

    def _wait_for_next_steps(self, anchor: Op) -> None:
        """A collective that waits for a short one would otherwise leave the link idle for the whole anchor."""
        anchor_s = self._tasks.seconds.get(anchor, 0.0)
        while self.waiting and self._link_free > self._now:
            blocked_s = max([self._tasks.on_link.get(op, 0.0) for op in self.waiting])
            if self._link_free - self._now >= _PATIENCE * min(anchor_s, blocked_s):
                return
            self._now = self._link_free
            self._run_what_has_arrived()

    def _has_room(self, op: Op, room: float) -> bool:
        if room == math.inf:
            return True
        return sum(flight.operand_bytes for flight in self._in_flight) + bytes_of(self._kept_alive(op)) <= room

    def _kept_alive(self, next_op: Op) -> set[Value]:
        """What ops that wait will read, and what would have been freed before `next_op` had they run in order."""
        kept = set()
        for value in {value for op in self.waiting for value in op.operands}:
            producer = self._tasks.producers.get(value)
            if producer is None or producer in self.waiting or producer in self._tasks.on_link:
                continue
            if producer.name not in traits.BROADCASTS and self._last_reads[value] < self._positions[next_op]:
                kept.add(value)
        return kept

    @cached_property
    def _positions(self) -> dict[Op, int]:
        return {op: position for position, op in enumerate(self._tasks.region.ops)}

    @cached_property
    def _last_reads(self) -> dict[Value, int]:
        return {value: position for op, position in self._positions.items() for value in op.inputs}

    def _run_what_has_arrived(self) -> None:
        for op in list(self.waiting):
            if self._can_run(op):
                del self.waiting[op]
                self._run(op)

    def _can_run(self, op: Op) -> bool:
        if not self.waiting and self._link_free <= self._now:
            return True
        if any(self._tasks.producers.get(value) in self.waiting for value in op.operands):
            return False
        return self._arrival_of(op) <= self._now

    def _arrival_of(self, op: Op) -> float:
        return max([self._arrivals.get(value, 0.0) for value in op.inputs], default=0.0)

    def _run(self, op: Op) -> None:
        self.ops.append(op)
        on_link = self._tasks.on_link.get(op)
        if self._link_free > self._now:
            self._now = max(self._now, self._arrival_of(op))
        self._now += self._tasks.seconds.get(op, 0.0)
        if on_link is not None:
            self._link_free = max(self._link_free, self._now) + on_link
            self._arrivals.update(dict.fromkeys(op.results, self._link_free))
            self._in_flight.append(_InFlight(self._link_free, bytes_of(op.operands), self._anchors))
