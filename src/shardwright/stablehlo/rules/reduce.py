"""Reductions over any number of operands."""

from __future__ import annotations

from collections.abc import Sequence

from shardwright.core.ir import Op, Region, Type, Value, traits
from shardwright.core.ir.types import identity
from shardwright.core.rules import Loop, Rule, rule
from shardwright.stablehlo.builder import COMBINERS, StableHloBuilder
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.rules.regions import only_picks, reduction_of


@rule("stablehlo.reduce", traits=[traits.REDUCES, traits.FUSES_OPERANDS])
def reduce(op: Op) -> Rule:
    """Kept dimensions, for nothing. Reduced ones leave a partial value, or gather one result a device (argmax)."""
    n, dims, (body,) = len(op.results), op.attr("dimensions"), op.regions
    kind = reduction_of(body, op.operands[:n])
    shape = op.operands[0].shape
    loops = [Loop(size, kind, moves=not kind) if d in dims else Loop(size) for d, size in enumerate(shape)]
    operands, results = [loops] * n + [[]] * n, [[loop for d, loop in enumerate(loops) if d not in dims]] * n

    def initial_value_apart(local: Local) -> Sequence[Value]:
        """XLA leaves the initial value out where it reduces a single element, as it may in a tile."""
        assert kind
        b, neutrals = local.b, [identity(kind, v.dtype) for v in op.results]
        plain = None in neutrals or [v.known for v in op.operands[n:]] == neutrals
        if plain or not any(local.axes(loops[d]) for d in dims):
            return local.emit()
        inits = local.tiles[n:]
        reduced = local.emit(
            [*local.tiles[:n], *(b.full(z or 0, v.type) for z, v in zip(neutrals, inits, strict=True))]
        )
        return [b.binary(COMBINERS[kind], x, init) for x, init in zip(reduced, inits, strict=True)]

    if kind:
        linear = range(2 * n) if kind == "sum" else ()
        return Rule(
            operands, results, initial_value_apart, linear=linear, once=range(n, 2 * n), masked=range(n), reads=[1] * n
        )

    def in_two_steps(local: Local) -> Sequence[Value]:
        b, split = local.b, [d for d in sorted(dims) if local.axes(loops[d])]
        if not split:
            return local.emit()
        xs, inits = (
            [b.convert(x, result.dtype) for x, result in zip(part, op.results, strict=True)]
            for part in (local.tiles[:n], local.tiles[n:])
        )
        combine = body
        if not only_picks(body):
            # The initial value may count only once, and padding never, so elements say whether they are there.
            xs.append(b.full(True, Type(xs[0].shape, "i1")))
            inits.append(b.full(False, Type((), "i1")))
            combine = _skipping_absent(b, body)
        for d in split:
            xs = [b.mask_padding(x, d, local.axes(loops[d]), shape[d], i) for x, i in zip(xs, inits, strict=True)]
        axes = local.axes(tuple(loops[d] for d in split))
        parts = [b.stack(part, axes) for part in b.reduce(xs, inits, dims, combine)]
        if combine is not body:
            parts = [b.reshape(x, (1, *x.shape)) for x in b.reduce(parts, inits, (0,), combine)[:n]]
            parts = [b.concatenate([b.full(i, x.type), x], 0) for x, i in zip(parts, inits, strict=False)]
            return b.reduce([*parts, b.full(True, Type(parts[0].shape, "i1"))], inits, (0,), combine)[:n]
        return b.reduce(parts, inits, (0,), body)

    return Rule(operands, results, in_two_steps, reads=[1] * n)


def _skipping_absent(b: StableHloBuilder, body: Region) -> Region:
    """`body` with one more value, a flag, for which an element that is not flagged is an identity."""
    n = len(body.returns)

    def combine(b: StableHloBuilder, *args: Value) -> list[Value]:
        (*left, has_left), (*right, has_right) = args[: n + 1], args[n + 1 :]
        both = b.inline(body, [*left, *right])
        values = [b.select(has_left, b.select(has_right, z, x), y) for x, y, z in zip(left, right, both, strict=True)]
        return [*values, b.binary("or", has_left, has_right)]

    return b.region([*(value.type for value in body.returns), Type((), "i1")] * 2, combine)
