"""Rearrangements that only pick and place elements, dimension by dimension.

Slice, pad, reverse, roll and the halos of a window are all *views* of a source, and a view of a view is one view.
A `View` has a `Line` for each dimension, and a line is a few `Run`s of evenly spaced elements.

>>> padded = Line.padded(4, low=2, high=1)
>>> Line.of(range(1, 7, 2)).after(padded)
Line(size=3, runs=(Run(at=range(1, 3), source=range(1, 5, 2)),))
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

# Each run of a line may cost a permute and a pass over the tile.
MAX_RUNS = 9
# The most runs that are tried interleaved. Upsampling by n takes n of them.
_MAX_INTERLEAVED = 4


class Run(NamedTuple):
    """Position `at[i]` shows element `source[i]`. `at` ascends."""

    at: range
    source: range

    @property
    def is_contiguous(self) -> bool:
        """Whether it shows consecutive elements at consecutive positions."""
        return self.at.step == self.source.step == 1

    def part(self, indices: range) -> Run:
        """The run of these `i`. One of a single element is contiguous, so that equal runs compare equal."""
        chosen = slice(indices.start, max(indices.stop, indices.start), indices.step)
        at = self.at[chosen]
        source = self.source[chosen]
        if len(at) == 1:
            return Run(range(at[0], at[0] + 1), range(source[0], source[0] + 1))
        return Run(at, source)

    def shifted(self, at: int = 0, source: int = 0) -> Run:
        """The run with these numbers added to its positions and to its elements."""
        return Run(_shifted(self.at, at), _shifted(self.source, source))


def _shifted(values: range, by: int) -> range:
    return range(values.start + by, values.stop + by, values.step)


def common_indices(a: range, b: range) -> range:
    """The indices into `a` of the elements that the ascending range `b` has too.

    >>> common_indices(range(10, 20), range(0, 16, 4))
    range(2, 3, 4)
    """
    if not a or not b:
        return range(0)
    # How far the nearer and the farther end of `b` lie from the start of `a`, in its direction.
    if a.step > 0:
        near = b[0] - a[0]
        far = b[-1] - a[0]
    else:
        near = a[0] - b[-1]
        far = a[0] - b[0]
    stride = abs(a.step)
    between_ends = range(max(0, -(-near // stride)), min(len(a), far // stride + 1))
    period = b.step // math.gcd(stride, b.step)
    for first in between_ends[:period]:
        if a[first] in b:
            return range(first, between_ends.stop, period)
    return range(0)


class Line(NamedTuple):
    """One dimension of a view. Positions that no run covers are *gaps*."""

    size: int
    runs: tuple[Run, ...]

    @staticmethod
    def make(size: int, runs: Iterable[Run]) -> Line:
        """The line of these runs, without what lies outside it, and with runs joined that continue each other."""
        positions = range(size)
        inside = [run.part(common_indices(run.at, positions)) for run in runs]
        joined: list[Run] = []
        for run in sorted((run for run in inside if run.at), key=lambda run: run.at[0]):
            if joined and _continues(joined[-1], run):
                last = joined.pop()
                run = Run(range(last.at[0], run.at[-1] + 1), range(last.source[0], run.source[-1] + 1))
            joined.append(run)
        return Line(size, tuple(joined))

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(source: range) -> Line:
        """The line that shows these elements, one after another."""
        return Line.make(len(source), [Run(range(len(source)), source)])

    @staticmethod
    @lru_cache(maxsize=4096)
    def padded(size: int, low: int, high: int, between: int = 0) -> Line:
        """All `size` elements, with gaps before, after and between them. Negative padding cuts elements off."""
        span = size + between * max(size - 1, 0)
        return Line.make(max(low + span + high, 0), [Run(range(low, low + span, between + 1), range(size))])

    @staticmethod
    def from_indices(indices: np.ndarray) -> Line | None:
        """The line that shows these elements, if a few runs make it. They may be interleaved.

        >>> Line.from_indices(np.arange(8) // 2).runs
        (Run(at=range(0, 8, 2), source=range(0, 4)), Run(at=range(1, 9, 2), source=range(0, 4)))
        """
        size = len(indices)
        candidates = []
        for period in range(1, _MAX_INTERLEAVED + 1):
            runs = chain.from_iterable(_find_runs(range(size)[phase::period], indices) for phase in range(period))
            candidates.append(list(islice(runs, MAX_RUNS + 1)))
        fewest = min(candidates, key=len)
        return Line.make(size, fewest) if len(fewest) <= MAX_RUNS else None

    def after(self, inner: Line) -> Line:
        """This view of the view `inner`."""
        if inner.is_identity(inner.size):
            return self
        runs = []
        for outer_run in self.runs:
            for inner_run in inner.runs:
                at, middle = outer_run.part(common_indices(outer_run.source, inner_run.at))
                if at:
                    first = inner_run.source[inner_run.at.index(middle[0])]
                    step = inner_run.source.step * middle.step // inner_run.at.step if len(at) > 1 else 1
                    runs.append(Run(at, range(first, first + step * len(at), step)))
        return Line.make(self.size, runs)

    def is_identity(self, size: int) -> bool:
        """Whether it shows a dimension of `size` just as it is."""
        return self == Line.of(range(size))

    @property
    def has_gaps(self) -> bool:
        return sum([len(run.at) for run in self.runs]) < self.size


def _continues(first: Run, second: Run) -> bool:
    touches = second.at[0] == first.at[-1] + 1 and second.source[0] == first.source[-1] + 1
    return touches and first.is_contiguous and second.is_contiguous


def _find_runs(positions: range, indices: np.ndarray) -> Iterator[Run]:
    """Cut `positions` into runs, each as long as it can be, in which position p shows element `indices[p]`."""
    while positions:
        steps = np.diff(indices[positions.start : positions.stop : positions.step])
        step = int(steps[0]) if len(steps) else 0
        length = 1 + int(np.append(steps != step, True).argmax())
        is_a_jump = length == 2 and abs(step) > 1  # Its second element may well start a longer run.
        if step == 0 or is_a_jump:
            length = step = 1
        first = int(indices[positions[0]])
        yield Run(positions[:length], range(first, first + length * step, step))
        positions = positions[length:]


class View(NamedTuple):
    """A line for each dimension. Gaps show `fill`, or anything at all if that is None."""

    lines: tuple[Line, ...]
    fill: float | None = None

    @staticmethod
    def of(ranges: Iterable[range]) -> View:
        """The slice that has these elements of each dimension."""
        return View(tuple(map(Line.of, ranges)))

    @staticmethod
    def whole(shape: Iterable[int]) -> View:
        return View.of(map(range, shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple([line.size for line in self.lines])

    @property
    def has_gaps(self) -> bool:
        return any(line.has_gaps for line in self.lines)

    @property
    def corner(self) -> tuple[int, ...] | None:
        """Where it starts, if it is one solid block of its source."""
        if self.has_gaps or not all(len(line.runs) == 1 and line.runs[0].source.step == 1 for line in self.lines):
            return None
        return tuple(line.runs[0].source[0] for line in self.lines)

    def with_line(self, dim: int, line: Line) -> View:
        return View((*self.lines[:dim], line, *self.lines[dim + 1 :]), self.fill)

    def after(self, inner: View) -> View | None:
        """This view of `inner`, or None if the two fill their gaps differently."""
        fills = {view.fill for view in (self, inner) if view.fill is not None and view.has_gaps}
        if len(fills) > 1:
            return None
        composed = View(tuple(own.after(other) for own, other in zip(self.lines, inner.lines, strict=True)))
        return View(composed.lines, fills.pop()) if fills and composed.has_gaps else composed
