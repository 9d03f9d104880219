"""Reductions over any number of operands."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from shardwright.core.ir import Op, Region, Type, Value, traits
from shardwright.core.ir.types import identity
from shardwright.core.rules import Loop, Rule, rule
from shardwright.stablehlo.builder import COMBINERS, StableHloBuilder
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.rules.regions import only_picks, reduction_of


@rule("stablehlo.reduce", traits=[traits.REDUCES, traits.FUSES_OPERANDS])
def reduce(op: Op) -> Rule:
    """Kept dimensions, for nothing. Reduced ones leave a partial value, or gather one result a device (argmax)."""
    n = len(op.results)
    dims = op.attr("dimensions")
    reduction = reduction_of(op.regions[0], op.operands[:n])
    shape = op.operands[0].shape
    loops = [Loop(size, reduction, moves=not reduction) if d in dims else Loop(size) for d, size in enumerate(shape)]
    reduced = {d: loop for d, loop in enumerate(loops) if d in dims}
    operands = [loops] * n + [[]] * n
    results = [[loop for d, loop in enumerate(loops) if d not in dims]] * n
    if not reduction:
        return Rule(operands, results, partial(_emit_in_two_steps, reduced), reads=[1] * n)
    return Rule(
        operands,
        results,
        partial(_emit_partial_value, reduced, reduction),
        linear=range(2 * n) if reduction == "sum" else (),
        once=range(n, 2 * n),
        masked=range(n),
        reads=[1] * n,
    )


def _emit_partial_value(reduced: dict[int, Loop], reduction: str, local: Local) -> Sequence[Value]:
    """XLA leaves the initial value out where it reduces a single element, as it may in a tile. So it comes later."""
    b = local.b
    op = local.op
    n = len(op.results)
    identities = [identity(reduction, result.dtype) for result in op.results]
    inits_matter = None not in identities and [init.known for init in op.operands[n:]] != identities
    if not inits_matter or not local.axes(tuple(reduced.values())):
        return local.emit()
    inits = local.tiles[n:]
    neutral_inits = [b.full(neutral or 0, init.type) for neutral, init in zip(identities, inits, strict=True)]
    results = local.emit(local.tiles[:n] + neutral_inits)
    return [b.binary(COMBINERS[reduction], result, init) for result, init in zip(results, inits, strict=True)]


def _emit_in_two_steps(reduced: dict[int, Loop], local: Local) -> Sequence[Value]:
    """For a body that no collective has: reduce the tile, gather every device's result, and reduce those."""
    split = {d: loop for d, loop in reduced.items() if local.axes(loop)}
    if not split:
        return local.emit()
    b = local.b
    (body,) = local.op.regions
    n = len(local.types)
    values = [b.convert(tile, type.dtype) for tile, type in zip(local.tiles, local.types * 2, strict=True)]
    xs = values[:n]
    inits = values[n:]
    if only_picks(body):
        return b.reduce(_reduce_and_stack(local, split, xs, inits, body), inits, (0,), body)

    # The initial value may count only once, and padding never, so a flag says of each element whether it is there.
    xs.append(_all_present(b, xs[0]))
    inits.append(b.full(False, Type((), "i1")))
    body = _skipping_absent(b, body)
    totals = b.reduce(_reduce_and_stack(local, split, xs, inits, body), inits, (0,), body)[:n]
    rows = [b.reshape(total, (1, *total.shape)) for total in totals]
    after_init = [b.concatenate([b.full(init, row.type), row], 0) for row, init in zip(rows, inits[:n], strict=True)]
    return b.reduce([*after_init, _all_present(b, after_init[0])], inits, (0,), body)[:n]


def _reduce_and_stack(
    local: Local, split: dict[int, Loop], xs: Sequence[Value], inits: Sequence[Value], body: Region
) -> list[Value]:
    """What each device's tiles reduce to, along a new first dimension. Padding holds the initial values."""
    b = local.b
    for d, loop in split.items():
        xs = [b.mask_padding(x, d, local.axes(loop), loop.size, init) for x, init in zip(xs, inits, strict=True)]
    axes = local.axes(tuple(split.values()))
    return [b.stack(result, axes) for result in b.reduce(xs, inits, local.op.attr("dimensions"), body)]


def _all_present(b: StableHloBuilder, x: Value) -> Value:
    return b.full(True, Type(x.shape, "i1"))


def _skipping_absent(b: StableHloBuilder, body: Region) -> Region:
    """`body` with one more value, a flag, for which an element that is not flagged is an identity."""
    n = len(body.returns)

    def combine(b: StableHloBuilder, *args: Value) -> list[Value]:
        *left, has_left = args[: n + 1]
        *right, has_right = args[n + 1 :]
        results = []
        for x, y, both in zip(left, right, b.inline(body, left + right), strict=True):
            results.append(b.select(has_left, b.select(has_right, both, x), y))
        return [*results, b.binary("or", has_left, has_right)]

    types = [*(value.type for value in body.returns), Type((), "i1")]
    return b.region(types * 2, combine)
