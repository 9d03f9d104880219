"""Rearrangements that only pick and place elements, dimension by dimension.

Slice, pad, reverse, roll and the halos of a window are all views, and a view of a view is one view.

>>> padded = Line.padded(4, low=2, high=1)
>>> Line.of(range(1, 7, 2)).after(padded)
Line(size=3, runs=(Run(at=range(1, 3), source=range(1, 5, 2)),))
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from shardwright.ir import Scalar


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


class View(NamedTuple):
    """A line for each dimension. Gaps show `fill`, or anything at all if that is None."""

    lines: tuple[Line, ...]
    fill: Scalar | None = None

    @staticmethod
    def whole(shape: Iterable[int]) -> View:
        return View(tuple(Line.of(range(size)) for size in shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(line.size for line in self.lines)

    @property
    def has_gaps(self) -> bool:
        return any(line.has_gaps for line in self.lines)

    def with_line(self, dim: int, line: Line) -> View:
        return View((*self.lines[:dim], line, *self.lines[dim + 1 :]), self.fill)

    def after(self, inner: View) -> View | None:
        """This view of `inner`, or None if the two fill their gaps differently."""
        fills = {view.fill for view in (self, inner) if view.has_gaps} - {None}
        view = View(tuple(a.after(b) for a, b in zip(self.lines, inner.lines, strict=True)))
        return None if len(fills) > 1 else View(view.lines, next(iter(fills), None) if view.has_gaps else None)
