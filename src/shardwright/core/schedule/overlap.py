"""Order a per-device program so that its collectives run beside its kernels, on a machine with two streams."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from shardwright.core.cost.kernels import KernelCosts
from shardwright.core.cost.timeline import estimate
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.loops import TRIPS, body_of
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.rules.builder import TileBuilder
from shardwright.core.schedule import across_trips
from shardwright.core.schedule.fill_stalls import FillingOrder, side_work
from shardwright.core.schedule.issue_early import issue_early
from shardwright.core.schedule.tasks import Tasks, bytes_of
from shardwright.core.schedule.use_late import Order

# A loop gets more carries only for a gain of this share of its time, as the back end may have to copy them.
_WORTHWHILE = 0.003

# The gathers and the reductions of a trip share one link, so the best number of each depends on that of the others.
_SWEEPS = 2

# How many side kernels may be held back at a time, and the share of a region's time that filling stalls must gain.
_KERNELS_HELD = (0, 1, 4)
_WORTH_FILLING = 0.005
# A later prefetch has no slack if the kernels are quicker than expected, so it must gain this share.
_WORTH_LATENESS = 0.02


class _Trial(NamedTuple):
    ops: list[Op]
    seconds: float  # of one trip
    fetched: list[Op]
    deferred: list[Op]


def overlap(region: Region, builder: TileBuilder, spare_bytes: Sequence[float]) -> Region:
    """What is fetched early or held late takes about `spare_bytes` at most, which has a figure for each op."""
    return _schedule(region, builder, KernelCosts(builder.machine.hardware), spare_bytes, is_inner=False)


def _schedule(
    region: Region, builder: TileBuilder, kernels: KernelCosts, spare_bytes: Sequence[float], is_inner: bool
) -> Region:
    spare_at: dict[Op, float] = {}
    for op, spare in zip(region.ops, spare_bytes, strict=True):
        ops = _InnerScheduler(builder, kernels, spare).schedule(op) if op.name in CONTROL_FLOW else [op]
        spare_at.update(dict.fromkeys(ops, spare))
    return _reorder(region.with_ops(spare_at), kernels, spare_at, is_inner)


def _reorder(region: Region, kernels: KernelCosts, spare_at: Mapping[Op, float], is_inner: bool) -> Region:
    tasks = Tasks(region, kernels)
    if not tasks.on_link or not tasks.anchors:
        return region
    room: list[float] = []  # from each anchor until the next
    for op, spare in spare_at.items():
        if op in tasks.anchors:
            room.append(spare)
        elif room:
            room[-1] = min(room[-1], spare)
    carried = dict(zip(reversed(region.args), reversed(region.returns), strict=False)) if is_inner else {}
    order = _quickest_order(tasks, room, carried)
    cautious = region.with_ops(order.ops)
    chip = kernels.hardware.chip
    if not (is_inner and chip and chip.contention and _stalls(order)):
        return cautious
    # Prefetches that count on slowed kernels start later, and so are less in the way of urgent collectives.
    slowed = tasks.with_contention(chip.contention)
    later = region.with_ops(_quickest_order(slowed, room, carried).ops)
    cautious_s, later_s = (estimate(body, kernels.hardware, kernels=kernels).seconds for body in (cautious, later))
    return later if later_s < cautious_s * (1 - _WORTH_LATENESS) else cautious


def _stalls(order: Order) -> bool:
    return sum(order.tasks.seconds.values()) < order.now * (1 - _WORTH_FILLING)


def _quickest_order(tasks: Tasks, room: Sequence[float], carried: Mapping[Value, Value]) -> Order:
    """The anchors keep their order, unless the kernels wait for long and side work can fill the gaps."""
    tasks = tasks.reordered(issue_early(tasks, room))
    plain = Order(tasks, room).of_all_ops()
    if not _stalls(plain) or not (side := side_work(tasks, carried)):
        return plain
    counts = _KERNELS_HELD[:1] if side.isdisjoint(tasks.anchors) else _KERNELS_HELD
    filled = min((FillingOrder(tasks, room, side, count).of_all_ops() for count in counts), key=lambda order: order.now)
    return filled if filled.now < plain.now * (1 - _WORTH_FILLING) else plain


class _InnerScheduler:
    """For the inside of one loop or branch, all of which has the same `spare_bytes`."""

    def __init__(self, builder: TileBuilder, kernels: KernelCosts, spare_bytes: float) -> None:
        self._builder = builder
        self._kernels = kernels
        self._spare_bytes = spare_bytes

    def schedule(self, op: Op) -> list[Op]:
        op = op.map_control_flow(self._schedule_region)
        return self._schedule_scan(op) if op.name == "sw.scan" and op.attr(TRIPS, 0) > 1 else [op]

    def _schedule_region(self, region: Region) -> Region:
        return _schedule(region, self._builder, self._kernels, [self._spare_bytes] * len(region.ops), is_inner=True)

    def _reorder(self, region: Region) -> Region:
        return _reorder(region, self._kernels, dict.fromkeys(region.ops, self._spare_bytes), is_inner=True)

    def _schedule_scan(self, scan: Op) -> list[Op]:
        """The scan, between its prologue and its epilogue. It tries how much to move across trips."""
        tasks = Tasks(body_of(scan), self._kernels)
        if not tasks.on_link:
            return [scan]
        fetched = self._affordable(across_trips.prefetchable(tasks), lambda op: bytes_of(op.results))
        deferred = self._affordable(reversed(across_trips.deferrable(scan, tasks)), lambda op: bytes_of(op.operands))
        best = _Trial([scan], self._seconds_of_trip(scan), [], [])
        for _ in range(_SWEEPS):
            for some in _beginnings(fetched):
                best = self._better(best, scan, tasks, some, best.deferred)
            for some in _beginnings(deferred):
                best = self._better(best, scan, tasks, best.fetched, some)
            if not (best.fetched and best.deferred):
                break
        return best.ops

    def _better(self, best: _Trial, scan: Op, tasks: Tasks, fetched: list[Op], deferred: list[Op]) -> _Trial:
        ops = self._move_across_trips(scan, tasks, fetched, deferred)
        seconds = self._seconds_of_trip(next(op for op in ops if op.name == "sw.scan"))
        return _Trial(ops, seconds, fetched, deferred) if seconds < best.seconds * (1 - _WORTHWHILE) else best

    def _affordable(self, collectives: Iterable[Op], size_of: Callable[[Op], float]) -> list[Op]:
        """The first of them, while their carries take no more than half of what is spare."""
        kept = []
        total = 0.0
        for op in collectives:
            total += size_of(op)
            if total > self._spare_bytes / 2:
                break
            kept.append(op)
        return kept

    def _move_across_trips(self, scan: Op, tasks: Tasks, fetched: list[Op], deferred: list[Op]) -> list[Op]:
        b = self._builder.nested()
        b.location = scan.location
        if fetched:
            scan = across_trips.prefetch(b, scan, fetched)
            tasks = Tasks(body_of(scan), self._kernels)
        if deferred:
            tails = across_trips.deferrable(scan, tasks)
            across_trips.defer(b, scan, tasks, [tails[op] for op in deferred if op in tails])
        else:
            b.ops.append(scan)
        return [op.map_control_flow(self._reorder) for op in b.ops]

    def _seconds_of_trip(self, scan: Op) -> float:
        timeline = estimate(Region((), (scan,), ()), self._kernels.hardware, kernels=self._kernels)
        return timeline.seconds / scan.attr(TRIPS)


def _beginnings(ops: list[Op]) -> list[list[Op]]:
    """The first one, two, four and so on."""
    return [ops[: 1 << i] for i in range((2 * len(ops) - 1).bit_length())] if ops else []
