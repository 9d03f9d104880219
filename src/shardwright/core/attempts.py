"""Which searches are run for one program, and which of their results are worth writing out and estimating.

A search is additive. It cannot know what compute will hide, and it counts memory coarsely. So the likeliest is run
first, and its timeline says whether another might do better. An *attempt* is one search's result, once it is finished.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from shardwright.core.compilation import TIME_TOLERANCE, Compilation
from shardwright.core.cost.timeline import Timeline, estimate
from shardwright.core.halves.regions import WORTH_HALVES
from shardwright.core.job import Job
from shardwright.core.partitioner.partition import partition
from shardwright.core.planner.boundary import Port
from shardwright.core.planner.decisions import Assignment, decide
from shardwright.core.planner.graph import Graph
from shardwright.core.planner.search import Search
from shardwright.core.rules.builder import padded_tile_type

_MAX_SEARCHES = 6  # under one limit
# The solver's count of memory is off by about this share. A plan that leaves less of the limit is not worth another
# search; in a large program, three times as much.
_MEMORY_TOLERANCE = 0.05
# Of the limit: about the weights of one layer.
_ROOM_FOR_OVERLAP = 0.03

# On two streams the *hopeful* search counts a share of the transfers that compute could hide: that by which they slow
# the kernels beside them, and at least this, since they fill the link.
_HOPED_EXPOSED_SHARE = 0.1
# If a plan loses more than these shares of its time to transfers, there are further searches.
_TOLERATED_LOSS = 0.015
_EXPOSURE_WORTH_WINDOWS = 0.08
# Within this share of the time, the likelier search's plan is kept.
_TIE = 0.002


class _Try(NamedTuple):
    search: Search
    if_lost: float = 0.0  # the share of its time that the best plan so far must lose to transfers
    contention: float = 0.0  # the share of the hidden ones that counts as lost

    def is_worthwhile(self, best: Timeline) -> bool:
        hidden_s = sum(event.transfer_s - event.exposed_s for event, _ in best.collectives)
        return best.exposed_seconds + self.contention * hidden_s > self.if_lost * best.seconds


def _without_wasteful(attempts: Sequence[Compilation]) -> list[Compilation]:
    """Not those that hold far more than another which is about as quick."""
    quickest = min(attempt.timeline.seconds for attempt in attempts)
    close = [attempt for attempt in attempts if attempt.timeline.seconds <= quickest * (1 + TIME_TOLERANCE)]
    least = min(attempt.peak_memory for attempt in close)
    return [attempt for attempt in close if attempt.peak_memory <= least * (1 + 2 * _MEMORY_TOLERANCE)]


class Attempts:
    """`finish` partitions and schedules an assignment. `halve` gives a plan in two halves, or as it is."""

    def __init__(
        self,
        job: Job,
        graph: Graph,
        search: Search,
        finish: Callable[[Assignment], Compilation],
        halve: Callable[[Compilation], Compilation],
    ) -> None:
        self._job = job
        self._graph = graph
        self._search = search
        self._finish = finish
        self._halve = halve
        self._finished: list[Compilation] = []
        self._machine = job.options.machine
        self._contention = self._machine.hardware.chip.contention if self._machine.hardware.chip else 0.0
        self._limit = job.options.memory_limit
        self._is_large = graph.is_large
        # What such a program waits for is decided by memory, and further searches gain little.
        self._is_large_and_fitted = self._is_large and job.unfitted is not None

    def best(self) -> Compilation:
        """The quickest that fits, or else the one with the least peak."""
        tries = self._tries()
        best = self._in_halves(self._best_of(list(self._attempts(next(tries).search, None))))
        for retry in tries:
            timeline = best.timeline
            if not best.fits or best.is_out_of_reach:
                break
            if retry.is_worthwhile(timeline):
                search = retry.search.starting_from(best.assignment, timeline.exposed_by_axis)
                if attempts := list(self._attempts(search, best)):
                    best = self._best_of([best, self._in_halves(self._best_of(attempts))])
        return best

    def _in_halves(self, whole: Compilation) -> Compilation:
        """They gain little beside windows, with few critical transfers, or with a link that is busier than compute."""
        if any(option.rule.overlaps for option in whole.assignment.options):
            return whole
        times = whole.assignment.times
        may_gain = times.critical_s > WORTH_HALVES * times.least_s and not times.is_link_bound
        return self._halve(whole) if may_gain or not self._is_large else whole

    def _best_of(self, attempts: Sequence[Compilation]) -> Compilation:
        fitting = [attempt for attempt in attempts if attempt.fits]
        if not fitting:
            return min(attempts, key=lambda attempt: attempt.peak_memory)
        if len(fitting) > 1 and self._machine.can_overlap:
            fitting = _without_wasteful(fitting)
        if len(fitting) == 1:
            return fitting[0]
        quickest_s = min(attempt.timeline.seconds for attempt in fitting)
        return next(attempt for attempt in fitting if attempt.timeline.seconds <= quickest_s * (1 + _TIE))

    def _tries(self) -> Iterator[_Try]:
        """Each is asked for once those before it are over."""
        if not self._machine.can_overlap:
            yield _Try(self._search)
            return
        first, *others = self._by_likelihood()
        yield _Try(first)
        if self._is_large_and_fitted:
            return
        contention = 0.0 if self._is_large else self._contention
        for other in others:
            yield _Try(other, _TOLERATED_LOSS, contention)
        if not self._is_large and (between := self._between_the_attempts()):
            yield _Try(between, _TOLERATED_LOSS, contention)
        if windowed := first.with_windows():
            yield _Try(windowed, _EXPOSURE_WORTH_WINDOWS)

    def _between_the_attempts(self) -> Search | None:
        """If two are about as quick, a search at whose prices they tie. What it prefers lies between them."""
        fitting = [attempt for attempt in self._finished if attempt.fits]
        close_s = min(attempt.timeline.seconds for attempt in fitting or self._finished) * (1 + TIME_TOLERANCE)
        times = [attempt.assignment.times for attempt in fitting if attempt.timeline.seconds <= close_s]
        if len(times) < 2:
            return None
        least, *_, most = sorted(times, key=lambda own: own.hideable_s)
        saved_s = least.least_s - most.least_s
        added_s = most.hideable_s - least.hideable_s
        is_a_trade = TIME_TOLERANCE * most.least_s < saved_s < added_s
        return self._search.with_exposed_share(saved_s / added_s) if is_a_trade else None

    def _by_likelihood(self) -> list[Search]:
        """The hopeful search goes before the plain one, unless it sends more than all of the compute could hide."""
        plain = self._search
        hopeful = plain.with_exposed_share(max(_HOPED_EXPOSED_SHARE, self._contention))
        if hopeful is None:
            return [plain]
        if self._is_large:
            times = hopeful.first_times(self._first_solver_limit if self._is_probably_limited else None)
            if times.hideable_s > times.ops_s:
                return [plain, hopeful]
        return [hopeful, plain]

    def _attempts(self, search: Search, best: Compilation | None) -> Iterator[Compilation]:
        """Until one fits, or the search finds nothing that might be quicker than `best`."""
        limit = self._limit
        if limit is None or not self._can_skip_unlimited(search, limit):
            assignment = search.unlimited()
            unlimited = self._earlier_attempt(assignment)
            if unlimited is None:
                if not self._may_beat(assignment, best):
                    return
                unlimited = self._attempt(assignment)
                yield unlimited
            if limit is None or (unlimited.fits and not unlimited.wanted_peak) or unlimited.is_out_of_reach:
                return
        # The solver counts memory more coarsely than the estimate does, so its own limit is corrected by each miss.
        solver_limit = self._first_solver_limit
        for attempt in range(_MAX_SEARCHES):
            if solver_limit is None:
                return
            assignment = search.within(solver_limit)
            if (best and self._earlier_attempt(assignment)) or not self._may_beat(assignment, best):
                return
            compilation = self._attempt(assignment)
            yield compilation
            if compilation.is_out_of_reach:
                return
            solver_limit = self._corrected_limit(limit, solver_limit, compilation, attempt)

    def _attempt(self, assignment: Assignment) -> Compilation:
        self._finished.append(self._finish(assignment))
        return self._finished[-1]

    def _earlier_attempt(self, assignment: Assignment) -> Compilation | None:
        for attempt in self._finished:
            if assignment.peak == attempt.assignment.peak and assignment.options == attempt.assignment.options:
                return attempt
        return None

    def _may_beat(self, assignment: Assignment, best: Compilation | None) -> bool:
        """Whether it gains enough by the search's prices, if it saves just the transfers that `best` waits for."""
        if best is None or not self._is_large:
            return True
        new = assignment.times
        old = best.assignment.times
        worthwhile_s = TIME_TOLERANCE * best.timeline.seconds
        # A link that is busier than compute still idles in places. Another plan is taken to fill half of those.
        idle_s = max(best.timeline.seconds - old.link_s, 0) / 2 if old.is_link_bound else 0.0
        if new.link_s + idle_s > best.timeline.seconds - worthwhile_s:
            return False  # The link alone would be busy for too long.
        saved_s = min(max(old.hideable_s - new.hideable_s, 0), best.timeline.exposed_seconds)
        return saved_s + old.least_s - new.least_s > worthwhile_s

    @property
    def _first_solver_limit(self) -> float | None:
        """A large program leaves room from the start for the gaps between buffers, and for what is prefetched."""
        chip = self._machine.hardware.chip
        if self._limit is None or chip is None or not self._is_large:
            return self._limit
        return self._limit * (1 - _ROOM_FOR_OVERLAP) / (1 + chip.fragmentation)

    def _corrected_limit(self, limit: float, solver_limit: float, last: Compilation, attempt: int) -> float | None:
        """The solver's limit for the next search, or None if another search is of no use."""
        counted = last.assignment.peak
        spare = limit - (last.wanted_peak or last.peak_memory)
        if spare < 0:
            had_fitted_before = solver_limit > limit
            solver_gave_up = counted > solver_limit * (1 + _MEMORY_TOLERANCE)
            if had_fitted_before or solver_gave_up:
                return None
            margin = limit * 0.01 * 2**attempt
            return counted + spare - margin
        is_close = spare < limit * _MEMORY_TOLERANCE * (3 if self._is_large else 1)
        limit_was_idle = counted < solver_limit * (1 - _MEMORY_TOLERANCE)
        if attempt or is_close or limit_was_idle:
            return None
        return counted + 0.6 * spare  # Not all of it, as the solver's count may be off the other way next time.

    def _can_skip_unlimited(self, search: Search, limit: float) -> bool:
        """Whether a search without the limit would take long, and its plan probably pass the limit."""
        if search.starts_under_a_limit or self._is_probably_limited:
            return True
        if not search.is_slow:
            return False
        decisions = decide(self._graph, search.first_placement(), self._machine)
        rough = partition(self._job.program, decisions, self._job.dialect.builder(self._machine))
        return estimate(rough.body, self._machine.hardware, self._graph.residence).memory.peak > limit

    @cached_property
    def _is_probably_limited(self) -> bool:
        """Whether it is a large program that its limit will bind."""
        if self._limit is None or not self._is_large:
            return False
        return self._is_large_and_fitted or self._limit_may_bind(self._limit)

    def _limit_may_bind(self, limit: float) -> bool:
        """Whether it is passed if the arguments are split no more than promised, and all else evenly."""
        body = self._job.program.body
        machine = self._machine
        on_one_device = estimate(body, machine.hardware, self._graph.residence).memory.peak
        promises = zip(body.args, self._job.boundary.arguments, strict=True)
        arguments = [Port(arg.type, promise.sharding) for arg, promise in promises if arg not in self._graph.host]
        argument_tiles = sum(padded_tile_type(*port).bytes for port in arguments)
        all_else = on_one_device - sum(port.type.bytes for port in arguments)
        return argument_tiles + all_else / machine.mesh.size > limit
