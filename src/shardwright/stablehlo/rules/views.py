"""Slice, pad, reverse, roll and concatenate: ops that only pick and place elements.

All but concatenate arrive as `sw.view`. An op of this kind, or one with windows, may also have taken over views of its
operands, in its attribute `sw.views`. `core.sharding.view` says what views and their lines are.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import partial
from itertools import accumulate

from shardwright.core.ir import Op, Type, Value, traits
from shardwright.core.rules import Index, Joined, Loop, Rule, Window, rule, splits_any
from shardwright.core.sharding.view import Line, View
from shardwright.stablehlo.builder import Operand, StableHloBuilder
from shardwright.stablehlo.device import DeviceBuilder, Local
from shardwright.stablehlo.reshard.exchange import exchange, owned_elements
from shardwright.stablehlo.reshard.rounds import Intervals

VIEWS = "sw.views"

# A part of a concatenation is short, and so may be cheaper to have whole than to shift, up to this share of the result.
_SHORT_PART = 1 / 4

# These become views before they would need a rule, but local programs have them.
traits.declare(["stablehlo.slice", "stablehlo.pad"], [traits.COPIES_ELEMENTS, traits.FUSES_INTO_USERS])
traits.declare(["stablehlo.reverse"], [traits.COPIES_ELEMENTS])


def view_of(op: Op, operand: int) -> View:
    """How `op` sees an operand."""
    views = op.attr(VIEWS)
    if views and views[operand]:
        return views[operand]
    return View.whole(op.operands[operand].shape)


def changed_dims(seen: View, shape: Sequence[int]) -> set[int]:
    """The dimensions of a tensor of `shape` that a view does not show as they are."""
    return {d for d, line in enumerate(seen.lines) if not line.is_identity(shape[d])}


def viewed_index(seen: View, dim: int, loop: Loop, size: int) -> Index:
    """The index by which `loop` reads a viewed dimension whose real size is `size`."""
    line = seen.lines[dim]
    return loop if line.is_identity(size) else Window(((loop, 1),), line, fill=seen.fill)


def emit_view(b: StableHloBuilder, x: Value, seen: View) -> Value:
    """Emit the `sw.view` that shows `x` as `seen`."""
    return b.emit("sw.view", (x,), (x.type.with_shape(seen.shape),), ((VIEWS, (seen,)),))[0]


def fill_gaps(b: StableHloBuilder, x: Value, lines: Sequence[Line], background: Value) -> Value:
    """`x`, but with `background` in the gaps of `lines`. That is a scalar or has the same shape."""
    for dim, line in enumerate(lines):
        if line.has_gaps:
            last_shown = max((max(run.source[0], run.source[-1]) for run in line.runs), default=0)
            is_shown = emit_view(b, b.full(True, Type((last_shown + 1,), "i1")), View((line,), fill=False))
            x = b.select_along(dim, is_shown, x, background)
    return x


def emit_unsplit_view(b: DeviceBuilder, tile: Value, dim: int, line: Line, fill: Operand | None) -> Value:
    """All of `line`, along a dimension that every device has whole."""
    return exchange(b, tile, dim, (), line, Intervals(0, line.size), fill)


@rule("sw.view", traits=[traits.COPIES_ELEMENTS, traits.FUSES_INTO_USERS])
def view_rules(op: Op) -> list[Rule]:
    """Untouched dimensions, for nothing; the others by sending the elements that change owner.

    The results are equal blocks of the view, at the `offsets`. Several share one halo.
    """
    (x,) = op.operands
    seen = view_of(op, 0)
    shape = op.results[0].shape
    loops = []
    operand: list[Index] = []
    for line, source_size, size in zip(seen.lines, x.shape, shape, strict=True):
        loop = Loop(size, moves=line.size != size or not line.is_identity(source_size))
        loops.append(loop)
        if loop.moves:
            offsets = Loop(line.size - size + 1, whole=True)
            operand.append(Window(((loop, 1), (offsets, 1)), line, fill=seen.fill))
        else:
            operand.append(loop)
    linear = () if seen.fill else (0,)
    rules = [Rule([operand], [loops] * len(op.results), _emit_blocks, linear=linear, writes=0.5, family=_family_of(op))]

    # Where the result has at most half of a dimension, each device can give what it owns, as a term of a partial sum.
    summed = {d: Loop(size, "sum", moves=True) for d, size in enumerate(x.shape) if 2 * shape[d] <= size}
    if summed and linear and len(op.results) == 1:
        sources = [summed.get(d, index) for d, index in enumerate(operand)]
        result = [None if d in summed else loop for d, loop in enumerate(loops)]
        emit = partial(_emit_owned_elements, seen, summed)
        rules.append(Rule([sources], [result], emit, "owner", linear, allows=splits_any(summed.values())))
    if len(op.results) == 1 and any(size == 1 < source_size for size, source_size in zip(shape, x.shape, strict=True)):
        rules.append(_to_first_device(op, rules[0]))
    return rules


def _family_of(op: Op) -> Hashable:
    """Views that differ only in which single elements they pick are of one family."""
    seen = view_of(op, 0)
    if len(op.results) > 1 or len(op.attrs) > 1 or seen.has_gaps:
        return None
    return op.operands[0].type, op.result.type, tuple(line if line.size > 1 else None for line in seen.lines)


def _to_first_device(op: Op, plain: Rule) -> Rule:
    """Where the result has one element of a dimension, the same axes split it. So only their first device needs it."""
    seen = view_of(op, 0)
    sizes = enumerate(zip(op.result.shape, op.operands[0].shape, strict=True))
    picked = {d: Loop(source_size, moves=True) for d, (size, source_size) in sizes if size == 1 < source_size}

    def emit(local: Local) -> Sequence[Value]:
        (tile,) = local.tiles
        for dim, loop in picked.items():
            tile = exchange(local.b, tile, dim, local.axes(loop), seen.lines[dim], Intervals(1, 1), seen.fill)
        return [tile]

    operand = [picked.get(d, index) for d, index in enumerate(plain.operands[0])]
    result = [Joined((picked[d],)) if d in picked else index for d, index in enumerate(plain.results[0])]
    allows = splits_any(picked.values())
    return Rule([operand], [result], emit, "first device", plain.linear, allows=allows, splits_single_elements=True)


def _emit_blocks(local: Local) -> Sequence[Value]:
    """The tile has its halos already, so each result is a slice of it."""
    (tile,) = local.tiles
    results = []
    for starts in local.op.attr("offsets", [(0,) * tile.rank]):
        block = tile
        for dim, (start, size) in enumerate(zip(starts, local.types[0].shape, strict=True)):
            if block.shape[dim] != size:
                block = local.b.slice(block, dim, start, start + size)
        results.append(block)
    return results


def _emit_owned_elements(seen: View, summed: dict[int, Loop], local: Local) -> Sequence[Value]:
    (tile,) = local.tiles
    for dim, loop in summed.items():
        if axes := local.axes(loop):
            tile = owned_elements(local.b, tile, dim, axes, seen.lines[dim])
        else:
            tile = emit_unsplit_view(local.b, tile, dim, seen.lines[dim], 0)
    return [tile]


@rule("stablehlo.concatenate", traits=[traits.COPIES_ELEMENTS, traits.FUSES_OPERANDS])
def concatenate(op: Op) -> list[Rule]:
    """Other dimensions, for nothing; the joined one by sending the elements that change owner."""
    return _Concatenate(op).rules()


class _Concatenate:
    """Along the joined dimension each part is read as if it were padded to the length of the result."""

    def __init__(self, op: Op) -> None:
        self.parts = op.operands
        self.dim: int = op.attr("dimension")
        self.views = [view_of(op, i) for i in range(len(self.parts))]
        self.bounds = [0, *accumulate(seen.shape[self.dim] for seen in self.views)]
        moving = {self.dim}
        for seen, part in zip(self.views, self.parts, strict=True):
            moving |= changed_dims(seen, part.shape)
        self.loops = [Loop(size, moves=d in moving) for d, size in enumerate(op.result.shape)]
        self.joined = self.loops[self.dim]

    def rules(self) -> list[Rule]:
        linear = () if any(seen.fill for seen in self.views) else range(len(self.parts))
        operands = [self._indices(i, whole=False) for i in range(len(self.parts))]
        rules = [Rule(operands, [self.loops], self.emit, linear=linear)]
        sizes = [part.shape[self.dim] for part in self.parts]
        is_short = [size == 1 or size <= _SHORT_PART * self.joined.size for size in sizes]
        if any(is_short):
            operands = [self._indices(i, whole) for i, whole in enumerate(is_short)]
            allows = splits_any([self.joined])
            rules.append(Rule(operands, [self.loops], self.emit, "short parts whole", linear, allows=allows))
        return rules

    def _indices(self, part: int, whole: bool) -> list[Index]:
        seen = self.views[part]
        low = self.bounds[part]
        high = self.joined.size - self.bounds[part + 1]
        padded = Window(((self.joined, 1),), seen.lines[self.dim], low, high, fill=seen.fill, whole=whole)
        shape = self.parts[part].shape
        return [padded if d == self.dim else viewed_index(seen, d, loop, shape[d]) for d, loop in enumerate(self.loops)]

    def emit(self, local: Local) -> Sequence[Value]:
        b = local.b
        axes = local.axes(self.joined)
        if not axes:
            return [b.concatenate(local.tiles, self.dim)]
        result, *later_parts = local.tiles
        for start, part in zip(self.bounds[1:-1], later_parts, strict=True):
            has_started = b.compare(b.positions(axes, part.shape[self.dim]), "GE", start)
            result = b.select_along(self.dim, has_started, part, result)
        return [result]
