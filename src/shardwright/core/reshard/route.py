"""Find the cheapest collectives between two shardings.

Arrangements are nodes and collectives are edges. No step holds more than the larger end tile, unless all routes do.
The search has a bound on its steps, and past that it takes a constructive route, so its time is small on any mesh.

>>> from shardwright.core.target import Hardware, Target
>>> rows, columns = Sharding.parse("x, _", "x=4"), Sharding.parse("_, x", "x=4")
>>> machine = Machine(rows.mesh, Hardware.preset("h100"), Target(name="any"))
>>> print(*find_route(Type.parse("f32[8, 8]"), rows, columns, machine).steps)
all_to_all over x, dimension 0 -> 1: 48 bytes a device
"""

from __future__ import annotations

import heapq
import itertools
import math
from functools import cached_property, lru_cache
from typing import NamedTuple

from shardwright.core.cost import prices
from shardwright.core.ir import Type
from shardwright.core.reshard.arrangement import PARTIAL, REPLICATED, Arrangement, arrangement_of, atoms_of
from shardwright.core.reshard.moves import Move, Moves
from shardwright.core.reshard.route_prices import COPIED_PER_STEP
from shardwright.core.reshard.whole_axis_moves import WholeAxisMoves
from shardwright.core.sharding import Axes, Sharding, count, cut_axes, merge_axes
from shardwright.core.target import Machine

# The arrangements from which the search tries every move. Most routes are found after a few.
_MAX_EXPANDED = 100

# If it has not arrived by then, so many of the most promising paths are completed by the constructive route.
_COMPLETED = 6


class Step(NamedTuple):
    """One collective, or a local "slice". `bytes` are those that a device receives."""

    kind: str
    atoms: Axes
    before: Arrangement
    after: Arrangement
    bytes: float
    seconds: float

    @property
    def moved(self) -> list[int]:
        """The atoms that take part, in the order of the digits that they take, or else leave."""
        changed = [atom for atom, (old, new) in enumerate(zip(self.before, self.after, strict=True)) if old != new]
        digits = self.before if self.kind == "all_gather" else self.after
        return sorted(changed, key=digits.__getitem__)

    @property
    def axes(self) -> Axes:
        return merge_axes(self.atoms[atom] for atom in self.moved)

    def _dims(self, arrangement: Arrangement) -> str:
        dims = {arrangement[atom].dim for atom in self.moved if arrangement[atom].dim >= 0}
        return ",".join(map(str, sorted(dims)))

    def __str__(self) -> str:
        where = "*".join(map(str, self.axes))
        dims = " -> ".join(filter(None, [self._dims(self.before), self._dims(self.after)]))
        if dims:
            where += f", dimension {dims}"
        return f"{self.kind} over {where}: {self.bytes:,.0f} bytes a device"


class Route(NamedTuple):
    """The steps work on a tensor padded to `shape`. They `end` at the destination, less what becomes partial."""

    shape: tuple[int, ...]
    steps: tuple[Step, ...]
    end: Sharding

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)


@lru_cache(maxsize=1 << 14)
def find_route(type: Type, source: Sharding, destination: Sharding, machine: Machine) -> Route:
    """If the two cut an axis in ways that do not nest, the route only gathers that axis: go on from its `end`."""
    atoms = atoms_of(source, destination) if machine.target.has_sub_axes else source.mesh.axes
    if atoms is None:
        return find_route(type, source, _without_unnested_axes(source, destination), machine)
    start = arrangement_of(source, atoms)
    goal = _reachable(start, arrangement_of(destination, atoms), source.reduction == destination.reduction)
    partial = tuple(atom for atom, digit in zip(atoms, goal, strict=True) if digit == PARTIAL)
    end = Sharding.of(destination.mesh, destination.dims, partial, source.reduction)
    padded = type.with_shape(common_shape(type.shape, source, destination))
    return Route(padded.shape, _PathSearch(padded, atoms, start, goal, machine).find_steps(), end)


def _without_unnested_axes(source: Sharding, destination: Sharding) -> Sharding:
    used = source.axes + destination.axes
    unnested = {axis.name for axis in source.mesh.axes if cut_axes([axis], used) is None}
    dims = tuple(() if any(axis.name in unnested for axis in axes) else axes for axes in source.dims)
    return Sharding.of(source.mesh, dims)


def _reachable(start: Arrangement, wanted: Arrangement, same_reduction: bool) -> Arrangement:
    """A value can stay partial. To become so it is first replicated, which is where the route ends."""
    goal = []
    for old, new in zip(start, wanted, strict=True):
        becomes_partial = new == PARTIAL and not (old == PARTIAL and same_reduction)
        goal.append(REPLICATED if becomes_partial else new)
    return tuple(goal)


def common_shape(shape: tuple[int, ...], source: Sharding, destination: Sharding) -> tuple[int, ...]:
    """The least padded shape that both shardings cut evenly."""
    units = [math.lcm(count(old), count(new)) for old, new in zip(source.dims, destination.dims, strict=True)]
    return tuple(-(-size // unit) * unit for size, unit in zip(shape, units, strict=True))


class _Path(NamedTuple):
    """Paths sort by their first three fields, the best first."""

    oversized: int  # how many of its steps hold more than either end
    bound: float  # on the seconds of any route that starts so
    serial: int  # breaks ties by order
    seconds: float
    end: Arrangement
    steps: tuple[Step, ...]


class _PathSearch:
    """A* to one goal, with a bound on its steps."""

    def __init__(self, type: Type, atoms: Axes, start: Arrangement, goal: Arrangement, machine: Machine) -> None:
        self.atoms = atoms
        self.start = start
        self.goal = goal
        self.hardware = machine.hardware
        self.total_bytes = max(type.bytes, 1)
        self.goal_bytes = self._tile_bytes(goal)
        self.room = max(self._tile_bytes(start), self.goal_bytes)
        self.serials = itertools.count(1)
        rates = [prices.bandwidth(machine.hardware, atom) for atom in atoms]
        slow = {atom for atom, rate in enumerate(rates) if rate < max(rates)}
        has_every_move = machine.target.has_permute and machine.target.has_sub_axes
        self.moves = (Moves if has_every_move else WholeAxisMoves)(atoms, type.shape, goal, slow)

    def find_steps(self) -> tuple[Step, ...]:
        empty = _Path(0, 0.0, 0, 0.0, self.start, ())
        queue = [empty]
        visited: set[Arrangement] = set()
        while len(visited) < _MAX_EXPANDED:
            path = heapq.heappop(queue)
            if path.end == self.goal:
                return path.steps
            if path.end not in visited:
                visited.add(path.end)
                for move in self.moves.starting_at(path.end):
                    heapq.heappush(queue, self._extend(path, move))
        arrived = [path for path in queue if path.end == self.goal]
        completed = map(self._complete, [empty, *heapq.nsmallest(_COMPLETED, queue)])
        return min([*arrived, *completed]).steps

    def _extend(self, path: _Path, move: Move) -> _Path:
        result = self._tile_bytes(move.after)
        step = self._step(path.end, move, self._tile_bytes(path.end), result)
        seconds = path.seconds + step.seconds
        bound = seconds + self._least_seconds_from(move.after)
        oversized = path.oversized + (result > self.room)
        return _Path(oversized, bound, next(self.serials), seconds, move.after, (*path.steps, step))

    def _complete(self, path: _Path) -> _Path:
        for move in self.moves.constructive_route(path.end):
            path = self._extend(path, move)
        return path

    def _tile_bytes(self, arrangement: Arrangement) -> float:
        return self.total_bytes / math.prod([digit.size for digit in arrangement])

    def _step(self, before: Arrangement, move: Move, held_bytes: float, result_bytes: float) -> Step:
        writing = prices.memory_seconds(self.hardware, result_bytes)
        if move.kind == "slice":
            return Step(move.kind, self.atoms, before, move.after, 0.0, writing)
        changed = tuple([atom for atom, old, new in zip(self.atoms, before, move.after, strict=True) if old != new])
        received = prices.received_bytes(move.kind, held_bytes, count(changed))
        link = prices.link_over(self.hardware, changed, move.kind)
        seconds = link.seconds(received) + COPIED_PER_STEP * writing
        return Step(move.kind, self.atoms, before, move.after, received, seconds)

    def _least_seconds_from(self, arrangement: Arrangement) -> float:
        """What a device lacks of its last tile, in the mean, must arrive over the fastest link at least."""
        share_held = 1.0
        for atom, digit, wanted in zip(self.atoms, arrangement, self.goal, strict=True):
            if digit != wanted and digit != REPLICATED:
                share_held *= 1 / atom.size
        return 0.0 if share_held == 1 else self._best_link.seconds(self.goal_bytes * (1 - share_held))

    @cached_property
    def _best_link(self) -> prices.Link:
        return prices.best_link(self.hardware, self.atoms)
