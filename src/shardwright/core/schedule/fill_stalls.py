"""Hold back the work that no kernel needs, and use it to fill the gaps on both streams.

In a backward pass that *side work* is the matmuls that give the weights' gradients, and their reductions. Such a matmul
runs while an activation's gradient is resharded for the next layer, which nothing else could hide. Such a reduction is
issued when the link has nothing else to do, so that those reshards do not queue behind several.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from shardwright.core.ir import Op, Value, traits
from shardwright.core.schedule.tasks import MAX_DISTANCE, Tasks, bytes_of
from shardwright.core.schedule.use_late import Order

# A side kernel is not spent on a wait of less than this share of its time.
_SHORTEST_STALL = 0.2


def side_work(tasks: Tasks, carried: Mapping[Value, Value]) -> set[Op]:
    """In the body of a loop, `carried` has what it returns for each argument."""
    needed = _needed_by_anchors(tasks, ())
    if for_next_trip := [following for argument, following in carried.items() if argument in needed]:
        needed = _needed_by_anchors(tasks, for_next_trip)
    kernels = [op for op in tasks.anchors if op.name in traits.OWN_KERNEL and not op.has_effects]
    return {op for op in (*kernels, *tasks.on_link) if needed.isdisjoint(op.results)}


def _needed_by_anchors(tasks: Tasks, returned: Collection[Value]) -> set[Value]:
    needed = set(returned)
    for op in reversed(tasks.region.ops):
        if op in tasks.anchors or not needed.isdisjoint(op.results):
            needed.update(op.inputs)
    return needed


class FillingOrder(Order):
    """It holds back the `side` work while its operands fit the room, and at most `most_kernels` kernels at a time."""

    def __init__(self, tasks: Tasks, room: Sequence[float], side: Collection[Op], most_kernels: int) -> None:
        super().__init__(tasks, room)
        self._side = side
        self._most_kernels = most_kernels
        self._held: dict[Op, int] = {}  # with the number of anchors that had run by then
        self._behind: dict[Op, set[Op]] = {}  # the ops that need one of them, each with the producers that it lacks
        self._followers: dict[Op, list[Op]] = defaultdict(list)

    def add(self, op: Op) -> None:
        producers = [self.tasks.producers[value] for value in op.inputs if value in self.tasks.producers]
        if lacking := {producer for producer in producers if producer in self._held or producer in self._behind}:
            self._behind[op] = lacking
            for producer in lacking:
                self._followers[producer].append(op)
        elif op in self._side:
            self._held[op] = self.anchors_run
            while len(self._held) > MAX_DISTANCE:
                self._release(next(iter(self._held)))
        elif op in self.tasks.anchors:
            self._release_excess()
            self._fill_stalls_before(op)
            self._feed_link_beside(op)
            super().add(op)
        else:
            super().add(op)

    def finish(self) -> None:
        while self._held:
            self._release(next(iter(self._held_kernels() or self._held)))
        super().finish()

    def _held_kernels(self) -> list[Op]:
        return [op for op in self._held if op in self.tasks.anchors]

    def _release_excess(self) -> None:
        while len(kernels := self._held_kernels()) > self._most_kernels:
            self._release(kernels[0])
        while self._held:
            oldest, since = next(iter(self._held.items()))
            operands = {value for op in self._held for value in op.operands}
            room = min(self.room[since : self.anchors_run + self._most_kernels + 1])
            if bytes_of(operands) <= room / 2 and self.anchors_run - since < MAX_DISTANCE:
                return
            self._release(oldest)

    def _fill_stalls_before(self, anchor: Op) -> None:
        """A reshard in several steps may stall at each."""
        for op in self.tasks.with_ancestors(anchor, self.waiting.__contains__):
            while (op is anchor or op in self.waiting) and (filler := self._filler_for(op)):
                self._release(filler)
            if op in self.waiting:
                del self.waiting[op]
                self.run(op)

    def _filler_for(self, op: Op) -> Op | None:
        stall_s = self.arrival_of(op) - self.now
        for kernel in self._held_kernels() if stall_s > 0 else ():
            if stall_s > _SHORTEST_STALL * self.tasks.seconds.get(kernel, 0.0) and self.can_run(kernel):
                return kernel
        return None

    def _feed_link_beside(self, anchor: Op) -> None:
        """Issue collectives until the link is busy for as long as the anchor runs."""
        end_s = max(self.now, self.arrival_of(anchor)) + self.tasks.seconds.get(anchor, 0.0)
        for op in [op for op in self._held if op in self.tasks.on_link]:
            if self.link_free >= end_s:
                return
            if self.can_run(op):
                self._release(op)

    def _release(self, op: Op) -> None:
        if op in self.tasks.anchors:
            self._feed_link_beside(op)
        del self._held[op]
        ready = [op]
        for current in ready:
            super().add(current)
            for follower in self._followers.pop(current, ()):
                self._behind[follower].remove(current)
                if not self._behind[follower]:
                    del self._behind[follower]
                    if follower in self._side:
                        self._held[follower] = self.anchors_run
                    else:
                        ready.append(follower)
