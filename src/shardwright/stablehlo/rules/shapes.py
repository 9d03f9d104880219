"""Broadcast, transpose and reshape."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shardwright.core.ir import Op, Value, traits
from shardwright.core.rules import Index, Loop, Rule, parallel, rule, unsplit
from shardwright.stablehlo.device import Local
from shardwright.stablehlo.reshard.exchange import retile

# These ops mostly relabel, or fuse into their users, so little of a result passes through memory.
_RELABEL_WRITES = 0.1


@rule("stablehlo.broadcast_in_dim", traits=[traits.COPIES_ELEMENTS, traits.BROADCASTS, traits.FUSES_INTO_USERS])
def broadcast(op: Op) -> Rule:
    """Every dimension, for nothing."""
    loops = parallel(op.result.shape)
    dims = zip(op.attr("broadcast_dimensions"), op.operands[0].shape, strict=True)
    operand = [loops[d] if size > 1 else None for d, size in dims]
    return Rule([operand], [loops], linear=(0,), writes=_RELABEL_WRITES)


@rule("stablehlo.transpose", traits=[traits.COPIES_ELEMENTS, traits.FUSES_INTO_USERS])
def transpose(op: Op) -> Rule:
    """Every dimension, for nothing."""
    loops = parallel(op.operands[0].shape)
    return Rule([loops], [[loops[d] for d in op.attr("permutation")]], linear=(0,), writes=_RELABEL_WRITES)


@rule("stablehlo.reshape", traits=[traits.COPIES_ELEMENTS, traits.ALIASES_OPERAND, traits.FUSES_INTO_USERS])
def reshape(op: Op) -> list[Rule]:
    """The factors that both shapes share, for nothing; else the major dimension, by exchanging the tiles' ends."""
    if not op.result.type.size:
        return [unsplit(op)]
    old = op.operands[0].shape
    new = op.result.shape
    groups = list(find_groups(old, new))
    operand: list[tuple[Loop, ...]] = [()] * len(old)
    result: list[tuple[Loop, ...]] = [()] * len(new)
    for group in groups:
        _index_by_common_factors(group, operand, result)
    rules = [Rule([operand], [result], linear=(0,), writes=_RELABEL_WRITES)]
    if any(group.is_reshaped for group in groups):
        rules.append(_exchange_rule(op, groups))
    return rules


class Group(NamedTuple):
    """Runs of the operand's and the result's dimensions that hold the same elements. Both map dimension to size."""

    old: dict[int, int]
    new: dict[int, int]

    @property
    def is_reshaped(self) -> bool:
        return len(self.old) + len(self.new) > 2


def find_groups(old: Sequence[int], new: Sequence[int]) -> Iterator[Group]:
    """The smallest groups. Dimensions of size 1 belong to none.

    >>> list(find_groups((5, 6, 1, 4), (5, 3, 8)))
    [Group(old={0: 5}, new={0: 5}), Group(old={1: 6, 3: 4}, new={1: 3, 2: 8})]
    """
    old_dims = [(d, size) for d, size in enumerate(old) if size > 1]
    new_dims = [(d, size) for d, size in enumerate(new) if size > 1]
    while old_dims:
        group = Group(dict([old_dims.pop(0)]), dict([new_dims.pop(0)]))
        while excess := math.prod(group.old.values()) - math.prod(group.new.values()):
            if excess < 0:
                group.old.update([old_dims.pop(0)])
            else:
                group.new.update([new_dims.pop(0)])
        yield group


def _index_by_common_factors(group: Group, operand: list[tuple[Loop, ...]], result: list[tuple[Loop, ...]]) -> None:
    """Add loops to a group's dimensions: their common factors, major first, as far as those line up."""
    # What is left of each dimension's size, until that is 1.
    old = dict(group.old)
    new = dict(group.new)
    sides = ((old, operand), (new, result))
    while old:
        common = math.gcd(old[min(old)], new[min(new)])
        if common == 1:
            break
        loop = Loop(common, even=group.is_reshaped)
        for remaining, indices in sides:
            major = min(remaining)
            indices[major] += (loop,)
            remaining[major] //= common
            if remaining[major] == 1:
                del remaining[major]
    for remaining, indices in sides:
        for dim, size in remaining.items():
            indices[dim] += (Loop(size, whole=True),)


def _exchange_rule(op: Op, groups: list[Group]) -> Rule:
    """Both sides of a group are split along their major dimension, so their tiles are intervals of the same line."""
    group_of = {Loop(math.prod(group.old.values()), moves=True): group for group in groups}
    operand: list[Index] = [None] * op.operands[0].rank
    result: list[Index] = [None] * op.result.rank
    for loop, group in group_of.items():
        operand[min(group.old)] = result[min(group.new)] = loop

    def beyond_common_factors(counts: dict[Loop, int]) -> bool:
        for loop, group in group_of.items():
            common = math.gcd(group.old[min(group.old)], group.new[min(group.new)])
            if group.is_reshaped and common % counts.get(loop, 1):
                return True
        return False

    def emit(local: Local) -> Sequence[Value]:
        b = local.b
        (x,) = local.tiles
        (type,) = local.types
        x = b.reshape(x, [math.prod(x.shape[d] for d in group.old) for group in groups])
        for dim, (loop, group) in enumerate(group_of.items()):
            x = retile(b, x, dim, local.axes(loop), loop.size, math.prod(type.shape[d] for d in group.new))
        return [b.reshape(x, type.shape)]

    return Rule([operand], [result], emit, "exchange", linear=(0,), allows=beyond_common_factors)
