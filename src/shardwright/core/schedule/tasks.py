"""How the scheduler sees the ops of a per-device region.

An *anchor* keeps its place: a long kernel, a loop or a branch, a barrier, or an op with effects. Collectives are moved
past anchors, and the *light* ops that feed them or follow them go along.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from functools import cached_property

from shardwright.core.cost import prices
from shardwright.core.cost.kernels import KernelCosts
from shardwright.core.cost.timeline import estimate
from shardwright.core.ir import Op, Region, Value, traits
from shardwright.core.ir.collectives import transfers_of
from shardwright.core.ir.program import CONTROL_FLOW

# A collective is moved past at most so many anchors. That is about one layer of a transformer's backward pass, and
# keeps the scheduler linear where the link is always behind.
MAX_DISTANCE = 24

REDUCTIONS = ("all_reduce", "reduce_scatter")


def is_anchor(op: Op) -> bool:
    return op.name in traits.OWN_KERNEL or op.name in CONTROL_FLOW or op.name == "sw.barrier" or op.has_effects


def bytes_of(values: Iterable[Value]) -> float:
    return sum(value.type.bytes for value in values)


def is_reduction(op: Op) -> bool:
    return any(transfer.kind in REDUCTIONS for transfer in transfers_of(op))


class Tasks:
    """
    Attributes:
        on_link: the seconds of each collective that may be moved.
        producers: the op of each value that is made directly in the region.
    """

    def __init__(self, region: Region, kernels: KernelCosts) -> None:
        self.region = region
        self.anchors = set(filter(is_anchor, region.ops))
        self.producers = {value: op for op in region.ops for value in op.results}
        self.on_link: dict[Op, float] = {}
        self._kernels = kernels
        for op in region.ops:
            if op not in self.anchors and (sent := [transfer for transfer in transfers_of(op) if transfer.axes]):
                self.on_link[op] = sum(prices.collective_seconds(kernels.hardware, transfer) for transfer in sent)

    @cached_property
    def seconds(self) -> dict[Op, float]:
        """What each op takes on the stream of kernels, if anything."""
        kernels = self._kernels
        seconds = {op: kernel.seconds for op, kernel in kernels.of_region(self.region).items()}
        for op in self.anchors:
            if op.name in CONTROL_FLOW:
                seconds[op] = estimate(Region((), (op,), ()), kernels.hardware, kernels=kernels).seconds
        return seconds

    def reordered(self, region: Region) -> Tasks:
        """For the same ops in another order. That changes their fusion too little to be worth pricing them again."""
        tasks = copy.copy(self)
        tasks.region = region
        return tasks

    def with_contention(self, share: float) -> Tasks:
        """If kernels lose this share of their speed beside a collective, it takes that much less work to hide one."""
        tasks = copy.copy(self)
        tasks.on_link = {op: (1 - share) * seconds for op, seconds in self.on_link.items()}
        return tasks

    def with_ancestors(self, op: Op, is_pending: Callable[[Op], bool]) -> list[Op]:
        """`op`, after those of the ops that it needs which are pending, in an order in which they can run."""
        ordered: dict[Op, None] = {}
        stack = [op]
        while stack:
            needed = [self.producers.get(value) for value in stack[-1].inputs]
            missing = [producer for producer in needed if producer and producer not in ordered and is_pending(producer)]
            if missing:
                stack += missing
            else:
                ordered[stack.pop()] = None
        return list(ordered)
