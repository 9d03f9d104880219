"""Issue each collective early enough that the kernels before its user hide it.

A reduction goes as soon as its operand exists, since that also frees memory, and so does a reshard of its result if
there is room. Any other collective fills memory, so it goes as late as it can while the link still keeps up. That is
how the next layer's weights come to be prefetched.

The anchors cut a region into *slots*: slot i has the ops just before anchor i.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.schedule.tasks import MAX_DISTANCE, Tasks, bytes_of, is_reduction


class Deadlines:
    """When each collective must start so that no kernel waits for it. Times count the kernels alone.

    Attributes:
        anchor_starts: when each anchor starts.
        slots, first_slots: for each collective, the slot that it is in, and the first in which it could be.
        eager: the collectives that go as soon as they can.
        latest_starts: one that is negative cannot be met inside the region.
        room_left: the bytes that each anchor has to spare beside the results of the eager collectives.
    """

    def __init__(self, tasks: Tasks, room: Sequence[float]) -> None:
        self.room_left = np.array(room, float)
        self.anchor_starts: list[float] = []
        self.slots: dict[Op, int] = {}
        self.first_slots: dict[Op, int] = {}
        self.eager: set[Op] = set()
        self._tasks = tasks
        self._issued: dict[Op, float] = {}
        self._walk()
        self.latest_starts = self._find_latest_starts()

    def _walk(self) -> None:
        tasks = self._tasks
        now = 0.0
        first_slot_of: dict[Value, int] = {}
        reduced: dict[Value, int] = {}  # the results of reductions and what is made of them alone, with their slots
        for op in tasks.region.ops:
            if op in tasks.anchors:
                self.anchor_starts.append(now)
                first_slot = len(self.anchor_starts)
            elif op.name in traits.UPDATES_IN_PLACE:  # Its target would be held from then on, however small the update.
                first_slot = len(self.anchor_starts)
            else:
                first_slot = max([first_slot_of.get(value, 0) for value in op.operands], default=0)
            if op in tasks.on_link:
                self.slots[op] = len(self.anchor_starts)
                self.first_slots[op] = first_slot
                self._issued[op] = now
            if op not in tasks.anchors:
                self._note_if_eager(op, reduced)
            for value in op.results:
                first_slot_of[value] = first_slot
            now += tasks.seconds.get(op, 0.0)

    def _note_if_eager(self, op: Op, reduced: dict[Value, int]) -> None:
        slot = len(self.anchor_starts)
        if not is_reduction(op):
            if not _is_made_of(op, reduced):
                return
            slot = max([reduced.get(value, 0) for value in op.operands])
            if op in self._tasks.on_link and not self._take_room(op, slot):
                return
        self.eager.add(op)
        reduced.update(dict.fromkeys(op.results, slot))

    def _take_room(self, op: Op, from_slot: int) -> bool:
        """Up to half of it. An activation may wait in pieces for the backward pass just because there is none."""
        growth = max(bytes_of(op.results) - bytes_of(op.operands), 0)
        room = self.room_left[from_slot : self.slots[op]]
        if growth > room.min(initial=math.inf) / 2:
            return False
        room -= growth
        return True

    def _find_latest_starts(self) -> dict[Op, float]:
        """From the end backwards: each must be over when it is needed, and before the link is needed for the next."""
        ends = {op: self._wanted_end(op) for op in self.slots}
        latest_starts = {}
        link_needed = math.inf
        for op in reversed(sorted(ends, key=ends.__getitem__)):  # noqa: C413  (Equal ones must be reversed too.)
            link_needed = min(link_needed, ends[op]) - self._tasks.on_link[op]
            latest_starts[op] = link_needed
        return latest_starts

    def _wanted_end(self, op: Op) -> float:
        first_slot = self.first_slots[op]
        if op not in self.eager or first_slot == len(self.anchor_starts):
            return self._issued[op]
        return self.anchor_starts[first_slot] + self._tasks.on_link[op]


def _is_made_of(op: Op, values: Collection[Value]) -> bool:
    """Scalars, such as the offsets of a slice, do not count."""
    return any(value in values for value in op.operands) and all(value in values for value in op.operands if value.rank)


def issue_early(tasks: Tasks, room: Sequence[float]) -> Region:
    """The results that arrive before their time fit the `room` that each anchor has, in bytes."""
    deadlines = Deadlines(tasks, room)
    room_left = deadlines.room_left.tolist()
    by_slot: dict[int, list[Op]] = defaultdict(list)
    for op, own_slot in deadlines.slots.items():
        slot = deadlines.first_slots[op]
        if op not in deadlines.eager:
            in_time = bisect_right(deadlines.anchor_starts, deadlines.latest_starts[op]) - 1
            slot = _reserve(room_left, max(slot, in_time, own_slot - MAX_DISTANCE), own_slot, op)
        if slot < own_slot:
            by_slot[slot].append(op)
    return _reordered(tasks, by_slot) if by_slot else tasks.region


def _reserve(room_left: list[float], wanted_slot: int, own_slot: int, op: Op) -> int:
    """The earliest slot, back to the wanted one, from which on there is room for the op's results."""
    size = bytes_of(op.results)
    slot = own_slot
    while slot > wanted_slot and size <= room_left[slot - 1]:
        slot -= 1
        room_left[slot] -= size
    return slot


def _reordered(tasks: Tasks, by_slot: dict[int, list[Op]]) -> Region:
    """Those that move go to the end of their new slot, so that what the slot's own anchor waits for goes first."""
    ops: dict[Op, None] = {}
    slot = 0
    for op in tasks.region.ops:
        if op in tasks.anchors:
            for collective in by_slot.get(slot, ()):
                ops.update(dict.fromkeys(tasks.with_ancestors(collective, lambda other: other not in ops)))
            slot += 1
        ops.setdefault(op)
    return tasks.region.with_ops(ops)
