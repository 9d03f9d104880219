"""Put off the ops that use a collective's result until it has arrived, or until an anchor needs them.

So a gradient is reduced behind the backward pass of the layers before it, and only then added or stored.
"""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

from shardwright.core.ir import Op, Region, Value
from shardwright.core.schedule.tasks import MAX_DISTANCE, Tasks, bytes_of


class _InFlight(NamedTuple):
    end_s: float
    operand_bytes: float  # which are held until then
    anchors_before: int


def use_late(tasks: Tasks, spare_bytes: float) -> Region:
    """The operands of the collectives that are in flight during an anchor take at most `spare_bytes` together."""
    order = _Order(tasks, spare_bytes)
    for op in tasks.region.ops:
        order.add(op)
    return tasks.region.with_ops([*order.ops, *order.waiting])


class _Order:
    """Follows the two streams, as the timeline does."""

    def __init__(self, tasks: Tasks, spare_bytes: float) -> None:
        self.ops: list[Op] = []
        self.waiting: dict[Op, None] = {}
        self._tasks = tasks
        self._spare_bytes = spare_bytes
        self._now = 0.0
        self._link_free = 0.0
        self._anchors = 0
        self._arrivals: dict[Value, float] = {}
        self._in_flight: deque[_InFlight] = deque()

    def add(self, op: Op) -> None:
        if op in self._tasks.anchors:
            self._add_anchor(op)
        elif self._can_run(op):
            self._run(op)
        else:
            self.waiting[op] = None

    def _add_anchor(self, anchor: Op) -> None:
        for op in self._tasks.with_ancestors(anchor, self.waiting.__contains__)[:-1]:
            del self.waiting[op]
            self._run(op)
        self._wait_for_room()
        self._run_what_has_arrived()
        self._run(anchor)
        self._anchors += 1
        self._run_what_has_arrived()

    def _wait_for_room(self) -> None:
        in_flight = self._in_flight
        while in_flight:
            oldest = in_flight[0]
            is_too_old = self._anchors - oldest.anchors_before >= MAX_DISTANCE
            is_too_much = sum(flight.operand_bytes for flight in in_flight) > self._spare_bytes
            if oldest.end_s > self._now and not (is_too_old or is_too_much):
                return
            self._now = max(self._now, in_flight.popleft().end_s)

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
