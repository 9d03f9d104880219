"""Turn stencils that are written with slices into one halo exchange.

In `u.at[1:-1].set(u[2:] + u[:-2])` the sum is a *block* that fills nearly all of its *frame*, the shape of `u`. Its
tiles drift from those of `u`, so both the slices and the update would move elements. Two steps prevent that:

1. The sum is computed at the size of the frame and then cropped. There, the slices are shifts of `u`.
2. Small shifts and rolls of one tensor become one `sw.view` with several results, which share a halo.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.sharding.view import Line, Run, View
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rewrites.compose_views import concatenations_to_views, is_view, users_in
from shardwright.stablehlo.rules.elementwise import ELEMENTWISE
from shardwright.stablehlo.rules.views import VIEWS, emit_view, view_of

# A block counts as nearly its frame, and a shift as small, within this share of each dimension.
_MARGIN = 0.25

_MAY_PLACE_A_BLOCK = {"stablehlo.dynamic_update_slice", "stablehlo.concatenate", "sw.view"}

# For each dimension, how far ahead of a view's position its element lies in the source.
Shifts = list[int]


def share_halos(region: Region) -> Region:
    region = region.with_ops([op.map_control_flow(share_halos) if op.regions else op for op in region.ops])
    if any(_placed_block(op) for op in region.ops if op.name in _MAY_PLACE_A_BLOCK):
        region = _BlockWidener(without_dead_ops(region)).run()
    return _merge_shifts(region)


# Step 1: compute blocks at the size of their frames.


class _Block(NamedTuple):
    """The operand at `position` lies in the op's result from `starts` on."""

    position: int
    starts: list[int]


def _placed_block(op: Op) -> _Block | None:
    """The operand that fills nearly all of the result, but not all."""
    block = _largest_block(op)
    if block is None:
        return None
    shape = op.operands[block.position].shape
    frame = op.result.shape
    for start, size, whole in zip(block.starts, shape, frame, strict=True):
        if not 0 <= start <= whole - size or size < (1 - _MARGIN) * whole:
            return None
    return block if shape != frame else None


def _largest_block(op: Op) -> _Block | None:
    if op.name == "stablehlo.dynamic_update_slice":
        _, update, *indices = op.operands
        starts = []
        for index, size, whole in zip(indices, update.shape, op.result.shape, strict=True):
            if index.known is None:
                return None
            starts.append(min(max(int(index.known), 0), whole - size))
        return _Block(1, starts)
    if op.name == "stablehlo.concatenate":
        dim = op.attr("dimension")
        sizes = [operand.shape[dim] for operand in op.operands]
        position = sizes.index(max(sizes))
        starts = [0] * op.result.rank
        starts[dim] = sum(sizes[:position])
        return _Block(position, starts)
    shifts = _plain_shifts(view_of(op, 0)) if is_view(op) else None
    return None if shifts is None else _Block(0, [-shift for shift in shifts])


def _plain_shifts(seen: View) -> Shifts | None:
    """The shifts, if the view neither strides, reverses nor repeats."""
    shifts = []
    for line in seen.lines:
        if len(line.runs) != 1 or not line.runs[0].is_contiguous:
            return None
        shifts.append(line.runs[0].source[0] - line.runs[0].at[0])
    return shifts


class _Expression(NamedTuple):
    """The elementwise ops that serve only one block."""

    ops: list[Op]  # in the program's order
    leaves: list[Value]  # the other tensors that they read, but for those that are `known`
    constants: list[Value]


class _BlockWidener:
    def __init__(self, region: Region) -> None:
        self._region = region
        self._b = StableHloBuilder()
        self._users = users_in(region)
        self._producers = {value: op for op in region.ops for value in op.results}

    @cached_property
    def _order(self) -> dict[Op, int]:
        return {op: i for i, op in enumerate(self._region.ops)}

    def run(self) -> Region:
        for op in self._region.ops:
            block = _placed_block(op) if op.name in _MAY_PLACE_A_BLOCK else None
            if block is not None:
                expression = self._expression_of(op.operands[block.position], op)
                if self._is_stencil(expression, op.result.shape):
                    op = self._widen(op, block, expression)
            self._b.ops.append(op)
        return without_dead_ops(self._region.with_ops(self._b.ops))

    def _expression_of(self, block: Value, user: Op) -> _Expression:
        inside = {user}
        reached = [block]
        for value in reached:  # It grows on the way.
            producer = self._producers.get(value)
            if producer is None or producer in inside:
                continue
            if producer.name in ELEMENTWISE and inside.issuperset(self._users[value]):
                inside.add(producer)
                reached += [operand for operand in producer.operands if operand.rank]
        values = dict.fromkeys(reached)
        return _Expression(
            ops=sorted(inside - {user}, key=lambda op: self._order[op]),
            leaves=[value for value in values if value.known is None and self._producers.get(value) not in inside],
            constants=[value for value in values if value.known is not None],
        )

    def _slice_behind(self, value: Value) -> Op | None:
        """Its producer, if that is a view that fills no gaps."""
        producer = self._producers.get(value)
        return producer if producer and is_view(producer) and view_of(producer, 0).fill is None else None

    def _is_stencil(self, expression: _Expression, frame: tuple[int, ...]) -> bool:
        """Whether most of what it reads is slices, and one of them is cut from a tensor of the frame's shape."""
        slices = list(filter(None, map(self._slice_behind, expression.leaves)))
        reads_frame = any(op.operands[0].shape == frame for op in slices)
        return bool(expression.ops) and reads_frame and 2 * len(slices) > len(expression.leaves)

    def _widen(self, op: Op, block: _Block, expression: _Expression) -> Op:
        """Emit the expression at the size of the frame, and give `op` with a crop of that as its block."""
        b = self._b
        original = op.operands[block.position]
        frame = op.result.shape
        bounds = list(zip(block.starts, original.shape, frame, strict=True))
        embed = View(tuple(Line.padded(size, start, whole - size - start) for start, size, whole in bounds))
        crop = View.of(range(start, start + size) for start, size, _ in bounds)

        widened = {leaf: self._widen_leaf(leaf, embed, op) for leaf in expression.leaves}
        b.location = op.location
        for constant in expression.constants:
            assert constant.known is not None
            widened[constant] = b.full(constant.known, constant.type.with_shape(frame))
        for step in expression.ops:
            b.location = step.location
            operands = [widened.get(value, value) for value in step.operands]
            (widened[step.result],) = b.emit(step.name, operands, [step.result.type.with_shape(frame)], step.attrs)
        operands = list(op.operands)
        operands[block.position] = emit_view(b, widened[original], crop)
        return op.with_operands(operands)

    def _widen_leaf(self, leaf: Value, embed: View, placing: Op) -> Value:
        producer = self._slice_behind(leaf)
        self._b.location = (producer or placing).location
        if producer is None:
            return emit_view(self._b, leaf, embed)
        shift = embed.after(view_of(producer, 0))
        assert shift is not None  # Neither has a fill.
        return emit_view(self._b, producer.operands[0], shift)


# Step 2: merge the shifts of each tensor.


def _merge_shifts(region: Region) -> Region:
    ops, views = concatenations_to_views(region.ops)
    if any(map(_roll_shifts, views.values())):  # Otherwise the parts of a roll would pass for a stencil's slices.
        region = without_dead_ops(region.with_ops(ops))
    order = {op: i for i, op in enumerate(region.ops) if is_view(op)}
    merged_away: set[Op] = set()
    replacements: dict[Op, Op] = {}
    for (source, shape), siblings in _group_shifts(region, list(order)).items():
        first = min(siblings, key=lambda op: order[op])
        merged = _merge_siblings(source, shape, siblings, first) if len(siblings) > 1 else None
        if merged is not None:
            merged_away |= siblings.keys() - {first}
            replacements[first] = merged
    if not replacements:
        return region
    return region.with_ops(replacements.get(op, op) for op in region.ops if op not in merged_away)


def _group_shifts(region: Region, views: list[Op]) -> dict[tuple[Value, tuple[int, ...]], dict[Op, Shifts]]:
    """The shifts and small rolls, by source and shape. A roll of a roll counts as one of the first tensor."""
    groups: dict[tuple[Value, tuple[int, ...]], dict[Op, Shifts]] = defaultdict(dict)
    rolls: dict[Op, tuple[Value, Shifts]] = {}
    roll_producers: dict[Value, Op] = {}
    for op in views:
        (source,) = op.operands
        seen = view_of(op, 0)
        if shifts := _roll_shifts(op):
            if source in roll_producers:
                source, earlier = rolls[roll_producers[source]]
                shifts = [a + b for a, b in zip(earlier, shifts, strict=True)]
            rolls[op] = source, shifts
            roll_producers[op.result] = op
        elif seen.fill is None and (shifts := _plain_shifts(seen)) is not None:
            groups[source, op.result.shape][op] = shifts
    users = users_in(region) if rolls else {}
    for op, (source, shifts) in rolls.items():
        if _are_small(shifts, source.shape) and any(user not in rolls for user in users[op.result]):
            groups[source, source.shape][op] = shifts
    return groups


def _merge_siblings(source: Value, shape: tuple[int, ...], siblings: dict[Op, Shifts], first: Op) -> Op | None:
    """One view that covers all `siblings`, with a result at an offset for each. None if they lie far apart."""
    by_dim = list(zip(*siblings.values(), strict=True))
    lows = [min(shifts) for shifts in by_dim]
    spreads = [max(shifts) - min(shifts) for shifts in by_dim]
    if not _are_small(spreads, shape):
        return None
    make_line = _wrapping_line if any(map(_roll_shifts, siblings)) else _shifted_line
    lengths = [size + spread for size, spread in zip(shape, spreads, strict=True)]
    hull = View(tuple(map(make_line, lows, lengths, source.shape)))
    offsets = [tuple(shift - low for shift, low in zip(own, lows, strict=True)) for own in siblings.values()]
    attrs = ((VIEWS, (hull,)), ("offsets", tuple(offsets)))
    return Op("sw.view", (source,), tuple(op.result for op in siblings), attrs, (), first.location)


def _are_small(shifts: Shifts, shape: tuple[int, ...]) -> bool:
    return all(abs(shift) <= _MARGIN * size for shift, size in zip(shifts, shape, strict=True))


def _roll_shifts(op: Op) -> Shifts | None:
    """The shifts the shorter way round, if the view rolls its operand."""
    seen = view_of(op, 0)
    shape = op.operands[0].shape
    if seen.shape != shape or seen.has_gaps or 0 in shape:
        return None
    shifts = []
    for line, size in zip(seen.lines, shape, strict=True):
        half = size // 2
        shifts.append((line.runs[0].source[0] + half) % size - half)
    return shifts if seen.lines == tuple(map(_wrapping_line, shifts, shape, shape)) else None


def _shifted_line(start: int, length: int, size: int) -> Line:
    """`length` elements from `start` on, of a dimension of `size`, with gaps past its ends."""
    return Line.make(length, [Run(range(-start, size - start), range(size))])


def _wrapping_line(start: int, length: int, size: int) -> Line:
    """As `_shifted_line`, but past each end of the dimension comes its other end."""
    whole = Run(range(size), range(size))
    return Line.make(length, [whole.shifted(at=lap * size - start) for lap in (-1, 0, 1)])
