"""The local program of an op under an option: halos, masks, and then the op itself on tiles."""

from __future__ import annotations

from collections.abc import Sequence
from functools import singledispatch
from typing import Any, NamedTuple

from shardwright.core.ir import Op, Type, Value
from shardwright.core.ir.types import identity
from shardwright.core.rules.options import Option
from shardwright.core.rules.rule import Index, Loop, Window, loops_of
from shardwright.core.sharding import Axes, tile_size
from shardwright.core.sharding.view import Line
from shardwright.stablehlo.device import DeviceBuilder
from shardwright.stablehlo.marks import marked, marks_of
from shardwright.stablehlo.reshard.exchange import Need, exchange


class Padding(NamedTuple):
    """What the local op must still do to a windowed dimension."""

    low: int = 0
    high: int = 0
    dilation: int = 1


class Local:
    """What a rule's `local` works with: a builder, the operands' tiles, and the types of the results' tiles."""

    def __init__(self, b: DeviceBuilder, op: Op, option: Option, tiles: Sequence[Value]) -> None:
        self.b, self.op, self.option, self.tiles = b, op, option, list(tiles)
        self.types = [b.tile_type(v.type, s) for v, s in zip(op.results, option.results, strict=True)]
        self.padding: dict[Window, Padding] = {}
        self._axes = option.axes

    def axes(self, index: Index) -> Axes:
        return sum((self._axes.get(loop, ()) for loop in loops_of(index)), ())

    def size(self, loop: Loop) -> int:
        """How many trips of `loop` one device runs."""
        return tile_size(loop.size, self.axes(loop))

    def emit(
        self, operands: Sequence[Value] | None = None, types: Sequence[Type] = (), /, **attrs: Any
    ) -> Sequence[Value]:
        """The op itself, on the tiles or on `operands`, with some attributes changed."""
        operands, op = self.tiles if operands is None else operands, self.op
        return self.b.emit(op.name, operands, types or self.types, op.attrs_with(**attrs), op.regions)


def lower(b: DeviceBuilder, op: Op, option: Option, tiles: Sequence[Value]) -> Sequence[Value]:
    """The results' tiles, from the operands' tiles under `option`."""
    first = len(b.ops)
    results = _lower(b, op, option, tiles)
    if marks := marks_of(op):
        b.ops[first:] = marked(b.ops[first:], marks)
    return results


def _lower(b: DeviceBuilder, op: Op, option: Option, tiles: Sequence[Value]) -> Sequence[Value]:
    rule, local = option.rule, Local(b, op, option, tiles)
    for i, tensor in enumerate(rule.operands):
        for dim, index in enumerate(tensor if i in rule.masked else ()):
            if isinstance(index, Loop) and index.reduction and (axes := local.axes(index)):
                neutral = identity(index.reduction, op.operands[i].dtype)
                assert neutral is not None
                local.tiles[i] = b.mask_padding(local.tiles[i], dim, axes, index.size, neutral)
        windows = [(dim, index) for dim, index in enumerate(tensor) if isinstance(index, Window)]
        # What shrinks a tile goes first, so that less is sent along the other dimensions.
        for dim, window in sorted(windows, key=lambda pair: pair[1].view.size / max(op.operands[i].shape[pair[0]], 1)):
            local.tiles[i] = fetch(b, local, i, dim, window)
    return rule.local(local) if rule.local else local.emit()


@singledispatch
def fetch(b: DeviceBuilder, local: Local, operand: int, dim: int, window: Window) -> Value:
    """What this device's trips read of a windowed dimension."""
    x, axes, view, low, high = local.tiles[operand], local.axes(window), window.view, window.low, window.high
    fill = window.fill(local) if callable(window.fill) else window.fill
    if not axes:
        local.padding[window] = Padding(low, high, window.dilation)
        return x if view.is_identity(x.shape[dim]) else exchange(b, x, dim, (), view, Need(0, view.size), fill)
    step = sum(stride * local.size(loop) for loop, stride in window.terms if local.axes(loop))
    length = 1 + sum(stride * (local.size(loop) - 1) for loop, stride in window.terms)
    reach = 1 + sum(stride * (loop.size - 1) for loop, stride in window.terms)
    dilation, first = window.dilation, -(low // window.dilation)
    elements = (length - 1 - low) // dilation - first + 1
    if step % dilation == 0 and elements > 0:
        # Every tile starts at the same phase, so the local op can do the dilating, and skip the holes.
        lead = first * dilation + low
        local.padding[window] = Padding(lead, length - lead - (elements - 1) * dilation - 1, dilation)
        size = (reach - 1 - low) // dilation - first + 1 + (dilation > 1)
        line, need = Line.padded(view.size, -first, size + first - view.size), Need(step // dilation, elements)
    else:
        local.padding[window] = Padding()
        line, need = Line.padded(view.size, low, high, dilation - 1), Need(step, length)
    if x.known is not None and (fill is None or fill == x.known):
        return b.full(x.known, x.type.with_dim(dim, need.length))
    return exchange(b, x, dim, axes, line.after(view), need, fill, window.whole)
