"""Fetch what a device reads of a dimension that an op indexes through a window."""

from __future__ import annotations

from shardwright.core.ir import Value
from shardwright.core.rules import Loop, Padding
from shardwright.core.rules.builder import WindowRead
from shardwright.core.sharding import tile_size
from shardwright.core.sharding.view import Line
from shardwright.stablehlo.device import DeviceBuilder
from shardwright.stablehlo.reshard.exchange import exchange
from shardwright.stablehlo.reshard.rounds import Intervals


def fetch_window(b: DeviceBuilder, read: WindowRead) -> tuple[Value, Padding]:
    """The elements that this device's trips read, and the padding that is left to the op."""
    x = read.tile
    window = read.window
    view = window.view
    axes = tuple(axis for loop, _ in window.terms for axis in read.axes.get(loop, ()))
    if not axes:
        if not view.is_identity(x.shape[read.dim]):
            x = exchange(b, x, read.dim, (), view, Intervals(0, view.size), read.fill)
        return x, Padding(window.low, window.high, window.dilation)
    line, need, padding = _intervals(read)
    if x.known is not None and read.fill in (None, x.known):
        return b.full(x.known, x.type.with_dim(read.dim, need.length)), padding
    return exchange(b, x, read.dim, axes, line.after(view), need, read.fill, window.whole), padding


def _intervals(read: WindowRead) -> tuple[Line, Intervals, Padding]:
    """The padded view, the interval of it that each device needs, and what the op must do to that."""
    window = read.window
    size = window.view.size
    dilation = window.dilation

    def local_trips(loop: Loop) -> int:
        return tile_size(loop.size, read.axes.get(loop, ()))

    # In the coordinates of the dilated and padded view: how far apart devices start, and what one and all of them read.
    step = sum(stride * local_trips(loop) for loop, stride in window.terms if read.axes.get(loop))
    length = 1 + sum(stride * (local_trips(loop) - 1) for loop, stride in window.terms)
    reach = 1 + sum(stride * (loop.size - 1) for loop, stride in window.terms)
    # In those of the view itself: the first element that the first device reads, and how many it reads.
    first = -(window.low // dilation)
    elements = (length - 1 - window.low) // dilation - first + 1
    if step % dilation or elements <= 0:
        return Line.padded(size, window.low, window.high, dilation - 1), Intervals(step, length), Padding()
    # Every tile starts at the same phase, so the local op can do the dilating, and the holes need not travel.
    lead = first * dilation + window.low
    padding = Padding(lead, length - lead - (elements - 1) * dilation - 1, dilation)
    total = (reach - 1 - window.low) // dilation - first + 1 + (dilation > 1)
    return Line.padded(size, -first, total + first - size), Intervals(step // dilation, elements), padding
