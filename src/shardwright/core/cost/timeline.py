"""The estimate: what a per-device program computes, sends and holds, op by op.

A plan's cost, its report, the advice and the memory limit all read this one timeline. The search's tables are its
additive approximation, and are built from the same `prices`.

Ops are issued in the program's order. On a machine with two streams, kernels run one after another on the first, and
collectives on the second. A collective starts when its operand and the link are ready, and costs only what a later
op waits for it: its *exposed* time. A trip of a loop ends when all its collectives have.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from shardwright.core.cost import prices
from shardwright.core.cost.kernels import Kernel, KernelCosts
from shardwright.core.cost.memory import MemoryProfile, Residence, copied_carries, memory_profile
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.collectives import OVERLAPS, Transfer, transfers_of
from shardwright.core.ir.loops import OVERFLOW, TRIPS
from shardwright.core.ir.program import CONTROL_FLOW, LOOPS
from shardwright.core.target import Hardware

_NO_KERNEL = Kernel(0, 0, 0)


class Repeat(NamedTuple):
    """A loop around an event, whose trips start `period_s` apart."""

    trips: int
    period_s: float


@dataclass(slots=True, eq=False)
class Event:
    """One op that computes, or one collective. The figures are totals over all of its `trips`.

    Attributes:
        position: that of the op in the main function, or of the loop or branch around it.
        start_s: when its first run starts. For a collective, that is on the link.
        transfer_s: how long a collective takes on the link, and `exposed_s` for how much of that nothing is computed.
        repeats: the loops around it, the innermost first.
    """

    op: Op
    position: int
    trips: int
    start_s: float
    flops: float
    compute_s: float
    memory_s: float
    received_bytes: float = 0.0
    transfer_s: float = 0.0
    exposed_s: float = 0.0
    transfer: Transfer | None = None
    repeats: tuple[Repeat, ...] = ()

    @property
    def seconds(self) -> float:
        """What it adds to the step."""
        return self.compute_s + self.memory_s + self.exposed_s


class Timeline:
    """A loop of unknown length counts once, unless it is for an overflow, and a `case` as its costliest branch.

    Time and memory are each worked out when first asked for: the limit needs only the one, and a price the other.
    """

    def __init__(self, body: Region, kernels: KernelCosts, residence: Residence) -> None:
        self._body = body
        self._kernels = kernels
        self._residence = residence

    @cached_property
    def events(self) -> list[Event]:
        return _Streams(self._kernels, 1, 0.0, None).run(self._body).events

    @cached_property
    def memory(self) -> MemoryProfile:
        """Its curve has the bytes that are alive at each `position`."""
        return memory_profile(self._body, self._residence, self._kernels)

    @cached_property
    def collectives(self) -> list[tuple[Event, Transfer]]:
        return [(event, event.transfer) for event in self.events if event.transfer]

    @cached_property
    def seconds(self) -> float:
        return sum([event.seconds for event in self.events])

    @property
    def exposed_seconds(self) -> float:
        return sum([event.exposed_s for event, _ in self.collectives])

    @property
    def exposed_by_axis(self) -> dict[str, float]:
        """A collective counts for each axis that it spans."""
        seconds: dict[str, float] = defaultdict(float)
        for event, transfer in self.collectives:
            for name in {axis.name for axis in transfer.axes}:
                seconds[name] += event.exposed_s
        return seconds

    @property
    def received_bytes(self) -> float:
        return sum([event.received_bytes for event in self.events])

    @property
    def flops(self) -> float:
        return sum([event.flops for event in self.events])


class _InFlight(NamedTuple):
    event: Event
    end_s: float


class _Streams:
    """Runs a region once, from the time `start_s` on. That run stands for `trips` of them."""

    def __init__(self, kernels: KernelCosts, trips: int, start_s: float, position: int | None) -> None:
        self.events: list[Event] = []
        self.now = start_s  # on the stream of kernels
        self._kernels = kernels
        self._hardware = kernels.hardware
        self._trips = trips
        self._position = position
        self._link_free = start_s
        self._in_flight: list[_InFlight] = []  # in the order in which they end
        self._arrivals: dict[Value, float] = {}  # of what collectives give, and of what is only relabelled from that

    def run(self, region: Region) -> _Streams:
        kernels = self._kernels.of_region(region)
        for position, op in enumerate(region.ops):
            position = position if self._position is None else self._position
            kernel = kernels.get(op, _NO_KERNEL)
            if transfers := transfers_of(op):
                self._wait_until(self._arrival_of(op.operands))
                self._communicate(op, position, kernel, transfers)
            elif op.name in CONTROL_FLOW:
                self._wait_until(self._arrival_of(op.inputs))
                self._run_regions(op, position)
            elif kernel.seconds or op.name == "sw.barrier":
                self._wait_until(self._arrival_of(op.operands))
                self._compute(op, position, kernel)
            elif self._in_flight and (arrival := self._arrival_of(op.operands)) > self.now:
                self._arrivals.update(dict.fromkeys(op.results, arrival))
        self._wait_until(self._link_free)
        return self

    def _arrival_of(self, values: Iterable[Value]) -> float:
        return max([self._arrivals.get(value, 0.0) for value in values], default=0.0) if self._in_flight else 0.0

    def _wait_until(self, time: float) -> None:
        """The wait is charged to the collectives that hold the link meanwhile."""
        if time <= self.now:
            return
        for event, end_s in self._in_flight:
            event.exposed_s += self._trips * max(min(end_s, time) - max(event.start_s, self.now), 0)
        self._in_flight = [flight for flight in self._in_flight if flight.end_s > time]
        self.now = time

    def _compute(self, op: Op, position: int, kernel: Kernel) -> Event:
        trips = self._trips
        if self._in_flight:
            slowed_s = prices.contention_seconds(self._hardware, kernel.seconds, self._link_free - self.now)
            kernel = kernel._replace(memory_s=kernel.memory_s + slowed_s)
        event = Event(
            op, position, trips, self.now, trips * kernel.flops, trips * kernel.compute_s, trips * kernel.memory_s
        )
        self.events.append(event)
        self.now += kernel.seconds
        return event

    def _communicate(self, op: Op, position: int, copies: Kernel, transfers: Iterable[Transfer]) -> None:
        hardware = self._hardware
        for transfer in transfers:
            if not transfer.axes:
                continue
            event = self._compute(op, position, copies)
            copies = _NO_KERNEL
            seconds = prices.collective_seconds(hardware, transfer)
            event.transfer = transfer
            event.received_bytes = self._trips * prices.received_bytes(
                transfer.kind, transfer.operand_bytes, transfer.members
            )
            event.transfer_s = self._trips * seconds
            event.start_s = max(self.now, self._link_free)
            if hardware.streams == 1:
                exposed_s = prices.collective_seconds(hardware, transfer, op.attr(OVERLAPS, 0))
                event.exposed_s = self._trips * exposed_s
                self.now += exposed_s
            else:
                self._link_free = event.start_s + seconds
                self._in_flight.append(_InFlight(event, self._link_free))
                self._arrivals.update(dict.fromkeys(op.results, self._link_free))

    def _run_regions(self, op: Op, position: int) -> None:
        """Transfers from around a loop or a branch go on beside it."""
        if op.name not in LOOPS:
            branches = [_Streams(self._kernels, self._trips, self.now, position).run(branch) for branch in op.regions]
            slowest = max(branches, key=lambda branch: branch.now)
            self.events += slowest.events
            self.now = slowest.now
            return
        trips = 0 if op.attr(OVERFLOW) else op.attr(TRIPS, 1)
        inner = _Streams(self._kernels, self._trips * trips, self.now, position)
        for region in op.regions:
            inner.run(region)
        if self._hardware.chip:
            for carry in copied_carries(op):
                seconds = prices.kernel_seconds(self._hardware, 0, 2 * carry.next.type.bytes)
                inner._compute(op, position, Kernel(0, 0, seconds))
        repeat = Repeat(trips, inner.now - self.now)
        for event in inner.events:
            event.repeats += (repeat,)
        self.events += inner.events
        self.now += trips * repeat.period_s


def estimate(
    body: Region, hardware: Hardware, residence: Residence | None = None, kernels: KernelCosts | None = None
) -> Timeline:
    """The timeline of a per-device program. Those who estimate many programs can share their `kernels`."""
    return Timeline(body, kernels or KernelCosts(hardware), residence or Residence())
