"""Turn stencils that are written with slices into one halo exchange.

In `u.at[1:-1].set(u[2:] + u[:-2])` the sum is a little shorter than `u`, so its tiles drift from those of `u`, and both
the slices and the update would move elements. The sum is computed in the frame of `u` instead, where the slices are
shifts; and small shifts of one tensor share one halo.
"""

from __future__ import annotations

from collections import defaultdict
from operator import add

from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.ir.program import CONTROL_FLOW
from shardwright.core.sharding.view import Line, Run, View
from shardwright.stablehlo.builder import StableHloBuilder
from shardwright.stablehlo.rewrites.compose_views import is_view, users_in, with_joined
from shardwright.stablehlo.rules.elementwise import ELEMENTWISE
from shardwright.stablehlo.rules.views import VIEWS, view, view_of

# A block counts as nearly its frame, and a shift as small, within this share of each dimension.
_MARGIN = 0.25


def share_halos(region: Region) -> Region:
    ops = [op.with_regions(map(share_halos, op.regions)) if op.name in CONTROL_FLOW else op for op in region.ops]
    region = Region(region.args, tuple(ops), region.returns)
    if any(map(_placed_block, ops)):
        region = _into_frames(region)
    return _siblings_merged(region)


def _placed_block(op: Op) -> tuple[int, tuple[int, ...]] | None:
    """Which operand fills nearly all of the result, and where it starts."""
    if op.name == "stablehlo.dynamic_update_slice" and all(v.known is not None for v in op.operands[2:]):
        rooms = (whole - size for whole, size in zip(op.result.shape, op.operands[1].shape, strict=True))
        k, starts = 1, [min(max(int(v.known or 0), 0), room) for v, room in zip(op.operands[2:], rooms, strict=True)]
    elif op.name == "stablehlo.concatenate":
        dim = op.attr("dimension")
        k = max(range(len(op.operands)), key=lambda i: op.operands[i].shape[dim])
        starts = [sum(v.shape[d] for v in op.operands[:k]) if d == dim else 0 for d in range(op.result.rank)]
    elif is_view(op) and (shifts := _shifts(view_of(op, 0))) is not None:
        k, starts = 0, [-shift for shift in shifts]
    else:
        return None
    block, frame = op.operands[k].shape, op.result.shape
    near = all(
        0 <= s <= n - size and size >= (1 - _MARGIN) * n for s, size, n in zip(starts, block, frame, strict=True)
    )
    return (k, tuple(starts)) if near and block != frame else None


def _shifts(seen: View) -> list[int] | None:
    """How far the source is shifted along each dimension, if that is all that a view does to it."""
    if all(len(line.runs) == 1 and line.runs[0].at.step == line.runs[0].source.step == 1 for line in seen.lines):
        return [line.runs[0].source[0] - line.runs[0].at[0] for line in seen.lines]
    return None


def _into_frames(region: Region) -> Region:
    region = without_dead_ops(region)
    b, users, makers = StableHloBuilder(), users_in(region), {value: op for op in region.ops for value in op.results}
    order = {op: i for i, op in enumerate(region.ops)}
    for op in region.ops:
        if found := _placed_block(op):
            k, starts = found
            block, frame, b.location = op.operands[k], op.result.shape, op.location
            inside, pending = {op}, [block]
            for value in pending:  # The elementwise ops that serve only this block.
                maker = makers.get(value)
                if maker and maker.name in ELEMENTWISE and maker not in inside and inside.issuperset(users[value]):
                    inside.add(maker)
                    pending += [v for v in maker.operands if v.rank]
            tree = sorted(inside - {op}, key=order.__getitem__)
            leaves = [v for v in dict.fromkeys(pending) if makers.get(v) not in inside and v.known is None]
            slices = {v for v in leaves if is_view(makers.get(v)) and view_of(makers[v], 0).fill is None}
            anchored = any(makers[v].operands[0].shape == frame for v in slices)
            if tree and anchored and 2 * len(slices) > len(leaves):
                embed = View(
                    tuple(
                        Line.padded(size, s, n - size - s)
                        for s, size, n in zip(starts, block.shape, frame, strict=True)
                    )
                )
                names = {
                    v: view(b, makers[v].operands[0], embed.after(view_of(makers[v], 0)) or embed)
                    if v in slices
                    else view(b, v, embed)
                    for v in leaves
                }
                names |= {v: b.full(v.known, v.type.with_shape(frame)) for v in pending if v.known is not None}
                for step in tree:
                    b.location, type = step.location, step.result.type.with_shape(frame)
                    (names[step.result],) = b.emit(
                        step.name, [names.get(v, v) for v in step.operands], [type], step.attrs
                    )
                cropped = view(
                    b,
                    names[block],
                    View(tuple(Line.of(range(s, s + n)) for s, n in zip(starts, block.shape, strict=True))),
                )
                op = op.with_operands((*op.operands[:k], cropped, *op.operands[k + 1 :]))
        b.ops.append(op)
    return without_dead_ops(Region(region.args, tuple(b.ops), region.returns))


def _turns(op: Op) -> list[int] | None:
    """As `_shifts`, for a view that rolls its operand."""
    seen, shape = view_of(op, 0), op.operands[0].shape
    if seen.shape != shape or seen.has_gaps:
        return None
    turns = [(line.runs[0].source[0] + n // 2) % n - n // 2 for line, n in zip(seen.lines, shape, strict=True) if n]
    return turns if seen.lines == tuple(map(_cyclic, turns, shape, shape)) else None


def _cyclic(start: int, length: int, size: int) -> Line:
    return Line.make(length, [Run(range(k * size - start, (k + 1) * size - start), range(size)) for k in (-1, 0, 1)])


def _families(region: Region) -> dict[tuple[Value, tuple[int, ...]], dict[Op, list[int]]]:
    """The shifts and small rolls of each tensor, by their shape. A roll of a roll counts as one of the first tensor."""
    families: dict[tuple[Value, tuple[int, ...]], dict[Op, list[int]]] = defaultdict(dict)
    rolls: dict[Op, tuple[Value, list[int]]] = {}
    makers: dict[Value, Op] = {}
    for op in filter(is_view, region.ops):
        (source,), seen = op.operands, view_of(op, 0)
        if turns := _turns(op):
            source, before = rolls[makers[source]] if source in makers else (source, [0] * source.rank)
            rolls[op], makers[op.result] = (source, list(map(add, before, turns))), op
        elif seen.fill is None and (shifts := _shifts(seen)) is not None:
            families[source, op.result.shape][op] = shifts
    users = users_in(region) if rolls else {}
    for op, (source, turns) in rolls.items():
        small = all(abs(turn) <= _MARGIN * n for turn, n in zip(turns, source.shape, strict=True))
        if small and any(user not in rolls for user in users[op.result]):
            families[source, source.shape][op] = turns
    return families


def _siblings_merged(region: Region) -> Region:
    ops, views = with_joined(region.ops)
    if any(map(_turns, views.values())):  # Otherwise the parts of a roll would pass for a stencil's slices.
        region = without_dead_ops(Region(region.args, tuple(ops), region.returns))
    order = {op: i for i, op in enumerate(region.ops) if is_view(op)}
    merged: dict[Op, Op | None] = {}
    for (source, shape), family in _families(region).items():
        lows, highs = ([pick(column) for column in zip(*family.values(), strict=True)] for pick in (min, max))
        if len(family) > 1 and all(high - low <= _MARGIN * n for low, high, n in zip(lows, highs, shape, strict=True)):
            wraps = any(map(_turns, family))
            hull = (
                _cyclic(low, n + high - low, size)
                if wraps
                else Line.make(n + high - low, [Run(range(-low, size - low), range(size))])
                for low, high, n, size in zip(lows, highs, shape, source.shape, strict=True)
            )
            offsets = tuple(
                tuple(shift - low for shift, low in zip(shifts, lows, strict=True)) for shifts in family.values()
            )
            first, attrs = min(family, key=order.__getitem__), ((VIEWS, (View(tuple(hull)),)), ("offsets", offsets))
            merged |= dict.fromkeys(family)
            merged[first] = Op("sw.view", (source,), tuple(op.result for op in family), attrs, (), first.location)
    return (
        Region(region.args, tuple(filter(None, (merged.get(op, op) for op in region.ops))), region.returns)
        if merged
        else region
    )
