"""Other ways to reshard than by one route, for what a route does not see: padding, and terms that are neutral.

- An axis is *vacant* on a dimension that the axes after it already cut into single elements. Only its first device has
  any. So the tensor is a sum over that axis once the others are zeroed, and in a destination the axis asks for nothing.
- A route pads a dimension until both shardings divide it. Where one of them pads less, its tiles *drift*, and their
  ends must be exchanged. That is spared by stopping at a sharding in which the dimension is whole.
- An axis that splits the source and is partial in the destination moves nothing: each device *embeds* its tile in
  neutral elements.

>>> source, destination = Sharding.parse("x, y", "x=2, y=3"), Sharding.parse("_, x", "x=2, y=3")
>>> for detour in detours((8, 8), source, destination):
...     print(*detour.stops, sep="  ->  ")
x, y  ->  _, x
x, y  ->  x, _  ->  _, x
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardwright.core.reshard.arrangement import atoms_of, primes
from shardwright.core.reshard.route import common_shape
from shardwright.core.sharding import Axes, Axis, Sharding, count, cut_axes, tile_size

Shape = tuple[int, ...]


class Detour(NamedTuple):
    """Routes lead from each of the `stops` to the next.

    Attributes:
        zeroed: before them, the axes along which all devices but the first replace their tiles by zeros.
        embedded: after them, for each dimension the last of its axes, which then become partial.
    """

    stops: tuple[Sharding, ...]
    zeroed: Axes = ()
    embedded: tuple[Axes, ...] = ()


def detours(shape: Shape, source: Sharding, destination: Sharding) -> list[Detour]:
    """The first is the direct route. Mostly there is no other."""
    found = [Detour((source, destination))]
    found += _embedding(shape, source, destination)
    if not (source.is_even(shape) and destination.is_even(shape)):
        found += _without_vacant_axes(shape, source, destination)
        found += [longer for detour in found for longer in _without_drift(shape, detour)]
    return list(dict.fromkeys(found))


def _embedding(shape: Shape, source: Sharding, destination: Sharding) -> Iterator[Detour]:
    atoms = atoms_of(source, destination) if destination.partial else None
    if atoms is None:
        return
    partial = cut_axes(destination.partial, atoms) or ()
    embedded = []
    for size, old, new in zip(shape, source.dims, destination.dims, strict=True):
        more = tuple(atom for atom in cut_axes(old, atoms) or () if atom in partial)
        tiles_line_up = not new or tile_size(size, new) % count(more) == 0
        embedded.append(more if tiles_line_up else ())
    if any(embedded):
        dims = tuple(new + more for new, more in zip(destination.dims, embedded, strict=True))
        others = tuple(atom for atom in partial if not any(atom in more for more in embedded))
        last = Sharding.of(destination.mesh, dims, others, destination.reduction)
        yield Detour((source, last), embedded=tuple(embedded))


def _without_vacant_axes(shape: Shape, source: Sharding, destination: Sharding) -> Iterator[Detour]:
    old_vacant, start = _vacant_axes(shape, source)
    new_vacant, end = _vacant_axes(shape, destination)
    yield Detour((source, end))
    if not old_vacant or source.partial or destination.partial:
        return
    start = Sharding.of(source.mesh, start.dims, old_vacant, "sum")
    yield Detour((start, destination), old_vacant)
    # An axis that is vacant at both ends need not be summed over.
    old_parts = cut_axes(old_vacant, new_vacant) or ()
    new_parts = cut_axes(new_vacant, old_vacant) or ()
    still_vacant = tuple(part for part in new_parts if part in old_parts)
    yield Detour((start, Sharding.of(end.mesh, end.dims, still_vacant, "sum")), old_vacant)


def _vacant_axes(shape: Shape, sharding: Sharding) -> tuple[Axes, Sharding]:
    """Those, and the sharding without them. Its tiles have the same shape."""
    vacant: list[Axis] = []
    dims = []
    for size, axes in zip(shape, sharding.dims, strict=True):
        rest = list(axes)
        while rest and (factor := _vacant_factor(size, rest)) > 1:
            major = rest.pop(0)
            vacant.append(major.part(1, factor))
            if factor < major.size:
                rest.insert(0, major.part(factor, major.size // factor))
        dims.append(tuple(rest))
    return tuple(vacant), sharding.with_dims(dims)


def _vacant_factor(size: int, axes: Sequence[Axis]) -> int:
    """The largest prime factor of the first axis that leaves a device for each element, or else 1."""
    return max((prime for prime in primes(axes[0].size) if count(axes) // prime >= size), default=1)


def _without_drift(shape: Shape, detour: Detour) -> Iterator[Detour]:
    """The stop on the way holds no more than the larger end."""
    start, end = detour.stops
    common = common_shape(shape, start, end)
    sides = zip(start.dims, end.dims, start.padded_shape(shape), end.padded_shape(shape), common, strict=True)
    drifts = [bool(old and new) and min(old_size, new_size) < size for old, new, old_size, new_size, size in sides]
    if not any(drifts):
        return
    room = max(math.prod(start.tile_shape(shape)), math.prod(end.tile_shape(shape)))
    for side in (start, end):
        stop = side.with_dims(() if drift else axes for axes, drift in zip(side.dims, drifts, strict=True))
        if math.prod(stop.tile_shape(shape)) <= room:
            yield detour._replace(stops=(start, stop, end))
