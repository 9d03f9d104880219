"""Write a ring as a loop for one device.

Both sides are cut into as many tiles as the ring has members, and every tensor of the loop is batched by member. In
trip r, member m has tile m of the side that stays, and tile m + r of the side that travels. A constraint makes each
member a device. Passing a tile on is then a permute, which the trip's kernels hide. All else is left to the search.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardwright.core.fit.blocks import BLOCKS
from shardwright.core.fit.ops import as_recomputed
from shardwright.core.fit.rings.all_pairs import NO_SIDES, SIDES, Sides, is_pairwise
from shardwright.core.fit.rings.builder import RingBuilder
from shardwright.core.fit.rings.route import Input, Output, Route, Step
from shardwright.core.fit.seeds import RING
from shardwright.core.ir import Op, Region, Type, Value
from shardwright.core.ir.loops import TRIPS
from shardwright.core.ir.types import identity
from shardwright.core.sharding import Axes, Constraint, Mesh, Sharding, count

_COUNTER = Type((), "i32")


class Ring(NamedTuple):
    """Its members are the devices along `axes`."""

    mesh: Mesh
    axes: Axes


class RingLoop:
    """`around` gets the loop, and the ops before and after it. The ops `done_before` have run in an earlier one."""

    def __init__(
        self, around: RingBuilder, route: Route, lengths: Sequence[int], ring: Ring, done_before: Collection[Op]
    ) -> None:
        self._around = around
        self._b = around.nested()
        self._route = route
        self._lengths = lengths
        self._ring = ring
        self._members = count(ring.axes)
        self._done_before = done_before
        self._counter = Value(_COUNTER)
        self._blocks: dict[Value, Value] = {}  # of the pairwise values, and this trip's terms of the totals
        self._inputs: dict[Input, Value] = {}

    def write(self) -> list[Value]:
        """Gives what stands for each of the route's outputs."""
        around = self._around
        route = self._route
        inits = [self._to_members(traveller) for traveller in route.travellers]
        for output in route.outputs:
            type = self._batched(output.carried, output.sides)
            inits.append(around.full(identity(output.reduction, type.dtype) or 0, type))
        body = self._body([Value(init.type) for init in inits])
        bounds = [around.full(bound, _COUNTER) for bound in (0, self._members, 1)]
        attrs = ((TRIPS, self._members), (BLOCKS, self._lengths[route.side]), (RING, True))
        results = around.emit("sw.scan", (*bounds, *inits), [init.type for init in inits], attrs, [body])
        return list(map(self._finish, route.outputs, results[len(route.travellers) :]))

    def _body(self, carries: Sequence[Value]) -> Region:
        """A total is passed on before this trip's term is added. So its transfer, too, waits for no kernel."""
        b = self._b
        route = self._route
        tiles = carries[: len(route.travellers)]
        self._inputs.update(zip(route.travellers, tiles, strict=True))
        next_tiles = [self._pass_on(b, tile) for tile in tiles]
        so_far = {}
        for output, carry in zip(route.outputs, carries[len(tiles) :], strict=True):
            so_far[output.value] = self._pass_on(b, carry) if self._travels(output.sides) else carry
        for step in route.steps:
            self._add(step)
        b.location = self._around.location
        totals = self._add_terms(so_far)
        return Region((self._counter, *carries), tuple(b.ops), (*next_tiles, *totals))

    def _pass_on(self, b: RingBuilder, x: Value) -> Value:
        """The search cannot know that it is hidden, and left alone might rather gather all tiles."""
        sharding = Sharding.of(self._ring.mesh, (self._ring.axes, *[()] * (x.rank - 1)))
        attrs = {"constraint": Constraint(sharding, frozenset(range(1, x.rank))), RING: True}
        passed = b.pass_on(b.op("sw.copy", (x,), x.type, **attrs))
        return b.op("sw.copy", (passed,), x.type, **attrs)

    def _add(self, step: Step) -> None:
        op = step.op
        self._b.location = as_recomputed(op.location) if op in self._done_before else op.location
        operands = []
        for value, sides in zip(op.operands, step.sides.operands, strict=True):
            is_inside = value.known is None and (is_pairwise(sides) or op in self._route.reads_terms)
            operands.append(self._blocks[value] if is_inside else self._input(Input(value, sides)))
        if step.sides.reduction:
            operands = self._without_padding(step, operands)
        self._blocks[op.result] = self._b.emit_batched(op, operands, self._batched(op.result.type, step.sides.result))

    def _input(self, wanted: Input) -> Value:
        if wanted not in self._inputs:
            self._inputs[wanted] = self._make_input(wanted)
        return self._inputs[wanted]

    def _make_input(self, wanted: Input) -> Value:
        b = self._b
        value = wanted.value
        type = self._batched(value.type, wanted.sides) if value.rank else value.type
        if value.known is not None:
            return b.full(value.known, type)
        step = self._route.made_inside.get(wanted)
        if step is None:  # It enters by a copy, so that it is resharded once.
            return self._around.op("sw.copy", (self._to_members(wanted) if value.rank else value,), type)
        if b.is_positions(step.op):
            return b.convert(self._positions(self._route.side), type.dtype)
        operands = [self._input(Input(*operand)) for operand in zip(step.op.operands, step.sides.operands, strict=True)]
        return b.emit_batched(step.op, operands, type)

    def _without_padding(self, step: Step, operands: list[Value]) -> list[Value]:
        """Padding may hold anything by now, so where it would be reduced it gets the reduction's identity."""
        assert step.sides.reduction
        for side in SIDES:
            if step.sides.result[side] is not None or self._lengths[side] % self._members == 0:
                continue
            for position, sides in enumerate(step.sides.operands):
                if (dim := sides[side]) is not None:
                    x = operands[position]
                    neutral = identity(step.sides.reduction, x.dtype) or 0
                    operands[position] = self._b.mask_from(
                        x, 1 + dim, self._positions(side), self._lengths[side], neutral
                    )
        return operands

    def _add_terms(self, so_far: dict[Value, Value]) -> list[Value]:
        b = self._b
        outputs = self._route.outputs
        terms = {output.value: b.convert(self._blocks[output.value], output.carried.dtype) for output in outputs}
        peaks: dict[Value, Value] = {}
        for online in self._route.online:
            peak = online.peak
            if peak not in peaks:
                peaks[peak] = b.combine(so_far[peak], terms[peak], "max")
            for parts in (so_far, terms):
                parts[online.total] = b.rescale(parts[online.total], parts[peak], peaks[peak], online)
        return [peaks.get(value) or b.combine(so_far[value], terms[value], how) for value, _, how in outputs]

    def _finish(self, output: Output, x: Value) -> Value:
        """A total that has travelled is one place short of its home."""
        b = self._around
        if output.sides == NO_SIDES:
            return b.convert(b.reduce_members(x, output.reduction), output.value.dtype)
        x = b.convert(x, output.value.dtype)
        if self._travels(output.sides):
            x = self._pass_on(b, x)
        (dim,) = [dim for dim in output.sides if dim is not None]
        return b.from_members(x, dim, output.value.shape[dim])

    def _to_members(self, x: Input) -> Value:
        dim = next((dim for dim in x.sides if dim is not None), None)
        return self._around.to_members(x.value, dim, self._members)

    def _positions(self, side: int) -> Value:
        passes = self._counter if side == self._route.side else 0
        return self._b.once(side, lambda: self._b.positions(self._members, self._tile_size(side), passes))

    def _travels(self, sides: Sides) -> bool:
        return sides[self._route.side] is not None

    def _tile_size(self, side: int) -> int:
        return -(-self._lengths[side] // self._members)

    def _batched(self, type: Type, sides: Sides) -> Type:
        for side, dim in enumerate(sides):
            if dim is not None:
                type = type.with_dim(dim, self._tile_size(side))
        return type.with_shape((self._members, *type.shape))
