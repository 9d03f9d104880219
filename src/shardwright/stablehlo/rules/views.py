"""Slice, pad, reverse, roll and concatenate: ops that only pick and place elements.

All but concatenate arrive as `sw.view`. An op of this kind, or one with windows, may also have taken over views of its
operands, in its attribute `sw.views`.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from shardwright.core.ir import Op, Type, Value, traits
from shardwright.core.rules import Index, Loop, Rule, Window, rule, splits_any
from shardwright.core.sharding.view import Line, View
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.reshard.exchange import Need, exchange, owned

VIEWS = "sw.views"

# These become views before they would need a rule, but local programs have them.
traits.declare(["stablehlo.slice", "stablehlo.pad"], [traits.COPIES_ELEMENTS, traits.FUSES_INTO_USERS])
traits.declare(["stablehlo.reverse"], [traits.COPIES_ELEMENTS])


def view_of(op: Op, operand: int) -> View:
    """How `op` sees an operand."""
    views = op.attr(VIEWS)
    return (views and views[operand]) or View.whole(op.operands[operand].shape)


def view(b: StableHloBuilder, x: Value, seen: View) -> Value:
    return b.emit("sw.view", (x,), (x.type.with_shape(seen.shape),), ((VIEWS, (seen,)),))[0]


def over(b: StableHloBuilder, x: Value, lines: Sequence[Line], background: Value) -> Value:
    """`x`, but with `background` in the gaps of `lines`. That is a scalar or has the same shape."""
    for dim, line in enumerate(lines):
        if line.has_gaps:
            size = max((max(run.source[0], run.source[-1]) for run in line.runs), default=0) + 1
            x = b.select_along(dim, view(b, b.full(True, Type((size,), "i1")), View((line,), False)), x, background)
    return x


def through(view: View, dim: int, loop: Loop, size: int) -> Index:
    """The index by which `loop` reads a viewed dimension whose real size is `size`."""
    return loop if view.lines[dim].is_identity(size) else Window(((loop, 1),), view.lines[dim], fill=view.fill)


@rule("sw.view", traits=[traits.COPIES_ELEMENTS, traits.FUSES_INTO_USERS])
def viewing(op: Op) -> list[Rule]:
    """Untouched dimensions, for nothing; the others by sending the elements that change owner.

    The results are equal blocks of the view, at the `offsets`. Several share one halo.
    """
    (x,), seen, shape = op.operands, view_of(op, 0), op.results[0].shape
    offsets = op.attr("offsets", ((0,) * x.rank,))
    touched = [
        not line.is_identity(size) or line.size != n for line, size, n in zip(seen.lines, x.shape, shape, strict=True)
    ]
    loops = [Loop(size, moves=moves) for size, moves in zip(shape, touched, strict=True)]
    operand: list[Index] = [
        Window(((loop, 1), (Loop(line.size - loop.size + 1, whole=True), 1)), line, fill=seen.fill)
        if loop.moves
        else loop
        for loop, line in zip(loops, seen.lines, strict=True)
    ]

    def blocks(local: Local) -> Sequence[Value]:
        results = []
        for starts in offsets:
            block = local.tiles[0]
            for dim, (start, size) in enumerate(zip(starts, local.types[0].shape, strict=True)):
                block = block if block.shape[dim] == size else local.b.slice(block, dim, start, start + size)
            results.append(block)
        return results

    linear = () if seen.fill else (0,)
    rules = [Rule([operand], [loops] * len(offsets), blocks, linear=linear, writes=0.5)]
    few = {d: Loop(size, "sum", moves=True) for d, size in enumerate(x.shape) if 2 * shape[d] <= size}
    if few and linear and len(offsets) == 1:

        def from_owners(local: Local) -> Sequence[Value]:
            b, (tile,) = local.b, local.tiles
            for dim, loop in few.items():
                line, axes = seen.lines[dim], local.axes(loop)
                tile = (
                    owned(b, tile, dim, axes, line) if axes else exchange(b, tile, dim, (), line, Need(0, line.size), 0)
                )
            return [tile]

        picked, result = (
            [few.get(d, i) for d, i in enumerate(operand)],
            [None if d in few else i for d, i in enumerate(loops)],
        )
        rules.append(Rule([picked], [result], from_owners, "owner", linear, allows=splits_any(few.values())))
    return rules


@rule("stablehlo.concatenate", traits=[traits.COPIES_ELEMENTS, traits.FUSES_OPERANDS])
def concatenate(op: Op) -> list[Rule]:
    """Other dimensions, for nothing; the joined one by sending the elements that change owner."""
    dim, shape, views = op.attr("dimension"), op.result.shape, [view_of(op, i) for i in range(len(op.operands))]
    starts = [0, *accumulate(view.shape[dim] for view in views)]
    loops = [
        Loop(
            size,
            moves=d == dim
            or any(not v.lines[d].is_identity(x.shape[d]) for v, x in zip(views, op.operands, strict=True)),
        )
        for d, size in enumerate(shape)
    ]

    def indices(i: int, whole: bool) -> list[Index]:
        seen = views[i]
        placed = Window(((loops[dim], 1),), seen.lines[dim], starts[i], shape[dim] - starts[i + 1], 1, seen.fill, whole)
        return [placed if d == dim else through(seen, d, loops[d], size) for d, size in enumerate(op.operands[i].shape)]

    def join(local: Local) -> Sequence[Value]:
        b, axes, (result, *others) = local.b, local.axes(loops[dim]), local.tiles
        if not axes:
            return [b.concatenate(local.tiles, dim)]
        for start, part in zip(starts[1:], others, strict=False):
            result = b.select_along(dim, b.compare(b.positions(axes, part.shape[dim]), "GE", start), part, result)
        return [result]

    linear = () if any(view.fill for view in views) else range(len(views))
    rules = [Rule([indices(i, False) for i in range(len(views))], [loops], join, linear=linear)]
    short = [4 * x.shape[dim] <= shape[dim] or x.shape[dim] == 1 for x in op.operands]
    if any(short):
        operands = [indices(i, whole) for i, whole in enumerate(short)]
        rules.append(Rule(operands, [loops], join, "short parts whole", linear, allows=splits_any([loops[dim]])))
    return rules
