"""The loops that an op runs, and the ways in which they can index a dimension of a tensor.

A matmul runs three loops: `i` and `j` are parallel, and `k` is a sum. Its operands are indexed by (i, k) and (k, j).
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from shardwright.core.ir import Scalar
from shardwright.core.sharding.view import Line


@dataclass(frozen=True, eq=False)
class Loop:
    """A loop is parallel unless it has a `reduction`; then splitting it leaves the results partial."""

    size: int
    reduction: str | None = None
    whole: bool = False  # no axis may split it
    even: bool = False  # only counts that divide it may split it
    moves: bool = False  # if it is split, the local program may communicate


@dataclass(frozen=True, eq=False)
class Window:
    """The index `sum(step * loop for loop, step in terms)` into `view`, once that is dilated and padded.

    At most one of the loops is split, and then the dimension is split by the same axes, unless it stays `whole`.
    Gaps and padding show the number `fill`, or the scalar operand `fill_operand`. With neither, they do not matter.
    """

    terms: tuple[tuple[Loop, int], ...]
    view: Line
    low: int = 0
    high: int = 0
    dilation: int = 1
    fill: Scalar | None = None
    whole: bool = False
    fill_operand: int | None = None


@dataclass(frozen=True, eq=False)
class Joined:
    """A dimension that is split by the axes of all these loops, major first, whatever their sizes.

    It lets one axis split two dimensions that do not run along with each other, as those of a table and of its indices.
    """

    loops: tuple[Loop, ...]


class Padding(NamedTuple):
    """What the local op must still do to a windowed dimension, once its elements have been fetched."""

    low: int = 0
    high: int = 0
    dilation: int = 1


# What indexes one dimension: a loop, several (major first), a window, or nothing, in which case it must be whole.
Index = Loop | tuple[Loop, ...] | Window | Joined | None


def loops_of(index: Index) -> tuple[Loop, ...]:
    if isinstance(index, Loop):
        return (index,)
    if isinstance(index, Window):
        return tuple(loop for loop, _ in index.terms)
    if isinstance(index, Joined):
        return index.loops
    return index or ()


def parallel(shape: Iterable[int]) -> list[Loop]:
    """A parallel loop for each dimension."""
    return [Loop(size) for size in shape]
