"""Where a group of devices lies in a machine, by arithmetic on the strides of its axes.

A *domain* is a set of devices that fast links join: a host, an NVLink rack or a TPU slice.

>>> from shardwright.core.sharding import Mesh
>>> data, model = Mesh.parse("data=16, model=4").axes
>>> [members_in_domain(Hardware.preset("h100"), axes) for axes in [(model,), (data,), (data, model)]]
[4, 2, 8]
"""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple

from shardwright.core.sharding import Axes, Axis
from shardwright.core.target import Hardware
from shardwright.core.target.hardware import Network


class Run(NamedTuple):
    """`size` positions of the mesh that are `stride` apart. An `Axis` is one, and so is a side of a torus."""

    stride: int
    size: int

    def shared_with(self, other: Run) -> Run:
        """The part that both have. Where they do not nest, it is the most that every group is sure of."""
        outer, inner = (self, other) if self.stride >= other.stride else (other, self)
        end = inner.stride * inner.size
        if outer.stride % inner.stride or end % outer.stride:
            return Run(outer.stride, 1)
        return Run(outer.stride, math.gcd(outer.size, end // outer.stride))


class TorusLine(NamedTuple):
    """The members of a group along one side of a torus."""

    members: int
    spacing: int  # the hops from one to the next. So many groups share each link.
    wraps: bool  # whether they go all round a side whose ends are joined


def _runs_in_domain(hardware: Hardware) -> list[Run]:
    if hardware.network and hardware.network.inside:
        return [Run(*run) for run in hardware.network.inside]
    return [Run(1, int(hardware.devices_per_host or 1))]


def _shared_runs(axes: Axes, run: Run) -> list[Run]:
    shared = [Run(axis.stride, axis.size).shared_with(run) for axis in axes]
    return [part for part in shared if part.size > 1]


def members_in_domain(hardware: Hardware, axes: Axes) -> int:
    """How many members of a group over `axes` lie in each of its domains."""
    return math.prod([part.size for run in _runs_in_domain(hardware) for part in _shared_runs(axes, run)])


def parts_in_domain(hardware: Hardware, axis: Axis) -> Axes:
    """The parts of `axis` along which devices stay in one domain."""
    parts = [part for run in _runs_in_domain(hardware) for part in _shared_runs((axis,), run)]
    return tuple(axis.part(axis.stride * axis.size // (part.stride * part.size), part.size) for part in parts)


def torus_lines(hardware: Hardware, network: Network, axes: Axes) -> list[TorusLine]:
    """The mesh is taken to follow the torus, as `jax.make_mesh` has it, with its last axis on the longest side."""
    sides = torus_shape(int(hardware.devices_per_host or 1), network.torus_dims)
    # A torus of three dimensions is put together from cubes, and only whole ones have their ends joined.
    may_wrap = network.torus_dims < 3 or min(sides) >= network.wraps_from
    in_domain = _positions_in_domain(hardware, axes)
    lines = []
    stride = 1
    for side in sides:
        parts = [part for run in in_domain if (part := run.shared_with(Run(stride, side))).size > 1]
        if parts:
            members = math.prod([part.size for part in parts])
            spacing = min([part.stride for part in parts]) // stride
            wraps = may_wrap and side >= network.wraps_from and members * spacing == side
            lines.append(TorusLine(members, spacing, wraps))
        stride *= side
    # Members that follow no side are reached over one link, as on a line.
    astray = members_in_domain(hardware, axes) // math.prod([line.members for line in lines])
    return [*lines, TorusLine(astray, 1, False)] if astray > 1 else lines


def _positions_in_domain(hardware: Hardware, axes: Axes) -> list[Run]:
    """The members' runs, where the devices of one domain are numbered from 0."""
    runs = []
    before = 1
    for run in _runs_in_domain(hardware):
        runs += [Run(part.stride // run.stride * before, part.size) for part in _shared_runs(axes, run)]
        before *= run.size
    return runs


@cache
def torus_shape(devices: int, dims: int) -> tuple[int, ...]:
    """The sides that are nearest to a cube, the longest first.

    >>> torus_shape(128, 3), torus_shape(8960, 3), torus_shape(8, 2)
    ((8, 4, 4), (28, 20, 16), (4, 2))
    """
    if dims == 1:
        return (devices,)
    divisors = [side for side in range(1, math.isqrt(devices) + 1) if devices % side == 0]
    shapes = [tuple(sorted((side, *torus_shape(devices // side, dims - 1)), reverse=True)) for side in divisors]
    return min(shapes, key=sum)
