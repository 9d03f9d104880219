"""Undo a reshape that merges dimensions, if no op needs them merged.

A tile is one interval of each dimension, so a field that is split by rows and by columns must move to be flattened.
But reductions, products, elementwise ops, lookups and scatter-adds work on the rows and columns as well. The merged
dimension is followed through all ops that use it, through loops and branches too. If it ends only in reductions and in
reshapes that split it again, it is expanded everywhere: see `expanded_ops`.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.loops import carries_of
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.marks import marks_of, with_marks
from shardwright.stablehlo.rewrites.expanded_ops import (
    Expansion,
    Factors,
    OpDim,
    Tie,
    emit_expanded_iota,
    expanded,
    ties_of,
)
from shardwright.stablehlo.rules.regions import is_argmax
from shardwright.stablehlo.rules.shapes import find_groups

_BROADCAST = "stablehlo.broadcast_in_dim"
_IOTA = "stablehlo.iota"
_RESHAPE = "stablehlo.reshape"
# They hand values on as they are.
_PASSING = ("sw.while", "sw.case", "sw.barrier")
# A round undoes the last of several merges in a row, as in `x.reshape(-1, 3).ravel()`.
_MAX_ROUNDS = 3

# For each op that changes, the factors of those of its dimensions that are expanded.
_Expanded = Mapping[Op, Mapping[OpDim, Factors]]


def unflatten(region: Region) -> Region:
    for _ in range(_MAX_ROUNDS):
        if not any(map(_merged_dims, region.walk())):
            break
        region = without_dead_ops(region)
        uses = _Uses(region)
        found = _find_expansions(uses)
        if not found:
            break
        region = _Expander(uses, found).same_types(region)
    return region


def _merged_dims(op: Op) -> Mapping[int, Factors]:
    """For a reshape, the dimensions of its result that are several of its operand's."""
    if op.name != _RESHAPE or not op.result.type.size or op.result.known is not None:
        return {}
    return _merged_between(op.operands[0].shape, op.result.shape)


@lru_cache(maxsize=1 << 10)
def _merged_between(old: tuple[int, ...], new: tuple[int, ...]) -> Mapping[int, Factors]:
    groups = find_groups(old, new)
    return {min(group.new): tuple(group.old.values()) for group in groups if len(group.new) == 1 < len(group.old)}


def _splits_again(op: Op, dim: int, factors: Factors) -> bool:
    """Whether `op` is a reshape that splits a dimension of its operand into `factors`, or finer or coarser ones."""
    if op.name != _RESHAPE:
        return False
    cuts = set(accumulate(factors, operator.mul))
    for group in find_groups(op.operands[0].shape, op.result.shape):
        if list(group.old) == [dim]:
            own = set(accumulate(group.new.values(), operator.mul))
            return own <= cuts or cuts <= own
    return False


class _Place(NamedTuple):
    """One of an op's tensors. Without an op, a value enters or leaves a region whose types cannot change."""

    op: Op | None
    tensor: int = 0


class _Uses:
    """Where each value is made and used. A loop, a branch or a barrier counts as a `sw.copy` for each result."""

    def __init__(self, region: Region) -> None:
        self.definitions: dict[Value, _Place] = {}
        self.uses: dict[Value, list[_Place]] = defaultdict(list)
        self.copies: dict[Value, Op] = {}  # by the result that each stands for
        self._ties: dict[Hashable, dict[OpDim, Tie]] = {}
        self._add_region(region)
        self._add_fixed_uses(region.returns)

    def _add_region(self, region: Region) -> None:
        for op in region.ops:
            if op.name in CONTROL_FLOW:
                for inner in op.regions:
                    self._add_region(inner)
            if op.name in _PASSING:
                for result, copy in zip(op.results, _as_copies(op), strict=True):
                    self.copies[result] = copy
                    self._add_op(copy)
            else:
                self._add_op(op)
                if op.name in CONTROL_FLOW:
                    self._add_fixed_uses([value for inner in op.regions for value in inner.returns])

    def _add_op(self, op: Op) -> None:
        for position, value in enumerate(op.operands):
            self.uses[value].append(_Place(op, position))
        for position, value in enumerate(op.results, len(op.operands)):
            self.definitions[value] = _Place(op, position)

    def _add_fixed_uses(self, values: Sequence[Value]) -> None:
        for value in values:
            self.uses[value].append(_Place(None))

    def producer(self, value: Value, *names: str) -> Op | None:
        """The op that makes `value`, if it has one of these names."""
        op = self.definitions[value].op if value in self.definitions else None
        return op if op and op.name in names else None

    def tie(self, op: Op, member: OpDim) -> Tie | None:
        key = op.signature() if op.name not in CONTROL_FLOW else op
        if key not in self._ties:
            self._ties[key] = {dim: tie for tie in ties_of(op) for dim in tie}
        tie = self._ties[key].get(member)
        if tie and op.name == "stablehlo.reduce" and is_argmax(op.regions[0]) and not self._finds_a_position(op):
            return None
        return tie

    def _finds_a_position(self, argmax: Op) -> bool:
        """Whether its indices count along the dimension that it reduces, so that they tell the elements' order."""
        iota = self.producer(argmax.operands[1], _IOTA)
        counts = iota is not None and (iota.attr("iota_dimension"),) == argmax.attr("dimensions")
        return counts and argmax.operands[3].known == 0

    def is_made_to_order(self, value: Value, dim: int) -> bool:
        """Whether each user can have `value` with that dimension expanded, and nothing need move for it."""
        while broadcast := self.producer(value, _BROADCAST):
            dims = broadcast.attr("broadcast_dimensions")
            (value,) = broadcast.operands
            if dim not in dims or value.shape[dims.index(dim)] == 1:
                return True
            dim = dims.index(dim)
        return value.known is not None or bool(self.producer(value, _IOTA, "stablehlo.constant"))


def _as_copies(op: Op) -> Iterator[Op]:
    if op.name == "sw.while":
        for carry in carries_of(op):
            yield Op("sw.copy", (carry.init, carry.next), (carry.result, carry.argument, *carry.tested))
    else:
        sources = [region.returns for region in op.regions] or [op.operands]
        for result, *values in zip(op.results, *sources, strict=True):
            yield Op("sw.copy", tuple(values), (result,))


@dataclass
class _Flood:
    """All the dimensions that must be expanded into `factors` if one of them is.

    Attributes:
        seen: the dimensions of values that this flood or an earlier one has reached.
        merged_bytes: of the arrays that would no longer be flattened.
        flat_bytes: of those that arrive flat, and would have to be reshaped instead.
    """

    uses: _Uses
    factors: Factors
    seen: set[tuple[Value, int]]
    members: dict[Op, set[OpDim]] = field(default_factory=lambda: defaultdict(set))
    merged_bytes: float = 0
    flat_bytes: float = 0
    _pending: list[tuple[Value, int]] = field(default_factory=list)

    def spread(self, value: Value, dim: int) -> bool:
        """Whether no op needs the dimension merged."""
        self._pending.append((value, dim))
        reached = set()
        while self._pending:
            node = self._pending.pop()
            if node in reached:
                continue
            reached.add(node)
            if node in self.seen:  # By a flood that gave up, or it would have reached this one's start.
                return False
            if self._join_producer(*node):
                self.seen.add(node)
                if not self._join_users(*node):
                    return False
        return True

    @property
    def pays(self) -> bool:
        """A matmul's weights are split as the user chose, so they are not reshaped to save its activations that."""
        has_matmul = any(op.name == "stablehlo.dot_general" and op.result.rank > 1 for op in self.members)
        return not self.flat_bytes or (self.flat_bytes < self.merged_bytes and not has_matmul)

    def _join_producer(self, value: Value, dim: int) -> bool:
        """Whether the value can be made expanded. If not, it stays as it is for its other users."""
        op, tensor = self.uses.definitions.get(value, _Place(None))
        if op and (tie := self.uses.tie(op, OpDim(tensor, dim))):
            self._join(op, tie)
            return True
        if op and _merged_dims(op).get(dim) == self.factors:
            self.members[op].add(OpDim(tensor, dim))
            if not self.uses.producer(op.operands[0], _BROADCAST, _IOTA):
                self.merged_bytes += value.type.bytes
            return True
        self.flat_bytes += value.type.bytes
        return False

    def _join_users(self, value: Value, dim: int) -> bool:
        for op, tensor in self.uses.uses[value]:
            if op is None:
                return False
            if tie := self.uses.tie(op, OpDim(tensor, dim)):
                self._join(op, tie)
            elif _splits_again(op, dim, self.factors):
                self.members[op].add(OpDim(tensor, dim))
            else:
                return False
        return True

    def _join(self, op: Op, tie: Tie) -> None:
        if tie[0] in self.members[op]:
            return
        self.members[op].update(tie)
        values = op.operands + op.results
        for tensor, dim in tie:
            if tensor >= len(op.operands) or not self.uses.is_made_to_order(values[tensor], dim):
                self._pending.append((values[tensor], dim))


def _find_expansions(uses: _Uses) -> _Expanded:
    found: dict[Op, dict[OpDim, Factors]] = defaultdict(dict)
    seen: set[tuple[Value, int]] = set()
    for value, (op, _) in uses.definitions.items():
        for dim, factors in _merged_dims(op).items() if op else ():
            flood = _Flood(uses, factors, seen)
            if flood.spread(value, dim) and flood.pays:
                for member, dims in flood.members.items():
                    found[member].update(dict.fromkeys(dims, factors))
    return dict(found)


class _Expander:
    """Writes the program again. Each op asks for its operands in the shapes that it needs, whatever they now have."""

    def __init__(self, uses: _Uses, found: _Expanded) -> None:
        self._uses = uses
        self._found = found
        self._current: dict[Value, Value] = {}

    def region(self, region: Region, args: Sequence[Value], returned: Sequence[Expansion]) -> Region:
        b = StableHloBuilder()
        for op in region.ops:
            if op.name in _PASSING:
                self._write_passing(b, op)
            elif op in self._found or not self._current.keys().isdisjoint(op.operands):
                self._write_expanded(b, op)
            else:
                b.ops.append(op.map_control_flow(self.same_types))
        returns = [self._fetch(b, *pair) for pair in zip(region.returns, returned, strict=True)]
        return Region(tuple(args), tuple(b.ops), tuple(returns))

    def same_types(self, region: Region) -> Region:
        """For a region that takes and gives what it did."""
        return self.region(region, region.args, list(map(_as_it_is, region.returns)))

    def _expansions(self, op: Op) -> list[Expansion]:
        factors = self._found.get(op, {})
        return [
            Expansion(value.shape, {dim: own for (tensor, dim), own in factors.items() if tensor == position})
            for position, value in enumerate(op.operands + op.results)
        ]

    def _define(self, values: Sequence[Value], expansions: Sequence[Expansion]) -> list[Value]:
        for value, expansion in zip(values, expansions, strict=True):
            if expansion.factors:
                self._current[value] = Value(value.type.with_shape(expansion.shape), value.known)
        return [self._current.get(value, value) for value in values]

    def _write_expanded(self, b: StableHloBuilder, op: Op) -> None:
        b.location = op.location
        first = len(b.ops)
        expansions = self._expansions(op)
        operands = [self._fetch(b, *pair) for pair in zip(op.operands, expansions, strict=False)]
        if op.name == _RESHAPE and operands[0].shape == expansions[1].shape:
            self._current[op.result] = operands[0]
        else:
            results = self._define(op.results, expansions[len(operands) :])
            new = op.with_operands(operands).with_results(results).map_control_flow(self.same_types)
            b.ops.append(expanded(b, new, expansions) if op in self._found else new)
        b.ops[first:] = with_marks(b.ops[first:], marks_of(op))

    def _write_passing(self, b: StableHloBuilder, op: Op) -> None:
        b.location = op.location
        passed = [self._expansions(self._uses.copies[result])[0] for result in op.results]
        taken = [_as_it_is(op.operands[0])] if op.name == "sw.case" else passed
        operands = [self._fetch(b, *pair) for pair in zip(op.operands, taken, strict=True)]
        regions = []
        for region in op.regions:
            is_condition = op.name == "sw.while" and region is op.regions[0]
            args = self._define(region.args, passed[: len(region.args)])
            regions.append(self.region(region, args, [_as_it_is(region.returns[0])] if is_condition else passed))
        b.ops.append(op.with_operands(operands).with_results(self._define(op.results, passed)).with_regions(regions))

    def _fetch(self, b: StableHloBuilder, value: Value, expansion: Expansion) -> Value:
        current = self._current.get(value, value)
        if current.shape == expansion.shape:
            return current
        if iota := self._uses.producer(value, _IOTA):
            return emit_expanded_iota(b, iota, expansion)
        if broadcast := self._uses.producer(value, _BROADCAST):
            return self._broadcast_again(b, broadcast, expansion)
        if value.known is not None:
            return b.full(value.known, value.type.with_shape(expansion.shape))
        return b.reshape(current, expansion.shape)

    def _broadcast_again(self, b: StableHloBuilder, op: Op, expansion: Expansion) -> Value:
        (x,) = op.operands
        dims = enumerate(op.attr("broadcast_dimensions"))
        factors = {own: expansion.factors[dim] for own, dim in dims if dim in expansion.factors and x.shape[own] > 1}
        source = Expansion(x.shape, factors)
        result = Value(op.result.type.with_shape(expansion.shape), op.result.known)
        new = op.with_operands([self._fetch(b, x, source)]).with_results([result])
        b.ops.append(expanded(b, new, [source, expansion]))
        return result


def _as_it_is(value: Value) -> Expansion:
    return Expansion(value.shape, {})
