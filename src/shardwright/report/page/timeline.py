"""The two streams of a step, as the page draws them.

Of a loop, one trip is drawn, stretched over the time of all. So a loop of any length can be read, and the width of a
slice is its total, as the figures of the tables are. Times are in millionths of the step.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shardwright.report.facts import Loop, Slice, Streams
from shardwright.report.page.tilings import Json
from shardwright.report.units import format_count

_UNITS = 1_000_000
# Shorter kernels are drawn as one with their neighbours, so that the page of a deep model stays small.
_LEAST_KERNEL = _UNITS / 1500


@dataclass
class _Bar:
    start: float
    end: float
    slice: Slice  # the longest of those that it stands for
    longest: float


def encode_streams(
    streams: Streams, step_s: float, line_numbers: Mapping[tuple[str, int], int], rows: Mapping[int, int]
) -> Json:
    """`rows` has the row of each collective in the page's table.

    A kernel is [start, length, line], and a transfer is [start, length, row].
    """
    scale = _UNITS / step_s

    def bar_of(slice: Slice) -> _Bar:
        start = scale * _stretched(slice.start_s, slice.loop, streams.loops)
        end = scale * _stretched(slice.start_s + slice.seconds, slice.loop, streams.loops)
        return _Bar(start, end, slice, end - start)

    def line_of(slice: Slice) -> int | None:
        source = streams.labels[slice.label].source
        return line_numbers.get((source.file, source.line))

    kernels = _joined(list(map(bar_of, streams.kernels)))
    transfers = sorted(map(bar_of, streams.transfers), key=lambda bar: bar.start)
    return {
        "units": _UNITS,
        "kernels": [[*_extent(bar.start, bar.end), line_of(bar.slice)] for bar in kernels],
        "transfers": [[*_extent(bar.start, bar.end), rows[bar.slice.collective]] for bar in transfers],
        "loops": [_encode_loop(loop, streams.loops, scale) for loop in streams.loops if loop.trips > 1],
    }


def _stretched(time_s: float, loop: int, loops: Sequence[Loop]) -> float:
    """Where a moment of the first trip of `loop` is drawn."""
    while loop >= 0:
        time_s = loops[loop].start_s + (time_s - loops[loop].start_s) * loops[loop].trips
        loop = loops[loop].outer
    return time_s


def _extent(start: float, end: float) -> tuple[int, int]:
    return round(start), round(end) - round(start)


def _joined(bars: Sequence[_Bar]) -> list[_Bar]:
    """Short bars take in the short ones that follow, but never across a wait."""
    joined: list[_Bar] = []
    for bar in bars:
        last = joined[-1] if joined else None
        if last is None or bar.start - last.end > 0.5 or max(last.end - last.start, bar.longest) >= _LEAST_KERNEL:
            joined.append(bar)
            continue
        last.end = bar.end
        if bar.longest > last.longest:
            last.slice = bar.slice
            last.longest = bar.longest
    return joined


def _encode_loop(loop: Loop, loops: Sequence[Loop], scale: float) -> Json:
    start_s = _stretched(loop.start_s, loop.outer, loops)
    end_s = _stretched(loop.start_s + loop.trips * loop.period_s, loop.outer, loops)
    depth = 0
    outer = loop.outer
    while outer >= 0:
        depth += loops[outer].trips > 1
        outer = loops[outer].outer
    return {"extent": _extent(scale * start_s, scale * end_s), "depth": depth, "text": format_count(loop.trips, "trip")}
