"""Rearrangements that only pick and place elements, dimension by dimension.

Slice, pad, reverse, roll and the halos of a window are all views, and a view of a view is one view.

>>> padded = Line.padded(4, low=2, high=1)
>>> Line.of(range(1, 7, 2)).after(padded)
Line(size=3, runs=(Run(at=range(1, 3), source=range(1, 5, 2)),))
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

# Each run of a line may cost a permute and a pass over the tile.
MAX_RUNS = 9


class Run(NamedTuple):
    """Position `at[i]` shows element `source[i]`. `at` ascends."""

    at: range
    source: range

    def part(self, indices: range) -> Run:
        chosen = slice(indices.start, max(indices.stop, indices.start), indices.step)
        at, source = self.at[chosen], self.source[chosen]
        return Run(at, source) if len(at) != 1 else Run(range(at[0], at[0] + 1), range(source[0], source[0] + 1))


def shared(a: range, b: range) -> range:
    """The indices into `a` of the elements that the ascending range `b` has too."""
    if not a or not b:
        return range(0)
    low, high = (b[0] - a[0], b[-1] - a[0]) if a.step > 0 else (a[0] - b[-1], a[0] - b[0])
    inside = range(max(0, -(-low // abs(a.step))), min(len(a), high // abs(a.step) + 1))
    period = b.step // math.gcd(a.step, b.step)
    first = next((i for i in inside[:period] if a[i] in b), None)
    return range(0) if first is None else range(first, inside.stop, period)


class Line(NamedTuple):
    """One dimension of a view. Positions that no run covers are gaps."""

    size: int
    runs: tuple[Run, ...]

    @staticmethod
    def make(size: int, runs: Iterable[Run]) -> Line:
        """Drop what lies outside, and join runs that continue each other."""
        joined: list[Run] = []
        inside = (run.part(shared(run.at, range(size))) for run in runs)
        for run in sorted((run for run in inside if run.at), key=lambda run: run.at[0]):
            last = joined[-1] if joined else None
            dense = last is not None and last.at.step == last.source.step == run.at.step == run.source.step == 1
            if last and dense and (run.at[0], run.source[0]) == (last.at[-1] + 1, last.source[-1] + 1):
                joined[-1] = Run(range(last.at[0], run.at[-1] + 1), range(last.source[0], run.source[-1] + 1))
            else:
                joined.append(run)
        return Line(size, tuple(joined))

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(source: range) -> Line:
        return Line.make(len(source), [Run(range(len(source)), source)])

    @staticmethod
    @lru_cache(maxsize=4096)
    def padded(size: int, low: int, high: int, between: int = 0) -> Line:
        span = size + between * max(size - 1, 0)
        return Line.make(max(low + span + high, 0), [Run(range(low, low + span, between + 1), range(size))])

    @staticmethod
    def showing(source: np.ndarray) -> Line | None:
        """The line with these elements, if a few runs make it, which may take turns.

        >>> Line.showing(np.arange(8) // 2).runs
        (Run(at=range(0, 8, 2), source=range(0, 4)), Run(at=range(1, 9, 2), source=range(0, 4)))
        """
        places = range(len(source))
        tries = (
            list(islice((run for phase in range(period) for run in _runs(places[phase::period], source)), MAX_RUNS + 1))
            for period in range(1, 5)
        )
        return Line.make(len(source), runs) if len(runs := min(tries, key=len)) <= MAX_RUNS else None

    def after(self, inner: Line) -> Line:
        """This view of the view `inner`."""
        if inner.is_identity(inner.size):
            return self
        runs = []
        for outer in self.runs:
            for run in inner.runs:
                at, middle = outer.part(shared(outer.source, run.at))
                if at:
                    first = run.source[run.at.index(middle[0])]
                    step = run.source.step * middle.step // run.at.step if len(at) > 1 else 1
                    runs.append(Run(at, range(first, first + step * len(at), step)))
        return Line.make(self.size, runs)

    def is_identity(self, size: int) -> bool:
        return self == Line.of(range(size))

    @property
    def has_gaps(self) -> bool:
        return sum(len(run.at) for run in self.runs) < self.size


def _runs(at: range, source: np.ndarray) -> Iterator[Run]:
    """A run of two with a jump between them is taken for two single elements."""
    while at:
        steps = np.diff(source[at.start : at.stop : at.step])
        step = int(steps[0]) if len(steps) else 0
        size = 1 + int(np.append(steps != step, True).argmax()) if step else 1
        size, step = (size, step) if size > 2 or abs(step) == 1 else (1, 1)
        yield Run(at[:size], range(first := int(source[at[0]]), first + size * step, step))
        at = at[size:]


class View(NamedTuple):
    """A line for each dimension. Gaps show `fill`, or anything at all if that is None."""

    lines: tuple[Line, ...]
    fill: float | None = None

    @staticmethod
    def whole(shape: Iterable[int]) -> View:
        return View(tuple(Line.of(range(size)) for size in shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(line.size for line in self.lines)

    @property
    def has_gaps(self) -> bool:
        return any(line.has_gaps for line in self.lines)

    @property
    def corner(self) -> tuple[int, ...] | None:
        """Where it starts, if it is one solid block of its source."""
        solid = not self.has_gaps and all(len(line.runs) == 1 and line.runs[0].source.step == 1 for line in self.lines)
        return tuple(line.runs[0].source[0] for line in self.lines) if solid else None

    def with_line(self, dim: int, line: Line) -> View:
        return View((*self.lines[:dim], line, *self.lines[dim + 1 :]), self.fill)

    def after(self, inner: View) -> View | None:
        """This view of `inner`, or None if the two fill their gaps differently."""
        fills = {view.fill for view in (self, inner) if view.has_gaps} - {None}
        view = View(tuple(a.after(b) for a, b in zip(self.lines, inner.lines, strict=True)))
        return None if len(fills) > 1 else View(view.lines, next(iter(fills), None) if view.has_gaps else None)
