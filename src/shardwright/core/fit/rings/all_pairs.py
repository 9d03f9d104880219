"""Find the ops that compute something for all pairs of two long dimensions, as attention does for queries and keys.

The two dimensions are the *sides*. A *pairwise* value has both. Such values start where operands of either side *meet*,
and end in *totals*, which reduce one side or both.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardwright.core.fit.cuts import RegionGraph
from shardwright.core.fit.ops import OpFacts
from shardwright.core.ir import Op, Value, traits
from shardwright.core.ir.types import identity, is_float
from shardwright.core.rules import Index, Loop, Rule, Window
from shardwright.core.rules.indices import loops_of

# Operands meet if their result has so many times the elements of each. With less, a ring saves less than it holds.
_MIN_GROWTH = 8

SIDES = (0, 1)

# For each side, the dimension in which a tensor has it, or None.
Sides = tuple[int | None, ...]
NO_SIDES: Sides = (None, None)


def sole_loop(index: Index) -> Loop | None:
    """The loop that runs over all of a dimension by itself. One of size 1 has none."""
    loops = [loop for loop in loops_of(index) if loop.size > 1]
    return loops[0] if len(loops) == 1 and not isinstance(index, Window) else None


def shared_dims(source: Sequence[Index], target: Sequence[Index]) -> dict[int, int]:
    """For dimensions of one tensor of a rule, those of another that the same loop runs over."""
    targets = {sole_loop(index): dim for dim, index in enumerate(target)}
    return {dim: targets[loop] for dim, index in enumerate(source) if (loop := sole_loop(index)) and loop in targets}


class Meeting(NamedTuple):
    """An operand that brings one side: its `source` before any broadcast, and the side's dimension there."""

    source: Value
    source_dim: int
    result_dim: int


def meetings(op: Op, producer_of: Callable[[Value], Op | None], facts: OpFacts) -> Iterator[tuple[Meeting, Meeting]]:
    """The pairs of dimensions of a large result, of which each comes from one operand alone."""
    is_product = op.name in traits.CONVERTS_OPERANDS
    if len(op.results) != 1 or len(op.operands) != 2 or not (is_product or op.name in traits.ELEMENTWISE):
        return
    chains = [_broadcasts_of(operand, producer_of) for operand in op.operands]
    sources = [chain[-1].operands[0] if chain else operand for chain, operand in zip(chains, op.operands, strict=True)]
    if any(source.known is not None or source.type.size * _MIN_GROWTH > op.result.type.size for source in sources):
        return
    left, right = (_source_dims(op, position, chains[position], facts) for position in range(2))
    for first in sorted(left.keys() - right.keys()):
        for second in sorted(right.keys() - left.keys()):
            yield Meeting(sources[0], left[first], first), Meeting(sources[1], right[second], second)


def _broadcasts_of(value: Value, producer_of: Callable[[Value], Op | None]) -> list[Op]:
    """Those that lead to `value`, the last first."""
    chain = []
    while (op := producer_of(value)) and op.name in traits.BROADCASTS:
        chain.append(op)
        value = op.operands[0]
    return chain


def _source_dims(op: Op, position: int, broadcasts: Sequence[Op], facts: OpFacts) -> dict[int, int]:
    """For each dimension of the result along which an operand varies, that of its source."""
    dims = {dim: dim for dim in range(op.result.rank)}
    for step, operand in [(op, position), *((broadcast, 0) for broadcast in broadcasts)]:
        rule = facts.rule(step)
        back = shared_dims(rule.results[0], rule.operands[operand]) if rule else {}
        dims = {dim: back[own] for dim, own in dims.items() if own in back}
    return dims


class OpSides(NamedTuple):
    """Where an op's tensors have the sides. It reduces those that its result lacks, by `reduction`."""

    operands: tuple[Sides, ...]
    result: Sides
    reduction: str | None


def sides_in(op: Op, rule: Rule | None, value: Value, sides: Sides) -> OpSides | None:
    """Given those of one of its operands or its result. None if the op cannot run on any part of each by itself."""
    if rule is None or len(op.results) != 1:
        return None
    tensor = rule.tensors[(op.operands + op.results).index(value)]
    columns: list[list[int | None]] = []
    reduction = None
    for dim in sides:
        loop = None if dim is None else sole_loop(tensor[dim])
        column = [_dim_with(other, loop) for other in rule.tensors]
        if dim is not None and not (loop and _is_free(op, rule, loop, column)):
            return None
        reduction = reduction or (loop.reduction if loop else None)
        columns.append(column)
    *operands, result = zip(*columns, strict=True)
    return OpSides(tuple(operands), result, reduction)


def _dim_with(tensor: Sequence[Index], loop: Loop | None) -> int | None:
    return next((dim for dim, index in enumerate(tensor) if loop in loops_of(index)), None)


def _is_free(op: Op, rule: Rule, loop: Loop, dims: Sequence[int | None]) -> bool:
    """Whether the loop has dimensions to itself, and its trips are independent or add up from nothing."""
    if loop.whole or loop.moves:
        return False
    if any(dim is not None and not sole_loop(tensor[dim]) for tensor, dim in zip(rule.tensors, dims, strict=True)):
        return False
    if not loop.reduction:
        return dims[-1] is not None
    neutral = identity(loop.reduction, op.result.dtype)
    return neutral is not None and all(op.operands[position].known == neutral for position in rule.once)


def is_pairwise(sides: Sides) -> bool:
    return None not in sides


@dataclass(frozen=True)
class AllPairs:
    """Connected pairwise values, and the ops that make or read them, in order.

    They are *closed* if there are no other such ops, and the region neither takes nor returns any of the values.
    """

    lengths: tuple[int, ...]
    values: dict[Value, Sides]
    ops: dict[Op, OpSides]
    is_closed: bool

    @property
    def totals(self) -> list[Op]:
        return [op for op, sides in self.ops.items() if not is_pairwise(sides.result)]


def find_all_pairs(
    graph: RegionGraph, seed: Value, sides: Sides, facts: OpFacts, can_batch: Callable[[Op], bool]
) -> AllPairs:
    values = {seed: sides}
    found: dict[Op, OpSides] = {}
    is_closed = True
    pending = [seed]
    for value in pending:
        is_closed &= value in graph.producers and value not in graph.region.returns
        for op in graph.neighbours(value):
            own = found.get(op) or (sides_in(op, facts.rule(op), value, values[value]) if can_batch(op) else None)
            if own is None:
                is_closed = False
                continue
            found[op] = own
            for other, other_sides in zip(op.operands + op.results, (*own.operands, own.result), strict=True):
                if other not in values and other.known is None and is_pairwise(other_sides):
                    values[other] = other_sides
                    pending.append(other)
    is_closed = is_closed and all(_agrees(op, own, values) for op, own in found.items())
    lengths = tuple(seed.shape[dim] for dim in sides if dim is not None)
    return AllPairs(lengths, values, {op: found[op] for op in graph.region.ops if op in found}, is_closed)


def _agrees(op: Op, own: OpSides, values: Mapping[Value, Sides]) -> bool:
    """An op that reads a value both ways, as in `x + x.T`, would need two blocks of it."""
    tensors = zip(op.operands + op.results, (*own.operands, own.result), strict=True)
    return all(values.get(value, sides) == sides for value, sides in tensors)


def compares_with_an_extreme(graph: RegionGraph, pairs: AllPairs) -> bool:
    """The gradient of a maximum looks for the pair that equals it. Computed again in another loop, none might."""
    pending = [op.result for op, sides in pairs.ops.items() if sides.reduction in ("max", "min")]
    seen: set[Value] = set()
    for value in pending:
        if value in seen or not is_float(value.dtype):
            continue
        seen.add(value)
        for op in graph.users[value]:
            if op in pairs.ops and op.result.dtype == "i1":
                return True
            if op.name in traits.COPIES_ELEMENTS or (op.name in traits.ELEMENTWISE and op not in pairs.ops):
                pending += op.results
    return False


def find_levels(ops: Iterable[Op], pairs: AllPairs, peaks: Mapping[Value, Value]) -> dict[Value, int]:
    """How many loops over all pairs must end before each value can be made. Most need none, and are left out.

    A pairwise value among the keys of `peaks` is made from that total while it is still being found.
    """
    totals = set(pairs.totals)
    levels: dict[Value, int] = {}
    for op in ops:
        level = max([levels.get(value, 0) for value in op.inputs], default=0) + (op in totals)
        for value in op.results if level else ():
            levels[value] = levels[peaks[value]] - 1 if value in peaks else level
    return levels
