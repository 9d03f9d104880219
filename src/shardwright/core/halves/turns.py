"""Write a region whose ops are cut in two, in an order in which the halves take turns.

A *turn* is a run of ops that ends where a long kernel would have to wait for a collective of the same run. It is
written for the first half and then for the second. So the collectives that end the turn of one half run beside the
kernels of the other. An op that is not cut runs once, on its operands' halves joined, or added up if they are partial.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from shardwright.core.fit.builder import Cut, FitBuilder
from shardwright.core.fit.cuts import OpCut
from shardwright.core.halves.cuts import HALVES
from shardwright.core.ir import Op, Region, Value
from shardwright.core.ir.collectives import COLLECTIVES
from shardwright.core.ir.dead_code import without_dead_ops
from shardwright.core.partitioner.cause import Cause, cause_of
from shardwright.core.schedule.tasks import is_anchor


def in_turns(region: Region, cuts: Mapping[Op, OpCut], builder: FitBuilder) -> Region:
    writer = _Writer(cuts, builder.nested())
    turn = _Turn(cuts)
    for op in region.ops:
        if not turn.can_take(op):
            writer.write(turn)
            turn = _Turn(cuts)
        turn.add(op)
    writer.write(turn)
    for value in region.returns:
        writer.make_whole(value)
    return without_dead_ops(region.with_ops(writer.b.ops))


class _Turn:
    """`late` has the ops that are not cut and need both halves of this turn. They go with the second."""

    def __init__(self, cuts: Mapping[Op, OpCut]) -> None:
        self.ops: list[Op] = []
        self.late: set[Op] = set()
        self._cuts = cuts
        self._made: dict[Value, Cut | None] = {}  # the values in halves; without a cut they are partial
        self._from_late: set[Value] = set()
        self._awaited: set[Value] = set()  # what depends on a collective

    def can_take(self, op: Op) -> bool:
        if op not in self._cuts:
            return not is_anchor(op)
        return not self._needs_both_halves(op) and not (is_anchor(op) and not self._awaited.isdisjoint(op.inputs))

    def add(self, op: Op) -> None:
        self.ops.append(op)
        op_cut = self._cuts.get(op)
        if op_cut:
            halved = [value for value in op.results if value in op_cut.cuts or value in op_cut.partial]
            self._made.update({value: op_cut.cuts.get(value) for value in halved})
        elif self._needs_both_halves(op):
            self.late.add(op)
            self._from_late.update(op.results)
        if (op_cut and op.name in COLLECTIVES) or not self._awaited.isdisjoint(op.inputs):
            self._awaited.update(op.results)

    def _needs_both_halves(self, op: Op) -> bool:
        wanted = self._cuts[op].cuts if op in self._cuts else {}
        for value in op.inputs:
            is_joined = value in self._made and (value not in wanted or wanted[value] != self._made[value])
            if is_joined or value in self._from_late:
                return True
        return False


class _Writer:
    """A value that is needed whole keeps its identity, so that the ops which are not cut can stay as they are."""

    def __init__(self, cuts: Mapping[Op, OpCut], b: FitBuilder) -> None:
        self.b = b
        self._cuts = cuts
        self._halves: dict[tuple[Value, Cut | None, int], Value] = {}  # without a cut, the terms of a partial value
        self._unjoined: dict[Value, Op] = {}  # the values that exist only in halves, with their ops
        self._causes: dict[tuple[Cause, int], Cause] = {}

    def write(self, turn: _Turn) -> None:
        for half in range(HALVES):
            for op in turn.ops:
                if op in self._cuts:
                    self._write_half(op, half)
                elif half == (op in turn.late):
                    self._write_whole(op)

    def make_whole(self, value: Value) -> None:
        producer = self._unjoined.pop(value, None)
        if producer is None:
            return
        b = self.b
        around = b.location
        b.location = Cause(cause_of(producer).op)
        op_cut = self._cuts[producer]
        cut = op_cut.cuts.get(value)
        first, second = [self._halves[value, cut, half] for half in range(HALVES)]
        if cut:
            b.join_halves(first, second, cut)
        else:
            b.combine(first, second, op_cut.partial[value])
        b.ops[-1] = b.ops[-1].with_results([value])
        b.location = around

    def _write_whole(self, op: Op) -> None:
        for value in op.inputs:
            self.make_whole(value)
        self.b.ops.append(op)

    def _write_half(self, op: Op, half: int) -> None:
        """What a barrier passes whole goes through that of the first half."""
        op_cut = self._cuts[op]
        operands = op.operands
        results = op.results
        if op.name == "sw.barrier" and half:
            operands = tuple(value for value, result in zip(operands, results, strict=True) if result in op_cut.cuts)
            results = tuple(result for result in results if result in op_cut.cuts)
        self.b.location = Cause(cause_of(op).op)
        inputs = {value: self._half_of(value, op_cut.cuts.get(value), half) for value in operands}
        self.b.location = self._cause_for(op, half, inputs)
        outputs = [self._define(op, value, half) for value in results]
        self.b.emit_resized(op, [inputs[value] for value in operands], outputs)

    def _define(self, op: Op, value: Value, half: int) -> Value:
        op_cut = self._cuts[op]
        cut = op_cut.cuts.get(value)
        if cut is None and value not in op_cut.partial:
            return value
        self._unjoined[value] = op
        made = self._halves[value, cut, half] = Value(cut.with_rows(value.type, 1) if cut else value.type, value.known)
        return made

    def _half_of(self, value: Value, cut: Cut | None, half: int) -> Value:
        if cut is None:
            self.make_whole(value)
            return value
        if value.known is not None:
            return self.b.full(value.known, cut.with_rows(value.type, 1))
        if (value, cut, half) not in self._halves:
            self.make_whole(value)
            self._halves[value, cut, half] = self.b.take_half(value, cut, half)
        return self._halves[value, cut, half]

    def _cause_for(self, op: Op, half: int, inputs: Mapping[Value, Value]) -> Cause:
        """All ops of one reshard share one, which names the half of the tile that they start from."""
        cause = cause_of(op)
        if (cause, half) not in self._causes:
            reshard = cause.reshard
            if reshard:
                reshard = reshard._replace(tile=inputs.get(reshard.tile, reshard.tile))
            self._causes[cause, half] = replace(cause, reshard=reshard, half=half)
        return self._causes[cause, half]
