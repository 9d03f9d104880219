"""Find the cheapest collectives between two shardings.

Layouts are nodes and collectives are edges. No step holds more than the larger end tile, unless no route can do so.

>>> from shardwright.core.target.hardware import PRESETS
>>> rows, columns = (Sharding.parse(text, "x=4") for text in ("x, _", "_, x"))
>>> print(*route(Type.parse("f32[8, 8]"), rows, columns, PRESETS["h100"][0]).steps)
all_to_all over x, dimension 0 -> 1: 48 bytes a device
"""

from __future__ import annotations

import heapq
import math
from functools import lru_cache
from typing import NamedTuple

from shardwright.core.ir import Type
from shardwright.core.reshard.moves import FREE, PARTIAL, Layout, Moves, atoms_of, layout_of
from shardwright.core.reshard.whole_axis_moves import PlainMoves
from shardwright.core.sharding import Axes, Sharding, count, cut_axes, merge_axes
from shardwright.core.target.hardware import GridHardware, Hardware, link_bytes_per_s, received_bytes


class Step(NamedTuple):
    kind: str
    atoms: Axes
    before: Layout
    after: Layout
    bytes: float
    seconds: float

    @property
    def moved(self) -> list[int]:
        """The atoms that take part, in the order of the digits that they take, or else leave."""
        changed = [i for i, (old, new) in enumerate(zip(self.before, self.after, strict=True)) if old != new]
        return sorted(changed, key=(self.before if self.kind == "all_gather" else self.after).__getitem__)

    @property
    def axes(self) -> Axes:
        return merge_axes(self.atoms[i] for i in self.moved)

    def __str__(self) -> str:
        ends = [sorted({side[i].dim for i in self.moved if side[i].dim >= 0}) for side in (self.before, self.after)]
        dims = " -> ".join(",".join(map(str, end)) for end in ends if end)
        where = f"{'*'.join(map(str, self.axes))}{f', dimension {dims}' if dims else ''}"
        return f"{self.kind} over {where}: {self.bytes:,.0f} bytes a device"


class Route(NamedTuple):
    """The steps work on a tensor padded to `shape`, and end at `end`: the target, less the axes that become partial."""

    shape: tuple[int, ...]
    steps: tuple[Step, ...]
    end: Sharding

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)


def common_shape(shape: tuple[int, ...], source: Sharding, target: Sharding) -> tuple[int, ...]:
    """The least padded shape that both shardings cut evenly."""
    units = [math.lcm(count(a), count(b)) for a, b in zip(source.dims, target.dims, strict=True)]
    return tuple(-(-size // unit) * unit for size, unit in zip(shape, units, strict=True))


@lru_cache(maxsize=1 << 14)
def route(type: Type, source: Sharding, target: Sharding, hardware: Hardware, least: int = 2) -> Route:
    """If the two cut an axis in ways that do not nest, the route only gathers that axis: go on from its `end`.

    Where every axis is a power of `least`, cutting them no finer makes the search quicker.
    """
    atoms = source.mesh.axes if isinstance(hardware, GridHardware) else atoms_of(source, target, least)
    if atoms is None:
        names = {a.name for a in source.mesh.axes if cut_axes([a], source.axes + target.axes) is None}
        dims = (() if any(axis.name in names for axis in axes) else axes for axes in source.dims)
        return route(type, source, Sharding.of(source.mesh, tuple(dims)), hardware)
    start, wanted = layout_of(source, atoms), layout_of(target, atoms)
    same = source.reduction == target.reduction
    goal = tuple(
        FREE if new == PARTIAL and (old != PARTIAL or not same) else new for old, new in zip(start, wanted, strict=True)
    )
    partial = tuple(atom for atom, digit in zip(atoms, goal, strict=True) if digit == PARTIAL)
    padded = type.with_shape(common_shape(type.shape, source, target))
    end = Sharding.of(target.mesh, target.dims, partial, source.reduction)
    return Route(padded.shape, _search(padded, atoms, start, goal, hardware), end)


def _search(type: Type, atoms: Axes, start: Layout, goal: Layout, hardware: Hardware) -> tuple[Step, ...]:
    """A*, by (steps that hold too much, seconds)."""
    links = [link_bytes_per_s(hardware, (atom,)) for atom in atoms]
    offered = PlainMoves if isinstance(hardware, GridHardware) else Moves
    total, moves = max(type.bytes, 1), offered(atoms, type.shape, goal, links)

    def tile(layout: Layout) -> float:
        return total / math.prod([digit.size for digit in layout])

    def at_least(layout: Layout) -> float:
        # A device holds, in the mean, no more than this share of its last tile.
        share = math.prod([1 / atom.size for atom, d, g in zip(atoms, layout, goal, strict=True) if d not in (g, FREE)])
        return 0.0 if share == 1 else hardware.latency_s + last * (1 - share) / max(links)

    last = tile(goal)
    room = max(tile(start), last)
    queue: list[tuple[int, float, int, float, Layout, tuple[Step, ...]]] = [(0, 0.0, 0, 0.0, start, ())]
    seen, pushed = set(), 0
    while True:
        oversized, _, _, seconds, layout, steps = heapq.heappop(queue)
        if layout == goal:
            return steps
        if layout in seen:
            continue
        seen.add(layout)
        held = tile(layout)
        for kind, after in moves(layout):
            changed = [i for i, digit in enumerate(layout) if digit != after[i]]
            received, result = 0.0, tile(after)
            cost = result / hardware.memory_bytes_per_s
            if kind != "slice":
                received = received_bytes(kind, held, count(atoms[i] for i in changed))
                cost = hardware.latency_s + received / min(links[i] for i in changed) + _PER_STEP * cost
            path, pushed = (*steps, Step(kind, atoms, layout, after, received, cost)), pushed + 1
            rank = oversized + (result > room), seconds + cost + at_least(after), pushed
            heapq.heappush(queue, (*rank, seconds + cost, after, path))


# The share of its result that a collective is taken to copy in memory: it breaks ties towards fewer steps.
_PER_STEP = 0.1
