"""How values enter the manual region of a pipeline, and leave it."""

from __future__ import annotations

from collections.abc import Mapping

from shardwright.core.fit.builder import Blocks, Cut
from shardwright.core.ir import Attrs, Op, Type, Value
from shardwright.core.ir.manual import FROM_MANUAL, MANUAL_AXES, SUMMED_AT, TO_MANUAL
from shardwright.core.sharding import Mesh, Sharding
from shardwright.core.stages.builder import StageBuilder
from shardwright.core.stages.schedule import STAGES, Schedule

# Stacks in the form that stages hold: the first dimension has the rounds, and the second the stages' runs side by side.
# One that is cut is dealt too. A pipeline takes a stack as an earlier one has left it, so that nothing moves between.
LaidOut = dict[tuple[Value, Cut | None, Schedule], Value]


class Ports:
    """`b` writes around the region, where `producers` has the op of each value."""

    def __init__(
        self,
        b: StageBuilder,
        schedule: Schedule,
        blocks: Blocks,
        mesh: Mesh,
        producers: Mapping[Value, Op],
        laid_out: LaidOut,
    ) -> None:
        self.blocks = blocks
        self.region_attrs: Attrs = ((MANUAL_AXES, (schedule.axis.name,)), ("mesh", mesh))
        self._b = b
        self._schedule = schedule
        self._mesh = mesh
        self._producers = producers
        self._laid_out = laid_out
        self._tiles: dict[tuple[Value, int | None], Value] = {}

    def enter_whole(self, value: Value, cut: Cut | None) -> Value:
        """Every stage gets all of it."""
        return self._to_stages(self._dealt(value, cut), None)

    def enter_by_microbatches(self, value: Value, cut: Cut) -> Value:
        return self._to_stages(self._dealt(value, cut), self._b.number_dim(cut, self.blocks))

    def enter_by_layers(self, stack: Value, cut: Cut | None) -> Value:
        b = self._b
        schedule = self._schedule
        while (op := self._producers.get(stack)) and op.name == "sw.copy" and not op.attrs:
            stack = op.operands[0]
        key = stack, cut, schedule
        if key not in self._laid_out:
            x = b.slices(self._dealt(stack, cut), 0, range(schedule.places))
            self._laid_out[key] = b.reshape(x, (schedule.rounds, schedule.stages * schedule.run, *x.shape[1:]))
        return self._to_stages(self._laid_out[key], 1)

    # Each of these defines `result`.

    def leave_as_sum(self, tile: Value, result: Value) -> None:
        self._define(result, self._from_stages(tile, None), None)

    def leave_from_one_stage(self, tile: Value, stage: int, result: Value, cut: Cut | None) -> None:
        """`tile` has a first dimension of size 1 besides."""
        chosen = self._b.slices(self._from_stages(tile, 0), 0, range(stage, stage + 1))
        self._define(result, self._b.reshape(chosen, tile.shape[1:]), cut)

    def leave_by_microbatches(self, tile: Value, result: Value, cut: Cut) -> None:
        self._define(result, self._from_stages(tile, self._b.number_dim(cut, self.blocks)), cut)

    def leave_by_layers(self, tile: Value, result: Value, cut: Cut | None) -> None:
        b = self._b
        whole = b.convert(self._from_stages(tile, 1), result.dtype)
        self._laid_out[result, cut, self._schedule] = whole
        places = b.reshape(whole, (self._schedule.places, *whole.shape[2:]))
        self._define(result, b.slices(places, 0, range(self._schedule.layers)), cut)

    def _dealt(self, value: Value, cut: Cut | None) -> Value:
        b = self._b
        return b.once(("dealt", value, cut, self.blocks), lambda: b.deal(value, cut, self.blocks)) if cut else value

    def _define(self, result: Value, x: Value, cut: Cut | None) -> None:
        b = self._b
        x = b.undeal(x, None, result.type, cut, self.blocks) if cut else b.convert(x, result.dtype)
        b.ops.append(Op("sw.copy", (x,), (result,), (), (), b.location))

    def _to_stages(self, whole: Value, dim: int | None) -> Value:
        """The stages split `dim`, or else each gets all."""
        if (whole, dim) not in self._tiles:
            type = whole.type if dim is None else whole.type.with_dim(dim, whole.shape[dim] // self._schedule.stages)
            self._tiles[whole, dim] = self._port(TO_MANUAL, whole, type, self._sharding(whole.rank, dim))
        return self._tiles[whole, dim]

    def _from_stages(self, tile: Value, dim: int | None) -> Value:
        """The stages' tiles side by side along `dim`, or else their sum."""
        if dim is None:
            terms = Sharding.of(self._mesh, ((),) * tile.rank, (self._schedule.axis,), "sum")
            return self._port(FROM_MANUAL, tile, tile.type, terms)
        type = tile.type.with_dim(dim, tile.shape[dim] * self._schedule.stages)
        return self._port(FROM_MANUAL, tile, type, self._sharding(tile.rank, dim))

    def _sharding(self, rank: int, dim: int | None) -> Sharding:
        return Sharding.of(self._mesh, tuple((self._schedule.axis,) if d == dim else () for d in range(rank)))

    def _port(self, name: str, x: Value, type: Type, sharding: Sharding) -> Value:
        attrs = {MANUAL_AXES: (self._schedule.axis.name,), STAGES: self._schedule, SUMMED_AT: (None,)}
        return self._b.op(name, (x,), type, sharding=sharding, **attrs)
