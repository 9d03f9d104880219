"""The estimate: what a per-device program computes, sends and holds, op by op.

A plan's cost, its report, the advice and the memory limit all read this one timeline. The search's tables are its
additive approximation, and are built from the same `prices`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from shardwright.core.cost import prices
from shardwright.core.cost.memory import MemoryProfile, Residence, memory_profile
from shardwright.core.ir import Op, Region
from shardwright.core.ir.collectives import OVERLAPS, Transfer, transfers_of
from shardwright.core.ir.loops import TRIPS
from shardwright.core.ir.program import LOOPS
from shardwright.core.rules import Rule, rules_for
from shardwright.core.target import Hardware

# An op without a rule is taken to be cheap, and to be fused with a neighbour as often as not.
_UNKNOWN_WRITES = 0.5


class Work(NamedTuple):
    """What one run of an op does on the device itself."""

    flops: float
    touched_bytes: float  # through memory


class Event(NamedTuple):
    """One op that computes, or one collective. The figures are totals over all of its `trips`."""

    op: Op
    position: int  # of the op in the main function, or of the loop or branch around it
    trips: int
    flops: float
    received_bytes: float
    compute_s: float
    memory_s: float
    transfer_s: float
    transfer: Transfer | None

    @property
    def seconds(self) -> float:
        return self.compute_s + self.memory_s + self.transfer_s


def touched_bytes(rule: Rule, operand_bytes: Sequence[float], result_bytes: Sequence[float]) -> float:
    """What an op moves through memory, given the sizes of its tiles."""
    read = sum([share * size for share, size in zip(rule.reads, operand_bytes, strict=False)])
    return read + rule.writes * sum(result_bytes)


class Timeline:
    """Ops run one after another. A loop of unknown length counts once, and a `case` as its costliest branch.

    Time and memory are each worked out when first asked for: the limit needs only the one, and a price the other.
    """

    def __init__(self, body: Region, hardware: Hardware, residence: Residence, work: dict[Hashable, Work]) -> None:
        self._body = body
        self._hardware = hardware
        self._residence = residence
        self._work = work

    @cached_property
    def events(self) -> list[Event]:
        return [event for position, op in enumerate(self._body.ops) for event in self._events_of(op, position, 1)]

    @cached_property
    def memory(self) -> MemoryProfile:
        """Its curve has the bytes that are alive at each `position`."""
        return memory_profile(self._body, self._residence)

    @cached_property
    def collectives(self) -> list[tuple[Event, Transfer]]:
        return [(event, event.transfer) for event in self.events if event.transfer]

    @cached_property
    def seconds(self) -> float:
        return sum([event.seconds for event in self.events])

    @property
    def received_bytes(self) -> float:
        return sum([event.received_bytes for event in self.events])

    @property
    def flops(self) -> float:
        return sum([event.flops for event in self.events])

    def _events_of(self, op: Op, position: int, trips: int) -> Iterator[Event]:
        if transfers := transfers_of(op):
            for transfer in transfers:
                if transfer.axes:
                    yield self._communicating(op, transfer, position, trips)
        elif op.name in LOOPS:
            for region in op.regions:
                yield from self._events_in(region, position, trips * op.attr(TRIPS, 1))
        elif op.name in ("sw.case", "sw.manual"):
            branches = [self._events_in(branch, position, trips) for branch in op.regions]
            yield from max(branches, key=lambda events: sum(event.seconds for event in events))
        elif op.operands and op.results:
            yield self._computing(op, position, trips)

    def _events_in(self, region: Region, position: int, trips: int) -> list[Event]:
        return [event for op in region.ops for event in self._events_of(op, position, trips)]

    def _computing(self, op: Op, position: int, trips: int) -> Event:
        signature = op.signature()
        if signature not in self._work:
            self._work[signature] = _work_of(op)
        work = self._work[signature]
        compute_s = trips * prices.compute_seconds(self._hardware, work.flops)
        memory_s = trips * prices.memory_seconds(self._hardware, work.touched_bytes)
        return Event(op, position, trips, trips * work.flops, 0, compute_s, memory_s, 0, None)

    def _communicating(self, op: Op, transfer: Transfer, position: int, trips: int) -> Event:
        hardware = self._hardware
        received = prices.received_bytes(transfer.kind, transfer.operand_bytes, transfer.members)
        hidden_s = prices.hidden_seconds(hardware, op.attr(OVERLAPS, 0))
        transfer_s = trips * prices.link_over(hardware, transfer.axes).seconds(received, hidden_s)
        memory_s = trips * prices.memory_seconds(hardware, _transposed_bytes(op))
        return Event(op, position, trips, 0, trips * received, 0, memory_s, transfer_s, transfer)


def estimate(
    body: Region, hardware: Hardware, residence: Residence | None = None, work: dict[Hashable, Work] | None = None
) -> Timeline:
    """The timeline of a per-device program. Those who estimate many programs can share one `work`, as a cache."""
    return Timeline(body, hardware, residence or Residence(), {} if work is None else work)


def _work_of(op: Op) -> Work:
    result_bytes = [value.type.bytes for value in op.results]
    rules = rules_for(op)
    if not rules:
        return Work(0, _UNKNOWN_WRITES * sum(result_bytes))
    operand_bytes = [value.type.bytes for value in op.operands]
    return Work(rules[0].flops, touched_bytes(rules[0], operand_bytes, result_bytes))


def _transposed_bytes(collective: Op) -> float:
    """The memory traffic of the copies that bring the dimensions of a collective to the front."""
    larger = max(collective.operands + collective.results, key=lambda value: value.type.size)
    dims = {collective.attr(name, 0) for name in ("dim", "split", "concat")}
    copies = sum(math.prod(larger.shape[:dim]) > 1 for dim in dims)
    return prices.TRANSPOSE_PASSES * larger.type.bytes * copies
