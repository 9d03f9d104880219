"""A plan's modelled step in Chrome's JSON trace format, which Perfetto opens. Each stream is a track.

Loops are unrolled as far as `MAX_SLICES` allows, all by the same number of trips. One slice on each track stands for a
loop's other trips, so the trace is always as long as the step.
"""

from __future__ import annotations

import json
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardwright.report.facts import Collective, Slice, Streams
from shardwright.report.scopes import direction, user_scope
from shardwright.report.units import format_count, format_seconds

MAX_SLICES = 100_000  # about 25 MB of JSON
_PROCESS = 1


class _Run(NamedTuple):
    """One slice of the trace. Its times are whole nanoseconds, as Perfetto's are, so neighbours cannot overlap."""

    start_ns: int
    end_ns: int
    name: str
    args: dict[str, object]


def _run(start_s: float, seconds: float, name: str, args: dict[str, object]) -> _Run:
    return _Run(round(start_s * 1e9), round((start_s + seconds) * 1e9), name, args)


def chrome_trace(title: str, streams: Streams, collectives: Sequence[Collective]) -> str:
    """The text of the file."""
    most_trips = _most_trips(streams)
    kernels = _Unroller(streams, streams.kernels, collectives, most_trips, is_link=False).runs()
    transfers = _Unroller(streams, streams.transfers, collectives, most_trips, is_link=True).runs()
    link, *beside = _without_overlap(list(transfers))
    tracks = [("kernels", _end_to_end(list(kernels))), ("collectives", link)]
    tracks += [("collectives, beside others", runs) for runs in beside]

    events: list[dict[str, object]] = [{"ph": "M", "pid": _PROCESS, "name": "process_name", "args": {"name": title}}]
    for number, (name, runs) in enumerate(tracks, start=_PROCESS + 1):
        track = {"pid": _PROCESS, "tid": number}
        events.append({"ph": "M", **track, "name": "thread_name", "args": {"name": name}})
        for run in runs:
            microseconds = {"ts": run.start_ns / 1e3, "dur": (run.end_ns - run.start_ns) / 1e3}
            events.append({"ph": "X", **track, **microseconds, "name": run.name, "args": run.args})
    return json.dumps({"displayTimeUnit": "ns", "traceEvents": events}, separators=(",", ":"))


def _most_trips(streams: Streams) -> int:
    """How many trips of each loop fit in the trace. One always does."""
    slices_in: dict[int, int] = defaultdict(int)
    for slice in streams.kernels + streams.transfers:
        slices_in[slice.loop] += 1

    def count_slices(most_trips: int) -> int:
        runs = {-1: 1}
        for number, loop in enumerate(streams.loops):
            runs[number] = runs[loop.outer] * min(loop.trips, most_trips)
        cut = [loop for loop in streams.loops if loop.trips > most_trips]
        return sum(runs[loop] * count for loop, count in slices_in.items()) + sum(2 * runs[loop.outer] for loop in cut)

    longest = max((loop.trips for loop in streams.loops), default=1)
    return max(bisect_right(range(1, min(longest, MAX_SLICES) + 1), MAX_SLICES, key=count_slices), 1)


class _Unroller:
    """Gives the runs of one stream's `slices`."""

    def __init__(
        self,
        streams: Streams,
        slices: Sequence[Slice],
        collectives: Sequence[Collective],
        most_trips: int,
        is_link: bool,
    ) -> None:
        self._streams = streams
        self._collectives = collectives
        self._most_trips = most_trips
        self._is_link = is_link
        self._slices_in: dict[int, list[tuple[Slice, str, dict[str, object]]]] = defaultdict(list)
        for slice in slices:
            self._slices_in[slice.loop].append((slice, *self._describe(slice)))
        self._loops_in: dict[int, list[int]] = defaultdict(list)
        for number, loop in enumerate(streams.loops):
            self._loops_in[loop.outer].append(number)

    def runs(self, loop: int = -1, later_s: float = 0.0) -> Iterator[_Run]:
        """Those of one trip of `loop`, which comes `later_s` after the first."""
        for slice, name, args in self._slices_in[loop]:
            yield _run(slice.start_s + later_s, slice.seconds, name, args)
        for number in self._loops_in[loop]:
            yield from self._runs_of_loop(number, later_s)

    def _runs_of_loop(self, number: int, later_s: float) -> Iterator[_Run]:
        loop = self._streams.loops[number]
        unrolled = min(loop.trips, self._most_trips)
        for trip in range(unrolled):
            yield from self.runs(number, later_s + trip * loop.period_s)
        rest = loop.trips - unrolled
        if rest and (busy_s := rest * self._busy_seconds(number)):
            start_s = loop.start_s + later_s + unrolled * loop.period_s
            name = f"{format_count(rest, 'more trip')}, not unrolled"
            yield _run(start_s, rest * loop.period_s, name, {"busy": format_seconds(busy_s)})

    def _busy_seconds(self, loop: int) -> float:
        """Of this stream, in one trip."""
        own = sum(slice.seconds for slice, _, _ in self._slices_in[loop])
        return own + sum(self._streams.loops[inner].trips * self._busy_seconds(inner) for inner in self._loops_in[loop])

    def _describe(self, slice: Slice) -> tuple[str, dict[str, object]]:
        """Its name, and what Perfetto lists when it is chosen."""
        name, source = self._streams.labels[slice.label]
        args: dict[str, object] = {"source": str(source)}
        if scope := user_scope(source.scope):
            args["scope"] = scope
        if added_by := direction(source.scope):
            args["pass"] = added_by
        if slice.collective < 0:
            return name, args
        if not self._is_link:
            return f"copies for {name}", args
        collective = self._collectives[slice.collective]
        args["bytes"] = collective.bytes / collective.trips
        args["exposed"] = format_seconds(collective.exposed_seconds / collective.trips)
        args["reason"] = collective.reason
        return name, args


def _end_to_end(runs: Sequence[_Run]) -> list[_Run]:
    """In the order of time, and with no run that rounding has made start before the last one's end."""
    ordered: list[_Run] = []
    for run in sorted(runs, key=lambda run: (run.start_ns, run.end_ns)):
        start_ns = max(run.start_ns, ordered[-1].end_ns) if ordered else run.start_ns
        ordered.append(run._replace(start_ns=start_ns, end_ns=max(run.end_ns, start_ns)))
    return ordered


def _without_overlap(runs: Sequence[_Run]) -> list[list[_Run]]:
    """One track or more. Slices of a track must not cross, as a transfer that goes on beside a loop's own would."""
    tracks: list[list[_Run]] = [[]]
    for run in sorted(runs, key=lambda run: (run.start_ns, run.end_ns)):
        free = [track for track in tracks if not track or track[-1].end_ns <= run.start_ns + 1]  # 1 is for rounding
        if free:
            free[0].append(run)
        else:
            tracks.append([run])
    return list(map(_end_to_end, tracks))
