"""Lay the events of a timeline out as slices on two streams, for the page and for traces.

A collective has a slice on the link, and one among the kernels if it needs copies. So the kernels' slices and the gaps
between them, in which the step waits for the link, cover the whole step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import groupby

from shardwright.core.cost.timeline import Event, Repeat
from shardwright.report.facts import Label, Loop, Slice, Streams


def lay_out(events: Sequence[Event], label_of: Callable[[Event], Label]) -> Streams:
    layout = _Layout(events, label_of)
    layout.add_events([event for event in events if event.trips], depth=0, loop=-1)
    return Streams(list(layout.labels), layout.loops, layout.kernels, layout.transfers)


def _kernel_seconds(event: Event) -> float:
    """Of one run. For a collective, these are its copies."""
    return (event.compute_s + event.memory_s) / event.trips


def _repeat_at(event: Event, depth: int) -> Repeat | None:
    """The loop around an event that itself lies in `depth` others."""
    return event.repeats[-1 - depth] if depth < len(event.repeats) else None


class _Layout:
    def __init__(self, events: Sequence[Event], label_of: Callable[[Event], Label]) -> None:
        self.labels: dict[Label, int] = {}
        self.loops: list[Loop] = []
        self.kernels: list[Slice] = []
        self.transfers: list[Slice] = []
        self._label_of = label_of
        self._collectives = {event: i for i, event in enumerate(event for event in events if event.transfer)}
        self._kernels_end = 0.0
        self._link_ends: dict[int, float] = {}  # of the latest transfer in each loop

    def add_events(self, events: Sequence[Event], depth: int, loop: int) -> None:
        # Two loops in a row may have equal figures, so they are told apart by identity.
        for _, group in groupby(events, key=lambda event: id(_repeat_at(event, depth))):
            members = list(group)
            if repeat := _repeat_at(members[0], depth):
                self._add_loop(members, repeat, depth, loop)
            else:
                for event in members:
                    self._add_event(event, loop)

    def _add_loop(self, events: Sequence[Event], repeat: Repeat, depth: int, outer: int) -> None:
        start_s = self._issued_s(events[0], len(self.loops))
        self._kernels_end = start_s
        self.loops.append(Loop(start_s, repeat.period_s, repeat.trips, outer))
        self.add_events(events, depth + 1, len(self.loops) - 1)
        self._kernels_end = start_s + repeat.trips * repeat.period_s

    def _issued_s(self, event: Event, loop: int) -> float:
        """When its kernel starts. A collective's copies come just before it, unless it queues for the link."""
        if not event.transfer:
            return event.start_s
        queues = math.isclose(event.start_s, self._link_ends.get(loop, -1), rel_tol=1e-12)
        return self._kernels_end if queues else event.start_s - _kernel_seconds(event)

    def _add_event(self, event: Event, loop: int) -> None:
        start_s = self._issued_s(event, loop)
        seconds = _kernel_seconds(event)
        self._kernels_end = start_s + seconds
        if not seconds and not event.transfer:
            return
        label = self.labels.setdefault(self._label_of(event), len(self.labels))
        collective = self._collectives.get(event, -1)
        if seconds:
            self.kernels.append(Slice(start_s, seconds, loop, label, collective))
        if event.transfer:
            transfer_s = event.transfer_s / event.trips
            self.transfers.append(Slice(event.start_s, transfer_s, loop, label, collective))
            self._link_ends[loop] = event.start_s + transfer_s
