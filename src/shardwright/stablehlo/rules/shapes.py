"""Broadcast, transpose and reshape."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from shardwright.core.ir import Op, Value, traits
from shardwright.core.rules import Index, Loop, Rule, parallel, rule, unsplit
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.reshard.exchange import retile

# These ops mostly relabel, or fuse into their users.
_RELABEL = 0.1


@rule("stablehlo.broadcast_in_dim", traits=[traits.COPIES_ELEMENTS, traits.BROADCASTS, traits.FUSES_INTO_USERS])
def broadcast(op: Op) -> Rule:
    """Every dimension, for nothing."""
    loops = parallel(op.result.shape)
    dims = zip(op.attr("broadcast_dimensions"), op.operands[0].shape, strict=True)
    return Rule([[loops[d] if size > 1 else None for d, size in dims]], [loops], linear=(0,), writes=_RELABEL)


@rule("stablehlo.transpose", traits=[traits.COPIES_ELEMENTS, traits.FUSES_INTO_USERS])
def transpose(op: Op) -> Rule:
    """Every dimension, for nothing."""
    loops = parallel(op.operands[0].shape)
    return Rule([loops], [[loops[d] for d in op.attr("permutation")]], linear=(0,), writes=_RELABEL)


@rule("stablehlo.reshape", traits=[traits.COPIES_ELEMENTS, traits.ALIASES_OPERAND, traits.FUSES_INTO_USERS])
def reshape(op: Op) -> list[Rule]:
    """The factors that both shapes share, for nothing; else the major dimension, by exchanging the tiles' ends."""
    old, new = op.operands[0].shape, op.result.shape
    if not op.result.type.size:
        return [unsplit(op)]
    groups = list(_groups(old, new))
    operand: list[tuple[Loop, ...]] = [()] * len(old)
    result: list[tuple[Loop, ...]] = [()] * len(new)
    for olds, news in groups:
        _factor(old, new, olds, news, operand, result)
    rules = [Rule([operand], [result], linear=(0,), writes=_RELABEL)]
    return rules + [_exchanging(op, groups)] * any(len(olds) + len(news) > 2 for olds, news in groups)


Group = tuple[list[int], list[int]]


def _groups(old: Sequence[int], new: Sequence[int]) -> Iterator[Group]:
    """The shortest runs of dimensions that hold the same elements in both shapes. Sizes of 1 belong to none."""
    olds, news = ([d for d, size in enumerate(shape) if size > 1] for shape in (old, new))
    while olds:
        left, right = [olds.pop(0)], [news.pop(0)]
        while difference := math.prod(old[d] for d in left) - math.prod(new[d] for d in right):
            (left if difference < 0 else right).append((olds if difference < 0 else news).pop(0))
        yield left, right


def _factor(
    old: Sequence[int],
    new: Sequence[int],
    olds: list[int],
    news: list[int],
    operand: list[tuple[Loop, ...]],
    result: list[tuple[Loop, ...]],
) -> None:
    """Index a group's dimensions by their common factors, major first, as far as those line up."""
    left, right = [[d, old[d]] for d in olds], [[d, new[d]] for d in news]
    while left and (common := math.gcd(left[0][1], right[0][1])) > 1:
        loop = Loop(common, even=len(olds) + len(news) > 2)
        for side, indices in ((left, operand), (right, result)):
            indices[side[0][0]] += (loop,)
            side[0][1] //= common
            if side[0][1] == 1:
                side.pop(0)
    for side, indices in ((left, operand), (right, result)):
        for dim, rest in side:
            indices[dim] += (Loop(rest, whole=True),)


def _exchanging(op: Op, groups: list[Group]) -> Rule:
    """Both sides of a group are split along their major dimension, so their tiles are intervals of the same line."""
    old, new = op.operands[0].shape, op.result.shape
    loops = [Loop(math.prod(old[d] for d in olds), moves=True) for olds, _ in groups]
    operand: list[Index] = [None] * len(old)
    result: list[Index] = [None] * len(new)
    for loop, (olds, news) in zip(loops, groups, strict=True):
        operand[olds[0]] = result[news[0]] = loop

    def needed(counts: dict[Loop, int]) -> bool:
        return any(
            len(olds) + len(news) > 2 and math.gcd(old[olds[0]], new[news[0]]) % counts.get(loop, 1)
            for loop, (olds, news) in zip(loops, groups, strict=True)
        )

    def through_lines(local: Local) -> Sequence[Value]:
        b, (x,), (type,) = local.b, local.tiles, local.types
        x = b.reshape(x, [math.prod(x.shape[d] for d in olds) for olds, _ in groups])
        for dim, (loop, (_, news)) in enumerate(zip(loops, groups, strict=True)):
            x = retile(b, x, dim, local.axes(loop), loop.size, math.prod(type.shape[d] for d in news))
        return [b.reshape(x, type.shape)]

    return Rule([operand], [result], through_lines, "exchange", linear=(0,), allows=needed)
